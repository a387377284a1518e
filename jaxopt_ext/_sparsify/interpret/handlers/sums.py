"""Rules for sums: rows are joined with rows, and written into their table in place."""

from dataclasses import replace

import jax.numpy as jnp

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._kernels import sums
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.interpret import fills, weighting
from jaxopt_ext._sparsify.interpret.flat import Flat
from jaxopt_ext._sparsify.interpret.rows import Rows, Value, is_sparse, joined
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.values import Zero


def of_rows(scope: Scope, node: Node) -> list[Value] | None:
    """Two gradients are added with no sort."""
    result = node.outputs[0]
    if not scope.zeros.isdisjoint(node.inputs) and all(map(scope.is_zero, node.inputs)):
        scope.zeros.add(result)
    if node.name == "sub" or not scope.holds_rows(node.inputs) or _broadcasts(node):
        return None
    addends = [scope[x] for x in node.inputs if scope.holds_rows([x]) or not scope.is_zero(x)]
    if len(addends) == 1:
        return addends
    if not (result.is_float and all(isinstance(x, Rows) and x.zero == Zero.EXACT for x in addends)):
        return None
    x, y = addends
    if x.ids is y.ids and x.layout == y.layout:
        return [replace(x, values=x.values + y.values, fill=x.fill + y.fill)]
    total = joined(result.aval, addends)
    return [total] if total else None


def into_table(scope: Scope, node: Node) -> list[Value] | None:
    found = _table_and_rows(scope, node)
    return found and _in_place(scope, node, *found)


def into_narrow_table(scope: Scope, node: Node) -> list[Value] | None:
    """`(narrow_table + wide_rows).astype(narrow)`, as in `optax.apply_updates`, is in place too."""
    total = node.inputs[0].maker
    found = total and role(total) == Role.SUM and _table_and_rows(scope, total)
    if not found:
        return None
    wide, rows = found
    cast = wide.maker
    if not (cast and facts.widens(cast) and not facts.is_free(cast)):
        return None
    (table,) = cast.inputs
    is_cast_back = table.aval.dtype == node.outputs[0].aval.dtype
    return _in_place(scope, node, table, rows) if is_cast_back else None


def _broadcasts(node: Node) -> bool:
    return any(x.shape != node.outputs[0].shape for x in node.inputs)


def _table_and_rows(scope: Scope, node: Node) -> tuple[Variable, Rows] | None:
    """For `table + rows`, `rows + table` and `table - rows`."""
    if not scope.holds_rows(node.inputs) or _broadcasts(node) or node.site.backward:
        return None
    table, term = node.inputs
    if node.name != "sub" and scope.holds_rows([table]):
        table, term = term, table
    rows = scope[term]
    if scope.holds_rows([table]) or not (is_sparse(rows) and table.is_float):
        return None
    if node.name == "sub":
        negated = rows.weighted and weighting.negated(rows.weighted)
        rows = replace(rows, values=-rows.values, fill=-rows.fill).with_weighted(negated)
    return table, rows


def _in_place(scope: Scope, node: Node, table: Variable, rows: Rows) -> list[Value] | None:
    flat = Flat.of(rows)
    if flat is None or not scope.is_stored(table) or scope.is_zero(table):
        return None
    ordered = replace(rows, ids=scope.after_reads(table, rows.ids))
    array = flat.flattened(fills.spread(jnp.asarray(scope[table]), ordered))
    listed = rows.for_engine(flat.layout, keeps_size=False)
    scope.written[node.outputs[0]] = table
    listed = replace(listed, ids=scope.after_reads(table, listed.ids))
    return [flat.restored(sums.add(array, listed, flat.stored_shape))]
