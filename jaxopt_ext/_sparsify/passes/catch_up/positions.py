"""The pass that makes every use of a stored table see its position."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from jaxopt_ext._core.graph import Body, Node, Variable, Wire
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._engine import sweep
from jaxopt_ext._rules.catch_up import CatchUp, Settle
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.passes.catch_up import editing, faults, writes
from jaxopt_ext._sparsify.passes.catch_up.lag import Lag, Visit, seen_from
from jaxopt_ext._sparsify.passes.catch_up.routes import Move, MoveKind, Routes
from jaxopt_ext._sparsify.passes.catch_up.stored import StoredTables
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step, rule_of

# Of a stored table, its history, and its slots in the order of their names. It is never bound.
position_p = Primitive("position")


class Positions:
    """`culprits` has, for each step that the pass has made dense, what caused that."""

    def __init__(self, program: Body, survey: Survey) -> None:
        self.program, self.survey = program, survey
        self.culprits: dict[Node, Node] = {}
        self.is_changed = False
        self._settled_writes: set[Node] = set()
        self._given_state: set[Variable] = set()  # Tables inside a `shard_map`.

    def run(self) -> None:
        if next(self._visits(), None) is None:
            return
        # Each of these changes moves tables or states, so all is then followed anew.
        changes = self._make_dense, self._settle_before_a_write, self._hand_a_state_to_a_map
        while True:
            stored = StoredTables(Routes(self.program), list(self._visits()), self.survey)
            if not any(change(stored) for change in changes):
                break
            self.is_changed = True
        reads = [_Reads(stored, table) for table in stored.lagging]
        self.is_changed |= any([own.go_through_position() for own in reads])
        for body in editing.bodies(self.program) if self.is_changed else ():
            editing.put_in_order(body)

    def _visits(self) -> Iterator[Visit]:
        for node in self.program.walk():
            rule = rule_of(node)
            is_ours = isinstance(rule, CatchUp | Settle) and rule.inner.moves_idle_rows
            if is_ours and not node.params["call"].batched:
                _, leaves, results = Step.of(node)
                visits = map(partial(Visit, node), leaves, results)
                yield from filter(self._may_be_a_table, visits)

    def _may_be_a_table(self, visit: Visit) -> bool:
        """A long leaf may be looked up by another step, or be idle in it."""
        is_long = exceeds(visit.leaf.slots["seen_at"].size, sweep.SHORT_LEAF)
        if is_long or visit.leaf.ids is not None or self.survey.tables_of(visit.leaf.grad):
            return True
        return bool(visit.leaf.param and self.survey.tables.held_in(visit.leaf.param))

    def _make_dense(self, stored: StoredTables) -> bool:
        by_step: dict[Node, dict[Variable, faults.Fault]] = {}
        for visit, fault in faults.find(stored, self._settled_writes):
            by_step.setdefault(visit.node, {})[visit.result.out] = fault
        for node, by_output in by_step.items():
            culprit, why = next(iter(by_output.values()))
            outputs = [x for x, fault in by_output.items() if fault.why == why]
            (dense,) = editing.make_dense(stored.routes.body_of[node], node, outputs, why)
            self.culprits[dense] = culprit
        return bool(by_step)

    def _settle_before_a_write(self, stored: StoredTables) -> bool:
        for table in stored.lagging:
            lag, visit = stored.held[table]
            for write in stored.writes(table):
                own = writes.state_to_settle(stored.routes, write, table, lag)
                if own and write not in self._settled_writes:
                    self._settled_writes.add(write)
                    writes.settle_before(stored.routes, write, table, own, visit.job)
                    return True
        return False

    def _hand_a_state_to_a_map(self, stored: StoredTables) -> bool:
        """So that a `shard_map` which only reads a table can take the position of its own rows."""
        routes = stored.routes
        for table in stored.lagging:
            for move in stored.wires_that_read(table):
                is_entry = move.way == MoveKind.ENTRY and role(move.node) == Role.SHARD_MAP
                if not is_entry or move.target in self._given_state:
                    continue
                if lag := seen_from(
                    routes, routes.body_of[move.node], table, stored.held[table].lag
                ):
                    self._given_state.add(move.target)
                    _hand_in(move, lag)
                    return True
        return False


class _Reads:
    """Those of one variable. All are found before any is changed."""

    def __init__(self, stored: StoredTables, table: Variable) -> None:
        self.routes, self.table = stored.routes, table
        self.lag, self.visit = stored.held[table]
        self.readers, self.wires = stored.readers(table), stored.wires_that_read(table)
        is_returned = table in self.routes.program.outputs
        self.is_returned_alone = is_returned and not stored.times_returned(self.lag)
        self._positions: dict[Body, Variable] = {}

    def go_through_position(self) -> bool:
        """Returns whether there are any."""
        routes, table = self.routes, self.table
        # Such as the `init` behind a reset of rows: the state that it gives cannot be had earlier.
        is_read = self.readers or self.wires
        earlier = editing.upstream(jax.tree.leaves(self.lag)) if is_read else set()
        for node in self.readers:
            if node not in earlier and (new := self._position(routes.body_of[node], node)):
                editing.substitute(node, {table: new})
        for move in (x for x in self.wires if x.node not in earlier):
            for body in editing.bodies_of_source(routes, move):
                user = move.node if move.way == MoveKind.ENTRY else None
                new = self._position(body, user)
                if new:
                    editing.rewire(move, body, new)
        if self.is_returned_alone and (new := self._position(routes.program, None)):
            editing.substitute_in_outputs(routes.program, None, {table: new})
        return bool(self._positions)

    def _position(self, body: Body, user: Node | None) -> Variable | None:
        """Taken in `body`, before `user` or else at its end."""
        lag = seen_from(self.routes, body, self.table, self.lag)
        if lag and body not in self._positions:
            neighbour = user or (body.nodes[-1] if body.nodes else self.routes.owner_of[body])
            site = replace(neighbour.site, in_library=True)
            inputs = [self.table, lag.history, *jax.tree.leaves(lag.slots)]
            self._positions[body] = Variable(self.table.aval)
            params = {"rule": self.visit.rule.inner}
            node = Node(position_p, params, inputs, [self._positions[body]], site)
            body.nodes.insert(body.nodes.index(user) if user else len(body.nodes), node)
        return self._positions.get(body)


def _hand_in(move: Move, lag: Lag) -> None:
    """Gives a `shard_map` the state of the table that enters by `move`, split as that is."""
    node, table = move.node, move.target
    (body,), specs = node.bodies, list(node.params["in_specs"])
    spec = specs[body.inputs.index(table)]
    given = [(x, spec) for x in lag.slots.values()] + [(lag.history, jax.P()), (lag.clock, jax.P())]
    for variable, like in given:
        aval, own = _shard_like(variable, table, like)
        node.inputs.append(variable)
        body.inputs.append(Variable(aval))
        node.entries.append(Wire(variable, body.inputs[-1]))
        specs.append(own)
    node.params = node.params | {"in_specs": tuple(specs)}


def _shard_like(x: Variable, table: Variable, spec: PartitionSpec) -> tuple[Any, Any]:
    """Its type inside a `shard_map` that gives `table` by `spec`, and its own spec."""
    entries = [spec[a] if a < len(spec) and n != 1 else None for a, n in enumerate(x.shape)]
    shape = tuple(table.shape[a] if entries[a] else n for a, n in enumerate(x.shape))
    sharding = table.aval.sharding.update(spec=jax.P(*[None] * len(shape)))
    aval = table.aval.update(shape=shape, dtype=x.aval.dtype, sharding=sharding, weak_type=False)
    return aval, jax.P(*entries)
