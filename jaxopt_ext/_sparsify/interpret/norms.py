"""Takes a gradient's norm, and tells whether it is finite, from its weighted forms.

weighting.py explains those forms, and how they may `Drift` from the values that a guard must see.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import narrowed
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.sharding import replicate, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange import gradients, reductions
from jaxopt_ext._kernels import shortcuts, sums
from jaxopt_ext._kernels.leaf import Bags
from jaxopt_ext._sparsify.analysis import aliases, patterns
from jaxopt_ext._sparsify.analysis.bags import stages
from jaxopt_ext._sparsify.interpret import weighting
from jaxopt_ext._sparsify.interpret.rows import Drift, Rows, is_sparse, nan_unless_zero
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import POINTWISE, role
from jaxopt_ext._sparsify.primitives.values import Zero


def offer_norm(scope: Scope, reduction: Node, plain: Array) -> Array:
    """Returns `plain`, the result of `reduction`. A kernel may take over a squared norm."""
    gradient = patterns.summed_squares_of(reduction)
    rows = scope.rows(gradient) if gradient and stages.is_ordinary(gradient) else None
    if gradient and is_sparse(rows) and rows.in_transit:
        squares = _squares_on_owners(scope, gradient, rows)
        return plain if squares is None else squares.astype(plain.dtype)
    if not (rows and rows.weighted and rows.zero == Zero.EXACT and rows.drift < Drift.LARGE):
        return plain
    axes, num_rows = rows.weighted.split_over, rows.layout.count

    def offer(plain: Array, form: WeightedRows) -> Array:
        if sums.without_kernels.value:
            return plain
        bags = Bags(form, num_rows, width=math.prod(form.shape[1:]))
        return shortcuts.squared_norms([plain], [bags])[0]

    def from_own_rows(part: WeightedRows) -> Array:
        own = part.as_local()
        merged = sums.merge(own, num_rows)[1].astype(plain.dtype)
        return lax.psum(offer(jnp.sum(merged * merged), own), axes)

    if axes:
        return weighting.over_parts(from_own_rows, rows.weighted, axes, jax.P())
    return offer(plain, rows.weighted)


def all_finite(scope: Scope, gradient: Variable) -> Array | None:
    """Returns `isfinite(gradient).all()` from a weighted form, or None if that cannot tell.

    Repeats are summed only in the rare step whose terms are so large that a sum could overflow.
    """
    rows = scope.rows(gradient)
    if is_sparse(rows) and rows.in_transit:
        return _all_finite_on_owners(scope, gradient, rows)
    if not (rows and rows.unmerged) or rows.zero != Zero.EXACT or rows.drift != Drift.NONE:
        return None
    form = replicate(rows.unmerged)
    cannot_overflow = form.bound_of_sums() < jnp.finfo(rows.aval.dtype).max

    def check_sums() -> Array:
        ids, totals = sums.merge(form, rows.layout.count)
        return jnp.isfinite(narrowed(indexing.without_padding(ids, totals), rows.aval.dtype)).all()

    return lax.cond(cannot_overflow, lambda: vary_alike(jnp.array(True), form), check_sums)


def _squares_on_owners(scope: Scope, gradient: Variable, rows: Rows) -> Array | None:
    was_finite = _operands_are_finite(scope, gradient) if rows.drift == Drift.LARGE else True
    if was_finite is None:
        return None
    assert rows.in_transit
    delivered = gradients.deliver(rows.in_transit)
    if not scope.survey.is_held(gradient):  # `jx.multi_steps` has no room for the arrivals.
        rows.in_transit = delivered  # So the step need not send the gradient again.
    squares = reductions.squared_norm(delivered) + jnp.where(was_finite, 0, jnp.inf)
    return squares if rows.zero == Zero.EXACT else squares + nan_unless_zero(rows.fill).sum()


def _all_finite_on_owners(scope: Scope, gradient: Variable, rows: Rows) -> Array | None:
    was_finite = True if rows.drift == Drift.NONE else _operands_are_finite(scope, gradient)
    if was_finite is None:
        return None
    assert rows.in_transit
    is_finite = reductions.all_finite(rows.in_transit, rows.aval.dtype)
    return is_finite & was_finite & jnp.isfinite(rows.fill).all()


def _operands_are_finite(scope: Scope, gradient: Variable) -> Array | None:
    """A sum that has overflowed stays infinite or NaN, even if its scaled terms add up to less."""
    node = gradient.maker
    if node is None or not (role(node) in POINTWISE or aliases.is_free(node)):
        return None
    found = {i: all_finite(scope, node.inputs[i]) for i in scope.row_operands(node)}
    flags = {i: x for i, x in found.items() if x is not None}
    if len(flags) < len(found):
        return None
    if node.primitive is not lax.select_n_p:
        return jnp.stack([*flags.values()]).all()
    condition = scope.array(weighting.broadcast_source(node.inputs[0]))
    if_true, if_false = (flags.get(i, True) for i in (stages.TRUE_CASE, stages.FALSE_CASE))
    return jnp.where(condition, if_true, if_false)
