"""Sums the rows of repeated ids, with no atomics and no long loop however skewed the ids are.

The sorted rows are the bottom level of a tree. Each level above holds the sums of `FAN_IN`
neighbours below, but only where all of them belong to one run, so distinct ids cost it no
traffic. A run is then the sum of fewer than `2 * FAN_IN` entries from each level.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import tiling
from pallas_kernels.launch import Part, Program, launch
from pallas_kernels.runs import Runs
from pallas_kernels.threads import Buffer, Place, Threads, at

FAN_IN = 16
BLOCK = 4  # Entries that are loaded together. More would cost registers.


def dtype_for(grad: Array | Buffer) -> jnp.dtype:
    """That in which its rows are summed."""
    return jnp.promote_types(grad.dtype, jnp.float32)


class Tree(NamedTuple):
    """Of arrays outside a kernel, and of their buffers inside."""

    levels: list[Any]  # The first is the gradient, to be read through `order`.
    starts: Any
    order: Any
    weights: Any = None

    @property
    def dtype(self) -> jnp.dtype:
        return dtype_for(self.levels[0])

    @property
    def span(self) -> int:
        """The rows under one entry of the next level."""
        return FAN_IN ** len(self.levels)

    def by_rows(self) -> tiling.Tiling:
        """Outside a kernel, for one that only sums."""
        return tiling.by_rows(math.prod(self.levels[0].shape[1:]), self.dtype.itemsize)


class Edges(NamedTuple):
    """The entries of one level that belong to a run, less those that the next level covers."""

    length: Array
    start: Array
    gap_start: Array
    gap_length: Array

    def entry(self, step: Array) -> Array:
        entry = self.start + step
        return jnp.where(entry < self.gap_start, entry, entry + self.gap_length)


def grow(grad: Array, runs: Runs, interpret: bool) -> Tree:
    """With a small launch for each level."""
    tree = Tree([grad], None, runs.order, runs.weights)
    while runs.order is not None and runs.order.size // tree.span >= 2:
        tree = tree._replace(levels=[*tree.levels, _next_level(tree, runs.sorted_ids, interpret)])
    return tree._replace(starts=runs.starts)


@partial(jax.jit, static_argnums=2)  # Tables with as many ids are traced and lowered once.
def _next_level(tree: Tree, sorted_ids: Array, interpret: bool) -> Array:
    rows, entries = tree.by_rows(), sorted_ids.size // tree.span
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
    """Inside a kernel, the gradient of the run `place.row`, and zeros where it is masked."""
    if tree.order is None:
        return threads.load(tree.levels[0], place)
    assert place.vector is not None
    start = threads.load(tree.starts, at(place.row, place.mask))
    end = threads.load(tree.starts, at(place.row + 1, place.mask))
    total = threads.zeros(place.vector, tree.dtype)
    for level, own in enumerate(edges(tree, start, end)):
        total = _add_level(threads, tree, level, own, place, total)
    return total


def edges(tree: Tree, start: Array, end: Array) -> Iterator[Edges]:
    """For each level, what it adds to the sum of the sorted rows from `start` to `end`."""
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
    """Adds its entries in order. A block's loads all set out before the first is waited for."""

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
    if level:
        return _Term(entry, exists)
    row = threads.load(tree.order, at(entry, exists))
    if tree.weights is None:
        return _Term(row, exists)
    return _Term(row, exists & (row >= 0), threads.load(tree.weights, at(entry, exists)))
