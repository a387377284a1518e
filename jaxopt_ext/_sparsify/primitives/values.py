"""What an operation does to a range of values, and to a row of zeros.

A `BoundsRule` gives the range of a result from those of the operands. A `ZeroRule` says whether the
rows that a gradient does not list are still zero afterwards. It may need ranges for that:
`maximum(gradient, x)` keeps a zero only if `x` is never positive.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxopt_ext._core.graph import Node
from jaxopt_ext._sparsify.primitives.picks import Mode


class Bounds(NamedTuple):
    """Every element lies in this range, so none is NaN."""

    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def holds_zero(self) -> bool:
        return self.low <= 0 <= self.high


class Zero(IntEnum):
    """Whether the rows that a gradient does not list are zero. A smaller value says more."""

    EXACT = 0  # They are.
    EXPECTED = 1  # They are zero or NaN, as after a product with what may be infinite.
    NO = 2  # They may hold anything.


class OperandFacts(NamedTuple):
    zero: Zero
    bounds: Bounds | None  # None if it may be NaN.


BoundsRule = Callable[[Node, Sequence[Bounds]], Bounds | None]
ZeroRule = Callable[[Node, Sequence[OperandFacts]], Zero]


def hull(node: Node, operands: Sequence[Bounds]) -> Bounds:
    """Returns the range of a result whose elements all come from the operands."""
    return Bounds(min(x.low for x in operands), max(x.high for x in operands))


def at_corners(function: Callable[..., np.ndarray]) -> BoundsRule:
    """Returns the rule for a function that is monotonic in each operand on each side of zero."""

    def bounds(node: Node, operands: Sequence[Bounds]) -> Bounds | None:
        corners = ([*x, -0.0, 0.0] if x.holds_zero else x for x in operands)
        with np.errstate(all="ignore"):
            results = function(*np.array(list(itertools.product(*corners))).T)
        return None if np.isnan(results).any() else Bounds(results.min(), results.max())

    return bounds


def integer_power(node: Node, operands: Sequence[Bounds]) -> Bounds | None:
    return at_corners(lambda x: x ** node.params["y"])(node, operands)


def power(node: Node, operands: Sequence[Bounds]) -> Bounds | None:
    return at_corners(np.power)(node, operands) if operands[0].low >= 0 else None


def moves_zero(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    return Zero.NO


def zero_where(*positions: int) -> ZeroRule:
    """Returns the rule for a result that is zero where those operands are; by default, all."""

    def zero(node: Node, operands: Sequence[OperandFacts]) -> Zero:
        return max(operands[i].zero for i in positions or range(len(operands)))

    return zero


def zero_of_cast(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    has_zero = np.zeros(()).astype(node.outputs[0].aval.dtype) == 0  # One 8-bit float has none.
    return operands[0].zero if has_zero else Zero.NO


def zero_of_product(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    sparse, other = sorted(operands, key=lambda x: x.zero)
    is_finite = other.zero == Zero.EXACT or (other.bounds and other.bounds.is_finite)
    return max(sparse.zero, Zero.EXACT if is_finite else Zero.EXPECTED)


def zero_of_quotient(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    dividend, divisor = operands
    is_safe = divisor.bounds and not divisor.bounds.holds_zero
    return max(dividend.zero, Zero.EXACT if is_safe else Zero.EXPECTED)


def zero_of_extremum(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    sparse, other = sorted(operands, key=lambda x: x.zero)
    if other.bounds and (other.bounds.high <= 0 if node.name == "max" else other.bounds.low >= 0):
        return sparse.zero
    return other.zero


def zero_of_clamp(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    low, high = operands[0].bounds, operands[2].bounds
    return operands[1].zero if low and high and low.high <= 0 <= high.low else Zero.NO


def zero_of_choice(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    choice, *cases = operands
    return cases[0].zero if choice.zero == Zero.EXACT else max(x.zero for x in cases)


def zero_of_integer_power(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    return operands[0].zero if node.params["y"] > 0 else Zero.NO


def zero_of_power(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    base, exponent = operands
    return base.zero if exponent.bounds and exponent.bounds.low > 0 else Zero.NO


def zero_of_gather(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    fills_otherwise = node.params["mode"] == Mode.FILL_OR_DROP and node.params["fill_value"] != 0
    return Zero.NO if fills_otherwise else operands[0].zero


def zero_of_scatter(node: Node, operands: Sequence[OperandFacts]) -> Zero:
    applies_function = node.name == "scatter" and node.params["update_jaxpr"] is not None
    return Zero.NO if applies_function else max(operands[0].zero, operands[2].zero)
