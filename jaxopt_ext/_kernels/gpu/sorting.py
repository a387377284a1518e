"""Finds the runs of equal ids of a launch's leaves, with one sort for them all."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import weighted_rows
from jaxopt_ext._kernels.leaf import Leaf
from pallas_kernels.runs import PADDING, Listing, Runs, find_runs, side_by_side


class Gradient(NamedTuple):
    """As in `Task`."""

    grad: Array | None
    runs: Runs | None
    window: range

    @property
    def ids(self) -> Array:
        assert self.runs is not None
        return self.runs.ids[self.window.start : self.window.stop]


def gradients(leaves: Sequence[Leaf], keeps_size: bool) -> list[Gradient]:
    """With `keeps_size` there is a run for each id, even with more ids than rows."""
    first = leaves[0]  # The others are like it.
    if first.ids is None or first.ids.size == 0 or first.is_merged:
        return [_as_it_is(leaf) for leaf in leaves]
    runs, windows = find_runs([_listing(leaf, keeps_size) for leaf in leaves])
    rows = weighted_rows.concatenate([leaf.rows for leaf in leaves])
    if not rows.is_plain:
        runs = runs.pooled(*rows.factors())
    return [Gradient(rows.source, runs, window) for window in windows]


def without_gradients(leaves: Sequence[Leaf]) -> list[Gradient]:
    """For rows that only catch up. Their ids are distinct already, so nothing is sorted."""
    runs, windows = side_by_side([leaf.rows.ids for leaf in leaves])
    return [Gradient(None, runs, window) for window in windows]


def _as_it_is(leaf: Leaf) -> Gradient:
    if leaf.ids is None:
        return Gradient(leaf.stored_grad, None, range(0))
    rows = leaf.rows.expanded()
    if leaf.ids.size == 0:  # A kernel cannot take an empty array.
        zeros = jnp.zeros((1, *rows.shape[1:]), rows.dtype)
        return Gradient(zeros, Runs(jnp.full(1, PADDING, jnp.int32)), range(1))
    return Gradient(rows, Runs(leaf.ids), range(leaf.ids.size))


def _listing(leaf: Leaf, keeps_size: bool) -> Listing:
    assert leaf.ids is not None
    most_runs = leaf.ids.size if keeps_size else min(leaf.ids.size, leaf.shape[0])
    return Listing(leaf.ids, leaf.shape[0], most_runs)
