import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from tests.aggregate.common import run_together


def test_two_processes_under_jax_distributed():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.aggregate.distributed_worker", address]
    outputs = run_together([*command, "0"], [*command, "1"])
    first, second = (re.search(r"bits (\w+)", output)[1] for output in outputs)
    assert first == second


@pytest.mark.parametrize("workers", [2, 3])
def test_under_mpiexec(workers):
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    launcher = [shutil.which("mpiexec", path=path), "-n", str(workers)]
    # `-m mpi4py` ends all workers when one fails.
    worker = [sys.executable, "-m", "mpi4py", "-m", "tests.aggregate.mpi_worker"]
    assert run_together(launcher + worker)[0].count("passed") == workers
