"""Sums the rows of repeated ids, as a step of the rule `Sum`, so that the kernels serve it too."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.backends import DEFINITION
from jaxopt_ext._kernels.leaf import Bags, Job, Leaf, Result
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._kernels.shortcuts import offer, one_by_one, pool, shortcut
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Sum

# Sorting takes about ten launches on a GPU. One fusion can do this many additions in that time.
_WORK_OF_A_SORT = 2**28

# It is true while the rewrite traces a program in which an optimizer has `implementation="xla"`.
without_kernels = jax.make_user_context(False)


def merge(rows: WeightedRows, num_rows: int) -> tuple[Array, Array]:
    """Returns the distinct ids and the sum for each, as `indexing.merge` does."""
    rows = replicate(rows.astype(at_least_float32(rows.dtype)))
    sums = _step(rows, (num_rows, *rows.shape[1:])).out
    # `vmap` and derivatives treat every output of a step as dependent on its rows. So the ids come
    # from a second step, on zeros, and are not batched or differentiated when only the rows are.
    zeros = WeightedRows(rows.ids, jnp.zeros_like(rows.ids, jnp.float32))
    return _step(zeros, (num_rows,)).ids, sums


def add(table: Array, rows: WeightedRows, stored_shape: tuple[int, ...] | None = None) -> Array:
    """Returns `table + rows`. Repeats are summed first, since one by one they could round away."""
    return _step(rows if rows.split_over else replicate(rows), table.shape, table, stored_shape).out


def pooled(plain: Array, bags: Bags) -> Array:
    """Returns `plain`, the sums `[count, width]` of `bags`, which a kernel may compute instead."""
    return plain if without_kernels.value else pool(plain, bags, axis=1)


def in_fixed_order(plain: Array, table: Array, ids: Array, rows: Array) -> Array:
    """Returns `plain`, which is `table.at[ids].add(rows)`, with the same bits in every run.

    On a GPU, XLA's scatter adds with atomics, in an order that varies, so replicas would drift.
    """
    return plain if without_kernels.value else offer(_fixed_order_p, plain, (table, ids, rows))


def _without_atomics(
    target: Target, plain: Array, given: tuple[Array, Array, Array]
) -> Array | None:
    table, ids, rows = given
    if target.platform != "cuda" or target.partitioned or target.exported:
        return None
    if len(table) * rows.size > _WORK_OF_A_SORT:
        return add(table, WeightedRows(ids, rows)).astype(plain.dtype)
    # Each row of the table sums all the given rows, with zeros in the place of other ids' rows.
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
    leaf = Leaf(rows, table, {}, None, shape, stored_shape)
    return primitive.step(job(applies=table is not None), Scalars(None), [leaf])[0]


def job(applies: bool) -> Job:
    implementation = DEFINITION if without_kernels.value else None
    return Job(Formula(Sum(), applies), lazy=True, implementation=implementation)
