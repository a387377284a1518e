"""The kernel: read a tile, sum its gradient, run the rule and write the tile back."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.replacing import call_replacing
from pallas_kernels.runs import run_of_each_row
from pallas_kernels.task import Slots, Task, Tile
from pallas_kernels.tree import grow
from pallas_kernels.triton import merge
from pallas_kernels.triton.launch import Part, in_turn, launch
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
    params: list[Any]  # Of each task; None if it is written too.


class Place(NamedTuple):
    """A tile of an array: its indices on each axis, and which of them count; None if all do."""

    indices: list[Array]
    masks: list[Array | None]


def run(tasks: Sequence[Task], scalars: Any, interpret: bool) -> list[tuple[Array, Slots]]:
    """The results of `tasks`, from one launch. Those that share their runs are one part of it."""
    sharing: dict[int, list[int]] = {}
    for i, task in enumerate(tasks):
        sharing.setdefault(id(task.runs or task), []).append(i)
    parts = [_part([tasks[i] for i in own], interpret) for own in sharing.values()]
    outputs = launch(f"{tasks[0].plan.kind}_step", parts, scalars, interpret)
    results = dict(zip(chain(*sharing.values()), chain(*outputs), strict=True))
    return [results[i] for i in range(len(tasks))]


def _part(tasks: list[Task], interpret: bool) -> Part:
    first = tasks[0]
    plan, runs = first.plan, first.runs
    params = [None if task.out_dtype is None else task.param for task in tasks]
    writes = [(task.out, task.slots) for task in tasks]
    if runs is None:
        tiling = cut(first.extent, whole_axes(plan), TILE)
        body = partial(_dense_program, first, tiling, interpret)
        return Part(tiling, body, Reads(first.grad, None, params), writes)

    tree = grow(first.grad, runs, partial(merge.next_level, interpret))
    tiling = cut(max(task.extent for task in tasks), whole_axes(plan), SUMMING_TILE)
    if plan.kind == "standard":
        body = partial(_standard_program, first, tiling, interpret)
        return Part(tiling, body, Reads(tree, run_of_each_row(runs, plan.shape[0]), params), writes)

    # The tasks' runs lie end to end, each filled up to whole tiles.
    height = tiling.tile[0]
    starts = [0, *accumulate(pl.cdiv(len(task.window), height) * height for task in tasks)]
    tiling = tiling._replace(extent=(starts[-1], *tiling.extent[1:]))
    body = partial(_rows_program, tasks, starts, tiling, interpret)
    return Part(tiling, body, Reads(tree, runs.ids, params), writes)


def _dense_program(
    task: Task,
    tiling: Tiling,
    interpret: bool,
    program: Array,
    scalars: Any,
    reads: Reads,
    writes: Any,
) -> None:
    index = tiling.indices(program)
    masks = tiling.inside(index)

    def update(masks: list[Array | None]) -> None:
        grad = load(reads.grad, index, all_of(masks))
        _update(task, interpret, scalars, reads.params[0], writes[0], Place(index, masks), grad)

    if len(index) == 1 and tiling.programs > 1 and tiling.extent[0] % VECTOR:
        # A mask that can end inside a vector forbids vector loads, so only the last tile has one.
        lax.cond(program < tiling.programs - 1, lambda: update([None]), lambda: update(masks))
    else:
        update(masks)


def _standard_program(
    task: Task,
    tiling: Tiling,
    interpret: bool,
    program: Array,
    scalars: Any,
    reads: Reads,
    writes: Any,
) -> None:
    row, *columns = index = tiling.indices(program)
    exists, *column_masks = masks = tiling.inside(index)
    run = load(reads.lookup, [row], exists, other=-1)
    grad = merge.sum_runs(reads.grad, run, run >= 0, columns, column_masks)
    _update(task, interpret, scalars, reads.params[0], writes[0], Place(index, masks), grad)


def _rows_program(
    tasks: list[Task],
    starts: list[int],
    tiling: Tiling,
    interpret: bool,
    program: Array,
    scalars: Any,
    reads: Reads,
    writes: Any,
) -> None:
    """It sums before it turns to its table: a copy of that code for each is slow to compile."""
    position, *columns = index = tiling.indices(program)
    _, *column_masks = tiling.inside(index)
    first_programs = [tiling.programs * start // starts[-1] for start in starts]

    def of_own_task(values: Sequence[int]) -> Array:
        chosen = jnp.int32(values[0])
        for first, value in zip(first_programs[1:-1], values[1:], strict=True):
            chosen = jnp.where(program >= first, jnp.int32(value), chosen)
        return chosen

    position -= of_own_task(starts[:-1])
    exists = position < of_own_task([len(task.window) for task in tasks])
    run = position + of_own_task([task.window.start for task in tasks])
    row = load(reads.lookup, [run], exists, other=-1)
    listed = row >= 0
    grad = merge.sum_runs(reads.grad, run, listed, columns, column_masks)

    def update(i: int) -> None:
        own_row = jnp.where(listed, row, tasks[i].plan.shape[0])
        in_table = Place([own_row, *columns], [listed, *column_masks])
        in_list = Place([position, *columns], [exists, *column_masks])
        _update(tasks[i], interpret, scalars, reads.params[i], writes[i], in_table, grad, in_list)

    in_turn(program, first_programs, update)


def _update(
    task: Task,
    interpret: bool,
    scalars: Any,
    param_ref: Any,
    writes: Any,
    place: Place,
    grad: Array,
    in_list: Place | None = None,
) -> None:
    """The gradient comes first, or the table's rows would hold registers while it is summed."""
    plan, (out_ref, slot_refs) = task.plan, writes
    (row, *columns), (live, *_) = place
    everything = place.indices, all_of(place.masks)
    one_a_row = [row, *(jnp.zeros_like(row) for _ in columns)], live

    def where(ref: Any) -> tuple[list[Array], Array | None]:
        return everything if ref.shape == plan.shape else one_a_row

    if task.out_dtype is None:
        param_ref = out_ref
    param = None if param_ref is None else load(param_ref, *everything)
    slots = {name: load(ref, *where(ref)) for name, ref in slot_refs.items()}
    group_sum = partial(_group_sum, plan.group_axis, everything[1])
    tile = Tile(grad, param, slots, place.indices, group_sum)
    out, slots = call_replacing(lambda: task.rule(scalars, tile), _KEEPING_NAN)

    if not interpret:
        # Several warps may read one element, a row's slot above all, which one of them overwrites.
        pltriton.debug_barrier()
    for name, ref in slot_refs.items():
        store(ref, *where(ref), slots[name])
    if in_list is None or task.out_dtype is None:
        store(out_ref, *everything, out)
    else:
        assert live is not None
        out = jnp.where(live, out, jnp.zeros_like(out))
        store(out_ref, in_list.indices, all_of(in_list.masks), out)


def _group_sum(axis: int | None, mask: Array | None, x: Array) -> Array:
    if axis is None:
        return x
    x = x if mask is None else jnp.where(mask, x, jnp.zeros_like(x))
    return jnp.sum(x, axis, keepdims=True)
