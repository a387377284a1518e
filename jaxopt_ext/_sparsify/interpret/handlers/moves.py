"""Handlers for the operations that move rows to other ids: reshapes, slices and concatenations.

The values of a gradient stay as they are, and its ids are translated. A row that falls outside a
slice becomes padding. If only columns move, `arithmetic.by_rows` applies.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax

from jaxopt_ext._core.graph import Node
from jaxopt_ext._sparsify.interpret import views, weighting
from jaxopt_ext._sparsify.interpret.handlers import lagging, lookups
from jaxopt_ext._sparsify.interpret.handlers.arithmetic import by_rows
from jaxopt_ext._sparsify.interpret.rows import Results, Rows, sum_of
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.interpret.views import PlacedPiece
from jaxopt_ext._sparsify.primitives.axes import reshape_groups
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.picks import Piece


def reshape(scope: Scope, node: Node) -> Results | None:
    (source,), (result,) = node.inputs, node.outputs
    rows = scope.rows(source)
    if rows is None:
        return None
    layouts = views.reshaped(rows.layout, result.shape, reshape_groups(node))
    # The reshape may cut each row into shorter ones. A single fill must then stand for every piece
    # of the old fill, so that has to be zero.
    if layouts and layouts[0] != rows.layout:
        rows = scope.rows_among_zeros(source, node)
    if not (layouts and rows):
        return by_rows(scope, node)
    fine, layout = layouts
    rows = rows.refined(fine)
    values, fill = (x.reshape(x.shape[0], *layout.row_shape) for x in (rows.values, rows.fill))
    reshaped = Rows(result.aval, layout, rows.ids, values, fill, rows.zero, rows.order)
    return [weighting.carry(scope, node, reshaped)]


def cut(scope: Scope, node: Node) -> Results | None:
    """Handles a slice or a split. A slice of a table is a lookup."""
    rows = scope.rows(node.inputs[0])
    if rows is None:
        return lookups.read(scope, node) or lookups.read_fixed_rows(scope, node)
    return _cut_gradient(scope, node, rows) or by_rows(scope, node) or lookups.read(scope, node)


def _cut_gradient(scope: Scope, node: Node, rows: Rows) -> Results | None:
    if len(node.outputs) > views.MOST_PIECES:
        return None
    results = []
    for piece in views.pieces_of(node):
        place = _placed(scope, node, piece, rows.layout)
        if place is None or place.part is None or not piece.part.size:
            return None
        ids = place.ids_in_part(rows.ids)
        values, fill = place.cut(rows.values), place.cut(rows.fill)
        results.append(Rows(piece.part.aval, place.part, ids, values, fill, rows.zero))
    return results


def join(scope: Scope, node: Node) -> Results | None:
    """Handles a concatenation, a padding or an update of a slice, which transpose the cuts."""
    if written := lagging.write_rows(scope, node):
        return written
    if node.primitive is lax.dynamic_update_slice_p and not scope.holds_rows(node.inputs):
        return lookups.gradient(scope, node)
    if scope.holds_rows(node.inputs) or node in scope.survey.beginnings:
        return _join_gradients(scope, node) or by_rows(scope, node) or lookups.gradient(scope, node)
    return None


def _join_gradients(scope: Scope, node: Node) -> Results | None:
    """Computes the result as a sum of arrays that each hold one piece among zeros."""
    pieces = views.pieces_of(node)
    if len(pieces) > views.MOST_PIECES:
        return None
    if node.primitive is lax.pad_p and not scope.is_zero(node.inputs[1]):
        return None
    terms = [_among_zeros(scope, node, x) for x in pieces if not scope.is_zero(x.part)]
    if node.primitive is lax.dynamic_update_slice_p and not scope.is_zero(node.inputs[0]):
        terms.append(_with_hole(scope, node, pieces[0]))
    sparse = [x for x in terms if x]
    total = sparse and len(sparse) == len(terms) and sum_of(node.outputs[0].aval, sparse)
    return [total] if total else None


def _placed(scope: Scope, node: Node, piece: Piece, whole: Layout) -> PlacedPiece | None:
    return PlacedPiece.of(piece, whole, partial(scope.whole, user=node))


def _among_zeros(scope: Scope, node: Node, piece: Piece) -> Rows | None:
    """Returns an array of the result's shape that holds only `piece`."""
    result, rows = node.outputs[0], scope.rows_among_zeros(piece.part, node)
    # The piece may be the dense gradient of a few fixed rows, such as `table[-1]`. Those become
    # listed. `analysis/survey/` has found which axes of the result number the table's rows.
    axes = scope.survey.beginnings.get(node, [])
    axes = [axis for axis in piece.places if axes and axis <= max(axes)]
    if rows:
        axes += PlacedPiece.whole_layout(piece, rows.layout, result.shape).axes
    elif not (axes and result.is_float) or scope.rows(piece.part):
        return None
    place = _placed(scope, node, piece, Layout.of(result.shape, axes))
    if place is None:
        return None
    if rows and place.part:
        rows = rows.refined(place.part)
        ids, values = rows.ids, rows.values
    else:
        ids = jnp.arange(place.inner.count, dtype=jnp.int32)
        values = place.inner.flattened(scope.array(piece.part, node).reshape(place.inner.shape))
    values = place.pasted(values, ids >= 0, jnp.zeros((), values.dtype))
    return Rows.of(result.aval, place.whole, place.ids_in_whole(ids), values)


def _with_hole(scope: Scope, node: Node, piece: Piece) -> Rows | None:
    """Returns the first operand with zeros where `piece` overwrites it."""
    rows = scope.rows_among_zeros(node.inputs[0], node)
    place = rows and _placed(scope, node, piece, rows.layout)
    if not (rows and place):
        return None
    zeros = jnp.zeros((rows.size, *place.inner.row_shape), rows.values.dtype)
    values = place.pasted(zeros, place.ids_in_part(rows.ids) >= 0, rows.values)
    return Rows.of(rows.aval, rows.layout, rows.ids, values, rows.order)
