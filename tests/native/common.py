import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def native_calls(lowered):
    """The library behind each native call."""
    return re.findall(r"custom_call @(jaxopt_ext_\w+)", lowered.as_text())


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
