"""Handlers for the operations that treat each row of a gradient alone, and for sums.

`by_rows` is the general rule. It merges the repeats of each operand, applies the operation to the
rows that any operand lists, and applies it once more to the fills. An operand that is a plain
table, such as Adagrad's accumulator, is read at the same ids. Its other rows differ from each
other, so one fill can stand for the results there only if those are zero whatever the table holds.

A sum needs no merge: gradients are added by concatenating their rows, and rows are added to a table
in place.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import replicate, vary_alike
from jaxopt_ext._exchange import steps
from jaxopt_ext._kernels import sums
from jaxopt_ext._sparsify.analysis import aliases, patterns, ranges
from jaxopt_ext._sparsify.analysis.row_op import OneRow, RowOp, free_axis_maps, is_uniform
from jaxopt_ext._sparsify.interpret import norms, recipes, weighting
from jaxopt_ext._sparsify.interpret.findings import WholeUse
from jaxopt_ext._sparsify.interpret.handlers import lagging
from jaxopt_ext._sparsify.interpret.rows import (
    Flat,
    Order,
    Results,
    Rows,
    add_fill,
    is_sparse,
    nan_unless_zero,
    sum_of,
)
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import MOVES, POINTWISE, Role, Trait, has, known, role
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import OperandFacts, Zero


def elementwise(scope: Scope, node: Node) -> Results | None:
    return _finite_check(scope, node) or by_rows(scope, node)


def identity(scope: Scope, node: Node) -> Results | None:
    return lagging.pass_on(scope, node) or by_rows(scope, node)


def cast(scope: Scope, node: Node) -> Results | None:
    return _add_to_narrow_table(scope, node) or identity(scope, node)


def add(scope: Scope, node: Node) -> Results | None:
    """Handles an addition or a subtraction."""
    if unchanged := lagging.pass_on(scope, node):
        return unchanged
    if not scope.zeros.isdisjoint(node.inputs) and all(map(scope.is_zero, node.inputs)):
        scope.zeros.add(node.outputs[0])
    if total := _add_gradients(scope, node):
        return [total]
    found = _table_and_rows(scope, node)
    in_place = found and _add_in_place(scope, node, *found)
    return in_place or by_rows(scope, node) or _add_to_dense_gradient(scope, node)


def by_rows(scope: Scope, node: Node) -> Results | None:
    """Applies `node` to the rows that any operand lists, and once more for all the others."""
    aligned = scope.holds_rows(node.inputs) and _aligned(scope, node)
    if not aligned:
        return None
    op, sparse = aligned
    zero = _zero(scope, node, {i: x.zero for i, x in sparse.items()})
    others = (i for i in range(len(node.inputs)) if i not in sparse)
    has_tables = not all(is_uniform(node.inputs[i], op.axes_of(i)) for i in others)
    if has_tables and not _unlisted_rows_agree(scope, node, sparse, zero):
        return None

    ids, order, listed = _listed(op, sparse, zero, has_tables)
    values = _apply(scope, op, ids, listed, is_full=order == Order.FULL)
    if has_tables:
        zero, fills = _zero_or_nan_fills(op, list(sparse.values()))
    else:
        fills = _apply(scope, op, jnp.zeros(1, jnp.int32), {i: x.fill for i, x in sparse.items()})
    results = [
        Rows(x.aval, op.result_layout(i), ids, values[i], fills[i], _zero_in(x, zero), order)
        for i, x in enumerate(node.outputs)
    ]
    if has(node, Trait.RESHARD):  # The ids have to move to the new mesh too.
        results = [x.with_parts(x.parts, x.aval) for x in results]
    return [weighting.carry(scope, node, x) for x in results]


def _aligned(scope: Scope, node: Node) -> tuple[RowOp, dict[int, Rows]] | None:
    """Finds rows that `node` treats alone. Returns its sparse operands, padded or cut to those."""
    sparse, axis_maps, axes = scope.row_operands(node), free_axis_maps(node), set()
    for i, rows in sparse.items():
        onward = {x.inputs[i]: x.outputs[0] for x in axis_maps if i in x.inputs}
        kept = [axis for axis in rows.layout.long_axes if axis in onward]
        if rows.layout.longest_axis not in kept:
            return None
        axes |= {onward[axis] for axis in kept}
        if len(kept) < len(rows.layout.long_axes):
            fine = scope.rows_among_zeros(node.inputs[i], node)
            coarse = fine and fine.coarsened(Layout.of(rows.layout.shape, kept))
            if coarse is None:
                return None
            sparse[i] = coarse
    op = RowOp.making(node.outputs[0], axes)
    if op is None or not op.result_layout().has_room_for_ids:
        return None
    for i, rows in sparse.items():
        layout = op.operand_layout(i)
        if layout is None or len(op.axes_of(i)) < len(axes):
            return None
        is_zero = rows.zero == Zero.EXACT or (rows.zero == Zero.EXPECTED and node.site.backward)
        if layout != rows.layout and not is_zero:
            return None
        sparse[i] = rows.refined(layout)
    return op, sparse


def _zero(scope: Scope, node: Node, zeros: dict[int, Zero]) -> Zero:
    """Returns what is known of a row of the result, given how zero some operands are in it."""
    clipped = patterns.clipped_around_zero(node)
    bounds = ranges.trusted_bounds if has(node, Trait.SCALE) else ranges.bounds
    operands = [
        OperandFacts(
            zeros.get(i, Zero.EXACT if scope.is_zero(x) else Zero.NO),
            None if i in zeros else bounds(x),
        )
        for i, x in enumerate(node.inputs)
    ]
    zero = known(node).zero(node, operands)
    return min(zero, Zero.EXPECTED) if clipped and is_sparse(scope.rows(clipped)) else zero


def _zero_in(result: Variable, zero: Zero) -> Zero:
    """`EXPECTED` means zero or NaN, and only a float can hold NaN."""
    return zero if result.is_float or zero == Zero.EXACT else Zero.NO


def _unlisted_rows_agree(scope: Scope, node: Node, sparse: dict[int, Rows], zero: Zero) -> bool:
    """Returns whether all unlisted rows get the same result, although an operand is a table."""
    if node.site.backward:  # A row that is not looked up stays zero, whatever its table holds.
        return _zero_in(node.outputs[0], zero) < Zero.NO
    if zero == Zero.EXPECTED and has(node, Trait.SCALE):  # NaN stays NaN in every row.
        return _zero(scope, node, dict.fromkeys(sparse, Zero.EXACT)) == Zero.EXACT
    return zero == Zero.EXACT


def _zero_or_nan_fills(op: RowOp, operands: Sequence[Rows]) -> tuple[Zero, list[Array]]:
    """Returns a fill of zeros for each result, with NaN where an operand's fill is not zero."""
    node = op.node
    nans = [nan_unless_zero(x.fill) for x in operands if x.zero == Zero.EXPECTED]
    nans = nans if role(node) in POINTWISE else [fill.sum() for fill in nans]
    fills = []
    for i, result in enumerate(node.outputs):
        zeros = jnp.zeros((1, *op.result_layout(i).row_shape), result.aval.dtype)
        fills.append(sum((x.astype(zeros.dtype) for x in nans if result.is_float), zeros))
    return Zero.EXPECTED if nans else Zero.EXACT, fills


def _listed(
    op: RowOp, sparse: dict[int, Rows], zero: Zero, has_tables: bool
) -> tuple[Array, Order, dict[int, Array]]:
    """Returns the ids of the result, their order, and each sparse operand's rows at those ids."""
    (first, rows), *more = sparse.items()
    if not more and zero == Zero.EXACT and _commutes_with_sums(op.node):
        ids = op.result_ids(first, rows.ids)
        return ids, rows.order if ids is rows.ids else Order.ANY, {first: rows.values}
    if has_tables:
        crowded = (i for i, x in sparse.items() if x.may_repeat and x.layout.is_crowded_by(x.size))
        sparse = sparse | {i: sparse[i].full() for i in crowded}
    ids, order = _union(op, sparse)
    return ids, order, {i: x.at(op.operand_ids(i, ids)) for i, x in sparse.items()}


def _commutes_with_sums(node: Node) -> bool:
    if aliases.widens(node):  # Widening float16 first would hide that a sum overflows.
        return node.inputs[0].aval.dtype != jnp.float16
    return role(node) in MOVES


def _union(op: RowOp, sparse: dict[int, Rows]) -> tuple[Array, Order]:
    """Returns the distinct ids of all operands. Those from one gradient often share an array."""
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
    """Applies `op` at `ids`, to the `given` rows of some operands. It reads the others."""
    request = recipes.Request(scope, op.node.outputs[0], op.result_layout(), ids, op.node)

    def operand(i: int, variable: Variable) -> Array:
        layout = op.operand_layout(i)
        if i in given:
            return given[i]
        if is_full and layout and op.operand_ids(i, ids) is ids:
            return layout.flattened(replicate(scope.array(variable, op.node)))
        return recipes.operand_rows(request, op, i)

    return op.apply(ids.shape[0], [operand(*x) for x in enumerate(op.node.inputs)])


def change_one_row(scope: Scope, node: Node) -> Results | None:
    """Handles `gradient.at[0].set(x)`. That row becomes listed, unless it is sure to stay zero."""
    rows = scope.rows(node.inputs[0])
    change = rows and OneRow.of(node, rows.layout, partial(scope.whole, user=node))
    if not (rows and change):
        return None
    ids = rows.merge().ids
    if _zero(scope, node, {0: rows.zero}) != Zero.EXACT:
        ids = indexing.distinct(jnp.concatenate(vary_alike((ids, change.target))))[0]
    order = rows.order if ids is rows.ids else Order.MERGED
    return [replace(rows, ids=ids, values=change.apply(ids, rows.at(ids)), order=order)]


def _finite_check(scope: Scope, node: Node) -> Results | None:
    """Handles `isfinite(gradient).all()` without merging. Every flag is set to the final answer."""
    rows = scope.rows(node.inputs[0]) if node.primitive is lax.is_finite_p else None
    if rows is None:
        return None
    (flags,) = node.outputs
    uses = scope.survey.program.uses(flags)
    if not (uses and all(_is_all(use.node) for use in uses)):
        return None
    answer = norms.all_finite(scope, node.inputs[0])
    if answer is None:
        return None
    ids, fill = jnp.zeros(0, jnp.int32), jnp.full((1, *rows.layout.row_shape), answer)
    return [Rows(flags.aval, rows.layout, ids, fill[:0], fill, Zero.NO, Order.MERGED)]


def _is_all(node: Node | None) -> bool:
    return node is not None and node.primitive is lax.reduce_and_p and not node.outputs[0].shape


def _add_gradients(scope: Scope, node: Node) -> Rows | None:
    if node.primitive is lax.sub_p or _broadcasts(node):
        return None
    addends = list(scope.row_operands(node).values())
    if not addends or not all(scope.rows(x) or scope.is_zero(x) for x in node.inputs):
        return None
    if len(addends) == 1:
        return addends[0]
    if not all(x.is_float and x.zero == Zero.EXACT for x in addends):
        return None
    x, y = addends
    if x.ids is y.ids and x.layout == y.layout:
        total: Rows | None = replace(x, values=x.values + y.values, fill=x.fill + y.fill)
    else:
        total = sum_of(node.outputs[0].aval, addends)
    return total and weighting.carry(scope, node, total)


def _add_to_dense_gradient(scope: Scope, node: Node) -> Results | None:
    """Adds rows to a gradient that is dense, as a tied layer's is, without making them dense."""
    if not (node.site.backward and has(node, Trait.ADD)) or _broadcasts(node):
        return None
    dense, term = node.inputs[::-1] if scope.rows(node.inputs[0]) else node.inputs
    rows = scope.rows_among_zeros(term, node)
    flat = rows and Flat.of(rows)
    if not (rows and flat) or scope.rows(dense) or not rows.aval.sharding.mesh.empty:
        return None
    array = flat.flattened(scope.array(dense, node))
    total = sums.add(array, rows.for_backend(flat.layout), flat.stored_shape)
    return [scope.marked_dense(flat.restored(total), WholeUse(term, node))]


def _broadcasts(node: Node) -> bool:
    return any(x.shape != node.outputs[0].shape for x in node.inputs)


def _table_and_rows(scope: Scope, node: Node) -> tuple[Variable, Rows] | None:
    """Matches `table + rows`, `rows + table` or `table - rows`, and returns the two addends."""
    if _broadcasts(node) or node.site.backward:
        return None
    table, term = node.inputs
    is_difference = node.primitive is lax.sub_p
    if not is_difference and scope.rows(table):
        table, term = term, table
    rows = scope.rows(term)
    if scope.rows(table) or not (is_sparse(rows) and table.is_float):
        return None
    if not is_difference:
        return table, rows
    weighted, in_transit = (x and x.negated() for x in (rows.weighted, rows.in_transit))
    negated = replace(rows, values=-rows.values, fill=-rows.fill)
    return table, negated.with_weighted(weighted, rows.drift, in_transit)


def _add_to_narrow_table(scope: Scope, node: Node) -> Results | None:
    """Handles `(narrow_table + wide_rows).astype(narrow)`, as `optax.apply_updates` computes it."""
    total = node.inputs[0].maker
    found = total and role(total) == Role.SUM and _table_and_rows(scope, total)
    if not found:
        return None
    wide, rows = found
    widening = wide.maker
    if not (widening and aliases.widens(widening) and not aliases.is_free(widening)):
        return None
    (table,) = widening.inputs
    is_cast_back = table.aval.dtype == node.outputs[0].aval.dtype
    return _add_in_place(scope, node, table, rows) if is_cast_back else None


def _add_in_place(scope: Scope, node: Node, table: Variable, rows: Rows) -> Results | None:
    flat = Flat.of(rows)
    if flat is None or not scope.is_stored(table) or scope.is_zero(table):
        return None
    ordered = replace(rows, ids=scope.after_reads(table, rows.cheapest_ids))
    array = flat.flattened(add_fill(scope.array(table), ordered))
    listed = rows.in_transit or rows.for_backend(flat.layout)
    scope.written[node.outputs[0]] = table
    listed = replace(listed, ids=scope.for_write(table, listed.ids, node))
    if rows.in_transit:
        return [steps.add(array, listed)]
    return [flat.restored(sums.add(array, listed, flat.stored_shape))]
