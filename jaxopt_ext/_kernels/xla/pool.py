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
    length = bags.ids.size // bags.count
    if bags.owners is not None or length not in LENGTHS:
        return None
    weights = bags.weights.astype(bags.summed_dtype(dtype))
    rows = indexing.without_padding(bags.ids, _read(bags))
    for cast in (*bags.casts, weights.dtype):
        rows = rows.astype(cast)
    rows *= weights[:, None]
    window = length, 1
    return lax.reduce_window(rows, rows.dtype.type(0), lax.add, window, window, "VALID").astype(
        dtype
    )


def _read(bags: Bags) -> Array:
    def rows_of(array: Array) -> Array:
        return indexing.take(array.reshape(bags.table.size // bags.width, -1), bags.ids)

    if bags.reading is None:
        return rows_of(bags.table)
    reading = replace(bags.reading, slots=jax.tree.map(rows_of, bags.reading.slots))
    return reading.position(rows_of(bags.table))
