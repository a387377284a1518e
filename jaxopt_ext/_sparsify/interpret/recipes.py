"""Computes a few rows of an array from those rows of what it is made of.

The array itself is traced too, but it is dead code unless something else needs it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._kernels.owners import read_by_owners
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.lag import Reach, changes_mesh
from jaxopt_ext._sparsify.analysis.row_op import OneRow, RowOp
from jaxopt_ext._sparsify.interpret import views
from jaxopt_ext._sparsify.interpret.crops import Crop
from jaxopt_ext._sparsify.interpret.members import Member
from jaxopt_ext._sparsify.interpret.rows import Rows, common_layout
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.interpret.views import PlacedPiece
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.primitives.axes import reshape_groups
from jaxopt_ext._sparsify.primitives.layout import Layout, Refinement
from jaxopt_ext._sparsify.primitives.picks import Picks

MAX_DEPTH = 64  # Operations between a table and its rows. The rest of a longer chain is whole.


class Request(NamedTuple):
    """The rows `ids` of `variable`, as `[n, *layout.row_shape]`. Those at padding are arbitrary."""

    scope: Scope
    variable: Variable
    layout: Layout
    ids: Array
    user: Node
    depth: int = 0

    @property
    def node(self) -> Any:
        return self.variable.maker

    def of(self, variable: Variable, layout: Layout, ids: Array) -> Array:
        """Rows of an operand."""
        return read(Request(self.scope, variable, layout, ids, self.node, self.depth + 1))

    def whole(self, operand: Variable) -> Any:
        return self.scope.whole(operand, self.node)


def read(request: Request) -> Array:
    scope, variable, layout, ids, user, _ = request
    key = variable, layout, id(ids)
    if key not in scope.known_rows:
        rows = _from_rows(request) if scope.holds_rows([variable]) else computed(request)
        if rows is None:
            rows = layout.take(jnp.asarray(scope.whole(variable, user)), ids)
            rows = scope.note_read(variable, rows)
        scope.known_rows[key] = ids, rows  # With the ids, so that no other array gets their `id`.
    return scope.known_rows[key][1]


def computed(request: Request) -> Array | None:
    """The rows by a recipe. None if the array is stored, or has none."""
    scope, node = request.scope, request.node
    if exceeds(request.ids.shape[0], request.layout.count):  # The whole is less work.
        return None
    is_being_made = request.variable.maker is request.user
    if not is_being_made and (member := scope.member(request.variable)):
        return _at_position(request, member)
    stored = facts.storage(request.variable)
    if node is None or node.has_effects or request.depth > MAX_DEPTH:
        return None
    lags = stored.maker is not request.user and scope.member(stored) is not None
    if stored.maker is None and not lags:
        return None
    if stored in scope.written:
        # With the old rows at hand, as under `jx.lazy`, the write need never happen.
        if (scope.written[stored], request.layout, id(request.ids)) not in scope.known_rows:
            return None
    elif (role(stored.maker) in (Role.OPTIMIZER, Role.OPAQUE) and not lags) or changes_mesh(node):
        return None
    for recipe in _RECIPES.get(known(node).role, (_row_by_row,)):
        rows = recipe(request)
        if rows is not None:
            scope.findings.read_by_rows.add(request.variable)
            return rows
    return None


def _from_rows(request: Request) -> Array | None:
    held: Rows = request.scope[request.variable]
    if held.layout == request.layout:
        return held.at(request.ids)
    exact = request.scope.exact(request.variable, request.user)
    fine = exact and common_layout([exact, Rows.empty(held.aval, request.layout)])
    if not (exact and fine):
        return None
    cuts = Refinement(request.layout, fine)
    return cuts.joined(exact.refined(fine).at(cuts.ids(request.ids)))


def operand_at(request: Request, op: RowOp, position: int) -> Any:
    operand, layout = op.node.inputs[position], op.operand_layout(position)
    if layout is None:
        return request.whole(operand)
    return request.of(operand, layout, op.operand_ids(position, request.ids))


def _row_by_row(request: Request) -> Array | None:
    op = RowOp.making(request.variable, request.layout.long_axes)
    if op is None:
        return None
    operands = [operand_at(request, op, i) for i in range(len(op.node.inputs))]
    results = op.apply(request.ids.shape[0], operands)
    return results[op.node.outputs.index(request.variable)]


def _counting(request: Request) -> Array | None:
    """`arange` along the rows, as in a mask of the padding row."""
    node, layout = request.node, request.layout
    if node.name != "iota" or node.params["dimension"] not in layout.axes:
        return None
    index = layout.coordinates(request.ids)[node.params["dimension"]]
    rows = lax.broadcast_in_dim(index, (*index.shape, *layout.row_shape), (0,))
    return rows.astype(request.variable.aval.dtype)


def _reshaped(request: Request) -> Array | None:
    (source,) = request.node.inputs
    groups = [(new, old) for old, new in reshape_groups(request.node)]
    layouts = views.reshaped(request.layout, source.shape, groups)
    if layouts is None:
        return None
    cuts = Refinement(request.layout, layouts[0])
    ids = cuts.ids(request.ids)
    rows = request.of(source, layouts[1], ids)
    return cuts.joined(rows.reshape(ids.shape[0], *cuts.fine.row_shape))


def _cut(request: Request) -> Array | None:
    node, describe = request.node, known(request.node).pieces
    assert describe
    whole = node.inputs[0]
    piece = describe(node)[node.outputs.index(request.variable)]
    layout = PlacedPiece.whole_layout(piece, request.layout, whole.shape)
    place = PlacedPiece.of(piece, layout, request.whole)
    if place is None:
        return None
    return place.cut(request.of(whole, layout, place.ids_in_whole(request.ids)))


def _joined(request: Request) -> Array | None:
    node, describe = request.node, known(request.node).pieces
    assert describe
    pieces = [piece for piece in describe(node) if piece.part.size]
    if not 0 < len(pieces) <= views.MOST_PIECES:
        return None
    places = [PlacedPiece.of(piece, request.layout, request.whole) for piece in pieces]
    if not all(place and place.part for place in places):
        return None
    rows: Any = jnp.zeros((), request.variable.aval.dtype)
    if node.name == "pad":
        rows = request.whole(node.inputs[1])
    elif node.name == "dynamic_update_slice":
        rows = request.of(node.inputs[0], request.layout, request.ids)
    for place in places:
        assert place and place.part
        ids = place.ids_in_part(request.ids)
        rows = place.pasted(request.of(place.piece.part, place.part, ids), ids >= 0, rows)
    return rows


def _cropped(request: Request) -> Array | None:
    (stack, indices), picks = request.node.inputs, Picks.of_gather(request.node)
    if not (picks.clips and (crop := Crop.of(picks, request.layout))):
        return None
    ids = crop.ids_in_whole(request.ids, jnp.asarray(request.whole(indices)))
    return request.of(stack, crop.whole, ids).reshape(*ids.shape, *request.layout.row_shape)


def _with_one_row_changed(request: Request) -> Array | None:
    node, layout = request.node, request.layout
    change = OneRow.of(node, layout, request.whole)
    if change is None:
        return None
    return change.apply(request.ids, request.of(node.inputs[0], layout, request.ids))


def _at_position(request: Request, member: Member) -> Array:
    layout, reading = request.layout, member.reading

    def rows_of(array: Array) -> Array:
        own = Layout(array.shape, layout.axes)  # A row slot has no columns, which may be picked.
        moved = {a: a for a in own.long_axes}
        return own.take(array, layout.moved_ids(request.ids, own, moved))

    rows = rows_of(member.stored)
    if reading:
        rows = replace(reading, others=jax.tree.map(rows_of, reading.others)).position(rows)
    if reading and layout.axes == (0,):
        rows = read_by_owners(rows, member.stored, reading, request.ids)
    request.scope.findings.read_by_rows.add(request.variable)
    return request.scope.note_read(request.variable, rows)


def _from_body(request: Request, body: Body) -> Array:
    inner = request.scope.nested()
    inner.run(body)
    result = body.outputs[request.node.outputs.index(request.variable)]
    rows = request._replace(scope=inner).of(result, request.layout, request.ids)
    return typed_like(rows, result.aval, rows=True)


def _called(request: Request) -> Array:
    return _from_body(request, request.node.bodies[0])


def _called_with_own_derivative(request: Request) -> Array:
    rows, scope = _called(request), request.scope
    is_outermost = scope.plan.reach == Reach.CALLS
    if scope.tags_tables or is_outermost or not request.variable.is_float:
        return rows
    return _with_derivative_of(request.layout.take(scope[request.variable], request.ids), rows)


@jax.custom_jvp
def _with_derivative_of(taken: Array, rows: Array) -> Array:
    """A custom rule is for whole arrays, so any later derivative has to go through those."""
    return rows


@_with_derivative_of.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _with_derivative_of(*primals), tangents[0]


def _chosen(request: Request) -> Array | None:
    node = request.node
    if not node.site.differentiated or node.site.backward:  # Such as a step that may be skipped.
        return None
    branches = [lambda body=body: _from_body(request, body) for body in node.bodies]
    return lax.switch(request.whole(node.inputs[0]), branches)


_RECIPES: dict[Role, tuple[Callable[[Request], Array | None], ...]] = {
    Role.ALONG: (_row_by_row, _counting),
    Role.RESHAPE: (_row_by_row, _reshaped),
    Role.CUT: (_cut, _row_by_row),
    Role.JOIN: (_joined, _row_by_row),
    Role.GATHER: (_row_by_row, _cropped),
    Role.SCATTER: (_row_by_row, _with_one_row_changed),
    Role.CHECKPOINT: (_called,),
    Role.CUSTOM_DERIVATIVE: (_called_with_own_derivative,),
    Role.BRANCHES: (_chosen,),
}
