"""Whole steps of an earlier commit as a contestant. It runs in another process, from git."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxopt_ext as jx
from benchmarks.ids import IDS, WIDTH, draw_ids, rows_for

RELEASE = "223fc9b"
ROOT = Path(__file__).parent.parent
SECONDS = 0.01  # Of one timing, so that waking the process counts for little.


class Work(NamedTuple):
    optimizer: str = "adamw"
    kind: str = "uniform"  # Of the ids.
    width: int = WIDTH
    count: int = IDS
    bag_length: int = 1
    dtype: str = "float32"
    options: tuple[tuple[str, Any], ...] = ()


def timed_steps(work: Work) -> Callable[[], float]:
    """Returns a function that trains, and gives the seconds of a step. Any commit can run it."""
    tx = getattr(jx, work.optimizer)(0.01, **dict(work.options))
    table = jnp.full((rows_for(work.width), work.width), 0.01, work.dtype)

    def loss(table: jax.Array, ids: jax.Array) -> Any:
        rows = table[ids] if work.bag_length == 1 else table[ids].sum(1)
        return optax.l2_loss(rows.astype(jnp.float32) - 1).sum()

    def step(table: jax.Array, state: Any, ids: jax.Array) -> Any:
        updates, state = tx.update(jax.grad(loss)(table, ids), state, table)
        return optax.apply_updates(table, updates), state

    jitted, carry = jit_of_any_commit(step), (table, tx.init(table))
    ids = draw_ids(work.kind, len(table), work.count)
    ids = ids if work.bag_length == 1 else ids.reshape(len(ids), -1, work.bag_length)
    batches = itertools.cycle(list(jax.device_put(ids)))

    def run() -> float:
        nonlocal carry
        start, steps = time.perf_counter(), 0
        while time.perf_counter() < start + SECONDS:
            carry, steps = jax.block_until_ready(jitted(*carry, next(batches))), steps + 1
        return (time.perf_counter() - start) / steps

    for _ in range(30):
        run()
    return run


@contextlib.contextmanager
def checked_out(commit: str) -> Iterator[str]:
    """Gives a folder with the package of that commit. A process that starts there imports it."""
    with tempfile.TemporaryDirectory() as folder:
        packages = ["git", "archive", commit, "jaxopt_ext", "pallas_kernels"]
        archive = subprocess.check_output(packages, cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        yield folder


def jit_of_any_commit(step: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(jx, "jit"):
        return jx.jit(step, donate_argnums=(0, 1))
    return jax.jit(jx.sparsify(step), donate_argnums=(0, 1))


@contextlib.contextmanager
def peer_from(commit: str) -> Iterator[Callable[[Work], float]]:
    """Gives a function that does as `timed_steps(work)()`, with the package of that commit."""
    with (
        checked_out(commit) as folder,
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.released"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as peer,
    ):

        def run(work: Work) -> float:
            assert peer.stdout
            print(json.dumps(work), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield run


if __name__ == "__main__":
    assert not Path(jx.__file__).is_relative_to(ROOT), "This is not the earlier package."
    for line, requests in itertools.groupby(sys.stdin):
        run = timed_steps(Work(*json.loads(line)))
        for _ in requests:
            print(run(), flush=True)
        del run
