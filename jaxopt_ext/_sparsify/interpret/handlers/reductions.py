"""Handlers for the operations that combine the rows of a gradient: reductions and matrix products.

A reduction over all rows is one over the listed rows, combined with the fill. A matrix product that
sums over the rows needs only the listed ones. If rows are not combined, `arithmetic.by_rows`
applies.

A gradient that `ravel_pytree` has flattened has no rows left. So a reduction of such a vector is
computed from the arrays that were flattened, and the vector is left as dead code.
"""

from collections.abc import Iterable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Node, Variable, fold
from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._core.sharding import is_spread, vary_alike
from jaxopt_ext._engine import lag
from jaxopt_ext._sparsify.analysis import aliases, patterns, ranges
from jaxopt_ext._sparsify.analysis.row_op import unsharded
from jaxopt_ext._sparsify.interpret import norms, recipes
from jaxopt_ext._sparsify.interpret.findings import PassKind
from jaxopt_ext._sparsify.interpret.handlers import lookups
from jaxopt_ext._sparsify.interpret.handlers.arithmetic import by_rows
from jaxopt_ext._sparsify.interpret.rows import Results, Rows
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, role
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


def reduce(scope: Scope, node: Node) -> Results | None:
    (operand,), (result,) = node.inputs, node.outputs
    if not result.shape and scope.holds_rows(_flattened_into(operand)):
        return [_reduce_each_array(scope, node)]
    rows = scope.rows(operand)
    if rows is None:
        return lookups.sum_bags(scope, node) or _norm_of_lagging_table(scope, node)
    kept = [axis for axis in rows.layout.long_axes if axis not in node.params["axes"]]
    if not kept:
        return [norms.offer_norm(scope, node, _reduce_all_rows(node, rows))]
    sums_a_stack = len(kept) < len(rows.layout.long_axes) and node.primitive is lax.reduce_sum_p
    if not (sums_a_stack and (stack := scope.rows_among_zeros(operand, node))):
        return by_rows(scope, node)
    # A sum across the tables of a stack is as large as one table, so it is held as `Rows`. A sum
    # within each table gives a small array, which is made dense.
    total = _sum_along(node, stack, kept)
    return [total if rows.layout.longest_axis in kept else total.todense()]


def _norm_of_lagging_table(scope: Scope, node: Node) -> Results | None:
    """Sums the rows' squares as they are brought up to date, and stores no row."""
    table = patterns.summed_squares_of(node)
    if table and table.maker and aliases.widens(table.maker):
        (table,) = table.maker.inputs
    member = scope.member(table) if table else None
    if not (table and member and member.reading):
        return None
    if member.stored.size != lag.table_among(member.table.members).size:  # It is a row slot.
        return None
    if row_axes(member.table.seen_at.shape) > 1 and is_spread(member.stored):
        return None
    squares = lag.squares_of_member(member.table, member.history, member.name)
    total = scope.marked_pass(squares, member, node, PassKind.TAKES_NORM).sum()
    return [scope.record_read(table, total.astype(node.outputs[0].aval.dtype))]


def _reduce(node: Node, x: Array, axes: Iterable[int]) -> Array:
    return node.bind([x], axes=tuple(axes), **unsharded(node))[0]


def _in_values(layout: Layout, axes: Iterable[int]) -> tuple[int, ...]:
    """Translates axes of an array to axes of its `values`, and drops those that number the rows."""
    within = layout.other_axes
    return tuple(1 + within.index(axis) for axis in axes if axis in within)


def _neutral(node: Node, dtype: DTypeLike) -> ArrayLike:
    """Returns the value that does not change the reduction's result."""
    if node.primitive in (lax.reduce_sum_p, lax.reduce_or_p):
        return 0
    if node.primitive is lax.reduce_and_p:
        return ~np.zeros((), dtype)
    is_max = node.primitive is lax.reduce_max_p
    if dtype == jnp.bool_:
        return not is_max
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if is_max else jnp.iinfo(dtype).max
    if np.isinf(np.array(np.inf).astype(dtype)):
        return -np.inf if is_max else np.inf
    return jnp.finfo(dtype).min if is_max else jnp.finfo(dtype).max  # An 8-bit float may lack it.


def _reduce_all_rows(node: Node, rows: Rows) -> Array:
    dtype, is_sum = rows.aval.dtype, node.primitive is lax.reduce_sum_p
    axes = [0, *_in_values(rows.layout, sorted(node.params["axes"]))]

    def reduce_where(keep: Array, block: Array) -> Array:
        neutral = jnp.asarray(_neutral(node, dtype), dtype)
        return _reduce(node, jnp.where(indexing.along_rows(keep, block), block, neutral), axes)

    listed = rows.merge().ids >= 0
    result = reduce_where(listed, rows.values)
    if not (is_sum and rows.zero == Zero.EXACT):
        num_unlisted = rows.layout.count - listed.sum(keepdims=True)
        rest = reduce_where(num_unlisted > 0, rows.fill)
        if is_sum:
            wide = at_least_float32(dtype) if rows.is_float else dtype
            rest = (rest.astype(wide) * num_unlisted[0].astype(wide)).astype(dtype)
        result = _reduce(node, jnp.stack(vary_alike((result, rest))), [0])
    return result.reshape(node.outputs[0].shape)


def _sum_along(node: Node, rows: Rows, kept: list[int]) -> Rows:
    """Sums over the row axes that are not `kept`, by giving those rows the same id."""
    result, axes = node.outputs[0], sorted(node.params["axes"])
    remaining = [a for a in range(len(rows.layout.shape)) if a not in axes]
    sources = {remaining.index(axis): axis for axis in kept}
    layout = Layout.of(result.shape, sources)
    values = _reduce(node, rows.values, _in_values(rows.layout, axes))
    ids = rows.layout.moved_ids(rows.ids, layout, sources)
    return Rows.of(result.aval, layout, ids, values.reshape(rows.size, *layout.row_shape))


def product(scope: Scope, node: Node) -> Results | None:
    (result,) = node.outputs
    is_dot = not result.shape and result.is_float and all(len(x.shape) == 1 for x in node.inputs)
    if is_dot and any(scope.holds_rows([x, *_flattened_into(x)]) for x in node.inputs):
        # `vdot(g, g)` is a product and a sum, which have their handlers.
        return scope.expand(node, partial(_dot, dtype=result.aval.dtype), *node.inputs)
    if not scope.holds_rows(node.inputs):
        return lookups.sum_bags(scope, node)
    return _contract_rows(scope, node, 0) or _contract_rows(scope, node, 1) or by_rows(scope, node)


def _dot(x: Array, y: Array, dtype: DTypeLike) -> Array:
    wide = at_least_float32(dtype)
    return lax.reduce_sum(x.astype(wide) * y.astype(wide), (0,)).astype(dtype)


def _contract_rows(scope: Scope, node: Node, side: int) -> Results | None:
    """Computes a product that sums over the rows of operand `side`, from its listed rows only.

    The gradient of `matrix` in `(table @ matrix)[ids]` is such a product.
    """
    summed, batch = node.params["dimension_numbers"]
    gradient, table = scope.rows_among_zeros(node.inputs[side], node), node.inputs[1 - side]
    if gradient is None or not set(gradient.layout.axes) <= set(summed[side]):
        return None
    bounds = ranges.bounds(table)
    if not (node.site.backward or (bounds and bounds.is_finite)):  # Zero times infinity is NaN.
        return None
    pairs = zip(summed[1 - side], summed[side], strict=True)
    partners = {theirs: own for theirs, own in pairs if own in gradient.layout.axes}
    layout = Layout.of(table.shape, partners)
    if set(layout.axes) != set(partners):
        return None

    ids = gradient.layout.moved_ids(gradient.ids, layout, partners)
    # Take the values before the read. That may call `gradient.merge()`, which reorders them in
    # place, so that they no longer match `ids`.
    blocks = [gradient.values, recipes.read(recipes.Request(scope, table, layout, ids, node))]
    layouts = [gradient.layout, layout]
    if side == 1:
        blocks, layouts = blocks[::-1], layouts[::-1]
    summed = tuple((0, *axes) for axes in map(_in_values, layouts, summed))
    batch = tuple(map(_in_values, layouts, batch))
    operands = vary_alike([indexing.without_padding(ids, x) for x in blocks])
    return node.bind(operands, dimension_numbers=(summed, batch), out_sharding=None)


def _reduce_each_array(scope: Scope, node: Node) -> Array:
    """Reduces a flattened tree, by reducing each of its arrays and then those results."""
    results: list[object] = []
    for array in _unflattened(scope, node.inputs[0]):
        results += scope.expand(node, partial(_reduce, node, axes=range(len(array.shape))), array)
    return _reduce(node, jnp.stack(vary_alike(results)), [0])


def _is_flattening(node: Node) -> bool:
    return node.primitive in (lax.reshape_p, lax.concatenate_p) and role(node) != Role.OPAQUE


def _vector_operands(variable: Variable) -> list[Variable]:
    """Returns the array operands of the reshape, concatenation or elementwise op that made it."""
    node = variable.maker
    if node is None or len(variable.shape) != 1:
        return []
    if _is_flattening(node):
        return node.inputs
    arrays = [x for x in node.inputs if x.shape]
    is_elementwise = role(node) in POINTWISE and all(x.shape == variable.shape for x in arrays)
    return arrays if is_elementwise else []


def _flattened_into(vector: Variable) -> list[Variable]:
    """Returns the arrays that were flattened into `vector`, before any elementwise operations."""

    def combine(variable: Variable, found: list[list[Variable]]) -> list[Variable]:
        if found and (node := variable.maker) and _is_flattening(node):
            return [y for x, own in zip(node.inputs, found, strict=True) for y in own or [x]]
        shapes = {tuple(x.shape for x in own) for own in found}
        return found[0] if len(shapes) == 1 else []

    return fold(vector, _vector_operands, combine)


def _unflattened(scope: Scope, vector: Variable) -> list[Variable]:
    """Computes the elements of `vector` again, in the shapes of the arrays that were flattened."""

    def operands(variable: Variable) -> list[Variable]:
        return _vector_operands(variable) if _flattened_into(variable) else []

    def combine(variable: Variable, found: list[list[Variable]]) -> list[Variable]:
        node = variable.maker
        if node is None or not found:
            return [variable]
        if _is_flattening(node):
            return [array for own in found for array in own]
        if role(node) == Role.IDENTITY and node.primitive is not lax.stop_gradient_p:
            return found[0]
        results = []
        for arrays in zip(*found, strict=True):
            stand_ins = dict(zip(_vector_operands(variable), arrays, strict=True))
            inputs = [stand_ins.get(x, x) for x in node.inputs]
            results.append(Variable(arrays[0].aval.update(dtype=variable.aval.dtype)))
            copy = Node(node.primitive, node.params, inputs, results[-1:], node.site)
            scope.evaluate(scope, copy)
        return results

    return fold(vector, operands, combine)
