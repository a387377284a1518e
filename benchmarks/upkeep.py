"""Accumulating across calls, resetting rows and settling."""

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


def between_steps(tx: optax.GradientTransformation) -> None:
    def run(fn: Any) -> Jitted:
        return Jitted(fn, (table(), tx.init(table())), list(jax.device_put(draw_ids("uniform"))))

    seconds = race(
        {
            "step": training(lambda table, ids: table[ids], table(), tx, draw_ids("uniform")),
            "reset": run(lambda table, state, ids: (table, jx.reset_rows(tx, state, table, ids))),
            "settle": run(lambda table, state, ids: jx.settle(tx, state, table)),
        }
    )
    compare("reset_rows / a step on as many ids", seconds["reset"], seconds["step"])
    compare("settle / that step", seconds["settle"], seconds["step"])


def main() -> None:
    accumulating(jx.adam(0.01))
    between_steps(jx.adam(0.01))
