"""Accumulating across calls, and resetting rows."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_ext as jx
from benchmarks.ids import IDS, ROWS, WIDTH, draw_ids
from benchmarks.rewrite import training
from benchmarks.timing import Jitted, compare, race

EVERY_K = 4


def table() -> jax.Array:
    return jnp.full((ROWS, WIDTH), 0.01, jnp.float32)


def accumulating(tx: optax.GradientTransformation) -> None:
    def cycle(tx: Any, is_sparse: bool = True) -> Any:
        """So that every timing holds one step and the calls before it."""
        run = training(lambda table, ids: table[ids], table(), tx, draw_ids("uniform"), is_sparse)

        def calls() -> None:
            for _ in range(EVERY_K):
                run()

        return calls

    contestants = {
        "optax": cycle(optax.MultiSteps(optax.adam(0.01), EVERY_K), is_sparse=False),
        "ours": cycle(jx.multi_steps(tx, EVERY_K, IDS)),
        "steps": cycle(tx),
        "joined": training(
            lambda table, ids: table[ids], table(), tx, draw_ids("uniform", count=EVERY_K * IDS)
        ),
    }
    seconds = {name: total / EVERY_K for name, total in race(contestants).items()}
    work = f"a call, of {EVERY_K} that make a step"
    compare(f"{work}: optax.MultiSteps / jx.multi_steps", seconds["optax"], seconds["ours"])
    compare(
        f"{work}: jx.multi_steps / a step of its own", seconds["ours"], seconds["steps"], at_most=1
    )
    compare(f"{work}: its share of one joined step / that", seconds["joined"], seconds["steps"])


def resetting(tx: optax.GradientTransformation) -> None:
    def reset(table: jax.Array, state: Any, ids: jax.Array) -> Any:
        return table, jx.reset_rows(tx, state, table, ids)

    batches = draw_ids("uniform")
    step, earlier = (training(lambda x, ids: x[ids], table(), tx, batches) for _ in range(2))
    earlier()  # So that the rows lag.
    seconds = race(
        {"step": step, "reset": Jitted(reset, earlier.carry, list(jax.device_put(batches)))}
    )
    compare("reset_rows / a step on as many ids", seconds["reset"], seconds["step"])


def main() -> None:
    accumulating(jx.adam(0.01))
    resetting(jx.adam(0.01))
