"""A whole AdamW step of release 0.4 as a contestant. It runs in another process, from git."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_ext as jx
from benchmarks.ids import ROWS, WIDTH, draw_ids

COMMIT = "223fc9b"
ROOT = Path(__file__).parent.parent
STEPS = 16  # In one timing, so that waking the process counts for little.


def timed_steps(jit: Callable[..., Any], kind: str) -> Callable[[], float]:
    """A function that trains, and gives the seconds of a step. Both releases can run it."""
    tx, table = jx.adamw(0.01), jnp.full((ROWS, WIDTH), 0.01)

    def step(table: jax.Array, state: Any, ids: jax.Array) -> Any:
        grad = jax.grad(lambda table: optax.l2_loss(table[ids] - 1).mean())(table)
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    jitted, carry = jit(step, donate_argnums=(0, 1)), (table, tx.init(table))
    batches = itertools.cycle(list(jax.device_put(draw_ids(kind))))

    def run() -> float:
        nonlocal carry
        start = time.perf_counter()
        for _ in range(STEPS):
            carry = jax.block_until_ready(jitted(*carry, next(batches)))
        return (time.perf_counter() - start) / STEPS

    for _ in range(20):
        run()
    return run


@contextlib.contextmanager
def released_peer(kind: str) -> Iterator[Callable[[], float]]:
    with tempfile.TemporaryDirectory() as folder:
        packages = ["git", "archive", COMMIT, "jaxopt_ext", "pallas_kernels"]
        archive = subprocess.check_output(packages, cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        with subprocess.Popen(
            [sys.executable, "-m", "benchmarks.released", kind],
            cwd=folder,  # Python looks there first.
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as peer:

            def run() -> float:
                print(file=peer.stdin, flush=True)
                return float(peer.stdout.readline())

            yield run


if __name__ == "__main__":
    assert not hasattr(jx, "jit"), "This is not the released package."
    run = timed_steps(lambda step, **options: jax.jit(jx.sparsify(step), **options), sys.argv[1])
    for _ in sys.stdin:
        print(run(), flush=True)
