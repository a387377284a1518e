"""How far training ends from Optax's, with gradients taken from the weights being trained.

A distance is a share of the distance that Optax's tables moved. Training amplifies rounding, so
each stands beside that of Optax from itself, with each batch summed in the opposite order.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks import tasks
from benchmarks.timing import OURS, report

RATE = 0.005


class Case(NamedTuple):
    # From `optax` or `jx`, and the number of steps, to the optimizer of each part of the run.
    optimizers: Callable[[Any, int], list[optax.GradientTransformation]]
    target: float = 0.1  # Percent.
    projects_rows: bool = False


def cosine(steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0.0, 2 * RATE, steps // 10, steps)


def adamw(library: Any, rate: Any, **options: Any) -> optax.GradientTransformation:
    return library.adamw(rate, **{"weight_decay": 0.1} | options)


def injected(library: Any, rate: Any, **options: Any) -> optax.GradientTransformation:
    return optax.inject_hyperparams(library.adamw)(rate, weight_decay=0.1, **options)


def changing_betas(library: Any, steps: int) -> optax.GradientTransformation:
    b1, b2 = optax.linear_schedule(0.95, 0.8, steps), optax.linear_schedule(0.99, 0.999, steps)
    return injected(library, RATE, b1=b1, b2=b2)


def on_a_plateau(library: Any, steps: int) -> optax.GradientTransformation:
    # No loss counts as better, so that rounding cannot decide when the rate falls.
    plateau = optax.contrib.reduce_on_plateau(0.5, patience=steps // 4, rtol=1.0)
    return optax.chain(adamw(library, RATE), plateau)


def scaled_after(library: Any, steps: int) -> optax.GradientTransformation:
    return optax.chain(adamw(library, 1.0), optax.scale_by_schedule(cosine(steps)))


def clipped_before(library: Any, steps: int) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(0.05), adamw(library, cosine(steps)))


def resumed(library: Any, steps: int) -> list[optax.GradientTransformation]:
    return [adamw(library, RATE, weight_decay=0.0), adamw(library, RATE / 5, weight_decay=0.5)]


TO_ZERO = "a schedule that decays to 0"
CASES = {
    "a constant rate": Case(lambda x, steps: [adamw(x, RATE)]),
    TO_ZERO: Case(lambda x, steps: [adamw(x, cosine(steps))]),
    "that schedule, injected": Case(lambda x, steps: [injected(x, cosine(steps))]),
    "that schedule, chained after": Case(lambda x, steps: [scaled_after(x, steps)]),
    "a plateau": Case(lambda x, steps: [on_a_plateau(x, steps)]),
    "changing betas": Case(lambda x, steps: [changing_betas(x, steps)]),
    "Nesterov": Case(lambda x, steps: [adamw(x, cosine(steps), nesterov=True)]),
    "clipping before": Case(lambda x, steps: [clipped_before(x, steps)]),
    "rows projected after": Case(lambda x, steps: [adamw(x, cosine(steps))], projects_rows=True),
    "resumed with another rate and decay": Case(resumed),
    "`eps` like the gradient": Case(lambda x, steps: [adamw(x, cosine(steps), eps=1e-4)], 1.0),
    "`b1=0.999`": Case(lambda x, steps: [adamw(x, RATE / 5, b1=0.999)]),
    "`b2=0.8`": Case(lambda x, steps: [adamw(x, RATE / 5, b2=0.8)]),
    "`b2=0.8`, injected": Case(lambda x, steps: [injected(x, RATE / 5, b2=0.8)]),
    "SGD with momentum": Case(lambda x, steps: [x.sgd(cosine(steps), 0.9)]),
    "Adadelta": Case(lambda x, steps: [x.adadelta(1.0)]),
}


def trained(task: tasks.Task, case: Case, library: ModuleType, batches: Any) -> Any:
    """The last parameters."""

    def step(tx: Any, carry: Any, batch: Any) -> Any:
        params, state = carry
        loss, grads = jax.value_and_grad(task.loss)(params, batch)
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, value=loss)
        params = optax.apply_updates(params, updates)
        if case.projects_rows:
            params = tasks.limited(params, task.listed(batch), task.norm_limit)
        return (params, state), None

    optimizers = case.optimizers(library, len(batches[0]))
    params = task.init(0, jnp.float32)
    carry = params, optimizers[0].init(params)
    parts = zip(*(np.array_split(x, len(optimizers)) for x in batches), strict=True)
    for tx, part in zip(optimizers, parts, strict=True):
        jit = OURS if library is jx else jax.jit
        carry, _ = jit(partial(jax.lax.scan, partial(step, tx)), donate_argnums=0)(carry, part)
    return carry[0]


def distance(task: tasks.Task, found: Any, expected: Any) -> float:
    def between(one: Any, other: Any) -> float:
        return float(optax.tree.norm(optax.tree.sub(one, other)))

    return 100 * between(found, expected) / between(expected, task.init(0, jnp.float32))


def measure(title: str, task: tasks.Task, steps: int, names: list[str]) -> None:
    batches = [x[:steps] for x in task.batches(task.batch, 0)]
    for name in names:
        case = CASES[name]
        expected = trained(task, case, optax, batches)
        reordered = trained(task, case, optax, [x[:, ::-1] for x in batches])
        ours = distance(task, trained(task, case, jx, batches), expected)
        note = f"{ours:.4f}%; Optax from itself {distance(task, reordered, expected):.4f}%"
        report(f"{title}, {name}: % from Optax", ours, note, at_most=case.target)


def main() -> None:
    measure("MovieLens", tasks.movielens(width=16), 1000, list(CASES))
    measure("MovieLens in bags", tasks.movielens_bags(), 1000, [TO_ZERO])
    measure("WordNet", tasks.wordnet(), 400, ["a constant rate", TO_ZERO, "rows projected after"])
