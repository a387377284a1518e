"""How the runtime walks over a leaf, and which of its sizes are compiled in."""

import math
from enum import IntEnum
from typing import NamedTuple

from jaxopt_ext._kernels import shards
from jaxopt_ext._kernels.leaf import Job, Leaf
from jaxopt_ext._rules.formula import Scalars

SPAN = 2048  # The most elements of a span (runtime/block.h), and of a block of whole lines.

# Less work than this, in elements or in rows, takes about as long as calling the kernel. It gets a
# library that serves every width, so that it need not wait for the C compiler.
_ELEMENTS_WORTH_COMPILING, _ROWS_WORTH_COMPILING = 2**16, 2**10
_WIDE_ROW = 32  # It fills enough vectors to be a span by itself.


class Visits(IntEnum):
    """The gradient is dense; or it lists rows, and the step visits only those, or else all rows."""

    DENSE = 0
    LISTED_ROWS = 1
    ALL_ROWS = 2


class Geometry(NamedTuple):
    """The sizes of one leaf. `Geometry` in runtime/leaf.h explains the fields."""

    rows: int
    width: int
    length: int
    inner: int
    ids: int
    sources: int


class Layout(NamedTuple):
    """What a library knows of its leaves when it is compiled. In C these are in capitals."""

    visits: Visits
    is_weighted: bool
    across: bool  # The lines lie side by side, as runtime/block.h shows.
    is_whole: bool  # Each line is one span.
    row_is_slab: bool
    width: int  # These two are 0 if the library takes them from each leaf's `Geometry`.
    length: int


def known_width(rows: int, width: int) -> int:
    """Returns the width to compile in for work on so many rows, or else 0."""
    is_large = rows >= _ROWS_WORTH_COMPILING or rows * width >= _ELEMENTS_WORTH_COMPILING
    return width if is_large else 0


def line_axes(job: Job, ndim: int) -> tuple[int, ...]:
    """Returns the axes along which elements share their row slots and their group sums."""
    rule = job.formula.rule
    return tuple(range(1, ndim)) if rule.row_slots else rule.group_axes(ndim)


def geometry_of(job: Job, scalars: Scalars, leaf: Leaf, shape: tuple[int, ...]) -> Geometry:
    """`shape` is that of the part of the leaf that one device holds."""
    rows, width = math.prod(shape[:1]), math.prod(shape[1:])
    along = line_axes(job, len(shape))
    length = math.prod(shape[axis] for axis in along)
    inner = math.prod(shape[along[-1] + 1 :]) if along else 1
    by_rows = job.skips_rows(scalars, leaf) or (leaf.ids is not None and width >= _WIDE_ROW)
    if length == 1 and not by_rows:  # All elements are lines, side by side.
        inner = rows * width
    elif not along:  # Any lines will do, so each row is one.
        length = width
    if leaf.ids is None:
        return Geometry(rows, width, length, inner, 0, 0)
    return Geometry(rows, width, length, inner, leaf.ids.size, leaf.stored_grad.shape[0])


def layout_of(job: Job, scalars: Scalars, leaf: Leaf) -> Layout:
    sizes = geometry_of(job, scalars, leaf, shards.shard_shape(job, leaf))
    visits = Visits.DENSE if leaf.ids is None else Visits.ALL_ROWS
    if job.skips_rows(scalars, leaf):
        visits = Visits.LISTED_ROWS
    is_listed, across = visits == Visits.LISTED_ROWS, sizes.inner > 1
    if not is_listed and sizes.length == 1:  # So a leaf of one element needs no other library.
        across = True
    width = 0 if across else known_width(sizes.ids if is_listed else sizes.rows, sizes.width)
    return Layout(
        visits,
        leaf.is_weighted,
        across,
        is_whole=not across and sizes.length <= SPAN,
        row_is_slab=is_listed and sizes.length * sizes.inner == sizes.width,
        width=width,
        length=sizes.length if sizes.length <= width else 0,  # A longer line runs over the rows.
    )
