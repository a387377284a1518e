"""The handler for the rows that `jx.multi_steps` holds."""

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._row_sparse import flat_rows
from jaxopt_ext._sparsify.interpret.rows import Rows, Value, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import held
from jaxopt_ext._sparsify.primitives.layout import Layout


def hold(scope: Scope, node: Node) -> list[Value] | None:
    gradient, *state = node.inputs
    name, layout = node.params["name"], Layout.of(gradient.shape, [0])
    rows = Rows.empty(gradient.aval, layout) if scope.is_zero(gradient) else scope[gradient]
    if not is_sparse(rows):
        return None
    whole_rows = rows.layout.longest_axis == 0 and rows.coarsened(layout)
    if rows.layout != layout and not whole_rows:
        raise ValueError(
            f"{name} is not looked up along its first axis alone, so jx.multi_steps cannot hold "
            "its rows. Store the table as [rows, width]."
        )
    listed = _ids_and_rows(whole_rows or rows)
    held_ids, held_rows, turn = (jnp.asarray(scope.whole(x, node)) for x in state)
    held_ids, held_rows = held.stored(held_ids, held_rows, turn, *listed, name)
    ids, values = replicate((held_ids, held_rows))
    return [Rows.of(node.outputs[0].aval, layout, ids.reshape(-1), values), held_ids, held_rows]


def _ids_and_rows(rows: Rows) -> tuple[Array, Array]:
    """With their repeats, where that takes no more room: the step will sort them in any case."""
    weighted = rows.unmerged
    if weighted is None:
        return flat_rows(rows.to_row_sparse())
    return replicate((weighted.ids, indexing.without_padding(weighted.ids, weighted.expanded())))
