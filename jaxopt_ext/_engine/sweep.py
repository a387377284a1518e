"""After each step on rows, a few more are brought up to date, in turn.

A table is cut into blocks, and a step visits those whose number equals the clock modulo a period.
The period is a power of two, so a shorter one visits all that a longer one would. No row then
waits longer than the longest, however the batch or the table changes in size.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import primitive, stacks
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules import history, rounding
from jaxopt_ext._rules.catch_up import CatchUp, Now, Settle
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.rule import Slots

BLOCK = 16  # Rows. Their row slots share a cache line.
# A leaf that is no longer may be a layer that another step reads whole. Idle, it does not lag.
SHORT_LEAF = 1024
_IDS_FOR_EACH_SWEPT_ROW = 6  # At most. As the period is a power of two, about 4 on average.
# Swept so often, a stored table ends close to the dense one. So many rows cost next to nothing.
_CLOSE_PERIOD, _CHEAP_ROWS = 128, 128
_ROWS_WORTH_A_WARNING = 2**16

_SLOW_TAIL = (
    "With b1 above b2**2, rows must be visited more often than an update of a fixed size allows. "
    "Use jx.step or jx.sparsify, or pass the betas as Python numbers."
)


class Sweep(NamedTuple):
    """What is known of a step, beyond what its kernels need."""

    start: Array  # The clock before the step.
    entries: Array  # Of the history, after the step.
    longest_gap: Array | None  # If it is known only at run time.


def after_step(
    job: Job,
    scalars: Scalars,
    leaves: Sequence[Leaf],
    results: Sequence[Result],
    among: Iterable[int],
) -> list[Result]:
    """The `results` of a step, with a sweep for the leaves `among` those given, which have ids."""
    rule, results = job.formula.rule, list(results)
    if not (isinstance(rule, CatchUp) and job.lazy):
        return results
    settle, own = settling(job, scalars, scalars.sweep.entries, scalars.rule.now)
    tables = {i: _stepped(job, leaves[i], results[i]) for i in among}
    idle = {i for i in tables if _is_short_and_idle(leaves[i])}
    periods = {i: 1 if i in idle else _period(rule, leaves[i]) for i in tables}
    exactly = own._replace(rule=own.rule._replace(entry=None))
    for group, numbers in ((sorted(tables.keys() - idle), own), (sorted(idle), exactly)):
        work = [on_rows(tables[i], _turn(tables[i], periods[i], own.rule.clock)) for i in group]
        swept = primitive.step(settle, numbers, work) if work else []
        for i, result in zip(group, swept, strict=True):
            results[i] = result if job.formula.applies else _joined(results[i], result)

    gap = scalars.sweep.longest_gap
    for i in tables if gap is not None else ():
        is_late = (gap < periods[i]) & (own.rule.clock & (gap - 1) == 0)
        if not job.formula.applies:
            checkify.debug_check(~is_late, _SLOW_TAIL)
        elif periods[i] > 1:
            results[i] = _settled_if(is_late, settle, own, _stepped(job, leaves[i], results[i]))
    return results


def settling(job: Job, scalars: Scalars, entries: Array, now: Now) -> tuple[Job, Scalars]:
    """From those of a step or a settlement, the job and the scalars that settle its rows."""
    rule = job.formula.rule
    settle = Settle(rule.inner) if isinstance(rule, CatchUp) else rule
    job = Job(replace(job.formula, rule=settle), True, job.implementation)
    key = jax.tree.map(rounding.scramble, scalars.noise_key)  # The step draws from the key itself.
    return job, Scalars(now, noise_key=key, history=entries)


def settled_rows(
    job: Job, table: Array, slots: Slots, entries: Array, clock: Array, ids: Array
) -> tuple[Array, Slots]:
    """A table and its slots, with the rows `ids` at their positions. A stack's are counted flat."""
    rounds = job.formula.rounds_param or job.formula.rounded_slots
    noise_key, salt = (rounding.advance(clock), jnp.uint32(0)) if rounds else (None, None)
    job = replace(job, formula=replace(job.formula, applies=True))
    job, scalars = settling(job, Scalars(None, noise_key=noise_key), entries, Now(clock, None))
    given = Leaf(table, table, slots, salt, table.shape)
    leaf = stacks.with_one_row_axis(job, given)
    (result,) = primitive.step(job, scalars, [on_rows(leaf, ids, is_merged=False)])
    out, _, slots = stacks.restored(result, leaf, given)
    return out, slots


def on_rows(leaf: Leaf, ids: Array, is_merged: bool = True) -> Leaf:
    """For a rule that reads no gradient: all of `ids` share one row of zeros."""
    zeros = jnp.zeros((1, *leaf.shape[1:]), leaf.grad.dtype)
    ones = jnp.ones(ids.shape, at_least_float32(zeros.dtype))
    return replace(leaf, grad=WeightedRows(ids, zeros, jnp.zeros_like(ids), ones, is_merged))


def _stepped(job: Job, leaf: Leaf, result: Result) -> Leaf:
    """A row that was just visited owes nothing, so an update may go by the old parameter."""
    return replace(
        leaf, param=result.out if job.formula.applies else leaf.param, slots=result.slots
    )


def _is_short_and_idle(leaf: Leaf) -> bool:
    return exceeds(1, leaf.grad.shape[0]) and exceeds(SHORT_LEAF + 1, leaf.shape[0])


def _period(rule: CatchUp, leaf: Leaf) -> int:
    num_ids, num_rows, period = leaf.grad.shape[0], leaf.shape[0], history.LONGEST_GAP
    if exceeds(num_ids, num_rows):  # As where they are summed first, so that all backends agree.
        num_ids = num_rows
    while period > 1 and exceeds(period * num_ids, _IDS_FOR_EACH_SWEPT_ROW * num_rows):
        period //= 2
    while period > _CLOSE_PERIOD and exceeds(period * _CHEAP_ROWS, num_rows):
        period //= 2
    if rule.longest_gap < period and exceeds(num_rows // rule.longest_gap, _ROWS_WORTH_A_WARNING):
        warnings.warn(
            f"With b1 above b2**2, each step visits 1/{rule.longest_gap} of a table of {num_rows} "
            "rows to train as the dense optimizer does. Lower b1, or pass catch_up=False.",
            stacklevel=2,
        )
    return min(period, rule.longest_gap)


def _turn(leaf: Leaf, period: int, clock: Array) -> Array:
    """The rows whose turn it is, rising, and then padding."""
    num_rows = leaf.shape[0]
    count = -(-num_rows // (BLOCK * period)) * BLOCK
    index = lax.iota(jnp.uint32, count)
    block = index // BLOCK * period + (clock & np.uint32(period - 1))
    rows = block * BLOCK + index % BLOCK
    return jnp.where(rows < jnp.uint32(num_rows), rows.astype(jnp.int32), PADDING)


def _joined(listed: Result, swept: Result) -> Result:
    out, ids = (jnp.concatenate(pair) for pair in zip(listed[:2], swept[:2], strict=True))
    return Result(out, ids, swept.slots)


def _settled_if(is_due: Array, job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    """With every row settled, on the steps when that is due."""

    def settle(param: Array, slots: Any) -> Result:
        no_ids = mark(jnp.zeros(0, jnp.int32), Note.RARE_BRANCH)
        listing_none = on_rows(replace(leaf, param=param, slots=slots), no_ids)
        return primitive.step(replace(job, lazy=False), scalars, [listing_none])[0]

    def leave(param: Array, slots: Any) -> Result:
        return Result(param, None, slots)

    return lax.cond(_in_any_member(is_due), settle, leave, leaf.param, leaf.slots)


@jax.custom_batching.custom_vmap
def _in_any_member(flag: Array) -> Array:
    """One flag for a whole batch: with one for each member, `cond` would take both branches."""
    return flag


@_in_any_member.def_vmap
def _(size: int, is_batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_member(flags.any(0)), False
