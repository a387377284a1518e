"""Where each table is updated: by an optimizer of ours, or by a sum."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.flow import Edge, Flow, axes_of
from jaxopt_ext._sparsify.analysis.survey.tables import Table, Tables
from jaxopt_ext._sparsify.primitives import Role, role, steps
from jaxopt_ext._sparsify.primitives.axes import Coupling


class Use(NamedTuple):
    """`node` changes `table` by `change`, which is its gradient or its update."""

    table: Table
    node: Node
    change: Variable


class Updates:
    def __init__(self, flow: Flow, tables: Tables, given_as_rows: Collection[Variable]) -> None:
        self.flow = flow
        self.optimizer_inputs = [
            optimizer_input
            for node in flow.nodes
            for optimizer_input in steps.optimizer_inputs(node)
        ]
        self.received: dict[Node, set[Variable]] = defaultdict(set)
        uses = []
        for node, gradient, param, _ in self.optimizer_inputs:
            self.received[node].add(gradient)
            if param and (table := tables.held_in(param)):
                uses.append(Use(table, node, gradient))
        # From the end: a loose `tables=` also accepts the state, which is added to first.
        for node in reversed(flow.nodes if tables.by_variable else []):
            if role(node) == Role.SUM and not node.site.differentiated:
                uses += _sum_into_table(node, tables)
        uses = [use for use in uses if use.change not in given_as_rows]
        self.uses = sorted(uses, key=lambda use: not use.table.lookups)
        self._sums = {use.node for use in uses if role(use.node) == Role.SUM}

    def behind(self, change: Variable) -> Iterator[Edge]:
        """The edges from the gradients that `change` is made of, and from other arrays."""

        def follows(edge: Edge) -> bool:
            node = edge.node
            if node in self.received:
                is_new_table = role(node) == Role.OPTIMIZER and steps.applies(node)
                return edge.source.variable in self.received[node] and not is_new_table
            is_source = node.site.differentiated or facts.is_zero(edge.target.variable)
            return not (is_source or node in self._sums or edge.kind == Coupling.PICKED)

        return self.flow.upstream(axes_of(change), follows)

    def sources(
        self, user: Node, change: Variable, is_declared: bool = False
    ) -> tuple[list[Variable], list[Variable]]:
        """The gradients behind it that the backward pass computes, and those that are zero."""
        edges = list(self.behind(change))
        found = dict.fromkeys([change, *(edge.source.variable for edge in edges)])
        alike = [x for x in found if x.shape == change.shape]
        zeros = [x for x in alike if x.maker and facts.is_zero(x)]
        dense = [x for x in alike if x not in zeros and self.flow.is_backward(x)]
        # To a stock optimizer a frozen table is an ordinary leaf, unless the user says otherwise.
        is_ours = any(node in self.received for node in (user, *(x.node for x in edges)))
        return dense, zeros if is_ours or is_declared else []


def _sum_into_table(node: Node, tables: Tables) -> list[Use]:
    for held, change in (node.inputs, node.inputs[::-1]):
        if held.shape == change.shape and (table := tables.held_in(held)):
            return [Use(table, node, change)]
    return []
