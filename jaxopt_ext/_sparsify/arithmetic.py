"""The rule for every operation that acts on each row alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext import _rows
from jaxopt_ext._mesh import typed_like
from jaxopt_ext._sparsify import findings
from jaxopt_ext._sparsify.constants import with_known_values
from jaxopt_ext._sparsify.findings import Cause
from jaxopt_ext._sparsify.row_wise import IDENTITIES, MOVES, is_finite, row_op, widens, zero_rows
from jaxopt_ext._sparsify.scope import Scope, bind
from jaxopt_ext._sparsify.values import Dense, RowOp, Rows, Value, Zero, is_float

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
        # In the backward pass a row that was not looked up stays zero, whatever its table holds.
        if zero == Zero.NO or not (scope.backward or _all_stay_zero(op, zero, tables)):
            return None
        carried = [x for x in sparse if x.zero < Zero.NO]
        zero = max(x.zero for x in carried) if carried else Zero.EXACT
        if zero:
            blank = jnp.zeros((1, *aval.shape[1:]), aval.dtype)
            fill = sum((x.fill_row().astype(aval.dtype) for x in carried), blank)

    first = sparse[0]
    widened = op.name == "convert_element_type" and widens(first.aval.dtype, aval.dtype)
    repeats_stay = len(sparse) == 1 and zero == Zero.EXACT and (op.name in MOVES or widened)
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


def _all_stay_zero(op: RowOp, zero: Zero, tables: list[Dense]) -> bool:
    """Whether the unlisted rows end up alike, although an operand differs between them."""
    if op.name == "mul":
        return is_finite(tables[0])
    return op.name != "div" and zero == Zero.EXACT


def _union(sparse: Sequence[Rows]) -> Array:
    different = list({id(x.merge().ids): x.ids for x in sparse}.values())
    return different[0] if len(different) == 1 else _rows.distinct(jnp.concatenate(different))[0]


def _with_recipes(scope: Scope, ops: list[RowOp], args: list[Value]) -> list[Value]:
    by_row = ops[0].by_row
    with_rows = [x for x, has_rows in zip(args, by_row, strict=True) if has_rows]
    arrays = [
        x.merge().todense() if isinstance(x, Rows) else x.array if has_rows else scope.dense(x)
        for x, has_rows in zip(args, by_row, strict=True)
    ]
    results = bind(scope.eqn, arrays)
    cause = _blame(scope, with_rows)
    floats = sorted(filter(is_float, with_rows), key=lambda x: -x.aval.size)
    table = next((x.table for x in floats if x.table), None)
    dense = [x for x in with_rows if isinstance(x, Dense)]
    if ops[0].name in IDENTITIES and dense and dense[0].stored:
        return [Dense(results[0], table, stored=True)]
    if table and scope.differentiated and (lost := _lost(scope, table, floats)):
        return [Dense(result, table, cause=cause, lost=lost) for result in results]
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


def _lost(scope: Scope, table: str, operands: list[Value]) -> Cause | None:
    """Mixed with an activation, a table is one too."""
    largest = [x for x in operands if x.aval.size == operands[0].aval.size]
    mixed = any(isinstance(x, Dense) and not (x.table or x.op) for x in largest)
    earlier = next((x.lost for x in largest if x.lost), None)
    return earlier or (scope.cause(table, findings.BEFORE_LOOKUP) if mixed else None)


def _blame(scope: Scope, args: Sequence[Value]) -> Cause | None:
    gradients = [x for x in args if x.cause] or [x for x in args if isinstance(x, Rows)]
    if not gradients:
        return None
    cause = scope.blame(gradients[0], findings.MOVES_ZEROS)
    if gradients[0].cause or scope.eqn.primitive.name != "add_any":
        return cause
    # The sum is not to blame, but whatever gave its other term.
    source = scope.producers.get(scope.eqn.invars[1 - args.index(gradients[0])], scope.eqn)
    while source.primitive.name in MOVES | {"convert_element_type"}:
        if source.primitive.name == "broadcast_in_dim" or source.invars[0] not in scope.producers:
            break
        source = scope.producers[source.invars[0]]
    return scope.at(source).blame(gradients[0], findings.USED_WHOLE)
