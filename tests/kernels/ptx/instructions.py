"""What each instruction computes. A register is the bits of every thread, as a uint64 array."""

import operator
from functools import partial

import jax.numpy as jnp
import numpy as np

DTYPES = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "ub" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(jnp.bfloat16),
    "pred": np.dtype(bool),
}


def typed(bits, kind):
    dtype = DTYPES[kind]
    return (
        (bits & 1).astype(bool) if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)
    )


def as_bits(values):
    """Signed integers keep their sign in the upper bits, as a wider register needs."""
    if values.dtype.kind in "bi":
        return values.astype(np.int64).view(np.uint64)
    return values.view(f"u{values.dtype.itemsize}").astype(np.uint64)


def execute(name, modifiers, *operands):
    if name not in _OPERATIONS:
        raise NotImplementedError(f"{name}.{'.'.join(modifiers)}: add it to {__name__}")
    with np.errstate(all="ignore"):
        return as_bits(_OPERATIONS[name](modifiers, *operands))


def _plain(function, modifiers, *operands):
    """All of its operands have the instruction's type."""
    unknown = set(modifiers[:-1]) - {"rn", "ftz", "approx", "full"}
    assert not unknown, modifiers
    return function(*(typed(x, modifiers[-1]) for x in operands))


def _add(modifiers, x, y):
    if "rz" not in modifiers:
        return _plain(operator.add, modifiers, x, y)
    assert modifiers == ["rz", "f32"], modifiers
    x, y = typed(x, "f32"), typed(y, "f32")
    nearest = x + y
    is_beyond = np.abs(nearest) > np.abs(x.astype(np.float64) + y)
    return np.where(is_beyond, np.nextafter(nearest, np.float32(0)), nearest)


def _extremum(keeps_nan, drops_nan, join_signs, modifiers, x, y):
    """-0 is less than 0."""
    function, kind = keeps_nan if "NaN" in modifiers else drops_nan, modifiers[-1]
    of_equals = typed(join_signs(x, y), kind)
    x, y = typed(x, kind), typed(y, kind)
    return np.where(x == y, of_equals, function(x, y))


def _multiply(modifiers, x, y, addend=None):
    kind = modifiers[-1]
    x, y = typed(x, kind), typed(y, kind)
    if kind[0] in "su":
        product = as_bits(x) * as_bits(y)
        if "hi" in modifiers:
            assert x.itemsize < 8
            product >>= np.uint64(8 * x.itemsize)
        return product if addend is None else product + addend
    return x * y


def _fused(modifiers, *operands):
    """In float64 the product of two float32 is exact. That of two float64 is only closer."""
    wide = np.longdouble if modifiers[-1] == "f64" else np.float64
    x, y, z = (typed(x, modifiers[-1]).astype(wide) for x in operands)
    exact = x * y + z
    nearest = exact.astype(DTYPES[modifiers[-1]])
    if "rm" in modifiers:
        return np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest)
    return nearest


def _quotient(x, y):
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _compare(modifiers, x, y, other=None):
    relation, *combination, kind = modifiers
    x, y = typed(x, kind), typed(y, kind)
    unordered = (x != x) | (y != y)
    if relation in ("nan", "num"):
        result = unordered == (relation == "nan")
    else:
        name = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(relation, relation[:2])
        result = np.where(unordered, relation.endswith("u"), getattr(operator, name)(x, y))
    return result if other is None else _LOGIC[combination[0]](result, typed(other, "pred"))


def _convert(modifiers, *operands):
    *options, target, source = modifiers
    assert not set(options) - {"rn", "ftz", "sat", *_TO_WHOLE}, modifiers
    values = [typed(x, source) for x in operands]
    for option in set(options) & set(_TO_WHOLE):
        values = [_TO_WHOLE[option](x) for x in values]
    if "sat" in options:
        values = [np.fmin(np.fmax(x, 0), 1) for x in values]
    if target.endswith("x2"):
        high, low = (as_bits(x.astype(DTYPES[target[:-2]])) for x in values)
        return high << np.uint64(16) | low
    return values[0].astype(DTYPES[target])


def _shift(function, modifiers, x, count):
    x = as_bits(typed(x, modifiers[-1])).view(np.int64 if modifiers[-1][0] == "s" else np.uint64)
    return function(x, np.minimum(typed(count, "u32"), 64).astype(x.dtype))


def _field(modifiers, x, start, length):
    at_the_top = x << (64 - start - length)
    dtype = np.int64 if modifiers[-1][0] == "s" else np.uint64
    return at_the_top.view(dtype) >> (64 - length).astype(dtype)


def _permute_bytes(modifiers, low, high, selector):
    assert modifiers == ["b32"], modifiers
    source, result = as_bits(typed(low, "u32")) | high << np.uint64(32), np.zeros_like(low)
    for place in range(4):
        choice = selector >> np.uint64(4 * place)
        byte = source >> (8 * (choice & 7)) & 255
        sign = (byte >> np.uint64(7)) * 255
        result |= np.where(choice & 8, sign, byte) << np.uint64(8 * place)
    return result


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_PLAIN = _LOGIC | {
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "div": _quotient,
    "ex2": np.exp2,
    "lg2": np.log2,
    "neg": operator.neg,
    "not": operator.invert,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "sub": operator.sub,
}
_OPERATIONS = {name: partial(_plain, function) for name, function in _PLAIN.items()} | {
    "add": _add,
    "bfe": _field,
    "cvt": _convert,
    "cvta": lambda modifiers, address: address,
    "fma": _fused,
    "mad": _multiply,
    "max": partial(_extremum, np.maximum, np.fmax, operator.and_),
    "min": partial(_extremum, np.minimum, np.fmin, operator.or_),
    "mul": _multiply,
    "prmt": _permute_bytes,
    "selp": lambda modifiers, x, y, which: np.where(typed(which, "pred"), x, y),
    "setp": _compare,
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
}
