"""Puts leaves to the GPU kernels, with `Job.compute` as their rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_kernels
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels.gpu import sorting
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.shards import Shard
from jaxopt_ext._rules.formula import Block, FlatIndex, Scalars
from jaxopt_ext._rules.rule import Slots
from pallas_kernels.elementwise import Elementwise
from pallas_kernels.task import Element, Plan, Task


class Noise(NamedTuple):
    """What sets a shard's rounding apart from that of the others."""

    salt: Array
    start: FlatIndex  # Of its first element.


def plan(job: Job, scalars: Scalars, leaf: Leaf, shape: tuple[int, ...]) -> Plan:
    """How a kernel sees a shard of `shape`: as a vector, if nothing tells its rows apart."""
    rule = job.formula.rule
    group_axes = rule.group_axes(len(shape))
    if scalars.history is not None and len(shape) < 2:  # A thread looks up one entry at a time.
        shape = (math.prod(shape), 1)
    row_slots = rule.row_slots if len(shape) > 1 else ()  # In a vector they are like any other.
    noise_skips_columns = leaf.salt is not None and shape[1:] != leaf.shape[1:]
    if leaf.ids is None and not (group_axes or row_slots or noise_skips_columns):
        shape = (math.prod(shape),)
    arrays = jax.tree.leaves((leaf.stored_grad, leaf.param, leaf.slots))
    return Plan(
        "dense" if leaf.ids is None else "rows" if job.skips_rows(scalars, leaf) else "standard",
        shape,
        group_axes,
        row_slots,
        frozenset(x.dtype for x in arrays),
    )


def formula_refusal(job: Job, scalars: Scalars, leaf: Leaf) -> str | None:
    """Why kernels cannot do the arithmetic of this step, if they cannot."""
    grad = leaf.grad if leaf.ids is None else WeightedRows(leaf.ids, leaf.stored_grad)
    arrays, structure = jax.tree.flatten((scalars, replace(leaf, grad=grad)))
    return _formula_refusal(job, structure, tuple(x.dtype for x in arrays))


@cache
def _formula_refusal(job: Job, structure: PyTreeDef, dtypes: tuple[jnp.dtype, ...]) -> str | None:
    scalars, leaf = structure.unflatten([jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])

    def formula(scalars: Scalars, block: Block, salt: Array | None, *functions: Any) -> Any:
        return job.compute(scalars, replace(leaf, salt=salt), block, *functions)

    index: Any = jax.ShapeDtypeStruct((), jnp.uint32)
    block = Block(leaf.stored_grad, leaf.param, leaf.slots, FlatIndex(index, index))
    return Elementwise(formula, (scalars, block, leaf.salt), scalars.history).refusal


# Launches that are alike, and a launch and its trial, are traced once, and so compiled once.
@partial(jax.jit, static_argnums=(0, 1))
def step(
    job: Job, interpret: bool, scalars: Scalars, leaves: Sequence[Leaf], shards: Sequence[Shard]
) -> list[Result]:
    """One launch on this device's shards, of leaves that `launches.groups` has put together."""
    returns_rows = job.returns_rows(scalars, leaves[0])
    gradients = sorting.gradients(leaves, keeps_size=returns_rows)
    tasks = list(map(partial(_task, job, scalars), leaves, shards, gradients))
    rule = partial(_rule, job, leaves[0], tasks[0].plan)
    outputs = pallas_kernels.run(
        rule, scalars._replace(history=None), scalars.history, tasks, interpret
    )
    return [
        Result(out, gradient.ids if returns_rows else None, slots)
        for gradient, (out, slots) in zip(gradients, outputs, strict=True)
    ]


@partial(jax.jit, static_argnums=0)
def squared_norms(interpret: bool, leaves: Sequence[Leaf]) -> Array:
    """Of the gradients of the leaves of one launch, with repeats summed."""
    gradients = sorting.gradients(leaves, keeps_size=False)
    grad, runs, _ = gradients[0]
    assert grad is not None and runs is not None
    return pallas_kernels.squared_norms(grad, runs, [x.window for x in gradients], interpret)


def _task(job: Job, scalars: Scalars, leaf: Leaf, shard: Shard, gradient: sorting.Gradient) -> Task:
    lacks_rows = leaf.ids is not None and shard.shape[0] != leaf.shape[0]
    out_shape = leaf.grad.shape if job.returns_rows(scalars, leaf) else shard.shape
    new_out = jax.ShapeDtypeStruct(out_shape, job.output_dtype(leaf))
    return Task(
        plan(job, scalars, leaf, shard.shape),
        None if leaf.salt is None else Noise(leaf.salt, _start_of(shard, leaf.shape)),
        *gradient,
        first_row=shard.origin[0].astype(jnp.int32) if lacks_rows else None,
        param=leaf.param if job.formula.reads_param(scalars) else None,
        slots=leaf.slots,
        new_out=None if job.formula.applies else new_out,
    )


def _rule(
    job: Job,
    leaf: Leaf,
    plan: Plan,
    scalars: Scalars,
    noise: Noise | None,
    element: Element,
    group_sum: Callable[[Array], Array],
    group_max: Callable[[Array], Array],
    look_up: Callable[[Array], Array],
) -> tuple[Array, Slots]:
    position = None
    if noise is not None:
        leaf = replace(leaf, salt=noise.salt)
        position = _position(element, noise.start, plan.shape, leaf.shape)
    block = Block(element.grad, element.param, element.slots, position)
    if not plan.group_axes:  # Each element is its own group.
        group_sum = group_max = jnp.asarray
    return job.compute(scalars, leaf, block, group_sum, group_max, look_up)


def _start_of(shard: Shard, whole: tuple[int, ...]) -> FlatIndex:
    offsets = {
        axis: x.astype(jnp.uint32) * _stride(whole, axis) for axis, x in shard.origin.items()
    }
    zero = jnp.uint32(0)
    return FlatIndex(offsets.get(0, zero), sum(offsets.values(), zero))


def _position(
    element: Element, start: FlatIndex, shape: tuple[int, ...], whole: tuple[int, ...]
) -> FlatIndex:
    """In the `whole` leaf, for an element of a shard that the kernel sees with `shape`."""
    row = element.row if len(shape) == 1 else element.row * _stride(whole, 0)
    column = element.column
    if len(shape) > 1 and shape[2:] != whole[2:]:
        column = jnp.uint32(0)
        for axis in range(1, len(shape)):
            index = lax.rem(lax.div(element.column, _stride(shape, axis)), np.uint32(shape[axis]))
            column += index * _stride(whole, axis)
    return FlatIndex(start.row + row, start.element + row + column)


def _stride(shape: tuple[int, ...], axis: int) -> np.uint32:
    return np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
