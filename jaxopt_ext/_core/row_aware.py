"""Functions that `sparsify` calls again with `RowSparse` arguments, instead of looking inside."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax

from jaxopt_ext._core.markers import mark, mark_p


@dataclass(frozen=True)
class RowAware:
    """The note by which the `jit` of such a function says what it stands for."""

    fn: Callable[..., list[Any]]
    static: tuple[Hashable, ...]

    def __call__(self, *leaves: Any) -> list[Any]:
        return self.fn(list(leaves), *self.static)


def call_row_aware(fn: Callable[..., list[Any]], leaves: list[Any], *static: Hashable) -> list[Any]:
    """`fn(leaves, *static)`, for a linear `fn` that closes over no array.

    It gets arrays and `RowSparse`, of which the first is an array that it uses, and returns one of
    the same kind and shape for each. It must treat extra scalars at the end like the other leaves.
    """
    return _marked_jit(RowAware(fn, static))(*leaves)


def row_aware_function(jit_params: dict[str, Any]) -> RowAware | None:
    """The one that a `jit` equation stands for, if any."""
    notes = (eqn.params["note"] for eqn in jit_params["jaxpr"].eqns if eqn.primitive is mark_p)
    return next((note for note in notes if isinstance(note, RowAware)), None)


@functools.cache
def _marked_jit(function: RowAware) -> Callable[..., list[Any]]:
    def row_aware(first: jax.Array, *others: Any) -> list[Any]:
        return function(mark(first, function), *others)

    return jax.jit(row_aware)
