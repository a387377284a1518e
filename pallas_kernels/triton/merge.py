"""Sums the rows of repeated ids, with no atomics and no long loop however skewed the ids are.

The sorted rows are the bottom level of a tree. Each level above holds the sums of `FAN_IN`
neighbours below, but only where all of them belong to one run, so distinct ids cost it no
traffic. A run is then the sum of fewer than `2 * FAN_IN` entries from each level.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.runs import Runs
from pallas_kernels.triton.launch import Part, launch
from pallas_kernels.triton.tiling import Tiling, all_of, cut, load, store

FAN_IN = 32


class Tree(NamedTuple):
    """Arrays outside a kernel, and their refs inside."""

    levels: list[Any]  # The first is the gradient, to be read through `order`.
    starts: Any
    order: Any


def build(grad: Array, runs: Runs, interpret: bool) -> Tree:
    tree = Tree([grad], runs.starts, runs.order)
    while runs.order is not None and len(tree.levels[-1]) >= 2 * FAN_IN:
        shape = (len(tree.levels[-1]) // FAN_IN, *grad.shape[1:])
        tiling = cut(shape)
        sums = jax.ShapeDtypeStruct(shape, _wide(grad))
        part = Part(tiling, partial(_sum_level, tiling), (tree, runs.sorted_ids), sums)
        tree = tree._replace(levels=tree.levels + launch("sum_repeats", [part], (), interpret))
    return tree


def _sum_level(tiling: Tiling, program: Array, scalars: Any, reads: Any, sums: Any) -> None:
    tree, sorted_ids = reads
    entry, *columns = index = tiling.index(program)
    exists, *masks = tiling.inside(index)
    span = FAN_IN ** len(tree.levels)
    first = load(sorted_ids, [entry * span], exists, other=-1)
    last = load(sorted_ids, [entry * span + (span - 1)], exists, other=-1)
    in_one_run = (first == last) & (first >= 0)

    def add(step: Array, total: Array) -> Array:
        below = len(tree.levels) - 1
        return total + _entries(tree, below, entry * FAN_IN + step, in_one_run, columns, masks)

    steps = jnp.max(in_one_run.astype(jnp.int32)) * FAN_IN
    total = lax.fori_loop(jnp.int32(0), steps, add, jnp.zeros(tiling.tile, sums.dtype))
    entry = jnp.where(in_one_run, entry, sums.shape[0])
    store(sums, [entry, *columns], all_of([in_one_run, *masks]), total)


def sum_runs(
    tree: Tree, run: Array, live: Array, columns: Sequence[Array], masks: Sequence[Array | None]
) -> Array:
    """Inside a kernel, the gradient of each run that is `live`, and zeros for the others."""
    if tree.order is None:
        return load(tree.levels[0], [run, *columns], all_of([live, *masks]))
    start, end = load(tree.starts, [run], live), load(tree.starts, [run + 1], live)
    shape = jnp.broadcast_shapes(run.shape, *(column.shape for column in columns))
    total = jnp.zeros(shape, _wide(tree.levels[0]))

    def add_edges(total: Array, level: int, start: Array, end: Array, gap: Any) -> Array:
        """Adds the entries from `start` to `end`, less those in the range `gap`."""
        skipped = gap[1] - gap[0]
        count = end - start - skipped

        def add(step: Array, total: Array) -> Array:
            entry = start + step + jnp.where(start + step < gap[0], 0, skipped)
            return total + _entries(tree, level, entry, step < count, columns, masks)

        return lax.fori_loop(jnp.int32(0), jnp.max(count), add, total)

    for level in range(len(tree.levels) - 1):
        above = lax.div(start + (FAN_IN - 1), jnp.int32(FAN_IN))
        above_end = jnp.maximum(above, lax.div(end, jnp.int32(FAN_IN)))
        total = add_edges(total, level, start, end, (above * FAN_IN, above_end * FAN_IN))
        start, end = above, above_end
    return add_edges(total, len(tree.levels) - 1, start, end, (end, end))


def _entries(
    tree: Tree,
    level: int,
    entry: Array,
    live: Array,
    columns: Sequence[Array],
    masks: Sequence[Array | None],
) -> Array:
    row = entry if level else load(tree.order, [entry], live)
    rows = load(tree.levels[level], [row, *columns], all_of([live, *masks]))
    return rows.astype(_wide(rows))


def _wide(x: Any) -> jnp.dtype:
    return jnp.promote_types(x.dtype, jnp.float32)
