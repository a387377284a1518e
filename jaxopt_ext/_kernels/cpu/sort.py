"""Calls runtime/sort.h, which sorts ids into runs of equal ones for the other two programs.

The sort is a call of its own, and needs only the ids. So XLA runs it once for both the norm of a
gradient and the step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

SOURCE = '#include "sort.h"\n'

Sort = Callable[[Array, int], Any]  # `call`, once it has been given its target.


def result_shape(ids: int) -> tuple[int]:
    return (2 + 4 * (ids + 1),)


def call(target_name: str, ids: Array, num_rows: int) -> Array:
    """Returns the runs of `ids`, in the form that runtime/runs.h describes."""
    result = jax.ShapeDtypeStruct(result_shape(ids.size), jnp.int32)
    sizes = np.array([ids.size, num_rows], np.int64)
    return jax.ffi.ffi_call(target_name, result, vmap_method="sequential")(ids, sizes=sizes)
