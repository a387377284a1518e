"""The numbers by which a chain multiplies an update, after the optimizer that made it."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxopt_ext._sparsify import facts
from jaxopt_ext._sparsify.graph import Variable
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
    sources: list[Variable] = []
    own: list[Factor] = []
    if role(node) in (Role.CAST, Role.IDENTITY):
        sources = node.inputs[:1]
    elif role(node) == Role.BRANCHES:
        sources = [wire.source for wire in node.exits if wire.target is result]
    elif node.name == "select_n" and facts.scalar_behind(node.inputs[0]):
        sources = node.inputs[1:]
    elif node.name in ("mul", "div"):
        array, other = node.inputs
        if node.name == "mul" and not facts.scalar_behind(other):
            array, other = other, array
        if scalar := facts.scalar_behind(other):
            sources = [array]
            own = [] if _is_switch(scalar) else [Factor(scalar, divides=node.name == "div")]
    for source in sources:
        if (earlier := factors(source, update)) is not None:
            return earlier + own
    return None


def _is_switch(scalar: Variable) -> bool:
    """A flag as a number, by which `optax.MultiSteps` holds an update back."""
    while cast := scalar.made_by("convert_element_type"):
        (scalar,) = cast.inputs
    return scalar.aval.dtype == jnp.bool_
