"""From a program's arguments to the interpreter's values, and from those to its results."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jaxopt_ext._core.graph import Body, Variable
from jaxopt_ext._engine.lag import Group, Grouping, Places
from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._sparsify.analysis.lag import LagPlan, Reach
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.findings import Obstacle
from jaxopt_ext._sparsify.interpret.members import Assembled
from jaxopt_ext._sparsify.interpret.rows import Rows, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout


class Deferral(NamedTuple):
    """The groups among the results of a program."""

    groupings: Sequence[Grouping] = ()
    kept_histories: Sequence[int | None] = ()  # For each, the given group whose history it has.
    steps: int | None = 0  # The most that a history takes. None if the program makes room itself.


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
        # A table that no step wants lags by the caller's choice, and its places stand for that.
        wanted: dict[Grouping, Sequence[Hashable]] = dict(plan.for_program)
        self._origins = [wanted.get(grouping, grouping.tables) for grouping in groupings]
        self.places: dict[Hashable, Places] = {}
        for origins, grouping in zip(self._origins, groupings, strict=True):
            self.places |= zip(origins, grouping.tables, strict=True)
        self.deferral = Deferral()

    def run(
        self, scope: Scope, inputs: Sequence[Any], groups: Sequence[Group]
    ) -> tuple[list[Any], list[Group]]:
        """A group's members stand among the `inputs`, or the results. `groups` hold the rest."""
        program, histories = self._program, [object() for _ in groups]
        values = list(map(_as_value, program.inputs, inputs))
        for grouping, rest, history, origins in zip(
            self._groupings, groups, histories, self._origins, strict=True
        ):
            group = Assembled(grouping.gather(rest, inputs), history, origins)
            for position, given in group.members(grouping, scope.branch).items():
                values[position] = given
        scope.findings.has_lag = bool(groups or self._plan.lagging)
        scope.run(program, zip(program.inputs, values, strict=True))

        held = [scope.member(x) for x in program.outputs]
        defers = self._plan.reach == Reach.CALLS
        groupings = sorted(members.groupings_among(held), key=lambda x: x.tables) if defers else []
        found = [members.taken_as_stored(grouping, held) for grouping in groupings]
        results: list[Any] = [None] * len(held)
        rests = [x.scatter(own.group, results) for x, own in zip(groupings, found, strict=True)]
        deferred = {
            member.version
            for member, x in zip(held, results, strict=True)
            if member and x is not None
        }
        for i, (variable, member) in enumerate(zip(program.outputs, held, strict=True)):
            if member is None:
                results[i] = self._as_result(scope, variable)
            elif results[i] is None:
                read = scope.whole if member.version in deferred else scope.settled
                results[i] = read(variable, None)

        kept = [histories.index(x.history) if x.history in histories else None for x in found]
        steps = None if self._plan.empties_history else self._plan.steps
        self.deferral = Deferral(groupings, kept, steps)
        return results, rests

    def _as_result(self, scope: Scope, variable: Variable) -> Any:
        rows = scope[variable]
        if is_sparse(rows) and rows.is_float:
            sources = [table.variable for table in scope.survey.tables_of(variable)]
            if self._returns_rows or any(x in self._given_as_rows for x in sources):
                first_axis = Layout.of(variable.shape, [0])
                if 0 in rows.layout.axes and (by_first_axis := rows.coarsened(first_axis)):
                    return by_first_axis.to_row_sparse()
                scope.findings.obstacles[None, variable] = Obstacle.NOT_FLAT
        return scope.whole(variable, None)


def _as_value(variable: Variable, x: Any) -> Any:
    if is_row_sparse(x):
        return Rows.from_row_sparse(variable.aval, Layout.of(variable.shape, [0]), x)
    return x
