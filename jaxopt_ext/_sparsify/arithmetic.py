"""Rules for arithmetic on rows, on tables, and between the two."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxopt_ext import _rows
from jaxopt_ext._mesh import typed_like, vary_alike
from jaxopt_ext._sparsify import findings
from jaxopt_ext._sparsify.findings import Cause
from jaxopt_ext._sparsify.row_wise import IDENTITIES, MOVES, is_finite, row_op, zero_rows
from jaxopt_ext._sparsify.scope import Scope, bind
from jaxopt_ext._sparsify.values import Dense, RowOp, Rows, Value, Zero, is_sparse, spread_nan

NO_MESH = jax.sharding.AbstractMesh((), ())
MAX_DEPTH = 64  # Operations between a table and its lookup. Longer chains are activations.


def by_rows(scope: Scope, args: list[Value]) -> list[Value] | None:
    """An operation that acts on each row alone: as rows if it can be, or else with its recipe."""
    eqn = scope.eqn
    if not all(getattr(var.aval, "shape", ()) for var in eqn.outvars):
        return None
    ops: Any = [row_op(eqn, i) for i in range(len(eqn.outvars))]
    if not ops or ops[0] is None:
        return None
    by_row = ops[0].by_row
    if any(isinstance(x, Rows) and not has_rows for x, has_rows in zip(args, by_row, strict=True)):
        return None
    if any(isinstance(x, Rows) for x in args):
        results = [
            _as_rows(scope, op, args, var.aval) for op, var in zip(ops, eqn.outvars, strict=True)
        ]
        if all(results):
            return results  # type: ignore[return-value]
    return with_known_values(eqn, args, _with_recipes(scope, ops, args))


def _as_rows(scope: Scope, op: RowOp, args: list[Value], aval: Any) -> Rows | None:
    with_rows = [x for x, has_rows in zip(args, op.by_row, strict=True) if has_rows]
    sparse = [x for x in args if isinstance(x, Rows)]
    tables = [x for x in with_rows if isinstance(x, Dense) and not x.uniform]
    zero = zero_rows(scope.eqn, args, is_finite)
    fill: Array | None = None
    if tables or op.uses_ids:
        # The other rows would differ from each other, unless they all stay zero.
        absorbs = op.name in ("mul", "div")
        stays = scope.backward or (
            op.name == "mul" and is_finite(tables[0]) if absorbs else not zero
        )
        if zero == Zero.NO or not stays:
            return None
        carried = [x for x in sparse if x.zero < Zero.NO]
        zero = max(x.zero for x in carried) if carried else Zero.EXACT
        if zero:
            blank = jnp.zeros((1, *aval.shape[1:]), aval.dtype)
            fill = sum((x.fill_row().astype(aval.dtype) for x in carried), blank)

    first = sparse[0]
    widens = op.name == "convert_element_type" and _widens(first.aval.dtype, aval.dtype)
    repeats_stay = len(sparse) == 1 and zero == Zero.EXACT and (op.name in MOVES or widens)
    if repeats_stay:
        ids = first.ids
        at = lambda x, ids: x.values if x is first and ids is first.ids else scope.rows(x, ids)
    else:
        ids, at = _union(sparse), scope.rows

    def apply(read: Any, ids: Array) -> Array:
        pairs = zip(args, op.by_row, strict=True)
        return op.apply(
            ids, *(read(x, ids) if has_rows else scope.dense(x) for x, has_rows in pairs)
        )

    if zero and fill is None:
        one_row = lambda x, ids: x.fill_row() if isinstance(x, Rows) else scope.rows(x, ids)
        fill = apply(one_row, jnp.zeros(1, jnp.int32))
    cause = None
    if zero == Zero.NO:
        cause = next((x.cause for x in sparse if x.cause), None) or _blame(scope, args)
    merged = first.merged or not repeats_stay
    parts = ids, apply(at, ids), fill
    if op.name == "reshard":  # It may lead to a mesh with other axis types.
        parts = jax.tree.map(lambda x: typed_like(x, aval, rows=True), parts)
    return Rows(aval, *parts[:2], first.table, merged, zero, parts[2], cause)


def _union(sparse: Sequence[Rows]) -> Array:
    different = list({id(x.merge().ids): x.ids for x in sparse}.values())
    return different[0] if len(different) == 1 else _rows.distinct(jnp.concatenate(different))[0]


def _widens(old: Any, new: Any) -> bool:
    return jnp.issubdtype(old, jnp.floating) and new == _rows.at_least_float32(old, new)


def _with_recipes(scope: Scope, ops: list[RowOp], args: list[Value]) -> list[Value]:
    by_row = ops[0].by_row
    with_rows = [x for x, has_rows in zip(args, by_row, strict=True) if has_rows]
    arrays = [
        x.merge().todense() if isinstance(x, Rows) else x.array if has_rows else scope.dense(x)
        for x, has_rows in zip(args, by_row, strict=True)
    ]
    results = bind(scope.eqn, arrays)
    cause = _blame(scope, with_rows)
    table = next((x.table for x in with_rows if x.table and x.aval.size == results[0].size), None)
    table = table or next((x.table for x in with_rows if x.table), None)
    dense = [x for x in with_rows if isinstance(x, Dense)]
    if ops[0].name in IDENTITIES and dense and dense[0].stored:
        return [Dense(results[0], table, stored=True)]
    depth = 1 + max((x.depth for x in dense), default=0)
    mesh = jax.typeof(results[0]).sharding.mesh
    changes_mesh = ops[0].name == "reshard" and args[0].aval.sharding.mesh not in (mesh, NO_MESH)
    if depth > MAX_DEPTH or changes_mesh:
        return [Dense(result, table, cause=cause) for result in results]
    uniform = not ops[0].uses_ids and sum(x.uniform for x in dense) == len(with_rows)
    return [
        Dense(result, table, cause=cause, op=op, operands=args, uniform=uniform, depth=depth)
        for result, op in zip(results, ops, strict=True)
    ]


def _blame(scope: Scope, args: Sequence[Value]) -> Cause | None:
    gradients = [x for x in args if x.cause] or [x for x in args if isinstance(x, Rows)]
    if not gradients:
        return None
    cause = scope.blame(gradients[0], findings.MOVES_ZEROS)
    if gradients[0].cause or scope.eqn.primitive.name != "add_any":
        return cause
    # The sum is not to blame, but whatever gave its other term.
    assert cause
    source = scope.producers.get(scope.eqn.invars[1 - args.index(gradients[0])], scope.eqn)
    while source.primitive.name in MOVES | {"convert_element_type"}:
        if source.primitive.name == "broadcast_in_dim" or source.invars[0] not in scope.producers:
            break
        source = scope.producers[source.invars[0]]
    cause = scope.at(source).blame(gradients[0], findings.USED_WHOLE)
    return cause


def with_known_values(eqn: JaxprEqn, args: Sequence[Value], results: list[Any]) -> list[Value]:
    """Follows constants through the operations that lie between a literal and its use."""
    name = eqn.primitive.name
    if len(results) != 1 or not args or isinstance(args[0], Rows):
        return results
    result, known = results[0], args[0].known
    if name == "neg":
        result.negates, result.known = args[0], None if known is None else -known
    elif known is None:
        return results
    elif name == "convert_element_type" and jnp.issubdtype(result.aval.dtype, jnp.floating):
        result.known = as_stored(known, result.aval.dtype)
    elif name in IDENTITIES or name in ("broadcast_in_dim", "reshape", "squeeze", "slice"):
        result.known = known
    elif result.uniform and zero_rows(eqn, args, is_finite) == Zero.EXACT:
        result.known = 0
    return results


def as_stored(number: Any, dtype: Any) -> float | None:
    """The value that `number` has in `dtype`; None if that is not a real number, or not sure."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return float(number) if np.dtype(dtype).kind in "biu" else None
    with np.errstate(over="ignore"):
        stored = float(np.asarray(number).astype(dtype))
    return None if 0 < abs(stored) < jnp.finfo(dtype).tiny else stored  # It may be flushed to 0.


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
        if same and isinstance(rows, Rows) and _widens(table.aval.dtype, x.aval.dtype):
            signed = rows if x.op.name == "add" else replace(rows, values=-rows.values)
            return _in_place(scope, table, signed)
    return None


def _in_place(scope: Scope, table: Value, rows: Rows) -> list[Value] | None:
    fits = table.aval.shape == rows.aval.shape and is_sparse(rows) and not scope.backward
    if not (fits and isinstance(table, Dense) and table.stored):
        return None
    late = replace(rows, ids=scope.after_reads(table, rows.ids))
    result = _rows.add(spread_nan(jnp.asarray(table.array), late), late.ids, late.values)
    result = typed_like(result, scope.eqn.outvars[0].aval)
    return [Dense(result, table.table, stored=True, sum_of=(table, rows))]


def reduce(scope: Scope, x: Value) -> list[Value] | None:
    """A reduction across rows: of the listed rows, and of the fill if any row holds it."""
    eqn = scope.eqn
    if not isinstance(x, Rows) or 0 not in eqn.params["axes"]:
        return None
    name, dtype = eqn.primitive.name, x.aval.dtype
    if name in ("reduce_max", "reduce_min") and not jnp.issubdtype(dtype, jnp.floating):
        return None
    neutral = {"reduce_max": -np.inf, "reduce_min": np.inf, "reduce_and": True}.get(name, 0)
    params = {key: None if key.endswith("sharding") else p for key, p in eqn.params.items()}

    def total(keep: Array, rows: Array) -> Array:
        kept = jnp.where(_rows.along_rows(keep, rows), rows, jnp.asarray(neutral, rows.dtype))
        return eqn.primitive.bind(kept, **params)

    listed = x.merge().ids >= 0
    result = total(listed, x.values)
    if not (name == "reduce_sum" and x.zero == Zero.EXACT):
        others = x.aval.shape[0] - listed.sum(keepdims=True)
        rest = total(others > 0, x.fill_row())
        if name == "reduce_sum" and x.zero == Zero.NO:
            rest = (rest * others[0].astype(jnp.promote_types(dtype, jnp.int32))).astype(dtype)
        result = eqn.primitive.bind(
            jnp.stack(vary_alike((result, rest))), **params | {"axes": (0,)}
        )
    return [Dense(typed_like(result, eqn.outvars[0].aval))]
