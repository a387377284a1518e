"""Helpers for shapes, whose sizes may be symbolic under `jax.export`."""

from collections.abc import Sequence
from typing import Any

import jax


def exceeds(count: Any, limit: Any) -> bool:
    """Returns `count > limit`, or False if either is symbolic."""
    return not any(map(jax.export.is_symbolic_dim, (count, limit))) and count > limit


def longest(shape: tuple[int, ...], axes: Sequence[int]) -> int:
    """Returns the longest of `axes`, or the first of them if several are equally long."""
    found = axes[0]
    for axis in axes:
        if exceeds(shape[axis], shape[found]):
            found = axis
    return found


def row_shape(shape: tuple[int, ...], axes: int = 1) -> tuple[int, ...]:
    """Returns the shape that holds one number for each row. The first `axes` axes index rows."""
    return shape[:axes] + (1,) * (len(shape) - axes)


def row_axes(slot_shape: tuple[int, ...]) -> int:
    """Returns how many leading axes index the rows, given a result of `row_shape`."""
    return max((axis + 1 for axis, length in enumerate(slot_shape) if length != 1), default=1)
