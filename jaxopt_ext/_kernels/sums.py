"""Summing repeated rows, alone or into a table, on the backend that does it best."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.weighted_rows import Pooled, is_at_home
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.backends import DEFINITION
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Target
from jaxopt_ext._kernels.shortcut import shortcut
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Sum

# Up to so many additions, letting each row pick its terms from all is one fusion, not ten launches.
_WORK_OF_A_SORT = 2**28

# Within a step whose optimizer has asked for XLA by name.
without_kernels = jax.make_user_context(False)


def merge(ids: Array, rows: Array | Pooled, num_rows: int) -> tuple[Array, Array]:
    """As `indexing.merge`, for the ids of a table of `num_rows`."""
    ids, rows = replicate((ids, rows.astype(at_least_float32(rows.dtype))))
    sums = _step(Leaf(rows, ids, None, {}, None, (num_rows, *rows.shape[1:]))).out
    # From a step of their own, so that no transformation takes them to depend on the rows.
    return _step(Leaf(jnp.zeros_like(ids, jnp.float32), ids, None, {}, None, (num_rows,))).ids, sums


def add(
    table: Array,
    ids: Array,
    rows: Array | Pooled,
    merged: bool,
    stored_shape: tuple[int, ...] | None = None,
) -> Array:
    """`table` with `rows` added. Repeats are summed first: one by one they could round away."""
    if not is_at_home(rows):
        ids, rows = replicate((ids, rows))
    return _step(Leaf(rows, ids, table, {}, None, table.shape, merged, stored_shape)).out


def in_fixed_order(plain: Array, table: Array, ids: Array, rows: Array) -> Array:
    """`plain`, which is `table` with `rows` scattered into it. On a GPU that would take atomics."""
    return plain if without_kernels.value else fixed_order_p.bind(plain, table, ids, rows)


def _without_atomics(
    target: Target, plain: Array, table: Array, ids: Array, rows: Array
) -> Array | None:
    if target.platform != "cuda" or target.partitioned or target.exported:
        return None
    if len(table) * rows.size > _WORK_OF_A_SORT:
        return add(table, ids, rows, merged=False).astype(plain.dtype)
    is_own = jnp.arange(len(table))[:, None] == ids
    terms = jnp.where(jnp.expand_dims(is_own, range(2, rows.ndim + 1)), rows.astype(table.dtype), 0)
    return (table + terms.sum(1)).astype(plain.dtype)


fixed_order_p = shortcut("in_fixed_order", _without_atomics)


def _step(leaf: Leaf) -> Result:
    formula = Formula(Sum(), applies=leaf.param is not None)
    job = Job(formula, lazy=True, implementation=DEFINITION if without_kernels.value else None)
    return primitive.step(job, Scalars(None), [leaf])[0]
