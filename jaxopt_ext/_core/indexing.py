"""Reading, writing and merging rows by flat int32 ids, among which -1 is padding."""

import operator
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core.dtypes import at_least_float32, narrowed, with_dtype
from jaxopt_ext._core.jax_internals import sort_with_ranks
from jaxopt_ext._core.sharding import (
    mesh_of,
    on_current_mesh,
    replicate,
    spec_of,
    vary_alike,
    with_automatic_sharding,
)

PADDING = -1


def along_rows(x: Array, like: Array) -> Array:
    """Reshapes `x`, which has one entry for each row of `like`, to broadcast against it."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def without_padding(ids: Array, rows: Array) -> Array:
    """Returns `rows` with zeros wherever `ids` has padding."""
    return jnp.where(along_rows(ids >= 0, rows), rows, jnp.zeros((), rows.dtype))


@jax.jit
def take(table: Array, ids: Array) -> Array:
    """Returns the rows at `ids`, replicated on every device. Padding reads row 0."""

    def read(table: Array, ids: Array) -> Array:
        # Clipped by hand too, or `checkify` would report the padding.
        inside = jnp.clip(ids, 0, table.shape[0] - 1)
        return table.at[inside].get(mode="clip", wrap_negative_indices=False)

    return with_automatic_sharding(read, PartitionSpec(), table, replicate(ids))


def put(table: Array, ids: Array, rows: Array) -> Array:
    """Writes `rows` to the distinct `ids` of `table`, and drops the padding."""
    return _scatter("set", table, ids, rows)


def put_in_bounds(table: Array, ids: Array, rows: Array, first_row: Array) -> Array:
    """Does what `put` does, with no index that `checkify` reports. `first_row` is `table[:1]`."""
    if ids.size == 0:
        return table
    # Padding repeats a real write, or else leaves row 0 as it is.
    slot = jnp.argmax(ids, keepdims=True)
    real = take(ids, slot)
    spare = jnp.where(along_rows(real >= 0, rows), take(rows, slot), first_row)
    rows = jnp.where(along_rows(ids >= 0, rows), rows, spare)
    return put(table, jnp.where(ids >= 0, ids, jnp.maximum(real, 0)), rows)


def add_in_bounds(table: Array, ids: Array, rows: Array) -> Array:
    """Does what `scatter_add` does, with no index that `checkify` reports."""
    return scatter_add(table, jnp.maximum(ids, 0), without_padding(ids, rows))


def flag(flags: Array, ids: Array) -> Array:
    """Sets the flags of the rows `ids`, in an array that has one flag for each row."""
    return _scatter("max", flags, jnp.maximum(ids, 0), ids >= 0)


def listed(ids: Array, num_rows: int) -> Array:
    """Returns for each row whether it is among `ids`."""
    return flag(*vary_alike((jnp.zeros(num_rows, bool), ids)))


def full_ids(listed: Array) -> Array:
    """Returns each row's own id if its flag is set, and padding otherwise."""
    return jnp.where(listed, jnp.arange(listed.shape[0], dtype=jnp.int32), PADDING)


def scatter_add(table: Array, ids: Array, rows: Array) -> Array:
    """Adds `rows` one by one, rounding to the table's dtype each time.

    Repeated ids thus lose precision, unless `table` starts as zeros of at least float32.
    """
    return _scatter("add", table, ids, rows)


def fill_zeros(zeros: Array, ids: Array, rows: Array) -> Array:
    """Writes the sum of each id's `rows` into `zeros`. A 16-bit sum is rounded only once."""
    if zeros.dtype == at_least_float32(zeros.dtype, rows.dtype):
        return add_in_bounds(zeros, ids, rows)
    ids, rows = merge(ids, rows)
    return put_in_bounds(zeros, ids, narrowed(rows, zeros.dtype), jnp.zeros((), zeros.dtype))


def _scatter(method: str, table: Array, ids: Array, rows: Array) -> Array:
    def write(table: Array, ids: Array, rows: Array) -> Array:
        return getattr(table.at[ids], method)(rows, mode="drop", wrap_negative_indices=False)

    ids, rows = replicate((ids, with_dtype(rows, table.dtype)))
    return with_automatic_sharding(write, spec_of(table), table, ids, rows)


def after(ids: Array, reads: Iterable[Array]) -> Array:
    """Returns `ids` unchanged, but computed from `reads`, so that a write at them comes later.

    XLA copies a table unless it can prove that its write follows every read of it.
    """
    for x in reads:
        if x.size and jax.typeof(x).mat.varying <= jax.typeof(ids).mat.varying:
            first = first_element(x)
            with jax.sharding.use_abstract_mesh(mesh_of(ids)):
                first = on_current_mesh(first)
            ids = jnp.where((first < 1) & (first > 1), 0, ids)  # XLA cannot see that it is false.
    return ids


def first_element(x: Array) -> Array:
    """Returns the first element of `x`, without gathering the others from their devices."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    read = operator.itemgetter((0,) * x.ndim)
    if any(spec_of(x)):
        return with_automatic_sharding(read, PartitionSpec(), x)
    with jax.sharding.use_abstract_mesh(mesh_of(x)):
        return read(x)


@jax.jit
def distinct(ids: Array) -> tuple[Array, Array]:
    """Returns the distinct ids, sorted and then padded, and the slot of each id among them."""
    ids = replicate(ids)
    if ids.size == 0:
        return ids, ids
    ordered, ranks = sort_with_ranks(ids.astype(jnp.uint32))  # Unsigned, so padding comes last.
    slots = lax.cumsum((ordered != jnp.concatenate([ordered[:1], ordered[:-1]])).astype(jnp.int32))
    return put(jnp.full_like(ids, PADDING), slots, ordered), take(slots, ranks)


@jax.jit
def merge(ids: Array, rows: Array) -> tuple[Array, Array]:
    """Returns the `distinct` ids and the sum of each one's rows, in at least float32.

    The sums at padding are zeros.
    """
    ids, rows = replicate((ids, rows.astype(at_least_float32(rows.dtype))))
    merged_ids, slots = distinct(ids)
    total = partial(jax.ops.segment_sum, num_segments=ids.size)
    slots = jnp.where(ids >= 0, slots, PADDING)
    return merged_ids, with_automatic_sharding(total, PartitionSpec(), rows, slots)
