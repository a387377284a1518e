"""Where the pieces of a slice, a padding or a concatenation lie in the whole array."""

import itertools
from typing import NamedTuple

from jaxopt_ext._core.graph import Node, Variable


class Place(NamedTuple):
    """Index i of the piece is index `start + stride * i` of the whole."""

    start: int | Variable  # A variable is clipped, so that the piece fits.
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


def of_slice(node: Node) -> list[Piece]:
    starts = node.params["start_indices"]
    places = list(map(Place, starts, node.params["strides"] or [1] * len(starts)))
    return _where_lengths_differ(node.outputs[0], node.inputs[0], places)


def of_dynamic_slice(node: Node) -> list[Piece]:
    whole, *starts = node.inputs
    return _where_lengths_differ(node.outputs[0], whole, list(map(Place, starts)))


def of_dynamic_update(node: Node) -> list[Piece]:
    whole, part, *starts = node.inputs
    return _where_lengths_differ(part, whole, list(map(Place, starts)))


def of_reversal(node: Node) -> list[Piece]:
    (part,) = node.outputs
    return [Piece(part, {a: Place(part.shape[a] - 1, -1) for a in node.params["dimensions"]})]


def of_padding(node: Node) -> list[Piece]:
    config = enumerate(node.params["padding_config"])
    places = {a: Place(low, gap + 1) for a, (low, high, gap) in config if any((low, high, gap))}
    return [Piece(node.inputs[0], places)]


def _in_a_row(parts: list[Variable], axis: int) -> list[Piece]:
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [Piece(part, {axis: Place(at)}) for part, at in zip(parts, starts, strict=False)]


def of_concatenation(node: Node) -> list[Piece]:
    return _in_a_row(node.inputs, node.params["dimension"])


def of_split(node: Node) -> list[Piece]:
    return _in_a_row(node.outputs, node.params["axis"])


def of_stack(node: Node) -> list[Piece]:
    parts, axis = node.inputs if node.name == "stack" else node.outputs, node.params["axis"]
    return [Piece(part, {axis: Place(i)}, lacks=axis) for i, part in enumerate(parts)]
