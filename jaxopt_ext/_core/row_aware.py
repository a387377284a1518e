"""Lets a function that handles `RowSparse` itself, such as `all_mean`, bypass the rewrite.

While a program is traced, its gradients are still dense arrays. Such a function is therefore traced
as a `jit` with a mark that holds the Python function. The rewrite does not look inside that `jit`,
but calls the function again, with a `RowSparse` for each gradient that it holds as rows.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax

from jaxopt_ext._core.markers import mark, mark_p


@dataclass(frozen=True)
class RowAware:
    """A function and its static arguments, as the note of the mark in that function's `jit`."""

    fn: Callable[..., list]
    static: tuple[Hashable, ...]

    def __call__(self, *leaves: object) -> list:
        return self.fn(list(leaves), *self.static)


def call_row_aware(fn: Callable[..., list], leaves: list, *static: Hashable) -> list:
    """Returns `fn(leaves, *static)`, for a linear `fn` that closes over no array.

    For each leaf, `fn` must return one of the same kind and shape. The first leaf carries the mark,
    so it must be an array that `fn` uses. The rewrite may append scalars to the leaves, which `fn`
    must treat like the others.
    """
    return _marked_jit(RowAware(fn, static))(*leaves)


def row_aware_function(jit_params: dict[str, Any]) -> RowAware | None:
    """Returns the function that a `jit` equation with these parameters stands for, if any."""
    notes = (eqn.params["note"] for eqn in jit_params["jaxpr"].eqns if eqn.primitive is mark_p)
    return next((note for note in notes if isinstance(note, RowAware)), None)


@functools.cache
def _marked_jit(function: RowAware) -> Callable[..., list]:
    def row_aware(first: jax.Array, *others: object) -> list:
        return function(mark(first, function), *others)

    return jax.jit(row_aware)
