"""Sorts ids into runs of equal ones. Only integers move here; the rows stay where they are."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

PADDING = -1


class Runs(NamedTuple):
    """The gradient of row `ids[k]` is the sum of `grad[order[starts[k] : starts[k + 1]]]`.

    With ids that were distinct to begin with, it is `grad[k]`, and the other fields are None.
    """

    ids: Array  # Distinct, or padding.
    starts: Array | None = None
    order: Array | None = None
    sorted_ids: Array | None = None


def find_runs(ids: Array) -> Runs:
    """The runs of int32 `ids` in rising order, and then padding."""
    count = ids.size
    positions = lax.iota(jnp.int32, count)
    # Unsigned, so that padding comes last; stable, so that sums are always taken in one order.
    keys, order = lax.sort((ids.astype(jnp.uint32), positions), num_keys=1, is_stable=True)
    ordered = keys.astype(jnp.int32)
    listed = ordered >= 0
    opens = listed & ((positions == 0) | (ordered != jnp.roll(ordered, 1)))
    run = jnp.where(opens, lax.cumsum(opens.astype(jnp.int32)) - 1, PADDING)
    starts = _put(jnp.full(count + 1, listed.sum(dtype=jnp.int32)), run, positions)
    return Runs(_put(jnp.full_like(ids, PADDING), run, ordered), starts, order, ordered)


def run_of_each_row(runs: Runs, num_rows: int) -> Array:
    """The inverse of `runs.ids`, with padding for the rows that are not listed."""
    unlisted = jnp.full(num_rows, PADDING, jnp.int32)
    return _put(unlisted, runs.ids, lax.iota(jnp.int32, runs.ids.size))


def _put(array: Array, where: Array, values: Array) -> Array:
    return array.at[where].set(values, mode="drop", wrap_negative_indices=False)
