"""The gradient of pooled bags, in which many ids share one stored row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import vary_alike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pooled:
    """The rows `weights[i] * source[bags[i]]`, with the shape and dtype that they would have."""

    source: Array
    bags: Array  # int32; -1 stands for a row of zeros, which is weighted like any other.
    weights: Array  # In the dtype in which the rows are summed.
    # Mesh axes that split the table by rows. Cut as they cut it, these arrays and the ids give
    # each device all the terms of its own rows. It is only a hint: `bags` count through all.
    home: tuple[str, ...] = field(default=(), metadata={"static": True})
    # A hint too: nothing is pooled or weighted, so that plain rows would serve as well.
    is_plain: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, rows: Array) -> Pooled:
        """With a bag for each row."""
        bags = jnp.arange(rows.shape[0], dtype=jnp.int32)
        weights = jnp.ones(rows.shape[0], at_least_float32(rows.dtype))
        rows, bags, weights = vary_alike((rows, bags, weights))
        return cls(rows, bags, weights, is_plain=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bags.shape + self.source.shape[self.bags.ndim :]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        return self.source.dtype

    def astype(self, dtype: DTypeLike) -> Pooled:
        weights = self.weights.astype(at_least_float32(dtype))
        return replace(self, source=self.source.astype(dtype), weights=weights)

    def among(self, home: tuple[str, ...]) -> Pooled:
        """Inside a `shard_map` over `home`: this device's part of the whole."""
        bags = counted_through(self.bags, len(self.source), home)
        return Pooled(self.source, bags, self.weights, home)

    def at_home(self) -> Pooled:
        """Undoes `among`."""
        bags = counted_through(self.bags, -len(self.source), self.home)
        return Pooled(self.source, bags, self.weights)


def counted_through(numbers: Array, count: int, home: tuple[str, ...]) -> Array:
    """From numbers among each device's `count`, those among all. Padding stays."""
    numbers, device = vary_alike((numbers, lax.axis_index(home)))
    return jnp.where(numbers >= 0, numbers + device * count, indexing.PADDING)


def is_at_home(rows: Array | Pooled) -> bool:
    return isinstance(rows, Pooled) and bool(rows.home)


def as_pooled(rows: Array | Pooled) -> Pooled:
    return rows if isinstance(rows, Pooled) else Pooled.of(rows)


def expanded(rows: Array | Pooled, casts: Sequence[DTypeLike] = ()) -> Array:
    """As an array. Pooled rows go through `casts`, and end in the dtype of their weights."""
    if not isinstance(rows, Pooled):
        return rows
    taken = indexing.without_padding(rows.bags, indexing.take(rows.source, rows.bags))
    for dtype in (*casts, rows.weights.dtype):
        taken = taken.astype(dtype)
    return taken * indexing.along_rows(rows.weights, taken)


def concatenate(parts: Sequence[Pooled]) -> Pooled:
    parts = vary_alike(list(parts))
    firsts = itertools.accumulate((x.source.shape[0] for x in parts), initial=0)
    bags = [
        jnp.where(x.bags >= 0, x.bags + first, indexing.PADDING)
        for x, first in zip(parts, firsts, strict=False)
    ]
    source = jnp.concatenate([x.source for x in parts])
    return Pooled(source, jnp.concatenate(bags), jnp.concatenate([x.weights for x in parts]))
