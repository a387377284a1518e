"""Real processes train a table that is split by rows, and Linux counts what they send each other.

python -m benchmarks.processes [COMMIT]

They talk over the loopback, so nothing else should. They take turns with those of that commit.
"""

import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jaxopt_ext as jx
from benchmarks import traffic
from benchmarks.released import RELEASE, ROOT, checked_out, jit_of_any_commit
from benchmarks.traffic import BAGS, LENGTH, OUT_AND_BACK, WIDTH

ROWS = 1_200_000
STEPS, TURNS = 8, 5
PROCESSES = 2, 3, 4, 8
WORKS = "rows even", "rows frequent", "bags even", "bags frequent"


class Cost(NamedTuple):
    """Of one process in one step."""

    bytes_sent: float
    processor_seconds: float
    seconds: float


def draw(kind: str, rank: int) -> np.ndarray:
    """Ids that are sorted by frequency follow Zipf's law, with the commonest in the first rows."""
    rng, shape = np.random.default_rng(rank), (STEPS, BAGS, LENGTH)
    popularity = 1 / np.arange(1, ROWS + 1) if kind == "frequent" else np.ones(ROWS)
    return rng.choice(ROWS, shape, p=popularity / popularity.sum()).astype(np.int32)


def work(address: str, processes: int, rank: int) -> None:
    """For each line of input, takes `STEPS` steps and prints the processor time of one."""
    jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    mesh, tx = jax.make_mesh((processes,), ("devices",)), jx.adam(0.01)
    jax.set_mesh(mesh)
    for line, requests in itertools.groupby(sys.stdin):
        encoder, kind = line.split()
        step = jit_of_any_commit(traffic.step_of(tx, getattr(traffic, encoder)))
        table = jax.jit(lambda: jnp.zeros((ROWS, WIDTH), out_sharding=P("devices")))()
        carry, split = (table, jax.jit(tx.init)(table)), jax.NamedSharding(mesh, P("devices"))
        batches = [jax.make_array_from_process_local_data(split, x) for x in draw(kind, rank)]
        for _ in requests:
            start = time.process_time()
            for ids in batches:
                carry = jax.block_until_ready(step(*carry, ids))
            print("took", (time.process_time() - start) / STEPS, flush=True)


def loopback_bytes() -> int:
    (line,) = (x for x in Path("/proc/net/dev").read_text().splitlines() if "lo:" in x)
    return int(line.split()[1])


@contextlib.contextmanager
def started(processes: int, folder: str | Path) -> Iterator[Callable[[str], Cost]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "benchmarks.processes", address, str(processes)]
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([*command, str(rank)], **options) for rank in range(processes)]

    def run(request: str) -> Cost:
        sent, start = loopback_bytes(), time.perf_counter()
        for worker in workers:
            print(request, file=worker.stdin, flush=True)
        answers = [next(x for x in worker.stdout if x.startswith("took")) for worker in workers]
        seconds, sent = time.perf_counter() - start, loopback_bytes() - sent
        used = statistics.mean(float(x.split()[1]) for x in answers)
        return Cost(sent / processes / STEPS, used, seconds / STEPS)

    try:
        yield run
    finally:
        for worker in workers:
            worker.stdin.close()
        for worker in workers:
            worker.wait()


def main(commit: str) -> None:
    titles = "processes", "work", "sent, over own rows", "processor ms", "ms"
    print("|", " | ".join(titles), f"| before: {' | '.join(titles[2:])} |\n" + "|---" * 8 + "|")
    for processes in PROCESSES:
        with (
            checked_out(commit) as old,
            started(processes, ROOT) as ours,
            started(processes, old) as theirs,
        ):
            for request in WORKS:
                turns = [[run(request) for run in (ours, theirs)] for _ in range(1 + TURNS)]
                medians = np.median(turns[1:], axis=0) / [OUT_AND_BACK, 1e-3, 1e-3]
                cells = " | ".join(f"{x:.3g}" for x in medians.ravel())
                print(f"| {processes} | {request} | {cells} |", flush=True)
    with started(3, ROOT) as few, started(8, ROOT) as many:
        turns = [
            many(WORKS[0]).processor_seconds / few(WORKS[0]).processor_seconds
            for _ in range(1 + 3 * TURNS)
        ]
    print(f"\nProcessor time at 8 processes, over that at 3: {statistics.median(turns[1:]):.2f}")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        work(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        main(*sys.argv[1:] or [RELEASE])
