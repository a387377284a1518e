"""Rules for what moves the rows of a gradient: a reshape, a slice, a concatenation."""

from typing import Any

import jax.numpy as jnp

from jaxopt_ext._core.graph import Node
from jaxopt_ext._sparsify.interpret import views
from jaxopt_ext._sparsify.interpret.crops import Crop
from jaxopt_ext._sparsify.interpret.rows import Rows, Value, joined
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.interpret.views import PlacedPiece
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.axes import reshape_groups
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.picks import Picks
from jaxopt_ext._sparsify.primitives.pieces import Piece


def reshape(scope: Scope, node: Node) -> list[Value] | None:
    (source,), (result,) = node.inputs, node.outputs
    if not scope.holds_rows([source]):
        return None
    rows = scope[source]
    layouts = views.reshaped(rows.layout, result.shape, reshape_groups(node))
    if layouts is None:
        return None
    fine, layout = layouts
    if fine != rows.layout:
        rows = scope.exact(source, node)
        if rows is None:
            return None
        rows = rows.refined(fine)
    values, fill = (x.reshape(x.shape[0], *layout.row_shape) for x in (rows.values, rows.fill))
    return [Rows(result.aval, layout, rows.ids, values, fill, rows.zero, rows.order)]


def cut(scope: Scope, node: Node) -> list[Value] | None:
    if not scope.holds_rows(node.inputs[:1]):
        return None
    rows: Rows = scope[node.inputs[0]]
    results: list[Value] = []
    if len(node.outputs) > views.MOST_PIECES:
        return None
    for piece in _pieces(node):
        place = _placed(scope, node, piece, rows.layout)
        if place is None or place.part is None or not piece.part.size:
            return None
        ids, values, fill = (
            place.ids_in_part(rows.ids),
            place.cut(rows.values),
            place.cut(rows.fill),
        )
        results.append(Rows(piece.part.aval, place.part, ids, values, fill, rows.zero))
    return results


def join(scope: Scope, node: Node) -> list[Value] | None:
    """Of gradients and zeros. So too the gradient of a few fixed rows, beside a lookup."""
    is_lookup = node.name == "dynamic_update_slice" and not scope.holds_rows(node.inputs)
    if is_lookup or not (scope.holds_rows(node.inputs) or node in scope.survey.beginnings):
        return None
    pieces = _pieces(node)
    if len(pieces) > views.MOST_PIECES:
        return None
    weighted = [_in_whole(scope, node, x) for x in pieces if not scope.is_zero(x.part)]
    if node.name == "pad" and not scope.is_zero(node.inputs[1]):
        return None
    if node.name == "dynamic_update_slice" and not scope.is_zero(node.inputs[0]):
        weighted.append(_without(scope, node, pieces[0]))
    sparse = [x for x in weighted if x]
    total = sparse and len(sparse) == len(weighted) and joined(node.outputs[0].aval, sparse)
    return [total] if total else None


def uncrop(scope: Scope, node: Node) -> list[Value] | None:
    """The gradient of a window from each table of a stack."""
    zeros, indices, windows = node.inputs
    if node.name != "scatter-add" or not (scope.holds_rows([windows]) and scope.is_zero(zeros)):
        return None
    rows = scope.exact(windows, node)
    if not (rows and (crop := Crop.of(Picks.of_scatter(node), rows.layout))):
        return None
    ids = crop.ids_in_whole(rows.ids, jnp.asarray(scope.whole(indices, node)))
    values = rows.values.reshape(rows.size, *crop.whole.row_shape)
    return [Rows.of(node.outputs[0].aval, crop.whole, ids, values)]


def _pieces(node: Node) -> list[Piece]:
    return known(node).pieces(node)  # type: ignore[misc]


def _placed(scope: Scope, node: Node, piece: Piece, whole: Layout) -> PlacedPiece | None:
    return PlacedPiece.of(piece, whole, lambda start: scope.whole(start, node))


def _in_whole(scope: Scope, node: Node, piece: Piece) -> Rows | None:
    """The piece alone, in a result that is zero elsewhere."""
    result, rows = node.outputs[0], scope.exact(piece.part, node)
    # Along these it is a few fixed rows of a table, and must not list the others.
    axes = scope.survey.beginnings.get(node, [])
    axes = [axis for axis in piece.places if axes and axis <= max(axes)]
    if rows:
        axes += PlacedPiece.whole_layout(piece, rows.layout, result.shape).axes
    elif not (axes and result.is_float) or scope.holds_rows([piece.part]):
        return None
    place = _placed(scope, node, piece, Layout.of(result.shape, axes))
    if place is None:
        return None
    if rows and place.part:
        rows = rows.refined(place.part)
        ids, values = rows.ids, rows.values
    else:
        ids = jnp.arange(place.inner.count, dtype=jnp.int32)
        values = place.inner.flattened(jnp.reshape(scope[piece.part], place.inner.shape))
    values = place.pasted(values, ids >= 0, jnp.zeros((), values.dtype))
    return Rows.of(result.aval, place.whole, place.ids_in_whole(ids), values)


def _without(scope: Scope, node: Node, piece: Piece) -> Rows | None:
    """The first operand, with zeros where the piece replaces it."""
    rows: Any = scope.exact(node.inputs[0], node)
    place = rows and _placed(scope, node, piece, rows.layout)
    if not place:
        return None
    zeros = jnp.zeros((rows.size, *place.inner.row_shape), rows.values.dtype)
    values = place.pasted(zeros, place.ids_in_part(rows.ids) >= 0, rows.values)
    return Rows.of(rows.aval, rows.layout, rows.ids, values, rows.order)
