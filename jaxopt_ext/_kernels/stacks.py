"""Kernels take row slots by the first axis, so a stack of tables is flattened for them."""

import math
from dataclasses import replace

import jax
from jax import Array

from jaxopt_ext._core.sharding import spec_of
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Target
from jaxopt_ext._rules.formula import Scalars


def flattened(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Leaf:
    """For a dense step, where that moves nothing."""
    is_split = target.partitioned or any(any(spec_of(x)) for x in jax.tree.leaves(leaf))
    stays = leaf.ids is not None or is_split or scalars.has_arrays
    return leaf if stays else with_one_row_axis(job, leaf)


def with_one_row_axis(job: Job, leaf: Leaf) -> Leaf:
    axes = job.row_axes(leaf)
    if axes == 1:
        return leaf

    def flat_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
        return math.prod(shape[:axes]), *shape[axes:]

    def flat(x: Array) -> Array:
        return x.reshape(flat_shape(x.shape))

    grad, param, slots = jax.tree.map(flat, (leaf.grad, leaf.param, leaf.slots))
    shapes = {"shape": flat_shape(leaf.shape), "stored_shape": leaf.shape}
    return replace(leaf, grad=grad, param=param, slots=slots, **shapes)  # type: ignore[arg-type]


def restored(result: Result, flat: Leaf, given: Leaf) -> Result:
    if flat is given:
        return result
    slots = {name: x.reshape(given.slots[name].shape) for name, x in result.slots.items()}
    return Result(result.out.reshape(given.shape), None, slots)
