"""Computes a few rows of an array without computing the array.

A model may look rows up in something that it derives from a table, as in `tanh(table)[ids]`. That
equals `tanh(table[ids])`. So when a handler needs some rows of a variable, this module walks back
through the operations that made it. The *recipe* for each operation says which rows of its operands
it needs, and makes the result's rows from them. The walk ends at an array that is in memory anyway,
or whose operation has no recipe. The rows are gathered from that.

The interpreter has traced `tanh(table)` too, but that is dead code unless something else needs it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._kernels.shortcuts import read_by_owners
from jaxopt_ext._sparsify.analysis import aliases, whole_reads
from jaxopt_ext._sparsify.analysis.lag import Reach, changes_mesh
from jaxopt_ext._sparsify.analysis.row_op import OneRow, RowOp
from jaxopt_ext._sparsify.interpret import views
from jaxopt_ext._sparsify.interpret.findings import WholeUse
from jaxopt_ext._sparsify.interpret.members import Member
from jaxopt_ext._sparsify.interpret.rows import Rows, common_layout
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.interpret.views import PlacedPiece
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.primitives.axes import reshape_groups
from jaxopt_ext._sparsify.primitives.layout import Layout, Refinement

# Recipes recurse, so the walk stops at this depth, and gathers from the whole array there.
_MAX_DEPTH = 64


class Request(NamedTuple):
    """Asks for the rows `ids` of `variable`, as `[n, *row_shape]`. Padding gets any values."""

    scope: Scope
    variable: Variable
    layout: Layout
    ids: Array
    user: Node
    depth: int = 0

    @property
    def node(self) -> Node:
        assert self.variable.maker
        return self.variable.maker

    def rows_of(self, operand: Variable, layout: Layout, ids: Array) -> Array:
        return read(Request(self.scope, operand, layout, ids, self.node, self.depth + 1))

    def whole(self, operand: Variable) -> Array:
        return self.scope.whole(operand, self.node)


def read(request: Request) -> Array:
    """Returns the rows by a recipe if there is one, and else by a gather from the whole array."""
    scope, variable, layout, ids, user, _ = request
    key = variable, layout, id(ids)
    if key not in scope.row_cache:
        held = scope.rows(variable)
        rows = _from_rows(request, held) if held else by_recipe(request)
        if rows is None:
            array = scope.array(variable, user)
            if whole_reads.is_made_by_model(variable):
                array = scope.marked_read(array, WholeUse(variable, variable.maker))
            rows = scope.record_read(variable, layout.take(array, ids))
        scope.row_cache[key] = ids, rows  # Keeping `ids` alive keeps their `id` unique.
    return scope.row_cache[key][1]


def by_recipe(request: Request) -> Array | None:
    """Returns the rows, or None if they are better gathered from the whole array."""
    scope, variable = request.scope, request.variable
    if exceeds(request.ids.shape[0], request.layout.count):  # The whole array is less work.
        return None
    # A handler may ask for rows of its own result, which has no value yet.
    if variable.maker is not request.user and (member := scope.member(variable)):
        rows: Array | None = _up_to_date(request, member)
    elif variable in scope.layers:
        rows = _from_stack(request)
    elif _may_be_computed(request):
        rows = _RECIPES.get(known(request.node).role, _row_by_row)(request)
    else:
        return None
    if rows is not None:
        scope.findings.read_by_rows.add(variable)
    return rows


def _may_be_computed(request: Request) -> bool:
    scope, node = request.scope, request.variable.maker
    if node is None or node.has_effects or request.depth > _MAX_DEPTH:
        return False
    stored = aliases.storage(request.variable)
    if stored in scope.written:
        # This is a sum that was written in place. If the rows before the write have been read, as
        # under `jx.lazy`, compute the sum from those, so that the write may become dead code.
        return (scope.written[stored], request.layout, id(request.ids)) in scope.row_cache
    is_in_memory = role(stored.maker) in (None, Role.OPTIMIZER, Role.OPAQUE)
    lags = stored.maker is not request.user and scope.member(stored) is not None
    return (lags or stored in scope.layers or not is_in_memory) and not changes_mesh(node)


def _from_rows(request: Request, held: Rows) -> Array | None:
    if held.layout == request.layout:
        return held.at(request.ids)
    rows = request.scope.rows_among_zeros(request.variable, request.user)
    fine = rows and common_layout([rows, Rows.empty(held.aval, request.layout)])
    if not (rows and fine):
        return None
    cuts = Refinement(request.layout, fine)
    return cuts.joined(rows.refined(fine).at(cuts.ids(request.ids)))


def _from_stack(request: Request) -> Array | None:
    """Reads rows of one layer's table from the stack over which a `scan` runs."""
    stack, index = request.scope.layers[request.variable]
    layout = request.layout.stacked(stack.shape[0])
    if not layout.has_room_for_ids:
        return None
    ids = jnp.where(request.ids >= 0, request.ids + index * request.layout.count, PADDING)
    return read(request._replace(variable=stack, layout=layout, ids=ids))


def _up_to_date(request: Request, member: Member) -> Array:
    """Reads rows of a lagging table, and brings only those up to date."""
    layout, reading = request.layout, member.reading

    def rows_of(array: Array) -> Array:
        own = Layout(array.shape, layout.axes)  # A slot may have one number for each row.
        moved = {a: a for a in own.long_axes}
        return own.take(array, layout.moved_ids(request.ids, own, moved))

    rows = rows_of(member.stored)
    if reading:
        rows = replace(reading, others=jax.tree.map(rows_of, reading.others)).position(rows)
    if reading and layout.axes == (0,):
        rows = read_by_owners(rows, member.stored, reading, request.ids)
    return request.scope.record_read(request.variable, rows)


def operand_rows(request: Request, op: RowOp, position: int) -> Array:
    """Returns the rows of one operand that `op` needs, or all of it if every row needs all."""
    operand, layout = op.node.inputs[position], op.operand_layout(position)
    if layout is None:
        return request.whole(operand)
    return request.rows_of(operand, layout, op.operand_ids(position, request.ids))


def _row_by_row(request: Request) -> Array | None:
    """The recipe for any operation that makes each row from the same row of its operands."""
    op = RowOp.making(request.variable, request.layout.long_axes)
    if op is None:
        return None
    operands = [operand_rows(request, op, i) for i in range(len(op.node.inputs))]
    results = op.apply(request.ids.shape[0], operands)
    return results[op.node.outputs.index(request.variable)]


def _along(request: Request) -> Array | None:
    """Also computes rows of an `iota`, as in the padding mask `arange(len(table)) != 0`."""
    node, layout = request.node, request.layout
    if (rows := _row_by_row(request)) is not None:
        return rows
    if node.primitive is not lax.iota_p or node.params["dimension"] not in layout.axes:
        return None
    index = layout.coordinates(request.ids)[node.params["dimension"]]
    rows = lax.broadcast_in_dim(index, (*index.shape, *layout.row_shape), (0,))
    return rows.astype(request.variable.aval.dtype)


def _reshape(request: Request) -> Array | None:
    if (rows := _row_by_row(request)) is not None:
        return rows
    (source,) = request.node.inputs
    groups = [(new, old) for old, new in reshape_groups(request.node)]
    layouts = views.reshaped(request.layout, source.shape, groups)
    if layouts is None:
        return None
    fine, source_layout = layouts
    cuts = Refinement(request.layout, fine)
    ids = cuts.ids(request.ids)
    rows = request.rows_of(source, source_layout, ids)
    return cuts.joined(rows.reshape(ids.shape[0], *fine.row_shape))


def _cut(request: Request) -> Array | None:
    node, whole = request.node, request.node.inputs[0]
    piece = views.pieces_of(node)[node.outputs.index(request.variable)]
    layout = PlacedPiece.whole_layout(piece, request.layout, whole.shape)
    place = PlacedPiece.of(piece, layout, request.whole)
    if place is None:
        return _row_by_row(request)
    return place.cut(request.rows_of(whole, layout, place.ids_in_whole(request.ids)))


def _join(request: Request) -> Array | None:
    """Reads every id from every piece, and keeps the row from the piece that has it."""
    node = request.node
    pieces = [piece for piece in views.pieces_of(node) if piece.part.size]
    if not 0 < len(pieces) <= views.MOST_PIECES:
        return _row_by_row(request)
    places = [PlacedPiece.of(piece, request.layout, request.whole) for piece in pieces]
    if not all(place and place.part for place in places):
        return _row_by_row(request)
    rows = jnp.zeros((), request.variable.aval.dtype)
    if node.primitive is lax.pad_p:
        rows = request.whole(node.inputs[1])
    elif node.primitive is lax.dynamic_update_slice_p:
        rows = request.rows_of(node.inputs[0], request.layout, request.ids)
    for place in places:
        assert place and place.part
        ids = place.ids_in_part(request.ids)
        rows = place.pasted(request.rows_of(place.piece.part, place.part, ids), ids >= 0, rows)
    return rows


def _scatter(request: Request) -> Array | None:
    """Also reads through a change to one row, such as `table.at[0].set(0)`."""
    node, layout = request.node, request.layout
    if (rows := _row_by_row(request)) is not None:
        return rows
    change = OneRow.of(node, layout, request.whole)
    if change is None:
        return None
    return change.apply(request.ids, request.rows_of(node.inputs[0], layout, request.ids))


def _from_body(request: Request, body: Body) -> Array:
    inner = request.scope.nested()
    inner.run(body)
    result = body.outputs[request.node.outputs.index(request.variable)]
    rows = request._replace(scope=inner).rows_of(result, request.layout, request.ids)
    return typed_like(rows, result.aval, rows=True)


def _call(request: Request) -> Array:
    return _from_body(request, request.node.bodies[0])


def _call_with_custom_derivative(request: Request) -> Array:
    """A custom rule is written for whole arrays, so a later derivative has to go through those."""
    rows, scope = _call(request), request.scope
    is_outermost = scope.plan.reach == Reach.CALLS
    if scope.tags_tables or is_outermost or not request.variable.is_float:
        return rows
    gathered = request.layout.take(scope.whole(request.variable, None), request.ids)
    return _with_derivative_of(gathered, rows)


@jax.custom_jvp
def _with_derivative_of(gathered: Array, rows: Array) -> Array:
    return rows


@_with_derivative_of.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _with_derivative_of(*primals), tangents[0]


def _cond(request: Request) -> Array | None:
    node = request.node
    # Only the model's branches are run again. Another `cond` may hold a whole training step.
    if not node.site.differentiated or node.site.backward:
        return None
    branches = [partial(_from_body, request, body) for body in node.bodies]
    return lax.switch(request.whole(node.inputs[0]), branches)


_RECIPES: dict[Role, Callable[[Request], Array | None]] = {
    Role.ALONG: _along,
    Role.RESHAPE: _reshape,
    Role.CUT: _cut,
    Role.JOIN: _join,
    Role.SCATTER: _scatter,
    Role.CHECKPOINT: _call,
    Role.CUSTOM_DERIVATIVE: _call_with_custom_derivative,
    Role.BRANCHES: _cond,
}
