"""Runs the markers of `jx.lazy` and `jx.per_row` that `passes/row_rules.py` has left, in XLA.

The listed rows of the update and of the new state are computed, and written into the old state.
Under `jx.per_row` they come from its `row_step`, which may hold any operation. Under `jx.lazy` they
come from recipes, which fall back on whole arrays where an operation needs those.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.interpret import recipes
from jaxopt_ext._sparsify.interpret.findings import Obstacle
from jaxopt_ext._sparsify.interpret.rows import Flat, Rows, Value, in_rows_of, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout, Refinement
from jaxopt_ext._sparsify.primitives.listed import Operands, per_row_p


def on_listed_rows(scope: Scope, node: Node) -> list[Value] | None:
    given, gradient = Operands.of(node), _gradient(scope, node)
    is_per_row = node.primitive is per_row_p
    if gradient is None:
        return [*_row_steps(scope, node, lambda x: scope.whole(x, node))] if is_per_row else None
    scope.findings.received.add((node, given.gradient))
    layout, ids = gradient.layout, gradient.merge().ids

    def read(variable: Variable) -> Array:
        own = Layout(variable.shape, layout.axes)
        return recipes.read(recipes.Request(scope, variable, own, ids, node))

    # A slot to which rows were already added in place, as by Adagrad, needs no second write.
    pairs = list(zip(given.new, given.old, strict=True))
    unwritten = [i for i, (new, old) in enumerate(pairs) if scope.written.get(new) is not old]
    # Read the old rows first. If a new slot is `old + gradient`, its rows are then computed from
    # these. So nothing reads the sum that was written into the table, and it is removed.
    before = {i: read(given.old[i]) for i in unwritten}
    if is_per_row:
        update, *after = _row_steps(scope, node, read)
    else:
        update, *after = map(read, [given.update, *(given.new[i] for i in unwritten)])

    slots = [scope[new] for new in given.new]
    for i, rows in zip(unwritten, after, strict=True):
        old = given.old[i]
        slots[i] = _written(scope, node, old, Layout(old.shape, layout.axes), ids, rows, before[i])
    return [Rows.of(node.outputs[0].aval, layout, ids, update, gradient.order), *slots]


def _row_steps(scope: Scope, node: Node, read: Callable[[Variable], Array]) -> Sequence[Array]:
    given = Operands.of(node)
    shared = [scope.whole(x, node) for x in given.shared]
    rows = jax.tree.map(read, (given.gradient, given.old, given.param))
    return jax.vmap(node.params["listing"].row_step, (None, 0, 0, 0))(shared, *rows)


def _written(
    scope: Scope, node: Node, old: Variable, layout: Layout, ids: Array, rows: Array, before: Array
) -> Array:
    """Returns the slot `old` with `rows` written at `ids`. `before` is what those rows held."""
    flat = Flat(layout.leading)
    cuts = Refinement(layout, flat.layout)
    table = flat.flattened(scope.array(old, node))
    targets = cuts.ids(scope.for_write(old, ids, node))
    # If all ids are padding, `put_in_bounds` writes to row 0, so it needs that row's old value.
    first_row = cuts.cut(before)[:1]
    return flat.restored(indexing.put_in_bounds(table, targets, cuts.cut(rows), first_row))


def is_listed(scope: Scope, node: Node) -> list[Value]:
    (result,) = node.outputs
    gradient = _gradient(scope, node)
    if gradient is None:
        return [jnp.ones(result.shape, bool)]
    flags = jnp.ones(gradient.merge().values.shape, bool)
    return [Rows.of(result.aval, gradient.layout, gradient.ids, flags, gradient.order)]


def _gradient(scope: Scope, node: Node) -> Rows | None:
    """Returns the gradient in rows along the same axes as the state's, or None if it cannot."""
    gradient, row_axes = node.inputs[0], node.params["listing"].row_axes
    rows = scope.rows(gradient)
    if not is_sparse(rows):
        return None
    if row_axes:
        rows = in_rows_of(Layout.of(gradient.shape, range(row_axes)), rows)
    if rows is None or Flat.of(rows) is None:
        scope.findings.obstacles[node, gradient] = Obstacle.NOT_FLAT
        return None
    if obstacle := scope.findings.without_rule[node].obstacle:
        scope.findings.obstacles[node, gradient] = Obstacle[obstacle]
        return None
    return rows
