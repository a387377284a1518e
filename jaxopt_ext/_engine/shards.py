"""Runs a kernel on each device's own shard, since XLA would gather its operands whole."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxopt_ext._engine import kernels
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.kernels import Kernel, Shard
from jaxopt_ext._engine.leaf import Job, Leaf, Result, Target
from jaxopt_ext._mesh import mesh_of, spec_of

Split = tuple[tuple[str, ...], ...]  # For each axis of a leaf, the mesh axes that split it.


def split_of(job: Job, leaf: Leaf) -> Split:
    """From the types of the arrays that are too large to move."""
    slots = [x for name, x in leaf.slots.items() if name not in job.formula.rule.row_slots]
    whole = jax.tree.leaves((leaf.param, slots, leaf.grad if leaf.ids is None else None))
    return as_split(spec_of((whole or [*leaf.slots.values(), leaf.grad])[0]), len(leaf.shape))


def as_split(spec: PartitionSpec, ndim: int) -> Split:
    entries = (*spec, *[None] * (ndim - len(spec)))
    return tuple((x,) if isinstance(x, str) else tuple(x or ()) for x in entries)


def shard_shape(leaf: Leaf, split: Split, mesh: Any) -> tuple[int, ...]:
    parts = [math.prod(mesh.shape[name] for name in names) for names in split]
    return tuple(n // count for n, count in zip(leaf.shape, parts, strict=True))


def specs(job: Job, scalars: Scalars, leaf: Leaf, split: Split) -> tuple[Leaf, Result]:
    """How a kernel takes a leaf and gives its result. Every device gets all the listed rows."""
    spec = lambda split: PartitionSpec(*(names or None for names in split))
    everywhere, table, rows = PartitionSpec(), spec(split), spec(((), *split[1:]))
    row_slots = job.formula.rule.row_slots
    slots = {name: spec(split[:1]) if name in row_slots else table for name in leaf.slots}
    param = None if leaf.param is None else table
    taken: Any = jax.tree.map(lambda _: everywhere, leaf)
    taken = replace(taken, grad=table if leaf.ids is None else rows, param=param, slots=slots)
    if job.returns_rows(scalars, leaf):
        return taken, Result(rows, everywhere, slots)
    return taken, Result(table, None, slots)


def local_step(
    job: Job, kernel: Kernel, mesh: Any, splits: list[Split], scalars: Scalars, leaves: list[Leaf]
) -> list[Result]:
    """The step as one device sees it, with the mesh axes in `splits` manual."""

    def shard(leaf: Leaf, split: Split) -> Shard:
        shape = shard_shape(leaf, split, mesh)
        return Shard(shape, {a: lax.axis_index(x) * shape[a] for a, x in enumerate(split) if x})

    def join(result: Result, split: Split) -> Result:
        if result.ids is None or not split[0]:
            return result
        return result._replace(out=lax.psum(result.out, split[0]))

    results = kernels.step(job, kernel, scalars, leaves, list(map(shard, leaves, splits)))
    return list(map(join, results, splits))


def step(job: Job, kernel: Kernel, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    """One launch on each device of an explicit mesh, or on the only one."""
    mesh = mesh_of(leaves)
    splits = [split_of(job, leaf) for leaf in leaves]
    local = partial(local_step, job, kernel, mesh, splits)
    if not mesh.explicit_axes:
        return local(scalars, leaves)
    taken, given = zip(*map(partial(specs, job, scalars), leaves, splits), strict=True)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            local, out_specs=list(given), axis_names=set(mesh.explicit_axes), check_vma=False
        )(scalars, jax.sharding.reshard(leaves, list(taken)))


def is_automatic(target: Target, leaf: Leaf) -> bool:
    """Whether XLA will split the leaf in a way that its type does not show."""
    mesh = mesh_of(leaf)
    hidden = any(mesh.shape[name] > 1 for name in mesh.auto_axes)
    return target.partitioned and (hidden or not mesh.explicit_axes)
