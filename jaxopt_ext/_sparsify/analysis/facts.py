"""What can be told of a variable from the operations that made it."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.primitives import MOVES, POINTWISE, Role, known, role
from jaxopt_ext._sparsify.primitives.values import Bounds, hull

MAX_DEPTH = 16  # Operations that are looked through.

_COMPUTED = POINTWISE | {Role.ALONG, Role.REDUCTION, Role.PRODUCT}


def storage(variable: Variable) -> Variable:
    """The variable whose memory this one shares."""
    while (node := variable.maker) and is_free(node):
        variable = node.inputs[0]
    return variable


def is_free(node: Node) -> bool:
    """Whether it changes nothing in memory."""
    kind = role(node)
    if kind == Role.CAST:
        return node.inputs[0].aval.dtype == node.outputs[0].aval.dtype
    if kind in (Role.ARRANGEMENT, Role.RESHAPE):
        return node.name != "transpose" and node.inputs[0].size == node.outputs[0].size
    return kind == Role.IDENTITY


def is_stored(variable: Variable) -> bool:
    """Whether it stands in memory anyway, unlike a step of some arithmetic, or a gradient."""
    node = storage(variable).maker
    if node is None:
        return True
    if role(node) in MOVES:
        return bool(node.inputs[0].shape) and is_stored(node.inputs[0])
    return role(node) not in _COMPUTED and not node.site.backward


def scalar_behind(variable: Variable) -> Variable | None:
    """The scalar of which `variable` is a broadcast."""
    while node := variable.maker:
        if node.name != "broadcast_in_dim" and not is_free(node):
            break
        variable = node.inputs[0]
    return None if variable.shape else variable


def expression(scalar: Variable, depth: int = 6) -> Hashable:
    """Equal for scalars that are computed alike, as they are for each leaf of a tree."""
    node = scalar.maker
    if node is None and not scalar.shape and is_constant(scalar):
        return scalar.aval.dtype, np.asarray(scalar.constant).item()
    is_plain = role(node) in {*POINTWISE, *MOVES, Role.REDUCTION}
    if node is None or not depth or not is_plain or len(node.outputs) > 1:
        return scalar
    return node.name, str(node.params), *(expression(x, depth - 1) for x in node.inputs)


def widens(node: Node) -> bool:
    """Whether it is a cast between floats that loses nothing."""
    if role(node) != Role.CAST or not (node.inputs[0].is_float and node.outputs[0].is_float):
        return False
    old, new = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return new.itemsize >= max(4, old.itemsize)


def is_zero(variable: Variable) -> bool:
    return bounds(variable) == (0, 0)


def is_constant(variable: Variable) -> bool:
    found = bounds(variable)
    return found is not None and found.low == found.high


def trusted_bounds(variable: Variable) -> Bounds | None:
    """As `bounds`, if no accumulator of squares is negative. It may only rule out NaN."""
    makers = (x.maker for x in _arithmetic_behind(variable))
    sums = [node.outputs[0] for node in makers if node and _is_sum_of_squares(node)]
    return bounds(variable, dict.fromkeys(sums, Bounds(0, math.inf)))


def _arithmetic_behind(variable: Variable, depth: int = 8) -> Iterator[Variable]:
    yield variable
    node = variable.maker
    if node and depth and variable.shape and role(node) in POINTWISE | MOVES:
        for operand in [] if _is_sum_of_squares(node) else node.inputs:
            yield from _arithmetic_behind(operand, depth - 1)


def bounds(
    variable: Variable, given: Mapping[Variable, Bounds] | None = None, depth: int = MAX_DEPTH
) -> Bounds | None:
    """The range of its elements; None if one may be NaN."""
    given, node = given or {}, variable.maker
    dtype = getattr(variable.aval, "dtype", None)
    if variable in given:
        return given[variable]
    kinds = jnp.floating, jnp.integer, jnp.bool_
    if dtype is None or not any(jnp.issubdtype(dtype, kind) for kind in kinds):
        return None
    found = None
    if node is None:
        found = _of_constant(variable.constant)
    elif depth and (variable.is_float or role(node) in MOVES):
        found = _of_result(node, given, depth - 1)
    if variable.is_float:
        return found and _rounded(found, dtype)
    if dtype == jnp.bool_:
        return found or Bounds(0, 1)
    return found or Bounds(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def _of_constant(value: Any) -> Bounds | None:
    if value is None or isinstance(value, jax.core.Tracer | jax.Ref):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    array = np.asarray(value)
    return Bounds(float(array.min()), float(array.max())) if array.size else None


def _rounded(found: Bounds, dtype: DTypeLike) -> Bounds | None:
    with np.errstate(all="ignore"):
        low, high = np.array(found, np.float64).astype(dtype).astype(np.float64).tolist()
    if math.isnan(low) or math.isnan(high):
        return None
    tiny = float(jnp.finfo(dtype).tiny)  # Anything smaller may be flushed to zero.
    return Bounds(0 if 0 < low < tiny else low, 0 if -tiny < high < 0 else high)


def _of_result(node: Node, given: Mapping[Variable, Bounds], depth: int) -> Bounds | None:
    entry = known(node)
    if given and node.name == "add" and (total := _with_traced_eps(node, given)):
        return total
    operands = [(x, given) for x in node.inputs]
    rule = entry.bounds
    if entry.role == Role.ELEMENTWISE and node.name == "select_n":
        test, *cases = node.inputs
        implied = (_implied(test, i, given) for i in range(len(cases)))
        operands = [(x, {**given, **more}) for x, more in zip(cases, implied, strict=True)]
        rule = hull
    elif sets_values(node):
        operands, rule = operands[::2], hull
    if rule is None:
        return None
    found = []
    for operand, assumed in operands:
        own = bounds(operand, assumed, depth)
        if own is None:
            return None
        found.append(own)
    return rule(node, found)


def sets_values(node: Node) -> bool:
    """Whether it is `.at[].set`, which shares its primitive with `.at[].apply`."""
    is_scatter = node.name == "scatter" and role(node) == Role.SCATTER
    return is_scatter and node.params["update_jaxpr"] is None


def _implied(
    test: Variable, outcome: int, given: Mapping[Variable, Bounds]
) -> dict[Variable, Bounds]:
    """That a value is positive, if this outcome of a comparison with zero says so."""
    node = test.maker
    if node is None or node.name not in ("gt", "lt", "ge", "le", "eq", "ne"):
        return {}
    mirrored = is_zero(node.inputs[0])
    value, zero = node.inputs[::-1] if mirrored else node.inputs
    if not (value.is_float and is_zero(zero)):
        return {}
    greater, not_greater = ("lt", "ge") if mirrored else ("gt", "le")
    proofs = [(greater, 1)]
    if (own := given.get(value)) and own.low >= 0:
        proofs += [(not_greater, 0), ("eq", 0), ("ne", 1)]
    positive = Bounds(float(jnp.finfo(value.aval.dtype).tiny), math.inf)
    return {value: positive} if (node.name, outcome) in proofs else {}


def _is_sum_of_squares(node: Node) -> bool:
    """Whether it adds squares to a stored array, as Adagrad does."""
    pairs = (node.inputs, node.inputs[::-1]) if node.name == "add" else ()
    return any(total.shape and is_stored(total) and _is_square(term) for total, term in pairs)


def _with_traced_eps(node: Node, given: Mapping[Variable, Bounds]) -> Bounds | None:
    """A scalar that is added to a trusted sum of squares is trusted not to be negative either."""
    for total, eps in (node.inputs, node.inputs[::-1]):
        is_trusted = total in given and total.maker and _is_sum_of_squares(total.maker)
        if is_trusted and not eps.shape and bounds(eps) is None:
            return given[total]
    return None


def squared(variable: Variable) -> Variable | None:
    """The array of which it is the square."""
    node = variable.made_by("square", "mul", "integer_pow")
    if node is None or node.inputs[0] is not node.inputs[-1] or node.params.get("y", 2) != 2:
        return None
    return node.inputs[0]


def _is_square(variable: Variable) -> bool:
    """Or a sum or a mean of squares."""
    node = variable.maker
    if node is None:
        return False
    first, last = node.inputs[:1], node.inputs[-1:]
    if squared(variable):
        return True
    if node.name == "div" and (divisor := bounds(last[0])):
        return divisor.low > 0 and _is_square(first[0])
    passes_on = node.name in ("reduce_sum", "real") or role(node) == Role.CAST or is_free(node)
    return passes_on and _is_square(first[0])


def clipped_around_zero(node: Node) -> Variable | None:
    """The `x` of `clip(x, -limit, limit)`, however that is spelled."""
    if node.name == "clamp":
        low, clipped, high = node.inputs
        return clipped if _is_negation(low, high) else None
    if node.name not in ("min", "max"):
        return None
    for partly, outer in (node.inputs, node.inputs[::-1]):
        inner = partly.made_by("max" if node.name == "min" else "min")
        for clipped, limit in (inner.inputs, inner.inputs[::-1]) if inner else ():
            low, high = (limit, outer) if node.name == "min" else (outer, limit)
            if _is_negation(low, high):
                return clipped
    return None


def _is_negation(low: Variable, high: Variable) -> bool:
    negative, limit = _uncast_scalar(low), _uncast_scalar(high)
    negation = negative and negative.made_by("neg")
    return bool(negation and limit and _uncast_scalar(negation.inputs[0]) is limit)


def _uncast_scalar(variable: Variable) -> Variable | None:
    scalar = scalar_behind(variable)
    cast = scalar and scalar.made_by("convert_element_type")
    return _uncast_scalar(cast.inputs[0]) if cast else scalar
