"""The rule for `cond`, and for a guard. A result stays rows if each branch gives rows or zeros."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_ext._rows import PADDING
from jaxopt_ext._sparsify.graph import Node
from jaxopt_ext._sparsify.primitives.values import Zero
from jaxopt_ext._sparsify.rows import Order, Parts, Rows, Value, common_layout
from jaxopt_ext._sparsify.rules import forms
from jaxopt_ext._sparsify.rules.forms import Forms, Traced
from jaxopt_ext._sparsify.scope import Scope


def cond(scope: Scope, node: Node) -> list[Value]:
    branches = [forms.trace(scope, node, body) for body in node.bodies]
    agreed = [_agreed(scope, node, branches, i) for i in range(len(node.outputs))]

    def run(branch: Traced) -> list[Any]:
        results = zip(branch.call(), branch.sparse, agreed, strict=True)
        return [_padded(x, own, like) if like else x.dense for x, own, like in results]

    index = jnp.asarray(scope.whole(node.inputs[0], node), jnp.int32)
    if len(branches) == 2 and not node.bodies[1].nodes:
        # Under jax 0.10 a table is copied unless the branch that leaves it alone comes first.
        index, branches = (index < 1).astype(jnp.int32), branches[::-1]
    outputs = lax.switch(index, [partial(run, branch) for branch in branches])
    results = [
        like.with_parts(x, like.aval) if like else x
        for x, like in zip(outputs, agreed, strict=True)
    ]
    scope.note_reads_inside(node, [branch.scope for branch in branches], results)
    return results


def _agreed(scope: Scope, node: Node, branches: list[Traced], position: int) -> Rows | None:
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


def _padded(result: Forms, own: Rows | None, like: Rows) -> Parts:
    parts = result.rows if like.zero == Zero.EXACT else result.merged
    if own and parts:
        rows = own.with_parts(parts, like.aval).refined(like.layout)
    else:
        rows = Rows.of(like.aval, like.layout, like.ids[:0], like.values)
    spare = [(0, like.size - rows.size)]
    ids = jnp.pad(rows.ids, spare, constant_values=PADDING)
    values = jnp.pad(rows.values, spare + [(0, 0)] * len(like.layout.row_shape))
    return replace(rows, ids=ids, values=values).parts
