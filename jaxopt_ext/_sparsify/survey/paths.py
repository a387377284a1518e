"""What counts as a lookup, and how far its rows can be followed towards a table.

A lookup's rows are followed back to the tables that it reads. Those of its gradient are followed
on to the end of the backward pass, by the same rules.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxopt_ext._sparsify import facts
from jaxopt_ext._sparsify.flow import Axis, Flow, Link, reach
from jaxopt_ext._sparsify.graph import Node, Variable
from jaxopt_ext._sparsify.layout import exceeds
from jaxopt_ext._sparsify.primitives import MOVES, Role, known, role
from jaxopt_ext._sparsify.primitives.axes import Kind

READS = ("gather", "dynamic_slice")
WRITES = ("scatter-add", "dynamic_update_slice")  # Their transposes.


class Path(NamedTuple):
    """How far it has come, and what it has passed."""

    axis: Axis
    through: Node | None = None
    is_computed: bool = False
    is_frozen: bool = False


def looked_up_axes(node: Node) -> list[int]:
    """The axes of its first operand along which a read, or its transpose, picks rows."""
    describe = known(node).picks
    if describe is None or node.name not in READS + WRITES or not _is_inexact(node.inputs[0]):
        return []
    picks, indices = describe(node), index_operands(node)
    if role(node) in MOVES:
        return [a for a in picks.indexed if not facts.is_constant(indices[a])]

    one_from_each_row = len(picks.indexed) > 1 and picks.count == picks.shape[0]
    if one_from_each_row and not _comes_from_outside(indices[0]):  # A diagonal.
        return []

    def is_lookup(axis: int) -> bool:
        length = picks.shape[axis]
        if not exceeds(length, picks.count) and _is_an_order(indices[0]):
            return False
        if axis == 0:
            return not one_from_each_row  # As a loss picks: `logits[arange(n), labels]`.
        is_along_a_row = any(exceeds(earlier, length) for earlier in picks.shape[:axis])
        return not is_along_a_row or _comes_from_outside(indices[0])

    return list(filter(is_lookup, picks.indexed))


def picks_from_a_layer(node: Node, found: Iterable[Path]) -> bool:
    """As a loss picks the logit of a label, or a model its last position. That is no lookup."""
    if (describe := known(node).picks) is None:
        return False
    picks = describe(node)
    picks_elements = len(picks.shape) > 1 and math.prod(picks.sizes) == 1
    makers = (path.axis.variable.maker for path in found)
    is_layer = any(x and x.name in ("dot_general", "conv_general_dilated") for x in makers)
    return is_layer and (picks_elements or picks.count == 1)


def _is_inexact(variable: Variable) -> bool:
    return hasattr(variable.aval, "dtype") and jnp.issubdtype(variable.aval.dtype, jnp.inexact)


def index_operands(node: Node) -> list[Variable]:
    if role(node) not in MOVES:
        return node.inputs[1:2]
    return node.inputs[1:] if node.name in READS else node.inputs[2:]


def _integers_behind(index: Variable) -> Iterator[Variable]:
    def operands(variable: Variable) -> Iterable[Variable]:
        inputs = variable.maker.inputs if variable.maker else ()
        return (x for x in inputs if not x.is_float)

    return reach([index], operands)


def _comes_from_outside(index: Variable) -> bool:
    """As ids do, unlike a fixed choice of columns."""
    return any(x.maker is None and x.constant is None for x in _integers_behind(index))


def _is_an_order(index: Variable) -> bool:
    """The derivative of a sort gathers by the order that it found."""
    is_sorted = any(x.made_by("sort") for x in _integers_behind(index))
    return is_sorted and not _comes_from_outside(index)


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
            if not _is_inexact(link.source.variable):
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
    return only_chooses or undoes_a_move or role(node) in {*MOVES, Role.CAST}
