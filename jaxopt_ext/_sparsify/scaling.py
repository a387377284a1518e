"""The numbers by which a chain multiplies an update, after the optimizer that made it."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxopt_ext._sparsify import facts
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
    for source, own in _ways_in(node, result):
        if (earlier := factors(source, update)) is not None:
            return earlier + own
    return None


def _ways_in(node: Node, result: Variable) -> Iterator[tuple[Variable, list[Factor]]]:
    """Each operand of which `result` may be a multiple."""
    if role(node) in (Role.CAST, Role.IDENTITY):
        yield node.inputs[0], []
    elif role(node) == Role.BRANCHES:
        yield from ((wire.source, []) for wire in node.exits if wire.target is result)
    elif node.name == "select_n" and facts.scalar_behind(node.inputs[0]):
        yield from ((case, []) for case in node.inputs[1:])
    elif node.name == "div" and (divisor := facts.scalar_behind(node.inputs[1])):
        yield node.inputs[0], [Factor(divisor, divides=True)]
    elif node.name == "mul":
        for array, other in (node.inputs, node.inputs[::-1]):
            if scalar := facts.scalar_behind(other):
                yield array, [] if _is_switch(scalar) else [Factor(scalar)]


def _is_switch(scalar: Variable) -> bool:
    """A flag as a number, by which `optax.MultiSteps` holds an update back."""
    while cast := scalar.made_by("convert_element_type"):
        (scalar,) = cast.inputs
    return scalar.aval.dtype == jnp.bool_
