"""Tells lookups from other indexing, and follows their rows towards the tables.

A model gathers for many reasons: to look up ids, but also to pick the logit of a label, to take a
diagonal, or to undo a sort. Taking one of those for a lookup would not change a result, but it
would report a layer's weight as a table whose gradient is dense. Hence the rules of thumb here.

The gradient of a lookup is its transpose, a scatter into zeros. So the same rules follow a lookup
back to its tables, and follow its transpose on to their gradients.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax import lax
from jax.extend.core.primitives import add_jaxvals_p

from jaxopt_ext._core.graph import Graph, Node, Variable, reachable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow
from jaxopt_ext._sparsify.primitives import MOVES, Role, Trait, has, known, role
from jaxopt_ext._sparsify.primitives.axes import Coupling


def looked_up_axes(node: Node) -> list[int]:
    """Returns the axes of its first operand along which a lookup, or its transpose, picks rows."""
    describe = known(node).picks
    if not (describe and has(node, Trait.LOOKUP, Trait.LOOKUP_TRANSPOSE)):
        return []
    if not node.inputs[0].is_inexact:
        return []
    picks, indices = describe(node), index_operands(node)
    if role(node) in MOVES:  # A dynamic slice.
        return [a for a in picks.indexed if not ranges.is_constant(indices[a])]

    one_from_each_row = len(picks.indexed) > 1 and picks.count == picks.shape[0]
    if one_from_each_row and not _depends_on_input(indices[0]):  # A diagonal.
        return []

    def is_lookup(axis: int) -> bool:
        length = picks.shape[axis]
        if length != 1 and exceeds(2 * picks.sizes[axis], length):  # A slice, under `vmap`.
            return False
        if not exceeds(length, picks.count) and _is_sort_order(indices[0]):
            return False
        if axis == 0:
            return not one_from_each_row  # As in a loss: `logits[arange(n), labels]`.
        # Fixed indices into a later and shorter axis choose columns, as in `x[:, [0, 2]]`.
        is_along_a_row = any(exceeds(earlier, length) for earlier in picks.shape[:axis])
        return not is_along_a_row or _depends_on_input(indices[0])

    return list(filter(is_lookup, picks.indexed))


def picks_from_a_layer(node: Node, sources: Iterable[Variable]) -> bool:
    """Returns whether it picks single logits, or one position, from the output of a layer."""
    describe = known(node).picks
    if describe is None:
        return False
    picks = describe(node)
    picks_elements = len(picks.shape) > 1 and math.prod(picks.sizes) == 1
    is_layer = any(x.made_by(lax.dot_general_p, lax.conv_general_dilated_p) for x in sources)
    return is_layer and (picks_elements or picks.count == 1)


def index_operands(node: Node) -> list[Variable]:
    if role(node) == Role.CUT:
        return node.inputs[1:]
    return node.inputs[2:] if role(node) == Role.JOIN else node.inputs[1:2]


def id_arguments(graph: Graph, node: Node) -> set[Variable]:
    """Returns the program's arguments from which the ids of a lookup are computed."""

    def operands(variable: Variable) -> Iterable[Variable]:
        origin = graph.origin(variable)
        if origin is None:
            return ()
        wired = [wire.source for wire in origin.wires if wire.target is variable]
        return (x for x in wired or origin.inputs if not x.is_float)

    return set(reachable(index_operands(node), operands)).intersection(graph.inputs)


def _integers_behind(index: Variable) -> Iterator[Variable]:
    def operands(variable: Variable) -> Iterable[Variable]:
        inputs = variable.maker.inputs if variable.maker else ()
        return (x for x in inputs if not x.is_float)

    return reachable([index], operands)


def _depends_on_input(index: Variable) -> bool:
    """Returns whether it is data, as ids are, and not a fixed choice such as a list of columns."""
    return any(x.maker is None and x.constant is None for x in _integers_behind(index))


def _is_sort_order(index: Variable) -> bool:
    """Returns whether it is the permutation by which the derivative of a sort gathers."""
    is_sorted = any(x.made_by(lax.sort_p) for x in _integers_behind(index))
    return is_sorted and not _depends_on_input(index)


class Trail(NamedTuple):
    """An axis that the rows of a lookup have been followed to."""

    axis: Axis
    through: Node | None = None  # The last operation on the way.
    is_computed: bool = False  # There was arithmetic on the way, and not only moves.
    is_frozen: bool = False  # There was a `stop_gradient`.


def towards_tables(flow: Flow, starts: Iterable[Axis]) -> Iterator[Trail]:
    """Follows axes back from a lookup, as far as the start of the differentiated function."""
    return reachable(map(Trail, starts), _Walk(flow, is_transposed=False).onward)


def towards_gradients(flow: Flow, starts: Iterable[Axis]) -> Iterator[Trail]:
    """Follows axes on from the transpose of a lookup, as far as the end of the backward pass."""
    return reachable(map(Trail, starts), _Walk(flow, is_transposed=True).onward)


class _Walk(NamedTuple):
    flow: Flow
    is_transposed: bool

    def onward(self, trail: Trail) -> Iterator[Trail]:
        for edge in self._edges(trail.axis):
            node = edge.node
            is_computed = trail.is_computed or not _only_moves(node)
            if not edge.source.variable.is_inexact or self._is_another_lookup(edge):
                continue
            if not (is_computed and self._adds_a_batch(edge)):
                is_frozen = trail.is_frozen or node.primitive is lax.stop_gradient_p
                yield Trail(edge.source, node, is_computed, is_frozen)

    def _edges(self, axis: Axis) -> list[Edge]:
        """Returns the next edges to follow. In the backward pass they are reversed, so that in both
        directions an edge's source is the end nearer to the table, or to its gradient.
        """
        if self.is_transposed:
            onward = (edge for edge in self.flow.out_of(axis) if edge.node.site.backward)
            return [edge._replace(source=edge.target, target=edge.source) for edge in onward]
        return self.flow.into(axis) if self.flow.program.is_differentiated(axis.variable) else []

    def _is_another_lookup(self, edge: Edge) -> bool:
        """Returns whether the rows come from an earlier lookup, and so are activations.

        The first index of `tables[i][ids]` does not count, since it only chooses a table.
        """
        node, trait = edge.node, Trait.LOOKUP_TRANSPOSE if self.is_transposed else Trait.LOOKUP
        if not has(node, trait) or edge.target.variable is node.inputs[0]:
            return False
        lengths = [node.inputs[0].shape[axis] for axis in looked_up_axes(node)]
        if edge.kind == Coupling.FREE:
            return not all(exceeds(edge.target.length, length) for length in lengths)
        is_window = role(node) in MOVES and edge.target.length != 1
        return bool(lengths) and not is_window

    def _adds_a_batch(self, edge: Edge) -> bool:
        """Returns whether another operand adds axes in front, as the batch `x` does in `x @ w`.

        The array that was followed is then a layer's weight, and no table.
        """
        for number in range(edge.target.number):
            others = self._edges(Axis(edge.target.variable, number))
            if all(other.source.variable is not edge.source.variable for other in others):
                return True
        return False


def _only_moves(node: Node) -> bool:
    # These are the transposes of using an array twice, and of a broadcast.
    if node.site.backward and node.primitive in (add_jaxvals_p, lax.reduce_sum_p):
        return True
    only_chooses = bool(node.bodies) or node.primitive is lax.select_n_p
    return only_chooses or role(node) in {*MOVES, Role.CAST}
