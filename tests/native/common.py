import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _calls(lowered):
    """The library of each native call, and whether it is a sort, whose one result is integers."""
    calls = re.findall(r"custom_call @(jaxopt_ext_\w+).* -> (.*)", lowered.as_text())
    return [(name, bool(re.fullmatch(r"tensor<\d+xi32>", results))) for name, results in calls]


def native_calls(lowered):
    """The library behind each native step or pooled lookup."""
    return [name for name, is_sort in _calls(lowered) if not is_sort]


def native_sorts(lowered):
    """How many sorts are left once XLA has merged the equal ones."""
    (name,) = {name for name, is_sort in _calls(lowered) if is_sort}
    return lowered.compile().as_text().count(f'custom_call_target="{name}"')


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Its output, unless it fails or hangs."""
    try:
        output, errors = process.communicate(timeout=480)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()
