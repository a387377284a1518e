"""Compiles a function for the groups of lagging tables that it is given, and calls it.

Which groups a function takes is known only once it is traced. So a call first offers those that it
has. If the rewrite wants others, the trace ends early, and the call offers those instead, with
blank bookkeeping for plain arrays. The first step thus runs the same program as all later ones.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_ext._core import jaxprs, sites
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping, Places
from jaxopt_ext._rules.history import capacity_of
from jaxopt_ext._sparsify.deferred import operands
from jaxopt_ext._sparsify.deferred.arrays import (
    DeferredArray,
    DeferredGroup,
    DeferredTable,
    Source,
    can_defer,
)
from jaxopt_ext._sparsify.deferred.operands import Given
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.boundary import Deferral
from jaxopt_ext._sparsify.pipeline import Rewrite
from jaxopt_ext._sparsify.rewriter import Rewriter, explaining, is_outermost
from jaxopt_ext._sparsify.tracing import Skeleton, Traced

sites.PROXIES.add(__file__)

_CALLBACKS = {"debug_callback", "io_callback", "pure_callback"}

# The groups that a program takes. None inside another trace, where nothing can be deferred.
Takes = tuple[Grouping, ...] | None


class _Wants(Exception):
    """Ends a trace that was offered the wrong groups."""


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Outcome:
    """What a program tells of its results."""

    result: Skeleton
    structure: PyTreeDef  # Of the traced ones, among which there may be a `RowSparse`.
    deferral: Deferral
    capacities: Sequence[int]  # Of the history of each group.


class Program(NamedTuple):
    """It takes the leaves, and then the history and each table of each group."""

    run: Any
    takes: Takes
    donated_histories: Sequence[bool]
    types: Sequence[Group] | None = None  # If it is compiled for those of its groups alone.


class Programs:
    """Those of one function, for one structure of its arguments."""

    def __init__(
        self,
        trace: Callable[[Sequence[Any]], Traced],
        rewriter: Rewriter,
        name: str,
        donated: Sequence[bool],
        in_shardings: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        """`donated` and `in_shardings` have an entry for each leaf. `options` are for `jax.jit`."""
        self._trace, self._rewriter, self._name = trace, rewriter, name
        self._donated, self._in_shardings, self._options = donated, in_shardings, options
        self._programs: dict[Takes, Program] = {}
        # For the groups that were not taken as they were given, what was, by the leaves' shapes.
        self._instead: dict[Takes, dict[Any, Takes]] = {}
        self._call = threading.local()
        self._source = Source()
        self._calls_back = False

    def __call__(self, leaves: Sequence[Any], deferred: Sequence[int] | None = None) -> Any:
        """`deferred` are the positions of the deferred arrays, if those are known."""
        if not is_outermost():
            return self._result(self._program(None).run(*leaves))
        deferred = _deferred_among(leaves) if deferred is None else deferred
        with _Locked(leaves, deferred):
            return self._with_groups_it_wants(self._run, leaves, deferred)

    def trace(self, leaves: Sequence[Any]) -> tuple[Any, Program]:
        """JAX's `Traced`, and the program that it stands for. Nothing is settled or made."""

        def trace(
            program: Program, given: Given, leaves: Sequence[Any], deferred: Sequence[int]
        ) -> Any:
            groups = [self._types(grouping, given, leaves) for grouping in program.takes or ()]
            traced = program.run.trace(*_unwrapped(leaves, deferred), *_flat(groups))
            return traced, program._replace(types=groups)

        if not is_outermost():
            return trace(self._program(None), Given({}, (), []), leaves, ())
        deferred = _deferred_among(leaves)
        with _Locked(leaves, deferred):
            return self._with_groups_it_wants(trace, leaves, deferred)

    def run_compiled(self, program: Program, leaves: Sequence[Any]) -> Any:
        deferred = _deferred_among(leaves)
        with _Locked(leaves, deferred):
            return self._run(program, self._given(leaves, deferred), leaves, deferred)

    def _given(self, leaves: Sequence[Any], deferred: Sequence[int]) -> Given:
        given = Given.among(leaves, deferred)
        groups = [group for group in map(_group_of, given.by_group) if group and group.is_full()]
        if not (groups or self._calls_back):
            return given
        for group in groups:
            for table in group.tables():
                table.settle()
        if self._calls_back:
            self._settle_what_is_kept(given)
        return Given.among(leaves, deferred)

    def _settle_what_is_kept(self, given: Given) -> None:
        """A host callback might read it, and would wait for the program that waits for it."""
        for places, table in given.tables.items():
            if not all(self._donated[position] for _, position in places):
                table.settle()
                table.group.source.note_settling()

    def _with_groups_it_wants(
        self, action: Callable[..., Any], leaves: Sequence[Any], deferred: Sequence[int]
    ) -> Any:
        given = self._given(leaves, deferred)
        takes: Takes
        offered = takes = given.groupings
        if offered in self._instead:
            takes = self._instead[offered].get(_shapes(leaves), offered)
        self._call.under_way, self._call.given = None, given
        try:
            while True:
                try:
                    return action(self._program(takes), given, leaves, deferred)
                except _Wants as wants:
                    (takes,) = wants.args
                    given = self._call.given = Given.among(leaves, deferred)
                    self._instead.setdefault(offered, {})[_shapes(leaves)] = takes
        finally:
            self._call.under_way = self._call.given = None

    def _run(
        self, program: Program, given: Given, leaves: Sequence[Any], deferred: Sequence[int]
    ) -> Any:
        takes = program.takes or ()
        types: Sequence[Group | None] = program.types or [None] * len(takes)
        if program.types is None and takes == given.groupings:  # As from one step to the next.
            matches = given.by_group
        else:
            matches = [given.matching(*pair) for pair in zip(takes, types, strict=True)]
            for places in given.tables.keys() - {x for match in matches for x in match}:
                given.tables[places].settle()
                given.tables[places].group.source.note_settling()
        by_group = zip(takes, matches, types, program.donated_histories, strict=True)
        groups = [self._group(leaves, *x) for x in by_group]
        outputs = program.run(*_unwrapped(leaves, deferred), *_flat(groups))
        self._source.calls += 1
        return self._result(outputs, [_group_of(match) for match in matches])

    def _group(
        self,
        leaves: Sequence[Any],
        grouping: Grouping,
        match: dict[Places, DeferredTable],
        types: Group | None,
        is_donated: bool,
    ) -> Group:
        """All but the members that are among the `leaves`."""
        group, job = _group_of(match), grouping.job
        if len(match) < len(grouping.tables):
            types = types or self._blank_types(grouping, leaves)
        if group is None:
            assert types
            history = operands.blank(job, types.history)
        elif is_donated and len(group.tables()) > len(match):  # The others still need theirs.
            history = jax.tree.map(jnp.copy, group.history)
        else:
            history = group.history
        tables = [
            operands.rest_of(match[places], places)
            if places in match
            else operands.blank(job, types.tables[i], history.clock)  # type: ignore[union-attr]
            for i, places in enumerate(grouping.tables)
        ]
        return Group(history, tables)

    def _blank_types(self, grouping: Grouping, leaves: Sequence[Any]) -> Group:
        return operands.types_for(grouping, leaves, dict(enumerate(self._in_shardings or ())))

    def _types(self, grouping: Grouping, given: Given, leaves: Sequence[Any]) -> Group:
        match = given.matching(grouping, None)
        group = _group_of(match)
        if group is None or len(match) < len(grouping.tables):
            return self._blank_types(grouping, leaves)
        rests = [operands.rest_of(match[places], places) for places in grouping.tables]
        return operands.types_of(Group(group.history, rests))

    def _result(self, outputs: Any, given: Sequence[DeferredGroup | None] = ()) -> Any:
        results, rests, outcome = outputs
        if "out_shardings" in self._options:
            results = outcome.structure.unflatten(jax.tree.leaves(results))
        groupings, kept, steps = outcome.deferral
        if explaining.value:
            return outcome.result.filled(results)
        by_group = zip(groupings, rests, kept, outcome.capacities, strict=True)
        for grouping, rest, number, capacity in by_group:
            group = None if number is None else given[number]
            if group is None:
                room = _room(capacity, steps, given)
                group = DeferredGroup(grouping.job, rest.history, room, self._source)
            else:
                group.history = rest.history  # The one that it had may have been donated.
            operands.defer(grouping, rest, group, results)
        return outcome.result.filled(results)

    def _program(self, takes: Takes) -> Program:
        if takes not in self._programs:
            self._programs[takes] = self._jitted(takes)
        return self._programs[takes]

    def _jitted(self, takes: Takes) -> Program:
        donated, histories = list(self._donated), []
        for grouping in takes or ():
            # A member that is not donated needs all that is stored for its table.
            names = lag.member_names(grouping.job)
            tables = [
                len(x) == len(names) and all(donated[i] for _, i in x) for x in grouping.tables
            ]
            for places, is_donated in zip(grouping.tables, tables, strict=True):
                for _, position in places:
                    donated[position] = is_donated
            histories.append(all(tables))
            donated += [all(tables), *tables]

        def run(*given: Any) -> Any:
            leaves, flat = given[: len(self._donated)], iter(given[len(self._donated) :])
            groups = [Group(next(flat), [next(flat) for _ in x.tables]) for x in takes or ()]
            return self._rewritten(takes, leaves, groups)

        run.__name__ = run.__qualname__ = self._name
        options: dict[str, Any] = self._options | {
            "donate_argnums": [i for i, flag in enumerate(donated) if flag]
        }
        if self._in_shardings is not None:
            spare = [None] * (len(donated) - len(self._donated))
            options["in_shardings"] = (*self._in_shardings, *spare)
        if "out_shardings" in options:
            options["out_shardings"] = options["out_shardings"], None, None
        return Program(jax.jit(run, **options), takes, histories)

    def _rewritten(self, takes: Takes, leaves: Sequence[Any], groups: list[Group]) -> Any:
        """What is traced for a program."""
        under_way = None if takes is None else self._call.under_way
        if under_way is None:
            with self._rewriter.tracing():
                traced = self._trace(leaves)
            names = (eqn.primitive.name for eqn in jaxprs.equations(traced.jaxpr))
            self._calls_back |= not _CALLBACKS.isdisjoint(names)
            options = self._rewriter.options(defers=takes is not None and can_defer())
            rewrite = Rewrite(traced.jaxpr, traced.names, leaves, options, bool(takes))
            under_way = rewrite, traced.result, traced.jaxpr.consts
        rewrite, result, constants = under_way
        if takes is not None:
            self._call.under_way = under_way
            self._check_is_current(takes, constants)

        rewritten = None
        while rewritten is None:
            if takes is not None and rewrite.takes(takes) != takes:
                raise _Wants(rewrite.takes(takes))
            rewritten = rewrite.attempt(leaves, takes or (), groups)
        self._rewriter.report(rewritten)
        results, rests = rewritten.run(leaves, groups)
        capacities = [capacity_of(x.tables[0].rule, x.history) for x in rests]
        outcome = Outcome(result, jax.tree.structure(results), rewritten.deferral, capacities)
        return (
            result.with_only(results) if "out_shardings" in self._options else results,
            rests,
            outcome,
        )

    def _check_is_current(self, takes: tuple[Grouping, ...], constants: Sequence[Any]) -> None:
        """A function that closes over a table which it is also given has settled that table."""
        for constant in constants:
            if isinstance(constant, DeferredArray):
                constant.__jax_array__()
        if self._calls_back:
            self._settle_what_is_kept(self._call.given)
        tables = self._call.given.tables
        gone = [
            places
            for x in takes
            for places in x.tables
            if places in tables and not tables[places].stored
        ]
        if gone:
            raise _Wants(tuple(members.without(takes, gone.__contains__)))


def _room(capacity: int, steps: int | None, given: Sequence[DeferredGroup | None]) -> int:
    """At least so many steps fit into a history that a program returns."""
    if steps is None:
        return lag.MOST_STEPS
    return min([capacity, *(group.room for group in given if group)]) - steps


class _Locked:
    """Checkpointers read from other threads, and reading settles in place."""

    def __init__(self, leaves: Sequence[Any], deferred: Sequence[int]) -> None:
        groups = {table.group for position in deferred if (table := leaves[position].table)}
        self._groups = sorted(groups, key=id)

    def __enter__(self) -> None:
        for group in self._groups:
            group.lock.acquire()

    def __exit__(self, *error: object) -> None:
        for group in self._groups:
            group.lock.release()


def _deferred_among(leaves: Sequence[Any]) -> list[int]:
    return [i for i, leaf in enumerate(leaves) if type(leaf) is DeferredArray]


def _unwrapped(leaves: Sequence[Any], deferred: Sequence[int]) -> Sequence[Any]:
    leaves = list(leaves)
    for position in deferred:
        leaves[position] = leaves[position].stored
    return leaves


def _group_of(match: dict[Places, DeferredTable]) -> DeferredGroup | None:
    return next(iter(match.values())).group if match else None


def _flat(groups: Sequence[Group]) -> list[Any]:
    return [x for group in groups for x in (group.history, *group.tables)]


def _shapes(leaves: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([getattr(leaf, "shape", ()) for leaf in leaves])
