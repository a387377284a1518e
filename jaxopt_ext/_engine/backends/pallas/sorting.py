"""Sorts the ids of a launch's leaves into runs, with one sort for as many as can share it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext import _pooled
from jaxopt_ext._pooled import Pooled
from pallas_kernels.runs import PADDING, Listing, Runs, find_runs


class Given(NamedTuple):
    """A leaf's gradient. Those that share a sort have rows of one shape and dtype."""

    rows: Array | Pooled
    ids: Array | None
    num_rows: int
    is_merged: bool
    keeps_size: bool  # It needs a run for each id, even with more ids than rows.
    shares_a_sort: bool

    @property
    def needs_sorting(self) -> bool:
        return self.ids is not None and self.ids.size > 0 and not self.is_merged


class Gradient(NamedTuple):
    """As in `Task`."""

    grad: Array
    runs: Runs | None
    window: range

    @property
    def ids(self) -> Array:
        assert self.runs is not None
        return self.runs.ids[self.window.start : self.window.stop]


def gradients(given: Sequence[Given]) -> list[Gradient]:
    sharing = [i for i, x in enumerate(given) if x.needs_sorting and x.shares_a_sort]
    shared = dict(zip(sharing, _sorted([given[i] for i in sharing]), strict=True))
    return [shared.get(i) or _alone(x) for i, x in enumerate(given)]


def _alone(given: Given) -> Gradient:
    if given.needs_sorting:
        return _sorted([given])[0]
    rows = _pooled.expanded(given.rows)
    if given.ids is None:
        return Gradient(rows, None, range(0))
    if given.ids.size == 0:  # A kernel cannot take an empty array.
        zeros = jnp.zeros((1, *rows.shape[1:]), rows.dtype)
        return Gradient(zeros, Runs(jnp.full(1, PADDING, jnp.int32)), range(1))
    return Gradient(rows, Runs(given.ids), range(given.ids.size))


def _sorted(given: Sequence[Given]) -> list[Gradient]:
    if not given:
        return []
    runs, windows = find_runs([_listing(x) for x in given])
    rows: list[Any] = [x.rows for x in given]
    if any(isinstance(x, Pooled) for x in rows):
        pooled = _pooled.concatenate([_pooled.as_pooled(x) for x in rows])
        grad, runs = pooled.source, runs.pooled(pooled.bags, pooled.weights)
    else:
        grad = jnp.concatenate(rows)
    return [Gradient(grad, runs, window) for window in windows]


def _listing(given: Given) -> Listing:
    assert given.ids is not None
    most_runs = given.ids.size if given.keeps_size else min(given.ids.size, given.num_rows)
    return Listing(given.ids, given.num_rows, most_runs)
