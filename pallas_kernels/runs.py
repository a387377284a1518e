"""Sorts ids into runs of equal ones. Only integers move here; the rows stay where they are.

The ids [7, 2, 7] give the runs `ids = [2, 7, -1]`, with `order = [1, 0, 2]` and
`starts = [0, 1, 3, 3]`. Several tables share one sort: the ids of each are offset by the number of
rows in the tables before it.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

PADDING = -1
# How many distinct keys a sort can have. A table needs one for each row, and one for its padding.
MOST_KEYS = 2**31
_TABLES_IN_A_FUSION = 12


class Runs(NamedTuple):
    """The gradient of row `ids[k]` is the sum of `grad[order[starts[k] : starts[k + 1]]]`.

    If the ids were distinct to begin with, it is `grad[k]`, and the other fields are None.
    """

    ids: Array  # They are distinct within a table, apart from padding.
    starts: Array | None = None
    order: Array | None = None
    sorted_ids: Array | None = None  # The sort's key for each entry of `order`, or -1 for padding.
    # The factor of each entry of `order`. If it is given, -1 in `order` stands for a row of zeros.
    weights: Array | None = None

    def pooled(self, bags: Array, weights: Array) -> "Runs":
        """Adapts the runs to a gradient whose `i`th id has the row `weights[i] * grad[bags[i]]`."""
        return self._replace(order=_take(bags, self.order), weights=_take(weights, self.order))


class Gradient(NamedTuple):
    """The gradient of one leaf. Leaves that share a sort share their `values` and their `runs`."""

    values: Array  # A dense gradient, or the rows that `runs` sums.
    runs: Runs | None  # None for a dense gradient.
    window: range  # The runs that belong to this leaf.

    @property
    def ids(self) -> Array:
        assert self.runs is not None
        return self.runs.ids[self.window.start : self.window.stop]


class Listing(NamedTuple):
    """The ids of one table."""

    ids: Array  # They are int32, and there is at least one.
    num_rows: int
    most_runs: int  # The table gets this many runs, with padding. No fewer than its distinct ids.


def find_runs(tables: Sequence[Listing]) -> tuple[Runs, list[range]]:
    """Returns the runs of all the tables from one sort, and the range of runs of each table.

    In the result each table's ids are in rising order, followed by its padding. `order` indexes
    the ids of all tables, concatenated.
    """
    first_keys = _offsets(x.num_rows + 1 for x in tables)
    first_entries = _offsets(x.ids.size for x in tables)
    first_runs = _offsets(x.most_runs + 1 for x in tables)  # The extra run marks the end.
    keys = [
        jnp.where(x.ids >= 0, x.ids, x.num_rows) + first
        for x, first in zip(tables, first_keys[:-1], strict=True)
    ]
    positions = lax.iota(jnp.int32, first_entries[-1])
    # A stable sort fixes the order of every sum. XLA's radix sort takes only unsigned keys.
    unsigned = _concatenated(keys).astype(jnp.uint32)
    unsigned, order = lax.sort((unsigned, positions), num_keys=1, is_stable=True)
    ordered = unsigned.astype(jnp.int32)

    def of_own_table(values: Sequence[Array | int]) -> Array:
        return _piecewise(first_entries, values)

    opens = (positions == 0) | (ordered != jnp.roll(ordered, 1))
    opened = _running_count(opens)
    shifts = [first_runs[k] - opened[first_entries[k]] for k in range(len(tables))]
    run = jnp.where(opens, opened + of_own_table(shifts), PADDING)
    listed = ordered < of_own_table([key - 1 for key in first_keys[1:]])
    rows = jnp.where(listed, ordered - of_own_table(first_keys[:-1]), PADDING)

    ids = _put(jnp.full(first_runs[-1] - 1, PADDING, jnp.int32), run, rows)
    starts = _put(_piecewise(first_runs, first_entries[1:]), run, positions)
    windows = [range(first, end - 1) for first, end in itertools.pairwise(first_runs)]
    return Runs(ids, starts, order, jnp.where(listed, ordered, PADDING)), windows


def run_of_each_row(ids: Array, num_rows: int) -> Array:
    """Returns for each row the run that has its id, or padding if there is none."""
    unlisted = jnp.full(num_rows, PADDING, jnp.int32)
    return _put(unlisted, ids, lax.iota(jnp.int32, ids.size))


def _concatenated(keys: list[Array]) -> Array:
    """Concatenates in pieces, since with too many operands XLA launches fusions for each table."""
    if len(keys) <= _TABLES_IN_A_FUSION:
        return jnp.concatenate(keys)
    starts = range(0, len(keys), _TABLES_IN_A_FUSION)
    pieces = [jnp.concatenate(keys[start : start + _TABLES_IN_A_FUSION]) for start in starts]
    return jnp.concatenate(lax.optimization_barrier(pieces))


def _running_count(flags: Array) -> Array:
    # XLA fails to compile a scan that it has fused with a read of single elements of its result.
    return lax.optimization_barrier(lax.cumsum(flags.astype(jnp.int32)))


def _offsets(sizes: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


def _piecewise(bounds: Sequence[int], values: Sequence[Array | int]) -> Array:
    """Returns an array that is `values[k]` from `bounds[k]` on, in a form that XLA fuses."""
    positions = lax.iota(jnp.int32, bounds[-1])
    result = jnp.full_like(positions, values[0])
    for bound, value in zip(bounds[1:-1], values[1:], strict=True):
        result = jnp.where(positions >= bound, value, result)
    return result


def _take(array: Array, where: Array | None) -> Array:
    return array.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _put(array: Array, where: Array, values: Array) -> Array:
    return array.at[where].set(values, mode="drop", wrap_negative_indices=False)
