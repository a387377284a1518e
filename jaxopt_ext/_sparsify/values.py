"""What the interpreter holds in place of each array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxopt_ext import _rows
from jaxopt_ext._engine import sums
from jaxopt_ext._mesh import typed_like, vary_alike
from jaxopt_ext._row_sparse import RowSparse, flat_rows, from_valid_rows
from jaxopt_ext._sparsify.findings import Cause

ONLY_AFTER_NAN = "only_after_nan"


class Zero(IntEnum):
    """What is known of a value before the program runs, from most to least."""

    EXACT = 0
    OR_NAN = 1  # Zero times an unknown number.
    NO = 2


class RowOp(NamedTuple):
    """An operation in which each row of the result depends on only that row of the operands."""

    name: str
    by_row: tuple[bool, ...]  # Which operands have rows; the others are the same for each.
    apply: Callable[..., Array]  # From (ids, *operands at those ids) to the result at those ids.
    uses_ids: bool = False


@dataclass(eq=False)
class Dense:
    """An ordinary array. It costs nothing unless it is used: dead code is dropped later."""

    array: Any
    table: str | None = None  # The table that it is, or is made from.
    stored: bool = False  # It is the table itself, so rows can be written into it.
    cause: Cause | None = None  # It holds a gradient that was rows; using it whole is reported.
    lost: Cause | None = None  # Why the gradient of a lookup in it cannot reach its table as rows.
    known: float | None = None  # The value of every element.
    # How to compute a few rows without the others.
    op: RowOp | None = None
    operands: Sequence[Value] = ()
    uniform: bool = False  # All rows are equal.
    depth: int = 0
    sum_of: tuple[Dense, Rows] | None = None  # It is a table that had rows added in place.
    negates: Dense | None = None

    @property
    def aval(self) -> ShapedArray:
        return jax.typeof(self.array)

    @property
    def zero(self) -> Zero:
        return Zero.EXACT if self.known == 0 else Zero.NO


@dataclass(eq=False)
class Rows:
    """An array that holds `values` in the rows `ids`, and the one row `fill` in all others.

    Values at padding are arbitrary. Until `merge`, ids may repeat, and then `fill` is zero.
    """

    aval: ShapedArray
    ids: Array
    values: Array
    table: str
    merged: bool = False
    zero: Zero = Zero.EXACT  # Of `fill`, which is None when this is EXACT.
    fill: Array | None = None
    cause: Cause | None = field(default=None)  # What made `fill` other than zero.

    known = lost = None

    @classmethod
    def of(cls, sparse: RowSparse, aval: ShapedArray, table: str) -> Rows:
        return cls(aval, *flat_rows(sparse), table)

    def merge(self) -> Rows:
        """In place, so that every use of a gradient shares one sort."""
        if not self.merged:
            self.ids, values = sums.merge(self.ids, self.values, self.aval.shape[0])
            self.values, self.merged = values.astype(self.aval.dtype), True
        return self

    def fill_row(self) -> Array:
        if self.fill is None:
            return jnp.zeros((1, *self.aval.shape[1:]), self.aval.dtype)
        return self.fill

    def at(self, ids: Array) -> Array:
        if ids is self.merge().ids:
            return self.values
        if self.ids.size == 0:
            return jnp.broadcast_to(self.fill_row(), ids.shape + self.aval.shape[1:])
        own, ids = vary_alike((self.ids, ids))
        slots = jnp.searchsorted(own.astype(jnp.uint32), ids.astype(jnp.uint32))
        found = _rows.along_rows(_rows.take(own, slots) == ids, self.values)
        return jnp.where(found, _rows.take(self.values, slots), self.fill_row())

    def todense(self) -> Array:
        sharding = self.aval.sharding if self.aval.sharding.mesh.explicit_axes else None
        blank = jnp.broadcast_to(self.fill_row(), self.aval.shape, out_sharding=sharding)
        write = _rows.put if self.merged else _rows.fill_zeros
        return typed_like(write(blank, self.ids, self.values), self.aval)

    def to_row_sparse(self) -> RowSparse:
        ids, values = (typed_like(x, self.aval, rows=True) for x in (self.ids, self.values))
        values = _rows.without_padding(ids, values)
        return from_valid_rows(ids, values, self.aval.shape[0], self.merged)


Value = Dense | Rows


def is_sparse(x: Value) -> bool:
    """Whether `x` is zero outside its rows, NaN aside."""
    return isinstance(x, Rows) and x.zero < Zero.NO


def whole(x: Value) -> Array:
    """All of `x`, without the report that `Scope.dense` makes."""
    return x.todense() if isinstance(x, Rows) else x.array


def is_float(x: Value) -> bool:
    return jnp.issubdtype(x.aval.dtype, jnp.floating)


def zeros(aval: ShapedArray) -> Dense:
    make = lambda ids: jnp.zeros(ids.shape + aval.shape[1:], aval.dtype)
    array = typed_like(jnp.zeros(aval.shape, aval.dtype), aval)
    return Dense(array, known=0, op=RowOp("zeros", (), make), uniform=True)


def isolated(x: Value) -> Value:
    """`x` for use inside a loop or branch, whose tracers `merge` must not leave behind."""
    return replace(x) if isinstance(x, Rows) else x


def sum_of_parts(aval: ShapedArray, table: str, ids: Array, values: Array, fills: Any) -> Rows:
    """The sum of sparse arrays, given stacked: `ids[parts, n]`, and `fills` unless exact."""
    flat = lambda x: x.reshape(ids.size, *x.shape[2:])
    total = Rows(aval, flat(ids), flat(values), table)
    if fills is None:
        return total
    # A row is NaN unless every part whose fill is NaN lists it. Each part lists a row once.
    poisoned = (fills != 0).astype(jnp.float32)
    listings = _rows.merge(flat(ids), flat(jnp.broadcast_to(poisoned, values.shape)))[1]
    values = jnp.where(listings < poisoned.sum(0), jnp.nan, total.merge().values)
    return replace(total, values=values, zero=Zero.OR_NAN, fill=fills.sum(0))


def add_to_unlisted(table: Array, ids: Array, fill: Array) -> Array:
    listed = _rows.put(jnp.zeros(table.shape[0], bool), ids, jnp.ones(ids.shape, bool))
    fill = fill if fill.shape[1:] == table.shape[1:] else fill.sum()
    return table + jnp.where(_rows.along_rows(listed, table), 0, fill).astype(table.dtype)


def spread_nan(table: Array, rows: Rows) -> Array:
    """Adds the fill of `rows` to the other rows of `table`, at no cost while it is zero."""
    if rows.fill is None or not jnp.issubdtype(table.dtype, jnp.floating):
        return table
    with jax.named_scope(ONLY_AFTER_NAN):
        return _add_unless_zero(*vary_alike((table, rows.ids, rows.fill)))


@jax.jit
def _add_unless_zero(table: Array, ids: Array, fill: Array) -> Array:
    return lax.cond((fill != 0).any(), lambda x: add_to_unlisted(x, ids, fill), lambda x: x, table)
