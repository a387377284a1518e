"""Hyperparameters, which may be numbers, tracers or schedules, as the scalars of one step."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._core.dtypes import at_least_float32, is_16_bit

T = TypeVar("T", bound=tuple)


def evaluate(given: T, count: Array) -> T:
    """A named tuple of numbers and schedules at the step `count`, in at least float32."""
    return jax.tree.map(lambda x: as_float(at(x, count)), given, is_leaf=callable)


def at(value: optax.ScalarOrSchedule, count: Array) -> Any:
    """A number or a schedule, at a step."""
    return value(count) if callable(value) else value


def as_float(x: ArrayLike) -> Array:
    x = jnp.asarray(float(x) if isinstance(x, int) else x)
    return x if x.dtype == at_least_float32(x.dtype) else x.astype(jnp.float32)


def as_fraction(x: Any) -> Any:
    """A decay below 1. A Python float stays one, so that `1 - x` is rounded only once."""
    if x is None or isinstance(x, float):
        return x
    if is_narrow(x):  # It may have been rounded up to 1, and so stands for what lies just below.
        return jnp.minimum(as_float(x), 1 - float(jnp.finfo(x.dtype).epsneg) / 4)
    return as_float(x)


def as_eps(x: Any) -> Any:
    """In float16, Adam's usual 1e-8 is rounded to 0, and a gradient of zero would give NaN."""
    return jnp.maximum(as_float(x), 1e-8) if getattr(x, "dtype", None) == jnp.float16 else x


def is_narrow(x: Any) -> bool:
    """As `optax.inject_hyperparams` makes every number, if all parameters have 16 bits."""
    return hasattr(x, "dtype") and is_16_bit(x.dtype)
