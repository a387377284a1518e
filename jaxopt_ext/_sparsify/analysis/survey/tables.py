"""The tables of a program: the arrays that its lookups lead back to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds, longest
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow, axes_of
from jaxopt_ext._sparsify.analysis.survey import paths
from jaxopt_ext._sparsify.analysis.survey.lookups import READS, looked_up_axes, picks_from_a_layer
from jaxopt_ext._sparsify.primitives import MOVES, Role, role
from jaxopt_ext._sparsify.primitives.axes import Coupling
from jaxopt_ext._sparsify.primitives.steps import applies

CLOSED_OVER = "a table that the function closes over"
MADE_INSIDE = "a table made inside the function"

_FEW_ROWS = 64


@dataclass(eq=False)
class Table:
    name: str
    variable: Variable
    axes: set[int] = field(default_factory=set)  # Those that are looked up.
    lookups: list[Node] = field(default_factory=list)
    # Of what is differentiated for it, which a `shard_map` or a reshape may have come before.
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    is_declared: bool = False  # By `tables=`, or as a `RowSparse`.
    is_rejected: bool = False
    is_differentiated: bool = False  # Through a lookup.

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
        self.derived: set[Variable] = set()  # On the way from a table to a lookup.
        self._views: set[Node | None] = set()
        for node in flow.nodes:
            self._follow(node)
        self.lookups -= self._views
        if self.by_variable:
            self.lookups |= set(filter(self._is_slice_of_a_table, flow.nodes))
        if accepts:
            self._declare(accepts)

    def _declare(self, accepts: Callable[[str], bool]) -> None:
        for variable in self.candidates():
            if accepts(self.names[variable]):
                self.add(variable).is_declared = True
            elif variable in self.by_variable:
                self.by_variable[variable].is_rejected = True

    def candidates(self) -> list[Variable]:
        """The leaves that `tables=` is offered."""
        return [x for x in self.names if x.is_float and x.shape]

    def __iter__(self) -> Iterator[Table]:
        return iter(self.by_variable.values())

    def add(self, variable: Variable) -> Table:
        unnamed = MADE_INSIDE if variable.constant is None else CLOSED_OVER
        table = Table(self.names.get(variable, unnamed), variable, shapes={variable.shape})
        return self.by_variable.setdefault(variable, table)

    def held_in(self, variable: Variable) -> Table | None:
        """The table that `variable` is, perhaps moved, cast or updated."""
        sources = (edge.source.variable for edge in self.flow.upstream(axes_of(variable), _holds))
        found = self.by_variable.get(variable)
        return found or next((self.by_variable[x] for x in sources if x in self.by_variable), None)

    def _is_slice_of_a_table(self, node: Node) -> bool:
        """A few fixed rows, such as `table[-1]`, which are read like those of a lookup."""
        if node.name not in ("slice", "dynamic_slice"):
            return False
        (whole, *_), (part,) = node.inputs, node.outputs
        cut = [x for x in axes_of(whole) if not exceeds(2 * part.shape[x.number], x.length)]
        if node in self._views:  # It is looked up in turn, and may never be needed whole.
            rows = longest(whole.shape, range(len(whole.shape)))
            cut = [x for x in cut if x.number == rows and not exceeds(part.shape[rows], _FEW_ROWS)]
        for path in paths.towards_tables(self.flow, cut if whole.is_float else []):
            if not self.flow.is_differentiated(path.axis.variable):
                stored = stored_behind(self.flow, path.axis)
                table = stored and self.by_variable.get(stored.variable)
                if stored and table and stored.number in table.axes:
                    return True
        return False

    def _follow(self, node: Node) -> None:
        found = list(paths.towards_tables(self.flow, _read_axes(node)))
        inside = filter(self.flow.is_differentiated, (path.axis.variable for path in found))
        if picks_from_a_layer(node, inside):
            return
        for path in found:
            start = path.axis
            if self.flow.is_differentiated(start.variable):
                continue
            stored = stored_behind(self.flow, start)
            # The backward pass looks up again what it has not kept, but finds no new table.
            if stored is None or (node.site.backward and stored.variable not in self.by_variable):
                continue
            self.lookups.add(node)
            if not node.site.backward:
                table = self.add(stored.variable)
                table.axes.add(stored.number)
                table.shapes.add(start.variable.shape)
                table.lookups += [] if node in table.lookups else [node]
                table.is_differentiated |= node.site.differentiated and not path.is_frozen
        if node in self.lookups:
            self._views |= {path.through for path in found}
            self.derived |= {path.axis.variable for path in found}


def _read_axes(node: Node) -> list[Axis]:
    if role(node) == Role.SPARSE_PRODUCT:
        (_, summed), _ = node.params.get("dimension_numbers", (((), (0,)), ()))
        return [Axis(node.inputs[-1], a) for a in summed]
    is_read = node.name in READS
    return [Axis(node.inputs[0], a) for a in looked_up_axes(node)] if is_read else []


def stored_behind(flow: Flow, axis: Axis) -> Axis | None:
    """The nearest argument or constant with this axis, or else itself. None after a lookup."""

    def follows(edge: Edge) -> bool:
        return edge.source.variable.is_float and not edge.node.site.differentiated

    if flow.origin(axis.variable) is None:
        return axis
    for edge in flow.upstream([axis], follows):
        if edge.kind == Coupling.PICKED and role(edge.node) == Role.GATHER:
            return None
        if flow.origin(edge.source.variable) is None:
            return edge.source
    return axis


def _holds(edge: Edge) -> bool:
    node = edge.node
    if edge.kind == Coupling.PICKED or node.site.backward:
        return False
    passes_on = role(node) in {*MOVES, Role.CAST, Role.SUM}
    passes_on |= node.name in ("get", "select_n")
    if node.name == "optimizer_step":
        passes_on = applies(node)
    return passes_on or bool(node.bodies)
