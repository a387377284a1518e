"""Compiles a function for the groups of lagging tables that it is given, and calls it.

A program takes the bookkeeping of its groups as extra operands, but which tables should lag is
known only once the function has been traced. So a call first offers the groups that its arguments
already have. If the rewrite needs others, it ends the trace with `_NeedsGroups`, and the call tries
again with those, making blank bookkeeping for tables that are plain arrays. The first step thus
runs the same program as all later ones, and the function compiles once.

A program is checked for copies of tables before its first call, which may donate them, and again
whenever its tables have new shapes. For that it is compiled ahead of time, and JAX's caches then
give the call the same executable.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import jaxprs, sites
from jaxopt_ext._core.jax_internals import is_host_callback
from jaxopt_ext._core.sharding import HiddenShardings, concrete_sharding, hidden_shardings
from jaxopt_ext._core.trees import PyTree, PyTreeDef
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping
from jaxopt_ext._host.storage import is_handle
from jaxopt_ext._rules.history import capacity_of
from jaxopt_ext._sparsify.deferred import operands
from jaxopt_ext._sparsify.deferred.arrays import (
    DeferredArray,
    DeferredGroup,
    SettlingMonitor,
    can_defer,
)
from jaxopt_ext._sparsify.deferred.operands import GivenTables, Leaves, Tables, group_of
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.boundary import Deferral
from jaxopt_ext._sparsify.offload import programs as offload
from jaxopt_ext._sparsify.pipeline import Placement, Rewrite
from jaxopt_ext._sparsify.report.copies import WrittenArgument
from jaxopt_ext._sparsify.rewriter import Rewriter, explaining, is_outermost
from jaxopt_ext._sparsify.tracing import Skeleton, Traced

sites.PROXIES.add(__file__)

T = TypeVar("T")

# The groups that a program takes. None inside another trace, where nothing can be deferred.
Groupings = tuple[Grouping, ...] | None


class _NeedsGroups(Exception):
    """Ends a trace that was offered the wrong groups. Its argument is the right ones."""


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class ResultInfo:
    """How to rebuild the user's result. As a static output, it is cached with the program."""

    result: Skeleton
    structure: PyTreeDef  # Of the traced results, among which there may be a `RowSparse`.
    deferral: Deferral
    capacities: Sequence[int]  # The number of steps that the history of each group can hold.
    written: Sequence[WrittenArgument]


# The results, the bookkeeping of their groups, and how to rebuild the user's result from them.
Outputs = tuple[list[Array], list[Group], ResultInfo]


class _Checked:
    """The shapes of its tables for which a program has been checked for copies."""

    def __init__(self) -> None:
        self._positions: Sequence[int] = ()
        self._shapes: set[object] = set()

    def covers(self, given: Leaves) -> bool:
        return tuple([given[i].shape for i in self._positions]) in self._shapes

    def add(self, given: Leaves, positions: Sequence[int]) -> None:
        self._positions = sorted({*self._positions, *positions})
        self._shapes.add(tuple([given[i].shape for i in self._positions]))


class Program(NamedTuple):
    """A jitted function of the leaves, followed by the history and the tables of each group."""

    run: jax.stages.Wrapped
    groupings: Groupings
    donates_history: Sequence[bool]  # For each group.
    checked: _Checked
    # With tables on the host, whether each operand is donated. It then returns an `End` too.
    donated_on_host: Sequence[bool] | None
    types: Sequence[Group] | None = None  # Of the bookkeeping, if it is compiled ahead of time.
    written: Sequence[WrittenArgument] = ()  # It is set along with `types`.

    def __call__(self, operands: Leaves) -> Outputs:
        if self.donated_on_host is None:
            return self.run(*operands)
        return offload.call(self.run, operands, self.donated_on_host)

    def outputs(self, returned: PyTree) -> PyTree:
        """Drops the `End` from a description of what `run` returns."""
        return returned if self.donated_on_host is None else returned[0]


class _Call(threading.local):
    """Data of the current call for `_rewrite_and_run`, which `jax.jit` cannot pass to it."""

    given: GivenTables | None = None
    traced: tuple[Rewrite, Traced] | None = None  # Kept, so that a second try need not repeat it.


class Programs:
    """The programs of one function, for one structure of its arguments."""

    def __init__(
        self,
        trace: Callable[[Leaves], Traced],
        rewriter: Rewriter,
        name: str,
        donated: Sequence[bool],
        in_shardings: Sequence[object] | None = None,
        **options: PyTree,
    ) -> None:
        """`donated` and `in_shardings` have an entry for each leaf. `options` are for `jax.jit`."""
        self._trace, self._rewriter, self._name = trace, rewriter, name
        self._donated, self._in_shardings, self._options = donated, in_shardings, options
        self._programs: dict[tuple[Groupings, Placement], Program] = {}
        # The answers of `_NeedsGroups`, by the groups that were offered and the leaves' shapes.
        self._needed: dict[Groupings, dict[object, Groupings]] = {}
        self._call = _Call()
        self._monitor = SettlingMonitor()
        self._has_callbacks = False

    def __call__(self, leaves: Leaves, deferred: Sequence[int] | None = None) -> PyTree:
        """Calls the function. `deferred` are the positions of the deferred arrays, if known."""
        if not is_outermost():
            return self._result(self._program(None, Placement()).run(*leaves))
        deferred = _deferred_among(leaves) if deferred is None else deferred
        with _Locked(leaves, deferred):
            return self._with_needed_groups(self._run, leaves, deferred)

    def trace(self, leaves: Leaves) -> tuple[jax.stages.Traced, Program]:
        """Traces the program for these leaves, without making any bookkeeping."""

        def trace(
            program: Program, given: GivenTables, leaves: Leaves, deferred: Sequence[int]
        ) -> tuple[jax.stages.Traced, Program]:
            types = [self._types(grouping, given, leaves) for grouping in program.groupings or ()]
            traced = program.run.trace(*_operands(leaves, deferred, types))
            return traced, program._replace(
                types=types, written=program.outputs(traced.out_info)[2].written
            )

        if not is_outermost():
            return trace(self._program(None, Placement()), GivenTables({}, (), []), leaves, ())
        deferred = _deferred_among(leaves)
        with _Locked(leaves, deferred):
            return self._with_needed_groups(trace, leaves, deferred)

    def run_compiled(self, program: Program, leaves: Leaves) -> PyTree:
        deferred = _deferred_among(leaves)
        with _Locked(leaves, deferred):
            return self._run(program, self._given(leaves, deferred), leaves, deferred)

    def _given(self, leaves: Leaves, deferred: Sequence[int]) -> GivenTables:
        """Finds the lagging tables among the leaves, and settles those that must stop lagging."""
        given = GivenTables.among(leaves, deferred)
        full = [group for group in map(group_of, given.by_group) if group and group.is_full()]
        if not (full or self._has_callbacks):
            return given
        for group in full:
            for table in group.tables():
                table.settle()
        self._settle_for_callbacks(given)
        return GivenTables.among(leaves, deferred)

    def _settle_for_callbacks(self, given: GivenTables) -> None:
        """Settles the tables that are not donated, if the function has a host callback.

        The callback might read such a table. Settling it then would wait for the running program,
        which is waiting for the callback.
        """
        if not self._has_callbacks:
            return
        for places, table in given.tables.items():
            if not all(self._donated[position] for _, position in places):
                table.settle_for_reader()

    def _with_needed_groups(
        self,
        action: Callable[[Program, GivenTables, Leaves, Sequence[int]], T],
        leaves: Leaves,
        deferred: Sequence[int],
    ) -> T:
        """Runs `action` on a program, and again on another for as long as it needs other groups."""
        given = self._call.given = self._given(leaves, deferred)
        groupings: Groupings = given.groupings
        offered = groupings
        is_on_one_device = action == self._run and jax.device_count() == 1
        shardings = () if is_on_one_device else self._hidden_shardings(leaves)
        placement = Placement(
            shardings, tuple([i for i in deferred if is_handle(leaves[i].stored)])
        )
        if offered in self._needed:
            groupings = self._needed[offered].get(_shapes(leaves), offered)
        try:
            while True:
                try:
                    return action(self._program(groupings, placement), given, leaves, deferred)
                except _NeedsGroups as needs:
                    (groupings,) = needs.args
                    given = self._call.given = GivenTables.among(leaves, deferred)
                    self._needed.setdefault(offered, {})[_shapes(leaves)] = groupings
        finally:
            self._call.traced = self._call.given = None

    def _run(
        self, program: Program, given: GivenTables, leaves: Leaves, deferred: Sequence[int]
    ) -> PyTree:
        groupings = program.groupings or ()
        types: Sequence[Group | None] = program.types or [None] * len(groupings)
        if program.types is None and groupings == given.groupings:  # The usual case, in a loop.
            matches = given.by_group
        else:
            matches = [given.matching(*pair) for pair in zip(groupings, types, strict=True)]
            for places in given.tables.keys() - {x for match in matches for x in match}:
                given.tables[places].settle_for_reader()
        by_group = zip(groupings, matches, types, program.donates_history, strict=True)
        bookkeeping = [self._bookkeeping(leaves, *x) for x in by_group]
        flat = _operands(leaves, deferred, bookkeeping)
        # One that was compiled ahead of time has been checked then.
        if program.types is None and not program.checked.covers(flat):
            self._check_for_copies(program, flat)
        outputs = program(flat)
        self._monitor.calls += 1
        return self._result(
            outputs, [group_of(match) for match in matches], bool(program.donated_on_host)
        )

    def _check_for_copies(self, program: Program, given: Leaves) -> None:
        described = jax.tree.map(explaining.value.described, given) if explaining.value else given
        traced = program.run.trace(*described)
        written = program.outputs(traced.out_info)[2].written
        if explaining.value:
            explaining.value.programs.append((traced, written))
        elif any(x.is_large for x in written):
            lowered = traced.lower()
            self._rewriter.report_copies(lowered, lowered.compile(), written)
        program.checked.add(given, [x.position for x in written])

    def _bookkeeping(
        self,
        leaves: Leaves,
        grouping: Grouping,
        match: Tables,
        types: Group | None,
        donates_history: bool,
    ) -> Group:
        """Returns a group's bookkeeping: as stored for the tables in `match`, and else blank."""
        group, job = group_of(match), grouping.job
        if types is None and len(match) < len(grouping.tables):
            types = operands.blank_types(grouping, leaves, self._in_shardings)
        if group is None:
            assert types
            history = operands.blank(job, types.history)
        elif donates_history and len(group.tables()) > len(match):
            # The group has tables outside this call, which still need the history.
            history = jax.tree.map(jnp.copy, group.history)
        else:
            history = group.history
        tables = []
        for i, places in enumerate(grouping.tables):
            if places in match:
                tables.append(operands.bookkeeping_of(match[places], places))
            else:
                assert types
                member = leaves[places[0][1]]
                tables.append(operands.blank_table(job, types.tables[i], history.clock, member))
        return Group(history, tables)

    def _types(self, grouping: Grouping, given: GivenTables, leaves: Leaves) -> Group:
        match = given.matching(grouping, None)
        if len(match) < len(grouping.tables):
            return operands.blank_types(grouping, leaves, self._in_shardings)
        return operands.types_of(self._bookkeeping(leaves, grouping, match, None, False))

    def _result(
        self, outputs: Outputs, given: Sequence[DeferredGroup | None] = (), on_host: bool = False
    ) -> PyTree:
        """Rebuilds the user's result, with deferred arrays for the tables that lag."""
        results, bookkeeping, info = outputs
        if "out_shardings" in self._options:
            results = info.structure.unflatten(jax.tree.leaves(results))
        if explaining.value:
            return info.result.filled(results)
        groupings, kept_histories, steps = info.deferral
        by_group = zip(groupings, bookkeeping, kept_histories, info.capacities, strict=True)
        for grouping, own, kept, capacity in by_group:
            group = None if kept is None else given[kept]
            if group is None:
                room = _room(capacity, steps, given)
                group = DeferredGroup(grouping.job, own.history, room, self._monitor)
            else:
                group.history = own.history  # The same values, but the old buffer may be donated.
            operands.defer(grouping, own, group, results)
        return info.result.filled(operands.wrap_handles(results) if on_host else results)

    def _program(self, groupings: Groupings, placement: Placement) -> Program:
        key = groupings, placement
        if key not in self._programs:
            self._programs[key] = self._jitted(groupings, placement)
        return self._programs[key]

    def _hidden_shardings(self, leaves: Leaves) -> HiddenShardings:
        """The rewrite depends on these, but JAX's own cache of traces does not tell them apart."""
        sharding_of = explaining.value.sharding_of if explaining.value else concrete_sharding
        asked = self._in_shardings or [None] * len(leaves)
        return hidden_shardings(
            x or sharding_of(leaf) for x, leaf in zip(asked, leaves, strict=True)
        )

    def _jitted(self, groupings: Groupings, placement: Placement) -> Program:
        num_leaves = len(self._donated)
        donated, donates_history = _donation(self._donated, groupings or ())

        def run(*given: PyTree) -> Outputs:
            leaves, flat = given[:num_leaves], iter(given[num_leaves:])
            groups = [Group(next(flat), [next(flat) for _ in x.tables]) for x in groupings or ()]
            return self._rewrite_and_run(groupings, placement, leaves, groups)

        def run_with_host(*given: PyTree) -> tuple[Outputs, offload.End]:
            return offload.trace(run, given, donated)

        run.__name__ = run.__qualname__ = run_with_host.__name__ = self._name
        options = dict(self._options)
        options["donate_argnums"] = [i for i, x in enumerate(donated) if x]
        if placement.on_host:
            if self._in_shardings is not None or "out_shardings" in options:
                raise ValueError("A function that takes a table on the host cannot set shardings.")
            jitted = jax.jit(run_with_host, **options)
            return Program(jitted, groupings, donates_history, _Checked(), donated)
        if self._in_shardings is not None:
            options["in_shardings"] = (*self._in_shardings, *[None] * (len(donated) - num_leaves))
        if "out_shardings" in options:
            options["out_shardings"] = options["out_shardings"], None, None
        return Program(jax.jit(run, **options), groupings, donates_history, _Checked(), None)

    def _rewrite_and_run(
        self, groupings: Groupings, placement: Placement, leaves: Leaves, groups: list[Group]
    ) -> Outputs:
        """Traces the user's function, rewrites it, and runs the result. `jax.jit` traces this."""
        if groupings is None:
            rewrite, traced = self._begin_rewrite(groupings, placement, leaves)
        else:
            self._call.traced = self._call.traced or self._begin_rewrite(
                groupings, placement, leaves
            )
            rewrite, traced = self._call.traced
            self._check_still_lagging(groupings, traced.jaxpr.consts)

        rewritten = None
        while rewritten is None:
            if groupings is not None and rewrite.takes(groupings) != groupings:
                raise _NeedsGroups(rewrite.takes(groupings))
            rewritten = rewrite.attempt(leaves, groupings or (), groups)
        self._rewriter.report(rewritten)
        results, bookkeeping = rewritten.run(leaves, groups)
        capacities = [capacity_of(x.tables[0].rule, x.history) for x in bookkeeping]
        structure = jax.tree.structure(results)
        if "out_shardings" in self._options:  # They are a prefix of the user's own result.
            results = traced.result.with_only(results)
        deferral, written = rewritten.deferral, rewritten.written
        return (
            results,
            bookkeeping,
            ResultInfo(traced.result, structure, deferral, capacities, written),
        )

    def _begin_rewrite(
        self, groupings: Groupings, placement: Placement, leaves: Leaves
    ) -> tuple[Rewrite, Traced]:
        with self._rewriter.tracing():
            traced = self._trace(leaves)
        self._has_callbacks |= any(map(is_host_callback, jaxprs.equations(traced.jaxpr)))
        options = self._rewriter.options(defers=groupings is not None and can_defer())
        options = options._replace(placement=placement)
        return Rewrite(traced.jaxpr, traced.names, leaves, options, bool(groupings)), traced

    def _check_still_lagging(
        self, groupings: tuple[Grouping, ...], constants: Sequence[object]
    ) -> None:
        """Starts over without the tables that tracing has shown must be settled.

        That happens when the function closes over a table that is also one of its arguments, or
        has a host callback.
        """
        given = self._call.given
        assert given
        for constant in constants:
            if isinstance(constant, DeferredArray):
                constant.__jax_array__()
        self._settle_for_callbacks(given)
        settled = {places for places, table in given.tables.items() if not table.stored}
        if any(places in settled for grouping in groupings for places in grouping.tables):
            raise _NeedsGroups(tuple(members.without(groupings, settled.__contains__)))


def _donation(
    by_user: Sequence[bool], groupings: Sequence[Grouping]
) -> tuple[list[bool], list[bool]]:
    """Returns whether to donate each operand of a program, and the history of each group.

    A table is donated only if the user donates all of its arrays, since one that is kept needs the
    others in order to be settled.
    """
    donated, histories = list(by_user), []
    for grouping in groupings:
        num_arrays = len(lag.member_names(grouping.job))
        tables = []
        for places in grouping.tables:
            tables.append(len(places) == num_arrays and all(by_user[i] for _, i in places))
            for _, position in places:
                donated[position] = tables[-1]
        histories.append(all(tables))
        donated += [all(tables), *tables]
    return donated, histories


def _room(capacity: int, steps: int | None, given: Sequence[DeferredGroup | None]) -> int:
    """Returns a lower bound on the steps that still fit into a history that a program returns."""
    if steps is None:
        return lag.MOST_STEPS
    return min([capacity, *(group.room for group in given if group)]) - steps


class _Locked:
    """Holds the locks of all the groups among the leaves, taken in one order to avoid deadlock."""

    def __init__(self, leaves: Leaves, deferred: Sequence[int]) -> None:
        groups = {table.group for position in deferred if (table := leaves[position].table)}
        self._groups = sorted(groups, key=id)

    def __enter__(self) -> None:
        for group in self._groups:
            group.lock.acquire()

    def __exit__(self, *error: object) -> None:
        for group in self._groups:
            group.lock.release()


def _deferred_among(leaves: Leaves) -> list[int]:
    return [i for i, leaf in enumerate(leaves) if type(leaf) is DeferredArray]


def _operands(leaves: Leaves, deferred: Sequence[int], bookkeeping: Sequence[Group]) -> Leaves:
    flat = list(leaves)
    for position in deferred:
        flat[position] = flat[position].stored
    for group in bookkeeping:
        flat += group.history, *group.tables
    return flat


def _shapes(leaves: Leaves) -> tuple[tuple[int, ...], ...]:
    return tuple([getattr(leaf, "shape", ()) for leaf in leaves])
