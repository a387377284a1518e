"""The step in ordinary XLA operations. It serves everywhere, and defines what the others do."""

from functools import partial

import jax

from jaxopt_ext._core.sharding import spec_of, with_automatic_sharding
from jaxopt_ext._kernels import shards
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Target
from jaxopt_ext._kernels.xla import blocks, owned, whole
from jaxopt_ext._rules.formula import Scalars


class Xla:
    name = "xla"
    platform = None

    def refusals(
        self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]
    ) -> list[str | None]:
        return [None] * len(leaves)

    def run(self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
        return [_step(job, target, scalars, leaf) for leaf in leaves]


XLA = Xla()


@partial(jax.jit, static_argnums=(0, 1))  # Leaves of one shape are traced once.
def _step(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Result:
    is_split = leaf.ids is not None and shards.shard_shape(job, leaf)[0] != leaf.shape[0]
    if (
        is_split
        and job.skips_rows(scalars, leaf)
        and not shards.refusal(job, target, scalars, leaf)
    ):
        return shards.step(job, partial(owned.step, job), scalars, [leaf])[0]
    axis = blocks.axis_to_cut(job, target, scalars, leaf)
    step = whole.step if axis is None else partial(blocks.step, axis)
    specs = jax.tree.map(spec_of, job.result_like(scalars, leaf))
    return with_automatic_sharding(partial(step, job), specs, scalars, leaf)
