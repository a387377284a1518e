"""The operations that a rule may use, and how a kernel does those that Mosaic GPU lacks.

Mosaic GPU compiles some operations to wrong code without a word. So one is listed here only once
tests/kernels/formulas.py has it, which holds its machine code against XLA.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

_FLOATS = ("float32", "float64")
_SIGNED = (*_FLOATS, "int32")
_NUMBERS = (*_SIGNED, "uint32")
_BITS = ("bool", "int32", "uint32")
_ALL_FLOATS = ("bfloat16", "float16", *_FLOATS)  # Those of 16 bits are only stored and converted.
DTYPES = (*_ALL_FLOATS, *_BITS)

# For each primitive, the dtypes that its last operand may have.
TESTED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["broadcast_in_dim", "copy", "stop_gradient"], DTYPES),
    **dict.fromkeys(["eq", "ne", "select_n"], (*_NUMBERS, "bool")),
    **dict.fromkeys(["lt", "le", "gt", "ge", "max", "min", "clamp"], _NUMBERS),
    **dict.fromkeys(["add", "sub", "mul", "square", "integer_pow"], _NUMBERS),
    **dict.fromkeys(["abs", "neg", "sign"], _SIGNED),
    **dict.fromkeys(["div", "sqrt", "rsqrt", "floor", "ceil", "is_finite"], _FLOATS),
    **dict.fromkeys(["group_sum", "group_max"], _FLOATS),
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log1p", "logistic"], _FLOATS),
    **dict.fromkeys(["tanh", "sinh", "cosh", "acosh", "atanh"], _FLOATS),
    # In float64 these have calls and tables, which the tests cannot run.
    **dict.fromkeys(["sin", "cos", "pow"], ("float32",)),
    **dict.fromkeys(["and", "or", "xor", "not"], _BITS),
    **dict.fromkeys(["shift_right_logical", "look_up"], ("uint32",)),
}
# Those for which a kernel asks `Threads.math`.
FROM_LIBRARY = ("acosh", "atanh", "ceil", "cosh", "expm1", "floor", "log1p", "pow", "sinh")


def is_tested(eqn: JaxprEqn) -> bool:
    """For an equation of a rule that is traced on one element."""
    name = eqn.primitive.name
    avals: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    if not eqn.invars or len(eqn.outvars) != 1 or eqn.params.get("accuracy") is not None:
        return False
    if any(x.shape for x in avals):
        return False
    *operands, result = (x.dtype.name for x in avals)
    if name == "convert_element_type":
        return _converts(operands[0], result, is_constant=isinstance(eqn.invars[0], Literal))
    if name == "bitcast_convert_type":
        return {operands[0], result} == {"float32", "uint32"}
    if name == "select_n" and operands[0] != "bool":
        return False
    return operands[-1] in TESTED.get(name, ())


def _converts(source: str, result: str, is_constant: bool) -> bool:
    if source in _ALL_FLOATS:  # What a float beyond an integer's range gives is not defined.
        return result in _ALL_FLOATS or (result == "bool" and source in _FLOATS)
    # With `jax_enable_x64` a Python integer is an int64.
    is_known = source in _BITS or (is_constant and source == "int64")
    return is_known and result in (*_NUMBERS, "bool")


def in_one_shape(*operands: Array) -> list[Array]:
    shape = max((jnp.shape(x) for x in operands), key=len)
    return [jnp.broadcast_to(x, shape) for x in operands]


def _select(*operands: Array) -> Array:
    return lax.select_n(*in_one_shape(*operands))


def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    if x.dtype == jnp.bool_:
        return _select(x, jnp.zeros((), new_dtype), jnp.ones((), new_dtype))
    if new_dtype == jnp.bool_:  # Mosaic would keep the lowest bit.
        return x != 0
    return lax.convert_element_type(x, new_dtype)


def _sign(x: Array) -> Array:
    """Mosaic's loses NaN and -0."""
    one = jnp.ones((), x.dtype)
    return _select(x > 0, _select(x < 0, x, -one), one)


def _integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y == 0:
        return jnp.ones((), x.dtype)
    return x if y == 1 else lax.integer_pow(x, y)


# What Mosaic GPU lacks or has wrong, and what a trace on scalars has tied to their shape.
REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "broadcast_in_dim": lambda x, **_: x,
    "clamp": lambda low, x, high: lax.min(lax.max(low, x), high),
    "convert_element_type": _convert,
    "copy": lambda x: x,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: lax.abs(x) < jnp.inf,
    "not": lambda x: x ^ jnp.array(-1).astype(x.dtype),
    "select_n": _select,
    "sign": _sign,
    "stop_gradient": lambda x: x,
}
