"""Which axes of an array number its rows. A row is what is left when those axes are fixed.

For a table `[1000, 8]` that is axis 0. A stack of tables `[4, 1000, 8]` has the axes (0, 1), and
row 7 of table 2 has the id 2007. A table `[8, 1000]` that is indexed by its last axis has the axis
1. In each case, the rows at n ids are held as an array `[n, 8]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.shapes import exceeds, longest
from jaxopt_ext._core.sharding import replicate, with_automatic_sharding
from jaxopt_ext._row_sparse import MAX_ROWS


class Layout(NamedTuple):
    """The id of a row is its flat index along `axes`, in C order."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], axes: Iterable[int]) -> Layout:
        """Normalizes the axes of length 1, so that layouts with the same rows compare equal.

        Such an axis is included if it comes before a longer row axis, and is left out otherwise.
        """
        axes = sorted(axes)
        long = [a for a in axes if shape[a] != 1] or axes[:1]
        units = [a for a in range(long[-1]) if shape[a] == 1]
        return cls(shape, tuple(sorted({*long, *units})))

    @property
    def long_axes(self) -> tuple[int, ...]:
        """The row axes whose length is not 1, or the last one if there are none."""
        return tuple(a for a in self.axes if self.shape[a] != 1) or self.axes[-1:]

    @property
    def longest_axis(self) -> int:
        return longest(self.shape, self.long_axes)

    @property
    def other_axes(self) -> tuple[int, ...]:
        return tuple(a for a in range(len(self.shape)) if a not in self.axes)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape[a] for a in self.axes)

    @property
    def has_room_for_ids(self) -> bool:
        """Whether every id fits in int32."""
        return not exceeds(self.count, MAX_ROWS)

    def is_filled_by(self, count: int) -> bool:
        """Returns whether a row for each of `count` ids takes as much room as the array."""
        return exceeds(count + 1, self.count)

    def is_crowded_by(self, count: int) -> bool:
        """Returns whether `count` ids are so many that a dense pass is as fast as sorting them."""
        return exceeds(4 * count, self.count)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[a] for a in self.other_axes)

    @property
    def unit_shape(self) -> tuple[int, ...]:
        """The shape of one row, with length 1 along the axes that number the rows."""
        return tuple(1 if a in self.axes else n for a, n in enumerate(self.shape))

    @property
    def leading(self) -> Layout:
        """The layout that also has all earlier axes, so that its rows are contiguous."""
        return Layout.of(self.shape, range(self.axes[-1] + 1))

    def stacked(self, length: int) -> Layout:
        """Returns the layout of `length` such arrays, stacked along a new first axis."""
        return Layout.of((length, *self.shape), [0, *(axis + 1 for axis in self.axes)])

    def union(self, other: Layout) -> Layout:
        return Layout.of(self.shape, {*self.axes, *other.axes})

    def coordinates(self, ids: Array) -> dict[int, Array]:
        """Returns the index of each id along each axis. Padding is taken for row 0."""
        rest, found = jnp.maximum(ids, 0), {}
        for axis in reversed(self.axes[1:]):
            rest, found[axis] = rest // self.shape[axis], rest % self.shape[axis]
        return found | {self.axes[0]: rest}

    def ids(self, coordinates: Mapping[int, Array | np.ndarray], valid: Array | None) -> Array:
        """Undoes `coordinates`, and gives padding where `valid` is false."""
        first, *others = self.long_axes
        flat = coordinates.get(first, 0)
        for axis in others:
            flat = flat * self.shape[axis] + coordinates[axis]
        flat = jnp.asarray(flat, jnp.int32)  # A NumPy integer among the sizes may have widened it.
        return flat if valid is None else jnp.where(valid, flat, indexing.PADDING)

    def moved_ids(self, ids: Array, target: Layout, axes: Mapping[int, int]) -> Array:
        """Converts `ids` to `target`. `axes` maps each long axis of `target` to one here."""
        if tuple(axes.get(a) for a in target.long_axes) == self.long_axes:
            return ids
        own = self.coordinates(ids)
        return target.ids({a: own[source] for a, source in axes.items()}, ids >= 0)

    def take(self, array: Array, ids: Array) -> Array:
        if self.axes == (0,):
            return indexing.take(array, ids)
        coordinates = self.coordinates(replicate(ids))
        starts = jnp.stack([coordinates[a] for a in self.axes], axis=1)
        offsets = tuple(range(1, 1 + len(self.row_shape)))
        numbers = lax.GatherDimensionNumbers(offsets, self.axes, self.axes)

        def read(array: Array, starts: Array) -> Array:
            return lax.gather(array, starts, numbers, self.unit_shape, mode="clip")

        return with_automatic_sharding(read, jax.P(), array, starts)

    def flattened(self, array: Array) -> Array:
        """Returns all the rows of `array`, as `[count, *row_shape]`."""
        return array.transpose(*self.axes, *self.other_axes).reshape(self.count, *self.row_shape)

    def unflattened(self, rows: Array) -> Array:
        """Undoes `flattened`. The rows may be of another size, such as one flag each."""
        rows = rows.reshape(*(self.shape[a] for a in self.axes), *rows.shape[1:])
        return rows.transpose(*np.argsort([*self.axes, *self.other_axes]).tolist())


class Refinement(NamedTuple):
    """Cuts each row of `coarse` into the rows of `fine`, which has more axes."""

    coarse: Layout
    fine: Layout

    @property
    def _added(self) -> list[int]:
        return [a for a in self.fine.axes if a not in self.coarse.axes]

    @property
    def _positions(self) -> list[int]:
        """Where the added axes are in an array of coarse rows."""
        return [1 + self.coarse.other_axes.index(a) for a in self._added]

    def ids(self, ids: Array) -> Array:
        if self.coarse == self.fine:
            return ids
        grid = np.indices([self.fine.shape[a] for a in self._added], np.int32)
        coordinates = {a: x[:, None] for a, x in self.coarse.coordinates(ids).items()}
        coordinates |= {a: x.reshape(1, -1) for a, x in zip(self._added, grid, strict=True)}
        return self.fine.ids(coordinates, ids[:, None] >= 0).reshape(-1)

    def cut(self, rows: Array) -> Array:
        parts = math.prod(self.fine.shape[a] for a in self._added)
        rows = jnp.moveaxis(rows, self._positions, range(1, 1 + len(self._added)))
        return rows.reshape(rows.shape[0] * parts, *self.fine.row_shape)

    def joined(self, parts: Array) -> Array:
        """Undoes `cut`."""
        added = [self.fine.shape[a] for a in self._added]
        rows = parts.reshape(parts.shape[0] // math.prod(added), *added, *self.fine.row_shape)
        return jnp.moveaxis(rows, range(1, 1 + len(added)), self._positions)
