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
    """A piece that consists of whole rows, at its position in the whole array."""

    piece: Piece
    whole: Layout
    starts: dict[int, int | Array]

    @classmethod
    def of(
        cls, piece: Piece, whole: Layout, read: Callable[[Variable], Array]
    ) -> PlacedPiece | None:
        """Returns None unless rows are cut off, and no columns."""
        if not (piece.places and set(piece.places) <= set(whole.axes) and whole.has_room_for_ids):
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
        for axis, place in self.piece.places.items():
            index = coordinates[axis] = self.starts[axis] + place.stride * coordinates[axis]
            valid &= (index >= 0) & (index < self.whole.shape[axis])  # A padding may be negative.
        return self.whole.ids(coordinates, valid)

    def ids_in_part(self, ids: Array) -> Array:
        """Translates ids of the whole. Those outside the piece become padding."""
        coordinates, valid = self.whole.coordinates(ids), ids >= 0
        for axis, place in self.piece.places.items():
            index, rest = jnp.divmod(coordinates[axis] - self.starts[axis], place.stride)
            coordinates[axis] = index
            valid &= (rest == 0) & (index >= 0) & (index < self.inner.shape[axis])
        return self.inner.ids(coordinates, valid)


def _shape_in_whole(piece: Piece) -> tuple[int, ...]:
    shape, lacks = piece.part.shape, piece.lacks
    return shape if lacks is None else (*shape[:lacks], 1, *shape[lacks:])


def reshaped(
    layout: Layout, shape: tuple[int, ...], groups: Iterable[tuple[list[int], list[int]]]
) -> tuple[Layout, Layout] | None:
    """Finds rows that keep their ids when an array with `layout` is reshaped to `shape`.

    The rows of `layout` are cut as little as possible. Returns their layout before the reshape and
    after it. `groups` pairs the runs of old and new axes that hold the same elements.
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
