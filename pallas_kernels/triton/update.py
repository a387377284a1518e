"""The kernel: read a tile, sum its gradient, run the rule and write the tile back."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.replacing import call_replacing
from pallas_kernels.runs import run_of_each_row
from pallas_kernels.task import Slots, Task, Tile
from pallas_kernels.tree import Tree, grow
from pallas_kernels.triton import merge
from pallas_kernels.triton.launch import Part, launch
from pallas_kernels.triton.tiling import (
    SUMMING_TILE,
    TILE,
    Tiling,
    all_of,
    cut,
    load,
    store,
    whole_axes,
)

VECTOR = 8  # Elements in the longest vector load.


# Triton's own maximum and minimum drop NaN, so a NaN gradient would be clipped to a number.
_KEEPING_NAN = {
    lax.max_p: lambda x, y: jnp.where((x > y) | (x != x), x, y),
    lax.min_p: lambda x, y: jnp.where((x < y) | (x != x), x, y),
}


class Reads(NamedTuple):
    grad: Any  # Dense, or a `Tree`.
    lookup: Any  # For the kind "rows" the row of each run; for "standard" the run of each row.
    param: Any  # None if it is written too.


def run(tasks: Sequence[Task], scalars: Any, interpret: bool) -> list[tuple[Array, Slots]]:
    """The results of `tasks`, from one launch."""
    name = f"{tasks[0].plan.kind}_step"
    owners = {id(task.runs): (task.grad, task.runs) for task in tasks if task.runs is not None}
    trees = {key: grow(*x, partial(merge.next_level, interpret)) for key, x in owners.items()}
    parts = [_part(task, trees.get(id(task.runs)), interpret) for task in tasks]
    return launch(name, parts, scalars, interpret)


def _part(task: Task, tree: Tree | None, interpret: bool) -> Part:
    plan, runs = task.plan, task.runs
    reads = Reads(task.grad, None, None if task.out_dtype is None else task.param)
    if runs is not None:
        lookup = runs.ids if plan.kind == "rows" else run_of_each_row(runs, plan.shape[0])
        reads = reads._replace(grad=tree, lookup=lookup)
    tiling = cut(task.extent, whole_axes(plan), TILE if runs is None else SUMMING_TILE)
    return Part(tiling, partial(_program, task, tiling, interpret), reads, (task.out, task.slots))


def _program(task: Task, tiling: Tiling, interpret: bool, program: Array, *operands: Any) -> None:
    index = tiling.indices(program)
    scalars, reads, writes = operands
    update = partial(_update_tile, task, interpret, scalars, reads, writes, index)
    masks = tiling.inside(index)
    flat = task.plan.kind == "dense" and len(index) == 1
    if flat and tiling.programs > 1 and tiling.extent[0] % VECTOR:
        # A mask that can end inside a vector forbids vector loads, so only the last tile has one.
        lax.cond(program < tiling.programs - 1, lambda: update([None]), lambda: update(masks))
    else:
        update(masks)


def _update_tile(
    task: Task,
    interpret: bool,
    scalars: Any,
    reads: Reads,
    writes: Any,
    index: list[Array],
    masks: list[Array | None],
) -> None:
    plan, (out_ref, slot_refs) = task.plan, writes
    (row, *columns), (live, *column_masks) = index, masks
    if plan.kind == "rows":
        run = row + task.window.start
        row = load(reads.lookup, [run], live, other=-1)
        live = listed = row >= 0
        row = jnp.where(listed, row, plan.shape[0])
    elif plan.kind == "standard":
        run = load(reads.lookup, [row], live, other=-1)
        listed = run >= 0
    everything = [row, *columns], all_of([live, *column_masks])
    one_a_row = [row, *(jnp.zeros_like(row) for _ in columns)], live
    place = lambda ref: everything if ref.shape == plan.shape else one_a_row

    # The gradient first, or the table's rows would hold registers while it is summed.
    if plan.kind == "dense":
        grad = load(reads.grad, *everything)
    else:
        grad = merge.sum_runs(reads.grad, run, listed, columns, column_masks)
    param_ref = out_ref if task.out_dtype is None else reads.param
    param = None if param_ref is None else load(param_ref, *everything)
    slots = {name: load(ref, *place(ref)) for name, ref in slot_refs.items()}
    group_sum = partial(_group_sum, plan.group_axis, everything[1])
    tile = Tile(grad, param, slots, everything[0], group_sum)
    out, slots = call_replacing(lambda: task.rule(scalars, tile), _KEEPING_NAN)

    if not interpret:
        # Several warps may read one element, a row's slot above all, which one of them overwrites.
        pltriton.debug_barrier()
    for name, ref in slot_refs.items():
        store(ref, *place(ref), slots[name])
    if plan.kind == "rows" and task.out_dtype is not None:
        store(out_ref, index, all_of(masks), jnp.where(listed, out, jnp.zeros_like(out)))
    else:
        store(out_ref, *everything, out)


def _group_sum(axis: int | None, mask: Array | None, x: Array) -> Array:
    if axis is None:
        return x
    x = x if mask is None else jnp.where(mask, x, jnp.zeros_like(x))
    return jnp.sum(x, axis, keepdims=True)
