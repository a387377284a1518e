"""Interval arithmetic: the range in which a variable's elements lie, whatever the arguments are.

A gradient can stay rows only while its other rows stay zero, and `0 * x` is zero only if `x` is
finite. So ranges are computed forwards from the constants, by the rules in `primitives.TABLE`.
A float argument has no range, since it may be NaN.

That alone would make stock Adagrad dense. It multiplies the gradient by

    where(total > 0, rsqrt(total + eps), 0),    with    total = state + grad**2

and nothing is known of `state`. Two more rules cover it. `trusted_bounds` assumes that a stored
sum of squares is not negative. And inside a choice, the value that was compared with zero is known
to be positive, so `rsqrt` is finite there.
"""

import math
from collections.abc import MutableMapping
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_ext._core.graph import Node, Variable, fold
from jaxopt_ext._sparsify.analysis import aliases, patterns
from jaxopt_ext._sparsify.primitives import MOVES, POINTWISE, Role, known, role
from jaxopt_ext._sparsify.primitives.values import Bounds, hull


class _Ranges:
    """The ranges that follow under one set of assumptions."""

    def __init__(self, trusts_sums: bool) -> None:
        self._trusts_sums = trusts_sums
        # No edit of a graph changes the value of a variable, so these never go out of date.
        self._found: MutableMapping[Variable, Bounds | None] = WeakKeyDictionary()

    def of(self, variable: Variable) -> Bounds | None:
        return fold(variable, _operands, self._compute, self._found)

    def _compute(self, variable: Variable, operands: list[Bounds | None]) -> Bounds | None:
        node = variable.maker
        if not _is_real(variable):
            return None
        if node is None:
            return _in_dtype(_of_constant(variable.constant), variable)
        if self._is_trusted(variable):
            return Bounds(0, math.inf)
        if operands and node.primitive is lax.select_n_p:
            operands = self._of_cases(node, operands)
        elif operands and node.primitive is lax.add_p:
            # A traced `eps` is trusted not to be negative, like the sum that it is added to.
            for own, other in (0, 1), (1, 0):
                total, eps = node.inputs[own], node.inputs[other]
                if self._is_trusted(total) and not eps.shape and bounds(eps) is None:
                    return operands[own]
        ranges = [x for x in operands if x]
        if not operands or len(ranges) < len(operands):
            return _in_dtype(None, variable)
        return _in_dtype((known(node).bounds or hull)(node, ranges), variable)

    def _is_trusted(self, variable: Variable) -> bool:
        return self._trusts_sums and variable.is_float and _is_sum_of_squares(variable)

    def _of_cases(self, choice: Node, ranges: list[Bounds | None]) -> list[Bounds | None]:
        """Narrows the case of a choice in which a comparison has shown a value to be positive."""
        test = choice.inputs[0].made_by(lax.gt_p, lax.eq_p)
        if test is None or not (test.inputs[0].is_float and is_zero(test.inputs[1])):
            return ranges
        value, if_false, if_true = test.inputs[0], choice.inputs[1], choice.inputs[-1]
        if test.primitive is lax.gt_p:
            return [ranges[0], self._if_positive(if_true, value)]
        if self._is_trusted(value):  # It is not negative, so it is positive unless it is zero.
            return [self._if_positive(if_false, value), ranges[-1]]
        return ranges

    def _if_positive(self, case: Variable, value: Variable) -> Bounds | None:
        """Returns the range of those elements of `case` at which `value` is positive."""

        def operands(variable: Variable) -> list[Variable]:
            # A transpose or a slice would bring in elements of `value` that were not compared.
            is_aligned = role(variable.maker) in POINTWISE or not value.shape
            # Stop at an earlier `where`: nested assumptions would take exponential time.
            is_choice = variable.made_by(lax.select_n_p)
            return _operands(variable) if is_aligned and not is_choice else []

        def compute(variable: Variable, found: list[Bounds | None]) -> Bounds | None:
            return self._compute(variable, found) if found else self.of(variable)

        positive = Bounds(float(jnp.finfo(value.aval.dtype).tiny), math.inf)
        assumed: dict[Variable, Bounds | None] = {value: positive}
        return fold(case, operands, compute, assumed)


_PROVEN, _TRUSTED = _Ranges(trusts_sums=False), _Ranges(trusts_sums=True)


def bounds(variable: Variable) -> Bounds | None:
    """Returns the range of its elements, or None if one of them may be NaN."""
    return _PROVEN.of(variable)


def trusted_bounds(variable: Variable) -> Bounds | None:
    """Returns the range if no sum of squares is negative. Use it only to rule out NaN."""
    return _TRUSTED.of(variable)


def is_zero(variable: Variable) -> bool:
    return bounds(variable) == (0, 0)


def is_constant(variable: Variable) -> bool:
    found = bounds(variable)
    return found is not None and found.low == found.high


def _operands(variable: Variable) -> list[Variable]:
    """Returns the variables from whose ranges its own follows."""
    node = variable.maker
    # Integer arithmetic may wrap around, so only moves of integers are followed.
    if node is None or not (variable.is_float or role(node) in MOVES):
        return []
    if node.primitive is lax.select_n_p and role(node) == Role.ELEMENTWISE:
        return node.inputs[1:]
    if node.primitive is lax.scatter_p and role(node) == Role.SCATTER:
        is_set = node.params["update_jaxpr"] is None  # `.at[].apply` has the same primitive.
        return node.inputs[::2] if is_set else []
    return node.inputs if known(node).bounds else []


def _of_constant(value: object) -> Bounds | None:
    if value is None or isinstance(value, jax.core.Tracer | jax.Ref):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    array = np.asarray(value)
    return Bounds(float(array.min()), float(array.max())) if array.size else None


def _is_real(variable: Variable) -> bool:
    dtype, kinds = getattr(variable.aval, "dtype", None), (jnp.floating, jnp.integer, jnp.bool_)
    return dtype is not None and any(jnp.issubdtype(dtype, kind) for kind in kinds)


def _in_dtype(found: Bounds | None, variable: Variable) -> Bounds | None:
    """Rounds a range as the variable's dtype does. Integers and booleans always have a range."""
    dtype = variable.aval.dtype
    if dtype == jnp.bool_:
        return found or Bounds(0, 1)
    if not variable.is_float:
        return found or Bounds(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    if found is None:
        return None
    with np.errstate(all="ignore"):
        low, high = np.array(found, np.float64).astype(dtype).astype(np.float64).tolist()
    if math.isnan(low) or math.isnan(high):
        return None
    tiny = float(jnp.finfo(dtype).tiny)  # Anything smaller may be flushed to zero.
    return Bounds(0 if 0 < low < tiny else low, 0 if -tiny < high < 0 else high)


def _is_sum_of_squares(variable: Variable) -> bool:
    """Returns whether it is a stored array plus squares, as Adagrad's new accumulator is."""
    node = variable.made_by(lax.add_p)
    pairs = (node.inputs, node.inputs[::-1]) if node else ()
    return any(old.shape and aliases.is_stored(old) and _is_square(term) for old, term in pairs)


def _is_square(variable: Variable) -> bool:
    """Returns whether it is a square, or a sum or a mean of squares."""
    node = variable.maker
    if node is None:
        return False
    if patterns.squared(variable):
        return True
    if node.primitive is lax.div_p:
        divisor = bounds(node.inputs[1])
        return divisor is not None and divisor.low > 0 and _is_square(node.inputs[0])
    keeps_sign = node.primitive in (lax.reduce_sum_p, lax.real_p) or role(node) == Role.CAST
    return (keeps_sign or aliases.is_free(node)) and _is_square(node.inputs[0])
