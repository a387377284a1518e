"""Helpers for dtypes and their promotion."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def at_least_float32(*dtypes: DTypeLike) -> jnp.dtype:
    # JAX refuses to promote 8-bit floats.
    return jnp.result_type(jnp.float32, *(x for x in dtypes if jnp.dtype(x).itemsize > 1))


def is_16_bit(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16)


def with_dtype(x: Array, dtype: DTypeLike) -> Array:
    """Casts only if needed. `astype` would refuse random keys, and copy a weakly typed array."""
    return x if x.dtype == dtype else x.astype(dtype)


def narrowed(sums: Array, dtype: DTypeLike) -> Array:
    """Casts sums to `dtype`, so that a sum that overflows is infinite wherever it is used.

    On a GPU, XLA drops a cast to float16 for operations that widen the result again. A guard could
    then pass a gradient which the update reads as infinite.
    """
    if dtype == jnp.float16 and sums.dtype != jnp.float16:
        return jax.lax.optimization_barrier(sums.astype(dtype))
    return sums.astype(dtype)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Restores JAX's default promotion rules, which our code needs, in case the user's differ."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
