"""Pooled lookups on a GPU, in a form for which XLA stores no rows."""

from dataclasses import replace

import jax
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._kernels.bags import Bags

# From a warp's length on, XLA may store the rows transposed in order to sum them. Beyond the
# end, one thread for each sum would be too few.
LENGTHS = range(32, 1025)


def sums(bags: Bags, dtype: DTypeLike) -> Array | None:
    """As windows, which XLA fuses with the gather. None where the plain sum does as well."""
    length = bags.rows.ids.size // bags.count
    if bags.is_jagged or length not in LENGTHS:
        return None
    source_ids, weights = bags.rows.factors()
    weights = weights.astype(bags.summed_dtype(dtype))
    rows = indexing.without_padding(source_ids, _read(bags, source_ids))
    for cast in (*bags.casts, weights.dtype):
        rows = rows.astype(cast)
    rows *= weights[:, None]
    window = length, 1
    totals = lax.reduce_window(rows, rows.dtype.type(0), lax.add, window, window, "VALID")
    return totals.astype(dtype)


def _read(bags: Bags, source_ids: Array) -> Array:
    table = bags.rows.source

    def rows_of(array: Array) -> Array:
        return indexing.take(array.reshape(table.size // bags.width, -1), source_ids)

    if bags.reading is None:
        return rows_of(table)
    reading = replace(bags.reading, others=jax.tree.map(rows_of, bags.reading.others))
    return reading.position(rows_of(table))
