"""The step in ordinary XLA operations. It serves everywhere, and defines what the others do."""

from functools import partial

import jax

from jaxopt_ext._engine.backends.xla import blocks, whole
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result, Target
from jaxopt_ext._mesh import spec_of, with_automatic_sharding


class Xla:
    name = "xla"
    platform = None

    def refusal(self, job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> None:
        return None

    def run(self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
        return [_step(job, target, scalars, leaf) for leaf in leaves]


XLA = Xla()


@partial(jax.jit, static_argnums=(0, 1))  # Leaves of one shape are traced once.
def _step(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Result:
    axis = blocks.axis_to_cut(job, target, scalars, leaf)
    step = whole.step if axis is None else partial(blocks.step, axis)
    specs = jax.tree.map(spec_of, job.result_like(scalars, leaf))
    return with_automatic_sharding(partial(step, job), specs, scalars, leaf)
