"""The values of one body while it is interpreted, and the steps that all handlers share."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.graph_builder import in_place_of
from jaxopt_ext._core.markers import mark
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Stored
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.lag import LagPlan
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.interpret.findings import Findings, Pass, WholeUse
from jaxopt_ext._sparsify.interpret.members import Member, Version
from jaxopt_ext._sparsify.interpret.rows import Rows, Value, is_sparse
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.values import Zero


@dataclass
class Scope:
    survey: Survey
    findings: Findings
    plan: LagPlan
    evaluate: Callable[[Scope, Node], None]
    tags_tables: bool = False  # For `explain`, with a mark whose note is the `Table`.
    outer: Scope | None = None
    notes_reads: bool = True
    values: dict[Variable, Any] = field(default_factory=dict)
    zeros: set[Variable] = field(default_factory=set)  # Inputs that a handler has made zero.
    # Each sum that was written in place, and the table that it was written into.
    written: MutableMapping[Variable, Variable] = field(default_factory=dict)
    # What has been read from each table, and so must come before a write to it.
    reads: dict[Variable, list[Array]] = field(default_factory=dict)
    known_rows: MutableMapping[Any, tuple[Array, Array]] = field(default_factory=dict)
    # A member whose value has not changed, though the rest of its table was written to.
    successors: MutableMapping[tuple[Version, str], Member] = field(default_factory=dict)
    settlings: dict[Version, Stored] = field(default_factory=dict)
    branch: object = None  # Stands for the innermost branch around this body.

    def nested(self) -> Scope:
        """For a body that is traced on its own. It sees outer values by closure."""
        return replace(
            self,
            outer=self,
            values={},
            zeros=set(self.zeros),
            written=ChainMap({}, self.written),
            reads={},
            known_rows=ChainMap({}, self.known_rows),
            successors=ChainMap({}, self.successors),
            settlings={},
        )

    def unnoted(self) -> Scope:
        """This scope, for a read that its caller notes."""
        return replace(self, notes_reads=False, known_rows={})

    def __getitem__(self, variable: Variable) -> Any:
        """Its rows, or else an array. What is stored for a member is had only by `member`."""
        value = self._held(variable)
        return self.dense(value, variable, None) if isinstance(value, Member) else value

    def _held(self, variable: Variable) -> Any:
        if variable not in self.values:
            if variable.constant is not None:
                self[variable] = variable.constant
            else:
                assert self.outer is not None
                value = self.outer._held(variable)
                is_rows = isinstance(value, Rows)
                # A copy, or `merge` would leave this body's tracers outside it.
                self.values[variable] = value.copy() if is_rows else value
        return self.values[variable]

    def __setitem__(self, variable: Variable, value: Any) -> None:
        if is_sparse(value):
            self.findings.sparse.add(variable)
        table = self.survey.tables.by_variable.get(variable) if self.tags_tables else None
        if table and isinstance(value, Array | np.ndarray):
            value = mark(jnp.asarray(value), table)
        elif table and isinstance(value, Member):
            value = value.with_stored(mark(value.stored, table))
        self.values[variable] = value

    def run(self, body: Body, inputs: Iterable[tuple[Variable, Value]] = ()) -> list[Any]:
        for variable, value in inputs:
            self[variable] = value
        for node in body.nodes:
            self.evaluate(self, node)
        return [self.member(x) or self._held(x) for x in body.outputs]

    def expand(self, node: Node, fn: Callable[..., Any], *operands: Variable) -> list[Any]:
        """Interprets `fn(*operands)` in the place of `node`."""
        jaxpr = jax.make_jaxpr(fn)(*(x.aval for x in operands))
        return self.run(in_place_of(node, jaxpr, list(operands)))

    def whole(self, variable: Variable, user: Node | None) -> Any:
        return self.dense(self._held(variable), variable, user)

    def dense(self, value: Value, variable: Variable, user: Node | None) -> Any:
        """The only way from rows to an array. If the mark outlives dead code, it is reported."""
        if isinstance(value, Member):
            member = self.latest(value).on_mesh_of(variable.aval)
            return typed_like(self._read_whole(member, user), variable.aval)
        if not isinstance(value, Rows):
            return value
        note = object()
        self.findings.whole_uses[note] = WholeUse(variable, user)
        tags = self.survey.tables_of(variable) if self.tags_tables else []
        return reduce(mark, [note, *tags], value.todense())

    def member(self, variable: Variable) -> Member | None:
        value = None if variable.constant is not None else self._held(variable)
        return self.latest(value).on_mesh_of(variable.aval) if isinstance(value, Member) else None

    def latest(self, member: Member) -> Member:
        while (member.version, member.name) in self.successors:
            member = self.successors[member.version, member.name]
        return member

    def settled(self, variable: Variable, user: Node | None) -> Any:
        """As `whole`, where a member's table lags no longer, and so can be written in place."""
        member = self.member(variable)
        if member is None:
            return self.whole(variable, user)
        return typed_like(self.settled_member(member, user), variable.aval)

    def settled_member(self, member: Member, user: Node | None) -> Array:
        if member.version not in self.settlings:
            self.settlings[member.version] = lag.settled(member.table, member.history)
        array = self.settlings[member.version].members[member.name]
        return self._noted_pass(array, member, user, settles=True)

    def _read_whole(self, member: Member, user: Node | None) -> Array:
        reading = member.reading
        if reading is None:
            return member.stored
        return self._noted_pass(reading.position(member.stored), member, user, settles=False)

    def _noted_pass(self, array: Array, member: Member, user: Node | None, settles: bool) -> Array:
        """As for rows, it counts only if the mark outlives dead code."""
        is_rare = member.version.branch is not self.branch and role(user) != Role.OPTIMIZER
        note = object()
        self.findings.passes[note] = Pass(member.version.origin, user, settles, is_rare)
        return mark(array, note)

    def holds_rows(self, variables: Iterable[Variable]) -> bool:
        return any(x.constant is None and isinstance(self._held(x), Rows) for x in variables)

    def concerns(self, node: Node) -> bool:
        """Whether the bodies of `node` have anything to rewrite."""
        inside = (inner for body in node.bodies for inner in body.walk())
        if self.holds_rows(node.inputs) or any(map(self.member, node.inputs)):
            return True
        return any(map(self.survey.involves, (node, *inside)))

    def is_zero(self, variable: Variable) -> bool:
        return variable in self.zeros or facts.is_zero(variable)

    def is_stored(self, variable: Variable) -> bool:
        return facts.storage(variable) in self.written or facts.is_stored(variable)

    def exact(self, variable: Variable, user: Node) -> Rows | None:
        """Its rows, if its fill is zero. In the backward pass, a fill counts as zero."""
        rows = self._held(variable)
        if not isinstance(rows, Rows) or not rows.is_float:
            return None
        if rows.zero == Zero.EXPECTED and user.site.backward:
            return Rows.of(rows.aval, rows.layout, rows.ids, rows.values, rows.order)
        return rows if rows.zero == Zero.EXACT else None

    def note_read(self, table: Variable, result: Array) -> Array:
        """`result`, noted as read from `table`, and kept from being read again at each use."""
        if self.notes_reads and self.is_stored(table) and result.size:
            result = lax.optimization_barrier(result)
            self.reads.setdefault(facts.storage(table), []).append(result)
        return result

    def note_reads_inside(self, node: Node, inner: Sequence[Scope], results: list[Value]) -> None:
        """A body has read its tables by the time that it gives a result."""
        plain = [x for x in results if not isinstance(x, Member)]
        arrays = [x.values if isinstance(x, Rows) else x for x in plain]
        floats = [x for x in arrays if x.size and jnp.issubdtype(x.dtype, jnp.floating)]
        outside = {wire.target: wire.source for wire in reversed(node.entries)}
        given = {facts.storage(x) for x in node.inputs}
        for table in dict.fromkeys(table for scope in inner for table in scope.reads):
            table = facts.storage(outside.get(table, table))
            small = [x for x in floats if exceeds(table.size, x.size)]
            if small and table in given:
                self.note_read(table, small[0])

    def after_reads(self, table: Variable, ids: Array) -> Array:
        return indexing.after(ids, self.reads.get(facts.storage(table), ()))
