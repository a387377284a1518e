"""Which variables hold a stored table together with its state, and what else is done with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.analysis.flow import reach
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.passes.catch_up.lag import Lag, Visit, is_same, moved
from jaxopt_ext._sparsify.passes.catch_up.routes import (
    IN_PLACE,
    Move,
    MoveKind,
    Routes,
    reads_as_stored,
)
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step, applies


class Held(NamedTuple):
    lag: Lag
    visit: Visit  # From which it was found.


class Outcome(NamedTuple):
    """What becomes of a step's result, each with its lag."""

    tables: list[tuple[Variable, Lag]]
    returned_updates: list[tuple[Variable, Lag]]
    other_users: list[Node]  # Of an update.


class StoredTables:
    def __init__(self, routes: Routes, visits: Sequence[Visit], survey: Survey) -> None:
        self.routes, self.visits = routes, visits
        self.outcomes = [self._outcome(visit) for visit in visits]
        self.inputs = [self._inputs(visit, survey) for visit in visits]
        # One that can also come from elsewhere is no stored table, and nor is what follows it.
        refused: set[Variable] = set()
        while True:
            self.held: dict[Variable, Held] = {}
            self._needed: set[Variable] = set()  # By a step, whatever they come from.
            self._follow(refused)
            mixed = {x for x in self.held.keys() - self._needed if self.strangers_into(x)}
            if not mixed:
                break
            refused |= mixed
        starts = [
            x for visit_inputs in self.inputs for table in visit_inputs for x in self.up(table)
        ]
        for visit, outcome in zip(visits, self.outcomes, strict=True):
            starts += [table for table, _ in outcome.tables if visit.may_leave_rows_behind]
        self.lagging = list(reach(starts, self.onward))

    def _outcome(self, visit: Visit) -> Outcome:
        if applies(visit.node):
            return Outcome([(visit.result.out, visit.after())], [], [])
        routes, outcome = self.routes, Outcome([], [], [])
        waiting, seen = [(visit.result.out, visit.after())], set[Variable]()
        while waiting and visit.result.ids is None:
            update, lag = waiting.pop()
            if update in seen:
                continue
            seen.add(update)
            moves = routes.moves_of_update(update)
            sums = [total for total, x in routes.sums_with(update) if self._is_stepped(x, visit)]
            outcome.tables.extend((total.outputs[0], lag) for total in sums)
            if update in routes.program.outputs:
                outcome.returned_updates.append((update, lag))
            for move in moves:
                later = moved(routes, lag, move)
                if later:
                    waiting.append((move.target, later))
                else:
                    outcome.other_users.append(move.node)
            known = {*sums, *(move.node for move in moves)}
            outcome.other_users.extend(x for x in routes.users[update] if x not in known)
        return outcome

    def _is_stepped(self, table: Variable, visit: Visit) -> bool:
        """An update also makes up for the lag of its own table, so it is right for no other."""
        if visit.leaf.param is None:
            return True
        return not set(self.routes.origins(table)).isdisjoint(self.routes.origins(visit.leaf.param))

    def _inputs(self, visit: Visit, survey: Survey) -> list[Variable]:
        """The tables that it steps. An optimizer need not be given them."""
        leaf = visit.leaf
        if leaf.param is not None or leaf.ids is not None:
            return [leaf.param] if leaf.param else []
        moves = (x for table, _ in self._outcome(visit).tables for x in self.routes.into[table])
        looked_up = [table.variable for table in survey.tables_of(leaf.grad) if table.lookups]
        return [move.source for move in moves] or [x for x in looked_up if x.shape == leaf.shape]

    def _follow(self, refused: set[Variable]) -> None:
        for visit, inputs, outcome in zip(self.visits, self.inputs, self.outcomes, strict=True):
            starts = list(outcome.tables)
            for table in inputs:
                starts += self._before(table, visit.before())
            self._needed.update(table for table, _ in starts)
            waiting = [(table, lag) for table, lag in starts if table not in self.held]
            self.held |= {table: Held(lag, visit) for table, lag in waiting}
            while waiting:
                table, lag = waiting.pop(0)
                for move in self.routes.out_of[table]:
                    is_new = move.target not in self.held and move.target not in refused
                    if is_new and self._passes_on(move) and (own := moved(self.routes, lag, move)):
                        self.held[move.target] = Held(own, visit)
                        waiting.append((move.target, own))

    def _before(self, table: Variable, lag: Lag) -> Iterator[tuple[Variable, Lag]]:
        """It, and what it was before, as far back as its state goes with it."""
        yield table, lag
        for move in self.routes.into[table]:
            leaves_a_loop = move.way == MoveKind.EXIT and role(move.node) == Role.WHILE
            is_only_way = move.way in (*IN_PLACE, MoveKind.ENTRY) or leaves_a_loop
            if is_only_way and (earlier := moved(self.routes, lag, move, forwards=False)):
                yield from self._before(move.source, earlier)

    def _passes_on(self, move: Move) -> bool:
        """Otherwise it is a read. But rows are best read where a `shard_map` has them."""
        enters_a_map = move.way == MoveKind.ENTRY and role(move.node) == Role.SHARD_MAP
        return move.way != MoveKind.SUM and (move.target in self.routes.kept or enters_a_map)

    def is_with_its_state(self, move: Move) -> bool:
        if move.source not in self.held or move.target not in self.held:
            return False
        if move.way in (*IN_PLACE, MoveKind.SUM):
            return True
        lag = moved(self.routes, self.held[move.source].lag, move)
        return lag is not None and is_same(self.routes, lag, self.held[move.target].lag)

    def strangers_into(self, table: Variable) -> list[Move]:
        """The moves by which it may become something that does not go with its state."""
        return [move for move in self.routes.into[table] if not self.is_with_its_state(move)]

    def onward(self, table: Variable) -> Iterator[Variable]:
        moves = (move for move in self.routes.out_of[table] if move.way != MoveKind.SUM)
        return (move.target for move in moves if self.is_with_its_state(move))

    def up(self, table: Variable) -> Iterator[Variable]:
        """It, and the stored tables that it may come from."""

        def sources(x: Variable) -> Iterator[Variable]:
            return (move.source for move in self.routes.into[x] if self.is_with_its_state(move))

        return reach([table], sources)

    def readers(self, table: Variable) -> list[Node]:
        """The users that neither pass it on with its state, nor step it."""
        passing = {x.node for x in self.routes.out_of[table] if self.is_with_its_state(x)}
        users = (node for node in self.routes.users[table] if node not in passing)
        return [node for node in users if not (reads_as_stored(node) or steps_on(node, table))]

    def wires_that_read(self, table: Variable) -> list[Move]:
        """Those that take it into or out of a body, without its state."""
        wires = (
            x
            for x in self.routes.out_of[table]
            if x.way in (MoveKind.ENTRY, MoveKind.REPEAT, MoveKind.EXIT)
        )
        return [move for move in wires if not self.is_with_its_state(move)]

    def writes(self, table: Variable) -> list[Node]:
        moves = (move for move in self.routes.out_of[table] if move.way == MoveKind.WRITE)
        return [move.node for move in moves if self.is_with_its_state(move)]

    def times_returned(self, lag: Lag) -> int:
        """How often the program returns that state."""
        places = self.routes.in_its_place(lag.slots["seen_at"])
        return sum(output in places for output in self.routes.program.outputs)


def steps_on(node: Node, table: Variable) -> list[int]:
    """The leaves of a step that have it as their parameter."""
    leaves = Step.of(node).leaves if role(node) == Role.OPTIMIZER else []
    return [i for i, leaf in enumerate(leaves) if leaf.param is table]
