"""Hyperparameters, which may be numbers, tracers or schedules, as the scalars of one step."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._rows import at_least_float32

T = TypeVar("T", bound=tuple)


def evaluate(given: T, count: Array) -> T:
    """A named tuple of numbers and schedules at the step `count`, in at least float32."""

    def number(path: Any, hyperparameter: optax.ScalarOrSchedule) -> Array:
        value = at(hyperparameter, count)
        if np.ndim(value) != 0:
            raise ValueError(f"{path[-1].name} has shape {np.shape(value)}. It must be one number.")
        return as_float(value)

    return jax.tree.map_with_path(number, given, is_leaf=callable)


def at(value: optax.ScalarOrSchedule, count: Array) -> Any:
    """A number or a schedule, at a step."""
    return value(count) if callable(value) else value


def as_float(x: ArrayLike) -> Array:
    x = jnp.asarray(float(x) if isinstance(x, int) else x)
    return x if x.dtype == at_least_float32(x.dtype) else x.astype(jnp.float32)
