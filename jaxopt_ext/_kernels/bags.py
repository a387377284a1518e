"""Sums of weighted rows, such as a pooled lookup, as a backend is given them."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._rules.position import Reading


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bags:
    """Each bag is the sum of `weights[i] * table[ids[i]]` over the `i` that it owns."""

    table: Array  # Of any shape. Its rows lie one after another.
    ids: Array  # int32; -1 stands for a row of zeros, which is weighted like any other.
    weights: Array
    owners: Array | None  # The bag of each id, or -1. If None, each owns the next equal share.
    count: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    reading: Reading | None = None  # If the rows are wanted at their position.
    # The dtypes through which each row is taken as it is read.
    casts: tuple[jnp.dtype, ...] = field(default=(), metadata={"static": True})

    def summed_dtype(self, result: DTypeLike) -> jnp.dtype:
        return at_least_float32((self.table.dtype, *self.casts)[-1], result)
