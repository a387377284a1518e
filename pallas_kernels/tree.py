"""Sums the rows of repeated ids, with no atomics and no long loop however skewed the ids are.

The sorted rows are the bottom level of a tree. Each level above holds the sums of `FAN_IN`
neighbours below, but only where all of them belong to one run, so distinct ids cost it no
traffic. A run is then the sum of fewer than `2 * FAN_IN` entries from each level.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.runs import Runs

FAN_IN = 32


class Tree(NamedTuple):
    """Arrays outside a kernel, and their refs inside."""

    levels: list[Any]  # The first is the gradient, to be read through `order`.
    starts: Any
    order: Any
    weights: Any = None

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.promote_types(self.levels[0].dtype, jnp.float32)

    @property
    def span(self) -> int:
        """The rows under one entry of the next level."""
        return FAN_IN ** len(self.levels)


class Edges(NamedTuple):
    """The entries of one level that belong to a run, less those that the next level covers."""

    length: Array
    start: Array
    gap_start: Array
    gap_length: Array

    def entry(self, step: Array) -> Array:
        entry = self.start + step
        return jnp.where(entry < self.gap_start, entry, entry + self.gap_length)


def grow(grad: Array, runs: Runs, next_level: Callable[[Tree, Any, Any], Array]) -> Tree:
    """`next_level(tree, sorted_ids, like)` is a backend's kernel."""
    tree = Tree([grad], runs.starts, runs.order, runs.weights)
    while runs.order is not None and (entries := runs.order.size // tree.span) >= 2:
        like = jax.ShapeDtypeStruct((entries, *grad.shape[1:]), tree.dtype)
        tree = tree._replace(levels=[*tree.levels, next_level(tree, runs.sorted_ids, like)])
    return tree


def edges(tree: Tree, start: Array, end: Array) -> Iterator[Edges]:
    """For each level, what it adds to the sum of the sorted rows from `start` to `end`."""
    for _ in tree.levels[1:]:
        above = lax.div(start + (FAN_IN - 1), jnp.int32(FAN_IN))
        above_end = jnp.maximum(above, lax.div(end, jnp.int32(FAN_IN)))
        gap_length = (above_end - above) * FAN_IN
        yield Edges(end - start - gap_length, start, above * FAN_IN, gap_length)
        start, end = above, above_end
    yield Edges(end - start, start, end, jnp.zeros_like(end))
