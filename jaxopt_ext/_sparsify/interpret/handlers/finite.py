"""`isfinite(gradient).all()`, without summing repeats where no sum of them could overflow."""

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.sharding import replicate, vary_alike
from jaxopt_ext._kernels import sums
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.interpret.rows import Order, Rows, Value
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.values import Zero

_ROOM_FOR_ROUNDING = 4  # A rounded sum is less than twice the sum of the sizes of its terms.


def flags(scope: Scope, node: Node) -> list[Value] | None:
    """Flags that only meet in `all()` are all set to its answer."""
    if node.name != "is_finite" or not _is_only_reduced(scope, node):
        return None
    (gradient,), (result,) = node.inputs, node.outputs
    earlier = _rounded_before(scope, gradient)
    if earlier is None:
        return None
    distinct = dict.fromkeys([*earlier, gradient])
    checks = vary_alike([_has_finite_sums(scope[x]) for x in distinct])
    layout = scope[gradient].layout
    fill = jnp.full((1, *layout.row_shape), jnp.stack(checks).all())
    ids = jnp.zeros(0, jnp.int32)
    return [Rows(result.aval, layout, ids, fill[:0], fill, Zero.NO, Order.MERGED)]


def _is_only_reduced(scope: Scope, node: Node) -> bool:
    flow, (result,) = scope.survey.flow, node.outputs
    users = flow.users.get(result, [])
    is_whole = all(user.name == "reduce_and" and not user.outputs[0].shape for user in users)
    return bool(users) and is_whole and result not in flow.program.outputs


def _rounded_before(scope: Scope, gradient: Variable) -> list[Variable] | None:
    """The gradients that it is made from, whose sums may overflow although its own would not.

    An infinity there reaches its `values`, but not its weighted rows. None if they cannot be told.
    """
    rows, node = scope[gradient], gradient.maker
    if not (node and isinstance(rows, Rows) and rows.unmerged and rows.zero == Zero.EXACT):
        return None
    if node in scope.survey.beginnings:
        return []
    keeps_numbers = facts.is_free(node) or node.name == "neg"
    only_joins = keeps_numbers or role(node) == Role.SUM
    if not (only_joins or role(node) == Role.CAST or node.name in ("mul", "div")):
        return None
    found = []
    for operand in (x for x in node.inputs if scope.holds_rows([x])):
        earlier = _rounded_before(scope, operand)
        if earlier is None:
            return None
        found += earlier
        if not (keeps_numbers or (only_joins and scope[operand].may_repeat)):
            found.append(operand)
    return found


def _has_finite_sums(rows: Rows) -> Array:
    weighted = replicate(rows.as_weighted())
    _, weights = weighted.factors()
    # No element exceeds the norm, which XLA takes far sooner than a maximum. It keeps NaN.
    norm = jnp.sqrt(jnp.square(weighted.source.astype(weights.dtype)).sum())
    bound = norm * jnp.abs(weights).sum()
    cannot_overflow = bound < jnp.finfo(rows.aval.dtype).max / _ROOM_FOR_ROUNDING

    def surely() -> Array:
        return vary_alike(jnp.array(True), weighted)

    def by_the_sums() -> Array:
        ids, totals = sums.merge(weighted, rows.layout.count)
        return jnp.isfinite(indexing.without_padding(ids, totals).astype(rows.aval.dtype)).all()

    return lax.cond(cannot_overflow, surely, by_the_sums)
