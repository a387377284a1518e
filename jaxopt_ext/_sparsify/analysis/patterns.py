"""Recognizes squares and symmetric clips, which JAX programs spell in several ways."""

from jax import lax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.analysis import aliases


def squared(variable: Variable) -> Variable | None:
    """Returns the array of which `variable` is the square, if it is one."""
    node = variable.made_by(lax.square_p, lax.mul_p, lax.integer_pow_p)
    if node is None or node.inputs[0] is not node.inputs[-1] or node.params.get("y", 2) != 2:
        return None
    return node.inputs[0]


def clipped_around_zero(node: Node) -> Variable | None:
    """Returns `x`, if `node` is the last operation of `clip(x, -limit, limit)`."""
    if node.primitive is lax.clamp_p:
        low, clipped, high = node.inputs
        return clipped if _is_negation(low, high) else None
    if node.primitive not in (lax.min_p, lax.max_p):
        return None
    is_upper = node.primitive is lax.min_p
    for partly, outer in (node.inputs, node.inputs[::-1]):
        inner = partly.made_by(lax.max_p if is_upper else lax.min_p)
        for clipped, limit in (inner.inputs, inner.inputs[::-1]) if inner else ():
            low, high = (limit, outer) if is_upper else (outer, limit)
            if _is_negation(low, high):
                return clipped
    return None


def _is_negation(low: Variable, high: Variable) -> bool:
    negative, limit = _uncast_scalar(low), _uncast_scalar(high)
    negation = negative and negative.made_by(lax.neg_p)
    return bool(negation and limit and _uncast_scalar(negation.inputs[0]) is limit)


def _uncast_scalar(variable: Variable) -> Variable | None:
    scalar = aliases.scalar_behind(variable)
    cast = scalar and scalar.made_by(lax.convert_element_type_p)
    return _uncast_scalar(cast.inputs[0]) if cast else scalar
