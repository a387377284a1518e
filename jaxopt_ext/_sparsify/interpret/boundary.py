"""Converts a program's arguments to the interpreter's values, and those to its results."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxopt_ext._core.graph import Body, Variable
from jaxopt_ext._engine.lag import Group, Grouping, Places
from jaxopt_ext._row_sparse import RowSparse
from jaxopt_ext._sparsify.analysis.lag import LagPlan, Reach
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.findings import Obstacle
from jaxopt_ext._sparsify.interpret.members import TrackedGroup
from jaxopt_ext._sparsify.interpret.rows import Rows, Value, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout


class Deferral(NamedTuple):
    """Describes the groups of lagging tables among the results of a program."""

    groupings: Sequence[Grouping] = ()
    # For each of them, the index of the argument group whose history it still has, if any.
    kept_histories: Sequence[int | None] = ()
    # The most steps that one call adds to a history. None if the program itself empties full ones.
    steps: int | None = 0


class Boundary:
    def __init__(
        self,
        program: Body,
        plan: LagPlan,
        groupings: Sequence[Grouping],
        given_as_rows: Sequence[Variable],
        returns_rows: bool,
    ) -> None:
        self._program, self._plan, self._groupings = program, plan, groupings
        self._given_as_rows, self._returns_rows = given_as_rows, returns_rows
        # A table's *origin* is the key under which the rewrite keeps track of it while it lags.
        # That is the optimizer's step that the plan chose for it. A table that only came in as a
        # deferred array has no such step, so its key is its positions among the arguments.
        wanted: dict[Grouping, Sequence[Hashable]] = dict(plan.for_program)
        self._origins = [wanted.get(grouping, grouping.tables) for grouping in groupings]
        self.places: dict[Hashable, Places] = {}
        for origins, grouping in zip(self._origins, groupings, strict=True):
            self.places |= zip(origins, grouping.tables, strict=True)
        self.deferral = Deferral()

    def run(
        self, scope: Scope, inputs: Sequence[Array | RowSparse], groups: Sequence[Group]
    ) -> tuple[list[Array | RowSparse], list[Group]]:
        """Returns the results of the program, and the groups that lag among them.

        The stored tables and slots of a group are passed among the `inputs`, and returned among the
        results. The `Group` beside them holds only their bookkeeping, such as the history.
        """
        program, history_ids = self._program, [object() for _ in groups]
        values = list(map(_as_value, program.inputs, inputs))
        given = zip(self._groupings, groups, history_ids, self._origins, strict=True)
        for grouping, rest, history_id, origins in given:
            group = TrackedGroup(grouping.gather(rest, inputs), history_id, origins)
            for position, member in group.members(grouping, scope.branch).items():
                values[position] = member
        scope.findings.has_lag = bool(groups or self._plan.lagging)
        scope.run(program, zip(program.inputs, values, strict=True))
        return self._results(scope, history_ids)

    def _results(
        self, scope: Scope, history_ids: list[object]
    ) -> tuple[list[Array | RowSparse], list[Group]]:
        outputs = self._program.outputs
        held = [scope.member(x) for x in outputs]
        may_defer = self._plan.reach == Reach.CALLS
        groupings = members.groupings_among(held) if may_defer else []
        groupings.sort(key=lambda grouping: grouping.tables)
        groups = [members.as_stored(grouping, held) for grouping in groupings]
        results: list[Any] = [None] * len(outputs)
        rests = [x.scatter(own.group, results) for x, own in zip(groupings, groups, strict=True)]

        pairs = zip(held, results, strict=True)
        deferred = {member.version for member, result in pairs if member and result is not None}
        for i, (variable, member) in enumerate(zip(outputs, held, strict=True)):
            if member is None:
                results[i] = self._as_result(scope, variable)
            elif results[i] is None:
                # A table that is also returned as it is stored must not be settled in place.
                read = scope.whole if member.version in deferred else scope.settled
                results[i] = read(variable, None)

        indices = {history_id: i for i, history_id in enumerate(history_ids)}
        steps = None if self._plan.empties_history else self._plan.steps
        self.deferral = Deferral(groupings, [indices.get(x.history_id) for x in groups], steps)
        return results, rests

    def _as_result(self, scope: Scope, variable: Variable) -> Array | RowSparse:
        """Returns a gradient as a `RowSparse` if the caller expects one, and else an array."""
        rows = scope.rows(variable)
        if is_sparse(rows) and rows.is_float:
            sources = [table.variable for table in scope.survey.tables_of(variable)]
            if self._returns_rows or any(x in self._given_as_rows for x in sources):
                first_axis = Layout.of(variable.shape, [0])
                if 0 in rows.layout.axes and (by_first_axis := rows.coarsened(first_axis)):
                    return by_first_axis.to_row_sparse()
                scope.findings.obstacles[None, variable] = Obstacle.NOT_FLAT
        return scope.whole(variable, None)


def _as_value(variable: Variable, argument: Array | RowSparse) -> Value:
    if isinstance(argument, RowSparse):
        return Rows.from_row_sparse(variable.aval, Layout.of(variable.shape, [0]), argument)
    return argument
