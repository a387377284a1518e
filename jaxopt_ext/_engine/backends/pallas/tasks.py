"""Puts leaves to the GPU kernels, with `Job.compute` as their rule."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_kernels
from jaxopt_ext._engine.backends.pallas import sorting
from jaxopt_ext._engine.backends.shards import Shard
from jaxopt_ext._engine.formula import Block, Position, Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result
from jaxopt_ext._engine.rule import Slots
from jaxopt_ext._pooled import Pooled, expanded
from pallas_kernels.runs import PADDING
from pallas_kernels.task import Plan, Task, Tile


class Kernel(NamedTuple):
    backend: str
    interpret: Any  # A flag; Mosaic also takes the parameters of its race detector.
    reads_pooled: bool = False


def plan(job: Job, scalars: Scalars, leaf: Leaf, shape: tuple[int, ...]) -> Plan:
    """How a kernel sees a shard of `shape`: with as few axes as it can."""
    spans = _spans(job, leaf, shape)
    grouped = job.formula.rule.group_axes(len(shape))
    group_axis = next((i for i, span in enumerate(spans) if span.start in grouped), None)
    arrays = jax.tree.leaves((leaf.grad, leaf.param, leaf.slots))
    return Plan(
        "dense" if leaf.ids is None else "rows" if job.skips_rows(scalars, leaf) else "standard",
        _joined(shape, spans),
        group_axis,
        _row_slots(job, leaf),
        frozenset(x.dtype for x in arrays),
    )


def step(
    job: Job, kernel: Kernel, scalars: Scalars, leaves: Sequence[Leaf], shards: Sequence[Shard]
) -> list[Result]:
    """One launch on this device's shards."""
    backend = pallas_kernels.backend(kernel.backend)
    assert backend is not None
    given = [
        _as_given(job, kernel, scalars, leaf, shard)
        for leaf, shard in zip(leaves, shards, strict=True)
    ]
    gradients = sorting.gradients(given)
    tasks = [
        _task(job, scalars, i, *own)
        for i, own in enumerate(zip(leaves, shards, gradients, strict=True))
    ]
    own_scalars = [(leaf.salt, shard.origin) for leaf, shard in zip(leaves, shards, strict=True)]
    outputs = backend.run(tasks, (scalars, own_scalars), kernel.interpret)

    def result(
        leaf: Leaf, shard: Shard, gradient: sorting.Gradient, output: tuple[Array, Slots]
    ) -> Result:
        out, slots = output
        slots = {name: x.reshape(leaf.slots[name].shape) for name, x in slots.items()}
        if job.returns_rows(scalars, leaf):
            return Result(out.reshape(leaf.grad.shape), gradient.ids, slots)
        return Result(out.reshape(shard.shape), None, slots)

    return list(map(result, leaves, shards, gradients, outputs))


def _as_given(
    job: Job, kernel: Kernel, scalars: Scalars, leaf: Leaf, shard: Shard
) -> sorting.Given:
    spans = _spans(job, leaf, shard.shape)
    grad = leaf.grad if kernel.reads_pooled else expanded(leaf.grad)
    if isinstance(grad, Pooled):
        grad = replace(grad, source=_view(spans, grad.source))
    else:
        grad = _view(spans, grad)
    return sorting.Given(
        grad,
        leaf.ids,
        num_rows=math.prod(leaf.shape[:1]),
        is_merged=leaf.merged,
        keeps_size=job.returns_rows(scalars, leaf),
        shares_a_sort=job.skips_rows(scalars, leaf) and not shard.origin,
    )


def _task(
    job: Job, scalars: Scalars, i: int, leaf: Leaf, shard: Shard, gradient: sorting.Gradient
) -> Task:
    spans, (grad, runs, window) = _spans(job, leaf, shard.shape), gradient
    view = partial(_view, spans)
    if runs is not None and 0 in shard.origin:
        rows = runs.ids - shard.origin[0]
        runs = runs._replace(ids=jnp.where((rows >= 0) & (rows < shard.shape[0]), rows, PADDING))
    param = leaf.param if job.formula.reads_param(scalars) else None
    return Task(
        plan(job, scalars, leaf, shard.shape),
        partial(_rule, job, leaf, spans, i),
        grad,
        runs,
        window,
        jax.tree.map(view, param),
        jax.tree.map(view, leaf.slots),
        out_dtype=None if job.formula.applies else job.output_dtype(leaf),
    )


def _rule(
    job: Job, leaf: Leaf, spans: list[range], i: int, launch_scalars: Any, tile: Tile
) -> tuple[Array, Slots]:
    scalars, own_scalars = launch_scalars
    salt, origin = own_scalars[i]

    def flat_index(index: Array, span: range) -> Array:
        """An axis's share of the index in the whole leaf, from which rounding draws its noise."""
        stride = lambda axis: np.uint32(math.prod(leaf.shape[axis:]) % 2**32)
        start = origin[span.start].astype(jnp.uint32) if span.start in origin else np.uint32(0)
        return index.astype(jnp.uint32) * stride(span.stop) + start * stride(span.start + 1)

    position = None
    if salt is not None:
        row, *columns = map(flat_index, tile.indices, spans)
        position = Position(row, sum(columns, row))
    block = Block(tile.grad, tile.param, tile.slots, position)
    return job.compute(scalars, replace(leaf, salt=salt), block, tile.group_sum)


def _row_slots(job: Job, leaf: Leaf) -> tuple[str, ...]:
    """In a vector a row is an element, so these slots are like any other."""
    return job.formula.rule.row_slots if len(leaf.shape) > 1 else ()


def _spans(job: Job, leaf: Leaf, shape: tuple[int, ...]) -> list[range]:
    """The runs of neighbouring axes that a kernel can treat as one."""
    grouped = job.formula.rule.group_axes(len(shape))
    by_rows = leaf.ids is not None or _row_slots(job, leaf)
    starts = [
        axis
        for axis in range(1, len(shape))
        if (axis == 1 and by_rows)
        or (axis in grouped) != (axis - 1 in grouped)
        or (leaf.salt is not None and shape[axis] != leaf.shape[axis])
    ]
    return [range(*pair) for pair in itertools.pairwise([0, *starts, len(shape)])]


def _view(spans: list[range], x: Array) -> Array:
    return x.reshape(_joined(x.shape, spans))


def _joined(shape: tuple[int, ...], spans: list[range]) -> tuple[int, ...]:
    return tuple(math.prod(shape[span.start : span.stop]) for span in spans)
