"""Hands each leaf to the implementation that suits it."""

from functools import partial

import jax

from jaxopt_ext import _rows
from jaxopt_ext._engine import choice, cpu, shards, xla
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.kernels import Kernel
from jaxopt_ext._engine.leaf import Job, Leaf, Result, Target
from jaxopt_ext._mesh import mesh_of, spec_of, with_automatic_sharding

LEAVES_PER_LAUNCH = 16  # Compile time grows faster than their number.


def run(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    results: dict[int, Result] = {}
    names = [choice.choose(job, target, scalars, leaf) for leaf in leaves]
    for group in _launches(names, leaves):
        name, members = names[group[0]], [leaves[i] for i in group]
        if name == "xla":
            outputs = [run_xla(job, target, scalars, *members)]
        else:
            outputs = _run_kernel(job, Kernel(name, target.platform == "cpu"), scalars, members)
        results.update(zip(group, outputs, strict=True))
    return [results[i] for i in range(len(leaves))]


def _launches(names: list[str], leaves: list[Leaf]) -> list[list[int]]:
    """The leaves in the groups that run together: small ones share Triton's launches."""
    shared = {i for i, leaf in enumerate(leaves) if names[i] == "triton" and choice.is_small(leaf)}
    # Sorted, so that a deep model's groups come out alike, and are compiled once.
    small = sorted(shared, key=lambda i: (leaves[i].shape, leaves[i].grad.dtype.name, i))
    groups = [small[i : i + LEAVES_PER_LAUNCH] for i in range(0, len(small), LEAVES_PER_LAUNCH)]
    return [[i] for i in range(len(leaves)) if i not in shared] + groups


@partial(jax.jit, static_argnums=(0, 1))
def _run_kernel(job: Job, kernel: Kernel, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    results = shards.step(job, kernel, scalars, leaves)
    if not mesh_of(leaves).explicit_axes:
        return results
    likes = [result_like(job, scalars, leaf) for leaf in leaves]
    with jax.sharding.use_abstract_mesh(mesh_of(leaves)):
        return jax.sharding.reshard(results, jax.tree.map(spec_of, likes))


@partial(jax.jit, static_argnums=(0, 1))  # Leaves of one shape are traced once.
def run_xla(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Result:
    # A loop over blocks would gather a sharded leaf, and under `vmap` it would select over it.
    tuned = target == Target("cpu", partitioned=False, batched=False)
    step = cpu.step if tuned else xla.step
    if choice.needs_no_merging(job, scalars, leaf):
        step = _scaled_rows
    specs = jax.tree.map(spec_of, result_like(job, scalars, leaf))
    return with_automatic_sharding(partial(step, job), specs, scalars, leaf)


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
