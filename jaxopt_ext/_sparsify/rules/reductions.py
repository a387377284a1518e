"""Rules for what combines the rows of a gradient: a sum, a maximum, a matrix product."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext import _rows
from jaxopt_ext._mesh import vary_alike
from jaxopt_ext._sparsify import facts, recipes
from jaxopt_ext._sparsify.graph import Node, Variable
from jaxopt_ext._sparsify.layout import Layout
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, role
from jaxopt_ext._sparsify.primitives.values import Zero
from jaxopt_ext._sparsify.row_op import unsharded
from jaxopt_ext._sparsify.rows import Rows, Value
from jaxopt_ext._sparsify.scope import Scope

_MOST_NESTING = 8


def across_rows(scope: Scope, node: Node) -> list[Value] | None:
    if not scope.holds_rows(node.inputs):
        return None
    rows: Rows = scope[node.inputs[0]]
    reduced = set(node.params["axes"])
    kept = [axis for axis in rows.layout.long_axes if axis not in reduced]
    if not kept:
        return [_of_all_rows(node, rows)]
    exact = scope.exact(node.inputs[0], node)
    if len(kept) == len(rows.layout.long_axes) or node.name != "reduce_sum" or not exact:
        return None
    # Of stacked tables: their sum, or else a sum for each, in which no row is left to list.
    total = _summed(node, exact, kept)
    return [total if rows.layout.longest_axis in kept else total.todense()]


def _reduce(node: Node, x: Array, axes: Any) -> Array:
    return node.bind([x], axes=tuple(axes), **unsharded(node))[0]


def _within_rows(node: Node, layout: Layout) -> list[int]:
    """The axes of a block of rows that it reduces, apart from the first."""
    return [i for i, axis in enumerate(layout.other_axes, 1) if axis in node.params["axes"]]


def _neutral(name: str, dtype: Any) -> Any:
    """The value that changes no reduction."""
    if name in ("reduce_sum", "reduce_or"):
        return 0
    if name == "reduce_and":
        return ~np.zeros((), dtype)
    if dtype == jnp.bool_:
        return name == "reduce_min"
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if name == "reduce_max" else jnp.iinfo(dtype).max
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))  # Some 8-bit floats have none.
    highest = np.inf if has_infinity else jnp.finfo(dtype).max
    lowest = -np.inf if has_infinity else jnp.finfo(dtype).min
    return lowest if name == "reduce_max" else highest


def _of_all_rows(node: Node, rows: Rows) -> Array:
    """Of the listed rows, and of the fill if any row holds it."""
    dtype, axes = rows.aval.dtype, [0, *_within_rows(node, rows.layout)]

    def total(keep: Array, block: Array) -> Array:
        neutral = jnp.asarray(_neutral(node.name, dtype), dtype)
        return _reduce(node, jnp.where(_rows.along_rows(keep, block), block, neutral), axes)

    listed = rows.merge().ids >= 0
    result = total(listed, rows.values)
    if not (node.name == "reduce_sum" and rows.zero == Zero.EXACT):
        others = rows.layout.count - listed.sum(keepdims=True)
        rest = total(others > 0, rows.fill)
        if node.name == "reduce_sum":
            wide = _rows.at_least_float32(dtype) if rows.is_float else dtype
            rest = (rest.astype(wide) * others[0].astype(wide)).astype(dtype)
        result = _reduce(node, jnp.stack(vary_alike((result, rest))), [0])
    return result.reshape(node.outputs[0].shape)


def _summed(node: Node, rows: Rows, kept: list[int]) -> Rows:
    """The rows that differ only along the summed axes become repeats."""
    result = node.outputs[0]
    remaining = [a for a in range(len(rows.layout.shape)) if a not in node.params["axes"]]
    sources = {remaining.index(axis): axis for axis in kept}
    layout = Layout.of(result.shape, sources)
    values = _reduce(node, rows.values, _within_rows(node, rows.layout))
    ids = rows.layout.moved_ids(rows.ids, layout, sources)
    return Rows.of(result.aval, layout, ids, values.reshape(rows.size, *layout.row_shape))


def piece_by_piece(scope: Scope, node: Node) -> list[Value] | None:
    """A norm or a finite check of flattened gradients is one of each gradient as it was."""
    (operand,), (result,) = node.inputs, node.outputs
    if result.shape or not any(scope.holds_rows([x]) for x in _flattened_into(operand)):
        return None
    totals = []
    for piece in _pieces(scope, operand):
        axes = range(len(piece.shape))
        totals += scope.expand(node, lambda x, axes=axes: _reduce(node, x, axes), piece)
    return [_reduce(node, jnp.stack(vary_alike(totals)), [0])]


def _is_flattening(node: Node | None) -> bool:
    flattens = node and role(node) in (Role.RESHAPE, Role.JOIN) and len(node.outputs[0].shape) == 1
    return bool(node and flattens and node.name in ("reshape", "concatenate"))


def _arrays(node: Node) -> list[Variable]:
    return [x for x in node.inputs if x.shape]


def _flattened_into(variable: Variable, depth: int = _MOST_NESTING) -> list[Variable]:
    """The arrays that were made flat, and then computed on elementwise."""
    node = variable.maker
    if node is None or not depth or len(variable.shape) != 1:
        return []
    if _is_flattening(node):
        return [y for x in node.inputs for y in _flattened_into(x, depth - 1) or [x]]
    if role(node) not in POINTWISE or any(x.shape != variable.shape for x in _arrays(node)):
        return []
    first, *others = [_flattened_into(x, depth - 1) for x in _arrays(node)] or [[]]
    agree = all([x.shape for x in other] == [x.shape for x in first] for other in others)
    return first if agree else []


def _pieces(scope: Scope, variable: Variable, depth: int = _MOST_NESTING) -> list[Variable]:
    """The elements of `variable`, computed in the shapes that they had before they were flat."""
    node: Any = variable.maker
    if not _flattened_into(variable, depth):
        return [variable]
    if _is_flattening(node):
        return [piece for x in node.inputs for piece in _pieces(scope, x, depth - 1)]
    split = {x: _pieces(scope, x, depth - 1) for x in dict.fromkeys(_arrays(node))}
    if role(node) == Role.IDENTITY and node.name != "stop_gradient":
        return split[node.inputs[0]]
    pieces = []
    for i, first in enumerate(next(iter(split.values()))):
        operands = [split[x][i] if x in split else x for x in node.inputs]
        pieces.append(Variable(first.aval.update(dtype=variable.aval.dtype)))
        scope.evaluate(scope, Node(node.primitive, node.params, operands, pieces[-1:], node.site))
    return pieces


def product_across_rows(scope: Scope, node: Node) -> list[Value] | None:
    """`vdot(g, g)`, or the gradient of a matrix that a table is multiplied by."""
    if not scope.holds_rows([*node.inputs, *(y for x in node.inputs for y in _flattened_into(x))]):
        return None
    result = node.outputs[0]
    if not result.is_float:
        return None
    if not result.shape and all(len(x.shape) == 1 for x in node.inputs):
        dtype = result.aval.dtype
        return scope.expand(node, lambda x, y: _dot(x, y, dtype), *node.inputs)
    summed, _ = node.params["dimension_numbers"]
    for side, other in ((0, 1), (1, 0)):
        rows, table = scope.exact(node.inputs[side], node), node.inputs[other]
        is_finite = (found := facts.bounds(table)) and found.is_finite
        if (
            rows
            and set(rows.layout.axes) <= set(summed[side])
            and (is_finite or node.site.backward)
        ):
            partners = dict(zip(summed[other], summed[side], strict=True))
            partners = {a: b for a, b in partners.items() if b in rows.layout.axes}
            layout = Layout.of(table.shape, partners)
            if set(layout.axes) == set(partners):
                ids = rows.layout.moved_ids(rows.ids, layout, partners)
                own = rows.layout, rows.values  # Before the read, which may merge them.
                read = recipes.read(recipes.Request(scope, table, layout, ids, node))
                blocks = {side: own, other: (layout, read)}
                return [_product(node, ids, [blocks[0], blocks[1]])]
    return None


def _dot(x: Array, y: Array, dtype: Any) -> Array:
    wide = _rows.at_least_float32(dtype)
    return lax.reduce_sum(x.astype(wide) * y.astype(wide), (0,)).astype(dtype)


def _product(node: Node, ids: Array, blocks: list[tuple[Layout, Array]]) -> Array:
    """The product over the listed rows, in place of all."""

    def in_block(layout: Layout, axes: Any) -> tuple[int, ...]:
        return tuple(1 + layout.other_axes.index(a) for a in axes if a not in layout.axes)

    summed, batch = node.params["dimension_numbers"]
    layouts = [layout for layout, _ in blocks]
    summed = tuple((0, *in_block(x, axes)) for x, axes in zip(layouts, summed, strict=True))
    batch = tuple(in_block(x, axes) for x, axes in zip(layouts, batch, strict=True))
    operands = vary_alike([_rows.without_padding(ids, block) for _, block in blocks])
    return node.bind(operands, dimension_numbers=(summed, batch), out_sharding=None)[0]
