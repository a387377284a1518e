"""Runs a program: binds its arguments, hands each operation to a handler, and returns its results.

The docstring of this package explains the method.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.sharding import mesh_of, typed_like
from jaxopt_ext._engine.lag import Group, Grouping, Places
from jaxopt_ext._row_sparse import RowSparse
from jaxopt_ext._sparsify.analysis.lag import LagPlan, Reach
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.findings import Obstacle
from jaxopt_ext._sparsify.interpret.handlers import (
    arithmetic,
    branches,
    collectives,
    lazy,
    lookups,
    loops,
    moves,
    optimizers,
    reductions,
)
from jaxopt_ext._sparsify.interpret.members import Member, TrackedGroup
from jaxopt_ext._sparsify.interpret.rows import Results, Rows, Value, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Role, known
from jaxopt_ext._sparsify.primitives.layout import Layout

# A handler returns a value for each result, or None to have the operation run on dense operands.
HANDLERS: dict[Role, Callable[[Scope, Node], Results | None]] = {
    Role.ELEMENTWISE: arithmetic.elementwise,
    Role.SUM: arithmetic.add,
    Role.CAST: arithmetic.cast,
    Role.IDENTITY: arithmetic.identity,
    Role.ARRANGEMENT: arithmetic.by_rows,
    Role.ALONG: arithmetic.by_rows,
    Role.RESHAPE: moves.reshape,
    Role.CUT: moves.cut,
    Role.JOIN: moves.join,
    Role.REDUCTION: reductions.reduce,
    Role.PRODUCT: reductions.product,
    Role.GATHER: lookups.gather,
    Role.SCATTER: lookups.scatter,
    Role.OPTIMIZER: optimizers.step,
    Role.HOLD: optimizers.hold,
    Role.LISTED_ROWS: lazy.on_listed_rows,
    Role.LISTED_MASK: lazy.is_listed,
    Role.CHECKPOINT: branches.checkpoint,
    Role.BRANCHES: branches.cond,
    Role.SCAN: loops.scan,
    Role.WHILE: loops.while_loop,
    Role.SHARD_MAP: collectives.shard_map,
    Role.PSUM: collectives.psum,
    Role.ROW_AWARE: collectives.row_aware,
}


def evaluate(scope: Scope, node: Node) -> None:
    """Interprets one operation, and stores its results in `scope`."""
    # Without the names, a `sparsify` around this one does not take our code for a derivative.
    with node.site.restored(with_names=False):
        results = _run_handler(scope, node)
        operands = [scope.whole(x, node) for x in node.inputs] if results is None else []
    if results is None:
        with node.site.restored():
            results = node.bind(operands)
    for variable, value in zip(node.outputs, results, strict=True):
        if variable in scope.survey.empty:
            value = Rows.empty(variable.aval, Layout.of(variable.shape, [0]))
        table = scope.survey.gradients.get(variable)
        if table and table.is_rejected:
            value = scope.dense(value, variable, node)
        scope[variable] = value


def _run_handler(scope: Scope, node: Node) -> Results | None:
    # An operation with an unknown parameter has no role, so no handler has to check for one.
    handler = HANDLERS.get(known(node).role)
    if handler is None or (node.bodies and not scope.needs_rewriting(node)):
        return None
    results = handler(scope, node)
    if results is None:
        return None
    return [_with_type_of(*pair) for pair in zip(node.outputs, results, strict=True)]


def _with_type_of(variable: Variable, value: Value) -> Value:
    """Returns `value` with the type of `variable`, and with no more ids than it has rows."""
    aval = variable.aval
    if isinstance(value, Rows):
        rows = (value if value.aval == aval else replace(value, aval=aval)).capped()
        return value if rows is value else rows.with_weighted(value.weighted, value.drift)
    if isinstance(value, Member) or not isinstance(aval, jax.core.ShapedArray):
        return value
    array, cast = value, lax.convert_element_type_p
    if jax.typeof(array).weak_type != aval.weak_type:
        with jax.sharding.use_abstract_mesh(mesh_of(array)):  # It may be leaving `auto_axes`.
            array = cast.bind(array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)
    return typed_like(array, aval)


class Deferral(NamedTuple):
    """Describes the groups of lagging tables among the results of a program."""

    groupings: Sequence[Grouping] = ()
    # For each of them, the index of the argument group whose history it still has, if any.
    kept_histories: Sequence[int | None] = ()
    # The most steps that one call adds to a history. None if the program makes room itself.
    steps: int | None = 0


class Boundary:
    """Converts a program's arguments to the interpreter's values, and those to its results."""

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
        # A table's origin is the step that wants it to lag. If none does, it lags only because the
        # caller passed it that way, and its places among the arguments serve as its origin.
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

        The members of a group are among the `inputs`, or the results. The `Group` holds the rest.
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
