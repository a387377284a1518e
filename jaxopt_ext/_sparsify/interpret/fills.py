"""Carrying a fill that should be zero, but may not be, to the rows that it stands for."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxopt_ext._core import indexing
from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._sparsify.interpret.rows import Parts, Rows
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


def nan_unless_zero(fill: Array) -> Array:
    """For where the exact effect of a fill cannot be held as rows. It is never dropped."""
    return jnp.where(fill == 0, fill, jnp.nan)


def add_to_unlisted(table: Array, layout: Layout, ids: Array, fill: Array) -> Array:
    """`table` has the rows of `layout`, but they may be of another size, as row-wise state is."""
    unlisted = ~indexing.listed(ids, layout.count)
    unlisted = unlisted.reshape([n if a in layout.axes else 1 for a, n in enumerate(layout.shape)])
    fill = fill.reshape(layout.unit_shape) if table.shape == layout.shape else fill.sum()
    return table + jnp.where(unlisted, fill, 0).astype(table.dtype)


def spread(table: Array, rows: Rows) -> Array:
    """Adds the fill of `rows` to the other rows of `table`, at no cost while it is zero."""
    if rows.zero == Zero.EXACT or not jnp.issubdtype(table.dtype, jnp.floating):
        return table
    return _add_unless_zero(rows.layout, *vary_alike((table, rows.ids, rows.fill)))


@jax.jit(static_argnums=0)
def _add_unless_zero(layout: Layout, table: Array, ids: Array, fill: Array) -> Array:
    def add(table: Array) -> Array:
        return add_to_unlisted(table, layout, ids, mark(fill, Note.RARE_BRANCH))

    return lax.cond((fill != 0).any(), add, lambda table: table, table)


def sum_of_stack(like: Rows, aval: ShapedArray, stack: Parts) -> Rows:
    """The sum of arrays such as `like`, whose parts are stacked."""
    ids, values = (x.reshape(stack.ids.size, *x.shape[2:]) for x in stack[:2])
    total = Rows.of(aval, like.layout, ids, values)
    if like.zero == Zero.EXACT:
        return total
    # A row is NaN unless every term whose fill is not zero lists it. Each lists a row once.
    is_nonzero = (stack.fill != 0).astype(jnp.float32)
    listings = jnp.broadcast_to(is_nonzero, stack.values.shape).reshape(values.shape)
    listings = Rows.of(aval.update(dtype=jnp.float32), like.layout, ids, listings).merge().values
    values = jnp.where(listings < is_nonzero.sum(0), jnp.nan, total.merge().values)
    return replace(total, values=values, fill=stack.fill.sum(0), zero=Zero.EXPECTED)
