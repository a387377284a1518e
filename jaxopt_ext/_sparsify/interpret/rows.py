"""What the interpreter holds in place of a gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import mesh_of, typed_like, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import sums
from jaxopt_ext._row_sparse import RowSparse, flat_rows, from_valid_rows
from jaxopt_ext._sparsify.interpret.members import Member
from jaxopt_ext._sparsify.primitives.layout import Layout, Refinement
from jaxopt_ext._sparsify.primitives.picks import MOST_WASTE
from jaxopt_ext._sparsify.primitives.values import Zero


class Order(Enum):
    ANY = "ids may repeat, and then act as their sum, in floats whose fill is exactly zero"
    MERGED = "the ids are distinct and rising, and the padding comes last"
    FULL = "there is a slot for every row, in order, with padding if the row is not listed"


class Parts(NamedTuple):
    """The arrays of `Rows`, for passing through a loop, a branch or a collective."""

    ids: Array
    values: Array
    fill: Array


@dataclass(eq=False)
class Rows:
    """An array that holds `values` in the rows `ids`, and the one row `fill` in all others.

    The rows at `ids` are the listed ones. Values at padding are arbitrary.
    """

    aval: ShapedArray
    layout: Layout
    ids: Array
    values: Array
    fill: Array
    zero: Zero = Zero.EXACT  # What is known of `fill`.
    order: Order = Order.ANY
    # The same rows as the backward pass gave them, one for each id that was looked up. That is
    # cheapest for the engine. `replace` drops it. Any reader may take either form, and they differ
    # where `values` were summed, and so rounded, on the way: that sum may have overflowed.
    weighted: WeightedRows | None = field(default=None, init=False)

    @classmethod
    def of(
        cls, aval: ShapedArray, layout: Layout, ids: Array, values: Array, order: Order = Order.ANY
    ) -> Rows:
        """With zeros in the other rows."""
        fill = jnp.zeros((1, *layout.row_shape), aval.dtype)
        return cls(aval, layout, ids, values, fill, order=order)

    @classmethod
    def empty(cls, aval: ShapedArray, layout: Layout) -> Rows:
        zeros = jnp.zeros((0, *layout.row_shape), aval.dtype)
        return cls.of(aval, layout, jnp.zeros(0, jnp.int32), zeros, Order.MERGED)

    @classmethod
    def from_totals(cls, aval: ShapedArray, layout: Layout, totals: Array, listed: Array) -> Rows:
        """From a value and a flag for every row."""
        return cls.of(
            aval, layout, indexing.full_ids(listed), totals.astype(aval.dtype), Order.FULL
        )

    @classmethod
    def from_row_sparse(cls, aval: ShapedArray, layout: Layout, sparse: RowSparse) -> Rows:
        return cls.of(aval, layout, *flat_rows(sparse))

    @property
    def size(self) -> int:
        return self.ids.shape[0]

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)

    @property
    def is_merged(self) -> bool:
        return self.order == Order.MERGED

    @property
    def may_repeat(self) -> bool:
        return self.order == Order.ANY and self.zero == Zero.EXACT and self.is_float

    @property
    def unmerged(self) -> WeightedRows | None:
        """The weighted rows, if they are as many as `ids`, and not split over devices."""
        weighted = self.weighted
        fits = weighted and not weighted.split_over and weighted.ids.shape == self.ids.shape
        return weighted if fits else None

    @property
    def parts(self) -> Parts:
        typed = (typed_like(x, self.aval, rows=True) for x in (self.ids, self.values, self.fill))
        return Parts(*typed)

    def with_parts(self, parts: Parts, aval: ShapedArray) -> Rows:
        return replace(self, aval=aval, **parts._asdict())

    def with_weighted(self, weighted: WeightedRows | None) -> Rows:
        rows = replace(self)
        rows.weighted = weighted
        return rows

    def copy(self) -> Rows:
        return self.with_weighted(self.weighted)

    def as_weighted(self) -> WeightedRows:
        return self.weighted or WeightedRows(self.ids, self.values)

    def for_engine(self, layout: Layout, keeps_size: bool) -> WeightedRows:
        """In the rows of `layout`. If the engine keeps their size, no more than the table has."""
        weighted = self.weighted if layout == self.layout else None
        if weighted and weighted.is_plain and self.order != Order.FULL:
            weighted = None  # They may be sorted by now.
        if weighted and not (keeps_size and exceeds(weighted.ids.shape[0], layout.count)):
            return weighted
        rows = self.refined(layout)
        return WeightedRows(rows.ids, rows.values, is_merged=rows.is_merged)

    def merge(self) -> Rows:
        """Puts the ids in order, at the same size. In place, so that all uses share a sort."""
        if self.order != Order.ANY:
            return self
        if self.is_float:
            rows = self.as_weighted()
            if rows.ids.shape != self.ids.shape:
                rows = WeightedRows(self.ids, self.values)
            self.ids, values = sums.merge(rows, self.layout.count)
            self.values = values.astype(self.aval.dtype)
        else:
            order = jnp.argsort(self.ids.astype(jnp.uint32))
            self.ids, self.values = (
                indexing.take(self.ids, order),
                indexing.take(self.values, order),
            )
        self.order = Order.MERGED
        return self

    def capped(self) -> Rows:
        """With no more ids than the array has rows."""
        count = self.layout.count
        if not exceeds(self.size, count):
            return self
        if self.may_repeat:
            return self.full()
        self.merge()
        return replace(self, ids=self.ids[:count], values=self.values[:count])

    def full(self) -> Rows:
        """For a fill that is exactly zero. It needs no sort, and costs what the array does."""
        if self.order == Order.FULL:
            return self
        return replace(Rows.from_totals(self.aval, self.layout, *totals([self])), fill=self.fill)

    def at(self, ids: Array) -> Array:
        if ids is self.merge().ids:
            return self.values
        if self.size == 0:
            return jnp.broadcast_to(self.fill, ids.shape + self.layout.row_shape)
        own, ids = vary_alike((self.ids, ids))
        slots = ids
        if self.is_merged:
            slots = jnp.searchsorted(own.astype(jnp.uint32), ids.astype(jnp.uint32))
        found = indexing.along_rows(indexing.take(own, slots) == ids, self.values)
        return jnp.where(found, indexing.take(self.values, slots), self.fill)

    def refined(self, layout: Layout) -> Rows:
        """With each row cut into those of `layout`. The fill must be zero, if there is a cut."""
        if layout == self.layout:
            return self
        cuts = Refinement(self.layout, layout)
        return Rows.of(self.aval, layout, cuts.ids(self.ids), cuts.cut(self.values))

    def coarsened(self, layout: Layout) -> Rows | None:
        """With each row inside one of `layout`, which is zero elsewhere. None if that is waste."""
        if layout == self.layout:
            return self
        parts = self.layout.count // layout.count
        held = self.size * math.prod(layout.row_shape)
        is_wasteful = exceeds(parts, MOST_WASTE) and exceeds(held, math.prod(layout.shape))
        if is_wasteful or self.zero != Zero.EXACT or not self.is_float:
            return None
        cuts = Refinement(layout, self.layout)
        ids = self.layout.moved_ids(self.ids, layout, {a: a for a in layout.long_axes})
        is_own = cuts.ids(ids) == jnp.repeat(self.ids, parts)
        values = jnp.repeat(self.values, parts, axis=0)
        values = jnp.where(indexing.along_rows(is_own, values), values, jnp.zeros((), values.dtype))
        return Rows.of(self.aval, layout, ids, cuts.joined(values))

    def todense(self) -> Array:
        aval, layout = self.aval, self.layout
        is_flat = layout.axes == (0,)
        sharding = aval.sharding if is_flat and aval.sharding.mesh.explicit_axes else None
        ids, values, fill = self.parts
        blank = jnp.broadcast_to(fill, (layout.count, *layout.row_shape), out_sharding=sharding)
        if self.order == Order.FULL:
            rows = jnp.where(indexing.along_rows(ids >= 0, values), values, blank)
        elif self.may_repeat:
            rows = indexing.fill_zeros(blank, ids, values)
        else:
            rows = indexing.put_in_bounds(blank, ids, values, fill)
        return typed_like(rows if is_flat else layout.unflattened(rows), aval)

    def to_row_sparse(self) -> RowSparse:
        """Of the array with its rows flattened."""
        ids, values, _ = self.parts
        values = indexing.without_padding(ids, values)
        return from_valid_rows(ids, values, self.layout.count, self.is_merged)


Value = Array | Rows | Member


def is_sparse(x: Any) -> bool:
    """Whether `x` is zero outside its listed rows, unless a NaN has reached them."""
    return isinstance(x, Rows) and x.zero < Zero.NO


def common_layout(addends: Sequence[Rows]) -> Layout | None:
    """One into which each can be cut."""
    layout = Layout.of(addends[0].layout.shape, {axis for x in addends for axis in x.layout.axes})
    can_be_cut = all(x.layout == layout or x.zero == Zero.EXACT for x in addends)
    return layout if can_be_cut and layout.has_room_for_ids else None


def joined(aval: ShapedArray, addends: Sequence[Rows]) -> Rows | None:
    """The sum of arrays of floats whose fill is exactly zero."""
    layout = common_layout(addends)
    if layout is None:
        return None
    addends = [x.refined(layout) for x in addends]
    ids, values, (fill, *fills) = zip(*vary_alike([x.parts for x in addends]), strict=True)
    if exceeds(sum(x.size for x in addends), layout.count):
        total = Rows.from_totals(aval, layout, *totals(addends))
    else:
        total = Rows.of(aval, layout, jnp.concatenate(ids), jnp.concatenate(values))
    return replace(total, fill=sum(fills, fill))


def totals(addends: Sequence[Rows]) -> tuple[Array, Array]:
    """For every row, the sum of its values in at least float32, and whether it is listed."""
    layout, dtype = addends[0].layout, at_least_float32(addends[0].aval.dtype)
    blanks = jnp.zeros((layout.count, *layout.row_shape), dtype), jnp.zeros(layout.count, bool)
    (total, listed), parts = vary_alike((blanks, [x.parts for x in addends]))
    for addend, (ids, values, _) in zip(addends, parts, strict=True):
        if addend.order == Order.FULL:
            total, listed = total + indexing.without_padding(ids, values), listed | (ids >= 0)
        elif addend.weighted or not mesh_of(total).empty:  # Replicas must add in the same order.
            total = sums.add(total, addend.for_engine(layout, keeps_size=False))
            listed = indexing.flag(listed, ids)
        else:
            total = sums.in_fixed_order(
                indexing.add_in_bounds(total, ids, values), total, ids, values
            )
            listed = indexing.flag(listed, ids)
    return total, listed
