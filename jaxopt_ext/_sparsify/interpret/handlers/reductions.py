"""Rules for what combines the rows of a gradient: a sum, a maximum, a finite check."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._sparsify.analysis.row_op import unsharded
from jaxopt_ext._sparsify.interpret import flattened, weighting
from jaxopt_ext._sparsify.interpret.rows import Rows, Value
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


def across_rows(scope: Scope, node: Node) -> list[Value] | None:
    if not scope.holds_rows(node.inputs):
        return None
    rows: Rows = scope[node.inputs[0]]
    reduced = set(node.params["axes"])
    kept = [axis for axis in rows.layout.long_axes if axis not in reduced]
    if not kept:
        return [weighting.as_norm(scope, node, _of_all_rows(node, rows))]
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


def _neutral(name: str, dtype: DTypeLike) -> Any:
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
        return _reduce(node, jnp.where(indexing.along_rows(keep, block), block, neutral), axes)

    listed = rows.merge().ids >= 0
    result = total(listed, rows.values)
    if not (node.name == "reduce_sum" and rows.zero == Zero.EXACT):
        others = rows.layout.count - listed.sum(keepdims=True)
        rest = total(others > 0, rows.fill)
        if node.name == "reduce_sum":
            wide = at_least_float32(dtype) if rows.is_float else dtype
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
    if result.shape or not flattened.holds_rows(scope, operand):
        return None
    totals = []
    for piece in flattened.pieces(scope, operand):
        axes = range(len(piece.shape))
        totals += scope.expand(node, lambda x, axes=axes: _reduce(node, x, axes), piece)
    return [_reduce(node, jnp.stack(vary_alike(totals)), [0])]
