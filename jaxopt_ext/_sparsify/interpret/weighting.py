"""Keeps a gradient pooled on its way from the backward pass to the optimizer.

In the gradient of `table[ids].sum(1)`, all ids of a bag get the same row. `WeightedRows` hold that
row once, with a weight for each id, and a backend can update the table from them. So `Rows` carry
this form beside their `values`. If every consumer reads it, the `values` are dead code and no row
is stored for each id. `carry` takes it through the few operations of norm clipping and
accumulation. Any other operation drops it, which costs only speed.

The two forms differ in one way. The dense program sums the repeats of an id and then scales the
sum, and so do the `values`. The weighted form scales each term, and sums last. With terms of 3e38
and 3e38 and a scale of 1/4, the first gives infinity and the second 1.5e38. The second is the
better update, but a guard that skips steps with an infinite gradient has to see the first. `Drift`
tracks that difference, and decides who may read the weighted form:

    NONE     Nothing has been done to a sum yet.          Anything may read it.
    SMALL    Any scales were constants of ordinary size.  A norm may, and so may an update.
    LARGE    A scale was traced, or extreme.              Only an update may.

A gradient of a split table has a second weighted form, `in_transit`, which goes the same way.

Everything else reads the `values`. In float16 sums overflow in ordinary training, so there the
weighted form is dropped as soon as it would drift.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import weighted_rows
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import mesh_of, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange import gradients
from jaxopt_ext._sparsify.analysis import aliases, ranges
from jaxopt_ext._sparsify.analysis.bags import stages
from jaxopt_ext._sparsify.interpret.rows import Drift, Order, Rows
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Role, Trait, has, role
from jaxopt_ext._sparsify.primitives.values import Zero

T = TypeVar("T")
R = TypeVar("R")

# A constant up to this is of ordinary size. Even if three of them divide a sum that has overflowed,
# its square still overflows float32, so a norm of the weighted form is infinite when it should be.
_ORDINARY_SCALE = 2.0**20


def carry(scope: Scope, node: Node, result: Rows) -> Rows:
    """Returns the `result` of `node` with the weighted forms that its operands' forms lead to."""
    operands = scope.row_operands(node)
    pooled = _carry(scope, node, result, operands)
    if not any(x.in_transit for x in operands.values()):
        return pooled
    operands = {
        i: x.with_weighted(x.in_transit or x.weighted, x.drift) for i, x in operands.items()
    }
    split = _carry(scope, node, result, operands)
    return result.with_weighted(pooled.weighted, max(pooled.drift, split.drift), split.weighted)


def _carry(scope: Scope, node: Node, result: Rows, operands: dict[int, Rows]) -> Rows:
    forms = {i: x.weighted for i, x in operands.items() if x.weighted}
    if not forms or len(node.outputs) != 1 or not stages.is_ordinary(node.outputs[0]):
        return result
    drift = max(x.drift for x in operands.values())
    if aliases.is_free(node):
        moved = None if stages.must_be_kept(node) else _moved(forms[0], operands[0], result)
        return result.with_weighted(moved, drift)
    if any(x.layout != result.layout or not x.is_float for x in operands.values()):
        return result

    summed = [operands[i] for i in forms if operands[i].order != Order.ANY]
    if any(x.aval.dtype == jnp.float16 for x in summed):
        return result
    if summed:
        drift = max(drift, Drift.SMALL)

    if has(node, Trait.ADD):
        return result.with_weighted(_sum(list(operands.values())), drift)
    if len(forms) < len(operands):
        return result
    if role(node) == Role.CAST and stages.keeps_range(forms[0].dtype, result.aval.dtype):
        return result.with_weighted(forms[0].astype(result.aval.dtype), drift)
    if node.primitive is lax.neg_p:
        return result.with_weighted(forms[0].negated(), drift)
    if node.primitive is lax.select_n_p:
        return result.with_weighted(_selected(scope, node, forms), drift)
    if has(node, Trait.SCALE) and len(forms) == 1:
        ((position, form),) = forms.items()
        own = Drift.SMALL if _is_ordinary_scale(node.inputs[1 - position]) else Drift.LARGE
        return result.with_weighted(_scaled(scope, node, position, form), max(drift, own))
    return result


def _moved(form: WeightedRows, operand: Rows, result: Rows) -> WeightedRows | None:
    """Follows a change of sharding, or a reshape in which each row keeps its id."""
    old, new = operand.layout, result.layout
    keeps_ids = old == new or (old.count == new.count and (old, new) == (old.leading, new.leading))
    is_column_split = form.transit and any(form.transit.owners.columns)
    if not keeps_ids or (form.transit and new.axes != (0,)) or (is_column_split and old != new):
        return None
    if form.transit and old != new:
        owners = form.transit.owners._replace(columns=((),) * len(new.row_shape))
        form = replace(form, transit=form.transit._replace(owners=owners))
    source = form.source.reshape(form.source.shape[0], *new.row_shape)
    return replace(form, source=source).typed_like(result.aval)


def _sum(operands: list[Rows]) -> WeightedRows | None:
    if len(operands) != 2 or any(x.zero != Zero.EXACT for x in operands):
        return None
    addends = [x.as_weighted() for x in operands]
    if any(x.transit for x in addends):
        return gradients.total(addends)
    axes = addends[0].split_over
    if axes != addends[1].split_over:
        return None

    def join_own_parts(parts: list[WeightedRows]) -> WeightedRows:
        return weighted_rows.concatenate([x.as_local() for x in parts]).as_part(axes)

    if axes:
        return over_parts(join_own_parts, addends, axes, jax.P(axes))
    if exceeds(sum(x.source.shape[0] for x in addends), operands[0].layout.count):
        return None  # One total for each row of the table takes less room.
    return weighted_rows.concatenate(addends)


def over_parts(fn: Callable[[T], R], given: T, axes: tuple[str, ...], out: jax.P) -> R:
    return jax.shard_map(
        fn, mesh=mesh_of(given), axis_names=set(axes), in_specs=jax.P(axes), out_specs=out
    )(given)


def _scaled(scope: Scope, node: Node, position: int, form: WeightedRows) -> WeightedRows | None:
    """Multiplies or divides the operand at `position` by the other one, if that is a scalar."""
    is_division, other = node.primitive is lax.div_p, node.inputs[1 - position]
    scalar = broadcast_source(other)
    changes_dtype = node.outputs[0].aval.dtype != node.inputs[position].aval.dtype
    if scalar.shape or (is_division and position) or changes_dtype:
        return None
    factor = scope.array(scalar)
    if not (_is_ordinary_scale(other) or _is_square_root(scalar)):
        # The weights collect all factors, so an extreme one, such as a loss scale, times a later
        # one could underflow. So the source rows are scaled by its power of two, which is exact.
        power = factor / (2 * jnp.frexp(factor)[0])
        power = jnp.where(jnp.isfinite(power) & (power != 0), power, 1)
        factor = factor / power
        source, power = vary_alike((form.source, power))
        form = replace(form, source=source / power if is_division else source * power)
    source_ids, weights = form.factors()
    return form.with_factors(source_ids, stages.scaled(node, weights, factor))


def _is_ordinary_scale(factor: Variable) -> bool:
    bounds = ranges.bounds(factor)
    if bounds is None or bounds.low != bounds.high:
        return False
    return 1 / _ORDINARY_SCALE <= abs(bounds.low) <= _ORDINARY_SCALE


def _is_square_root(scalar: Variable) -> bool:
    """A square root, such as the norm in clipping, has half the exponent, and so is not extreme."""
    while (node := scalar.maker) and role(node) in (Role.CAST, Role.IDENTITY):
        (scalar,) = node.inputs
    return node is not None and node.primitive is lax.sqrt_p


def _selected(scope: Scope, node: Node, cases: dict[int, WeightedRows]) -> WeightedRows | None:
    """Selects by a scalar between two scalings of a gradient, as in clipping, or one and zeros."""
    condition = broadcast_source(node.inputs[0])
    if condition.shape or condition.aval.dtype != jnp.bool_ or len(node.inputs) != 3:
        return None
    which = scope.array(condition)
    if len(cases) == 1:
        ((position, form),) = cases.items()
        if not scope.is_zero(stages.other_case(node, position)):
            return None
        keeps = which == (position == stages.TRUE_CASE)
        return form.with_factors(*stages.masked(stages.Factors(*form.factors()), keeps))

    def select(if_true: Array, if_false: Array) -> Array:
        if if_true is if_false:
            return if_true
        mask, if_true, if_false = vary_alike((which, if_true, if_false))
        return jnp.where(mask, if_true, if_false)

    if_false, if_true = cases.values()
    if if_true.ids is not if_false.ids or if_true.source.shape != if_false.source.shape:
        return None
    form = replace(if_true, source=select(if_true.source, if_false.source))
    return form.with_factors(*map(select, if_true.factors(), if_false.factors()))


def broadcast_source(variable: Variable) -> Variable:
    """Looks through broadcasts, and stops at the first scalar."""
    while variable.shape and (node := variable.maker) and has(node, Trait.BROADCAST):
        (variable,) = node.inputs
    return variable
