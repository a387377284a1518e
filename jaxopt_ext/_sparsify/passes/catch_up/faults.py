"""What keeps the rows of a table from lagging, so that its step has to be dense."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.analysis.flow import reach
from jaxopt_ext._sparsify.passes.catch_up import editing, writes
from jaxopt_ext._sparsify.passes.catch_up.lag import Visit, seen_from
from jaxopt_ext._sparsify.passes.catch_up.routes import MoveKind, Routes
from jaxopt_ext._sparsify.passes.catch_up.stored import Outcome, StoredTables, steps_on
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step, applies, only_averages, rule_of

_UPDATE_IS_USED = "More is done with the optimizer's update than to scale and apply it."
_AVERAGED_OUTSIDE = "Put jx.averaged directly around the optimizer, inside any chain or wrapper."
_TABLE_IS_CHANGED = "The whole table is changed between two steps of the optimizer."
_PARTED = "The optimizer's state goes on without the table that its step gave."
_RETURNED_TWICE = "The table is returned more often than the optimizer's state."
_SHARED = "Two optimizers step the same table."
_OUT_OF_REACH = "The table is used where the optimizer's state cannot be reached."

_FILLS = (Role.ELEMENTWISE, Role.ARRANGEMENT, Role.CAST)  # What `init` makes a slot by.


class Fault(NamedTuple):
    culprit: Node
    why: str


def find(stored: StoredTables, settled: set[Node]) -> Iterator[tuple[Visit, Fault]]:
    """For each visit that has one, the first. The rows of the writes `settled` do not lag."""
    for visit, inputs, outcome in zip(stored.visits, stored.inputs, stored.outcomes, strict=True):
        can_be_dense = visit.may_leave_rows_behind and visit.result.ids is None
        if can_be_dense and (fault := next(_faults(stored, visit, inputs, outcome, settled), None)):
            yield visit, fault


def _faults(
    stored: StoredTables, visit: Visit, inputs: list[Variable], outcome: Outcome, settled: set[Node]
) -> Iterator[Fault]:
    for node in outcome.other_users:
        yield Fault(node, _AVERAGED_OUTSIDE if only_averages(node) else _UPDATE_IS_USED)
    before = [x for table in inputs for x in stored.up(table)]
    after = list(reach((table for table, _ in outcome.tables), stored.onward))
    for table in dict.fromkeys([*before, *after]):
        yield from (Fault(node, _SHARED) for node in _other_optimizers(stored.routes, visit, table))
    is_parted = _goes_on(stored.routes, visit) and not _goes_on_together(stored, outcome, after)
    if is_parted or _also_goes_on_alone(stored, visit, outcome, after):
        yield _what_parts(stored, visit, after)
    for table in before:
        yield from (Fault(node, _TABLE_IS_CHANGED) for node in _changes(stored, visit, table))
    returned = [table for table in stored.routes.program.outputs if table in after]
    for table in returned:
        if 0 < stored.times_returned(stored.held[table].lag) < len(returned):
            yield Fault(visit.node, _RETURNED_TWICE)
    for table in dict.fromkeys(reach([*before, *after], stored.onward)):
        yield from (Fault(node, _OUT_OF_REACH) for node in _stuck(stored, visit, table, settled))


def _goes_on(routes: Routes, visit: Visit) -> bool:
    """Whether the program returns the state, in any form, or takes another step from it."""

    def later(variable: Variable) -> Iterator[Variable]:
        yield from (move.target for move in routes.out_of[variable])
        for node in routes.users[variable]:
            yield from (x for x in node.outputs if x.aval.dtype == variable.aval.dtype)

    for variable in reach([visit.result.slots["seen_at"]], later):
        is_stepped = any(role(node) == Role.OPTIMIZER for node in routes.users[variable])
        if is_stepped or variable in routes.program.outputs:
            return True
    return False


def _goes_on_together(stored: StoredTables, outcome: Outcome, after: list[Variable]) -> bool:
    routes = stored.routes
    if any(stored.times_returned(lag) for _, lag in outcome.returned_updates):
        return True
    for table in after:
        lag = stored.held[table].lag
        if table in routes.program.outputs and stored.times_returned(lag):
            return True
        state = routes.in_its_place(lag.slots["seen_at"])
        for node in routes.users[table]:
            leaves = (Step.of(node).leaves[i] for i in steps_on(node, table))
            if any(leaf.slots.get("seen_at") in state for leaf in leaves):
                return True
    return False


def _also_goes_on_alone(
    stored: StoredTables, visit: Visit, outcome: Outcome, after: list[Variable]
) -> bool:
    """Whether on any of its routes the state is returned, or stepped, without the table."""
    routes = stored.routes
    lags = [stored.held[table].lag for table in after if table in routes.program.outputs]
    lags += [lag for _, lag in outcome.returned_updates]
    accompanied = {x for lag in lags for x in routes.in_its_place(lag.slots["seen_at"])}
    seen_at = visit.result.slots["seen_at"]
    for state in reach([seen_at], lambda x: (move.target for move in routes.out_of[x])):
        if state in routes.program.outputs and state not in accompanied:
            return True
        steps = (Step.of(node) for node in routes.users[state] if role(node) == Role.OPTIMIZER)
        takers = (x for step in steps for x in step.leaves if x.slots.get("seen_at") is state)
        if any(leaf.param is not None and leaf.param not in after for leaf in takers):
            return True
    return False


def _what_parts(stored: StoredTables, visit: Visit, after: list[Variable]) -> Fault:
    readers = [node for table in after for node in stored.readers(table)]
    whole = [node for node in readers if role(node) != Role.GATHER]
    if whole and whole[0].name != "select_n":
        return Fault(whole[0], _TABLE_IS_CHANGED)
    return Fault(whole[0] if whole else visit.node, _PARTED)


def _changes(stored: StoredTables, visit: Visit, table: Variable) -> Iterator[Node]:
    """What makes `table` from something else than a stored one with this state."""
    routes = stored.routes
    strangers = stored.strangers_into(table)
    yield from (move.node for move in strangers if move.way != MoveKind.ENTRY)
    is_computed = table.maker and not routes.into[table] and role(table.maker) != Role.OPTIMIZER
    if (strangers or is_computed) and not _is_new(routes, visit, table):
        yield table.maker or strangers[0].node


def _is_new(routes: Routes, visit: Visit, table: Variable) -> bool:
    """Whether no step has had a part in it, and the state is made in this program."""
    origins = routes.origins(visit.leaf.slots["seen_at"])
    is_filled = any(x.constant is not None or role(x.maker) in _FILLS for x in origins)
    return is_filled and all(role(node) != Role.OPTIMIZER for node in editing.upstream([table]))


def _other_optimizers(routes: Routes, visit: Visit, table: Variable) -> Iterator[Node]:
    """Those that step `table` too, or have given it, with a state of their own."""
    for node in filter(None, [*routes.users[table], table.maker]):
        rule = rule_of(node)
        if node is visit.node or rule is None or not rule.is_optimizer:
            continue
        if only_averages(visit.node) and not applies(node):  # It passes that one's update on.
            continue
        _, leaves, results = Step.of(node)
        for leaf, result in zip(leaves, results, strict=True):
            is_its_table = table is leaf.param or table is result.out
            if is_its_table and not _share_a_state(routes, visit, Visit(node, leaf, result)):
                yield node


def _share_a_state(routes: Routes, one: Visit, other: Visit) -> bool:
    """Whether one hands its row slots on to the other, or both are given the same."""

    def ends(visit: Visit) -> set[Variable]:
        return {*routes.origins(visit.leaf.slots["seen_at"]), visit.result.slots["seen_at"]}

    return "seen_at" in other.leaf.slots and not ends(one).isdisjoint(ends(other))


def _stuck(
    stored: StoredTables, visit: Visit, table: Variable, settled: set[Node]
) -> Iterator[Node]:
    """The uses of `table` that need its state, and cannot have it."""
    routes, lag = stored.routes, stored.held[table].lag
    uses = [(node, [routes.body_of[node]]) for node in stored.readers(table)]
    uses += [(x.node, editing.bodies_of_source(routes, x)) for x in stored.wires_that_read(table)]
    if table in routes.program.outputs and not stored.times_returned(lag):
        uses.append((visit.node, [routes.program]))
    for node, bodies in uses:
        if not bodies or not all(seen_from(routes, body, table, lag) for body in bodies):
            yield node
    for node in stored.writes(table):
        if node not in settled and not writes.state_to_settle(routes, node, table, lag):
            yield node
