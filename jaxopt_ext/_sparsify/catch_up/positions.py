"""Makes reads of a table see its position, and settles rows before they are written."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from jaxopt_ext._engine.catch_up import sweep
from jaxopt_ext._engine.catch_up.rule import CatchUp, Settle
from jaxopt_ext._mesh import replicate
from jaxopt_ext._rows import exceeds, row_axes
from jaxopt_ext._sparsify.catch_up import editing
from jaxopt_ext._sparsify.catch_up.lag import Lag, Visit, spread
from jaxopt_ext._sparsify.catch_up.tables import Routes, Way
from jaxopt_ext._sparsify.graph import Body, Node, Variable, Wire
from jaxopt_ext._sparsify.layout import Layout
from jaxopt_ext._sparsify.picks import Picks
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.steps import Step, applies, rule_of
from jaxopt_ext._sparsify.survey import Survey
from jaxopt_ext._sparsify.survey.lookups import index_operands

# Of a stored table, its history, and its slots in the order of their names. It is never bound.
position_p = Primitive("position")

_UPDATE_IS_USED = "More is done with the optimizer's update than to scale and apply it."
_TABLE_IS_CHANGED = "The whole table is changed between two steps of the optimizer."
_SHARED = "Two optimizers step the same table."
_OUT_OF_REACH = "The table is used where the optimizer's state cannot be reached."

Fault = tuple[Node, str]  # What keeps a leaf from lagging, and why.


class Positions:
    """One pass over a program. `culprits` has, for each step that it made dense, the cause."""

    def __init__(self, program: Body, survey: Survey) -> None:
        self.program, self.survey = program, survey
        self.culprits: dict[Node, Node] = {}
        self.is_changed = False
        self._settled_writes: set[Node] = set()

    def run(self) -> None:
        if next(self._visits(), None) is None:
            return
        # Each change to the steps moves tables and states, so all is then followed anew.
        while True:
            self._follow()
            if not (self._make_dense() or self._settle_before_a_write() or self._enter_a_map()):
                break
            self.is_changed = True
        for table, lag in self._lags.items():
            if lag and table in self._lagging:
                self._read_through(table, lag)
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

    def _follow(self) -> None:
        """Finds each variable that holds a stored table, its lag, and the visit that it is for."""
        self._routes, self._lags = Routes(self.program), dict[Variable, Lag | None]()
        self._visit_of: dict[Variable, Visit] = {}
        self._lagging: set[Variable] = set()
        self._tables_of: list[tuple[Visit, list[Variable]]] = []
        for visit in self._visits():
            own = []
            ends = [(x, visit.before(), True) for x in self._tables_before(visit)]
            ends += [(x, visit.after(), visit.may_leave_rows_behind) for x in self._after(visit)]
            # What a step gives comes first: a choice between the two belongs to the later.
            for table, lag, lags in reversed(ends):
                found = list(spread(self._routes, self._lags, table, lag))
                self._lagging.update(found if lags else ())
                own += found
            self._visit_of |= dict.fromkeys(own, visit)
            self._tables_of.append((visit, [*own, *(table for table, _, _ in ends)]))

    def _tables_before(self, visit: Visit) -> list[Variable]:
        leaf = visit.leaf
        if leaf.param is not None:
            return [leaf.param]
        if leaf.ids is not None:
            return []
        summed = [table for _, table in self._routes.sums_with(visit.result.out)[0]]
        looked_up = [table.variable for table in self.survey.tables_of(leaf.grad) if table.lookups]
        return summed or [x for x in looked_up if x.shape == leaf.shape]

    def _after(self, visit: Visit) -> list[Variable]:
        if applies(visit.node):
            return [visit.result.out]
        if visit.result.ids is not None:
            return []
        return [total.outputs[0] for total, _ in self._routes.sums_with(visit.result.out)[0]]

    def _make_dense(self) -> bool:
        faults: dict[Node, dict[Variable, Fault]] = {}
        for visit, tables in self._tables_of:
            can_be_dense = visit.may_leave_rows_behind and visit.result.ids is None
            if can_be_dense and (fault := self._fault(visit, tables)):
                faults.setdefault(visit.node, {})[visit.result.out] = fault
        for node, by_output in faults.items():
            culprit, why = fault = next(iter(by_output.values()))
            outputs = [x for x, own in by_output.items() if own[1] == fault[1]]
            (dense,) = editing.make_dense(self._routes.body_of[node], node, outputs, why)
            self.culprits[dense] = culprit
        return bool(faults)

    def _fault(self, visit: Visit, tables: list[Variable]) -> Fault | None:
        routes = self._routes
        if not applies(visit.node) and (others := routes.sums_with(visit.result.out)[1]):
            return others[0], _UPDATE_IS_USED
        for new in self._after(visit):
            if new not in routes.kept and (readers := routes.readers(new)):
                return _whole_reader(readers), _TABLE_IS_CHANGED
        for table in tables:
            if changed := self._changed_by(visit, table):
                return changed, _TABLE_IS_CHANGED
            if other := self._other_optimizer(visit, table):
                return other, _SHARED
            if table in self._lagging and (stuck := self._out_of_reach(table)):
                return stuck, _OUT_OF_REACH
        return None

    def _changed_by(self, visit: Visit, table: Variable) -> Node | None:
        """What makes `table` from something else than a stored one."""
        makers = (x.maker for x in self._routes.origins(table))
        computed = [node for node in makers if node and role(node) != Role.OPTIMIZER]
        return computed[0] if computed and not self._starts_here(visit, computed) else None

    def _other_optimizer(self, visit: Visit, table: Variable) -> Node | None:
        """One that steps `table` too, with a state of its own."""
        routes = self._routes
        for node in filter(None, [*routes.users[table], *(x.maker for x in routes.origins(table))]):
            rule = rule_of(node)
            if node is not visit.node and rule is not None and rule.is_optimizer:
                _, leaves, results = Step.of(node)
                for leaf, result in zip(leaves, results, strict=True):
                    is_its_table = table is leaf.param or result.out in routes.origins(table)
                    if is_its_table and not self._share_a_state(visit, Visit(node, leaf, result)):
                        return node
        return None

    def _share_a_state(self, one: Visit, other: Visit) -> bool:
        """Whether one hands its row slots on to the other, or both are given the same."""
        if "seen_at" not in other.leaf.slots:
            return False

        def ends(visit: Visit) -> set[Variable]:
            return {
                *self._routes.origins(visit.leaf.slots["seen_at"]),
                visit.result.slots["seen_at"],
            }

        return not ends(one).isdisjoint(ends(other))

    def _starts_here(self, visit: Visit, computed: list[Node]) -> bool:
        """Whether they make the first table, and the state is made in this program too."""
        origins = self._routes.origins(visit.leaf.slots["seen_at"])
        are_filled = (x.constant is not None or role(x.maker) in _FILLS for x in origins)
        made = editing.upstream(x for node in computed for x in node.outputs)
        return any(are_filled) and all(role(node) != Role.OPTIMIZER for node in made)

    def _out_of_reach(self, table: Variable) -> Node | None:
        """A use of `table` that needs its state, and cannot have it."""
        routes, lag = self._routes, self._lags[table]
        for node in routes.readers(table):
            if lag is None or self._seen_from(node, lag) is None:
                return node
        for node in self._writes(table):
            own = lag and self._seen_from(node, lag)
            slots = jax.tree.leaves(own.slots) if own else []
            is_here = all(routes.body_of.get(x) is routes.body_of[node] for x in slots)
            if not (own and is_here and _written_rows(node, own)) or node in editing.upstream(
                slots
            ):
                return node
        return None

    def _seen_from(self, node: Node, lag: Lag) -> Lag | None:
        routes = self._routes
        lag = jax.tree.map(lambda x: routes.views(x)[0], lag)
        is_seen = all(routes.sees(routes.body_of[node], x) for x in jax.tree.leaves(lag))
        return lag if is_seen else None

    def _writes(self, table: Variable) -> list[Node]:
        moves = (x for x in self._routes.out_of[table] if x.target in self._routes.kept)
        return [x.node for x in moves if x.way == Way.WRITE and x.node not in self._settled_writes]

    def _settle_before_a_write(self) -> bool:
        for table, lag in self._lags.items():
            for write in self._writes(table) if lag and table in self._lagging else ():
                if lag and not self._out_of_reach(table) and (own := self._seen_from(write, lag)):
                    self._settled_writes.add(write)
                    self._settle(write, table, own)
                    return True
        return False

    def _settle(self, write: Node, table: Variable, lag: Lag) -> None:
        body, job = self._routes.body_of[write], self._visit_of[table].job
        rows = _written_rows(write, lag)
        assert rows is not None

        def settle(table: Array, lag: Lag, indices: list[Array]) -> Any:
            return sweep.settled_rows(job, table, lag.slots, lag.history, lag.clock, rows(indices))

        later = set(body.nodes) - editing.upstream([*write.inputs, *jax.tree.leaves(lag)])
        settled, slots = editing.insert(body, write, settle, table, lag, index_operands(write))
        write.inputs = [settled, *write.inputs[1:]]
        new = {lag.slots[name]: slots[name] for name in slots}
        for node in later:
            editing.substitute(node, new)
        editing.substitute_in_outputs(body, self._routes.owner_of.get(body), new)
        editing.put_in_order(body)

    def _enter_a_map(self) -> bool:
        """A `shard_map` that only reads a table takes its state too, and reads through that."""
        for table, lag in self._lags.items():
            for node in self._routes.readers(table) if lag and table in self._lagging else ():
                if lag and role(node) == Role.SHARD_MAP and (own := self._seen_from(node, lag)):
                    _read_inside(node, table, own, self._visit_of[table].rule.inner)
                    return True
        return False

    def _read_through(self, table: Variable, lag: Lag) -> None:
        positions: dict[Body, Variable] = {}
        readers = self._routes.readers(table)
        # Such as the `init` behind a reset of rows: the state that it gives cannot be had earlier.
        earlier = editing.upstream(jax.tree.leaves(lag)) if readers else set()
        for node in readers:
            body, own = self._routes.body_of[node], self._seen_from(node, lag)
            if own is None or node in earlier:
                continue
            if body not in positions:
                position = _position(table, own, self._visit_of[table].rule.inner, node)
                body.nodes.insert(body.nodes.index(node), position)
                positions[body] = position.outputs[0]
            editing.substitute(node, {table: positions[body]})
            self.is_changed = True


_FILLS = (Role.ELEMENTWISE, Role.ARRANGEMENT, Role.CAST)


def _whole_reader(readers: list[Node]) -> Node:
    return next((node for node in readers if role(node) != Role.GATHER), readers[0])


def _position(table: Variable, lag: Lag, rule: Any, reader: Node) -> Node:
    inputs = [table, lag.history, *jax.tree.leaves(lag.slots)]
    site = replace(reader.site, in_library=True)
    return Node(position_p, {"rule": rule}, inputs, [Variable(table.aval)], site)


def _read_inside(node: Node, table: Variable, lag: Lag, rule: Any) -> None:
    (body,), specs = node.bodies, list(node.params["in_specs"])
    for place in [i for i, x in enumerate(node.inputs) if x is table]:
        inner, spec = body.inputs[place], specs[place]

        def enter(x: Variable, like: Variable = inner, spec: Any = spec) -> Variable:
            aval, own = _shard_like(x, like, spec)
            node.inputs.append(x)
            body.inputs.append(Variable(aval))
            node.entries.append(Wire(x, body.inputs[-1]))
            specs.append(own)
            return body.inputs[-1]

        history = enter(lag.history, spec=jax.P())
        own = Lag(history, None, jax.tree.map(enter, lag.slots))
        position = _position(inner, own, rule, reader=body.nodes[0])
        for reader in body.nodes:
            editing.substitute(reader, {inner: position.outputs[0]})
        body.nodes.insert(0, position)
    node.params = node.params | {"in_specs": tuple(specs)}


def _shard_like(x: Variable, table: Variable, spec: Any) -> tuple[Any, Any]:
    """Its type inside a `shard_map` that gives `table` by `spec`, and its own spec."""
    entries = [spec[a] if a < len(spec) and n != 1 else None for a, n in enumerate(x.shape)]
    shape = tuple(table.shape[a] if entries[a] else n for a, n in enumerate(x.shape))
    sharding = table.aval.sharding.update(spec=jax.P(*[None] * len(shape)))
    aval = table.aval.update(shape=shape, dtype=x.aval.dtype, sharding=sharding, weak_type=False)
    return aval, jax.P(*entries)


def _written_rows(write: Node, lag: Lag) -> Callable[[list[Array]], Array] | None:
    """From the indices of a write, the rows of the state that it touches. None if they are all."""
    describe = known(write).picks
    assert describe
    picks: Picks = describe(write)
    rows = Layout.of(picks.shape, range(row_axes(lag.slots["seen_at"].shape)))
    if not set(picks.indexed) & set(rows.axes):
        return None

    def ids(indices: list[Array]) -> Array:
        return picks.ids(rows, *picks.starts(replicate([jnp.asarray(x) for x in indices])))

    return ids
