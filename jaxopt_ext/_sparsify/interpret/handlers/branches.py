"""The handler for `cond` and guards. A result stays rows if each branch gives rows or zeros."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._sparsify.interpret.handlers import forms
from jaxopt_ext._sparsify.interpret.handlers.forms import Forms, TracedBody
from jaxopt_ext._sparsify.interpret.handlers.groups import Branched
from jaxopt_ext._sparsify.interpret.rows import Order, Parts, Rows, Value, common_layout
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.values import Zero


class _Room(NamedTuple):
    """What the weighted rows of any branch fit into."""

    ids: int
    sources: int


class _Padded(NamedTuple):
    """A branch's result, at the size that all branches share."""

    parts: Parts
    weighted: WeightedRows | None


def cond(scope: Scope, node: Node) -> list[Value]:
    through = Branched(scope, node)
    branches = [
        forms.trace(replace(scope.nested(), branch=body), node, body, carried_along=through.others)
        for body in node.bodies
    ]
    agreed = [_agreed(scope, node, branches, i) for i in range(len(node.outputs))]
    rooms = [_room_for_weighted(branches, i, like) for i, like in enumerate(agreed)]
    through.choose([branch.members for branch in branches])

    def run(branch: TracedBody) -> Any:
        results = branch.call()
        by_output = zip(results, branch.sparse, agreed, rooms, strict=False)
        shared = [_shared_form(*result) for result in by_output]
        return [None if i in through.positions else x for i, x in enumerate(shared)], through.leave(
            results
        )

    index = jnp.asarray(scope.whole(node.inputs[0], node), jnp.int32)
    if len(branches) == 2 and not node.bodies[1].nodes:
        # Under jax 0.10 a table is copied unless the branch that leaves it alone comes first.
        index, branches = (index < 1).astype(jnp.int32), branches[::-1]
    outputs, groups = lax.switch(index, [partial(run, branch) for branch in branches])
    results = [
        like.with_parts(x.parts, like.aval).with_weighted(x.weighted) if like else x
        for x, like in zip(outputs, agreed, strict=True)
    ]
    results = through.arrive(groups, results)
    scope.note_reads_inside(node, [branch.scope for branch in branches], results)
    return results


def _agreed(scope: Scope, node: Node, branches: list[TracedBody], position: int) -> Rows | None:
    """Rows of the layout and the size that every branch can give a result."""
    sparse = [rows for branch in branches if (rows := branch.sparse[position])]
    for branch, body in zip(branches, node.bodies, strict=True):
        if not (branch.sparse[position] or scope.is_zero(body.outputs[position])):
            return None
    layout = sparse and common_layout(sparse)
    if not layout:
        return None
    zero, size = max(x.zero for x in sparse), 0
    for x in sparse:
        size = jax.core.max_dim(size, x.size * (layout.count // x.layout.count))
    orders = {x.order if x.layout == layout else Order.ANY for x in sparse}
    order = Order.MERGED if orders == {Order.MERGED} else Order.ANY
    like = Rows.empty(node.outputs[position].aval, layout)
    return replace(like, ids=jnp.zeros(size, jnp.int32), zero=zero, order=order)


def _shared_form(result: Forms, own: Rows | None, like: Rows | None, room: _Room | None) -> Any:
    if like is None:
        return result.dense
    weighted = _padded_weighted(result, like, room) if room else None
    return _Padded(_padded_parts(result, own, like), weighted)


def _padded_parts(result: Forms, own: Rows | None, like: Rows) -> Parts:
    parts = result.rows if like.zero == Zero.EXACT else result.merged
    if own and parts:
        rows = own.with_parts(parts, like.aval).refined(like.layout)
    else:
        rows = Rows.of(like.aval, like.layout, like.ids[:0], like.values)
    ids, values = _grown(rows.ids, like.size, PADDING), _grown(rows.values, like.size)
    return replace(rows, ids=ids, values=values).parts


def _room_for_weighted(
    branches: list[TracedBody], position: int, like: Rows | None
) -> _Room | None:
    sparse = [rows for branch in branches if (rows := branch.sparse[position])]
    if like is None or any(x.layout != like.layout for x in sparse):
        return None
    if not any(x.weighted for x in sparse):
        return None
    weighted = [x.as_weighted() for x in sparse]
    ids = reduce(jax.core.max_dim, [x.ids.shape[0] for x in weighted])
    return _Room(ids, sources=reduce(jax.core.max_dim, [x.source.shape[0] for x in weighted]))


def _padded_weighted(result: Forms, like: Rows, room: _Room) -> WeightedRows:
    rows = result.weighted or WeightedRows(like.ids[:0], like.values)
    ids, source = _grown(rows.ids, room.ids, PADDING), _grown(rows.source, room.sources)
    source_ids, weights = (_grown(x, room.ids) for x in rows.factors())
    return WeightedRows(ids, source, source_ids, weights).typed_like(like.aval)


def _grown(x: Array, length: int, fill: int = 0) -> Array:
    spare = [(0, length - x.shape[0])] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, spare, constant_values=fill)
