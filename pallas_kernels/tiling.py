"""Decides which thread takes which elements.

A leaf is cut into lines: its groups if it has any, and otherwise its rows. A thread takes a vector
of neighbours in one line. Where the elements of a line depend on each other, through a sum or a row
slot, the line belongs to a few lanes of one warp, which walk along it in chunks. So no width takes
more registers than another. Any other line is spread over as many threads as it has vectors.

For example, a row of 256 float32 takes 64 threads under Adam, each with a vector of 4. If the rule
sums over the row, it takes the 32 threads of one warp, which walk along it in 2 chunks.
"""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.launch import Program
from pallas_kernels.threads import THREADS, WARP, Place

DTYPES = frozenset(map(jnp.dtype, ["bfloat16", "float16", "float32", "float64", "int32", "uint32"]))
LONGEST_VECTOR = 4  # Elements. More would cost registers, and with them warps in flight.
LONGEST_LOAD = 16  # Bytes.
SECTOR = 8  # Elements of float32 in the shortest read from memory.
LONGEST_WALK = 4096  # Elements. One warp walks a whole line, so a few long ones leave the GPU idle.
# Within these limits every index fits in 32 bits. Only addresses have 64.
LONGEST_ROW = 2**24 - 1
MOST_LINES = 2**31 - 64 * THREADS


class Plan(NamedTuple):
    """The static description of a step on one leaf."""

    # "rows" visits the listed rows. "standard" visits all, with a zero gradient for the unlisted.
    kind: Literal["dense", "rows", "standard"]
    shape: tuple[int, ...]  # The arrays need only have this size: they are read as flat memory.
    group_axes: tuple[int, ...]  # They must be consecutive.
    row_slots: tuple[str, ...]  # The names of the slots that hold one number for each row.
    dtypes: frozenset[jnp.dtype]


class Line(NamedTuple):
    """The line that each thread works on."""

    number: Array
    lane: Array  # The thread's number among those of the line.
    exists: Array


class Tiling(NamedTuple):
    width: int  # The elements of a line.
    vector: int  # The elements that a thread takes at once.
    lanes: int  # The threads of a line.
    row_length: int
    stride: int = 1  # The distance in memory from one element of a line to the next.
    crosses_rows: bool = False  # A line is a column.
    is_flat: bool = False  # The leaf has one axis, and is cut into pieces that count as rows.

    @property
    def chunks(self) -> int:
        return pl.cdiv(self.width, self.lanes * self.vector)

    def lines(self, rows: int) -> int:
        if self.is_flat:
            return pl.cdiv(rows, self.width)
        return rows * self.row_length // self.width

    def programs(self, rows: int) -> int:
        return pl.cdiv(self.lines(rows) * self.lanes, THREADS)

    def line(self, program: Program, rows: list[int]) -> Line:
        """Returns the line of each thread, given the number of rows of each task."""
        # This is `divmod(program.number * THREADS + threads.number, lanes)`, taken in two parts
        # because that product may pass 2**31.
        block, program_in_block = _divmod(program.number, self.lanes)
        number, lane = _divmod(program_in_block * THREADS + program.threads.number, self.lanes)
        number += block * THREADS
        return Line(number, lane, number < program.own([self.lines(count) for count in rows]))

    def place(self, line: Line, chunk: Array | int = 0) -> Place:
        position = (chunk * self.lanes + line.lane) * self.vector
        is_even = self.width % (self.lanes * self.vector) == 0
        mask = line.exists if is_even else line.exists & (position < self.width)
        if self.crosses_rows:
            row, column = position, line.number
        else:
            row, line_in_row = _divmod(line.number, self.row_length // self.width)
            before, after = _divmod(line_in_row, self.stride)
            column = (before * self.width + position) * self.stride + after
        return Place(row, column, self.row_length, self.vector, mask, may_overrun=self.is_flat)


def by_rows(row_length: int, itemsize: int) -> Tiling:
    """Returns the tiling for work in which no element depends on another."""
    vector = _vector(row_length, itemsize)
    return Tiling(row_length, vector, row_length // vector, row_length)


def for_plan(plan: Plan) -> Tiling:
    itemsize = max(4, *(dtype.itemsize for dtype in plan.dtypes))
    row_length = math.prod(plan.shape[1:])
    if plan.group_axes:
        return _in_warps(plan.shape, plan.group_axes, itemsize)
    if plan.row_slots:
        # Row slots take registers of their own, so a thread gets half as many elements.
        return _in_warps(plan.shape, tuple(range(1, len(plan.shape))), 2 * itemsize)
    if plan.kind == "dense" and len(plan.shape) == 1:
        piece = THREADS * _vector(LONGEST_VECTOR, itemsize)
        return by_rows(piece, itemsize)._replace(is_flat=True)
    return by_rows(row_length, itemsize)


def _in_warps(shape: tuple[int, ...], axes: tuple[int, ...], itemsize: int) -> Tiling:
    width = math.prod(shape[axis] for axis in axes)
    stride = math.prod(shape[axes[-1] + 1 :])
    crosses_rows = axes[0] == 0
    vector = 1 if stride > 1 or crosses_rows else _vector(width, itemsize)
    # If neighbours in memory lie in different lines, a warp takes enough lines to fill a sector.
    lines_in_a_warp = min(pl.next_power_of_2(stride), SECTOR)
    lanes = min(pl.next_power_of_2(width // vector), WARP // lines_in_a_warp)
    return Tiling(width, vector, lanes, math.prod(shape[1:]), stride, crosses_rows)


def _vector(width: int, itemsize: int) -> int:
    return math.gcd(width, LONGEST_VECTOR, LONGEST_LOAD // itemsize)


def _divmod(x: Array, divisor: int) -> tuple[Array, Array]:
    """Divides `x`, which must not be negative. Unsigned division takes fewer instructions."""
    quotient = lax.div(x.astype(jnp.uint32), jnp.uint32(divisor)).astype(jnp.int32)
    return quotient, x - quotient * divisor


def refusal(plan: Plan, id_count: int) -> str | None:
    """Returns why no kernel can serve `plan`, or None if one can."""
    unknown = sorted(dtype.name for dtype in plan.dtypes - DTYPES)
    if unknown:
        return f"it does not take {unknown[0]}"
    tiling = for_plan(plan)
    if max(tiling.row_length, tiling.width) > LONGEST_ROW:
        return f"its rows or groups hold more than {LONGEST_ROW:,} elements"
    if max(id_count, tiling.lines(id_count if plan.kind == "rows" else plan.shape[0])) > MOST_LINES:
        return f"it has more than {MOST_LINES:,} ids, rows or groups"
    return None


def drawback(plan: Plan) -> str | None:
    """Returns why a kernel would be slow on `plan`, or None if it would not."""
    tiling = for_plan(plan)
    may_have_few_lines = plan.kind == "dense" or tiling.crosses_rows
    if may_have_few_lines and tiling.chunks > 1 and tiling.width > LONGEST_WALK:
        return f"one warp would walk all {tiling.width:,} elements of a row or group"
    return None
