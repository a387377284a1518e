"""Where copies of rows are made: by a gather, or by a stage that repeats its operand."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._sparsify.analysis.bags.stages import Factors, Read, is_ordinary, narrow_shape
from jaxopt_ext._sparsify.analysis.flow import Axis
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.picks import Picks


class Repeated(NamedTuple):
    """An array whose rows the next stage repeats."""

    source: Axis  # Its width.

    def factors(self, read: Read) -> Factors:
        shape = narrow_shape(self.source)
        index = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        return Factors(index, jnp.ones(shape, jnp.float32))


class Gathered(NamedTuple):
    """A gather of whole rows, which has zeros or NaN for those that are out of range."""

    node: Node
    picks: WholeRows

    @classmethod
    def of(cls, node: Node) -> Gathered | None:
        if role(node) != Role.GATHER or not is_ordinary(node.outputs[0]):
            return None
        picks, fill = WholeRows.of(Picks.of_gather(node)), node.params["fill_value"]
        if picks is None or not is_ordinary(node.inputs[0]):
            return None
        return cls(node, picks) if picks.wide.clips or fill == 0 or math.isnan(fill) else None

    @property
    def source(self) -> Axis:
        return Axis(self.node.inputs[0], self.picks.width)

    @property
    def result(self) -> Axis:
        return Axis(self.node.outputs[0], self.picks.picked_width)

    def factors(self, read: Read) -> Factors:
        index = self.picks.ids(read(self.node.inputs[1]))
        weights = jnp.ones(index.shape, jnp.float32)
        if not self.picks.wide.clips and math.isnan(self.node.params["fill_value"]):
            weights = jnp.where(index >= 0, weights, jnp.nan)
        return Factors(index, weights).map(self.picks.as_picked)


class WholeRows(NamedTuple):
    """Picks of one whole row each, from an array with one axis of width."""

    wide: Picks
    width: int  # That axis.

    @classmethod
    def of(cls, picks: Picks) -> WholeRows | None:
        if not picks.indexed or not picks.layout.has_room_for_ids:
            return None
        layout = picks.layout
        long = [axis for axis in layout.other_axes if picks.shape[axis] != 1]
        if len(long) != 1 or picks.rows_in(layout) != picks.count:
            return None
        return cls(picks, long[0]) if picks.sizes[long[0]] == picks.shape[long[0]] else None

    @property
    def picked_width(self) -> int:
        return self.wide.window_dims[self.width]

    def ids(self, indices: Array) -> Array:
        """Of each pick, with padding where it is dropped."""
        return self.wide.ids(self.wide.layout, *self.wide.starts([replicate(indices)]))

    def as_picked(self, x: Array) -> Array:
        """From a number for each pick to the shape of the picked values, with a width of 1."""
        return self._narrow.picked(x)

    def by_pick(self, x: Array) -> Array:
        """Undoes `as_picked`."""
        return self._narrow.windows(x).reshape(-1)

    @property
    def _narrow(self) -> Picks:
        return self.wide._replace(sizes=(1,) * len(self.wide.sizes))
