"""The values of one body while it is interpreted, and the ways in which handlers read them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Body, Node, Variable, fold
from jaxopt_ext._core.graph_builder import in_place_of
from jaxopt_ext._core.markers import mark
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Stored
from jaxopt_ext._exchange.collectives import Route
from jaxopt_ext._kernels import shortcuts
from jaxopt_ext._sparsify.analysis import aliases, ranges
from jaxopt_ext._sparsify.analysis.lag import LagPlan
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.analysis.survey.tables import is_large
from jaxopt_ext._sparsify.analysis.whole_reads import summaries_of, unmoved
from jaxopt_ext._sparsify.interpret.findings import Findings, Pass, PassKind, WholeUse
from jaxopt_ext._sparsify.interpret.members import Member, Version
from jaxopt_ext._sparsify.interpret.rows import Results, Rows, Value, is_sparse
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, role
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


class Layer(NamedTuple):
    """`stack[number]`, which is what one iteration of a `scan` over `stack` is given."""

    stack: Variable
    number: Array


@dataclass
class Scope:
    """Maps the variables of one body to their values.

    A handler asks for an operand with `rows` or `member`, which give None if it is held otherwise,
    or with `whole`, which always gives an array and records what that cost.
    """

    survey: Survey
    findings: Findings
    plan: LagPlan
    evaluate: Callable[[Scope, Node], None]
    routes: Mapping[Node, Route]  # The lookups in split tables, and their transposes.
    on_host: Collection[Variable]  # The arguments that `offload/` will keep on the host.
    tags_tables: bool = False  # For `explain`, each table's arrays get a mark that names it.
    outer: Scope | None = None
    records_reads: bool = True
    values: dict[Variable, Value] = field(default_factory=dict)
    # The variables that the rewrite has replaced by zeros. A loop's running sum of gradients is
    # one: each iteration starts from zero, and the rows of all iterations are joined afterwards.
    zeros: set[Variable] = field(default_factory=set)
    # The inputs of a scan's body that are looked up. Their rows are read straight from the stack.
    layers: MutableMapping[Variable, Layer] = field(default_factory=dict)
    # Maps each result of `table + update` that was computed in place to that table.
    written: MutableMapping[Variable, Variable] = field(default_factory=dict)
    # One element of each read of each table. A write to the table has to depend on all of them,
    # or XLA copies the table (see `after_reads`).
    reads: dict[Variable, list[Array]] = field(default_factory=dict)
    # Maps a variable, a layout and `id(ids)` to those ids and the rows that were computed at them.
    row_cache: MutableMapping[tuple[Variable, Layout, int], tuple[Array, Array]] = field(
        default_factory=dict
    )
    # The arrays of the batch that every device has been sent, for bags in a split table.
    replicated: MutableMapping[Variable, Array] = field(default_factory=dict)
    # Writing to one member of a table changes how the others are stored. This has their new form.
    successors: MutableMapping[tuple[Version, str], Member] = field(default_factory=dict)
    settled_tables: dict[Version, Stored] = field(default_factory=dict)
    overwritten: set[Version] = field(default_factory=set)  # By a step, in place.
    made_dense: dict[Variable, Array] = field(default_factory=dict)
    # Identifies the innermost branch around this body. If a table comes from outside that branch,
    # a pass over it in here costs time only when the branch is taken.
    branch: object = None

    def nested(self) -> Scope:
        """Returns a scope for a body that is traced on its own, and closes over these values."""
        return replace(
            self,
            outer=self,
            values={},
            zeros=set(self.zeros),
            layers=ChainMap({}, self.layers),
            written=ChainMap({}, self.written),
            reads={},
            row_cache=ChainMap({}, self.row_cache),
            replicated=ChainMap({}, self.replicated),
            successors=ChainMap({}, self.successors),
            settled_tables={},
            overwritten=set(self.overwritten),
            made_dense={},
        )

    def run(self, body: Body, inputs: Iterable[tuple[Variable, Value]] = ()) -> list[Value]:
        for variable, value in inputs:
            self[variable] = value
        for node in body.nodes:
            self.evaluate(self, node)
        return [self.member(x) or self._held(x) for x in body.outputs]

    def expand(self, node: Node, fn: Callable[..., Array], *operands: Variable) -> list[Value]:
        """Interprets `fn(*operands)` in the place of `node`."""
        jaxpr = jax.make_jaxpr(fn)(*(x.aval for x in operands))
        return self.run(in_place_of(node, jaxpr, list(operands)))

    def needs_rewriting(self, node: Node) -> bool:
        """Returns whether there is anything to rewrite in the bodies of `node`."""
        if self.holds_rows(node.inputs) or any(map(self.member, node.inputs)):
            return True
        inside = (inner for body in node.bodies for inner in body.walk())
        return any(map(self.survey.involves, (node, *inside)))

    def __setitem__(self, variable: Variable, value: Value) -> None:
        if is_sparse(value):
            self.findings.sparse.add(variable)
        table = self.survey.tables.by_variable.get(variable) if self.tags_tables else None
        if table and isinstance(value, Array | np.ndarray):
            value = mark(jnp.asarray(value), table)
        elif table and isinstance(value, Member):
            value = value.with_stored(mark(value.stored, table))
        self.values[variable] = value

    def __getitem__(self, variable: Variable) -> Array | Rows:
        return self.rows(variable) or self.whole(variable, None)

    def _held(self, variable: Variable) -> Value:
        if variable not in self.values:
            if variable.constant is not None:
                # It stays a literal or a NumPy array, which every primitive takes for an array.
                self[variable] = cast(Array, variable.constant)
            else:
                assert self.outer is not None
                value = self.outer._held(variable)
                # `Rows.merge` works in place, and would leak this body's tracers into the original.
                self.values[variable] = value.copy() if isinstance(value, Rows) else value
        return self.values[variable]

    def rows(self, variable: Variable) -> Rows | None:
        value = None if variable.constant is not None else self._held(variable)
        return value if isinstance(value, Rows) else None

    def holds_rows(self, variables: Iterable[Variable]) -> bool:
        return any(map(self.rows, variables))

    def row_operands(self, node: Node) -> dict[int, Rows]:
        """Returns the operands of `node` that are held as rows, by position."""
        return {i: rows for i, x in enumerate(node.inputs) if (rows := self.rows(x))}

    def rows_among_zeros(self, variable: Variable, user: Node) -> Rows | None:
        """Returns the variable's rows if they are floats and all other rows are exactly zero."""
        rows = self.rows(variable)
        if rows is None or not rows.is_float:
            return None
        # In the backward pass, a row that is not looked up is defined to have a gradient of zero.
        if rows.zero == Zero.EXPECTED and user.site.backward:
            return Rows.of(rows.aval, rows.layout, rows.ids, rows.values, rows.order)
        return rows if rows.zero == Zero.EXACT else None

    def member(self, variable: Variable) -> Member | None:
        value = None if variable.constant is not None else self._held(variable)
        return self.latest(value).on_mesh_of(variable.aval) if isinstance(value, Member) else None

    def latest(self, member: Member) -> Member:
        """Returns `member` as it is stored after the writes to other members of its table."""
        while (member.version, member.name) in self.successors:
            member = self.successors[member.version, member.name]
        return member

    def whole(self, variable: Variable, user: Node | None) -> Array:
        """Returns the variable's dense value, which `user` needs. A constant stays as it is."""
        return self.dense(self._held(variable), variable, user)

    def array(self, variable: Variable, user: Node | None = None) -> Array:
        """Returns `whole` as a JAX array, even for a constant."""
        return jnp.asarray(self.whole(variable, user))

    def dense(self, value: Value, variable: Variable, user: Node | None) -> Array:
        """Materializes `value`, with a mark by which the audit tells whether that is dead code."""
        if isinstance(value, Member):
            member = self.latest(value).on_mesh_of(variable.aval)
            array, reading = member.stored, member.reading
            if reading:
                array = self.marked_pass(reading.position(array), member, user, PassKind.READS)
            self.reads.setdefault(aliases.storage(variable), [])  # For `record_reads_inside`.
            return typed_like(array, variable.aval)
        if not isinstance(value, Rows):
            return value
        is_fused = role(user) in POINTWISE and user is not variable.maker
        array = self._as_written(variable) if is_fused else value.todense()
        return self.marked_dense(array, WholeUse(variable, user))

    def marked_dense(self, array: Array, use: WholeUse) -> Array:
        """Marks a dense array that holds the rows of `use.variable`."""
        note = object()
        self.findings.whole_uses[note] = use
        tags = self.survey.tables_of(use.variable) if self.tags_tables else []
        return reduce(mark, [note, *tags], array)

    def _as_written(self, variable: Variable) -> Array:
        """Makes a gradient dense first, and then computes `variable` from it as the user wrote.

        Stock Adam needs both `0.1 * grad` and `0.001 * grad**2` whole. Made from their own rows,
        they would be two stored arrays. This way there is one, and XLA fuses the rest.
        """

        def sparse_operands(variable: Variable) -> list[Variable]:
            node = variable.maker
            if role(node) not in POINTWISE or not node or node.site.differentiated:
                return []
            arrays = [x for x in node.inputs if not aliases.scalar_behind(x)]
            return arrays if all(map(self.rows, arrays)) else []

        def compute(variable: Variable, arrays: list[Array]) -> Array:
            node, rows = variable.maker, self.rows(variable)
            if not (node and arrays):
                assert rows
                return rows.todense()
            dense = dict(zip(sparse_operands(variable), arrays, strict=True))
            operands = [dense[x] if x in dense else self.whole(x, node) for x in node.inputs]
            return node.bind(operands)[node.outputs.index(variable)]

        return fold(variable, sparse_operands, compute, self.made_dense)

    def settled(self, variable: Variable, user: Node | None) -> Array:
        """Returns the dense value as `whole` does, but settles a lagging table in place."""
        member = self.member(variable)
        if member is None:
            return self.whole(variable, user)
        return typed_like(self.settled_member(member, user), variable.aval)

    def settled_member(self, member: Member, user: Node | None) -> Array:
        if member.version not in self.settled_tables:
            self.settled_tables[member.version] = lag.settled(member.table, member.history)
        array = self.settled_tables[member.version].members[member.name]
        return self.marked_pass(array, member, user, PassKind.SETTLES)

    def marked_pass(self, array: Array, member: Member, user: Node | None, kind: PassKind) -> Array:
        """Marks the result of a pass over `member`, so that the audit reports it if it is used."""
        is_rare = member.version.branch is not self.branch and role(user) != Role.OPTIMIZER
        is_late = member.version in self.overwritten
        note = object()
        self.findings.passes[note] = Pass(member.version.origin, user, kind, is_rare, is_late)
        return mark(array, note)

    def marked_read(self, array: Array, use: WholeUse) -> Array:
        """Marks a plain array that is read whole, unless that may not happen in every step."""
        is_in_branch = self.branch is not None and not (use.user and use.user.site.differentiated)
        is_after_loop = role(unmoved(use.variable).maker) in (Role.SCAN, Role.WHILE)
        if is_in_branch or is_after_loop:
            return array
        note = object()
        self.findings.plain_reads[note] = use
        return mark(jnp.asarray(array), note)

    def is_zero(self, variable: Variable) -> bool:
        return variable in self.zeros or ranges.is_zero(variable)

    def is_stored(self, variable: Variable) -> bool:
        """Returns whether the variable is in memory anyway, and not fused into its users."""
        return aliases.storage(variable) in self.written or aliases.is_stored(variable)

    def record_read(self, table: Variable, result: Array) -> Array:
        """Records that `result` was read from `table`, and returns it for the caller to use."""
        if self.records_reads and self.is_stored(table) and result.size:
            # Otherwise XLA may repeat the read in a later fusion, after the table's write.
            result, first = shortcuts.with_first_element(lax.optimization_barrier(result))
            self.reads.setdefault(aliases.storage(table), []).append(first)
        return result

    def record_reads_inside(self, node: Node, inner: Sequence[Scope], results: Results) -> None:
        """Records the reads in the bodies of `node`.

        What a body read is out of reach here. A write that waits for any result of `node` waits for
        those reads too, so a small result is recorded in their place.
        """
        arrays = [
            x.values if isinstance(x, Rows) else x for x in results if not isinstance(x, Member)
        ]
        floats = [x for x in arrays if x.size and jnp.issubdtype(x.dtype, jnp.floating)]
        outside = {wire.target: wire.source for wire in reversed(node.entries)}
        given = {aliases.storage(x) for x in node.inputs}
        for table in dict.fromkeys(table for scope in inner for table in scope.reads):
            table = aliases.storage(outside.get(table, table))
            small = [x for x in floats if exceeds(table.size, x.size)]
            if small and table in given:
                self.record_read(table, small[0])

    def for_write(self, table: Variable, ids: Array, writer: Node) -> Array:
        """Returns `ids` for a write to rows of `table`, which then follows the reads of it."""
        if exceeds(table.size, ids.size * min(table.shape[1:], default=1)):
            self.findings.written.setdefault(table, writer)
        return self.after_reads(table, ids)

    def after_reads(self, table: Variable, ids: Array) -> Array:
        """Returns `ids`, made to depend on every recorded read of `table`, and on its summaries."""
        table = aliases.storage(table)

        def is_array(variable: Variable) -> bool:
            return isinstance(self.values.get(variable), Array)

        summaries = summaries_of(self.survey.program, table, is_array) if is_large(table) else []
        return indexing.after(ids, [*self.reads.get(table, ()), *map(self.array, summaries)])
