"""Summing repeated rows, alone or into a table, on the backend that does it best."""

import jax
from jax import Array

from jaxopt_ext import _rows
from jaxopt_ext._engine import primitive
from jaxopt_ext._engine.formula import Formula, Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result
from jaxopt_ext._engine.rule import Sum
from jaxopt_ext._mesh import replicate


def merge(ids: Array, rows: Array, num_rows: int) -> tuple[Array, Array]:
    """As `_rows.merge`, for the ids of a table of `num_rows`."""
    if jax.typeof(ids).mat.varying != jax.typeof(rows).mat.varying:
        return _rows.merge(ids, rows)  # A step would type the ids as varying wherever the rows do.
    ids, rows = replicate((ids, rows.astype(_rows.at_least_float32(rows.dtype))))
    result = _step(Leaf(rows, ids, None, {}, None, (num_rows, *rows.shape[1:])))
    return result.ids, result.out


def add(table: Array, ids: Array, rows: Array, merged: bool) -> Array:
    """`table` with `rows` added. Repeats are summed first: one by one they could round away."""
    ids, rows = replicate((ids, rows))
    return _step(Leaf(rows, ids, table, {}, None, table.shape, merged)).out


def _step(leaf: Leaf) -> Result:
    job = Job(Formula(Sum(), applies=leaf.param is not None), lazy=True, implementation=None)
    return primitive.step(job, Scalars(None), [leaf])[0]
