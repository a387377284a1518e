"""Tables whose unused rows lag behind the dense optimizer, and the operations on them.

`_rules/catch_up.py` derives how one row catches up. This module keeps the books for whole tables.
None of this is part of an optimizer's state: the rewrite holds these values inside a program, and
deferred arrays hold them between two calls.

A `Stored` is a table and its slots as they lie in memory, with `seen_at` for each row. Its arrays,
such as "param", "mu" and "nu", are its *members*. The tables that one optimizer step trains share a
history, and form a `Group`. A `Job` is the static part of that step, such as its rule. A table's
life is:

    up_to_date        wraps plain arrays, in which no row lags yet
    step              updates the listed rows, and adds the step to the history for all others
    Stored.reading    gives what a lookup needs to bring its own rows up to date
    settled           brings the stored rows up to date, when the whole array is needed
    emptied_if_full   settles the group and restarts the history, when that has no more room

For example, take steps on row 7, on row 2 and on row 7 again. Then the clock is 3, and `seen_at` is
3 for row 7, 2 for row 2 and 0 for the rest. A lookup of row 2 applies the entry of clock 2, which
holds one idle step, to what it has read, and stores nothing.
"""

import math
import warnings
from collections.abc import Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._core.shapes import exceeds, row_axes, row_shape
from jaxopt_ext._core.sharding import is_spread, spec_of, typed_like, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange import steps
from jaxopt_ext._kernels import backends, primitive
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules import history as histories
from jaxopt_ext._rules import rounding
from jaxopt_ext._rules.catch_up import (
    PARAM,
    SEEN_AT,
    CatchUp,
    Hyperparameters,
    PositionState,
    Settle,
)
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.history import History
from jaxopt_ext._rules.norms import SQUARES, UPDATE, SquaredNorm
from jaxopt_ext._rules.rule import Rule, Slots

MOST_STEPS = 64  # Whenever a program is called, each history has room for this many more steps.
_ROWS_WORTH_A_WARNING = 2**16  # Rows settled per step, averaged over a run.

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stored:
    """A table and its slots as they lie in memory, where some rows are out of date."""

    members: Slots
    seen_at: Any  # An array, which is on the host if the members are.
    noise_key: Array | None  # It seeds the stochastic rounding of `settled`, if there is any.
    job: Job = field(metadata={"static": True})  # As `job_for_lag` gives it.

    @property
    def rule(self) -> Rule:
        return self.job.formula.rule

    def with_member(self, name: str, array: Array) -> "Stored":
        return replace(self, members=self.members | {name: array})

    def reading(self, history: History, name: str) -> PositionState | None:
        """Returns what brings rows of a member up to date, or None if that member never lags."""
        if name == PARAM and not self.rule.moves_idle_rows:
            return None
        others = {key: x for key, x in self.members.items() if key != name}
        return PositionState(history.entries, others | {SEEN_AT: self.seen_at}, self.rule, name)


class Group(NamedTuple):
    """The tables that one step trains, and the history that they share."""

    history: History
    tables: list[Stored]


Places = tuple[tuple[str, int], ...]  # The name and index of each member of a table, sorted.


class Grouping(NamedTuple):
    """The indices of a group's members in a list of values, such as a function's arguments."""

    job: Job
    tables: tuple[Places, ...]

    @classmethod
    def of(cls, job: Job, tables: Iterable[Places]) -> "Grouping":
        """Sorts the tables, so that equal groupings compare as equal."""
        return cls(job, tuple(sorted(tables)))

    @property
    def positions(self) -> list[int]:
        return [position for places in self.tables for _, position in places]

    def scatter(self, group: Group, values: MutableSequence[Any]) -> Group:
        """Moves the members into `values`, and returns the group without them."""
        tables = []
        for places, table in zip(self.tables, group.tables, strict=True):
            rest = dict(table.members)
            for name, position in places:
                values[position] = rest.pop(name)
            tables.append(Stored(rest, table.seen_at, table.noise_key, table.job))
        return Group(group.history, tables)

    def gather(self, rest: Group, values: Sequence[Any]) -> Group:
        """Undoes `scatter`."""
        tables = []
        for places, table in zip(self.tables, rest.tables, strict=True):
            members = table.members | {name: values[position] for name, position in places}
            tables.append(Stored(members, table.seen_at, table.noise_key, table.job))
        return Group(rest.history, tables)


def job_for_lag(job: Job) -> Job:
    """Returns the job to store with a table, which is the same for `jx.step` and `tx.update`."""
    return replace(job, formula=replace(job.formula, applies=job.formula.rule.lags_with_table))


def member_names(job: Job) -> list[str]:
    rule = job.formula.rule
    return sorted([*rule.slots, *([PARAM] if rule.lags_with_table else [])])


def members_of(job: Job, param: Any, slots: dict[str, T]) -> dict[str, T]:
    """Picks the arrays that lag. Under Adadelta, for example, the parameter does not."""
    arrays = slots | {PARAM: param}
    return {name: arrays[name] for name in member_names(job)}


def blank_history(job: Job, tables: Sequence[Slots]) -> History:
    """Returns a history with a capacity and a dtype that suit these tables' members."""
    arrays = [table_among(members) for members in tables]
    sizes = [math.prod(x.shape) for x in arrays]
    capacity = histories.capacity_for(sum(n for n in sizes if isinstance(n, int)))
    dtype = at_least_float32(*(x.dtype for x in arrays))
    return histories.blank(job.formula.rule, capacity, dtype)


def seen_at_shape(job: Job, table_shape: tuple[int, ...]) -> tuple[int, ...]:
    return Settle(job.formula.rule).slots[SEEN_AT].shape(table_shape)


def up_to_date(job: Job, members: Slots, clock: Array) -> Stored:
    """Wraps plain arrays as a table all of whose rows were seen at `clock`."""
    table = table_among(members)
    key = jnp.zeros((), jnp.uint32) if job.formula.rounds else None
    return Stored(members, _for_each_row(table, seen_at_shape(job, table.shape), clock), key, job)


def _for_each_row(table: Array, shape: tuple[int, ...], value: Array) -> Array:
    values = jnp.broadcast_to(value, shape)
    if any(spec_of(table)[: row_axes(shape)]):
        values = jax.sharding.reshard(values, rows_only(jax.typeof(table).sharding, shape))
    return vary_alike(values, table)


def rows_only(sharding: jax.NamedSharding, shape: tuple[int, ...]) -> jax.NamedSharding:
    """Adapts a table's sharding to an array of `shape`, which has one number for each row."""
    return sharding.update(spec=jax.P(*sharding.spec[: row_axes(shape)]))


def on_listed_rows(job: Job) -> Job:
    """Turns the job of a dense step into the one that `step` takes."""
    return Job(replace(job.formula, rule=CatchUp(job.formula.rule)), True, job.implementation)


def step(
    job: Job, scalars: Scalars, history: History, leaves: list[Leaf], nan: Array | float
) -> tuple[History, list[Result]]:
    """Updates the listed rows, and adds the step to the history for all other rows.

    The slots of each leaf include `SEEN_AT`. `nan` is the gradient of the other rows. That is 0,
    unless clipping by a norm has spread a NaN to all of them.
    """
    rule = job.formula.rule
    assert isinstance(rule, CatchUp)
    h = Hyperparameters(history.clock + np.uint32(1), scalars.rule)
    own = scalars._replace(rule=h, history=history.entries, longest_gap=None)
    results = steps.step(job, own, leaves)
    readers = list(map(steps.when_written, leaves, (x.slots[SEEN_AT] for x in results)))
    readers = [mark(x, Note.WAITED_FOR) for x in readers]
    return histories.add_step(rule.inner, history, scalars.rule, nan, readers), results


def noise_for_settling(scalars: Scalars, leaf: Leaf) -> Array | None:
    """Returns a key for the next settling, whose noise differs from that of the step itself."""
    if scalars.noise_key is None or leaf.salt is None:
        return None
    return rounding.scramble(scalars.noise_key) ^ leaf.salt


def settled(table: Stored, history: History, ids: Array | None = None) -> Stored:
    """Brings the rows `ids`, or else all rows, up to date. In a stack of tables, ids are flat."""
    formula = replace(table.job.formula, rule=Settle(table.rule))
    # If only the slots lag, a kernel would store an update of zeros, which XLA can leave out.
    implementation = table.job.implementation if formula.applies else backends.DEFINITION
    job = Job(formula, ids is not None, implementation)
    scalars = Scalars(
        Hyperparameters(history.clock), noise_key=table.noise_key, history=history.entries
    )
    slots = table.members | {SEEN_AT: table.seen_at}
    param, like = slots.pop(PARAM, None), table_among(table.members)
    salt = None if table.noise_key is None else jnp.uint32(0)
    leaf = Leaf(jnp.zeros_like(like), param, slots, salt, like.shape)
    if ids is not None or param is not None:
        listed = jnp.zeros(0, jnp.int32) if ids is None else ids
        leaf = with_zero_gradient(_with_one_row_axis(job, leaf), listed)
    elif not is_spread(leaf):  # Flattening a sharded stack could move it between devices.
        leaf = _with_one_row_axis(job, leaf)
    (result,) = primitive.step(job, scalars, [leaf])
    slots = {name: x.reshape(slots[name].shape) for name, x in result.slots.items()}
    seen_at = slots.pop(SEEN_AT)
    param = param if param is None else result.out.reshape(param.shape)
    return replace(table, members=members_of(table.job, param, slots), seen_at=seen_at)


def squares_of_member(table: Stored, history: History, name: str) -> Array:
    """Returns the sum of squares of each row of a member, as it is once it has caught up."""
    job, like = _norm_job(table.job, name, lags=True), table_among(table.members)
    slots = table.members | {SEEN_AT: table.seen_at, SQUARES: no_squares(like, table.seen_at.shape)}
    leaf = Leaf(jnp.zeros_like(like), slots.pop(PARAM, None), slots, None, like.shape)
    leaf = with_zero_gradient(_with_one_row_axis(job, leaf), jnp.zeros(0, jnp.int32))
    return primitive.step(job, Scalars(None, history=history.entries), [leaf])[0].slots[SQUARES]


def squares_of_update(job: Job, scalars: Scalars, leaf: Leaf) -> Array:
    """Returns the sum of squares of each row of the update that a step would give."""
    assert leaf.param is not None
    squares = no_squares(leaf.param, row_shape(leaf.shape))
    leaf = replace(leaf, slots=leaf.slots | {SQUARES: squares}, salt=None)
    scalars = scalars._replace(noise_key=None, longest_gap=None)
    return primitive.step(_norm_job(job, UPDATE, lags=False), scalars, [leaf])[0].slots[SQUARES]


def _norm_job(job: Job, name: str, lags: bool) -> Job:
    formula = Formula(SquaredNorm(job.formula.rule, name, lags), applies=False)
    is_kernel_allowed = job.implementation != backends.DEFINITION
    return Job(formula, False, None if is_kernel_allowed else backends.DEFINITION)


def no_squares(table: Array, shape: tuple[int, ...]) -> Array:
    """Returns the slot `SQUARES` before a norm is taken. `shape` has one number for each row."""
    return _for_each_row(table, shape, jnp.zeros((), at_least_float32(table.dtype)))


def emptied_if_full(group: Group, longest_gap: Array | None) -> Group:
    """Settles every row and restarts the history, if that has no room for another call."""
    job, history = group.tables[0].job, group.history
    rule = job.formula.rule
    capacity = histories.capacity_of(rule, history)
    limit: Array | int = min(capacity - MOST_STEPS, job.longest_gap)
    if longest_gap is not None:
        limit = jnp.minimum(longest_gap, limit)

    def empty(_: Array, group: Group) -> Group:
        history = group.history._replace(clock=mark(group.history.clock, Note.RARE_BRANCH))
        tables = [settled(table, history) for table in group.tables]
        tables = [replace(x, seen_at=restarted_clocks(x.seen_at, history.clock)) for x in tables]
        blank = histories.blank(rule, capacity, history.entries.dtype)
        return like(Group(blank, tables), group)

    # A loop of one round or none, since XLA would copy the tables for a `cond`.
    return lax.fori_loop(0, (history.clock >= limit).astype(jnp.int32), empty, group)


@jax.jit
def restarted_clocks(seen_at: Array, clock: Array) -> Array:
    """Returns zeros. If XLA could see that, it would make them before the loop, in each step."""
    return seen_at - clock


def like(group: Group, other: Group) -> Group:
    """Gives `group` the types of `other`, as a loop's carry and a branch's results need."""
    return jax.tree.map(lambda x, y: typed_like(x, jax.typeof(y)), group, other)


def warn_of_short_gaps(table: Stored) -> None:
    gap, num_rows = table.job.longest_gap, table.seen_at.size
    if gap < histories.RECENT and exceeds(num_rows // gap, _ROWS_WORTH_A_WARNING):
        warnings.warn(
            f"With b1 above b2**2, one step in {gap} passes over a table of {num_rows} rows, to "
            "train as the dense optimizer does. Lower b1, or pass catch_up=False. Either changes "
            "what is trained.",
            stacklevel=2,
        )


def table_among(members: Slots) -> Array:
    """Returns the parameter or, if that does not lag, the first slot, to stand for the table."""
    return members[PARAM] if PARAM in members else next(iter(members.values()))


def _with_one_row_axis(job: Job, leaf: Leaf) -> Leaf:
    """Flattens a dense stack of tables into one, since kernels index row slots by one axis."""
    axes = job.row_axes(leaf)
    if axes == 1:
        return leaf

    def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
        return math.prod(shape[:axes]), *shape[axes:]

    arrays = leaf.grad, leaf.param, leaf.slots
    grad, param, slots = jax.tree.map(lambda x: x.reshape(flat(x.shape)), arrays)
    return Leaf(grad, param, slots, leaf.salt, flat(leaf.shape), stored_shape=leaf.shape)


def with_zero_gradient(leaf: Leaf, ids: Array) -> Leaf:
    """Lists the rows `ids`. Settling reads no gradient, so they all share one row of zeros."""
    zeros = jnp.zeros((1, *leaf.shape[1:]), leaf.grad.dtype)
    ones = jnp.ones(ids.shape, at_least_float32(zeros.dtype))
    return replace(leaf, grad=WeightedRows(ids, zeros, jnp.zeros_like(ids), ones))
