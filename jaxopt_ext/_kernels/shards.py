"""Runs a step on each device's own shard of a table.

XLA cannot split a kernel, and would gather its operands whole. So the step runs inside a
`shard_map`. Usually every device is given all the listed rows, and updates those that it holds: if
two devices split 100 rows and the ids are [3, 70], the second skips 3 and updates its row 20.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxopt_ext._core.sharding import axis_names, mesh_of, replicate, size_of, spec_of
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._rules.formula import Scalars

T = TypeVar("T")

Split = tuple[tuple[str, ...], ...]  # For each axis of a leaf, the mesh axes that split it.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shard:
    """The part of a leaf that one device holds."""

    shape: tuple[int, ...] = field(metadata={"static": True})
    origin: dict[int, Array]  # For each axis that is split, the index at which the shard starts.


# A step on one device's shards. Listed rows that the device lacks must get an update of zero.
LocalStep = Callable[[Scalars, list[Leaf], list[Shard]], list[Result]]


def refusal(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    """Returns why no kernel can run on the shards of `leaf`, or None if one can."""
    if scalars.has_arrays:
        return "a hyperparameter is an array"
    if job.row_axes(leaf) > 1:
        return "it is a stack of tables that is not listed by rows"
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


def guessed_specs(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Leaf | None:
    """Returns a table's leaf with a spec in the place of each array, if `Placement` can tell."""
    if target.placement is None or target.batched or leaf.ids is None or leaf.stored_shape:
        return None
    held = [*job.tables(leaf), *leaf.slots.values()]
    spec = target.placement.spec_for(held[0].shape) if held else PartitionSpec()
    if spec is None and leaf.rows.split_over:
        spec = PartitionSpec(leaf.rows.split_over)
    return None if spec is None else _specs(job, scalars, leaf, _split(spec, leaf))[0]


def replicated_specs(tree: object) -> Any:
    return jax.tree.map(lambda _: PartitionSpec(), tree)


def on_every_device(fn: Callable[[T], Array], tree: T) -> Array:
    """Returns `fn(tree)`, which each device of an explicit mesh computes whole."""
    mesh = mesh_of(tree)
    if not mesh.explicit_axes:
        return fn(tree)
    axes = set(mesh.explicit_axes)
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(fn, out_specs=PartitionSpec(), axis_names=axes, check_vma=False)
        return mapped(replicate(tree))


def shard_shape(job: Job, leaf: Leaf) -> tuple[int, ...]:
    return _divided(leaf.shape, _split_of(job, leaf), mesh_of(leaf))


def step(job: Job, local_step: LocalStep, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    """Runs `local_step` on each device of an explicit mesh, or on the only device."""
    mesh = mesh_of(leaves)
    splits = [_split_of(job, leaf) for leaf in leaves]

    def shard(leaf: Leaf, split: Split) -> Shard:
        shape = _divided(leaf.shape, split, mesh)
        return Shard(shape, {a: lax.axis_index(x) * shape[a] for a, x in enumerate(split) if x})

    def with_local_ids(leaf: Leaf, split: Split) -> Leaf:
        if _has_its_own_rows(job, scalars, leaf, split):
            return replace(leaf, grad=leaf.rows.as_local())
        return leaf

    def with_all_rows(result: Result, split: Split) -> Result:
        if result.ids is None or not split[0]:
            return result
        return result._replace(out=lax.psum(result.out, split[0]))

    def on_device(scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
        local = list(map(with_local_ids, leaves, splits))
        results = local_step(scalars, local, list(map(shard, leaves, splits)))
        return list(map(with_all_rows, results, splits))

    if not mesh.explicit_axes:
        return on_device(scalars, leaves)
    in_specs, out_specs = zip(*map(partial(_specs, job, scalars), leaves, splits), strict=True)
    likes = [job.result_like(scalars, leaf) for leaf in leaves]
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.shard_map(
            on_device, out_specs=[*out_specs], axis_names=set(mesh.explicit_axes), check_vma=False
        )(scalars, jax.sharding.reshard(leaves, list(in_specs)))
        return jax.sharding.reshard(results, jax.tree.map(spec_of, likes))


def _split_of(job: Job, leaf: Leaf) -> Split:
    """Returns how the leaf's largest arrays are split, since the others are cheaper to move."""
    whole = [*job.tables(leaf), leaf.stored_grad] if leaf.ids is None else job.tables(leaf)
    if not whole and not leaf.slots:
        return _split(PartitionSpec(None, *spec_of(leaf.stored_grad)[1:]), leaf)
    return _split(spec_of((whole or [*leaf.slots.values()])[0]), leaf)


def _split(spec: PartitionSpec, leaf: Leaf) -> Split:
    entries = (*spec, *[None] * len(leaf.shape))
    return tuple(axis_names(x) for x in entries[: len(leaf.shape)])


def _has_its_own_rows(job: Job, scalars: Scalars, leaf: Leaf, split: Split) -> bool:
    """Returns whether each device already has the gradient of its own rows, and needs no other."""
    if leaf.ids is None or job.returns_rows(scalars, leaf):
        return False
    return bool(leaf.rows.split_over) and leaf.rows.split_over == split[0]


def _divided(shape: tuple[int, ...], split: Split, mesh: AbstractMesh) -> tuple[int, ...]:
    parts = [size_of(mesh, names) for names in split]
    return tuple(n // count for n, count in zip(shape, parts, strict=True))


def _specs(job: Job, scalars: Scalars, leaf: Leaf, split: Split) -> tuple[Leaf, Result]:
    """Returns the specs with which a local step takes a leaf, and those of its result."""
    table = PartitionSpec(*(names or None for names in split))
    by_rows = PartitionSpec(*table[:1])
    ids = by_rows if _has_its_own_rows(job, scalars, leaf, split) else PartitionSpec(None)
    rows = PartitionSpec(*ids, *table[1:])
    slots = {name: by_rows if name in job.formula.rule.row_slots else table for name in leaf.slots}
    grad = table
    if leaf.ids is not None:
        grad = replace(jax.tree.map(lambda _: ids, leaf.grad), source=rows)
    param = None if leaf.param is None else table
    taken = replace(replicated_specs(leaf), grad=grad, param=param, slots=slots)
    if job.returns_rows(scalars, leaf):
        return taken, Result(rows, ids, slots)
    return taken, Result(table, None, slots)
