"""Builds and reads the tree of partial sums, several runs at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.tree import FAN_IN, Edges, Tree, edges
from pallas_kernels.triton.launch import Part, launch
from pallas_kernels.triton.tiling import SUMMING_TILE, Tiling, all_of, cut, load, store

BLOCK = 8  # Entries that are loaded together. More would not fit in the registers.

Masks = Sequence[Array | None]


def next_level(interpret: bool, tree: Tree, sorted_ids: Array, like: Any) -> Array:
    tiling = cut(like.shape, size=SUMMING_TILE)
    part = Part(tiling, partial(_sum_level, tiling), (tree, sorted_ids), like)
    return launch("sum_repeats", [part], (), interpret)[0]


def _sum_level(tiling: Tiling, program: Array, scalars: Any, reads: Any, sums: Any) -> None:
    tree, sorted_ids = reads
    entry, *columns = index = tiling.indices(program)
    exists, *masks = tiling.inside(index)
    first = load(sorted_ids, [entry * tree.span], exists, other=-1)
    last = load(sorted_ids, [entry * tree.span + (tree.span - 1)], exists, other=-1)
    in_one_run = (first == last) & (first >= 0)

    steps = jnp.where(in_one_run, FAN_IN, 0).astype(jnp.int32)
    own = Edges(steps, entry * FAN_IN, entry * FAN_IN, jnp.zeros_like(entry))
    zeros = jnp.zeros(tiling.tile, tree.dtype)
    total = _add_level(tree, len(tree.levels) - 1, own, columns, masks, zeros)
    entry = jnp.where(in_one_run, entry, sums.shape[0])
    store(sums, [entry, *columns], all_of([in_one_run, *masks]), total)


def sum_runs(tree: Tree, run: Array, live: Array, columns: Sequence[Array], masks: Masks) -> Array:
    """Inside a kernel, the gradient of each run that is `live`, and zeros for the others."""
    if tree.order is None:
        return load(tree.levels[0], [run, *columns], all_of([live, *masks]))

    total = jnp.zeros(jnp.broadcast_shapes(run.shape, *(c.shape for c in columns)), tree.dtype)
    start, end = load(tree.starts, [run], live), load(tree.starts, [run + 1], live)
    for level, own in enumerate(edges(tree, start, end)):
        total = _add_level(tree, level, own, columns, masks, total)
    return total


def _add_level(
    tree: Tree, level: int, own: Edges, columns: Sequence[Array], masks: Masks, total: Array
) -> Array:
    """Adds its entries in order. A block's loads all set out before the first is waited for."""

    def add_block(block: Array, total: Array) -> Array:
        steps = [block * BLOCK + i for i in range(BLOCK)]
        terms = [_term(tree, level, own.entry(step), step < own.length) for step in steps]
        rows = [
            load(tree.levels[level], [x.row, *columns], all_of([x.live, *masks])) for x in terms
        ]
        for row, term in zip(rows, terms, strict=True):
            row = row.astype(tree.dtype)
            total += row if term.weight is None else row * term.weight
        return total

    blocks = lax.div(jnp.max(own.length) + (BLOCK - 1), jnp.int32(BLOCK))
    return lax.fori_loop(jnp.int32(0), blocks, add_block, total)


class _Term(NamedTuple):
    row: Array
    live: Array
    weight: Array | None = None


def _term(tree: Tree, level: int, entry: Array, live: Array) -> _Term:
    if level:
        return _Term(entry, live)
    row = load(tree.order, [entry], live, other=-1)
    weight = None if tree.weights is None else load(tree.weights, [entry], live)
    return _Term(row, live if weight is None else row >= 0, weight)
