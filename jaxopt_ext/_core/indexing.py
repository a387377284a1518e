"""Reading, writing and merging rows by flat int32 ids, among which -1 is padding."""

import operator
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core.dtypes import at_least_float32, with_dtype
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
    """`x`, which has one entry for each row of `like`, shaped to broadcast against it."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def without_padding(ids: Array, rows: Array) -> Array:
    """`rows`, with zeros at the padding."""
    return jnp.where(along_rows(ids >= 0, rows), rows, jnp.zeros((), rows.dtype))


def take(table: Array, ids: Array) -> Array:
    """The rows at `ids`, on every device. Padding reads row 0."""

    def read(table: Array, ids: Array) -> Array:
        # Clipped by hand too, or `checkify` would report the padding.
        inside = jnp.clip(ids, 0, table.shape[0] - 1)
        return table.at[inside].get(mode="clip", wrap_negative_indices=False)

    return with_automatic_sharding(read, PartitionSpec(), table, replicate(ids))


def put(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` at the distinct `ids`."""
    return _scatter("set", table, ids, rows)


def put_in_bounds(table: Array, ids: Array, rows: Array, first_row: Array) -> Array:
    """As `put`, but with no index that `checkify` would report. `first_row` is `table[:1]`."""
    if ids.size == 0:
        return table
    # Padding repeats a real write, or else leaves row 0 as it is.
    slot = jnp.argmax(ids, keepdims=True)
    real = take(ids, slot)
    spare = jnp.where(along_rows(real >= 0, rows), take(rows, slot), first_row)
    rows = jnp.where(along_rows(ids >= 0, rows), rows, spare)
    return put(table, jnp.where(ids >= 0, ids, jnp.maximum(real, 0)), rows)


def add_in_bounds(table: Array, ids: Array, rows: Array) -> Array:
    """As `scatter_add`, but with no index that `checkify` would report."""
    return scatter_add(table, jnp.maximum(ids, 0), without_padding(ids, rows))


def flag(flags: Array, ids: Array) -> Array:
    """`flags`, which has one for each row, with those at `ids` set."""
    return _scatter("max", flags, jnp.maximum(ids, 0), ids >= 0)


def listed(ids: Array, num_rows: int) -> Array:
    """For each row, whether it is among `ids`."""
    return flag(*vary_alike((jnp.zeros(num_rows, bool), ids)))


def full_ids(listed: Array) -> Array:
    """From a flag for each row, an id for each, with padding where it is not listed."""
    return jnp.where(listed, jnp.arange(listed.shape[0], dtype=jnp.int32), PADDING)


def scatter_add(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` added one by one, which suits distinct ids, or a wide table of zeros."""
    return _scatter("add", table, ids, rows)


def fill_zeros(zeros: Array, ids: Array, rows: Array) -> Array:
    """`zeros` with the sums of `rows` at `ids`. In 16 bits they are rounded only once."""
    if zeros.dtype == at_least_float32(zeros.dtype, rows.dtype):
        return add_in_bounds(zeros, ids, rows)
    ids, rows = merge(ids, rows)
    return put_in_bounds(zeros, ids, rows, jnp.zeros((), zeros.dtype))


def _scatter(method: str, table: Array, ids: Array, rows: Array) -> Array:
    def write(table: Array, ids: Array, rows: Array) -> Array:
        return getattr(table.at[ids], method)(rows, mode="drop", wrap_negative_indices=False)

    ids, rows = replicate((ids, with_dtype(rows, table.dtype)))
    return with_automatic_sharding(write, spec_of(table), table, ids, rows)


def after(ids: Array, reads: Iterable[Array]) -> Array:
    """`ids`, made to depend on `reads`. XLA copies a table unless its write follows every read."""
    for x in reads:
        if x.size and jax.typeof(x).mat.varying <= jax.typeof(ids).mat.varying:
            is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            first = _first(jax.random.key_data(x) if is_key else x)
            with jax.sharding.use_abstract_mesh(mesh_of(ids)):
                first = on_current_mesh(first)
            ids = jnp.where((first < 1) & (first > 1), 0, ids)  # XLA cannot see that it is false.
    return ids


def _first(x: Array) -> Array:
    """Its first element, for which no other has to travel."""
    read = operator.itemgetter((0,) * x.ndim)
    if any(spec_of(x)):
        return with_automatic_sharding(read, PartitionSpec(), x)
    with jax.sharding.use_abstract_mesh(mesh_of(x)):
        return read(x)


@jax.jit
def distinct(ids: Array) -> tuple[Array, Array]:
    """The distinct ids in rising order and then padding, and the slot of each id among them."""
    ids = replicate(ids)
    if ids.size == 0:
        return ids, ids
    ordered, ranks = sort_with_ranks(ids.astype(jnp.uint32))  # Unsigned, so padding comes last.
    slots = lax.cumsum((ordered != jnp.concatenate([ordered[:1], ordered[:-1]])).astype(jnp.int32))
    return put(jnp.full_like(ids, PADDING), slots, ordered), take(slots, ranks)


@jax.jit
def merge(ids: Array, rows: Array) -> tuple[Array, Array]:
    """The `distinct` ids, each with the sum of its rows in at least float32; zeros at padding."""
    ids, rows = replicate((ids, rows.astype(at_least_float32(rows.dtype))))
    merged_ids, slots = distinct(ids)
    total = partial(jax.ops.segment_sum, num_segments=ids.size)
    slots = jnp.where(ids >= 0, slots, PADDING)
    return merged_ids, with_automatic_sharding(total, PartitionSpec(), rows, slots)
