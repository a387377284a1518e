"""The handler for every operation that acts on each row of a gradient alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import replicate, vary_alike
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.row_op import OneRow, RowOp, free_threads, is_uniform
from jaxopt_ext._sparsify.interpret import recipes
from jaxopt_ext._sparsify.interpret.fills import nan_unless_zero
from jaxopt_ext._sparsify.interpret.rows import Order, Rows, Value, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import MOVES, POINTWISE, known, role
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import OperandFacts, Zero


def by_rows(scope: Scope, node: Node) -> list[Value] | None:
    """Runs it on the rows that any operand lists, and once more for all the others."""
    aligned = scope.holds_rows(node.inputs) and _aligned(scope, node)
    if not aligned:
        return None
    op, sparse = aligned
    zero = _zero(scope, node, {i: x.zero for i, x in sparse.items()})
    others = (i for i in range(len(node.inputs)) if i not in sparse)
    has_tables = not all(is_uniform(node.inputs[i], op.axes_of(i)) for i in others)
    if has_tables and not _others_end_alike(scope, node, sparse, zero):
        return None

    ids, order, listed = _listed(op, sparse, zero, has_tables)
    values = _apply(scope, op, ids, listed, is_full=order == Order.FULL)
    if has_tables:
        zero, fills = _carried_fills(op, list(sparse.values()))
    else:
        fills = _apply(scope, op, jnp.zeros(1, jnp.int32), {i: x.fill for i, x in sparse.items()})
    results = [
        Rows(x.aval, op.result_layout(i), ids, values[i], fills[i], _held_in(x, zero), order)
        for i, x in enumerate(node.outputs)
    ]
    # It may lead to a mesh with other axis types, which the ids must then have too.
    return [x.with_parts(x.parts, x.aval) if node.name == "reshard" else x for x in results]


def in_one_row(scope: Scope, node: Node) -> list[Value] | None:
    """`gradient.at[0].set(0)`. Unless zero stays zero there, that row is listed too."""
    rows = scope[node.inputs[0]]
    change = isinstance(rows, Rows) and OneRow.of(
        node, rows.layout, partial(scope.whole, user=node)
    )
    if not change:
        return None
    ids = rows.merge().ids
    if _zero(scope, node, {0: rows.zero}) != Zero.EXACT:
        ids = indexing.distinct(jnp.concatenate(vary_alike((ids, change.target))))[0]
    order = rows.order if ids is rows.ids else Order.MERGED
    return [replace(rows, ids=ids, values=change.apply(ids, rows.at(ids)), order=order)]


def _aligned(scope: Scope, node: Node) -> tuple[RowOp, dict[int, Rows]] | None:
    """The operation, and its sparse operands in the rows that it acts on."""
    sparse = {i: scope[x] for i, x in enumerate(node.inputs) if scope.holds_rows([x])}
    axis_maps, axes = free_threads(node), set()
    for i, rows in sparse.items():
        onward = {x.inputs[i]: x.outputs[0] for x in axis_maps if i in x.inputs}
        kept = [axis for axis in rows.layout.long_axes if axis in onward]
        if rows.layout.longest_axis not in kept:
            return None
        axes |= {onward[axis] for axis in kept}
        if len(kept) < len(rows.layout.long_axes):
            exact = scope.exact(node.inputs[i], node)
            sparse[i] = exact and exact.coarsened(Layout.of(rows.layout.shape, kept))
    op = RowOp.making(node.outputs[0], axes)
    if op is None or not all(sparse.values()) or not op.result_layout().has_room_for_ids:
        return None
    for i, rows in sparse.items():
        layout: Any = op.operand_layout(i)
        if len(op.axes_of(i)) < len(axes):
            return None
        if layout != rows.layout:
            if rows.zero == Zero.NO or not (rows.zero == Zero.EXACT or node.site.backward):
                return None
            sparse[i] = rows.refined(layout)
    return op, sparse


def _zero(scope: Scope, node: Node, zeros: dict[int, Zero]) -> Zero:
    """What is known of a row of the result, if those operands are as zero in it as given."""
    clipped = facts.clipped_around_zero(node)
    bounds = facts.trusted_bounds if node.name in ("mul", "div") else facts.bounds
    operands = [
        OperandFacts(
            zeros.get(i, Zero.EXACT if scope.is_zero(x) else Zero.NO),
            None if i in zeros else bounds(x),
        )
        for i, x in enumerate(node.inputs)
    ]
    zero = known(node).zero(node, operands)
    return min(zero, Zero.EXPECTED) if clipped and is_sparse(scope[clipped]) else zero


def _held_in(result: Variable, zero: Zero) -> Zero:
    """Only a float can hold the NaN that marks a failed zero."""
    return zero if result.is_float or zero == Zero.EXACT else Zero.NO


def _others_end_alike(scope: Scope, node: Node, sparse: dict[int, Rows], zero: Zero) -> bool:
    """Whether the unlisted rows do, although an operand differs from one of them to the next."""
    if node.site.backward:  # A row that is not looked up stays zero, whatever its table holds.
        return _held_in(node.outputs[0], zero) < Zero.NO
    if zero == Zero.EXPECTED and node.name in ("mul", "div"):  # NaN stays NaN in every row.
        return _zero(scope, node, dict.fromkeys(sparse, Zero.EXACT)) == Zero.EXACT
    return zero == Zero.EXACT


def _carried_fills(op: RowOp, operands: Sequence[Rows]) -> tuple[Zero, list[Array]]:
    """Zeros, or NaN where an operand's fill is not zero."""
    node = op.node
    nan_flags = [nan_unless_zero(x.fill) for x in operands if x.zero == Zero.EXPECTED]
    nan_flags = nan_flags if role(node) in POINTWISE else [fill.sum() for fill in nan_flags]
    fills = []
    for i, result in enumerate(node.outputs):
        zeros = jnp.zeros((1, *op.result_layout(i).row_shape), result.aval.dtype)
        fills.append(sum((x.astype(zeros.dtype) for x in nan_flags if result.is_float), zeros))
    return Zero.EXPECTED if nan_flags else Zero.EXACT, fills


def _listed(
    op: RowOp, sparse: dict[int, Rows], zero: Zero, has_tables: bool
) -> tuple[Array, Order, dict[int, Array]]:
    """The ids of the result, their order, and the rows of each sparse operand at them."""
    (first, rows), *more = sparse.items()
    if not more and zero == Zero.EXACT and _keeps_repeats(op.node):
        ids = op.result_ids(first, rows.ids)
        return ids, rows.order if ids is rows.ids else Order.ANY, {first: rows.values}
    if has_tables:
        crowded = (i for i, x in sparse.items() if x.may_repeat and x.layout.is_crowded_by(x.size))
        sparse = sparse | {i: sparse[i].full() for i in crowded}
    ids, order = _union(op, sparse)
    return ids, order, {i: x.at(op.operand_ids(i, ids)) for i, x in sparse.items()}


def _keeps_repeats(node: Node) -> bool:
    """Whether they may as well be summed after it. Widening float16 would hide their overflow."""
    if facts.widens(node):
        return node.inputs[0].aval.dtype != jnp.float16
    return role(node) in MOVES


def _union(op: RowOp, sparse: dict[int, Rows]) -> tuple[Array, Order]:
    own = {id(x.merge().ids): (op.result_ids(i, x.ids), x) for i, x in sparse.items()}
    (ids, rows), *more = own.values()
    if not more:
        return ids, rows.order if ids is rows.ids else Order.ANY
    ids, count = jnp.concatenate(vary_alike([x for x, _ in own.values()])), op.result_layout().count
    if exceeds(ids.shape[0], count):
        return indexing.full_ids(indexing.listed(ids, count)), Order.FULL
    return indexing.distinct(ids)[0], Order.MERGED


def _apply(
    scope: Scope, op: RowOp, ids: Array, given: dict[int, Array], is_full: bool = False
) -> list[Array]:
    request = recipes.Request(scope, op.node.outputs[0], op.result_layout(), ids, op.node)

    def operand(i: int, variable: Variable) -> Any:
        layout = op.operand_layout(i)
        if i in given:
            return given[i]
        if is_full and layout and op.operand_ids(i, ids) is ids:
            return layout.flattened(replicate(jnp.asarray(scope.whole(variable, op.node))))
        return recipes.operand_at(request, op, i)

    return op.apply(ids.shape[0], [operand(*x) for x in enumerate(op.node.inputs)])
