"""A pooled lookup, as a backend is given it."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._rules.position import PositionState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bags:
    """The array `[count, width]` that `rows` stand for."""

    rows: WeightedRows  # Their source, the table, has any shape. Its rows lie one after another.
    count: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    # Otherwise each bag takes the next equal share of the rows, and their ids need not be read.
    is_jagged: bool = field(default=True, metadata={"static": True})
    reading: PositionState | None = None  # If the table is wanted at its position.
    # The dtypes through which each row is taken as it is read.
    casts: tuple[jnp.dtype, ...] = field(default=(), metadata={"static": True})

    def summed_dtype(self, result: DTypeLike) -> jnp.dtype:
        return at_least_float32((self.rows.dtype, *self.casts)[-1], result)
