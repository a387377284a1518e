"""Rules for sums: rows are joined with rows, and written into their table in place."""

from dataclasses import replace

import jax.numpy as jnp

from jaxopt_ext._engine import sums
from jaxopt_ext._mesh import typed_like
from jaxopt_ext._sparsify.row_wise import widens
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import Dense, Rows, Value, Zero, is_float, is_sparse, spread_nan


def add(scope: Scope, x: Value, y: Value) -> list[Value] | None:
    aval = scope.eqn.outvars[0].aval
    if not x.aval.shape == y.aval.shape == aval.shape:
        return None
    x, y = (y, x) if isinstance(x, Rows) else (x, y)
    if not isinstance(y, Rows):
        return None
    if x.known == 0:
        return [replace(y, aval=aval)]
    if isinstance(x, Rows) and x.zero == y.zero == Zero.EXACT and x.ids is not y.ids:
        ids, values = jnp.concatenate([y.ids, x.ids]), jnp.concatenate([y.values, x.values])
        return [Rows(aval, ids, values, y.table)]
    return _in_place(scope, x, y)


def subtract(scope: Scope, x: Value, y: Value) -> list[Value] | None:
    if isinstance(y, Rows) and isinstance(x, Dense) and x.aval.shape == y.aval.shape:
        return _in_place(scope, x, replace(y, values=-y.values))
    return None


def convert(scope: Scope, x: Value) -> list[Value] | None:
    """`(narrow_table + wide_rows).astype(narrow)`, as in `optax.apply_updates`, is in place too."""
    if not (isinstance(x, Dense) and x.op and x.op.name in ("add", "sub")):
        return None
    wide, rows = x.operands
    if isinstance(wide, Dense) and wide.op and wide.op.name == "convert_element_type":
        table = wide.operands[0]
        same = table.aval.dtype == scope.eqn.outvars[0].aval.dtype
        if same and isinstance(rows, Rows) and widens(table.aval.dtype, x.aval.dtype):
            signed = rows if x.op.name == "add" else replace(rows, values=-rows.values)
            return _in_place(scope, table, signed)
    return None


def _in_place(scope: Scope, table: Value, rows: Rows) -> list[Value] | None:
    fits = table.aval.shape == rows.aval.shape and is_sparse(rows) and not scope.backward
    if not (fits and isinstance(table, Dense) and table.stored and is_float(table)):
        return None
    late = replace(rows, ids=scope.after_reads(table, rows.ids))
    poisoned = spread_nan(jnp.asarray(table.array), late)
    result = sums.add(poisoned, late.ids, late.values, late.merged)
    result = typed_like(result, scope.eqn.outvars[0].aval)
    return [Dense(result, table.table, stored=True, sum_of=(table, rows))]
