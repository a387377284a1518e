"""Pooled lookups on a GPU, in a form for which XLA stores no rows."""

from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._engine.bags import Bags
from jaxopt_ext._pooled import Pooled, expanded

# From a warp's length on, XLA may store the rows transposed in order to sum them. Beyond the
# end, one thread for each sum would be too few.
LENGTHS = range(32, 1025)


def sums(bags: Bags, dtype: DTypeLike) -> Array | None:
    """As windows, which XLA fuses with the gather. None where the plain sum does as well."""
    length = bags.ids.size // bags.count
    if bags.owners is not None or length not in LENGTHS:
        return None
    weights = bags.weights.astype(bags.summed_dtype(dtype))
    rows = expanded(Pooled(bags.table.reshape(-1, bags.width), bags.ids, weights), bags.casts)
    window = length, 1
    return lax.reduce_window(rows, rows.dtype.type(0), lax.add, window, window, "VALID").astype(
        dtype
    )
