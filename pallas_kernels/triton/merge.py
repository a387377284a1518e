"""Builds and reads the tree of partial sums, several runs at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.tree import FAN_IN, Edges, Tree, edges
from pallas_kernels.triton.launch import Part, launch
from pallas_kernels.triton.tiling import Tiling, all_of, cut, load, store

Masks = Sequence[Array | None]


def next_level(interpret: bool, tree: Tree, sorted_ids: Array, like: Any) -> Array:
    tiling = cut(like.shape)
    part = Part(tiling, partial(_sum_level, tiling), (tree, sorted_ids), like)
    return launch("sum_repeats", [part], (), interpret)[0]


def _sum_level(tiling: Tiling, program: Array, scalars: Any, reads: Any, sums: Any) -> None:
    tree, sorted_ids = reads
    entry, *columns = index = tiling.indices(program)
    exists, *masks = tiling.inside(index)
    first = load(sorted_ids, [entry * tree.span], exists, other=-1)
    last = load(sorted_ids, [entry * tree.span + (tree.span - 1)], exists, other=-1)
    in_one_run = (first == last) & (first >= 0)

    def add(step: Array, total: Array) -> Array:
        below = len(tree.levels) - 1
        return total + _entries(tree, below, entry * FAN_IN + step, in_one_run, columns, masks)

    steps = jnp.max(in_one_run.astype(jnp.int32)) * FAN_IN
    total = lax.fori_loop(jnp.int32(0), steps, add, jnp.zeros(tiling.tile, tree.dtype))
    entry = jnp.where(in_one_run, entry, sums.shape[0])
    store(sums, [entry, *columns], all_of([in_one_run, *masks]), total)


def sum_runs(tree: Tree, run: Array, live: Array, columns: Sequence[Array], masks: Masks) -> Array:
    """Inside a kernel, the gradient of each run that is `live`, and zeros for the others."""
    if tree.order is None:
        return load(tree.levels[0], [run, *columns], all_of([live, *masks]))

    def add(level: int, own: Edges, step: Array, total: Array) -> Array:
        return total + _entries(tree, level, own.entry(step), step < own.length, columns, masks)

    total = jnp.zeros(jnp.broadcast_shapes(run.shape, *(c.shape for c in columns)), tree.dtype)
    start, end = load(tree.starts, [run], live), load(tree.starts, [run + 1], live)
    for level, own in enumerate(edges(tree, start, end)):
        total = lax.fori_loop(jnp.int32(0), jnp.max(own.length), partial(add, level, own), total)
    return total


def _entries(
    tree: Tree, level: int, entry: Array, live: Array, columns: Sequence[Array], masks: Masks
) -> Array:
    if level:
        return load(tree.levels[level], [entry, *columns], all_of([live, *masks]))
    row = load(tree.order, [entry], live)
    if tree.weights is None:
        return load(tree.levels[0], [row, *columns], all_of([live, *masks])).astype(tree.dtype)
    rows = load(tree.levels[0], [row, *columns], all_of([live, row >= 0, *masks]))
    return rows.astype(tree.dtype) * load(tree.weights, [entry], live)
