"""A traced formula as a graph of C expressions on single numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.typing import DTypeLike

from jaxopt_ext._core.jaxprs import AnyJaxpr, evaluate

# Stands for `Setting.group_sum` while a formula is traced on single numbers.
group_sum_p = Primitive("group_sum")
group_sum_p.def_abstract_eval(lambda x: x)

# And for `Setting.look_up`.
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
_WRAPPING = (*_FLOATS, "u32", "u64")  # C leaves the overflow of signed integers undefined.
_BITS = ("flag", "i32", "u32", "i64", "u64")
_NUMBERS = (*_FLOATS, *_BITS)

# For each primitive, its C, and the types of its last operand, `{type}`, for which that is right.
_OPERATIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "add": ("{0} + {1}", _WRAPPING),
    "sub": ("{0} - {1}", _WRAPPING),
    "mul": ("{0} * {1}", _WRAPPING),
    "neg": ("-{0}", _WRAPPING),
    "square": ("{0} * {0}", _WRAPPING),
    "div": ("{0} / {1}", _FLOATS),
    "abs": ("abs_{type}({0})", _FLOATS),
    "sqrt": ("sqrt_{type}({0})", _FLOATS),
    "rsqrt": ("1 / sqrt_{type}({0})", _FLOATS),
    "exp": ("exp_{type}({0})", _FLOATS),
    "log": ("log_{type}({0})", _FLOATS),
    "pow": ("pow_{type}({0}, {1})", _FLOATS),
    "max": ("max_{type}({0}, {1})", _FLOATS),
    "min": ("min_{type}({0}, {1})", _FLOATS),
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
_SLOW = ("log", "pow")  # Calls into the C library.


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

    @property
    def dtype(self) -> jnp.dtype:
        return next(jnp.dtype(name) for name, own in C_TYPES.items() if own == self.type)


def c_type(dtype: DTypeLike) -> str:
    name = jnp.dtype(dtype).name
    if name not in C_TYPES:
        raise Unprintable(f"it does not take {name}")
    return C_TYPES[name]


@dataclass
class Translator:
    """Turns jaxprs on scalars into expressions, and collects what must be computed before them."""

    summands: list[Expression] = field(default_factory=list)  # Of each of `tile->sums`.
    prepared: list[Expression] = field(default_factory=list)  # For each of `tile->prepared`.

    def translate(self, jaxpr: AnyJaxpr, inputs: Sequence[Expression]) -> list[Expression]:
        return evaluate(jaxpr, inputs, self._equation, _constant)

    def _equation(self, eqn: JaxprEqn, operands: list[Expression]) -> list[Expression]:
        if eqn.primitive.name == "jit":
            return self.translate(eqn.params["jaxpr"], operands)
        if eqn.primitive is group_sum_p:
            (summand,) = operands
            text = f"tile->sums[{len(self.summands)}][i]"
            self.summands.append(summand)
            return [Expression(summand.type, Level.LINE, text, stage=summand.stage + 1)]
        result = _operation(eqn, operands)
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
    return Expression(result, level, text, tuple(operands), stage)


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
    if name == "integer_pow" and eqn.params["y"] == 2:
        name = "square"
    if name == "select_n" and operands[0] != "flag":
        return None
    text, types = _OPERATIONS.get(name, ("", ()))
    return text.replace("{type}", operands[-1]) if operands and operands[-1] in types else None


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
