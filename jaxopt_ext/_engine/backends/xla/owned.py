"""The step on the listed rows that one device holds, so that no row of a table travels."""

import jax.numpy as jnp

from jaxopt_ext import _rows
from jaxopt_ext._engine.backends.shards import Shard
from jaxopt_ext._engine.backends.xla import whole
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result


def step(job: Job, scalars: Scalars, leaves: list[Leaf], shards: list[Shard]) -> list[Result]:
    return [_step(job, scalars, *pair) for pair in zip(leaves, shards, strict=True)]


def _step(job: Job, scalars: Scalars, leaf: Leaf, shard: Shard) -> Result:
    ids, grad = whole.merged_rows(leaf, keeps_size=not job.formula.applies)
    places = ids - shard.origin[0]
    places = jnp.where((places >= 0) & (places < shard.shape[0]), places, _rows.PADDING)
    origin = [ids, *(shard.origin.get(axis, 0) for axis in range(1, grad.ndim))]
    result = whole.at_places(job, scalars, leaf, places, grad, origin)
    return result if result.ids is None else result._replace(ids=ids)
