"""Tells which operations would cost a whole table, if they were to run as they are written."""

from collections.abc import Callable

from jax.core import ShapedArray

from jaxopt_ext._core.graph import Graph, Node, Variable, reachable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.analysis import aliases
from jaxopt_ext._sparsify.analysis.lag import passes_on, writes_rows
from jaxopt_ext._sparsify.analysis.survey.tables import is_large
from jaxopt_ext._sparsify.primitives import MOVES, Role, role


def reads_all_of(node: Node, operand: Variable) -> bool:
    """Returns whether `node` reads all, or most, of an operand that is in memory."""
    if role(node) in MOVES and node.site.differentiated:  # XLA fuses it into the lookup.
        return False
    if role(node) in (Role.GATHER, Role.CUT):
        return exceeds(2 * node.outputs[0].size, operand.size)
    if role(node) == Role.BRANCHES:  # The user's own `cond` may be rare, but the model's is not.
        return node.site.differentiated
    has_refs = not all(isinstance(x.aval, ShapedArray) for x in (*node.inputs, *node.outputs))
    is_in_place = writes_rows(node) and operand is node.inputs[0]
    return not (has_refs or is_in_place or aliases.is_free(node) or passes_on(node))


def summaries_of(
    program: Graph, table: Variable, is_computed: Callable[[Variable], bool]
) -> list[Variable]:
    """Returns the small results, such as a norm, that have been computed from all of `table`."""

    def is_small(variable: Variable) -> bool:
        return exceeds(table.size, 2 * variable.size)

    def results(variable: Variable) -> list[Variable]:
        users = [] if is_small(variable) else [use.node for use in program.uses(variable)]
        readers = (x for x in users if x and not x.site.differentiated and role(x) != Role.GATHER)
        return [x for node in readers for x in node.outputs if is_computed(x)]

    found = [x for x in reachable([table], results) if is_small(x) and x.is_float]
    return [x for x in found if x.maker in program.live] if found else []


def is_made_by_model(variable: Variable) -> bool:
    """Returns whether it is a large array that the forward pass computes, as a dropout mask is."""
    node = unmoved(variable).maker
    return is_large(variable) and node is not None and node.site.differentiated


def unmoved(variable: Variable) -> Variable:
    """Returns the array of which `variable` is a slice or a rearrangement."""
    while (node := variable.maker) and (role(node) in MOVES or aliases.is_free(node)):
        variable = node.inputs[0]
    return variable
