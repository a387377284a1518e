"""Recognizes squares and symmetric clips, which JAX programs spell in several ways."""

import jax.numpy as jnp
from jax import lax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.analysis import aliases, ranges


def squared(variable: Variable) -> Variable | None:
    """Returns the array of which `variable` is the square, if it is one."""
    node = variable.made_by(lax.square_p, lax.mul_p, lax.integer_pow_p)
    if node is None or node.inputs[0] is not node.inputs[-1] or node.params.get("y", 2) != 2:
        return None
    return node.inputs[0]


def summed_squares_of(reduction: Node) -> Variable | None:
    """Returns the array whose squared norm `reduction` takes, if a kernel could take that."""
    if reduction.primitive is not lax.reduce_sum_p:
        return None
    (result,) = reduction.outputs
    is_wide_scalar = not result.shape and result.aval.dtype.itemsize >= 4
    array = _squared_and_widened(reduction.inputs[0]) if is_wide_scalar else None
    return array if array and array.is_float else None


def _squared_and_widened(variable: Variable) -> Variable | None:
    node = variable.maker
    if node and aliases.widens(node):
        return _squared_and_widened(node.inputs[0])
    # Optax adds the square of the imaginary part, which is zero.
    if node and node.primitive is lax.add_p and ranges.is_zero(node.inputs[1]):
        is_alike = node.inputs[0].shape == variable.shape
        return _squared_and_widened(node.inputs[0]) if is_alike else None
    # The kernel computes in float32, and so would hide an overflow of float16.
    return None if variable.aval.dtype == jnp.float16 else squared(variable)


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
