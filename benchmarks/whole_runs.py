"""Whole jobs from a cold start, ours under `jx.jit` against Optax under `jax.jit`.

Each side of each job runs once, in a fresh process with empty caches. Its clock covers making the
parameters, compiling, training, evaluating at intervals, and copying the final table to NumPy.
Only Python's imports and drawing the ids are left out. `--tiny` checks that the jobs run, and its
figures mean nothing.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks.ids import IDS, WIDTH
from benchmarks.timing import OURS, compare, report

RATE, BAG_LENGTH = 1e-3, 8
EVALUATE_EVERY, HELD_OUT_BATCHES, QUERIES = 100, 8, 16
SIDES = {"optax": (optax.adamw, jax.jit), "ours": (jx.adamw, OURS)}


class Job(NamedTuple):
    rows: int
    hidden: tuple[int, ...]  # The widths of the dense layers.
    steps: int


JOBS = {
    "a short run": Job(100_000, (64,), 200),
    "large dense layers": Job(100_000, (1024, 1024), 400),
    "a moderate table": Job(100_000, (64,), 2000),
    "a large table": Job(1_000_000, (64,), 500),
}
TINY_JOBS = {"a rehearsal": Job(20_000, (8,), 5)}


class Result(NamedTuple):
    seconds: float
    first_step_seconds: float  # Nearly all of it is compiling.
    step_seconds: float  # The median.
    held_out_loss: float


def draw_batches(rows: int, count: int) -> np.ndarray:
    """Draws bags of ids that roughly follow Zipf's law, with the popular rows anywhere."""
    rng = np.random.default_rng(0)
    ranks = rows ** rng.random((count, IDS // BAG_LENGTH, BAG_LENGTH)) - 1
    return rng.permutation(rows).astype(np.int32)[ranks.astype(np.int32)]


def initial_params(job: Job) -> optax.Params:
    rng = np.random.default_rng(1)

    def normal(shape: tuple[int, int], scale: float) -> jax.Array:
        return jnp.asarray(scale * rng.standard_normal(shape, np.float32))

    layers = [normal(shape, shape[0] ** -0.5) for shape in pairwise((WIDTH, *job.hidden, 1))]
    return {"table": normal((job.rows, WIDTH), 0.1), "layers": layers}


def loss(params: optax.Params, ids: jax.Array) -> jax.Array:
    """The model averages the rows of each bag, and predicts the share of its ids that are odd."""
    *hidden, last = params["layers"]
    x = params["table"][ids].mean(-2)
    for layer in hidden:
        x = jax.nn.relu(x @ layer)
    return optax.sigmoid_binary_cross_entropy((x @ last)[..., 0], (ids % 2).mean(-1)).mean()


def evaluation(params: optax.Params, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the held-out loss, and the best match of a few rows among all rows.

    The search reads the whole table, as a ranking metric does, so every row has to catch up.
    """
    table = params["table"]
    return loss(params, ids), jnp.argmax(table @ table[:QUERIES].T, axis=0)


def run_job(job: Job, side: str) -> Result:
    batches = draw_batches(job.rows, HELD_OUT_BATCHES + job.steps)
    held_out, training = batches[:HELD_OUT_BATCHES], batches[HELD_OUT_BATCHES:]
    adamw, jit = SIDES[side]

    start = time.perf_counter()
    tx = adamw(RATE)

    def step(params: optax.Params, state: optax.OptState, ids: jax.Array) -> tuple:
        updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    train_step, evaluate = jit(step, donate_argnums=(0, 1)), jit(evaluation)
    params = initial_params(job)
    state, times = tx.init(params), []
    for done, ids in enumerate(training, 1):
        before = time.perf_counter()
        params, state = jax.block_until_ready(train_step(params, state, ids))
        times.append(time.perf_counter() - before)
        if done % EVALUATE_EVERY == 0 or done == job.steps:
            held_out_loss, _ = jax.block_until_ready(evaluate(params, held_out))
    np.array(params["table"])
    seconds = time.perf_counter() - start
    return Result(seconds, times[0], statistics.median(times), float(held_out_loss))


def from_a_cold_start(job: Job, side: str) -> Result:
    with tempfile.TemporaryDirectory() as empty:
        env = os.environ | {"XDG_CACHE_HOME": empty, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, "-m", "benchmarks.whole_runs", side, json.dumps(job)]
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=env)
    return Result(*json.loads(printed))


def main(tiny: bool = False) -> None:
    for name, job in (TINY_JOBS if tiny else JOBS).items():
        dense, ours = from_a_cold_start(job, "optax"), from_a_cold_start(job, "ours")
        detail = (
            f"{dense.seconds:.1f} / {ours.seconds:.1f} s; "
            f"the first step {dense.first_step_seconds:.1f} / {ours.first_step_seconds:.1f} s; "
            f"held-out loss {dense.held_out_loss:.5f} / {ours.held_out_loss:.5f}"
        )
        work = f"{name}, {job.rows:,} rows, {job.steps:,} steps: Optax / ours"
        report(f"{work}, the whole run", dense.seconds / ours.seconds, detail)
        compare(f"{work}, a step alone", dense.step_seconds, ours.step_seconds)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [side, job]:
            print(json.dumps(run_job(Job(*json.loads(job)), side)))
        case options:
            main(tiny="--tiny" in options)
