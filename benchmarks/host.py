"""A table on the host, against the same table as a plain array."""

import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks.ids import IDS, ROWS, WIDTH, draw_ids
from benchmarks.timing import Jitted, compare, milliseconds, race, report
from jaxopt_ext._host.calls import by_callback

TX = jx.adam(0.01)


def step(table: jax.Array, state: Any, ids: jax.Array) -> tuple[Any, Any]:
    def loss(table: jax.Array) -> jax.Array:
        rows = table[ids] if ids.ndim == 1 else table[ids].sum(1)
        return optax.l2_loss(rows - 1).sum()

    updates, state = TX.update(jax.grad(loss)(table), state, table)
    return optax.apply_updates(table, updates), state


def training(table: jax.Array, batches: np.ndarray, by_python: bool = False) -> Callable[[], None]:
    with by_callback(by_python):
        jitted = Jitted(step, (table, TX.init(table)), list(jax.device_put(batches)))

    def run() -> None:
        with by_callback(by_python):
            jitted()

    for _ in range(200):  # So that the pages of the rows are mapped.
        run()
    return run


def main() -> None:
    works = {
        f"{IDS:,} uniform ids": draw_ids("uniform"),
        f"{IDS:,} Zipf ids": draw_ids("zipf"),
        "64 ids": draw_ids("uniform", count=64),
        "2,048 bags of 32": draw_ids("zipf", count=2048 * 32).reshape(-1, 2048, 32),
    }
    values = np.full((ROWS, WIDTH), 0.01, np.float32)
    for work, batches in works.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds = race(
                {
                    "plain": training(jnp.array(values), batches),
                    "memory": training(jx.on_host(values), batches),
                    "files": training(jx.on_host(values, folder), batches),
                    "callback": training(jx.on_host(values), batches, by_python=True),
                }
            )
        plain = seconds["plain"]
        compare(f"{work}: in host memory / plain", seconds["memory"], plain, at_most=1.2)
        compare(f"{work}: in cached files / plain", seconds["files"], plain, at_most=2)
        extra, detail = (
            1e3 * (seconds["callback"] - plain),
            milliseconds(seconds["callback"], plain),
        )
        report(f"{work}: ms more by an accelerator's route", extra, detail, at_most=1)
