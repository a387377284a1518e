"""Finds the work on whole tables that is left after the rewrite.

The interpreter's handlers each do one kind of operation on rows, and the audit does not rely on
them to report their own failures. It compares the gradients that the analysis found with those that
the interpreter held as rows. Wherever the interpreter made rows dense it left a mark, and a mark
that survives the removal of dead code is work that really runs.

`_sparsify/pipeline.py` lists these stages, and says what it is for a table to *lag* and *settle*.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.graph import Node, Use, Variable, reachable
from jaxopt_ext._core.markers import mark_p
from jaxopt_ext._core.shapes import exceeds, longest
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, axes_of
from jaxopt_ext._sparsify.analysis.lag import PARTED, READ_WHOLE, LagPlan, Reach, Refusal, StepLeaf
from jaxopt_ext._sparsify.analysis.survey.tables import Table, stored_behind
from jaxopt_ext._sparsify.analysis.whole_reads import unmoved
from jaxopt_ext._sparsify.interpret.findings import Findings, PassKind, WholeUse
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, role
from jaxopt_ext._sparsify.primitives.axes import Coupling
from jaxopt_ext._sparsify.primitives.steps import applies, slots_beside

_SMALL_COPY = 2**14  # Copying so many elements takes no longer than calling a step.
_WIDE_ROW = 16  # In a narrower row, reading its entry of the history is most of the work.

_OLD_AND_NEW = (
    "It needs the old table after the step. To log how far the weights have moved, take the norm "
    "of the update instead."
)


class Cause(Enum):
    DENSE_GRADIENT = auto()
    DENSE_STEP = auto()  # The optimizer is given rows, but steps on all of the table.
    TABLE_NORM = auto()  # The update is rows, but depends on a reduction of the table.
    MIXED_ROWS = auto()  # An optimizer inside `jx.lazy` reduces over the table or its state.
    WHOLE_READ = auto()  # The optimizer steps on rows, but other code reads all of the table.
    LATE_LOOKUP = auto()  # A lookup in the old table needs the new one, so the table is copied.


class Slowdown(NamedTuple):
    """Work on a whole table.

    `noticed` is where the audit saw it. `culprit` is the operation that turned the gradient from
    rows into an array, or None if the gradient was never held as rows.
    """

    table: Table
    noticed: WholeUse
    culprit: WholeUse | None
    changes_training: bool = False
    cause: Cause = Cause.DENSE_GRADIENT
    why_dense: str = ""  # For a dense step.


class Audit:
    def __init__(self, plan: LagPlan, findings: Findings, program: jaxprs.AnyJaxpr) -> None:
        self.plan, self.survey, self.findings = plan, plan.survey, findings
        self._notes = {x.params["note"] for x in jaxprs.equations(program) if x.primitive is mark_p}
        self._passes = [x for note, x in findings.passes.items() if note in self._notes]

    def wasted_lag(self) -> dict[Hashable, Refusal]:
        """Returns the tables that gain nothing by lagging, since every step would settle them."""
        wasted: dict[Hashable, Refusal] = {}
        for origin, user, kind, is_rare, is_late in self._passes:
            if not origin:
                continue
            if not isinstance(origin, StepLeaf):
                # It lags only because it was passed in that way. Settling it before the call is
                # paid once, but a pass inside the program would be paid in every call.
                wasted[origin] = Refusal()
            elif kind is PassKind.SETTLES and not is_rare:
                users = (x.user for x in self._passes if x.origin == origin and x.user)
                wasted[origin] = Refusal(PARTED, next(users, origin.node))
            elif is_late and kind is not PassKind.SETTLES:
                wasted[origin] = Refusal(_OLD_AND_NEW, user)
            elif not is_rare and self._is_dense_step_cheaper(origin, kind):
                wasted.setdefault(origin, Refusal(READ_WHOLE, user))
        # A lookup of a lagging table reads its slots too, so a late one would copy them all.
        copied = {slowdown.table for slowdown in self.late_lookups()}
        lagging = self.plan.lagging if copied else ()
        wasted |= {key: Refusal() for key in lagging if copied & set(self._tables_of(key))}
        wasted.update(self.findings.refusals.items())
        return wasted

    def _is_dense_step_cheaper(self, key: StepLeaf, kind: PassKind) -> bool:
        """Compares a pass that reads the lagging table with a dense step, which is in place.

        The pass is cheaper if it stores nothing and its rows are wide, or if it serves many steps.
        """
        if key in self.plan.short:  # It would need a kernel call of its own.
            return False
        if kind is PassKind.TAKES_NORM and not exceeds(_WIDE_ROW, self.plan.row_size(key)):
            return False
        tables, others = self._tables_of(key), (x for x in self.plan.lagging if x.node != key.node)
        return not any(self._tables_of(other) == tables for other in others)

    def slowdowns(self) -> list[Slowdown]:
        """Returns the worst slowdown of each table that has any."""
        worst = dict[Table, Slowdown]()
        of_gradients = self.optimizers(), self.gradients(), self.marks(), self.sums()
        of_tables = self.late_lookups(), self.mixed_rows(), self.table_norms(), self.whole_reads()
        for slowdown in chain(self.dense_steps(), *of_gradients, *of_tables, self.plain_reads()):
            earlier = worst.setdefault(slowdown.table, slowdown)
            if slowdown.changes_training and not earlier.changes_training:
                worst[slowdown.table] = slowdown
        return [worst[x] for x in self.survey.tables if x in worst and not x.is_rejected]

    def gathered_gradients(self) -> list[Node]:
        """Returns the operations whose result is in transit, but is also sent to every device."""
        return [node for note, node in self.findings.gathered.items() if note in self._notes]

    def written_arguments(self) -> dict[Variable, Node]:
        """Returns the arguments that are written by rows, each with an operation that does that."""
        writes = reversed(self.findings.written.items())
        whole = self.findings.written_whole
        return {self._argument_behind(x): writer for x, writer in writes if x not in whole}

    def _argument_behind(self, array: Variable) -> Variable:
        """Returns the argument of which `array` is a later value or a part, or else `array`."""
        array = unmoved(array)
        if not array.shape:
            return array
        rows = Axis(array, longest(array.shape, range(len(array.shape))))
        return (stored_behind(self.survey.flow, rows) or rows).variable

    def settled_tables(self) -> list[Table]:
        """Returns the tables that would lag under an outermost `jx.jit`, but here cost a pass."""
        if self.plan.reach != Reach.LOOPS:
            return []
        leaves = [
            *self.plan.candidates(),
            *(x for x, why in self.plan.refusals.items() if why.reason),
        ]
        on_rows = {*self.findings.dense_steps, *self.plan.lagging}
        return list(
            dict.fromkeys(x for key in leaves if key in on_rows for x in self._tables_of(key))
        )

    def optimizers(self) -> Iterator[Slowdown]:
        """Yields the tables whose optimizer, one of ours, was given a dense gradient."""
        for node, gradient, param, needs_rows in self.survey.updates.optimizer_inputs:
            if (node, gradient) not in self.findings.received:
                held = param and self.survey.tables.held_in(param)
                tables = [held] if held and held.expects_rows else self.survey.tables_of(gradient)
                for table in tables:
                    yield self._slowdown(table, WholeUse(gradient, node), needs_rows)

    def dense_steps(self) -> Iterator[Slowdown]:
        """Yields the tables whose optimizer was given rows, but had to update every row."""
        for key in self.findings.dense_steps:
            refusal = Refusal(key.node.params["call"].job.why_dense, key.node)
            if self.plan.reach == Reach.CALLS:
                refusal = self.plan.refusals.get(key, refusal)
            if refusal.reason == READ_WHOLE:
                continue
            for table in self._tables_of(key) if refusal.reason else ():
                use = WholeUse(self.plan.leaf(key).stored_grad, refusal.culprit)
                yield Slowdown(table, use, None, False, Cause.DENSE_STEP, refusal.reason or "")

    def whole_reads(self) -> Iterator[Slowdown]:
        """Yields the tables that are read whole, or whose state is, in every step."""
        reads = [(x.origin, x.user) for x in self._passes if not x.is_rare]
        refusals = self.plan.refusals.items()
        reads += [(key, why.culprit) for key, why in refusals if why.reason == READ_WHOLE]
        for key, user in reads:
            if isinstance(key, StepLeaf):
                use = WholeUse(self.plan.leaf(key).stored_grad, user)
                for table in self._tables_of(key):
                    yield Slowdown(table, use, None, cause=Cause.WHOLE_READ)

    def plain_reads(self) -> Iterator[Slowdown]:
        """Does as `whole_reads` for tables that do not lag, and for work on the way to a lookup."""
        uses = [use for note, use in self.findings.plain_reads.items() if note in self._notes]
        owners = self._owners() if uses else {}
        for use in uses:
            if use.user is use.variable.maker:
                tables = [x for x in self._looked_up_after(use.variable) if x in owners.values()]
            else:
                tables = list(filter(None, [owners.get(self._argument_behind(use.variable))]))
            yield from (Slowdown(table, use, None, cause=Cause.WHOLE_READ) for table in tables)

    def _owners(self) -> dict[Variable, Table]:
        """Returns the table for each argument that is written by rows: itself, or its state."""
        written = set(map(self._argument_behind, self.findings.written))
        owners = {table.variable: table for table in self.survey.tables if table.expects_rows}
        for node, gradient, _, _ in self.survey.updates.optimizer_inputs:
            for table in self.survey.tables_of(gradient)[:1]:
                slots = slots_beside(node, gradient)
                owners = {self._argument_behind(x): table for x in slots} | owners
        return {argument: table for argument, table in owners.items() if argument in written}

    def _looked_up_after(self, array: Variable) -> list[Table]:
        program, lookups = self.survey.program, self.survey.tables.lookups

        def users(node: Node) -> list[Node]:
            results = [] if node in lookups else node.outputs
            return [user for x in results for user in program.users(x)]

        after = set(reachable(program.users(array), users))
        return [table for table in self.survey.tables if not after.isdisjoint(table.lookups)]

    def late_lookups(self) -> Iterator[Slowdown]:
        """Yields the tables that are looked up as they were, after they have been overwritten.

        The passes have put every other lookup before the write.
        """
        program, lookups = self.survey.program, self.survey.tables.lookups
        for table, node, _ in self.survey.updates.uses:
            if not (table.expects_rows and (applies(node) or role(node) == Role.SUM)):
                continue
            if table.variable not in node.inputs or not exceeds(table.variable.size, _SMALL_COPY):
                continue
            writer = _outermost(node, program.uses(table.variable))
            for reader in (use.node for use in program.uses(table.variable)):
                if reader in lookups and program.comes_before(writer, reader):
                    use = WholeUse(table.variable, reader)
                    yield Slowdown(table, use, None, cause=Cause.LATE_LOOKUP)

    def _tables_of(self, key: StepLeaf) -> list[Table]:
        """Returns the tables that `key` updates, unless they are too short for a pass to matter."""
        if key in self.plan.short:
            return []
        leaf, tables = self.plan.leaf(key), self.survey.tables
        held = leaf.param and tables.held_in(leaf.param)
        found = [held] if held else self.survey.tables_of(leaf.stored_grad)
        if not found and leaf.ids is not None:  # It has a hand-built `RowSparse`, and no lookup.
            return [tables.add(leaf.param or next(iter(leaf.slots.values())))]
        return found

    def gradients(self) -> Iterator[Slowdown]:
        """Yields the tables whose gradient was dense by the end of the backward pass."""
        for gradient, table in self.survey.gradients.items():
            if gradient not in self.findings.sparse:
                yield self._slowdown(table, WholeUse(gradient, gradient.maker))

    def marks(self) -> Iterator[Slowdown]:
        """Yields the tables whose rows were made dense for an operation that is not dead code."""
        for note, use in self.findings.whole_uses.items():
            for table in self._tables_of_rows(use.variable) if note in self._notes else ():
                # An array under half the table's size is a statistic, such as a flag for each row.
                if not all(exceeds(math.prod(x), 2 * use.variable.size) for x in table.shapes):
                    yield self._slowdown(table, use)

    def sums(self) -> Iterator[Slowdown]:
        """Yields the tables to which a dense update is added, though it was computed from rows."""
        findings, updates = self.findings, self.survey.updates
        for table, node, change in updates.uses:
            is_by_rows = change in findings.sparse or node.outputs[0] in findings.read_by_rows
            if role(node) == Role.SUM and not is_by_rows:
                edges = list(updates.behind(change))
                # If an optimizer of ours returns an array, `dense_steps` decides whether to report.
                steps = [edge.target for edge in edges if edge.node in updates.received]
                behind = steps or [edge.source for edge in edges]
                if any(axis.variable in findings.sparse for axis in behind):
                    yield self._slowdown(table, WholeUse(change, node))

    def mixed_rows(self) -> Iterator[Slowdown]:
        for marker, verdict in self.findings.without_rule.items():
            mixer = verdict.mixer
            for table in self.survey.tables_of(marker.inputs[0]) if mixer else ():
                yield Slowdown(
                    table, WholeUse(marker.inputs[0], mixer), None, cause=Cause.MIXED_ROWS
                )

    def table_norms(self) -> Iterator[Slowdown]:
        """Yields the tables whose update depends on a reduction over all of their rows."""
        for node in self.survey.flow.nodes:
            table = self._reduced_table(node)
            changes = [use.change for use in self.survey.updates.uses if use.table is table]
            if table and node.outputs[0] in reachable(changes, _operands_after_backward_pass):
                yield Slowdown(table, WholeUse(node.inputs[0], node), None, cause=Cause.TABLE_NORM)

    def _reduced_table(self, node: Node) -> Table | None:
        """Returns the table, if `node` reduces an elementwise function of it along its rows."""
        if role(node) != Role.REDUCTION or node.inputs[0] in self.findings.sparse:
            return None

        def is_elementwise(edge: Edge) -> bool:
            return role(edge.node) in POINTWISE and not edge.node.site.backward

        reduced = [Axis(node.inputs[0], number) for number in node.params["axes"]]
        sources = (edge.source for edge in self.survey.flow.upstream(reduced, is_elementwise))
        for axis in chain(reduced, sources):
            table = self.survey.tables.by_variable.get(axis.variable)
            if table and table.expects_rows and axis.number in table.axes:
                return table
        return None

    def _tables_of_rows(self, variable: Variable) -> list[Table]:
        """Returns the tables that these rows are the gradient of, or else were computed from."""
        edges = self.survey.flow.upstream(axes_of(variable), lambda edge: edge.node.site.backward)
        earlier = (x.source.variable for x in edges if x.source.variable in self.findings.sparse)
        return next(filter(None, map(self.survey.tables_of, chain([variable], earlier))), [])

    def _slowdown(
        self, table: Table, noticed: WholeUse, changes_training: bool = False
    ) -> Slowdown:
        return Slowdown(table, noticed, self._culprit(table, noticed), changes_training)

    def _culprit(self, table: Table, noticed: WholeUse) -> WholeUse | None:
        def is_its_rows(variable: Variable) -> bool:
            return variable in self.findings.sparse and table in self.survey.tables_of(variable)

        def follows(edge: Edge) -> bool:
            is_forward = edge.node.site.differentiated and not edge.node.site.backward
            return not is_forward and (
                edge.kind != Coupling.PICKED or role(edge.node) == Role.GATHER
            )

        if noticed.variable in self.findings.sparse:
            return noticed
        for edge in self.survey.flow.upstream(axes_of(noticed.variable), follows):
            if is_its_rows(edge.source.variable):
                return WholeUse(edge.source.variable, edge.node)
        return None


def _outermost(node: Node, uses: Sequence[Use]) -> Node:
    """Returns the first of the users that is `node`, or has it inside a branch or a loop."""
    users = (use.node for use in uses if use.node)
    return next(x for x in users if x is node or any(node in body.walk() for body in x.bodies))


def _operands_after_backward_pass(variable: Variable) -> Sequence[Variable]:
    node = variable.maker
    return node.inputs if node and not (node.site.differentiated or node.site.backward) else ()
