"""An array as the stages that lead to it from where its rows were copied."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Variable
from jaxopt_ext._core.sharding import replicate, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._sparsify.analysis.bags.origins import Gathered, Repeated, WholeRows
from jaxopt_ext._sparsify.analysis.bags.stages import Effect, Factors, Read, Stage, keeps_range
from jaxopt_ext._sparsify.analysis.flow import Axis

MOST_STAGES = 24


class Chain(NamedTuple):
    origin: Gathered | Repeated
    stages: tuple[Stage, ...] = ()

    @classmethod
    def behind(cls, width: Axis, later: tuple[Stage, ...] = ()) -> Chain | None:
        """That of an array which has more rows than it was made from."""
        variable = width.variable
        if variable.maker is None or len(later) > MOST_STAGES:
            return None
        gathered = Gathered.of(variable.maker)
        if gathered:
            repeats = gathered.result == width and gathered.source.variable.size < variable.size
            return cls(gathered, later)._if_exact() if repeats else None
        for stage in Stage.into(width):
            stages = (stage, *later)
            if stage.before.variable.size < variable.size:
                return cls(Repeated(stage.before), stages)._if_exact()
            chain = cls.behind(stage.before, stages)
            if chain:
                return chain
        return None

    def then(self, stage: Stage) -> Chain | None:
        return self._replace(stages=(*self.stages, stage))._if_exact()

    @property
    def operands(self) -> list[Variable]:
        """The arrays that it is computed from."""
        return [self.origin.source.variable, *(x for stage in self.stages for x in stage.others)]

    @property
    def casts(self) -> list[Any]:
        """The dtypes that a row is taken through, all of which may come before its weight."""
        pairs = ((x.before.variable.aval, x.after.variable.aval) for x in self.stages)
        return [new.dtype for old, new in pairs if new.dtype != old.dtype]

    def factors(self, read: Read) -> Factors:
        factors = self.origin.factors(read)
        for stage in self.stages:
            factors = stage.apply(factors, read)
        return factors

    def weighted(self, picks: WholeRows, ids: Array, read: Read) -> WeightedRows:
        """Its array, as a row for each of `picks`, which go to `ids`."""
        variable, width = self.origin.source
        source = jnp.moveaxis(replicate(read(variable)), width, -1)
        source = source.reshape(-1, *picks.wide.layout.row_shape)
        for dtype in self.casts:
            source = source.astype(dtype)
        source_ids, weights = self.factors(read).map(picks.by_pick)
        weights = weights.astype(at_least_float32(source.dtype))
        return vary_alike(WeightedRows(ids, source, source_ids, weights))

    def _if_exact(self) -> Chain | None:
        """A cast that can overflow or underflow must not be moved past a weight."""
        is_weighted = False
        for stage in self.stages:
            is_weighted |= stage.kind == Effect.SCALE
            old, new = (x.variable.aval.dtype for x in (stage.before, stage.after))
            if is_weighted and not keeps_range(old, new):
                return None
        return self
