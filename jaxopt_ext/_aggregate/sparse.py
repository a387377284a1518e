"""A `RowSparse` before and after its ids and rows are gathered."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import sums
from jaxopt_ext._row_sparse import RowSparse, flat_rows, from_valid_rows


def contribution(leaf: RowSparse, count: Array, wire_dtype: DTypeLike) -> tuple[Array, Array]:
    """This worker's distinct ids, then padding, and their rows. With no samples it lists none."""
    ids, rows = flat_rows(leaf)
    ids = jnp.where(count == 0, indexing.PADDING, ids)
    ids, rows = sums.merge(WeightedRows(ids, rows), leaf.num_rows)
    return ids[: leaf.num_rows], rows[: leaf.num_rows].astype(wire_dtype)


def mean(ids: Array, rows: Array, shares: Array, like: jax.ShapeDtypeStruct) -> RowSparse:
    """The mean of the contributions that are stacked in `ids` and `rows`, with distinct ids.

    A GPU adds repeats in no fixed order, so replicas would drift apart if any were left for the
    optimizer. No worker repeats an id, and adding them one after another fixes the order.
    """
    num_rows, wide = like.shape[0], at_least_float32(like.dtype)
    merged_ids, slots = indexing.distinct(ids.ravel())
    merged_ids = merged_ids[:num_rows]
    slots = jnp.where(ids >= 0, slots.reshape(ids.shape), indexing.PADDING)

    def add_worker(total: Array, worker: tuple[Array, Array, Array]) -> tuple[Array, None]:
        slots, rows, share = worker
        return indexing.scatter_add(total, slots, rows.astype(wide) * share), None

    total = jnp.zeros((merged_ids.size, *like.shape[1:]), wide)
    if ids.size:
        workers = (slots, rows, shares.astype(wide))
        total, _ = lax.scan(add_worker, vary_alike(total, workers), workers)
    return from_valid_rows(merged_ids, total.astype(like.dtype), num_rows)
