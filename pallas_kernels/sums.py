"""Sums the rows of repeated ids, with no atomics and no long loop however skewed the ids are.

The sorted rows are the bottom level of a tree. Each level above holds the sums of `FAN_IN`
neighbours below, but only where all of them belong to one run, so distinct ids cost it no
traffic. A run is then the sum of fewer than `2 * FAN_IN` entries from each level. For example, the
run of the sorted rows 10 to 49 takes the rows 10 to 15, two sums of 16, and the rows 48 and 49.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import tiling
from pallas_kernels.launch import Part, Program, launch
from pallas_kernels.runs import Gradient, Runs
from pallas_kernels.threads import THREADS, WARP, Buffer, Place, Threads, at

FAN_IN = 16
BLOCK = 4  # Entries that are loaded together. More would cost registers.
WARPS = THREADS // WARP  # The warps of a program.

A = TypeVar("A", Array, Buffer)  # Arrays outside a kernel become buffers inside it.


class Tree(NamedTuple, Generic[A]):
    """The levels of sums, with the fields of `Runs` that are needed to read them."""

    levels: list[A]  # The first is the gradient, to be read through `order`.
    starts: A | None
    order: A | None
    weights: A | None = None

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.promote_types(self.levels[0].dtype, jnp.float32)

    @property
    def span(self) -> int:
        """Returns how many sorted rows one entry of the next level would cover."""
        return FAN_IN ** len(self.levels)


class Edges(NamedTuple):
    """The entries of one level that a run must add: those on both sides of a gap.

    There are `length` of them, from `start` on. The gap is what the next level's sums cover.
    """

    length: Array
    start: Array
    gap_start: Array
    gap_length: Array

    def entry(self, step: Array) -> Array:
        entry = self.start + step
        return jnp.where(entry < self.gap_start, entry, entry + self.gap_length)


def _tiling(tree: Tree[Array]) -> tiling.Tiling:
    return tiling.by_rows(math.prod(tree.levels[0].shape[1:]), tree.dtype.itemsize)


def build_tree(grad: Array, runs: Runs, interpret: bool) -> Tree[Array]:
    """Builds the tree, with a small launch for each level above the gradient."""
    tree = Tree([grad], None, runs.order, runs.weights)
    while runs.order is not None and runs.order.size // tree.span >= 2:
        tree = tree._replace(levels=[*tree.levels, _next_level(tree, runs.sorted_ids, interpret)])
    return tree._replace(starts=runs.starts)


@partial(jax.jit, static_argnums=2)  # Tables with as many ids are traced and lowered once.
def _next_level(tree: Tree, sorted_ids: Array, interpret: bool) -> Array:
    rows, entries = _tiling(tree), sorted_ids.size // tree.span
    level = jax.ShapeDtypeStruct((entries, rows.row_length), tree.dtype)
    part = Part(rows.programs(entries), (tree, sorted_ids), level)
    return launch("sum_repeats", partial(_sum_level, rows, entries), [part], interpret)[0]


def _sum_level(
    rows: tiling.Tiling, entries: int, program: Program, reads: tuple[Tree, Buffer], sums: Buffer
) -> None:
    threads, (tree, sorted_ids) = program.threads, reads
    place = rows.place(rows.line(program, [entries]))
    first = threads.load(sorted_ids, at(place.row * tree.span, place.mask))
    last = threads.load(sorted_ids, at(place.row * tree.span + (tree.span - 1), place.mask))
    place = place._replace(mask=place.mask & (first == last) & (first >= 0))

    start, zero = place.row * FAN_IN, jnp.int32(0)
    below = Edges(jnp.where(place.mask, jnp.int32(FAN_IN), zero), start, start, zero)
    zeros = threads.zeros(rows.vector, tree.dtype)
    threads.store(sums, place, _add_level(threads, tree, len(tree.levels) - 1, below, place, zeros))


def sum_runs(threads: Threads, tree: Tree, place: Place) -> Array:
    """Returns the sum of the run `place.row`, or zeros where it is masked, inside a kernel."""
    if tree.order is None:
        return threads.load(tree.levels[0], place)
    assert place.vector is not None and tree.starts is not None
    start = threads.load(tree.starts, at(place.row, place.mask))
    end = threads.load(tree.starts, at(place.row + 1, place.mask))
    total = threads.zeros(place.vector, tree.dtype)
    for level, own in enumerate(edges(tree, start, end)):
        total = _add_level(threads, tree, level, own, place, total)
    return total


def edges(tree: Tree, start: Array, end: Array) -> Iterator[Edges]:
    """Yields the entries that each level adds to the sum of the sorted rows `start` to `end`."""
    for _ in tree.levels[1:]:
        above = lax.div(start + (FAN_IN - 1), jnp.int32(FAN_IN))
        above_end = jnp.maximum(above, lax.div(end, jnp.int32(FAN_IN)))
        gap_length = (above_end - above) * FAN_IN
        yield Edges(end - start - gap_length, start, above * FAN_IN, gap_length)
        start, end = above, above_end
    yield Edges(end - start, start, end, jnp.int32(0))


def _add_level(
    threads: Threads, tree: Tree, level: int, own: Edges, place: Place, total: Array
) -> Array:
    """Adds a level's entries to `total` in order. All loads of a block are in flight at once."""

    def add_block(block: Array, total: Array) -> Array:
        steps = [block * BLOCK + i for i in range(BLOCK)]
        terms = [_term(threads, tree, level, own.entry(x), x < own.length) for x in steps]
        places = [place._replace(row=term.row, mask=term.exists) for term in terms]
        rows = [threads.load(tree.levels[level], x) for x in places]
        for row, term in zip(rows, terms, strict=True):
            row = row.astype(tree.dtype)
            total += row if term.weight is None else row * jnp.broadcast_to(term.weight, row.shape)
        return total

    return threads.loop(lax.div(own.length + (BLOCK - 1), jnp.int32(BLOCK)), add_block, total)


class _Term(NamedTuple):
    row: Array
    exists: Array
    weight: Array | None = None


def _term(threads: Threads, tree: Tree, level: int, entry: Array, exists: Array) -> _Term:
    if level or tree.order is None:
        return _Term(entry, exists)
    row = threads.load(tree.order, at(entry, exists))
    if tree.weights is None:
        return _Term(row, exists)
    return _Term(row, exists & (row >= 0), threads.load(tree.weights, at(entry, exists)))


def squared_norms(gradients: Sequence[Gradient], interpret: bool) -> Array:
    """Returns the squared norms of gradients that share a sort, without storing their summed rows.

    Each warp writes one total, and XLA adds those up in a fixed order.
    """
    values, runs, _ = gradients[0]
    assert runs is not None
    tree, windows = build_tree(values, runs, interpret), [x.window for x in gradients]
    rows, reads = _tiling(tree), (tree, runs.ids)
    programs = [rows.programs(len(window)) for window in windows]
    parts = [Part(n, reads, jax.ShapeDtypeStruct((n * WARPS,), tree.dtype)) for n in programs]
    totals = launch("squared_norm", partial(_sum_squares, rows, windows), parts, interpret)
    longest = max(x.size for x in totals)
    return jnp.stack([jnp.pad(x, (0, longest - x.size)) for x in totals]).sum(1)


def _sum_squares(
    rows: tiling.Tiling,
    windows: Sequence[range],
    program: Program,
    reads: tuple[Tree[Buffer], Buffer],
    totals: Buffer,
) -> None:
    threads, (tree, ids) = program.threads, reads
    place = rows.place(rows.line(program, [len(window) for window in windows]))
    run = place.row + program.own([window.start for window in windows])
    is_listed = place.mask & (threads.load(ids, at(run, place.mask)) >= 0)
    sums = sum_runs(threads, tree, place._replace(row=run, mask=is_listed))
    warp = program.number * WARPS + lax.div(threads.number, jnp.int32(WARP))
    is_first_lane = lax.rem(threads.number, jnp.int32(WARP)) == 0
    threads.store(totals, at(warp, is_first_lane), threads.sum(sums * sums, WARP))
