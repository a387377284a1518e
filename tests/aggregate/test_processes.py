import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from examples import clicks, sharded_table
from tests.aggregate.common import run_together


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def mpiexec(workers):
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return [shutil.which("mpiexec", path=path), "-n", str(workers)]


@pytest.mark.slow
@pytest.mark.parametrize("subject", ["aggregate", "jit"])
def test_two_processes_under_jax_distributed(subject):
    command = [sys.executable, "-m", f"tests.{subject}.distributed_worker", free_address()]
    outputs = run_together([*command, "0"], [*command, "1"])
    first, second = (re.search(r"bits (\w+)", output)[1] for output in outputs)
    assert first == second


@pytest.mark.sweep(2)
@pytest.mark.parametrize("workers", [2, 3])
def test_workers_under_mpiexec_get_the_mean(workers):
    # `-m mpi4py` ends all workers when one fails.
    worker = [sys.executable, "-m", "mpi4py", "-m", "tests.aggregate.mpi_worker"]
    assert run_together(mpiexec(workers) + worker)[0].count("passed") == workers


FAILING = """
import sys, jax.numpy as jnp, jaxopt_ext as jx
from jaxopt_ext._aggregate import shutdown
from mpi4py import MPI
shutdown.EXCHANGE_SECONDS = 1
workers = jx.HostAggregator(MPI.COMM_WORLD, delay=1)
if MPI.COMM_WORLD.rank == 0:
    {}
MPI.COMM_WORLD.Barrier()
"""


def failed(script, tmp_path, workers=2, flags=()):
    """What the workers wrote to stderr, in a job that must fail and not hang."""
    log = tmp_path / "log"  # MPI may drop what is on its way to the terminal.
    script = f"import sys; sys.stderr = open({str(log)!r}, 'a')" + script
    command = [*mpiexec(workers), sys.executable, *flags, "-c", script]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode != 0
    return log.read_text()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("workers.aggregate(jnp.ones(4)); 1 / 0", "ZeroDivisionError"),
        ("1 / 0", "ZeroDivisionError"),
        ("workers.aggregate(jnp.ones(4)); sys.exit(3)", "an exchange that no other took"),
    ],
    ids=["pending", "idle", "exit"],
)
@pytest.mark.slow
def test_a_worker_that_fails_ends_the_job(failure, message, tmp_path):
    assert message in failed(FAILING.format(failure), tmp_path)


@pytest.mark.slow
def test_mpi4py_still_ends_the_job_if_the_others_wait_elsewhere(tmp_path):
    failed(FAILING.format("sys.exit(3)"), tmp_path, flags=["-m", "mpi4py"])


LEAVING = """
import sys, jaxopt_ext as jx
from mpi4py import MPI
def train():
    backward = MPI.COMM_WORLD.Split(0, key=-MPI.COMM_WORLD.rank)
    others = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank == 1)
    workers = jx.HostAggregator(MPI.COMM_WORLD, delay={})
    workers.aggregate(1.0), workers.flush()
    if MPI.COMM_WORLD.rank == 1:
        return {}
    {}
train()
"""


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("workers", "delay", "leaving", "waiting"),
    [
        (2, 0, "sys.exit(0)", "workers.aggregate(1.0)"),
        (3, 1, "None", "workers.aggregate(1.0), workers.flush()"),
        (2, 0, "MPI.Finalize()", "jx.HostAggregator(MPI.COMM_WORLD)"),
        (3, 0, "None", "jx.HostAggregator(backward)"),
    ],
)
def test_those_that_wait_for_a_worker_that_ended_raise(workers, delay, leaving, waiting, tmp_path):
    log = failed(LEAVING.format(delay, leaving, waiting), tmp_path, workers)
    assert "Worker 1 has ended" in log


SAVING = """
import time, jaxopt_ext as jx
from mpi4py import MPI
workers, rank = jx.HostAggregator(MPI.COMM_WORLD), MPI.COMM_WORLD.rank
try:
    rank and workers.aggregate(1.0)
except RuntimeError:
    time.sleep(4 * (rank - 1))
    print("saved", file=sys.stderr, flush=True)
"""


@pytest.mark.slow
def test_the_job_ends_only_when_each_worker_that_was_left_has_saved(tmp_path):
    assert failed(SAVING, tmp_path, workers=3).count("saved") == 2


@pytest.mark.slow
def test_a_worker_that_raises_ends_the_job_though_it_has_aggregated_alone(tmp_path):
    script = FAILING.format("1 / 0").replace("(MPI.COMM_WORLD,", "(MPI.COMM_SELF,")
    assert "ZeroDivisionError" in failed(script, tmp_path)


@pytest.mark.slow
def test_the_others_may_go_on_together_long_after_a_worker_has_ended():
    late = (
        "time.sleep(4 + others.rank); print(jx.HostAggregator(others).aggregate(others.rank / 2))"
    )
    script = "import time" + LEAVING.format(0, "None", late)
    assert run_together([*mpiexec(3), sys.executable, "-c", script])[0].count("0.25") == 2


LINGERING = """
import threading, time, jaxopt_ext as jx
from jaxopt_ext._aggregate import shutdown
from mpi4py import MPI
jx.HostAggregator(MPI.COMM_WORLD, delay=1)
go = threading.Event()
future = shutdown.start_thread(go.wait)
future.add_done_callback(lambda _: (time.sleep(1), print("ended", flush=True)))
go.set()
future.result()
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_ends_only_after_the_thread_that_gave_its_last_mean(workers):
    (output,) = run_together([*mpiexec(workers), sys.executable, "-c", LINGERING])
    assert output.count("ended") == workers


@pytest.mark.slow
def test_a_split_table_trains_on_two_processes_and_resumes_on_three(tmp_path):
    for processes in 2, 3:
        command = [sys.executable, "-m", "examples.sharded_table", tmp_path / "run", free_address()]
        outputs = run_together(*([*command, str(processes), str(i)] for i in range(processes)))
        (loss,) = {float(re.search(r"loss: (\S+)", output)[1]) for output in outputs}

    plain = jax.jit(sharded_table.train_step.__wrapped__)
    carry = sharded_table.init().values()
    for batch in clicks.batches(2 * sharded_table.STEPS, sharded_table.BATCH):
        *carry, expected = plain(*carry, *batch)
    assert loss == pytest.approx(float(expected), abs=1e-4) and loss < 0.1
