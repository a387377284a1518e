"""Seeing through `ravel_pytree`, so that a flattened gradient need not be cut into elements."""

from typing import Any

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, role

_MOST_NESTING = 8


def holds_rows(scope: Scope, variable: Variable) -> bool:
    """Whether a gradient was flattened into it."""
    return scope.holds_rows(_flattened_into(variable))


def _is_flattening(node: Node | None) -> bool:
    flattens = node and role(node) in (Role.RESHAPE, Role.JOIN) and len(node.outputs[0].shape) == 1
    return bool(node and flattens and node.name in ("reshape", "concatenate"))


def _arrays(node: Node) -> list[Variable]:
    return [x for x in node.inputs if x.shape]


def _flattened_into(variable: Variable, depth: int = _MOST_NESTING) -> list[Variable]:
    """The arrays that were made flat, and then computed on elementwise."""
    node = variable.maker
    if node is None or not depth or len(variable.shape) != 1:
        return []
    if _is_flattening(node):
        return [y for x in node.inputs for y in _flattened_into(x, depth - 1) or [x]]
    if role(node) not in POINTWISE or any(x.shape != variable.shape for x in _arrays(node)):
        return []
    first, *others = [_flattened_into(x, depth - 1) for x in _arrays(node)] or [[]]
    agree = all([x.shape for x in other] == [x.shape for x in first] for other in others)
    return first if agree else []


def pieces(scope: Scope, variable: Variable, depth: int = _MOST_NESTING) -> list[Variable]:
    """The elements of `variable`, computed in the shapes that they had before they were flat."""
    node: Any = variable.maker
    if not _flattened_into(variable, depth):
        return [variable]
    if _is_flattening(node):
        return [piece for x in node.inputs for piece in pieces(scope, x, depth - 1)]
    split = {x: pieces(scope, x, depth - 1) for x in dict.fromkeys(_arrays(node))}
    if role(node) == Role.IDENTITY and node.name != "stop_gradient":
        return split[node.inputs[0]]
    results = []
    for i, first in enumerate(next(iter(split.values()))):
        operands = [split[x][i] if x in split else x for x in node.inputs]
        results.append(Variable(first.aval.update(dtype=variable.aval.dtype)))
        scope.evaluate(scope, Node(node.primitive, node.params, operands, results[-1:], node.site))
    return results
