"""The numbers by which a chain multiplies an update, after the optimizer that made it."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxopt_ext._sparsify import facts
from jaxopt_ext._sparsify.flow import reach
from jaxopt_ext._sparsify.graph import Node, Variable
from jaxopt_ext._sparsify.primitives import Role, role


class Factor(NamedTuple):
    scalar: Variable
    divides: bool = False


def factors(result: Variable, update: Variable) -> list[Factor] | None:
    """Those that lead from `update` to `result`, on a step that is taken. None if more does."""
    if result is update:
        return []
    node = result.maker
    if node is None or result.shape != update.shape:
        return None
    for source, own in _ways_in(node, result, update):
        if (earlier := factors(source, update)) is not None:
            return earlier + own
    return None


def _ways_in(
    node: Node, result: Variable, update: Variable
) -> Iterator[tuple[Variable, list[Factor]]]:
    """Each operand of which `result` may be a multiple."""
    if role(node) in (Role.CAST, Role.IDENTITY):
        yield node.inputs[0], []
    elif role(node) == Role.BRANCHES:
        # Another branch then skips the whole step, and not just its update.
        around = (body for body in node.bodies if any(x is update.maker for x in body.walk()))
        yield from ((body.outputs[node.outputs.index(result)], []) for body in around)
    elif node.name == "mul" and node.site.is_inside("MultiSteps"):  # It skips steps by a product.
        yield from ((operand, []) for operand in node.inputs)
    elif node.name == "div" and (divisor := _independent_scalar(node.inputs[1])):
        yield node.inputs[0], [Factor(divisor, divides=True)]
    elif node.name == "mul":
        for array, other in (node.inputs, node.inputs[::-1]):
            if scalar := _independent_scalar(other):
                yield array, [Factor(scalar)]


def _independent_scalar(variable: Variable) -> Variable | None:
    """The number that it is, unless that comes from an update, as a clipping factor does."""
    scalar = facts.scalar_behind(variable)
    sources = reach([scalar], lambda x: x.maker.inputs if x.maker else ()) if scalar else ()
    return None if any(role(x.maker) == Role.OPTIMIZER for x in sources) else scalar
