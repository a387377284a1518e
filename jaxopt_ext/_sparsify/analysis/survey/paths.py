"""How far the rows of a lookup can be followed towards a table.

A lookup's rows are followed back to the tables that it reads. Those of its gradient are followed
on to the end of the backward pass, by the same rules.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.analysis.flow import Axis, Flow, Link, reach
from jaxopt_ext._sparsify.analysis.survey.lookups import READS, WRITES, looked_up_axes
from jaxopt_ext._sparsify.primitives import MOVES, Role, role
from jaxopt_ext._sparsify.primitives.axes import Kind


class Path(NamedTuple):
    """How far it has come, and what it has passed."""

    axis: Axis
    through: Node | None = None
    is_computed: bool = False
    is_frozen: bool = False


def towards_tables(flow: Flow, starts: Iterable[Axis]) -> Iterator[Path]:
    """Back from a lookup, to the start of the differentiated function."""

    def links(axis: Axis) -> list[Link]:
        return flow.into(axis) if flow.is_differentiated(axis.variable) else []

    return _Walk(links, READS).paths(starts)


def towards_gradients(flow: Flow, starts: Iterable[Axis]) -> Iterator[Path]:
    """On from the gradient of a lookup, to the end of the backward pass."""

    def links(axis: Axis) -> list[Link]:
        onward = (link for link in flow.out_of(axis) if link.node.site.backward)
        return [link._replace(source=link.target, target=link.source) for link in onward]

    return _Walk(links, WRITES).paths(starts)


class _Walk(NamedTuple):
    # In both directions, a link's target is on the lookup's side, and its source on the table's.
    links: Callable[[Axis], list[Link]]
    lookups: tuple[str, ...]  # The primitives that are lookups, in this direction.

    def paths(self, starts: Iterable[Axis]) -> Iterator[Path]:
        return reach(map(Path, starts), self._onward)

    def _onward(self, path: Path) -> Iterator[Path]:
        for link in self.links(path.axis):
            node = link.node
            is_computed = path.is_computed or not _only_moves(node)
            if not link.source.variable.is_inexact:
                continue
            if self._is_another_lookup(link) or (is_computed and self._adds_a_batch(link)):
                continue
            is_frozen = path.is_frozen or node.name == "stop_gradient"
            yield Path(link.source, node, is_computed, is_frozen)

    def _is_another_lookup(self, link: Link) -> bool:
        """Then this side of it is an activation. But `tables[i][ids]` only chooses a table."""
        node = link.node
        if node.name not in self.lookups or link.target.variable is node.inputs[0]:
            return False
        lengths = [node.inputs[0].shape[axis] for axis in looked_up_axes(node)]
        if link.kind == Kind.FREE:
            return not all(exceeds(link.target.length, length) for length in lengths)
        is_window = role(node) in MOVES and link.target.length != 1
        return bool(lengths) and not is_window

    def _adds_a_batch(self, link: Link) -> bool:
        """As when a weight meets its input. To pick from the result looks up no weight."""
        for number in range(link.target.number):
            earlier = Axis(link.target.variable, number)
            sources = (other.source.variable for other in self.links(earlier))
            if link.source.variable not in sources:
                return True
        return False


def _only_moves(node: Node) -> bool:
    undoes_a_move = node.site.backward and node.name in ("add_any", "reduce_sum")
    only_chooses = bool(node.bodies) or node.name == "select_n"
    return only_chooses or undoes_a_move or role(node) in {*MOVES, Role.CAST, Role.POSITION}
