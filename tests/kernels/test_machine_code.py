import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels import cards, machine_code
from tests.kernels.ptx import checks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA's compiler needs Linux")


def assert_all_pass(module, tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", module.__spec__.name, str(tmp_path)],
        env=cards.environment(tmp_path),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=3600,
    )
    passed = process.stdout.split()
    assert passed == [check.__name__ for check in module.CHECKS], process.stderr


@pytest.mark.slow
def test_kernels_compile_in_place_for_h100_and_a100(tmp_path):
    assert_all_pass(machine_code, tmp_path)


@pytest.mark.slow
def test_the_ptx_for_an_h100_gives_the_right_numbers_on_the_cpu(tmp_path):
    assert_all_pass(checks, tmp_path)
