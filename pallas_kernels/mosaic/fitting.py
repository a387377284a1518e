"""Fits leaves to a kernel that has no masks, and so only reads whole rows of 128 lanes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic.update import update
from pallas_kernels.task import Plan, Slots, Task, Tile

LANES = 128  # The threads of a warpgroup.
FLAT_ROW = 1024  # The elements of a flat leaf that one program takes.
WIDEST_ROW = 4096  # Beyond this a rule's values no longer fit in registers.
LARGEST_COPY = 2**18  # Elements up to which padding a leaf costs about as much as a launch.


def refusal(plan: Plan) -> str | None:
    """Why this backend cannot serve `plan`, if it cannot."""
    if any(dtype.itemsize > 4 for dtype in plan.dtypes):
        return "it does not take float64"
    if _is_flat(plan):
        if plan.shape[0] >= 2**31 and plan.shape[0] % FLAT_ROW:
            return f"a leaf of 2**31 elements or more must hold a multiple of {FLAT_ROW}"
        return None
    one_row = len(plan.shape) == 1 and plan.kind == "dense"
    if len(plan.shape) > 2 or (plan.group_axis == 0 and not one_row):
        return "its groups must be whole rows"
    rows, width = _as_rows(plan)
    if width > WIDEST_ROW:
        return f"its rows hold {width} elements, and a program holds {WIDEST_ROW}"
    if width % LANES and rows * _round_up(width, LANES) > LARGEST_COPY:
        return f"it is too large to pad, and its width, {width}, is not a multiple of {LANES}"
    return None


def run(tasks: Sequence[Task], scalars: Any, interpret: Any) -> list[tuple[Array, Slots]]:
    """The results of `tasks`, from a launch for each."""
    return [
        (_flat if _is_flat(task.plan) else _by_rows)(task, scalars, interpret) for task in tasks
    ]


def _is_flat(plan: Plan) -> bool:
    by_rows = plan.kind != "dense" or plan.row_slots or plan.group_axis is not None
    return len(plan.shape) == 1 and not by_rows


def _as_rows(plan: Plan) -> tuple[int, ...]:
    if len(plan.shape) == 2:
        return plan.shape
    return (1, *plan.shape) if plan.group_axis == 0 else (*plan.shape, 1)


def _flat(task: Task, scalars: Any, interpret: Any) -> tuple[Array, Slots]:
    (size,) = task.plan.shape
    head = size - size % FLAT_ROW
    if head == size:  # As rows, whose offsets have 64 bits where flat ones have 32.
        shape = (size // FLAT_ROW, FLAT_ROW)
        index = lambda row, lanes: [row * FLAT_ROW + lanes]
        as_rows = _refit(task, shape, lambda x: x.reshape(shape), index)
        return jax.tree.map(jnp.ravel, update(as_rows, FLAT_ROW, scalars, interpret))

    # The ragged end is cut from what the first kernel leaves, so that XLA keeps all in place.
    out, slots = update(task, FLAT_ROW, scalars, interpret) if head else (None, task.slots)
    param = out if head and task.out_dtype is None else task.param
    width = _round_up(size - head, LANES)
    cut_end = lambda x: jnp.pad(x[head:], (0, head + width - size))
    end = _refit(task._replace(param=param, slots=slots), (width,), cut_end, lambda i: [i + head])
    ends = jax.tree.map(lambda x: x[: size - head], update(end, width, scalars, interpret))
    if not head:
        return ends
    put_end = lambda x, end: lax.dynamic_update_slice(x, end, [head])
    return jax.tree.map(put_end, (out, slots), ends)


def _by_rows(task: Task, scalars: Any, interpret: Any) -> tuple[Array, Slots]:
    plan = task.plan
    rows, width = _as_rows(plan)
    padded = _round_up(width, LANES)

    def pad(x: Array) -> Array:
        return jnp.pad(x.reshape(-1, width), [(0, 0), (0, padded - width)])

    def index(row: Array, lanes: Array) -> list[Array]:
        return [row, lanes] if len(plan.shape) == 2 else [lanes if plan.group_axis == 0 else row]

    wide = {name: x for name, x in task.slots.items() if name not in plan.row_slots}
    narrow = {name: task.slots[name].reshape(rows, 1) for name in plan.row_slots}
    fitted = _refit(task._replace(slots=wide), (rows, padded), pad, index)
    outputs = update(fitted._replace(slots=fitted.slots | narrow), padded, scalars, interpret)
    unpad = lambda x, like: x[:, :width].reshape(like.shape)
    return jax.tree.map(unpad, outputs, (task.out, task.slots))


def _refit(
    task: Task,
    shape: tuple[int, ...],
    convert: Callable[[Array], Array],
    index: Callable[..., list[Array]],
) -> Task:
    """`task` on converted arrays. `index` maps their indices to the ones that its rule expects."""

    def rule(scalars: Any, tile: Tile) -> tuple[Array, Slots]:
        return task.rule(scalars, tile._replace(indices=index(*tile.indices)))

    grad, param, slots = jax.tree.map(convert, (task.grad, task.param, task.slots))
    plan = task.plan._replace(shape=shape)
    return task._replace(plan=plan, rule=rule, grad=grad, param=param, slots=slots)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
