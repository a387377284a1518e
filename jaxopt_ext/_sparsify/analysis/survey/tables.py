"""Finds the tables of a program, and the operations that update them.

A table is an argument or a constant that a lookup leads back to, or a leaf that the user has
declared with `tables=`. It is updated by an optimizer of ours, or by a sum.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core.primitives import get_p

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds, longest
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow, axes_of
from jaxopt_ext._sparsify.analysis.survey import lookups
from jaxopt_ext._sparsify.primitives import MOVES, Role, Trait, has, role, steps
from jaxopt_ext._sparsify.primitives.axes import Coupling

CLOSED_OVER = "a table that the function closes over"
MADE_INSIDE = "a table made inside the function"

_FEW_ROWS = 64


@dataclass(eq=False)
class Table:
    name: str
    variable: Variable
    axes: set[int] = field(default_factory=set)  # The axes that are looked up.
    lookups: list[Node] = field(default_factory=list)
    # The shapes that its gradient may have. A `shard_map` or a reshape before `grad` adds one.
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    is_declared: bool = False  # `tables=` accepts it, or it is given as a `RowSparse`.
    is_rejected: bool = False  # `tables=` does not accept it.
    is_differentiated: bool = False  # A gradient reaches it through a lookup.

    @property
    def expects_rows(self) -> bool:
        return (self.is_declared or self.is_differentiated) and not self.is_rejected

    def __str__(self) -> str:
        return f"{self.name} {list(self.variable.shape)}"


class Tables:
    def __init__(
        self, flow: Flow, names: Mapping[Variable, str], accepts: Callable[[str], bool] | None
    ) -> None:
        self.flow, self.names = flow, names
        self.by_variable: dict[Variable, Table] = {}
        self.lookups: set[Node] = set()
        self.derived: set[Variable] = set()  # The arrays on the way from a table to a lookup.
        self._on_the_way: set[Node | None] = set()  # The operations on that way.
        for node in flow.nodes:
            self._follow(node)
        self.lookups -= self._on_the_way
        if self.by_variable:
            self.lookups |= set(filter(self._is_slice_of_a_table, flow.nodes))
        if accepts:
            self._declare(accepts)

    def __iter__(self) -> Iterator[Table]:
        return iter(self.by_variable.values())

    def candidates(self) -> list[Variable]:
        """Returns the leaves that are offered to `tables=`."""
        return [x for x in self.names if x.is_float and x.shape]

    def add(self, variable: Variable) -> Table:
        unnamed = MADE_INSIDE if variable.constant is None else CLOSED_OVER
        table = Table(self.names.get(variable, unnamed), variable, shapes={variable.shape})
        return self.by_variable.setdefault(variable, table)

    def held_in(self, variable: Variable) -> Table | None:
        """Returns the table that `variable` is, perhaps moved, cast or updated."""
        if variable in self.by_variable:
            return self.by_variable[variable]
        edges = self.flow.upstream(axes_of(variable), _keeps_table)
        return next(filter(None, (self.by_variable.get(x.source.variable) for x in edges)), None)

    def _declare(self, accepts: Callable[[str], bool]) -> None:
        for variable in self.candidates():
            if accepts(self.names[variable]):
                self.add(variable).is_declared = True
            elif variable in self.by_variable:
                self.by_variable[variable].is_rejected = True

    def _follow(self, node: Node) -> None:
        """Adds the tables that `node` reads, if it is a lookup."""
        graph = self.flow.program
        trails = list(lookups.towards_tables(self.flow, _read_axes(node)))
        inside = filter(graph.is_differentiated, (trail.axis.variable for trail in trails))
        if lookups.picks_from_a_layer(node, inside):
            return
        for trail in trails:
            stored = self._stored_at_end(trail)
            # The backward pass may repeat a lookup whose rows it has not kept, but adds no table.
            if stored is None or (node.site.backward and stored.variable not in self.by_variable):
                continue
            self.lookups.add(node)
            if not node.site.backward:
                table = self.add(stored.variable)
                table.axes.add(stored.number)
                table.shapes.add(trail.axis.variable.shape)
                table.lookups += [] if node in table.lookups else [node]
                table.is_differentiated |= node.site.differentiated and not trail.is_frozen
        if node in self.lookups:
            self._on_the_way |= {trail.through for trail in trails}
            self.derived |= {trail.axis.variable for trail in trails}

    def _stored_at_end(self, trail: lookups.Trail) -> Axis | None:
        """Returns the axis of a table, if the trail has left the differentiated function."""
        is_inside = self.flow.program.is_differentiated(trail.axis.variable)
        return None if is_inside else stored_behind(self.flow, trail.axis)

    def _is_slice_of_a_table(self, node: Node) -> bool:
        """Returns whether it reads a few fixed rows of a table, as `table[-1]` does."""
        if node.primitive not in (lax.slice_p, lax.dynamic_slice_p) or not node.inputs[0].is_float:
            return False
        whole, part = node.inputs[0], node.outputs[0]
        cut = [x for x in axes_of(whole) if not exceeds(2 * part.shape[x.number], x.length)]
        # A slice that feeds a lookup, as in `table[:n][ids]`, counts only if it has few rows.
        if node in self._on_the_way:
            rows = longest(whole.shape, range(len(whole.shape)))
            cut = [x for x in cut if x.number == rows and not exceeds(part.shape[rows], _FEW_ROWS)]
        ends = filter(None, map(self._stored_at_end, lookups.towards_tables(self.flow, cut)))
        return any(x in self.by_variable and axis in self.by_variable[x].axes for x, axis in ends)


def _read_axes(node: Node) -> list[Axis]:
    if role(node) == Role.SPARSE_PRODUCT:
        (_, summed), _ = node.params.get("dimension_numbers", (((), (0,)), ()))
        return [Axis(node.inputs[-1], a) for a in summed]
    axes = lookups.looked_up_axes(node) if has(node, Trait.LOOKUP) else []
    return [Axis(node.inputs[0], a) for a in axes]


def stored_behind(flow: Flow, axis: Axis) -> Axis | None:
    """Follows an axis back to the nearest argument or constant that has it.

    Returns the axis itself if there is none, and None if the axis comes out of a lookup.
    """

    def follows(edge: Edge) -> bool:
        return edge.source.variable.is_float and not edge.node.site.differentiated

    for edge in flow.upstream([axis], follows):
        if edge.kind == Coupling.PICKED and role(edge.node) == Role.GATHER:
            return None
        if flow.program.origin(edge.source.variable) is None:
            return edge.source
    return axis


def _keeps_table(edge: Edge) -> bool:
    """Returns whether the target is the same table as the source, or a later state of it."""
    node = edge.node
    if edge.kind == Coupling.PICKED or node.site.backward:
        return False
    if node.bodies or node.primitive in (get_p, lax.select_n_p) or steps.applies(node):
        return True
    return role(node) in {*MOVES, Role.CAST, Role.SUM}


class Update(NamedTuple):
    """`node` changes `table` by `change`, which is a gradient for an optimizer, or a summand."""

    table: Table
    node: Node
    change: Variable


class Updates:
    def __init__(self, flow: Flow, tables: Tables, given_as_rows: Collection[Variable]) -> None:
        self.flow = flow
        self.optimizer_inputs = [x for node in flow.nodes for x in steps.optimizer_inputs(node)]
        self.received: dict[Node, set[Variable]] = defaultdict(set)  # Each optimizer's gradients.
        uses = []
        for node, gradient, param, _ in self.optimizer_inputs:
            self.received[node].add(gradient)
            if param and (table := tables.held_in(param)):
                uses.append(Update(table, node, gradient))
        # If a gradient reaches several `uses`, the first of them decides its table. The additions
        # are listed backwards, so that `param + update` comes before `momentum + grad`. That
        # matters if the user's `tables=` matches the momentum's name as well as the parameter's.
        for node in reversed(flow.nodes if tables.by_variable else []):
            if role(node) == Role.SUM and not node.site.differentiated:
                uses += _sum_into_table(node, tables)
        uses = [use for use in uses if use.change not in given_as_rows]
        self.uses = sorted(uses, key=lambda use: not use.table.lookups)
        self._sums = {use.node for use in uses if role(use.node) == Role.SUM}

    def behind(self, change: Variable) -> Iterator[Edge]:
        """Yields the edges that lead to `change`, from the end of the backward pass on."""

        def follows(edge: Edge) -> bool:
            node = edge.node
            if node in self.received:
                return edge.source.variable in self.received[node] and not steps.applies(node)
            is_source = node.site.differentiated or ranges.is_zero(edge.target.variable)
            return not (is_source or node in self._sums or edge.kind == Coupling.PICKED)

        return self.flow.upstream(axes_of(change), follows)

    def sources(
        self, user: Node, change: Variable, is_declared: bool = False
    ) -> tuple[list[Variable], list[Variable]]:
        """Returns the gradients that `change` is made from: the computed ones, and the zeros."""
        edges = list(self.behind(change))
        found = dict.fromkeys([change, *(edge.source.variable for edge in edges)])
        alike = [x for x in found if x.shape == change.shape]
        zeros = [x for x in alike if x.maker and ranges.is_zero(x)]
        computed = [x for x in alike if x not in zeros and self.flow.program.is_backward(x)]
        # Under a stock optimizer a gradient of zeros stays dense, unless `tables=` names its leaf.
        is_ours = any(node in self.received for node in (user, *(x.node for x in edges)))
        return computed, zeros if is_ours or is_declared else []


def _sum_into_table(node: Node, tables: Tables) -> list[Update]:
    for held, change in (node.inputs, node.inputs[::-1]):
        if held.shape == change.shape and (table := tables.held_in(held)):
            return [Update(table, node, change)]
    return []


def is_large(variable: Variable) -> bool:
    """Returns whether it has a MiB or more. A pass over less takes as long as calling a step."""
    is_array = isinstance(variable.aval, ShapedArray)
    return is_array and exceeds(variable.size * variable.aval.dtype.itemsize + 1, 2**20)


def share_launches(tables: Iterable[Table]) -> bool:
    """Returns whether small tables gain by being stepped by rows, in one call with the others.

    They do if a large table needs that call anyway, and on a GPU, where each call is costly.
    """
    return jax.default_backend() != "cpu" or any(is_large(x.variable) for x in tables)
