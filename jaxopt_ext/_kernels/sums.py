"""Summing repeated rows, alone or into a table, on the backend that does it best."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.backends import DEFINITION
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Target
from jaxopt_ext._kernels.shortcut import offer, one_by_one, shortcut
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Sum

# Up to so many additions, letting each row pick its terms from all is one fusion, not ten launches.
_WORK_OF_A_SORT = 2**28

# Within a step whose optimizer has asked for XLA by name.
without_kernels = jax.make_user_context(False)


def merge(rows: WeightedRows, num_rows: int) -> tuple[Array, Array]:
    """As `indexing.merge`, for the gradient of a table of `num_rows`."""
    rows = replicate(rows.astype(at_least_float32(rows.dtype)))
    sums = _step(rows, (num_rows, *rows.shape[1:])).out
    # From a step of their own, so that no transformation takes them to depend on the rows.
    zeros = WeightedRows(rows.ids, jnp.zeros_like(rows.ids, jnp.float32))
    return _step(zeros, (num_rows,)).ids, sums


def add(table: Array, rows: WeightedRows, stored_shape: tuple[int, ...] | None = None) -> Array:
    """`table` with `rows` added. Repeats are summed first: one by one they could round away."""
    return _step(rows if rows.split_over else replicate(rows), table.shape, table, stored_shape).out


def in_fixed_order(plain: Array, table: Array, ids: Array, rows: Array) -> Array:
    """`plain`, which is `table` with `rows` scattered into it. On a GPU that would take atomics."""
    return plain if without_kernels.value else offer(_fixed_order_p, plain, (table, ids, rows))


def _without_atomics(
    target: Target, plain: Array, given: tuple[Array, Array, Array]
) -> Array | None:
    table, ids, rows = given
    if target.platform != "cuda" or target.partitioned or target.exported:
        return None
    if len(table) * rows.size > _WORK_OF_A_SORT:
        return add(table, WeightedRows(ids, rows)).astype(plain.dtype)
    is_own = jnp.arange(len(table))[:, None] == ids
    terms = jnp.where(jnp.expand_dims(is_own, range(2, rows.ndim + 1)), rows.astype(table.dtype), 0)
    return (table + terms.sum(1)).astype(plain.dtype)


_fixed_order_p = shortcut("in_fixed_order", one_by_one(_without_atomics))


def _step(
    rows: WeightedRows,
    shape: tuple[int, ...],
    table: Array | None = None,
    stored_shape: tuple[int, ...] | None = None,
) -> Result:
    formula = Formula(Sum(), applies=table is not None)
    job = Job(formula, lazy=True, implementation=DEFINITION if without_kernels.value else None)
    return primitive.step(job, Scalars(None), [Leaf(rows, table, {}, None, shape, stored_shape)])[0]
