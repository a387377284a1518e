"""`isfinite(gradient).all()`, without summing repeats where no sum of them could overflow."""

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.sharding import replicate, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import sums
from jaxopt_ext._sparsify.interpret.rows import Order, Rows, Value
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.values import Zero

_ROOM_FOR_ROUNDING = 4  # A rounded sum is less than twice the sum of the sizes of its terms.


def flags(scope: Scope, node: Node) -> list[Value] | None:
    """Where all that is wanted is their conjunction, one row of flags stands for them all."""
    rows, (result,) = scope[node.inputs[0]], node.outputs
    if node.name != "is_finite" or not isinstance(rows, Rows) or not _is_only_reduced(scope, node):
        return None
    weighted = rows.weighted
    if weighted is None or weighted.split_over or rows.zero != Zero.EXACT:
        return None
    fill = jnp.full((1, *rows.layout.row_shape), _is_finite(rows, replicate(weighted)))
    ids = jnp.zeros(0, jnp.int32)
    return [Rows(result.aval, rows.layout, ids, fill[:0], fill, Zero.NO, Order.MERGED)]


def _is_only_reduced(scope: Scope, node: Node) -> bool:
    flow, (result,) = scope.survey.flow, node.outputs
    users = flow.users.get(result, [])
    is_whole = all(user.name == "reduce_and" and not user.outputs[0].shape for user in users)
    return bool(users) and is_whole and result not in flow.program.outputs


def _is_finite(rows: Rows, weighted: WeightedRows) -> Array:
    _, weights = weighted.factors()
    # No element exceeds the norm, which XLA takes far sooner than a maximum. It keeps NaN.
    norm = jnp.sqrt(jnp.square(weighted.source.astype(weights.dtype)).sum())
    bound = norm * jnp.abs(weights).sum()
    cannot_overflow = bound < jnp.finfo(rows.aval.dtype).max / _ROOM_FOR_ROUNDING
    cannot_overflow = vary_alike(cannot_overflow, weighted)

    def by_the_sums() -> Array:
        ids, totals = sums.merge(weighted, rows.layout.count)
        return jnp.isfinite(indexing.without_padding(ids, totals).astype(rows.aval.dtype)).all()

    return lax.cond(cannot_overflow, lambda: cannot_overflow, by_the_sums)
