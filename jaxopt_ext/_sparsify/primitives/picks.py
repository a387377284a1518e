"""Which elements of an array an operation reads or writes, in two forms.

`Picks` describes a gather, a scatter or a dynamic slice as a batch of windows. For `table[ids]`,
with a table `[1000, 8]` and ids `[32]`, there are 32 windows of the sizes `(1, 8)`, and the one
column of the indices is for axis 0.

`Piece` describes a slice, a padding or a concatenation as smaller arrays that lie at regular places
in a whole one. For `table[10:]`, the piece starts at index 10 of axis 0.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.shapes import exceeds, longest
from jaxopt_ext._sparsify.primitives.layout import Layout

Mode = lax.GatherScatterMode

# The gradient of `table[ids, 2:5]` is held as whole rows, unless those are so many times larger.
MOST_WASTE = 16


class Picks(NamedTuple):
    """A window of `sizes` at each position of a batch of indices."""

    shape: tuple[int, ...]  # The shape of the array.
    sizes: tuple[int, ...]
    batch_shape: tuple[int, ...]
    columns: tuple[int, ...]  # The axis of the array that each column of the indices is for.
    batching: dict[int, int]  # From `vmap`: the axis of the batch that indexes an array's axis.
    window_dims: dict[int, int]  # For each axis of a window, its axis in the picked values.
    clips: bool  # A window that is out of range is moved inside, not dropped.

    @classmethod
    def of_gather(cls, node: Node) -> Picks:
        numbers, shape = node.params["dimension_numbers"], node.inputs[0].shape
        batching = numbers.operand_batching_dims
        kept = [a for a in range(len(shape)) if a not in numbers.collapsed_slice_dims + batching]
        return cls(
            shape,
            tuple(node.params["slice_sizes"]),
            node.inputs[1].shape[:-1],
            numbers.start_index_map,
            dict(zip(batching, numbers.start_indices_batching_dims, strict=True)),
            dict(zip(kept, numbers.offset_dims, strict=True)),
            clips=node.params["mode"] != Mode.FILL_OR_DROP,
        )

    @classmethod
    def of_scatter(cls, node: Node) -> Picks:
        numbers, (array, indices, updates) = node.params["dimension_numbers"], node.inputs
        batching, axes = numbers.operand_batching_dims, range(len(array.shape))
        kept = [a for a in axes if a not in numbers.inserted_window_dims + batching]
        window_dims = dict(zip(kept, numbers.update_window_dims, strict=True))
        return cls(
            array.shape,
            tuple(updates.shape[window_dims[a]] if a in kept else 1 for a in axes),
            indices.shape[:-1],
            numbers.scatter_dims_to_operand_dims,
            dict(zip(batching, numbers.scatter_indices_batching_dims, strict=True)),
            window_dims,
            clips=node.params["mode"] == Mode.CLIP,
        )

    @classmethod
    def of_slice(cls, node: Node) -> Picks:
        window = node.outputs[0] if node.name == "dynamic_slice" else node.inputs[1]
        axes = tuple(range(len(window.shape)))
        return cls(node.inputs[0].shape, window.shape, (), axes, {}, {a: a for a in axes}, True)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.batch_shape)

    @property
    def indexed(self) -> list[int]:
        """The axes along which the indices make a difference."""
        cut = sorted(a for a in self.columns if self.sizes[a] != self.shape[a])
        return cut or [a for a in self.columns[:1] if self.shape[a] == 1]

    @property
    def batch_dims(self) -> list[int]:
        """For each axis of the batch, its axis in the picked values."""
        rank = len(self.batch_shape) + len(self.window_dims)
        return [dim for dim in range(rank) if dim not in self.window_dims.values()]

    @property
    def layout(self) -> Layout:
        """The rows in which its gradient is held.

        Indexed axes number the rows, up to the longest one. So `stack[k, ids]` has a row for each
        (k, id), but `table[ids, column]` has whole rows of the table.
        """
        single = [a for a in self.indexed if self.sizes[a] == 1] or self.indexed[:1]
        axes = sorted({*single, *self.batching})
        layout = Layout.of(self.shape, [a for a in axes if a <= longest(self.shape, single)])
        picked = self.count * math.prod(self.sizes)
        held = self.rows_in(layout) * math.prod(layout.row_shape)
        is_wasteful = exceeds(held, math.prod(self.shape)) and exceeds(held, MOST_WASTE * picked)
        return Layout.of(self.shape, axes) if is_wasteful else layout

    def rows_in(self, layout: Layout) -> int:
        return self.count * math.prod(self.sizes[a] for a in layout.axes)

    def starts(self, indices: Sequence[Array]) -> tuple[dict[int, Array], Array | None]:
        """Returns where each window starts along each axis, and which are not dropped."""
        if indices[0].ndim:
            (stacked,) = indices
            indices = [stacked[..., k] for k in range(len(self.columns))]
        starts, valid = self._in_range([index.reshape(self.count) for index in indices])
        for axis, dim in self.batching.items():
            starts[axis] = lax.broadcasted_iota(jnp.int32, self.batch_shape, dim).reshape(-1)
        return starts, valid

    def _in_range(self, indices: Sequence[Array]) -> tuple[dict[int, Array], Array | None]:
        starts: dict[int, Array] = {}
        valid: Array | None = None
        for axis, index in zip(self.columns, indices, strict=True):
            if index.dtype.itemsize < 4:
                index = index.astype(jnp.int32)
            clipped = jnp.clip(index, 0, self.shape[axis] - self.sizes[axis])
            starts[axis] = clipped.astype(jnp.int32)
            if not self.clips:
                valid = index == clipped if valid is None else valid & (index == clipped)
        return starts, valid

    @property
    def are_whole_rows(self) -> bool:
        """Whether each window is one row along the first axis, as the next two methods need.

        They keep the shape of the batch, and so the way in which it is split over devices.
        """
        is_one_row = self.sizes == (1, *self.shape[1:]) and self.indexed == [0]
        return is_one_row and not self.batching and self.layout.has_room_for_ids

    def row_ids(self, indices: Array) -> Array:
        starts, valid = self._in_range(jnp.unstack(indices, axis=-1))
        return starts[0] if valid is None else jnp.where(valid, starts[0], PADDING)

    def as_rows(self, picked: Array) -> Array:
        """Rearranges the picked values as `[*batch_shape, *row_shape]`."""
        ordered = picked.transpose(*self.batch_dims, *self.window_dims.values())
        return ordered.reshape(*self.batch_shape, *self.shape[1:])

    def ids(self, layout: Layout, starts: dict[int, Array], valid: Array | None) -> Array:
        """Returns the ids of the rows that the windows cover, window by window."""
        grid = (self.count, *(self.sizes[a] for a in layout.axes))

        def along_grid(x: Array) -> Array:
            return lax.broadcast_in_dim(x, grid, (0,)).reshape(-1)

        coordinates = {}
        for dim, axis in enumerate(layout.axes, 1):
            coordinates[axis] = along_grid(starts.get(axis, jnp.zeros(self.count, jnp.int32)))
            if self.sizes[axis] != 1:
                coordinates[axis] += lax.broadcasted_iota(jnp.int32, grid, dim).reshape(-1)
        return layout.ids(coordinates, None if valid is None else along_grid(valid))

    def windows(self, picked: Array) -> Array:
        """Rearranges the picked values as `[count, *sizes]`."""
        ordered = picked.transpose(*self.batch_dims, *self.window_dims.values())
        return ordered.reshape(self.count, *self.sizes)

    def picked(self, windows: Array) -> Array:
        """Undoes `windows` or `as_rows`."""
        ordered = windows.reshape(self.batch_shape + tuple(self.sizes[a] for a in self.window_dims))
        dims = [*self.batch_dims, *self.window_dims.values()]
        return jnp.moveaxis(ordered, range(len(dims)), dims)


class Place(NamedTuple):
    """Index i of the piece is index `start + stride * i` of the whole."""

    start: int | Variable  # A traced start is clipped, so that the piece fits.
    stride: int = 1


class Piece(NamedTuple):
    part: Variable
    places: dict[int, Place]  # For each axis of the whole along which it differs from the part.
    lacks: int | None = None  # An axis of the whole that the part does not have.

    def own_axis(self, axis: int) -> int:
        return axis if self.lacks is None or axis < self.lacks else axis - 1

    def whole_axis(self, axis: int) -> int:
        return axis if self.lacks is None or axis < self.lacks else axis + 1


def _where_lengths_differ(part: Variable, whole: Variable, places: list[Place]) -> list[Piece]:
    differing = {a: place for a, place in enumerate(places) if part.shape[a] != whole.shape[a]}
    return [Piece(part, differing)]


def pieces_of_slice(node: Node) -> list[Piece]:
    starts = node.params["start_indices"]
    places = list(map(Place, starts, node.params["strides"] or [1] * len(starts)))
    return _where_lengths_differ(node.outputs[0], node.inputs[0], places)


def pieces_of_dynamic_slice(node: Node) -> list[Piece]:
    whole, *starts = node.inputs
    return _where_lengths_differ(node.outputs[0], whole, list(map(Place, starts)))


def pieces_of_dynamic_update(node: Node) -> list[Piece]:
    whole, part, *starts = node.inputs
    return _where_lengths_differ(part, whole, list(map(Place, starts)))


def pieces_of_reversal(node: Node) -> list[Piece]:
    (part,) = node.outputs
    return [Piece(part, {a: Place(part.shape[a] - 1, -1) for a in node.params["dimensions"]})]


def pieces_of_padding(node: Node) -> list[Piece]:
    config = enumerate(node.params["padding_config"])
    places = {a: Place(low, gap + 1) for a, (low, high, gap) in config if any((low, high, gap))}
    return [Piece(node.inputs[0], places)]


def _end_to_end(parts: list[Variable], axis: int) -> list[Piece]:
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [Piece(part, {axis: Place(at)}) for part, at in zip(parts, starts, strict=False)]


def pieces_of_concatenation(node: Node) -> list[Piece]:
    return _end_to_end(node.inputs, node.params["dimension"])


def pieces_of_split(node: Node) -> list[Piece]:
    return _end_to_end(node.outputs, node.params["axis"])


def pieces_of_stack(node: Node) -> list[Piece]:
    parts, axis = node.inputs if node.name == "stack" else node.outputs, node.params["axis"]
    return [Piece(part, {axis: Place(i)}, lacks=axis) for i, part in enumerate(parts)]
