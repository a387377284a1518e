"""The step on the listed rows that one device holds, so that no row of a table travels."""

import jax.numpy as jnp

from jaxopt_ext._core import indexing
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.shards import Shard
from jaxopt_ext._kernels.xla import whole
from jaxopt_ext._rules.formula import Scalars


def step(job: Job, scalars: Scalars, leaves: list[Leaf], shards: list[Shard]) -> list[Result]:
    return [_step(job, scalars, *pair) for pair in zip(leaves, shards, strict=True)]


def _step(job: Job, scalars: Scalars, leaf: Leaf, shard: Shard) -> Result:
    ids, grad = whole.merged_rows(leaf, keeps_size=not job.formula.applies)
    places = ids - shard.origin[0]
    places = jnp.where((places >= 0) & (places < shard.shape[0]), places, indexing.PADDING)
    origin = [ids, *(shard.origin.get(axis, 0) for axis in range(1, grad.ndim))]
    result = whole.at_places(job, scalars, leaf, places, grad, origin)
    return result if result.ids is None else result._replace(ids=ids)
