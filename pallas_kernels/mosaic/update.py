"""The kernel: read a row, sum its gradient, run the rule and write the row back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import merge
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.replacing import call_replacing
from pallas_kernels.runs import run_of_each_row
from pallas_kernels.task import Slots, Task, Tile
from pallas_kernels.tree import grow

_WARPGROUP = 128


def _select(*operands: Array) -> Array:
    """Mosaic cannot select between vectors on a scalar condition, which rules are free to write."""
    return lax.select_n(*jnp.broadcast_arrays(*operands))


def _bitcast(x: Array, *, new_dtype: Any) -> Array:
    """Nor can it reinterpret a scalar, such as a row's slot."""
    if x.ndim:
        return lax.bitcast_convert_type(x, new_dtype)
    return lax.bitcast_convert_type(jnp.broadcast_to(x, (_WARPGROUP,)), new_dtype).max()


_REPLACEMENTS: dict[Any, Callable[..., Array]] = {
    lax.select_n_p: _select,
    lax.bitcast_convert_type_p: _bitcast,
    lax.stop_gradient_p: lambda x: x,
}


def update(task: Task, width: int, scalars: Any, interpret: Any) -> tuple[Array, Slots]:
    """A step on `[rows, width]`, or on as many whole rows of `width` as a flat leaf holds."""
    plan, runs = task.plan, task.runs
    grad, lookup = task.grad, None
    if runs is not None:
        lookup = runs.ids if plan.kind == "rows" else run_of_each_row(runs, plan.shape[0])
        grad = grow(task.grad, runs, partial(merge.next_level, interpret))  # type: ignore[assignment]
    reads = grad, lookup, None if task.out_dtype is None else task.param
    rows = task.extent[0] // (width if len(plan.shape) == 1 else 1)
    body = partial(_program, task, width, interpret)
    body.__name__ = f"{plan.kind}_step"  # type: ignore[attr-defined]
    return launch(body, rows, scalars, reads, (task.out, task.slots), interpret)


def _program(
    task: Task, width: int, interpret: Any, program: Array, scalars: Any, reads: Any, writes: Any
) -> None:
    plan, (grad_ref, lookup, param_ref), (out_ref, slot_refs) = task.plan, reads, writes
    in_place = task.out_dtype is None
    param_ref = out_ref if in_place else param_ref

    def place(ref: Any, row: Array) -> Any:
        if len(ref.shape) == 1:
            return pl.ds(row * width, width)
        return row if ref.shape[1] == width else (row, 0)

    def update_row(row: Array, grad: Array) -> None:
        param = None if param_ref is None else param_ref[place(param_ref, row)]
        slots = {name: ref[place(ref, row)] for name, ref in slot_refs.items()}
        lanes = lax.broadcasted_iota(jnp.int32, (width,), 0)
        index = [row * width + lanes] if len(plan.shape) == 1 else [row, lanes]
        group_sum: Any = (lambda x: x) if plan.group_axis is None else jnp.sum
        tile = Tile(grad, param, slots, index, group_sum)
        out, slots = call_replacing(partial(task.rule, scalars, tile), _REPLACEMENTS)
        if plan.row_slots and interpret is not True:
            plgpu.commit_smem()  # For its barrier: all four warps read a row's slot, and write it.
        for name, ref in slot_refs.items():
            ref[place(ref, row)] = slots[name]
        out_ref[place(out_ref, row if in_place else program)] = out

    if plan.kind == "dense":
        update_row(program, grad_ref[place(grad_ref, program)])
    elif plan.kind == "standard":
        update_row(program, merge.sum_run(grad_ref, lookup[program]))
    else:
        row = lookup[program]
        pl.when(row >= 0)(lambda: update_row(row, merge.sum_run(grad_ref, program)))
        if not in_place:

            @pl.when(row < 0)
            def _() -> None:
                out_ref[program] = jnp.zeros(width, out_ref.dtype)
