"""Which gathers and slices pick rows by ids, and so may be lookups in a table."""

import math
from collections.abc import Iterable, Iterator

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.flow import Flow, reach
from jaxopt_ext._sparsify.primitives import MOVES, known, role

READS = ("gather", "dynamic_slice")
WRITES = ("scatter-add", "dynamic_update_slice")  # Their transposes.


def looked_up_axes(node: Node) -> list[int]:
    """The axes of its first operand along which a read, or its transpose, picks rows."""
    describe = known(node).picks
    if describe is None or node.name not in READS + WRITES or not node.inputs[0].is_inexact:
        return []
    picks, indices = describe(node), index_operands(node)
    if role(node) in MOVES:
        return [a for a in picks.indexed if not facts.is_constant(indices[a])]

    one_from_each_row = len(picks.indexed) > 1 and picks.count == picks.shape[0]
    if one_from_each_row and not _comes_from_outside(indices[0]):  # A diagonal.
        return []

    def is_lookup(axis: int) -> bool:
        length = picks.shape[axis]
        if length != 1 and exceeds(2 * picks.sizes[axis], length):  # A slice, under `vmap`.
            return False
        if not exceeds(length, picks.count) and _is_an_order(indices[0]):
            return False
        if axis == 0:
            return not one_from_each_row  # As a loss picks: `logits[arange(n), labels]`.
        is_along_a_row = any(exceeds(earlier, length) for earlier in picks.shape[:axis])
        return not is_along_a_row or _comes_from_outside(indices[0])

    return list(filter(is_lookup, picks.indexed))


def picks_from_a_layer(node: Node, sources: Iterable[Variable]) -> bool:
    """As a loss picks the logit of a label, or a model its last position. That is no lookup."""
    describe = known(node).picks
    if describe is None:
        return False
    picks = describe(node)
    picks_elements = len(picks.shape) > 1 and math.prod(picks.sizes) == 1
    makers = (variable.maker for variable in sources)
    is_layer = any(x and x.name in ("dot_general", "conv_general_dilated") for x in makers)
    return is_layer and (picks_elements or picks.count == 1)


def index_operands(node: Node) -> list[Variable]:
    if role(node) not in MOVES:
        return node.inputs[1:2]
    return node.inputs[1:] if node.name in READS else node.inputs[2:]


def id_origins(flow: Flow, node: Node) -> set[Variable]:
    """The arguments that its ids are computed from, through any loops and branches."""

    def operands(variable: Variable) -> Iterable[Variable]:
        origin = flow.origin(variable)
        if origin is None:
            return ()
        wired = [x.source for x in (*origin.entries, *origin.exits) if x.target is variable]
        return (x for x in wired or origin.inputs if not x.is_float)

    return set(reach(index_operands(node), operands)).intersection(flow.program.inputs)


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
