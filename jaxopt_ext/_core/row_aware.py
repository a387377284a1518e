"""Functions that `sparsify` calls again with `RowSparse` arguments, instead of looking inside."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

# By the name of the `jit` that stands for each in a jaxpr.
ROW_AWARE: dict[str, Callable[..., list[Any]]] = {}


def call_row_aware(fn: Callable[..., list[Any]], leaves: list[Any], *static: Hashable) -> list[Any]:
    """`fn(leaves, *static)`, for a linear `fn` that closes over no array.

    It gets arrays and `RowSparse`, and returns one of the same kind and shape for each. It must
    accept extra scalars at the end of the list, and treat them like the other leaves.
    """
    return _named_jit(fn, *static)(*leaves)


@functools.cache
def _named_jit(fn: Callable[..., list[Any]], *static: Hashable) -> Callable[..., list[Any]]:
    def call(*leaves: Any) -> list[Any]:
        return fn(list(leaves), *static)

    call.__name__ = call.__qualname__ = f"{fn.__name__}_{len(ROW_AWARE)}"
    ROW_AWARE[call.__name__] = call
    return jax.jit(call)
