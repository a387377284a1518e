"""The table, the ids and the steps that several benchmarks share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks.ids import IDS, ROWS, WIDTH, draw_ids
from benchmarks.timing import OURS, Jitted
from jaxopt_ext._row_sparse import from_valid_rows


def gradients(kind: str = "uniform", rows: int = ROWS, count: int = IDS) -> list[Any]:
    values = jnp.array(np.random.default_rng(0).standard_normal((count, WIDTH), np.float32))
    return [(jnp.array(ids), values) for ids in draw_ids(kind, rows, count)]


def as_row_sparse(batches: list[Any], rows: int = ROWS) -> list[jx.RowSparse]:
    """Built ahead of the timing, and on one array of values, as PyTorch's gradients are."""
    return [from_valid_rows(ids, values, rows) for ids, values in batches]


def through_update(tx: Any, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def on_rows(tx: Any, take_step: Callable[..., Any] = jx.step) -> Callable[..., Any]:
    return lambda table, state, grad: take_step(tx, grad, state, table)


def on_scattered(tx: Any) -> Callable[..., Any]:
    def step(table: jax.Array, state: Any, batch: Any) -> Any:
        return through_update(tx, jnp.zeros_like(table).at[batch[0]].add(batch[1]), state, table)

    return step


def on_table(
    tx: Any,
    batches: list[Any],
    step: Any = None,
    rows: int = ROWS,
    dtype: Any = jnp.float32,
    jit: Any = OURS,
) -> Jitted:
    table = jnp.ones((rows, WIDTH), dtype)
    batches = batches if step else as_row_sparse(batches, rows)
    return Jitted(step or on_rows(tx), (table, tx.init(table)), batches, jit)


def megabytes(run: Jitted) -> str:
    return f"{run.temporary_bytes / 1e6:.1f} MB of temporaries"
