"""`Rows`, which the interpreter holds in place of a table-sized gradient.

The gradient of `table[[5, 2, 5]]` is held as `ids=[5, 2, 5]`, three rows of `values`, and a `fill`
of zeros. An operation on each row alone is applied to `values`, and once to `fill`. The fill is
what keeps such a program exact: if a gradient is divided by a norm of NaN, then every row of the
dense result is NaN, and so is the fill.

Repeated ids stand for their sum, so they have to be merged before any operation but a move or an
addition. `Order` tells whether that has happened.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32, narrowed
from jaxopt_ext._core.markers import Note, mark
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
    ANY = auto()  # Ids are in any order. They repeat only in floats whose fill is exactly zero.
    MERGED = auto()  # Ids are distinct and rising, and the padding comes last.
    FULL = auto()  # `ids[i]` is i for every row of the array, or padding if row i is not listed.


class Drift(IntEnum):
    """How far the weighted form of `Rows` may be from their values. weighting.py explains it."""

    NONE = 0
    SMALL = 1
    LARGE = 2


class Parts(NamedTuple):
    """The arrays of `Rows`, for passing through a loop, a branch or a collective."""

    ids: Array
    values: Array
    fill: Array


@dataclass(eq=False)
class Rows:
    """An array that holds `values` in the rows `ids`, and the one row `fill` in all others.

    The rows at `ids` are called listed. An id of -1 is padding, and its values are arbitrary.
    """

    aval: ShapedArray
    layout: Layout
    ids: Array
    values: Array
    fill: Array
    zero: Zero = Zero.EXACT  # What is known of `fill`.
    order: Order = Order.ANY
    # The same array as weighted copies of a few rows, as in a bag's gradient. See weighting.py.
    # `dataclasses.replace` drops these three fields, so a handler cannot leave them out of date.
    weighted: WeightedRows | None = field(default=None, init=False)
    # Likewise, but for a split table, with each device holding only some terms. See `_exchange/`.
    in_transit: WeightedRows | None = field(default=None, init=False)
    drift: Drift = field(default=Drift.NONE, init=False)

    @classmethod
    def of(
        cls, aval: ShapedArray, layout: Layout, ids: Array, values: Array, order: Order = Order.ANY
    ) -> Rows:
        """Returns rows with a fill of zeros."""
        fill = jnp.zeros((1, *layout.row_shape), aval.dtype)
        return cls(aval, layout, ids, values, fill, order=order)

    @classmethod
    def empty(cls, aval: ShapedArray, layout: Layout) -> Rows:
        zeros = jnp.zeros((0, *layout.row_shape), aval.dtype)
        return cls.of(aval, layout, jnp.zeros(0, jnp.int32), zeros, Order.MERGED)

    @classmethod
    def from_totals(cls, aval: ShapedArray, layout: Layout, totals: Array, listed: Array) -> Rows:
        """Takes a value for every row of the array, and a flag that tells whether it is listed."""
        ids = indexing.full_ids(listed)
        return cls.of(aval, layout, ids, narrowed(totals, aval.dtype), Order.FULL)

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
    def may_repeat(self) -> bool:
        return self.order == Order.ANY and self.zero == Zero.EXACT and self.is_float

    @property
    def parts(self) -> Parts:
        typed = (typed_like(x, self.aval, rows=True) for x in (self.ids, self.values, self.fill))
        return Parts(*typed)

    def with_parts(self, parts: Parts, aval: ShapedArray) -> Rows:
        return replace(self, aval=aval, **parts._asdict())

    def with_weighted(
        self,
        weighted: WeightedRows | None,
        drift: Drift = Drift.NONE,
        in_transit: WeightedRows | None = None,
    ) -> Rows:
        rows = replace(self)
        if weighted or in_transit:
            rows.weighted, rows.drift, rows.in_transit = weighted, drift, in_transit
        return rows

    def with_forms_of(self, other: Rows) -> Rows:
        return self.with_weighted(other.weighted, other.drift, other.in_transit)

    def copy(self) -> Rows:
        return self.with_forms_of(self)

    @property
    def cheapest_ids(self) -> Array:
        """The listed ids, in any order and perhaps repeated. They may be split over devices."""
        return self.in_transit.ids if self.in_transit else self.ids

    def without_drift(self) -> Rows:
        """Drops the weighted form unless the values may be computed from it."""
        return self if self.drift == Drift.NONE else self.with_weighted(None)

    def as_weighted(self) -> WeightedRows:
        return self.weighted or WeightedRows(self.ids, self.values)

    @property
    def unmerged(self) -> WeightedRows | None:
        """The weighted form, if it has as many ids as the values and is not split over devices."""
        weighted = self.weighted
        fits = weighted and not weighted.split_over and weighted.ids.shape == self.ids.shape
        return weighted if fits else None

    def for_backend(self, layout: Layout, returns_rows: bool = False) -> WeightedRows:
        """Returns the cheapest form for a backend, in the rows of `layout`.

        A backend that `returns_rows` allocates a row for each id that it is given. So it is not
        given the weighted form if that has more ids than the table has rows.
        """
        weighted = self.weighted if layout == self.layout else None
        if weighted and weighted.is_plain and self.order != Order.FULL:
            weighted = None  # The values take no more room, and may be sorted by now.
        if weighted and not (returns_rows and exceeds(weighted.ids.shape[0], layout.count)):
            return weighted
        rows = self.refined(layout)
        return WeightedRows(rows.ids, rows.values, is_merged=rows.order == Order.MERGED)

    def merge(self) -> Rows:
        """Sorts the ids and sums their repeats. It works in place, so all uses share a sort."""
        if self.order != Order.ANY:
            return self
        if self.is_float:
            terms = self.without_drift().as_weighted()
            if terms.ids.shape != self.ids.shape:
                terms = WeightedRows(self.ids, self.values)
            self.ids, values = sums.merge(terms, self.layout.count)
            self.values = narrowed(values, self.aval.dtype)
        else:
            ranking = jnp.argsort(self.ids.astype(jnp.uint32))  # Unsigned, so padding comes last.
            self.ids = indexing.take(self.ids, ranking)
            self.values = indexing.take(self.values, ranking)
        self.order = Order.MERGED
        return self

    def capped(self) -> Rows:
        """Returns the same array with no more ids than it has rows."""
        count = self.layout.count
        if not exceeds(self.size, count):
            return self
        if self.may_repeat:
            return self.full()
        self.merge()
        return replace(self, ids=self.ids[:count], values=self.values[:count])

    def full(self) -> Rows:
        """Sums repeats into a total for every row, which needs no sort. The fill must be zero."""
        if self.order == Order.FULL:
            return self
        return replace(Rows.from_totals(self.aval, self.layout, *totals([self])), fill=self.fill)

    def at(self, ids: Array) -> Array:
        """Returns the rows at `ids`, whether they are listed or not."""
        if ids is self.merge().ids:
            return self.values
        if self.size == 0:
            return jnp.broadcast_to(self.fill, ids.shape + self.layout.row_shape)
        own, ids = vary_alike((self.ids, ids))
        slots = ids
        if self.order == Order.MERGED:
            slots = jnp.searchsorted(own.astype(jnp.uint32), ids.astype(jnp.uint32))
        found = indexing.along_rows(indexing.take(own, slots) == ids, self.values)
        return jnp.where(found, indexing.take(self.values, slots), self.fill)

    def refined(self, layout: Layout) -> Rows:
        """Cuts each row into the smaller rows of `layout`. The fill must be zero to be cut."""
        if layout == self.layout:
            return self
        cuts = Refinement(self.layout, layout)
        return Rows.of(self.aval, layout, cuts.ids(self.ids), cuts.cut(self.values))

    def coarsened(self, layout: Layout) -> Rows | None:
        """Pads each row with zeros to the larger row of `layout`, unless that wastes too much."""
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
        """Returns a `RowSparse` whose first axis counts through all rows of the layout."""
        ids, values, _ = self.parts
        values = indexing.without_padding(ids, values)
        return from_valid_rows(ids, values, self.layout.count, self.order == Order.MERGED)


Value = Array | Rows | Member
Results = Sequence[Value]


def is_sparse(x: object) -> TypeGuard[Rows]:
    """Returns whether `x` is `Rows` whose fill is zero, unless a NaN has reached it."""
    return isinstance(x, Rows) and x.zero < Zero.NO


def common_layout(addends: Sequence[Rows]) -> Layout | None:
    """Returns a layout into whose rows all of `addends` can be cut, if there is one."""
    layout = Layout.of(addends[0].layout.shape, {axis for x in addends for axis in x.layout.axes})
    can_be_cut = all(x.layout == layout or x.zero == Zero.EXACT for x in addends)
    return layout if can_be_cut and layout.has_room_for_ids else None


def sum_of(aval: ShapedArray, addends: Sequence[Rows]) -> Rows | None:
    """Adds arrays of floats whose fill is exactly zero, by concatenating their ids and values."""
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


def sum_of_stack(like: Rows, aval: ShapedArray, stack: Parts) -> Rows:
    """Adds several arrays that are held as `like` is, given their stacked parts."""
    ids, values = (x.reshape(stack.ids.size, *x.shape[2:]) for x in (stack.ids, stack.values))
    total = Rows.of(aval, like.layout, ids, values)
    if like.zero == Zero.EXACT:
        return total
    # A term whose fill is NaN makes NaN of every row that it does not list. Such a term is merged,
    # so counting the listings of a row tells whether all of those terms list it.
    is_nonzero = (stack.fill != 0).astype(jnp.float32)
    listings = jnp.broadcast_to(is_nonzero, stack.values.shape).reshape(values.shape)
    listings = Rows.of(aval.update(dtype=jnp.float32), like.layout, ids, listings).merge().values
    values = jnp.where(listings < is_nonzero.sum(0), jnp.nan, total.merge().values)
    return replace(total, values=values, fill=stack.fill.sum(0), zero=Zero.EXPECTED)


def totals(addends: Sequence[Rows]) -> tuple[Array, Array]:
    """Returns each row's sum, in at least float32, and whether it is listed."""
    layout, dtype = addends[0].layout, at_least_float32(addends[0].aval.dtype)
    blanks = jnp.zeros((layout.count, *layout.row_shape), dtype), jnp.zeros(layout.count, bool)
    (total, listed), parts = vary_alike((blanks, [x.parts for x in addends]))
    for addend, (ids, values, _) in zip(map(Rows.without_drift, addends), parts, strict=True):
        if addend.order == Order.FULL:
            total, listed = total + indexing.without_padding(ids, values), listed | (ids >= 0)
            continue
        if addend.weighted or not mesh_of(total).empty:  # Replicas must add in the same order.
            total = sums.add(total, addend.for_backend(layout))
        else:
            scattered = indexing.add_in_bounds(total, ids, values)
            total = sums.in_fixed_order(scattered, total, ids, values)
        listed = indexing.flag(listed, ids)
    return total, listed


def nan_unless_zero(fill: Array) -> Array:
    """Returns NaN where `fill` is not zero, for code that is right only for a fill of zeros."""
    return jnp.where(fill == 0, fill, jnp.nan)


def add_to_unlisted(table: Array, layout: Layout, ids: Array, fill: Array) -> Array:
    """Adds `fill` to all rows but `ids`. A table of one number a row gets the sum of the fill."""
    unlisted = ~indexing.listed(ids, layout.count)
    unlisted = unlisted.reshape([n if a in layout.axes else 1 for a, n in enumerate(layout.shape)])
    fill = fill.reshape(layout.unit_shape) if table.shape == layout.shape else fill.sum()
    return table + jnp.where(unlisted, fill, 0).astype(table.dtype)


def add_fill(table: Array, rows: Rows) -> Array:
    """Adds the fill of `rows` to the unlisted rows of `table`. A fill of zeros costs no pass."""
    if rows.zero == Zero.EXACT or not jnp.issubdtype(table.dtype, jnp.floating):
        return table
    return add_to_unlisted_unless_zero(rows.layout, *vary_alike((table, rows.ids, rows.fill)))


@jax.jit(static_argnums=0)
def add_to_unlisted_unless_zero(layout: Layout, table: Array, ids: Array, fill: Array) -> Array:
    def add(table: Array) -> Array:
        return add_to_unlisted(table, layout, ids, mark(fill, Note.RARE_BRANCH))

    return lax.cond((fill != 0).any(), add, lambda table: table, table)


class Flat(NamedTuple):
    """Reshapes a stack of tables into one table, as a backend takes it, and back, with no copy."""

    layout: Layout

    @classmethod
    def of(cls, rows: Rows, layout: Layout | None = None) -> Flat | None:
        """Uses the rows of `layout`, or else the largest possible. None if the stack is sharded."""
        layout, spec = layout or rows.layout.leading, rows.aval.sharding.spec
        is_split = layout.axes != (0,) and any(spec[axis] for axis in range(len(spec)))
        return cls(layout) if layout.has_room_for_ids and not is_split else None

    @property
    def stored_shape(self) -> tuple[int, ...] | None:
        """The shape of the stack, or None if the table is flat as it is."""
        return None if self.layout.axes == (0,) else self.layout.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.count, *self.layout.row_shape

    def flattened(self, table: Array) -> Array:
        rest = table.shape[len(self.layout.axes) :]  # A slot may have one number for each row.
        return table.reshape(self.layout.count, *rest) if self.stored_shape else table

    def restored(self, table: Array) -> Array:
        stack = self.layout.shape[: len(self.layout.axes)]
        return table.reshape(*stack, *table.shape[1:]) if self.stored_shape else table


def in_rows_of(layout: Layout, rows: Rows) -> Rows | None:
    """Pads `rows` to those that an optimizer steps on, which may be larger than was looked up."""
    own = rows.layout
    if Flat.of(rows, layout) is None or own.longest_axis not in layout.axes:
        return None
    if set(own.axes) <= set(layout.axes):
        return rows
    return rows.coarsened(Layout.of(own.shape, set(own.axes) & set(layout.axes)))
