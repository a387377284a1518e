"""What it costs to train as Optax does: whole steps, from the lookup to the update."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_ext as jx
from benchmarks.ids import BAG_LENGTH, BAGS, IDS, ROWS, WIDTH, draw_ids
from benchmarks.timing import OURS, Jitted, compare, race
from benchmarks.workloads import megabytes, through_update

RATE = 0.01
WARM_UP = 300  # Steps, so that the rows of each batch have moments, and lag.

Read = Callable[[jax.Array, jax.Array], jax.Array]


def looked_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids]


def pooled(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids.reshape(-1, BAG_LENGTH)].sum(1)


def step_of(tx: Any, read: Read, reads_moments: bool = False) -> Callable[..., Any]:
    """With `reads_moments` the lookup fetches what a position needs, and computes nothing."""

    def step(table: jax.Array, state: Any, ids: jax.Array) -> Any:
        target = 1 + read(state.mu, ids) * read(state.nu, ids) if reads_moments else 1
        grad = jax.grad(lambda table: optax.l2_loss(read(table, ids) - target).mean())(table)
        return through_update(tx, grad, state, table)

    return step


def training(
    tx: Any, step: Callable[..., Any], ids: Any, rows: int = ROWS, jit: Any = OURS
) -> Jitted:
    table = jnp.full((rows, WIDTH), 0.01)
    return Jitted(step, (table, tx.init(table)), list(jax.device_put(ids)), jit)


def ours(tx: Any, read: Read, ids: Any, rows: int = ROWS, **options: bool) -> Jitted:
    run = training(tx, step_of(tx, read, **options), ids, rows)
    for _ in range(WARM_UP):
        run()
    return run


def against_lazy(work: str, read: Read, ids: Any, target: float) -> None:
    lazy, dense = jx.adamw(RATE, catch_up=False), optax.adamw(RATE)
    runs = {
        "default": ours(jx.adamw(RATE), read, ids),
        "lazy": ours(lazy, read, ids),
        "fetching": ours(lazy, read, ids, reads_moments=True),
        "optax": training(dense, step_of(dense, read), ids, jit=jax.jit),
    }
    seconds, note = race(runs, rounds=15), megabytes(runs["default"])
    default, lazy_seconds = seconds["default"], seconds["lazy"]
    compare(f"{work}: AdamW / `catch_up=False`", default, lazy_seconds, note, at_most=target)
    compare(f"{work}: that, also fetching the moments / not", seconds["fetching"], lazy_seconds)
    compare(f"{work}: `optax.adamw` / ours", seconds["optax"], default)


def ten_times_the_rows() -> None:
    ids = draw_ids("uniform")
    runs = {rows: ours(jx.adamw(RATE), looked_up, ids, rows) for rows in (10 * ROWS, ROWS)}
    compare("the same ids in 10M rows / 1M", *race(runs, rounds=15).values(), at_most=1.5)


def main() -> None:
    for kind in ("uniform", "Zipf"):
        against_lazy(f"{IDS:,} {kind} ids", looked_up, draw_ids(kind), 1.5)
        ids = draw_ids(kind, count=BAGS * BAG_LENGTH)
        against_lazy(f"{BAGS:,} bags of {BAG_LENGTH} {kind} ids", pooled, ids, 2)
    ten_times_the_rows()
