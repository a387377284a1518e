"""Comparing sizes, which may be symbolic, and the shape of one number a row."""

from collections.abc import Sequence
from typing import Any

import jax


def exceeds(count: Any, limit: Any) -> bool:
    """`count > limit`, and False for sizes that `jax.export` leaves open."""
    return not any(map(jax.export.is_symbolic_dim, (count, limit))) and count > limit


def longest(shape: tuple[int, ...], axes: Sequence[int]) -> int:
    """The first of them, if several are as long."""
    found = axes[0]
    for axis in axes:
        if exceeds(shape[axis], shape[found]):
            found = axis
    return found


def row_shape(shape: tuple[int, ...], axes: int = 1) -> tuple[int, ...]:
    """Of one number for each row of a table, whose first `axes` axes number the rows."""
    return shape[:axes] + (1,) * (len(shape) - axes)


def row_axes(slot_shape: tuple[int, ...]) -> int:
    """Undoes `row_shape`."""
    return max((axis + 1 for axis, length in enumerate(slot_shape) if length != 1), default=1)
