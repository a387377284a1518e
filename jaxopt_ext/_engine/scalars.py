"""Hyperparameters, which may be numbers, tracers or schedules, as the scalars of one step."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._rows import at_least_float32


def evaluate(hyperparameters: dict[str, Any], count: Array) -> Scalars:
    """Each one that is not None at the step `count`, in at least float32."""
    values = {name: at(x, count) for name, x in hyperparameters.items() if x is not None}
    for name, value in values.items():
        if np.ndim(value) != 0:
            raise ValueError(f"{name} has shape {np.shape(value)}. It must be one number.")
    return {name: as_float(value) for name, value in values.items()}


def at(value: Any, count: Array) -> Any:
    """A number or a schedule, at a step."""
    return value(count) if callable(value) else value


def as_float(x: Any) -> Array:
    x = jnp.asarray(float(x) if isinstance(x, int) else x)
    return x if x.dtype == at_least_float32(x.dtype) else x.astype(jnp.float32)
