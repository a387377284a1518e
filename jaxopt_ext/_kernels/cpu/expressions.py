"""A traced formula as a graph of C expressions on single numbers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.typing import DTypeLike

from jaxopt_ext._core.jaxprs import AnyJaxpr, evaluate

# Stands for `Setting.group_sum` while a formula is traced on single numbers.
group_sum_p = Primitive("group_sum")
group_sum_p.def_abstract_eval(lambda x: x)

# And for `Setting.group_max` and `Setting.look_up`.
group_max_p = Primitive("group_max")
group_max_p.def_abstract_eval(lambda x: x)
look_up_p = Primitive("look_up")
look_up_p.def_abstract_eval(lambda index, dtype: index.update(dtype=dtype))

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
# Calls into the C library, which are slow, and make their loop scalar.
_LIBRARY_CALLS = ("log", "log1p", "expm1", "sin", "cos", "sinh", "cosh", "acosh", "atanh")
_SLOW = (*_LIBRARY_CALLS, "pow")
_COSTLY = (*_SLOW, "div", "exp", "logistic", "rsqrt", "sqrt", "tanh")

# For each primitive, its C, and the types of its last operand, `{type}`, for which that is right.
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
    """The formula has something for which there is no C here. The message says what."""


class Level(IntEnum):
    """How often a value changes. runtime/tile.h says what a line is."""

    STEP = 0
    LINE = 1
    ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Expression:
    type: str
    level: Level
    text: str  # With `{0}`, `{1}`, ... for the operands.
    operands: tuple["Expression", ...] = ()
    stage: int = 0  # The passes over its group that must end before it is known.
    is_costly: bool = False  # To compute again, from what changes less often.
    calls_library: bool = False

    @property
    def dtype(self) -> jnp.dtype:
        return next(jnp.dtype(name) for name, own in C_TYPES.items() if own == self.type)


class Reduction(NamedTuple):
    """A sum or a maximum over a group. The runtime calls both sums."""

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

    reductions: list[Reduction] = field(default_factory=list)  # For each of `tile->sums`.
    prepared: list[Expression] = field(default_factory=list)  # For each of `tile->prepared`.
    _known: dict[tuple[Any, ...], Expression] = field(default_factory=dict)

    def translate(self, jaxpr: AnyJaxpr, inputs: Sequence[Expression]) -> list[Expression]:
        return evaluate(jaxpr, inputs, self._equation, lambda *x: self._once(_constant(*x)))

    def _once(self, x: Expression) -> Expression:
        """The compiler cannot tell that two values of a line are equal once they are in buffers."""
        return self._known.setdefault((x.type, x.text, x.operands), x)

    def _equation(self, eqn: JaxprEqn, operands: list[Expression]) -> list[Expression]:
        if eqn.primitive.name == "jit":
            return self.translate(eqn.params["jaxpr"], operands)
        if eqn.primitive in (group_sum_p, group_max_p):
            (terms,) = operands
            if terms.type not in _FLOATS:
                raise Unprintable(f"its formula has {eqn.primitive.name} on ({terms.type})")
            text = f"tile->sums[{len(self.reductions)}][i]"
            self.reductions.append(Reduction(terms, is_max=eqn.primitive is group_max_p))
            return [Expression(terms.type, Level.LINE, text, stage=terms.stage + 1)]
        if eqn.primitive.name == "integer_pow" and operands[0].type in _ARITHMETIC:
            return [_integer_power(operands[0], eqn.params["y"])]
        result = self._once(_operation(eqn, operands))
        if result.level == Level.STEP and eqn.primitive.name in _SLOW:
            text = f"({result.type})tile->prepared[{len(self.prepared)}]"
            self.prepared.append(result)
            return [Expression(result.type, Level.STEP, text)]
        return [result]


def _operation(eqn: JaxprEqn, operands: list[Expression]) -> Expression:
    aval: Any = eqn.outvars[0].aval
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
    """By repeated squaring, in the order that XLA takes."""

    def combined(text: str, *operands: Expression) -> Expression:
        return Expression(x.type, x.level, _for_type(text, x.type), operands, x.stage)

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
    name = eqn.primitive.name
    if name in _IDENTITIES:
        return "{0}"
    if eqn.primitive is look_up_p:
        return "history[{0}]"
    if name == "convert_element_type":
        return conversion(operands[0], result)
    if name == "bitcast_convert_type" and {operands[0], result} in ({"f32", "u32"}, {"f64", "u64"}):
        return f"bitcast_{operands[0]}_{result}({{0}})"
    if name == "not" and result != "flag":
        return "~{0}"
    if name == "select_n" and operands[0] != "flag":
        return None
    text, types = _OPERATIONS.get(name, ("", ()))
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
        return None  # Undefined in C for a float that is out of range.
    return f"({result}){value}"


def _constant(value: Any, aval: ShapedArray) -> Expression:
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
