"""Cuts an array into tiles, one for each program, and reads and writes them under masks."""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.task import Plan

TILE = 1024  # Elements: with four warps, 16 bytes of bfloat16 for each thread.
SUMMING_TILE = 512  # Where rows are summed, each thread holds a block of them as well.
ROOMY_TILE = 2**12  # Beyond this a rule's values no longer fit in registers.
LARGEST_TILE = 2**14
MOST_WARPS = 16
SECTOR = 8  # Elements of float32 in the shortest read from memory.


class Tiling(NamedTuple):
    extent: tuple[int, ...]
    tile: tuple[int, ...]  # Powers of two.
    warps: int

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-n // size) for n, size in zip(self.extent, self.tile, strict=True))

    @property
    def programs(self) -> int:
        return math.prod(self.grid)

    def indices(self, program: Array) -> list[Array]:
        """For each axis, the indices that a program covers. They may run past the end."""
        index = []
        for axis, (count, size) in enumerate(zip(self.grid, self.tile, strict=True)):
            block = lax.div(program, jnp.int32(math.prod(self.grid[axis + 1 :])))
            block = lax.rem(block, jnp.int32(count)) if axis else block
            shape = [size if a == axis else 1 for a in range(len(self.tile))]
            lanes = lax.broadcasted_iota(jnp.int32, shape, axis)
            if count * size < 2**31:
                index.append(block * size + lanes)
            else:
                with jax.enable_x64(True):
                    index.append(block.astype(jnp.int64) * size + lanes.astype(jnp.int64))
        return index

    def inside(self, index: Sequence[Array]) -> list[Array | None]:
        """For each axis, which indices are in range; None if all are."""
        with _keeping_int64(index):
            axes = zip(index, self.extent, self.tile, strict=True)
            return [i < n if n % size else None for i, n, size in axes]


def cut(extent: tuple[int, ...], whole: Collection[int] = (), size: int = TILE) -> Tiling:
    """Tiles that span the axes `whole`, and are then as long as they can be on the last axes."""
    spans = [pl.next_power_of_2(n) for n in extent]
    tile = [span if axis in whole else 1 for axis, span in enumerate(spans)]
    for axis in reversed(range(len(extent))):
        if axis not in whole:
            taken = math.prod(tile)
            least = min(SECTOR, ROOMY_TILE // taken) if axis == len(extent) - 1 else 1
            tile[axis] = min(spans[axis], max(size // taken, least, 1))
    warps = 4 * max(1, math.prod(tile) // size)
    return Tiling(extent, tuple(tile), min(warps, MOST_WARPS))


def whole_axes(plan: Plan) -> list[int]:
    """A group needs one program for its sum. So does a row with a slot, or two would race on it."""
    axes = range(len(plan.shape))
    return [a for a in axes if a == plan.group_axis or (a > 0 and plan.row_slots)]


def refusal(plan: Plan) -> str | None:
    """Why this backend cannot serve `plan`, if it cannot."""
    size = _held_whole(plan)
    if size > LARGEST_TILE:
        return f"its rows or groups hold {size} elements, and a program holds {LARGEST_TILE}"
    return None


def drawback(plan: Plan) -> str | None:
    """Why it had better not, though it can."""
    size = _held_whole(plan)
    return f"rows or groups of {size} elements would spill registers" if size > ROOMY_TILE else None


def _held_whole(plan: Plan) -> int:
    return math.prod(plan.shape[axis] for axis in whole_axes(plan))


def all_of(masks: Sequence[Array | None]) -> Array | None:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


def load(ref: Any, index: Sequence[Array], mask: Array | None, other: int = 0) -> Array:
    view, mask = _view(ref, index, mask)
    return pltriton.load(view, mask=mask, other=None if mask is None else ref.dtype.type(other))


def store(ref: Any, index: Sequence[Array], mask: Array | None, value: Array) -> None:
    """Masked lanes must point out of range: the interpreter writes back what they point at."""
    view, mask = _view(ref, index, mask)
    pltriton.store(view, jnp.broadcast_to(value, view.shape), mask=mask)


def _view(ref: Any, index: Sequence[Array], mask: Array | None) -> tuple[Any, Array | None]:
    shape = jnp.broadcast_shapes(*(i.shape for i in index))
    with _keeping_int64(index):
        view = ref.at[tuple(jnp.broadcast_to(i, shape) for i in index)]
    return view, None if mask is None else jnp.broadcast_to(mask, shape)


def _keeping_int64(index: Sequence[Array]) -> AbstractContextManager[Any]:
    return jax.enable_x64(True) if any(i.dtype.itemsize > 4 for i in index) else nullcontext()
