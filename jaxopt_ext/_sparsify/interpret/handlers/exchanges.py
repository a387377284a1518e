"""Handlers for a lookup that has a route: its table is split by rows, and its ids are split too.

`_exchange/` explains what they send. Each also leaves the usual result, at replicated ids, to its
caller. That is dead code unless an operation needs the rows of all devices.
"""

from dataclasses import replace

import jax
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.markers import mark
from jaxopt_ext._core.sharding import axis_names, mesh_of, on_current_mesh, placed, spec_of
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange import bags, collectives, costs, gradients
from jaxopt_ext._exchange.collectives import Route
from jaxopt_ext._exchange.lookups import look_up
from jaxopt_ext._exchange.tables import SplitTable
from jaxopt_ext._sparsify.analysis import aliases
from jaxopt_ext._sparsify.analysis.bags.chains import Chain, WholeRows
from jaxopt_ext._sparsify.analysis.bags.pools import Pool
from jaxopt_ext._sparsify.analysis.bags.stages import Read
from jaxopt_ext._sparsify.interpret.findings import Exchange
from jaxopt_ext._sparsify.interpret.handlers.sources import as_result, source_of
from jaxopt_ext._sparsify.interpret.rows import Results, Rows
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Trait, has
from jaxopt_ext._sparsify.primitives.picks import Picks


def takes(scope: Scope, lookup: Node) -> bool:
    return _split_table(scope, lookup) is not None


def read(scope: Scope, node: Node) -> Results | None:
    """Runs a lookup by sending its ids to their owners."""
    route, found = scope.routes.get(node), _split_table(scope, node)
    if not (route and found):
        return None
    (variable, table), picks, (result,) = found, Picks.of_gather(node), node.outputs
    ids = placed(picks.row_ids(scope.array(node.inputs[1], node)), _mesh(node), route.ids_spec)
    rows, when_read = look_up(table, ids, route, result.aval.dtype)
    if _pool_for_owners(scope, node) is None:  # Otherwise these rows are to become dead code.
        scope.record_read(variable, when_read)
        sent = costs.of_lookup(route, picks.count, picks.shape, table.sent_dtype.itemsize)
        scope.findings.exchanges[node] = Exchange(route, picks.count, sent, is_pooled=False)
    scope.findings.read_by_rows.add(node.inputs[0])
    return [as_result(node, ids, rows)]


def sum_bags(scope: Scope, pool: Pool) -> Results | None:
    """Runs the sum that ends a pooled lookup, if the owners of its rows should take it."""
    lookup, (result,) = pool.gathered.node, pool.node.outputs
    route, found = scope.routes[lookup], _split_table(scope, lookup)
    if found is None or _pool_for_owners(scope, lookup) is None:
        return None
    variable, table = found
    described = pool.bags(_reader(scope, route), table.stored, table.reading)
    described = replace(described, casts=(*table.casts, *pool.chain.casts))
    sums, when_read = bags.pool(described, route.owners, result.aval.dtype)
    scope.record_read(variable, when_read)
    count = Picks.of_gather(lookup).count
    sent = costs.of_bag_sums(route, count, result.aval)
    scope.findings.exchanges[lookup] = Exchange(route, count, sent, is_pooled=True)
    return [pool.as_result(sums)]


def with_gradient_in_transit(scope: Scope, node: Node, rows: Rows, chain: Chain | None) -> Rows:
    """Takes the gradient of a lookup. `chain` describes its rows, if they are pooled."""
    route, picks = scope.routes[node], Picks.of_scatter(node)
    by_ids = costs.of_gradient(route, picks.count, rows.aval)
    whole_rows, indices = WholeRows.of(picks), node.inputs[1]
    if chain and whole_rows and not scope.survey.is_held(node.outputs[0]):
        new_ids = 0 if aliases.storage(indices) in scope.replicated else picks.count
        by_bags = costs.of_bag_gradient(route, new_ids, chain.origin.source.variable.aval)
        if by_bags <= by_ids:
            scope.findings.exchanges[node] = Exchange(route, picks.count, by_bags, is_pooled=True)
            read = _reader(scope, route)
            terms = chain.weighted(whole_rows, whole_rows.ids(read(indices)), read)
            return with_terms(scope, node, rows, gradients.of_replicated(terms, route.owners))
    scope.findings.exchanges[node] = Exchange(route, picks.count, by_ids, is_pooled=False)
    ids, slopes = picks.row_ids(scope.array(indices, node)), scope.array(node.inputs[2], node)
    return with_terms(scope, node, rows, gradients.of_lookup(ids, picks.as_rows(slopes), route))


def with_terms(scope: Scope, node: Node, rows: Rows, in_transit: WeightedRows) -> Rows:
    """Adds that form to `rows`. The others get a mark, by which `explain` tells if they run."""
    note = object()
    scope.findings.gathered[note] = node
    weighted = rows.weighted and replace(rows.weighted, ids=mark(rows.weighted.ids, note))
    return replace(rows, ids=mark(rows.ids, note)).with_weighted(weighted, in_transit=in_transit)


def _mesh(node: Node) -> jax.sharding.AbstractMesh:
    return node.outputs[0].aval.sharding.mesh


def _split_table(scope: Scope, lookup: Node) -> tuple[Variable, SplitTable] | None:
    route = scope.routes.get(lookup)
    source = route and source_of(scope, lookup)
    if not (route and source):
        return None
    return source.variable, SplitTable(source.stored, source.reading, route.owners, source.casts)


def _pool_for_owners(scope: Scope, lookup: Node) -> Pool | None:
    """Returns the pool of `lookup`, if less is sent when the owners sum its bags."""
    route, pool = scope.routes[lookup], scope.survey.pooled_lookups.get(lookup)
    if pool is None or pool.node is lookup or len(lookup.inputs[0].shape) != 2:
        return None
    (result,), picks = pool.node.outputs, Picks.of_gather(lookup)
    lengths = [n for axis, n in enumerate(result.shape) if axis != pool.width]
    if not lengths or lengths[0] % route.owners.devices:
        return None
    itemsize = lookup.outputs[0].aval.dtype.itemsize
    by_ids = costs.of_lookup(route, picks.count, picks.shape, itemsize)
    return pool if costs.of_bag_sums(route, picks.count, result.aval) <= by_ids else None


def _reader(scope: Scope, route: Route) -> Read:
    """Reads an array for every device. All lookups share one gather, and no array is sent twice."""

    def read(variable: Variable) -> Array:
        stored = aliases.storage(variable)
        if stored.aval.sharding.mesh != variable.aval.sharding.mesh or not stored.shape:
            stored = variable
        array = on_current_mesh(scope.array(stored))
        axes = _along_first_axis(array, route)
        if not axes or has(stored.maker, Trait.BROADCAST):
            return on_current_mesh(scope.array(variable))
        if stored not in scope.replicated:
            scope.replicated[stored] = collectives.replicated(array, route.owners.mesh, axes)
        # It may have been gathered on the other side of an `auto_axes`.
        return on_current_mesh(scope.replicated[stored]).reshape(variable.shape)

    return read


def _along_first_axis(array: Array, route: Route) -> tuple[str, ...]:
    """Returns the mesh axes that split an array of the batch, if they split only its first axis."""
    if not array.ndim or any(spec_of(array)[1:]):
        return ()
    if mesh_of(array).empty or mesh_of(array).auto_axes:
        return route.batch[0] if len(array) % route.size(route.batch[0]) == 0 else ()
    return axis_names(spec_of(array)[0])
