"""The form in which a backend is given rows, for a table's gradient or for a pooled lookup."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.owners import Sent, Transit
from jaxopt_ext._core.sharding import placed, typed_like, vary_alike

_ROOM_FOR_ROUNDING = 4  # A rounded sum is less than twice the sum of the sizes of its terms.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightedRows:
    """The array that has `weights[i] * source[source_ids[i]]` added to its row `ids[i]`.

    In the gradient of pooled bags, all ids of a bag share one row of the source. In their lookup it
    is the other way round: the source is the table, and `ids` number the bags.

    Plain rows have neither `source_ids` nor `weights`, and are just `source[i]`.
    """

    ids: Array  # int32; -1 is padding.
    source: Array
    source_ids: Array | None = None  # int32; -1 is a row of zeros, which is weighted too.
    weights: Array | None = None  # In the dtype in which the rows are summed.
    # The ids are distinct and rising, and the padding comes last.
    is_merged: bool = field(default=False, metadata={"static": True})
    # The mesh axes that split the table by rows. If these arrays are split over the same axes, each
    # device holds only the ids of its own rows. Code that ignores this field is still right, since
    # ids number the rows of the whole table, and not those of one device.
    split_over: tuple[str, ...] = field(default=(), metadata={"static": True})
    # It is set in the place of `split_over` if a device may also hold ids of other devices' rows.
    transit: Transit | None = field(default=None, metadata={"static": True})
    # Once all terms that fit in one round have been sent: whether any device has more.
    has_strays: Array | None = None

    @staticmethod
    def specs_for(transit: Transit) -> Any:
        """Returns the partition specs of rows that are in transit."""
        by_device: Any = PartitionSpec(transit.owners.axes)
        source: Any = PartitionSpec(*by_device, *(x or None for x in transit.owners.columns))
        flag: Any = PartitionSpec() if transit.sent == Sent.ALL_THAT_FIT else None
        return WeightedRows(
            by_device, source, by_device, by_device, transit=transit, has_strays=flag
        )

    @property
    def is_plain(self) -> bool:
        return self.source_ids is None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that `expanded` returns."""
        return self.ids.shape + self.source.shape[self.ids.ndim :]

    @property
    def dtype(self) -> jnp.dtype:
        return self.source.dtype

    def factors(self) -> tuple[Array, Array]:
        """Returns `source_ids` and `weights`. Plain rows get ones that change nothing."""
        if self.source_ids is not None and self.weights is not None:
            return self.source_ids, self.weights
        count = self.source.shape[0]
        each_its_own = jnp.arange(count, dtype=jnp.int32)
        ones = jnp.ones(count, at_least_float32(self.dtype))
        return vary_alike((each_its_own, ones), self.source)

    def with_factors(self, source_ids: Array, weights: Array) -> WeightedRows:
        return replace(self, source_ids=source_ids, weights=weights)

    def negated(self) -> WeightedRows:
        source_ids, weights = self.factors()
        return self.with_factors(source_ids, -weights)

    def astype(self, dtype: DTypeLike) -> WeightedRows:
        weights = None if self.weights is None else self.weights.astype(at_least_float32(dtype))
        return replace(self, source=self.source.astype(dtype), weights=weights)

    def typed_like(self, aval: ShapedArray) -> WeightedRows:
        """Replicates the arrays on the mesh of `aval`, unless they are split over devices."""
        if self.split_over:
            return self
        if self.transit:
            mesh, specs = aval.sharding.mesh, self.specs_for(self.transit)
            return jax.tree.map(lambda x, spec: placed(x, mesh, spec), self, specs)
        return jax.tree.map(lambda x: typed_like(x, aval, rows=True), self)

    def expanded(self) -> Array:
        """Materializes a row for each id, in the dtype of the weights if there are any."""
        if self.is_plain:
            return self.source
        source_ids, weights = self.factors()
        rows = indexing.without_padding(source_ids, indexing.take(self.source, source_ids))
        return rows.astype(weights.dtype) * indexing.along_rows(weights, rows)

    def bound_of_sums(self) -> Array:
        """Returns a number above the size of any row's sum, or NaN, without summing the repeats."""
        _, weights = self.factors()
        # No element exceeds the norm, which XLA takes far sooner than a maximum, and keeps NaN.
        norm = jnp.sqrt(jnp.square(self.source.astype(weights.dtype)).sum())
        return _ROOM_FOR_ROUNDING * norm * jnp.abs(weights).sum()

    def as_part(self, axes: tuple[str, ...]) -> WeightedRows:
        """Renumbers one device's sources, for a `shard_map` over `axes` to concatenate them."""
        source_ids, weights = self.factors()
        source_ids = offset_by_device(source_ids, len(self.source), axes)
        return WeightedRows(self.ids, self.source, source_ids, weights, split_over=axes)

    def as_local(self) -> WeightedRows:
        """Undoes `as_part`."""
        source_ids, weights = self.factors()
        source_ids = offset_by_device(source_ids, -len(self.source), self.split_over)
        return WeightedRows(self.ids, self.source, source_ids, weights)


def offset_by_device(numbers: Array, count: int, axes: tuple[str, ...]) -> Array:
    """Turns local numbers into global ones, if each device has `count`. Padding stays."""
    numbers, device = vary_alike((numbers, lax.axis_index(axes)))
    return jnp.where(numbers >= 0, numbers + device * count, indexing.PADDING)


def concatenate(parts: Sequence[WeightedRows]) -> WeightedRows:
    """Returns the sum of `parts`, which has the terms of them all."""
    parts = vary_alike(list(parts))
    ids = jnp.concatenate([x.ids for x in parts])
    source = jnp.concatenate([x.source for x in parts])
    if all(x.is_plain for x in parts):
        return WeightedRows(ids, source)
    source_ids, weights = zip(*(x.factors() for x in parts), strict=True)
    firsts = itertools.accumulate((x.source.shape[0] for x in parts), initial=0)
    moved = [
        jnp.where(own >= 0, own + first, indexing.PADDING)
        for own, first in zip(source_ids, firsts, strict=False)
    ]
    return WeightedRows(ids, source, jnp.concatenate(moved), jnp.concatenate(weights))
