"""How far the rows of a lookup can be followed towards a table.

A lookup's rows are followed back to the tables that it reads. Those of its gradient are followed
on to the end of the backward pass, by the same rules.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow, reach
from jaxopt_ext._sparsify.analysis.survey.lookups import READS, WRITES, looked_up_axes
from jaxopt_ext._sparsify.primitives import MOVES, Role, role
from jaxopt_ext._sparsify.primitives.axes import Coupling


class Trail(NamedTuple):
    """How far it has come, and what it has passed."""

    axis: Axis
    through: Node | None = None
    is_computed: bool = False
    is_frozen: bool = False


def towards_tables(flow: Flow, starts: Iterable[Axis]) -> Iterator[Trail]:
    """Back from a lookup, to the start of the differentiated function."""

    def edges(axis: Axis) -> list[Edge]:
        return flow.into(axis) if flow.is_differentiated(axis.variable) else []

    return _Walk(edges, READS).paths(starts)


def towards_gradients(flow: Flow, starts: Iterable[Axis]) -> Iterator[Trail]:
    """On from the gradient of a lookup, to the end of the backward pass."""

    def edges(axis: Axis) -> list[Edge]:
        onward = (edge for edge in flow.out_of(axis) if edge.node.site.backward)
        return [edge._replace(source=edge.target, target=edge.source) for edge in onward]

    return _Walk(edges, WRITES).paths(starts)


class _Walk(NamedTuple):
    # In both directions, an edge's target is on the lookup's side, and its source on the table's.
    edges: Callable[[Axis], list[Edge]]
    lookups: tuple[str, ...]  # The primitives that are lookups, in this direction.

    def paths(self, starts: Iterable[Axis]) -> Iterator[Trail]:
        return reach(map(Trail, starts), self._onward)

    def _onward(self, path: Trail) -> Iterator[Trail]:
        for edge in self.edges(path.axis):
            node = edge.node
            is_computed = path.is_computed or not _only_moves(node)
            if not edge.source.variable.is_inexact:
                continue
            if self._is_another_lookup(edge) or (is_computed and self._adds_a_batch(edge)):
                continue
            is_frozen = path.is_frozen or node.name == "stop_gradient"
            yield Trail(edge.source, node, is_computed, is_frozen)

    def _is_another_lookup(self, edge: Edge) -> bool:
        """Then this side of it is an activation. But `tables[i][ids]` only chooses a table."""
        node = edge.node
        if node.name not in self.lookups or edge.target.variable is node.inputs[0]:
            return False
        lengths = [node.inputs[0].shape[axis] for axis in looked_up_axes(node)]
        if edge.kind == Coupling.FREE:
            return not all(exceeds(edge.target.length, length) for length in lengths)
        is_window = role(node) in MOVES and edge.target.length != 1
        return bool(lengths) and not is_window

    def _adds_a_batch(self, edge: Edge) -> bool:
        """As when a weight meets its input. To pick from the result looks up no weight."""
        for number in range(edge.target.number):
            earlier = Axis(edge.target.variable, number)
            sources = (other.source.variable for other in self.edges(earlier))
            if edge.source.variable not in sources:
                return True
        return False


def _only_moves(node: Node) -> bool:
    undoes_a_move = node.site.backward and node.name in ("add_any", "reduce_sum")
    only_chooses = bool(node.bodies) or node.name == "select_n"
    return only_chooses or undoes_a_move or role(node) in {*MOVES, Role.CAST}
