"""Rules for a lookup, and for its gradient, which is where rows begin."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxopt_ext._mesh import replicate, typed_like, vary_alike
from jaxopt_ext._rows import PADDING
from jaxopt_ext._sparsify import findings
from jaxopt_ext._sparsify.findings import Cause
from jaxopt_ext._sparsify.scope import Lookup, Scope, bind
from jaxopt_ext._sparsify.values import Dense, Rows, Value

Mode = lax.GatherScatterMode


def looked_up_lengths(eqns: Iterable[JaxprEqn]) -> set[int]:
    """The lengths of the arrays that may be tables, and of their gradients under `vmap`."""
    lookups = (e for e in eqns if _reads_rows(e) or _reads_vectors(e) or _scatters_vectors(e))
    return {_shape(eqn, 0)[0] for eqn in lookups}


def gather(scope: Scope, table: Value, indices: Value) -> list[Value] | None:
    eqn = scope.eqn
    if not _reads_rows(eqn):
        if _reads_vectors(eqn):
            _remember(scope, table, None)
        return None
    _remember(scope, table, indices.aval.shape)
    if not _has_recipe(table):
        return _read_as_written(scope, table, indices)
    index = replicate(scope.dense(indices))
    column = eqn.params["dimension_numbers"].start_index_map.index(0)
    clips = eqn.params["mode"] != Mode.FILL_OR_DROP
    ids = _valid_ids(index[..., column], table.aval.shape[0], clips)
    rows = scope.rows(table, ids.reshape(-1))
    (result,) = bind(eqn, vary_alike((rows, _renumbered(index, column, ids))))
    return [scope.describe(typed_like(result, eqn.outvars[0].aval), ())]


def dynamic_slice(scope: Scope, table: Value, *starts: Value) -> list[Value] | None:
    if not _reads_rows(scope.eqn):
        return None
    _remember(scope, table, ())
    if not _has_recipe(table):
        return _read_as_written(scope, table, *starts)
    first, *others = map(scope.dense, starts)
    row = scope.rows(table, _valid_ids(first, table.aval.shape[0], clips=True).reshape(1))
    return [Dense(bind(scope.eqn, vary_alike((row, jnp.zeros_like(first), *others)))[0])]


def scatter_add(scope: Scope, base: Value, indices: Value, updates: Value) -> list[Value] | None:
    eqn, shape = scope.eqn, base.aval.shape
    if not scope.backward or base.known != 0:
        return None
    table = _recall(scope, shape, indices.aval.shape) if _writes_rows(eqn) else None
    if table is None:
        return None if _writes_rows(eqn) else _not_by_rows(scope, [base, indices, updates])
    dims = eqn.params["dimension_numbers"]
    index, values = replicate((scope.dense(indices), scope.dense(updates)))
    column = dims.scatter_dims_to_operand_dims.index(0)
    clips = eqn.params["mode"] == Mode.CLIP
    ids = _valid_ids(index[..., column], shape[0], clips)
    rows_shape = (ids.size, *shape[1:])
    if values.size == math.prod(rows_shape) and (clips or index.shape[-1] == 1):
        window = dims.update_window_dims
        values = jnp.moveaxis(values, window, range(-len(window), 0)).reshape(rows_shape)
    else:  # Parts of rows: the same scatter, into one fresh row for each id.
        blank = jnp.zeros(rows_shape, values.dtype)
        blank, index, values = vary_alike((blank, _renumbered(index, column, ids), values))
        values = lax.scatter_add(blank, index, values, dims, mode=eqn.params["mode"])
    return [Rows(eqn.outvars[0].aval, ids.reshape(-1), values, table)]


def dynamic_update_slice(scope: Scope, base: Value, row: Value, *at: Value) -> list[Value] | None:
    shape = base.aval.shape
    if not scope.backward or base.known != 0 or row.aval.shape[:1] != (1,):
        return None
    if (table := _recall(scope, shape, ())) is None:
        return None
    first, *others = map(scope.dense, at)
    blank = jnp.zeros((1, *shape[1:]), base.aval.dtype)
    operands = (blank, scope.dense(row), jnp.zeros_like(first), *others)
    ids = _valid_ids(first, shape[0], clips=True).reshape(1)
    return [Rows(scope.eqn.outvars[0].aval, ids, bind(scope.eqn, vary_alike(operands))[0], table)]


def _has_recipe(table: Value) -> bool:
    return isinstance(table, Rows) or bool(table.op and table.table)


def _read_as_written(scope: Scope, table: Value, *indices: Value) -> list[Value]:
    (result,) = bind(scope.eqn, [scope.dense(x) for x in (table, *indices)])
    return [scope.describe(scope.read(table, result), ())]


def _remember(scope: Scope, table: Value, index_shape: tuple[int, ...] | None) -> None:
    scope.lookups.setdefault(table.aval.shape, []).append(
        Lookup(table.table, index_shape, scope.line)
    )
    if table.table and index_shape is not None:
        scope.findings.rewritten |= _has_recipe(table)
        scope.findings.shapes.setdefault(table.table, _origin(table).aval.shape)


def _origin(x: Value) -> Value:
    sources = x.operands if isinstance(x, Dense) else ()
    return next((_origin(source) for source in sources if source.table == x.table), x)


def _recall(scope: Scope, shape: tuple[int, ...], index_shape: tuple[int, ...]) -> str | None:
    """The table whose lookup this is the gradient of. Gradients come in the reverse order."""
    pending, line = scope.lookups.get(shape, []), scope.line
    if not pending:
        return None
    likeness = lambda i: (pending[i].index_shape == index_shape, pending[i].line == line, i)
    found = pending[position := max(range(len(pending)), key=likeness)]
    if sum(x.index_shape == found.index_shape for x in pending) > 1:
        del pending[position]  # The last of its kind stays, for a second gradient of one lookup.
    if found.table:
        scope.findings.sparse.add(found.table)
        scope.findings.rewritten = True
    return found.table


def _not_by_rows(scope: Scope, args: list[Value]) -> list[Value] | None:
    shape = args[0].aval.shape
    pending = scope.lookups.get(shape) or scope.lookups.get(shape[1:])
    if not pending or not (table := pending[-1].table) or not _scatters_vectors(scope.eqn):
        return None
    scope.findings.shapes.setdefault(table, shape)
    cause = Cause(table, "a lookup", scope.line, findings.NOT_BY_ROWS)
    return [Dense(bind(scope.eqn, [scope.dense(x) for x in args])[0], cause=cause)]


def _valid_ids(ids: Array, length: int, clips: bool) -> Array:
    ids = jnp.asarray(ids)
    last = min(length - 1, jnp.iinfo(ids.dtype).max)
    clipped = jnp.clip(ids, 0, last)
    as_int32 = clipped.astype(jnp.int32)
    return as_int32 if clips else jnp.where(ids == clipped, as_int32, PADDING)


def _renumbered(index: Array, column: int, ids: Array) -> Array:
    """`index`, pointing into the array that has one row for each id in turn."""
    positions = jnp.where(
        ids < 0, PADDING, jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
    )
    is_column = jnp.arange(index.shape[-1]) == column
    return jnp.where(is_column, positions[..., None], index.astype(jnp.int32))


def _shape(eqn: JaxprEqn, operand: int) -> tuple[int, ...]:
    return getattr(eqn.invars[operand].aval, "shape", ())


def _reads_rows(eqn: JaxprEqn) -> bool:
    """Whether each index picks from one row, of an array of floats."""
    if eqn.primitive.name not in ("gather", "dynamic_slice") or not _shape(eqn, 0):
        return False
    aval: jax.core.ShapedArray = eqn.outvars[0].aval  # type: ignore[assignment]
    dims = eqn.params.get("dimension_numbers")
    by_row = dims is None or (0 in dims.start_index_map and not dims.operand_batching_dims)
    floats = jnp.issubdtype(aval.dtype, jnp.floating) and aval.size > 0
    return by_row and floats and eqn.params["slice_sizes"][0] == 1


def _writes_rows(eqn: JaxprEqn) -> bool:
    dims = eqn.params["dimension_numbers"]
    if 0 not in dims.scatter_dims_to_operand_dims or dims.operand_batching_dims:
        return False
    return 0 in dims.inserted_window_dims or _shape(eqn, 2)[dims.update_window_dims[0]] == 1


def _reads_vectors(eqn: JaxprEqn) -> bool:
    """Whether each index picks several elements, as in a lookup and not in a loss."""
    return eqn.primitive.name == "gather" and math.prod(eqn.params["slice_sizes"]) > 1


def _scatters_vectors(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "scatter-add":
        return False
    return any(
        _shape(eqn, 2)[axis] > 1 for axis in eqn.params["dimension_numbers"].update_window_dims
    )
