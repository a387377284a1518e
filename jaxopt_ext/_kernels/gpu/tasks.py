"""Describes the leaves of one launch to `pallas_kernels`, and runs the formula in its kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

import pallas_kernels
from jaxopt_ext._core import jaxprs, weighted_rows
from jaxopt_ext._kernels import elementwise
from jaxopt_ext._kernels.elementwise import REDUCTIONS, Elementwise
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.shards import Shard
from jaxopt_ext._rules.formula import Block, FlatIndex, Scalars
from jaxopt_ext._rules.rule import Slots
from pallas_kernels import operations
from pallas_kernels.runs import PADDING, Gradient, Listing, Runs, find_runs
from pallas_kernels.tiling import Plan
from pallas_kernels.update import Elements, Reduce, Reduction, Task


class Noise(NamedTuple):
    """The scalars that make a shard's stochastic rounding differ from that of other shards."""

    salt: Array
    start: FlatIndex  # The index of the shard's first element in the whole leaf.


def plan(job: Job, scalars: Scalars, leaf: Leaf, shape: tuple[int, ...]) -> Plan:
    """Returns how a kernel sees a shard of `shape`. It is flattened if its rows play no part."""
    rule = job.formula.rule
    group_axes = rule.group_axes(len(shape))
    # A thread reads the history for only one row. In a leaf with one axis each element is a row,
    # so the leaf becomes a column, of which a thread gets only one element.
    if scalars.history is not None and len(shape) < 2:
        shape = (math.prod(shape), 1)
    row_slots = rule.row_slots if len(shape) > 1 else ()  # With one axis, they are ordinary slots.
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
    """Returns why the kernels cannot do the arithmetic of this step, or None if they can."""
    return operations.refusal(elementwise.trace(job, scalars, leaf, job.group_size(leaf)).jaxpr)


# The `jit` lets equal launches, and their trial, share one trace and so one compiled kernel.
@partial(jax.jit, static_argnums=(0, 1))
def step(
    job: Job, interpret: bool, scalars: Scalars, leaves: Sequence[Leaf], shards: Sequence[Shard]
) -> list[Result]:
    """Steps on this device's shards of `leaves` in one launch."""
    first = leaves[0]  # The others differ only in their number of rows.
    returns_rows = job.returns_rows(scalars, first)
    gradients = _gradients(leaves, keeps_size=returns_rows)
    tasks = list(map(partial(_task, job, scalars), leaves, shards, gradients))
    formula = elementwise.trace(job, scalars, first, job.group_size(first))
    rule = _Rule(formula, tasks[0].plan, first.shape)
    numbers = scalars._replace(history=None)
    outputs = pallas_kernels.run(rule, numbers, scalars.history, tasks, interpret)
    return [
        Result(out, gradient.ids if returns_rows else None, slots)
        for gradient, (out, slots) in zip(gradients, outputs, strict=True)
    ]


@partial(jax.jit, static_argnums=0)
def squared_norms(interpret: bool, leaves: Sequence[Leaf]) -> Array:
    """Returns the squared norm of each leaf's gradient, with repeats summed, from one launch."""
    return pallas_kernels.squared_norms(_gradients(leaves, keeps_size=False), interpret)


def _gradients(leaves: Sequence[Leaf], keeps_size: bool) -> list[Gradient]:
    """Finds the runs of equal ids with one sort. `keeps_size` pads them to one run for each id."""
    first = leaves[0]
    if first.ids is None or first.ids.size == 0 or first.is_merged:
        return list(map(_without_repeats, leaves))

    def listing(leaf: Leaf) -> Listing:
        ids, num_rows = leaf.rows.ids, leaf.shape[0]
        return Listing(ids, num_rows, most_runs=ids.size if keeps_size else min(ids.size, num_rows))

    runs, windows = find_runs(list(map(listing, leaves)))
    rows = weighted_rows.concatenate([leaf.rows for leaf in leaves])
    if not rows.is_plain:
        runs = runs.pooled(*rows.factors())
    return [Gradient(rows.source, runs, window) for window in windows]


def _without_repeats(leaf: Leaf) -> Gradient:
    if leaf.ids is None:
        return Gradient(leaf.stored_grad, None, range(0))
    rows = leaf.rows.expanded()
    if leaf.ids.size == 0:  # A kernel cannot take an empty array.
        zeros = jnp.zeros((1, *rows.shape[1:]), rows.dtype)
        return Gradient(zeros, Runs(jnp.full(1, PADDING, jnp.int32)), range(1))
    return Gradient(rows, Runs(leaf.ids), range(leaf.ids.size))


def _task(job: Job, scalars: Scalars, leaf: Leaf, shard: Shard, gradient: Gradient) -> Task:
    lacks_rows = leaf.ids is not None and shard.shape[0] != leaf.shape[0]
    out_shape = leaf.grad.shape if job.returns_rows(scalars, leaf) else shard.shape
    new_out = jax.ShapeDtypeStruct(out_shape, job.output_dtype(leaf))
    return Task(
        plan(job, scalars, leaf, shard.shape),
        None if leaf.salt is None else Noise(leaf.salt, _start_of(shard, leaf.shape)),
        gradient,
        first_row=shard.origin[0].astype(jnp.int32) if lacks_rows else None,
        param=leaf.param if job.formula.reads_param(scalars) else None,
        slots=leaf.slots,
        new_out=None if job.formula.applies else new_out,
    )


@dataclass(frozen=True)
class _Rule:
    """Evaluates a traced formula on the values of a kernel's threads, as `update.Rule` asks."""

    formula: Elementwise
    plan: Plan
    whole: tuple[int, ...]  # The shape of the leaf, of which `plan` may see only a shard.

    @property
    def reductions(self) -> list[Reduction]:
        return [_reduction(self.formula.jaxpr.eqns[i]) for i in self._reducing_equations()]

    def __call__(self, elements: Elements, reduce: Reduce) -> tuple[Array, Slots]:
        return self.formula.results.unflatten(self._evaluate(self.formula.jaxpr, elements, reduce))

    def terms(self, index: int, elements: Elements, reduce: Reduce) -> Array:
        closed, end = self.formula.jaxpr, self._reducing_equations()[index]
        before = closed.jaxpr.replace(eqns=closed.eqns[:end], outvars=closed.eqns[end].invars)
        return self._evaluate(ClosedJaxpr(before, closed.consts), elements, reduce)[0]

    def _reducing_equations(self) -> list[int]:
        eqns = self.formula.jaxpr.eqns if self.plan.group_axes else []
        return [i for i, eqn in enumerate(eqns) if eqn.primitive in REDUCTIONS]

    def _evaluate(self, jaxpr: ClosedJaxpr, elements: Elements, reduce: Reduce) -> list[Array]:
        def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
            if eqn.primitive is elementwise.look_up_p:
                return [elements.look_up(*operands).astype(self.formula.real)]
            if eqn.primitive not in REDUCTIONS:
                return [operations.apply(eqn, operands, elements.threads)]
            if not self.plan.group_axes:  # Each element is its own group.
                return operands
            return [reduce(_reduction(eqn), *operands)]

        salt, position = None, None
        if isinstance(elements.task_scalars, Noise):
            salt, start = elements.task_scalars
            position = self._position(elements, start)
        grad = elements.grad.astype(self.formula.inputs.block.grad.dtype)
        block = Block(grad, elements.param, elements.slots, position)
        inputs = jax.tree.leaves((elements.scalars, block, salt))  # They are ordered as `Inputs`.
        return jaxprs.evaluate(jaxpr, inputs, apply, lambda x, aval: jnp.asarray(x, aval.dtype))

    def _position(self, elements: Elements, start: FlatIndex) -> FlatIndex:
        """Returns the flat indices of the elements in the whole leaf, which seed their noise."""
        shape, whole = self.plan.shape, self.whole
        row = elements.row if len(shape) == 1 else elements.row * _stride(whole, 0)
        column = elements.column
        if len(shape) > 1 and shape[2:] != whole[2:]:
            column = jnp.uint32(0)
            for axis in range(1, len(shape)):
                index = lax.div(elements.column, _stride(shape, axis))
                column += lax.rem(index, np.uint32(shape[axis])) * _stride(whole, axis)

        def add(x: Array, y: Array) -> Array:
            return lax.add(*operations.in_one_shape(x, y))

        return FlatIndex(add(start.row, row), add(add(start.element, row), column))


def _reduction(eqn: JaxprEqn) -> Reduction:
    dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    return Reduction(eqn.primitive is elementwise.group_max_p, dtype)


def _start_of(shard: Shard, whole: tuple[int, ...]) -> FlatIndex:
    offsets = {
        axis: x.astype(jnp.uint32) * _stride(whole, axis) for axis, x in shard.origin.items()
    }
    zero = jnp.uint32(0)
    return FlatIndex(offsets.get(0, zero), sum(offsets.values(), zero))


def _stride(shape: tuple[int, ...], axis: int) -> np.uint32:
    return np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
