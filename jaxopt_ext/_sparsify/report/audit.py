"""Checks that each table's gradient reached its optimizer as rows.

It trusts no rule. It compares what the survey found with what the interpreter held, and looks for
the marks that `Scope.dense` left in the finished program.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.markers import mark_p
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.analysis.flow import Link, axes_of
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.interpret.findings import Findings, WholeUse
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.axes import Kind


class Loss(NamedTuple):
    """A table's gradient is needed whole. At `culprit`, if any, it was last held as rows."""

    table: Table
    noticed: WholeUse
    culprit: WholeUse | None
    changes_training: bool = False
    is_dense_step: bool = False  # The gradient stayed rows, but its step did not.


def losses(survey: Survey, findings: Findings, program: Any) -> list[Loss]:
    """The worst for each table that has one."""
    audit, worst = _Audit(survey, findings), dict[Table, Loss]()
    checks = audit.optimizers(), audit.gradients(), audit.marks(program), audit.sums()
    for checked in (*checks, audit.dense_steps()):
        for loss in checked:
            earlier = worst.setdefault(loss.table, loss)
            if loss.changes_training and not earlier.changes_training:
                worst[loss.table] = loss
    return [worst[table] for table in survey.tables if table in worst and not table.is_rejected]


class _Audit(NamedTuple):
    survey: Survey
    findings: Findings

    def optimizers(self) -> Iterator[Loss]:
        """Ours, where they were given an array."""
        for node, gradient, param, needs_rows in self.survey.updates.receipts:
            if (node, gradient) not in self.findings.received:
                held = param and self.survey.tables.held_in(param)
                tables = [held] if held and held.expects_rows else self.survey.tables_of(gradient)
                for table in tables:
                    yield self._loss(table, WholeUse(gradient, node), needs_rows)

    def dense_steps(self) -> Iterator[Loss]:
        """Those that were given rows, but pass over the table to train as they should."""
        for node, leaf in self.findings.dense_steps:
            gradient: Any = leaf.stored_grad
            held = leaf.param and self.survey.tables.held_in(leaf.param)  # type: ignore[arg-type]
            for table in [held] if held else self.survey.tables_of(gradient):
                yield Loss(table, WholeUse(gradient, node), None, is_dense_step=True)

    def gradients(self) -> Iterator[Loss]:
        """Those that were dense by the end of the backward pass."""
        for gradient, table in self.survey.gradients.items():
            if gradient not in self.findings.sparse:
                yield self._loss(table, WholeUse(gradient, gradient.maker))

    def marks(self, program: Any) -> Iterator[Loss]:
        """Rows that were made dense for something that is really computed."""
        notes = {x.params["note"] for x in jaxprs.equations(program) if x.primitive is mark_p}
        for note, use in self.findings.whole_uses.items():
            for table in self._tables_of_rows(use.variable) if note in notes else ():
                # Less than that is a statistic of the gradient, such as a flag for each row.
                if not all(exceeds(math.prod(x), 2 * use.variable.size) for x in table.shapes):
                    yield self._loss(table, use)

    def sums(self) -> Iterator[Loss]:
        """Updates that are arrays, though made from rows and by no optimizer of ours."""
        findings, updates = self.findings, self.survey.updates
        for table, node, change in updates.uses:
            is_by_rows = change in findings.sparse or node.outputs[0] in findings.read_by_rows
            if role(node) == Role.SUM and not is_by_rows:
                links = list(updates.behind(change))
                if not any(link.node in updates.received for link in links):
                    loss = self._loss(table, WholeUse(change, node))
                    if any(link.source.variable in findings.sparse for link in links):
                        yield loss

    def _tables_of_rows(self, variable: Variable) -> list[Table]:
        """In the backward pass it may lie on a side branch, which ends at no table."""
        links = self.survey.flow.upstream(axes_of(variable), lambda link: link.node.site.backward)
        earlier = (x.source.variable for x in links if x.source.variable in self.findings.sparse)
        return next(filter(None, map(self.survey.tables_of, chain([variable], earlier))), [])

    def _loss(self, table: Table, noticed: WholeUse, changes_training: bool = False) -> Loss:
        return Loss(table, noticed, self._culprit(table, noticed), changes_training)

    def _culprit(self, table: Table, noticed: WholeUse) -> WholeUse | None:
        def is_its_rows(variable: Variable) -> bool:
            return variable in self.findings.sparse and table in self.survey.tables_of(variable)

        def follows(link: Link) -> bool:
            is_forward = link.node.site.differentiated and not link.node.site.backward
            return not is_forward and (link.kind != Kind.PICKED or _is_gather(link.node))

        if noticed.variable in self.findings.sparse:
            return noticed
        for link in self.survey.flow.upstream(axes_of(noticed.variable), follows):
            if is_its_rows(link.source.variable):
                return WholeUse(link.source.variable, link.node)
        return None


def _is_gather(node: Node) -> bool:
    return role(node) == Role.GATHER
