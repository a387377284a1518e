"""Builds and reads the tree of partial sums, one run at a time."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.launch import launch
from pallas_kernels.tree import FAN_IN, Edges, Tree, edges


def next_level(interpret: Any, tree: Tree, sorted_ids: Array, like: Any) -> Array:
    return launch(sum_repeats, like.shape[0], (), (tree, sorted_ids), like, interpret)


def sum_repeats(entry: Array, scalars: Any, reads: Any, sums: Any) -> None:
    tree, sorted_ids = reads
    first, last = sorted_ids[entry * tree.span], sorted_ids[entry * tree.span + (tree.span - 1)]

    @pl.when((first == last) & (first >= 0))
    def _() -> None:
        below = len(tree.levels) - 1
        add = lambda step, total: total + _entry(tree, below, entry * FAN_IN + step)
        sums[entry] = lax.fori_loop(jnp.int32(0), jnp.int32(FAN_IN), add, _zeros(tree))


def sum_run(tree: Tree, run: Array) -> Array:
    """Inside a kernel, the gradient of a run; zeros for padding."""
    listed, run = (run >= 0).astype(jnp.int32), jnp.maximum(run, 0)
    start = run if tree.order is None else tree.starts[run]
    length = 1 if tree.order is None else tree.starts[run + 1] - start

    def add(level: int, own: Edges, step: Array, total: Array) -> Array:
        return total + _entry(tree, level, own.entry(step))

    total = _zeros(tree)
    for level, own in enumerate(edges(tree, start, start + length * listed)):
        total = lax.fori_loop(jnp.int32(0), own.length, partial(add, level, own), total)
    return total


def _entry(tree: Tree, level: int, entry: Array) -> Array:
    row = entry if level or tree.order is None else tree.order[entry]
    return tree.levels[level][row].astype(tree.dtype)


def _zeros(tree: Tree) -> Array:
    return jnp.zeros(tree.levels[0].shape[1], tree.dtype)
