"""What it costs to train as Optax does: whole steps, from the lookup to the update."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_ext as jx
from benchmarks.ids import BAG_LENGTH, BAGS, IDS, ROWS, WIDTH, draw_ids
from benchmarks.timing import Jitted, compare, race, report
from benchmarks.workloads import megabytes, through_update

RATE = 0.01
WARM_UP = 300  # Steps, so that the rows of each batch have moments, and lag.


def looked_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids]


def pooled(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids.reshape(-1, BAG_LENGTH)].sum(1)


def training(
    tx: Any, read: Callable[..., jax.Array], ids: Any, rows: int = ROWS, is_ours: bool = True
) -> Jitted:
    def step(table: jax.Array, state: Any, ids: jax.Array) -> Any:
        grad = jax.grad(lambda table: optax.l2_loss(read(table, ids) - 1).mean())(table)
        return through_update(tx, grad, state, table)

    table = jnp.full((rows, WIDTH), 0.01)
    step = jx.sparsify(step, strict=True) if is_ours else step
    run = Jitted(step, (table, tx.init(table)), list(jax.device_put(ids)))
    for _ in range(WARM_UP if is_ours else 0):
        run()
    return run


def against_lazy(work: str, read: Callable[..., jax.Array], ids: Any, target: float) -> None:
    runs = {
        "default": training(jx.adamw(RATE), read, ids),
        "lazy": training(jx.adamw(RATE, catch_up=False), read, ids),
        "optax": training(optax.adamw(RATE), read, ids, is_ours=False),
    }
    ours, lazy, dense = race(runs, rounds=15).values()
    note = megabytes(runs["default"])
    compare(f"{work}: AdamW / `catch_up=False`", ours, lazy, note, at_most=target)
    compare(f"{work}: `optax.adamw` / ours", dense, ours)


def ten_times_the_rows() -> None:
    ids = draw_ids("uniform")
    runs = {rows: training(jx.adamw(RATE), looked_up, ids, rows) for rows in (10 * ROWS, ROWS)}
    compare("the same ids in 10M rows / 1M", *race(runs, rounds=15).values(), at_most=1.5)


def state_size() -> None:
    def size(tx: Any) -> int:
        state = jax.eval_shape(tx.init, jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))

    extra = (size(jx.adamw(RATE)) - size(jx.adamw(RATE, catch_up=False))) / ROWS
    report("AdamW's state: bytes a row more than with `catch_up=False`", extra, "", at_most=24)


def main() -> None:
    for kind in ("uniform", "Zipf"):
        against_lazy(f"{IDS:,} {kind} ids", looked_up, draw_ids(kind), 1.5)
        ids = draw_ids(kind, count=BAGS * BAG_LENGTH)
        against_lazy(f"{BAGS:,} bags of {BAG_LENGTH} {kind} ids", pooled, ids, 2)
    ten_times_the_rows()
    state_size()
