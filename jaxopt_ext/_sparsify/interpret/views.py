"""Translates row ids between an array and a view of it: a slice, a concatenation or a reshape.

For example, row 3 of `table[10:]` is row 13 of the table. Recipes translate in that direction, to
read a view's rows from the table. The handlers for gradients translate in both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.picks import Piece, Place

MOST_PIECES = 256  # Each piece is traced on its own and sees every id, so more would be slow.


def pieces_of(node: Node) -> list[Piece]:
    """Returns the pieces that an operation with the role `CUT` or `JOIN` takes apart or joins."""
    describe = known(node).pieces
    assert describe
    return describe(node)


class PlacedPiece(NamedTuple):
    """A piece at its position in the whole array.

    Each row of the piece lies in one row of the whole, and is narrower if columns are cut too.
    """

    piece: Piece
    whole: Layout
    starts: dict[int, int | Array]

    @classmethod
    def of(
        cls, piece: Piece, whole: Layout, read: Callable[[Variable], Array]
    ) -> PlacedPiece | None:
        """Returns None if only columns are cut, since the rows then keep their ids."""
        if set(whole.axes).isdisjoint(piece.places) or not whole.has_room_for_ids:
            return None
        shape = _shape_in_whole(piece)

        def start(axis: int, place: Place) -> int | Array:
            if not isinstance(place.start, Variable):
                return place.start
            index = jnp.asarray(read(place.start))
            index = index.astype(jnp.int32) if index.dtype.itemsize < 4 else index
            return jnp.clip(index, 0, whole.shape[axis] - shape[axis]).astype(jnp.int32)

        return cls(piece, whole, {axis: start(axis, x) for axis, x in piece.places.items()})

    @staticmethod
    def whole_layout(piece: Piece, part: Layout, shape: tuple[int, ...]) -> Layout:
        """Returns the layout of a whole of `shape` that matches the layout `part` of its piece."""
        inner = Layout.of(_shape_in_whole(piece), map(piece.whole_axis, part.axes))
        return Layout.of(shape, inner.axes)

    @property
    def inner(self) -> Layout:
        """The layout of the piece, with an axis of length 1 for any that only the whole has."""
        return Layout.of(_shape_in_whole(self.piece), self.whole.axes)

    @property
    def part(self) -> Layout | None:
        """The layout of the piece in its own shape, or None if it is one row with no row axis."""
        axes = [self.piece.own_axis(a) for a in self.whole.axes if a != self.piece.lacks]
        return Layout.of(self.piece.part.shape, axes) if axes else None

    def ids_in_whole(self, ids: Array) -> Array:
        own, valid = self.inner.coordinates(ids), ids >= 0
        coordinates = {axis: own.get(axis, jnp.zeros_like(ids)) for axis in self.whole.axes}
        for axis in coordinates.keys() & self.starts.keys():
            coordinates[axis] = self._outward(axis, coordinates[axis])
            valid &= (coordinates[axis] >= 0) & (coordinates[axis] < self.whole.shape[axis])
        return self.whole.ids(coordinates, valid)

    def ids_in_part(self, ids: Array) -> Array:
        """Translates ids of the whole. Those outside the piece become padding."""
        coordinates, valid = self.whole.coordinates(ids), ids >= 0
        for axis in coordinates.keys() & self.starts.keys():
            coordinates[axis], is_inside = self._inward(axis, coordinates[axis])
            valid &= is_inside
        return self.inner.ids(coordinates, valid)

    def cut(self, rows: Array) -> Array:
        """Cuts rows of the whole down to the columns of the piece."""
        rows = rows.reshape(rows.shape[0], *self.whole.unit_shape)
        for axis in self._column_axes:
            index = self._outward(axis, jnp.arange(self.inner.shape[axis]))
            rows = jnp.take(rows, index, 1 + axis, mode="clip")
        return rows.reshape(rows.shape[0], *(self.part or self.inner).row_shape)

    def pasted(self, rows: Array, is_in_piece: Array, background: Array) -> Array:
        """Pastes rows of the piece over rows of the whole, in the rows where `is_in_piece`."""
        count = rows.shape[0]
        rows = rows.reshape(count, *self.inner.unit_shape)
        covered = jnp.expand_dims(is_in_piece, range(1, rows.ndim))
        for axis in self._column_axes:
            index, is_inside = self._inward(axis, jnp.arange(self.whole.shape[axis]))
            rows = jnp.take(rows, jnp.where(is_inside, index, 0), 1 + axis, mode="clip")
            covered &= is_inside.reshape(-1, *[1] * (rows.ndim - 2 - axis))
        shape = (count, *self.whole.row_shape)
        covered = jnp.broadcast_to(covered, rows.shape).reshape(shape)
        return jnp.where(covered, rows.reshape(shape), background)

    @property
    def _column_axes(self) -> list[int]:
        return [axis for axis in self.starts if axis not in self.whole.axes]

    def _outward(self, axis: int, index: Array) -> Array:
        return self.starts[axis] + self.piece.places[axis].stride * index

    def _inward(self, axis: int, index: Array) -> tuple[Array, Array]:
        own, rest = jnp.divmod(index - self.starts[axis], self.piece.places[axis].stride)
        return own, (rest == 0) & (own >= 0) & (own < self.inner.shape[axis])


def _shape_in_whole(piece: Piece) -> tuple[int, ...]:
    shape, lacks = piece.part.shape, piece.lacks
    return shape if lacks is None else (*shape[:lacks], 1, *shape[lacks:])


def reshaped(
    layout: Layout, shape: tuple[int, ...], groups: Iterable[tuple[list[int], list[int]]]
) -> tuple[Layout, Layout] | None:
    """Finds rows that keep their ids when an array with `layout` is reshaped to `shape`.

    If the reshape does not keep a row whole, the row is split into the fewest parts that it does
    keep. From `[10, 2, 8]` to `[20, 8]`, the 10 rows become 20. Returns the layout of those rows
    before the reshape and after it. `groups` pairs the runs of old and new axes that hold the same
    elements.
    """
    old_axes, new_axes = [], []
    for old, new in groups:
        used = [i for i, axis in enumerate(old, 1) if axis in layout.axes]
        counts = {math.prod(shape[a] for a in new[:i]): i for i in range(1, len(new) + 1)}
        for taken in range(used[-1], len(old) + 1) if used else ():
            count = math.prod(layout.shape[a] for a in old[:taken])
            if count in counts:
                old_axes += old[:taken]
                new_axes += new[: counts[count]]
                break
    if not new_axes:
        return None
    fine = Layout.of(layout.shape, {*layout.axes, *old_axes})
    return (fine, Layout.of(shape, new_axes)) if fine.has_room_for_ids else None
