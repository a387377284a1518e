import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels import cards, machine_code
from tests.kernels.ptx import checks

pytestmark = pytest.mark.cuda_compiler


def assert_pass(module, wanted, tmp_path, card="H100"):
    names = [check.__name__ for check in wanted]
    python = os.environ["OLDEST_JAX_PYTHON"] if card == "A100" else sys.executable
    process = subprocess.run(
        [python, "-m", module.__spec__.name, *names],
        env=cards.environment(card, dump_to=tmp_path),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=7200,
    )
    print(process.stderr)
    assert sorted(process.stdout.split()) == sorted(names)


def test_the_code_for_an_h100_is_lean_and_works_in_place(tmp_path):
    assert_pass(machine_code, machine_code.ON_AN_H100, tmp_path)


def test_the_ptx_for_an_h100_gives_the_right_numbers_on_the_cpu(tmp_path):
    assert_pass(checks, checks.CHECKS, tmp_path)


@pytest.mark.parametrize("card", cards.TARGETS)
def test_every_optimizer_and_whole_steps_compile(card, tmp_path):
    assert_pass(machine_code, machine_code.ON_EVERY_CARD, tmp_path, card)


def test_a_card_is_chosen_by_its_capability(tmp_path):
    wanted = [machine_code.a_card_is_chosen_by_its_capability]
    assert_pass(machine_code, wanted, tmp_path, "unheard of")
