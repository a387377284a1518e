"""Held-out quality, time and memory of each way to train a table: `python -m benchmarks.quality`.

Every optimizer starts from three rates a factor of about 3 apart, and the search goes on for as
long as the best on the validation split is at an end. The test split is then read at three seeds.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks import tasks
from benchmarks.timing import OURS, Jitted, race
from examples.wordnet.model import training_step

RATES = [float(f"{digit}e{power}") for power in range(-5, 2) for digit in (1, 3)]
SEEDS = range(3)
TASKS = {"wordnet": tasks.wordnet, "movielens": tasks.movielens}
FIRST_GUESS = {"wordnet": (0.01, 0.3), "movielens": (0.003, 0.1)}  # For Adam, and for Adagrad.


class Recipe(NamedTuple):
    optimizer: Callable[..., optax.GradientTransformation]
    dtype: Any = jnp.float32
    batch_factor: int = 1


RECIPES = {
    "dense `optax.adam`": Recipe(optax.adam),
    "dense `optax.adam`, 8x the batch": Recipe(optax.adam, batch_factor=8),
    "`adam`": Recipe(jx.adam),
    "lazy `adam`": Recipe(partial(jx.adam, catch_up=False)),
    "lazy `adam`, `b1=0`": Recipe(partial(jx.adam, b1=0, catch_up=False)),
    "`rowwise_adagrad`": Recipe(jx.rowwise_adagrad),
    "`rowwise_adagrad`, bfloat16": Recipe(jx.rowwise_adagrad, jnp.bfloat16),
    "`rowwise_adagrad`, bfloat16, to nearest": Recipe(
        partial(jx.rowwise_adagrad, stochastic_rounding=False), jnp.bfloat16
    ),
}


class Run(NamedTuple):
    jit: Callable[..., Any]
    train: Callable[..., Any]  # On stacked batches.
    start: tuple[Any, Any]
    batches: Any


def prepare(task: tasks.Task, recipe: Recipe, rate: float, seed: int) -> Run:
    batches = task.batches(task.batch * recipe.batch_factor, seed)
    tx = recipe.optimizer(optax.linear_schedule(rate, 0, len(batches[0])))
    step = training_step(tx, task.loss)
    jit = jax.jit if recipe.optimizer is optax.adam else OURS

    def advance(carry: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], None]:
        params, state, _ = step(*carry, batch)
        return (params, state), None

    def train(params: Any, state: Any, batches: Any) -> Any:
        return jax.lax.scan(advance, (params, state), batches)[0]

    params = task.init(seed, recipe.dtype)
    return Run(jit, train, (params, tx.init(params)), batches)


def trained(task: tasks.Task, recipe: Recipe, rate: float, seed: int) -> dict[str, float]:
    jit, train, start, batches = prepare(task, recipe, rate, seed)
    params, _ = jit(train, donate_argnums=(0, 1))(*start, batches)
    return {split: task.quality(params, split) for split in ("validation", "test")}


def tune(score: Callable[[float], float], guess: float) -> float:
    low, high = RATES.index(guess) - 1, RATES.index(guess) + 1
    while True:
        best = max(range(low, high + 1), key=lambda i: score(RATES[i]))
        if low < best < high or best in (0, len(RATES) - 1):
            return RATES[best]
        low, high = min(low, best - 1), max(high, best + 1)


def compare(name: str, log: Path, timed: bool) -> None:
    task = TASKS[name]()
    done = json.loads(log.read_text()) if log.exists() else {}

    def result(label: str, rate: float, seed: int = 0) -> dict[str, float]:
        key = ", ".join([name, label, str(rate), str(seed)])
        if key not in done:
            done[key] = trained(task, RECIPES[label], rate, seed)
            log.write_text(json.dumps(done, indent=1))
        return done[key]

    rates, scores = {}, {}
    for label in RECIPES:
        score = lambda rate, label=label: task.sign * result(label, rate)["validation"]
        rates[label] = tune(score, FIRST_GUESS[name]["adagrad" in label])
        scores[label] = [result(label, rates[label], seed)["test"] for seed in SEEDS]
    if not timed:
        return

    runs, scale, sizes = {}, {}, {}
    for label, recipe in RECIPES.items():
        jit, train, start, batches = prepare(task, recipe, rates[label], 0)
        steps = len(batches[0]) // 200 + 1
        chunks = [tuple(x[i * steps : (i + 1) * steps] for x in batches) for i in range(20)]
        count = sum(x.size for x in jax.tree.leaves(start[0]))
        sizes[label] = sum(x.nbytes for x in jax.tree.leaves(start)) / count
        runs[label], scale[label] = Jitted(train, start, chunks, jit), len(batches[0]) / steps
    seconds = race(runs)
    spread = lambda x: f"{np.mean(x):.3f} ± {np.std(x, ddof=1):.3f}"
    print(
        f"\n| {name} | rate | {task.metric} | seconds | bytes a parameter |\n|---|---|---|---|---|"
    )
    for label in RECIPES:
        time = seconds[label] * scale[label]
        cells = label, rates[label], spread(scores[label]), f"{time:.1f}", f"{sizes[label]:.1f}"
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, action="append")
    parser.add_argument(
        "--log", type=Path, default="quality.json", help="finished runs, to resume from"
    )
    parser.add_argument("--no-timing", action="store_true", help="only fill the log")
    args = parser.parse_args()
    for name in args.task or TASKS:
        compare(name, args.log, not args.no_timing)
