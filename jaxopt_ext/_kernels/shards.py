"""Runs a kernel on each device's own shard, since XLA would gather its operands whole."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core.sharding import axis_names, mesh_of, replicate, spec_of
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Target
from jaxopt_ext._rules.formula import Scalars

Split = tuple[tuple[str, ...], ...]  # For each axis of a leaf, the mesh axes that split it.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shard:
    """The part of a leaf that one device holds."""

    shape: tuple[int, ...] = field(metadata={"static": True})
    origin: dict[int, Array]  # Where it starts, on the axes that are split.


# The step on one device's shards. Listed rows that the device lacks get an update of zero.
LocalStep = Callable[[Scalars, list[Leaf], list[Shard]], list[Result]]


def refusal(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    """Why no kernel can run on the shards of `leaf`, if none can."""
    if scalars.has_arrays:
        return "a hyperparameter is an array"
    if job.row_axes(leaf) > 1:
        return "it is a stack of tables, which is split over devices or not listed by rows"
    mesh = mesh_of(leaf)
    hidden = any(mesh.shape[name] > 1 for name in mesh.auto_axes)
    if target.partitioned and (hidden or not mesh.explicit_axes):
        return "automatic mesh axes hide its sharding; make them explicit, or use jax.shard_map"
    if target.batch_is_split:
        return "vmap runs over a mesh axis; use jax.shard_map for that axis"
    shape = shard_shape(job, leaf)
    if any(shape[a] != leaf.shape[a] for a in job.formula.rule.group_axes(len(shape))):
        return "its groups are split over devices"
    return None


def placed(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Leaf | None:
    """For a table on automatic axes, the spec of each array, if it can be told."""
    if target.placement is None or target.batched or leaf.ids is None or leaf.stored_shape:
        return None
    held = [*job.tables(leaf), *leaf.slots.values()]
    spec = target.placement.spec_for(held[0].shape) if held else PartitionSpec()
    if spec is None and leaf.rows.split_over:
        spec = PartitionSpec(leaf.rows.split_over)
    return None if spec is None else _specs(job, scalars, leaf, _split(spec, leaf))[0]


def everywhere(tree: Any) -> Any:
    return jax.tree.map(lambda _: PartitionSpec(), tree)


def on_every_device(fn: Callable[[Any], Array], tree: Any) -> Array:
    """`fn(tree)`, which each device of an explicit mesh computes whole."""
    mesh = mesh_of(tree)
    if not mesh.explicit_axes:
        return fn(tree)
    options: Any = {"axis_names": set(mesh.explicit_axes), "check_vma": False}
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(fn, out_specs=PartitionSpec(), **options)(replicate(tree))


def shard_shape(job: Job, leaf: Leaf) -> tuple[int, ...]:
    return _divided(leaf.shape, _split_of(job, leaf), mesh_of(leaf))


def step(job: Job, local_step: LocalStep, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    """`local_step` on each device of an explicit mesh, or on the only one."""
    mesh = mesh_of(leaves)
    splits = [_split_of(job, leaf) for leaf in leaves]
    on_device = partial(_on_device, job, local_step, mesh, splits)
    if not mesh.explicit_axes:
        return on_device(scalars, leaves)
    taken, given = zip(*map(partial(_specs, job, scalars), leaves, splits), strict=True)
    likes = [job.result_like(scalars, leaf) for leaf in leaves]
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.shard_map(
            on_device, out_specs=list(given), axis_names=set(mesh.explicit_axes), check_vma=False
        )(scalars, jax.sharding.reshard(leaves, list(taken)))
        return jax.sharding.reshard(results, jax.tree.map(spec_of, likes))


def _split_of(job: Job, leaf: Leaf) -> Split:
    """From the types of the arrays that are too large to move."""
    whole = [*job.tables(leaf), leaf.stored_grad] if leaf.ids is None else job.tables(leaf)
    if not whole and not leaf.slots:
        return _split(PartitionSpec(None, *spec_of(leaf.stored_grad)[1:]), leaf)
    return _split(spec_of((whole or [*leaf.slots.values()])[0]), leaf)


def _split(spec: PartitionSpec, leaf: Leaf) -> Split:
    entries = (*spec, *[None] * len(leaf.shape))
    return tuple(axis_names(x) for x in entries[: len(leaf.shape)])


def _has_its_own_rows(job: Job, scalars: Scalars, leaf: Leaf, split: Split) -> bool:
    """Whether each device already has the gradient of its own rows, and needs no other."""
    if leaf.ids is None or job.returns_rows(scalars, leaf):
        return False
    return bool(leaf.rows.split_over) and leaf.rows.split_over == split[0]


def _divided(shape: tuple[int, ...], split: Split, mesh: Any) -> tuple[int, ...]:
    parts = [math.prod(mesh.shape[name] for name in names) for names in split]
    return tuple(n // count for n, count in zip(shape, parts, strict=True))


def _specs(job: Job, scalars: Scalars, leaf: Leaf, split: Split) -> tuple[Leaf, Result]:
    """How a kernel takes a leaf and gives its result. Most often all get all the listed rows."""

    def spec(split: Split) -> PartitionSpec:
        return PartitionSpec(*(names or None for names in split))

    listing = (
        spec(split[:1]) if _has_its_own_rows(job, scalars, leaf, split) else PartitionSpec(None)
    )
    table, rows = spec(split), PartitionSpec(*listing, *spec(split[1:]))
    row_slots = job.formula.rule.row_slots
    slots = {name: spec(split[:1]) if name in row_slots else table for name in leaf.slots}
    taken = replace(everywhere(leaf), param=None if leaf.param is None else table, slots=slots)
    if leaf.ids is None:
        taken = replace(taken, grad=table)
    else:
        taken = replace(
            taken, grad=replace(jax.tree.map(lambda _: listing, leaf.grad), source=rows)
        )
    if job.returns_rows(scalars, leaf):
        return taken, Result(rows, listing, slots)
    return taken, Result(table, None, slots)


def _on_device(
    job: Job,
    local_step: LocalStep,
    mesh: Any,
    splits: list[Split],
    scalars: Scalars,
    leaves: list[Leaf],
) -> list[Result]:
    """The step as one device sees it, with the mesh axes in `splits` manual."""

    def shard(leaf: Leaf, split: Split) -> Shard:
        shape = _divided(leaf.shape, split, mesh)
        return Shard(shape, {a: lax.axis_index(x) * shape[a] for a, x in enumerate(split) if x})

    def join(result: Result, split: Split) -> Result:
        if result.ids is None or not split[0]:
            return result
        return result._replace(out=lax.psum(result.out, split[0]))

    def own(leaf: Leaf, split: Split) -> Leaf:
        if _has_its_own_rows(job, scalars, leaf, split):
            return replace(leaf, grad=leaf.rows.as_local())
        return leaf

    results = local_step(scalars, list(map(own, leaves, splits)), list(map(shard, leaves, splits)))
    return list(map(join, results, splits))
