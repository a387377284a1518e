"""The table of primitives that act on each row alone, and what each does to rows of zeros."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxopt_ext._mesh import vary_alike
from jaxopt_ext._rows import at_least_float32
from jaxopt_ext._sparsify.values import Dense, RowOp, Value, Zero

# These change only the type or the place of an array.
IDENTITIES = {"copy", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient"}
# These only move elements about.
MOVES = {"broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"}
MOVES |= {"transpose", *IDENTITIES}

# Elementwise, and zero where all operands are.
# fmt: off
_KEEP_ZERO = {
    "abs", "add", "add_any", "asinh", "atan", "cbrt", "ceil", "convert_element_type",
    "erf", "expm1", "floor", "log1p", "max", "min", "neg", "real", "reduce_precision", "round",
    "sign", "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh",
}
_ELEMENTWISE = _KEEP_ZERO | {
    "and", "clamp", "cos", "div", "eq", "exp", "exp2", "ge", "gt", "integer_pow", "is_finite",
    "le", "log", "logistic", "lt", "mul", "ne", "not", "or", "pow", "rem", "rsqrt", "select_n",
    "xor", "acos", "acosh", "asin", "atan2", "atanh", "cosh", "erfc", "erf_inv", "lgamma",
}
# fmt: on
REDUCTIONS = {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}

# For each primitive that is not elementwise: whether it leaves the first axis alone, from its
# parameters, and the parameter that holds the length of that axis.
_SHAPED: dict[str, tuple[Callable[[dict[str, Any]], bool], str | None]] = {
    "broadcast_in_dim": (lambda p: True, "shape"),
    "concatenate": (lambda p: p["dimension"] != 0, None),
    "cumsum": (lambda p: p["axis"] != 0, None),
    "pad": (lambda p: tuple(p["padding_config"][0]) == (0, 0, 0), None),
    "reshape": (lambda p: p["dimensions"] is None, "new_sizes"),
    "rev": (lambda p: 0 not in p["dimensions"], None),
    "slice": (lambda p: True, "limit_indices"),
    "split": (lambda p: p["axis"] != 0, None),
    "squeeze": (lambda p: 0 not in p["dimensions"], None),
    "transpose": (lambda p: p["permutation"][0] == 0, None),
    **dict.fromkeys(REDUCTIONS, (lambda p: 0 not in p["axes"], None)),
}


def row_op(eqn: JaxprEqn, output: int = 0) -> RowOp | None:
    """How to compute some rows of an output of `eqn`, or None if that needs other rows."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    result: Any = eqn.outvars[output].aval
    by_row = tuple(shape[:1] == result.shape[:1] for shape in shapes)
    if name in IDENTITIES:
        return RowOp(name, by_row, lambda ids, x: lax.stop_gradient(x) if "stop" in name else x)
    if name == "iota" and params["dimension"] == 0:
        spread = lambda ids: lax.broadcast_in_dim(ids, ids.shape + result.shape[1:], (0,))
        return RowOp(name, (), lambda ids: spread(ids).astype(result.dtype), uses_ids=True)
    if name == "scatter" and _sets_one_row(eqn):
        return RowOp(name, (True, False, False), _set_one_row, uses_ids=True)

    length = None
    if name in _SHAPED:
        keeps_rows, length = _SHAPED[name]
        if name == "broadcast_in_dim":
            by_row = (by_row[0] and params["broadcast_dimensions"][0] == 0,)
        elif not (by_row[0] and keeps_rows(params)):
            return None
    elif name not in _ELEMENTWISE:
        return None

    def apply(ids: Array, *operands: Array) -> Array:
        own = {key: None if key.endswith("sharding") else x for key, x in params.items()}
        if length:
            own[length] = (ids.size, *params[length][1:])
        out = eqn.primitive.bind(*vary_alike(operands), **own)
        return out[output] if eqn.primitive.multiple_results else out

    return RowOp(name, by_row, apply)


def _sets_one_row(eqn: JaxprEqn) -> bool:
    table, index, row = (var.aval.shape for var in eqn.invars)  # type: ignore[attr-defined]
    dims = eqn.params["dimension_numbers"]
    by_row = dims.scatter_dims_to_operand_dims == (0,) and dims.inserted_window_dims in ((), (0,))
    whole = math.prod(index) == 1 and row in (table[1:], (1, *table[1:]))
    return by_row and whole and eqn.params["mode"] != lax.GatherScatterMode.CLIP


def _set_one_row(ids: Array, rows: Array, index: Array, row: Array) -> Array:
    chosen = (ids == jnp.reshape(index, ())).reshape(ids.shape + (1,) * (rows.ndim - 1))
    return jnp.where(chosen, jnp.reshape(row, rows.shape[1:]), rows)


def zero_rows(eqn: JaxprEqn, args: Sequence[Value], finite: Callable[[Value], bool]) -> Zero:
    """What is known of a row of the result, in which each operand is as its `zero` says."""
    name = eqn.primitive.name
    if name == "mul":
        sparse, other = sorted(args, key=lambda x: x.zero)
        exact = other.zero == Zero.EXACT or finite(other)
        return max(sparse.zero, Zero.EXACT if exact else Zero.OR_NAN)
    if name == "div":
        exact = args[1].known != 0 and args[1].known is not None and finite(args[1])
        zero = max(args[0].zero, Zero.EXACT if exact else Zero.OR_NAN)
    elif name in ("max", "min"):
        loses = lambda x: x.known is not None and (x.known <= 0 if name == "max" else x.known >= 0)
        zero = max(Zero.EXACT if loses(x) else x.zero for x in args)
        zero = max(zero, min(x.zero for x in args))
    elif name == "clamp":
        low, high = args[0].known, args[2].known
        zero = (
            args[1].zero if low is not None and high is not None and low <= 0 <= high else Zero.NO
        )
    elif name == "select_n":
        zero = max(x.zero for x in args[1:])
    elif name == "scatter":
        zero = max(args[0].zero, args[2].zero)
    elif name == "integer_pow":
        zero = args[0].zero if eqn.params["y"] > 0 else Zero.NO
    else:
        keeps = name in _KEEP_ZERO or name in MOVES or name in REDUCTIONS - {"reduce_and"}
        zero = max(x.zero for x in args) if keeps else Zero.NO
    holds_nan = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)  # type: ignore[attr-defined]
    return zero if holds_nan or zero == Zero.EXACT else Zero.NO


def is_finite(x: Value) -> bool:
    """Whether every element is sure to be finite, so that zero times it is zero."""
    if not isinstance(x, Dense):
        return False
    if x.known is not None:
        return math.isfinite(x.known)
    if not jnp.issubdtype(x.aval.dtype, jnp.inexact):
        return True
    if x.op is None:
        return not isinstance(x.array, jax.core.Tracer) and bool(
            np.isfinite(np.asarray(x.array)).all()
        )
    if x.op.name == "convert_element_type":
        source = x.operands[0].aval.dtype
        fits = source == jnp.bool_ or x.aval.dtype.itemsize >= 4 >= source.itemsize
        return fits and is_finite(x.operands[0])
    if x.op.name == "select_n" and _is_guarded_rsqrt(x):
        return True
    picks = x.op.name in MOVES or x.op.name in ("select_n", "scatter")
    return picks and all(map(is_finite, x.operands))


def _is_guarded_rsqrt(select: Dense) -> bool:
    """`where(t > 0, rsqrt(t + eps), 0)` with `eps >= 0`, which is how Optax writes Adagrad."""

    def operands(x: Value, name: str) -> Sequence[Any]:
        return x.operands if isinstance(x, Dense) and x.op and x.op.name == name else (None, None)

    positive, otherwise, root = select.operands[:3]
    tested, bound = operands(positive, "gt")
    shifted, eps = operands(operands(root, "rsqrt")[0], "add")
    if tested is None or tested is not shifted:
        return False
    return bound.known == otherwise.known == 0 and eps.aval.ndim == 0 and (eps.known or 0) >= 0


def widens(old: Any, new: Any) -> bool:
    return jnp.issubdtype(old, jnp.floating) and new == at_least_float32(old, new)
