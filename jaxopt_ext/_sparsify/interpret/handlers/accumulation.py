"""The handler for `jx.multi_steps`, which holds a gradient's rows from one call to the next."""

from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._exchange import held as split_held
from jaxopt_ext._row_sparse import flat_rows
from jaxopt_ext._sparsify.interpret.handlers import exchanges
from jaxopt_ext._sparsify.interpret.rows import Results, Rows, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import held
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


def hold(scope: Scope, node: Node) -> Results | None:
    """Stores a gradient's rows in the state of `jx.multi_steps`, and returns all that it holds."""
    gradient, *state = node.inputs
    name, layout = node.params["name"], held.layout_of(gradient.shape, state[1].shape)
    rows = Rows.empty(gradient.aval, layout) if scope.is_zero(gradient) else scope.rows(gradient)
    if not is_sparse(rows):
        return None
    held_ids, held_rows, turn = (scope.array(x, node) for x in state)
    route, split = scope.routes.get(node), rows.in_transit
    is_split_alike = route and split and split.transit and split.transit.owners == route.owners
    if split and is_split_alike and split.ids.size <= held_ids.shape[1]:
        held_ids, held_rows = split_held.stored((held_ids, held_rows), turn, split)
    else:
        ids, values = _replicated_terms(_in_rows_of(layout, rows, name))
        held_ids, held_rows = held.stored(held_ids, held_rows, turn, ids, values, name)

    total = Rows.of(node.outputs[0].aval, layout, *held.as_terms(held_ids, held_rows))
    if route:
        in_transit = split_held.total((held_ids, held_rows), route.owners)
        total = exchanges.with_terms(scope, node, total, in_transit)
    return [total, held_ids, held_rows]


def _in_rows_of(layout: Layout, rows: Rows, name: str) -> Rows:
    own, wanted = set(rows.layout.axes), set(layout.axes)
    if own == wanted:
        return rows
    if own < wanted and rows.zero == Zero.EXACT:  # As for `stack[:, ids]`.
        return rows.refined(layout)
    fits = wanted < own and rows.layout.longest_axis in wanted
    if fits and (coarse := rows.coarsened(layout)):
        return coarse
    raise ValueError(
        f"jx.multi_steps holds {name} in rows of the shape {list(layout.row_shape)}, but it is "
        "not looked up in those. Store a table as [rows, width]. For a stack [layers, rows, "
        "width], make max_ids larger than the number of layers. Or give it None in max_ids."
    )


def _replicated_terms(rows: Rows) -> tuple[Array, Array]:
    if terms := rows.unmerged:  # No merge is needed: the optimizer sorts all held rows anyway.
        return replicate((terms.ids, indexing.without_padding(terms.ids, terms.expanded())))
    return flat_rows(rows.to_row_sparse())
