"""Packs the leaves of a tree into the buffers that workers exchange, and unpacks their mean.

Small leaves share a buffer, called a bucket, so that they need only one collective. Each worker
multiplies its values by its sample count, and the sum is divided by the total count. The counts
travel as the first leaf, and so need no collective of their own.
"""

import enum
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._aggregate.checks import WireOptions
from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import spec_of, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import sums
from jaxopt_ext._row_sparse import RowSparse, flat_rows, from_valid_rows, is_row_sparse

AnyArray = TypeVar("AnyArray", Array, np.ndarray)


class Exchange(enum.Enum):
    """How a buffer is exchanged."""

    # An all-reduce. The buffer holds the leaves times the count.
    SUM = enum.auto()
    # Piece i goes to worker i, which takes `mean_of_pieces`, and those means are all-gathered. An
    # all-reduce would move as many bytes, but would add them up in the narrow dtype.
    COMPRESSED = enum.auto()
    # An all-gather. The buffer is a pair of ids and rows.
    ROWS = enum.auto()


class Bucket(NamedTuple):
    exchange: Exchange
    wire_dtype: np.dtype
    members: tuple[int, ...]


class Packing(NamedTuple):
    """The buckets, and the shape and dtype of the mean of each leaf."""

    buckets: tuple[Bucket, ...]
    means: tuple[jax.ShapeDtypeStruct, ...]
    workers: int


def plan(
    leaves: Sequence[Any], workers: int, options: WireOptions, axes: Sequence[Hashable] = ()
) -> Packing:
    """Groups the leaves into buckets. The first bucket starts with the count."""
    groups: dict[tuple[Exchange, np.dtype, Hashable], list[int]] = {}
    means = []
    for i, leaf in enumerate(leaves):
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        means.append(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype if is_float else jnp.float32))
        exchange, wire = Exchange.SUM, at_least_float32(means[i].dtype)
        narrow = options.wire_dtype
        if narrow is not None and narrow.itemsize < wire.itemsize and is_float and leaf.shape:
            exchange, wire = Exchange.COMPRESSED, narrow
        if is_row_sparse(leaf):
            groups[Exchange.ROWS, wire, i] = [i]
        elif any(spec_of(leaf)):  # Split over another axis: flattening it would gather it.
            groups[Exchange.SUM, at_least_float32(means[i].dtype), i] = [i]
        elif leaf.shape and leaf.size * leaf.dtype.itemsize > options.bucket_bytes:
            groups[exchange, wire, i] = [i]
        else:
            # A buffer varies over every mesh axis that any of its leaves does, and so would their
            # means. So leaves share one only if they vary over the same axes, apart from `axes`.
            other_axes = jax.typeof(leaf).mat.varying - set(axes)
            groups.setdefault((exchange, wire, other_axes), []).append(i)
    means[0] = jax.ShapeDtypeStruct((workers,), leaves[0].dtype)
    buckets = (Bucket(how, wire, tuple(members)) for (how, wire, _), members in groups.items())
    return Packing(tuple(buckets), tuple(means), workers)


def pack(layout: Packing, leaves: Sequence[Any], rank: Array | int) -> list[Any]:
    """Returns this worker's buffer for each bucket."""
    count = leaves[0]
    # Once it is multiplied by the count and summed, this one-hot vector lists all workers' counts.
    leaves = [jnp.arange(layout.workers) == rank, *leaves[1:]]

    def buffer(exchange: Exchange, wire: np.dtype, members: tuple[int, ...]) -> Any:
        if exchange is Exchange.ROWS:
            return _distinct_rows(leaves[members[0]], count, wire)
        parts = [leaves[i].astype(wire) for i in members]
        joined = parts[0] if len(parts) == 1 else jnp.concatenate([x.ravel() for x in parts])
        if exchange is Exchange.SUM:
            joined = joined * count.astype(wire)
        else:
            joined = jnp.pad(joined.ravel(), (0, -joined.size % layout.workers))
        # The leaves of a worker with no samples may hold NaN, which a product with 0 would keep.
        return jnp.where(count == 0, jnp.zeros((), wire), joined)

    return [buffer(*bucket) for bucket in layout.buckets]


def counts_in(layout: Packing, first_sum: AnyArray) -> AnyArray:
    """Reads every worker's count from the first buffer, after it has been exchanged."""
    return first_sum[: layout.workers]


def _divisor(counts: AnyArray) -> AnyArray:
    """Returns the total count, or 1 if there are no samples, so that their mean is zero."""
    total = counts.sum()
    return total + (total == 0)


def mean_of_pieces(pieces: AnyArray, counts: AnyArray) -> AnyArray:
    """Returns the weighted mean of one compressed piece from each worker."""
    shares = (counts / _divisor(counts)).astype(np.float32)
    return (shares[:, None] * pieces.astype(np.float32)).sum(0).astype(pieces.dtype)


def unpack(layout: Packing, buffers: Sequence[Any]) -> list[Any]:
    """Returns the total count and the mean of each leaf, given the exchanged buffers."""
    counts = counts_in(layout, buffers[0])
    total = _divisor(counts)
    leaves = {}
    for (exchange, wire, members), buffer in zip(layout.buckets, buffers, strict=True):
        means = [layout.means[i] for i in members]
        if exchange is Exchange.ROWS:
            ids, rows = buffer
            leaves[members[0]] = _mean_of_rows(ids, rows, counts / total, means[0])
            continue
        start = 0
        for i, mean in zip(members, means, strict=True):
            size = math.prod(mean.shape)
            part = buffer if buffer.shape == mean.shape else buffer[start : start + size]
            part = part / total.astype(wire) if exchange is Exchange.SUM else part
            leaves[i], start = part.reshape(mean.shape).astype(mean.dtype), start + size
    return [counts.sum(), *(leaves[i] for i in range(1, len(leaves)))]


def _distinct_rows(leaf: RowSparse, count: Array, wire_dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns this worker's distinct ids, followed by padding, and their summed rows."""
    ids, rows = flat_rows(leaf)
    ids = jnp.where(count == 0, indexing.PADDING, ids)
    ids, rows = sums.merge(WeightedRows(ids, rows), leaf.num_rows)
    return ids[: leaf.num_rows], rows[: leaf.num_rows].astype(wire_dtype)


def _mean_of_rows(ids: Array, rows: Array, shares: Array, like: jax.ShapeDtypeStruct) -> RowSparse:
    """Returns the weighted mean of all workers' stacked `ids` and `rows`, with distinct ids.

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
