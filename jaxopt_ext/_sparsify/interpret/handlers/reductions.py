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
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Node, Variable, fold
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.row_op import unsharded
from jaxopt_ext._sparsify.interpret import recipes, weighting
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
    if rows is None or not operand.size:
        return lookups.sum_bags(scope, node)
    kept = [axis for axis in rows.layout.long_axes if axis not in node.params["axes"]]
    if not kept:
        plain = _reduce_all_rows(node, rows).reshape(result.shape)
        return [weighting.offer_norm(scope, node, plain)]
    sums_a_stack = len(kept) < len(rows.layout.long_axes) and node.primitive is lax.reduce_sum_p
    if not (sums_a_stack and (stack := scope.rows_among_zeros(operand, node))):
        return by_rows(scope, node)
    # The sum of all tables in a stack has rows. One sum for each table is a small dense array.
    total = _sum_along(node, stack, kept)
    return [total if rows.layout.longest_axis in kept else total.todense()]


def _reduce(node: Node, x: Array, axes: Iterable[int]) -> Array:
    return node.bind([x], axes=tuple(axes), **unsharded(node))[0]


def _in_values(layout: Layout, axes: Iterable[int]) -> tuple[int, ...]:
    """Translates axes of an array to axes of its `values`, and drops those that number the rows."""
    within = layout.other_axes
    return tuple(1 + within.index(axis) for axis in axes if axis in within)


def _reduce_all_rows(node: Node, rows: Rows) -> Array:
    axes = [0, *_in_values(rows.layout, sorted(node.params["axes"]))]
    listed = rows.merge().ids >= 0
    num_unlisted = rows.layout.count - listed.sum()
    if node.primitive is not lax.reduce_sum_p:
        # A repeated row does not change a maximum, a minimum, `any` or `all`. So any row of the
        # array can replace the padding: the fill, or the first row if all rows are listed.
        values, fill = vary_alike((rows.values, rows.fill))
        spare = jnp.where(num_unlisted > 0, fill, jnp.concatenate([values, fill])[:1])
        values = jnp.where(indexing.along_rows(listed, values), values, spare)
        return _reduce(node, jnp.concatenate([values, spare]), axes)
    total = _reduce(node, indexing.without_padding(rows.ids, rows.values), axes)
    if rows.zero == Zero.EXACT:
        return total
    wide = at_least_float32(total.dtype) if rows.is_float else total.dtype
    rest = _reduce(node, rows.fill, axes).astype(wide) * num_unlisted.astype(wide)
    return total + jnp.where(num_unlisted > 0, rest, 0).astype(total.dtype)


def _sum_along(node: Node, rows: Rows, kept: list[int]) -> Rows:
    """Sums over the row axes that are not `kept`, by giving those rows the same id."""
    result, axes = node.outputs[0], sorted(node.params["axes"])
    remaining = [a for a in range(len(rows.layout.shape)) if a not in axes]
    sources = {remaining.index(axis): axis for axis in kept}
    layout = Layout.of(result.shape, sources)
    values = _reduce(node, rows.values, _in_values(rows.layout, axes))
    ids = rows.layout.moved_ids(rows.ids, layout, sources)
    return Rows.of(result.aval, layout, ids, layout.as_rows(values))


def product(scope: Scope, node: Node) -> Results | None:
    (result,) = node.outputs
    is_dot = not result.shape and result.is_float and all(len(x.shape) == 1 for x in node.inputs)
    if is_dot and any(scope.holds_rows([x, *_flattened_into(x)]) for x in node.inputs):
        # `vdot(g, g)` is a product and a sum, which have their handlers.
        return scope.expand(node, partial(_dot, dtype=result.aval.dtype), *node.inputs)
    if not scope.holds_rows(node.inputs):
        return lookups.sum_bags(scope, node)
    return _contract_rows(scope, node) or by_rows(scope, node)


def _dot(x: Array, y: Array, dtype: DTypeLike) -> Array:
    wide = at_least_float32(dtype)
    return lax.reduce_sum(x.astype(wide) * y.astype(wide), (0,)).astype(dtype)


def _contract_rows(scope: Scope, node: Node) -> Results | None:
    """Computes `gradient.T @ table` from the listed rows.

    That is the gradient of `matrix` in `(table @ matrix)[ids]`. JAX puts the cotangent first.
    """
    summed, batch = node.params["dimension_numbers"]
    gradient, table = scope.rows_among_zeros(node.inputs[0], node), node.inputs[1]
    if gradient is None or not set(gradient.layout.axes) <= set(summed[0]):
        return None
    bounds = ranges.bounds(table)
    if not (node.site.backward or (bounds and bounds.is_finite)):  # Zero times infinity is NaN.
        return None
    pairs = zip(summed[1], summed[0], strict=True)
    partners = {theirs: own for theirs, own in pairs if own in gradient.layout.axes}
    layout = Layout.of(table.shape, partners)
    if set(layout.axes) != set(partners):
        return None

    ids = gradient.layout.moved_ids(gradient.ids, layout, partners)
    # The values are taken first, because the read may merge this very gradient.
    blocks = [gradient.values, recipes.read(recipes.Request(scope, table, layout, ids, node))]
    layouts = [gradient.layout, layout]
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
    """Returns the arrays that a vector is made of, by flattening them or element by element."""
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
