"""Hands each leaf to the implementation that suits it."""

from functools import partial

import jax

from jaxopt_ext import _rows
from jaxopt_ext._engine import cpu, xla
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result, Target
from jaxopt_ext._mesh import spec_of, with_automatic_sharding


def run(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    return [run_xla(job, target, scalars, leaf) for leaf in leaves]


@partial(jax.jit, static_argnums=(0, 1))  # Leaves of one shape are traced once.
def run_xla(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Result:
    # A loop over blocks would gather a sharded leaf, and under `vmap` it would select over it.
    tuned = target == Target("cpu", partitioned=False, batched=False)
    step = cpu.step if tuned else xla.step
    if needs_no_merging(job, scalars, leaf):
        step = _scaled_rows
    specs = jax.tree.map(spec_of, result_like(job, scalars, leaf))
    return with_automatic_sharding(partial(step, job), specs, scalars, leaf)


def needs_no_merging(job: Job, scalars: Scalars, leaf: Leaf) -> bool:
    dtype = job.output_dtype(leaf)
    wide = dtype == _rows.at_least_float32(dtype, leaf.grad.dtype)
    return leaf.ids is not None and wide and job.formula.is_linear(scalars)


def _scaled_rows(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    assert leaf.ids is not None
    zeros = lambda x: jax.numpy.zeros(leaf.grad.shape, x.dtype)
    update, _ = xla.compute(job, scalars, leaf, leaf.grad, zeros, [0] * leaf.grad.ndim)
    if job.formula.applies:
        assert leaf.param is not None
        return Result(_rows.add(leaf.param, leaf.ids, update), None, {})
    return Result(_rows.without_padding(leaf.ids, update), leaf.ids, {})


def result_like(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    """For each output, the input that has its shape and sharding."""
    if job.returns_rows(scalars, leaf):
        return Result(leaf.grad, leaf.ids, leaf.slots)
    if leaf.ids is None and not job.formula.applies:
        return Result(leaf.grad, None, leaf.slots)
    rule = job.formula.rule
    tables = [leaf.param] + [x for name, x in leaf.slots.items() if name not in rule.row_slots]
    return Result(next(x for x in tables if x is not None), None, leaf.slots)
