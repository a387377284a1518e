"""Describes an array by the operation that first copied its rows, and the stages since then."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.sharding import replicate, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._sparsify.analysis.bags.stages import (
    Effect,
    Factors,
    Read,
    Stage,
    is_ordinary,
    keeps_range,
    narrow_shape,
)
from jaxopt_ext._sparsify.analysis.flow import Axis
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.picks import Picks


class WholeRows(NamedTuple):
    """A gather or a scatter in which each index picks one whole row."""

    picks: Picks
    width: int  # The axis of the array along which its rows lie.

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
        """The axis of the picked values along which their rows lie."""
        return self.picks.window_dims[self.width]

    def ids(self, indices: Array) -> Array:
        """Returns the id of each picked row, or padding if its index is dropped."""
        return self.picks.ids(self.picks.layout, *self.picks.starts([replicate(indices)]))

    def as_picked(self, x: Array) -> Array:
        """Reshapes a number for each id to the shape of the picked values, with a width of 1."""
        return self._narrow.picked(x)

    def by_id(self, x: Array) -> Array:
        """Undoes `as_picked`."""
        return self._narrow.windows(x).reshape(-1)

    @property
    def _narrow(self) -> Picks:
        return self.picks._replace(sizes=(1,) * len(self.picks.sizes))


class Gathered(NamedTuple):
    """The start of a chain at a gather, which gives zeros or NaN for an id that is out of range."""

    node: Node
    rows: WholeRows

    @classmethod
    def of(cls, node: Node) -> Gathered | None:
        if role(node) != Role.GATHER or not is_ordinary(node.outputs[0]):
            return None
        rows, fill = WholeRows.of(Picks.of_gather(node)), node.params["fill_value"]
        if rows is None or not is_ordinary(node.inputs[0]):
            return None
        return cls(node, rows) if rows.picks.clips or fill == 0 or math.isnan(fill) else None

    @property
    def source(self) -> Axis:
        return Axis(self.node.inputs[0], self.rows.width)

    @property
    def result(self) -> Axis:
        return Axis(self.node.outputs[0], self.rows.picked_width)

    def factors(self, read: Read) -> Factors:
        ids = self.rows.ids(read(self.node.inputs[1]))
        weights = jnp.ones(ids.shape, jnp.float32)
        if not self.rows.picks.clips and math.isnan(self.node.params["fill_value"]):
            weights = jnp.where(ids >= 0, weights, jnp.nan)
        return Factors(ids, weights).map(self.rows.as_picked)


class Repeated(NamedTuple):
    """The start of a chain at an array whose rows the first stage repeats, as a broadcast does."""

    source: Axis

    def factors(self, read: Read) -> Factors:
        shape = narrow_shape(self.source)
        ids = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        return Factors(ids, jnp.ones(shape, jnp.float32))


class Chain(NamedTuple):
    """An array whose rows are weighted copies of the rows of `origin.source`."""

    origin: Gathered | Repeated
    stages: tuple[Stage, ...] = ()

    @classmethod
    def ending_at(cls, width: Axis) -> Chain | None:
        """Searches back from an array, depth first, for a smaller one that it was made from."""
        waiting: list[tuple[Axis, tuple[Stage, ...]]] = [(width, ())]
        seen = set()
        while waiting:
            axis, later = waiting.pop()
            maker, size = axis.variable.maker, axis.variable.size
            chain = None
            if later and size < later[0].after.variable.size:
                chain = cls(Repeated(axis), later)
            elif maker and (gathered := Gathered.of(maker)):
                if gathered.result == axis and gathered.source.variable.size < size:
                    chain = cls(gathered, later)
            elif axis not in seen:
                seen.add(axis)
                waiting += [(x.before, (x, *later)) for x in Stage.making(axis)][::-1]
            if chain and chain.can_cast_first:
                return chain
        return None

    @property
    def operands(self) -> list[Variable]:
        """The arrays that the chain's result is computed from."""
        return [self.origin.source.variable, *(x for stage in self.stages for x in stage.others)]

    @property
    def casts(self) -> list[jnp.dtype]:
        """The dtypes that the stages cast a row to, in order."""
        pairs = ((x.before.variable.aval, x.after.variable.aval) for x in self.stages)
        return [new.dtype for old, new in pairs if new.dtype != old.dtype]

    @property
    def can_cast_first(self) -> bool:
        """Whether a kernel, which casts a row before it weights it, gets the same overflows."""
        is_weighted = False
        for stage in self.stages:
            is_weighted |= stage.effect == Effect.SCALE
            old, new = (x.variable.aval.dtype for x in (stage.before, stage.after))
            if is_weighted and not keeps_range(old, new):
                return False
        return True

    def factors(self, read: Read) -> Factors:
        factors = self.origin.factors(read)
        for stage in self.stages:
            factors = stage.apply(factors, read)
        return factors

    def weighted(self, scatter: WholeRows, ids: Array, read: Read) -> WeightedRows:
        """Returns the result of scattering the chain's rows to `ids` of an array of zeros."""
        variable, width = self.origin.source
        source = jnp.moveaxis(replicate(read(variable)), width, -1)
        source = source.reshape(-1, *scatter.picks.layout.row_shape)
        for dtype in self.casts:
            source = source.astype(dtype)
        source_ids, weights = self.factors(read).map(scatter.by_id)
        weights = weights.astype(at_least_float32(source.dtype))
        return vary_alike(WeightedRows(ids, source, source_ids, weights))
