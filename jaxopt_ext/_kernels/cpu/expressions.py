"""Translates a jaxpr on scalars into a graph of C expressions."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._core.jaxprs import evaluate
from jaxopt_ext._kernels.elementwise import REDUCTIONS, group_max_p, look_up_p

# The names that runtime/arithmetic.h gives to dtypes.
C_TYPES = {
    "float32": "f32",
    "float64": "f64",
    "bfloat16": "bf16",
    "float16": "f16",
    "bool": "flag",
    "int32": "i32",
    "uint32": "u32",
    "int64": "i64",
    "uint64": "u64",
}
_STORED_ONLY = ("bf16", "f16")
_FLOATS = ("f32", "f64")
_ARITHMETIC = (*_FLOATS, "i32", "u32", "i64", "u64")
_SIGNED = (*_FLOATS, "i32", "i64")
_BITS = ("flag", "i32", "u32", "i64", "u64")
_NUMBERS = (*_FLOATS, *_BITS)
# C leaves the overflow of signed integers undefined, so they are computed as unsigned ones.
_WRAPPING = {"i32": "(u32)", "i64": "(u64)"}
# These call the C library, which is slow, and keeps their loop from being vectorized.
_LIBRARY_CALLS = ("log", "log1p", "expm1", "sin", "cos", "sinh", "cosh", "acosh", "atanh")
_SLOW = (*_LIBRARY_CALLS, "pow")
# A result of these is cheaper to store than to compute again.
_COSTLY = (*_SLOW, "div", "exp", "logistic", "rsqrt", "sqrt", "tanh")

# For each primitive: its C, and the types that its last operand may have. `{type}` is that type.
_OPERATIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "add": ("{wrapping}{0} + {1}", _ARITHMETIC),
    "sub": ("{wrapping}{0} - {1}", _ARITHMETIC),
    "mul": ("{wrapping}{0} * {1}", _ARITHMETIC),
    "neg": ("-{wrapping}{0}", _ARITHMETIC),
    "square": ("{wrapping}{0} * {0}", _ARITHMETIC),
    "div": ("{0} / {1}", _FLOATS),
    "abs": ("abs_{type}({0})", _SIGNED),
    "sign": ("pick_{type}({0} > 0, 1, pick_{type}({0} < 0, -1, {0}))", _SIGNED),
    "floor": ("FOR_FLOAT(floor, {0})", _FLOATS),
    "ceil": ("FOR_FLOAT(ceil, {0})", _FLOATS),
    "is_finite": ("abs_{type}({0}) < INFINITY", _FLOATS),
    "sqrt": ("sqrt_{type}({0})", _FLOATS),
    "rsqrt": ("1 / sqrt_{type}({0})", _FLOATS),
    "exp": ("exp_{type}({0})", _FLOATS),
    "exp2": ("exp_{type}(({type})0x1.62e42fefa39efp-1 * {0})", _FLOATS),  # ln(2), as XLA does it.
    "tanh": ("tanh_{type}({0})", _FLOATS),
    "logistic": ("1 / (1 + exp_{type}(-{0}))", _FLOATS),
    **{name: (f"FOR_FLOAT({name}, {{0}})", _FLOATS) for name in _LIBRARY_CALLS},
    "pow": ("pow_{type}({0}, {1})", _FLOATS),
    "max": ("max_{type}({0}, {1})", _ARITHMETIC),
    "min": ("min_{type}({0}, {1})", _ARITHMETIC),
    "clamp": ("min_{type}(max_{type}({0}, {1}), {2})", _ARITHMETIC),
    "eq": ("{0} == {1}", _NUMBERS),
    "ne": ("{0} != {1}", _NUMBERS),
    "lt": ("{0} < {1}", _NUMBERS),
    "le": ("{0} <= {1}", _NUMBERS),
    "gt": ("{0} > {1}", _NUMBERS),
    "ge": ("{0} >= {1}", _NUMBERS),
    "and": ("{0} & {1}", _BITS),
    "or": ("{0} | {1}", _BITS),
    "xor": ("{0} ^ {1}", _BITS),
    "not": ("!{0}", ("flag",)),
    "shift_right_logical": ("pick_u32({1} < 32, {0} >> ({1} & 31), 0)", ("u32",)),
    "select_n": ("pick_{type}({0}, {2}, {1})", _NUMBERS),
}
_IDENTITIES = ("broadcast_in_dim", "copy", "reshape", "stop_gradient")


class Unprintable(Exception):
    """The formula has an operation or a dtype that cannot be printed. The message names it."""


class Level(IntEnum):
    """How often a value changes. A line is a row or a group, as runtime/block.h explains."""

    STEP = 0
    LINE = 1
    ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Expression:
    type: str
    level: Level
    text: str  # With `{0}`, `{1}`, ... for the operands.
    operands: tuple["Expression", ...] = ()
    stage: int = 0  # How many passes over its group must end before it is known.
    is_costly: bool = False  # It, or an operand on its own level, is one of `_COSTLY`.
    calls_library: bool = False


class Reduction(NamedTuple):
    """A sum or a maximum over a group. The runtime keeps both kinds in `block->sums`."""

    terms: Expression
    is_max: bool


def c_type(dtype: DTypeLike) -> str:
    name = jnp.dtype(dtype).name
    if name not in C_TYPES:
        raise Unprintable(f"it does not take {name}")
    return C_TYPES[name]


@dataclass
class Translator:
    """Turns jaxprs on scalars into expressions, and collects what must be computed before them."""

    reductions: list[Reduction] = field(default_factory=list)  # In the order of `block->sums`.
    _known: dict[Hashable, Expression] = field(default_factory=dict)

    def translate(self, jaxpr: ClosedJaxpr, inputs: Sequence[Expression]) -> list[Expression]:
        return evaluate(jaxpr, inputs, self._equation, lambda *x: self._once(_constant(*x)))

    def _once(self, x: Expression) -> Expression:
        """Reuses an equal expression, which the C compiler cannot do for values in buffers."""
        return self._known.setdefault((x.type, x.text, x.operands), x)

    def _equation(self, eqn: JaxprEqn, operands: list[Expression]) -> list[Expression]:
        if eqn.primitive in REDUCTIONS:
            (terms,) = operands
            if terms.type not in _FLOATS:
                raise Unprintable(f"its formula has {eqn.primitive.name} on ({terms.type})")
            text = f"block->sums[{len(self.reductions)}][i]"
            self.reductions.append(Reduction(terms, is_max=eqn.primitive is group_max_p))
            return [Expression(terms.type, Level.LINE, text, stage=terms.stage + 1)]
        if eqn.primitive is lax.integer_pow_p and operands[0].type in _ARITHMETIC:
            return [_integer_power(operands[0], eqn.params["y"])]
        result = self._once(_operation(eqn, operands))
        if eqn.primitive.name in _IDENTITIES:
            return operands
        if eqn.primitive is lax.select_n_p and operands[1] is operands[2]:  # As in `rule.root`.
            return [operands[1]]
        return [result]


def _operation(eqn: JaxprEqn, operands: list[Expression]) -> Expression:
    aval = eqn.outvars[0].aval
    assert isinstance(aval, ShapedArray)
    result = c_type(aval.dtype)
    text = None if aval.shape else _text(eqn, [x.type for x in operands], result)
    if text is None:
        types = ", ".join(x.type for x in operands)
        raise Unprintable(f"its formula has {eqn.primitive.name} on ({types})")
    level, stage = max(x.level for x in operands), max(x.stage for x in operands)
    is_costly = eqn.primitive.name in _COSTLY or any(
        x.is_costly for x in operands if x.level == level
    )
    return Expression(
        result, level, text, tuple(operands), stage, is_costly, eqn.primitive.name in _SLOW
    )


def _integer_power(x: Expression, exponent: int) -> Expression:
    """Raises `x` to a power by repeated squaring, in XLA's order, so that both round alike."""

    def combined(text: str, *operands: Expression) -> Expression:
        is_costly = x.is_costly or exponent < 0
        return Expression(x.type, x.level, _for_type(text, x.type), operands, x.stage, is_costly)

    if exponent == 0:
        return Expression(x.type, Level.STEP, "1")
    if exponent < 0:  # JAX allows it only for floats.
        return combined("1 / {0}", _integer_power(x, -exponent))
    product, _ = _OPERATIONS["mul"]
    squares = [x]
    while len(squares) < exponent.bit_length():
        squares.append(combined(product, squares[-1], squares[-1]))
    factors = [square for bit, square in enumerate(squares) if exponent >> bit & 1]
    return functools.reduce(functools.partial(combined, product), factors)


def _for_type(text: str, type: str) -> str:
    return text.replace("{type}", type).replace("{wrapping}", _WRAPPING.get(type, ""))


def _text(eqn: JaxprEqn, operands: list[str], result: str) -> str | None:
    """Returns the C for an equation whose operands have these types, or None if there is none."""
    primitive = eqn.primitive
    if primitive.name in _IDENTITIES:
        return "{0}"
    if primitive is look_up_p:
        return "HISTORY[{0}]"
    if primitive is lax.convert_element_type_p:
        return conversion(operands[0], result)
    if primitive is lax.bitcast_convert_type_p:
        exists = {operands[0], result} in ({"f32", "u32"}, {"f64", "u64"})
        return f"bitcast_{operands[0]}_{result}({{0}})" if exists else None
    if primitive is lax.not_p and result != "flag":
        return "~{0}"
    if primitive is lax.select_n_p and operands[0] != "flag":
        return None
    text, types = _OPERATIONS.get(primitive.name, ("", ()))
    return _for_type(text, operands[-1]) if operands and operands[-1] in types else None


def conversion(source: str, result: str) -> str | None:
    if source == result:
        return "{0}"
    value = f"widen_{source}({{0}})" if source in _STORED_ONLY else "{0}"
    if result in _STORED_ONLY:
        return f"narrow_{result}((f32){value})"
    if result == "flag":
        return f"{value} != 0"
    if result in _BITS and source not in _BITS:
        return None  # C leaves this undefined for a float that is out of the integer's range.
    return f"({result}){value}"


def _constant(value: ArrayLike, aval: ShapedArray) -> Expression:
    own = c_type(aval.dtype)
    if np.ndim(value):
        raise Unprintable("its formula holds an array")
    number = np.asarray(value).astype(aval.dtype).item()
    if own in _BITS:
        return Expression(own, Level.STEP, f"({own}){int(number) % 2**64}u")
    text = conversion("f64", own)
    assert text is not None
    return Expression(own, Level.STEP, text.format(_float_literal(float(number))))


def _float_literal(number: float) -> str:
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    return number.hex()
