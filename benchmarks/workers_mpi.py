"""What each process of `workers.py` runs. Its arguments: tiny or full, then the races."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI

import jaxopt_ext as jx
from benchmarks.timing import milliseconds, report

world = MPI.COMM_WORLD
rng = np.random.default_rng(world.rank)


def race(*contestants: Callable[[], Any], calls: int, rounds: int = 7) -> list[float]:
    """The median seconds of a call on the slowest worker. All workers make the same calls."""

    def turn(run: Callable[[], Any]) -> float:
        world.Barrier()
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(run())
        return world.allreduce(time.perf_counter() - start, MPI.MAX) / calls

    times = [[turn(run) for run in contestants] for _ in range(1 + rounds)]
    return [statistics.median(samples) for samples in zip(*times[1:], strict=True)]


def show(work: str, theirs: float, ours: float, target: float, note: str = "") -> None:
    if world.rank == 0:
        report(work, theirs / ours, milliseconds(theirs, ours) + note, at_least=target)


def all_reduce_each(leaves: list[jax.Array]) -> Callable[[], Any]:
    """The peer: blocking all-reduces into reused buffers, and one batched transfer back."""
    buffers = [np.empty(x.shape, x.dtype) for x in leaves]

    def run() -> Any:
        for leaf, buffer in zip(leaves, buffers, strict=True):
            world.Allreduce(np.asarray(leaf), buffer)
            buffer /= world.size
        return jax.device_put(buffers)

    return run


def small_leaves(tiny: bool) -> None:
    leaves = [jnp.asarray(rng.random(256, np.float32)) for _ in range(5 if tiny else 500)]
    workers = jx.HostAggregator(world)
    times = race(all_reduce_each(leaves), lambda: workers.aggregate(leaves), calls=10)
    show(f"{len(leaves)} small leaves through the host: one all-reduce a leaf / ours", *times, 5)


def table(tiny: bool) -> None:
    rows, ids = (1000, 32) if tiny else (1_000_000, 8192)
    grad = jx.RowSparse(rng.integers(0, rows, ids), rng.random((ids, 64), np.float32), rows)
    workers = jx.HostAggregator(world)
    times = race(all_reduce_each([grad.todense()]), lambda: workers.aggregate(grad), calls=5)
    show(f"{rows:,} x 64 table, {ids:,} ids a worker: dense all-reduce / ours", *times, 20)


def overlap(tiny: bool) -> None:
    width, steps = (64, 2) if tiny else (1024, 16)
    weight, batch = jnp.eye(width), jnp.asarray(rng.random((64, width), np.float32))
    blocking, delayed = jx.HostAggregator(world), jx.HostAggregator(world, delay=1)

    @jax.jit
    def gradient(weight: jax.Array, depth: int) -> jax.Array:
        return batch.T @ jax.lax.fori_loop(0, depth, lambda _, x: jnp.tanh(x @ weight), batch)

    apply = jax.jit(lambda weight, grad: weight - 1e-6 * grad)

    def train(workers: jx.HostAggregator) -> jax.Array:
        w = weight
        for _ in range(steps):
            mean = workers.aggregate(gradient(w, depth))
            w = w if mean is None else apply(w, mean)
        mean = workers.flush()
        return w if mean is None else apply(w, mean)

    def alone(run: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: [jax.block_until_ready(run()) for _ in range(steps)]

    # Deepen the model until it takes as long as the exchange.
    depth = 16
    parts = alone(lambda: gradient(weight, depth)), alone(lambda: blocking.aggregate(weight))
    for _ in range(2):
        compute, exchange = race(*parts, calls=1, rounds=1)
        depth = max(1, round(depth * exchange / compute))
    trainings = lambda: train(blocking), lambda: train(delayed)
    *times, compute, exchange = race(*trainings, *parts, calls=1, rounds=4)
    note = f"; compute / exchange alone {milliseconds(compute / steps, exchange / steps)}"
    show("a step over a 1 Gbit/s link: blocking / delay=1", *(t / steps for t in times), 1.5, note)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        {"small_leaves": small_leaves, "table": table, "overlap": overlap}[name](
            sys.argv[1] == "tiny"
        )
