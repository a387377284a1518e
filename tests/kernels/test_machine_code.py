import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels import cards, machine_code

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA's compiler needs Linux")


@pytest.mark.slow
def test_kernels_compile_in_place_for_h100_and_a100(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", machine_code.__spec__.name, str(tmp_path)],
        env=cards.environment(tmp_path),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=3600,
    )
    passed = process.stdout.split()
    assert passed == [check.__name__ for check in machine_code.CHECKS], process.stderr
