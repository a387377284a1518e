"""Lists the operations that a rule may use, and applies them to the values of a kernel's threads.

Mosaic GPU compiles some operations to wrong code without an error. So an operation is listed here
only if tests/kernels/formulas.py compares its machine code with XLA.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.typing import DTypeLike

from pallas_kernels.threads import Threads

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
    # In float64 these compile to function calls and lookup tables, which the tests' emulator of the
    # GPU cannot run.
    **dict.fromkeys(["sin", "cos", "pow"], ("float32",)),
    **dict.fromkeys(["and", "or", "xor", "not"], _BITS),
    **dict.fromkeys(["shift_right_logical", "look_up"], ("uint32",)),
}
# Pallas lacks these, so `Threads.math` takes them from libdevice.
_FROM_LIBRARY = ("acosh", "atanh", "ceil", "cosh", "expm1", "floor", "log1p", "pow", "sinh")


def refusal(formula: ClosedJaxpr) -> str | None:
    """Returns why a kernel cannot be trusted with a jaxpr on scalars, or None if it can."""
    for aval in formula.in_avals:
        if aval.dtype.name not in DTYPES:
            return f"it does not take {aval.dtype.name}"
    for eqn in formula.eqns:
        if not _is_tested(eqn):
            given = ", ".join(x.aval.str_short(short_dtypes=True) for x in eqn.invars)
            return f"its formula has {eqn.primitive.name} on ({given})"
    return None


def apply(eqn: JaxprEqn, operands: list[Array], threads: Threads) -> Array:
    """Applies an equation that was traced on scalars to the values of all threads.

    The result has the smallest shape that it can. So a value that depends only on scalars, and on
    state that has one number for each row, is computed once for a thread, and not for each of its
    elements.
    """
    name, shape = eqn.primitive.name, max((jnp.shape(x) for x in operands), key=len)
    operands = [jnp.broadcast_to(x, shape) if jnp.ndim(x) else x for x in operands]
    if name in _FROM_LIBRARY:
        return threads.math(name, *in_one_shape(*operands))
    return _REPLACEMENTS.get(name, eqn.primitive.bind)(*operands, **eqn.params)


def _is_tested(eqn: JaxprEqn) -> bool:
    avals = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    scalars = [x for x in avals if isinstance(x, ShapedArray) and not x.shape]
    if not eqn.invars or len(eqn.outvars) != 1 or len(scalars) < len(avals):
        return False
    if eqn.params.get("accuracy") is not None:
        return False
    *operands, result = (x.dtype.name for x in scalars)
    if eqn.primitive is lax.convert_element_type_p:
        return _converts(operands[0], result, is_constant=isinstance(eqn.invars[0], Literal))
    if eqn.primitive is lax.bitcast_convert_type_p:
        return {operands[0], result} == {"float32", "uint32"}
    if eqn.primitive is lax.select_n_p and operands[0] != "bool":
        return False
    return operands[-1] in TESTED.get(eqn.primitive.name, ())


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


def _convert(x: Array, *, new_dtype: DTypeLike, **_: object) -> Array:
    if x.dtype == jnp.bool_:
        return _select(x, jnp.zeros((), new_dtype), jnp.ones((), new_dtype))
    if new_dtype == jnp.bool_:  # Mosaic would keep the lowest bit.
        return x != 0
    return lax.convert_element_type(x, new_dtype)


def _sign(x: Array) -> Array:
    """Returns the sign, and keeps NaN and -0, which Mosaic's own `sign` loses."""
    one = jnp.ones((), x.dtype)
    return _select(x > 0, _select(x < 0, x, -one), one)


def _integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y == 0:
        return jnp.ones((), x.dtype)
    return x if y == 1 else lax.integer_pow(x, y)


# Mosaic GPU lacks these operations or gets them wrong. Or, as for `broadcast_in_dim`, the traced
# equation has the shape `[]` among its parameters, and so cannot be applied to arrays.
_REPLACEMENTS: dict[str, Callable[..., Array]] = {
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
