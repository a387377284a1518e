"""From leaves to the buffers that workers exchange, and back. The routes only move the buffers.

The first leaf is always the worker's sample count.
"""

import enum
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._aggregate import sparse
from jaxopt_ext._aggregate.checks import WireOptions
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import spec_of
from jaxopt_ext._row_sparse import is_row_sparse


class Exchange(enum.Enum):
    """What a route does with a buffer."""

    # All-reduces it. It holds the leaves times the count.
    SUM = enum.auto()
    # Sends piece i of it to worker i, which takes `mean_of_pieces`; then all-gathers those. An
    # all-reduce would move as many bytes, but add them up in the narrow dtype.
    COMPRESSED = enum.auto()
    # All-gathers it. It is a pair of ids and rows.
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
    leaves: Sequence[Any], workers: int, options: WireOptions, axes: Sequence[Any] = ()
) -> Packing:
    """Groups the leaves into buckets, of which the first starts with the count."""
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
        else:  # Sharing a buffer would make a leaf vary over the other mesh axes of its neighbours.
            other_axes = jax.typeof(leaf).mat.varying - set(axes)
            groups.setdefault((exchange, wire, other_axes), []).append(i)
    means[0] = jax.ShapeDtypeStruct((workers,), leaves[0].dtype)
    buckets = (Bucket(how, wire, tuple(members)) for (how, wire, _), members in groups.items())
    return Packing(tuple(buckets), tuple(means), workers)


def pack(layout: Packing, leaves: Sequence[Any], rank: Array | int) -> list[Any]:
    """This worker's buffer for each bucket."""
    count = leaves[0]
    # Times the count and summed, this tells every worker the counts of all.
    leaves = [jnp.arange(layout.workers) == rank, *leaves[1:]]

    def buffer(exchange: Exchange, wire: np.dtype, members: tuple[int, ...]) -> Any:
        if exchange is Exchange.ROWS:
            return sparse.contribution(leaves[members[0]], count, wire)
        parts = [leaves[i].astype(wire) for i in members]
        joined = parts[0] if len(parts) == 1 else jnp.concatenate([x.ravel() for x in parts])
        if exchange is Exchange.SUM:
            joined = joined * count.astype(wire)
        else:
            joined = jnp.pad(joined.ravel(), (0, -joined.size % layout.workers))
        return jnp.where(count == 0, jnp.zeros((), wire), joined)  # Its leaves may hold NaN.

    return [buffer(*bucket) for bucket in layout.buckets]


def counts_in(layout: Packing, first_sum: Any) -> Any:
    """Every worker's count, from the first buffer once it is exchanged."""
    return first_sum[: layout.workers]


def divisor(counts: Any) -> Any:
    """The total count; 1 if there are no samples, whose sum is zero."""
    total = counts.sum()
    return total + (total == 0)


def mean_of_pieces(pieces: Any, counts: Any) -> Any:
    """The weighted mean of one compressed piece from each worker, with JAX or with NumPy."""
    shares = (counts / divisor(counts)).astype(np.float32)
    return (shares[:, None] * pieces.astype(np.float32)).sum(0).astype(pieces.dtype)


def unpack(layout: Packing, buffers: Sequence[Any]) -> list[Any]:
    """The total count and the mean of each leaf, from the exchanged buffers."""
    counts = counts_in(layout, buffers[0])
    total = divisor(counts)
    leaves = {}
    for (exchange, wire, members), buffer in zip(layout.buckets, buffers, strict=True):
        means = [layout.means[i] for i in members]
        if exchange is Exchange.ROWS:
            ids, rows = buffer
            leaves[members[0]] = sparse.mean(ids, rows, counts / total, means[0])
            continue
        start = 0
        for i, mean in zip(members, means, strict=True):
            size = math.prod(mean.shape)
            part = buffer if buffer.shape == mean.shape else buffer[start : start + size]
            part = part / total.astype(wire) if exchange is Exchange.SUM else part
            leaves[i], start = part.reshape(mean.shape).astype(mean.dtype), start + size
    return [counts.sum(), *(leaves[i] for i in range(1, len(leaves)))]
