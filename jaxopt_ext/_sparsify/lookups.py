"""Rules for a lookup, and for its gradient, which is where rows begin."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxopt_ext._mesh import replicate, typed_like, vary_alike
from jaxopt_ext._rows import PADDING
from jaxopt_ext._sparsify import findings
from jaxopt_ext._sparsify.findings import Cause
from jaxopt_ext._sparsify.scope import Lookup, Scope, bind
from jaxopt_ext._sparsify.values import Dense, Rows, Value, is_float

Mode = lax.GatherScatterMode


def looked_up_lengths(eqns: Iterable[JaxprEqn]) -> set[int]:
    """The lengths of the arrays that may be tables, and of their gradients under `vmap`."""
    lookups = (e for e in eqns if _reads_rows(e) or _reads_vectors(e) or _scatters_vectors(e))
    return {_shape(eqn, 0)[0] for eqn in lookups}


def gather(scope: Scope, table: Value, indices: Value) -> list[Value] | None:
    eqn = scope.eqn
    if _reads_rows(eqn) or _reads_vectors(eqn):
        _remember(scope, table, indices)
    if not _reads_rows(eqn):
        return [scope.describe(bind(eqn, [scope.dense(table), scope.dense(indices)])[0], ())]
    if not _has_recipe(table) or _is_wasteful(table, indices, eqn.outvars[0]):
        return _read_as_written(scope, table, indices)
    scope.findings.rewritten |= _reads_vectors(eqn)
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
    _remember(scope, table, starts[0])
    if not _has_recipe(table):
        return _read_as_written(scope, table, *starts)
    first, *others = map(scope.dense, starts)
    row = scope.rows(table, _valid_ids(first, table.aval.shape[0], clips=True).reshape(1))
    return [Dense(bind(scope.eqn, vary_alike((row, jnp.zeros_like(first), *others)))[0])]


def scatter_add(scope: Scope, base: Value, indices: Value, updates: Value) -> list[Value] | None:
    eqn, shape = scope.eqn, base.aval.shape
    if not scope.backward or base.known != 0:
        return None
    lookup = _recall(scope, shape, indices)
    if lookup is None or lookup.table is None:
        return None
    by_rows = _writes_rows(eqn) and not _is_wasteful(base, indices, updates)
    if lookup.lost or not by_rows:
        # Single elements of an activation are what a loss picks, and concern no table.
        picks_elements = len(shape) > 1 and not _scatters_vectors(eqn)
        cause = lookup.lost or Cause(lookup.table, "a lookup", scope.line, findings.NOT_BY_ROWS)
        (result,) = bind(eqn, [scope.dense(x) for x in (base, indices, updates)])
        return [Dense(result, cause=None if lookup.lost and picks_elements else cause)]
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
    return _gradient(scope, ids.reshape(-1), values, lookup.table)


def dynamic_update_slice(scope: Scope, base: Value, row: Value, *at: Value) -> list[Value] | None:
    shape = base.aval.shape
    if not scope.backward or base.known != 0 or row.aval.shape[:1] != (1,):
        return None
    lookup = _recall(scope, shape, at[0])
    if lookup is None or lookup.table is None or lookup.lost:
        return None
    first, *others = map(scope.dense, at)
    blank = jnp.zeros((1, *shape[1:]), base.aval.dtype)
    operands = (blank, scope.dense(row), jnp.zeros_like(first), *others)
    ids = _valid_ids(first, shape[0], clips=True).reshape(1)
    return _gradient(scope, ids, bind(scope.eqn, vary_alike(operands))[0], lookup.table)


def _has_recipe(table: Value) -> bool:
    return isinstance(table, Rows) or bool(table.op and table.table)


def _read_as_written(scope: Scope, table: Value, *indices: Value) -> list[Value]:
    (result,) = bind(scope.eqn, [scope.dense(x) for x in (table, *indices)])
    return [scope.describe(scope.read(table, result), ())]


def _gradient(scope: Scope, ids: Array, values: Array, table: str) -> list[Value]:
    scope.findings.sparse.add(table)
    scope.findings.rewritten = True
    return [Rows(scope.eqn.outvars[0].aval, ids, values, table)]


def _is_wasteful(table: Any, indices: Any, picked: Any) -> bool:
    """Whether it picks such small parts of rows that the whole rows would outweigh the table."""
    as_rows = math.prod(indices.aval.shape[:-1]) * math.prod(table.aval.shape[1:])
    return as_rows > max(table.aval.size, 16 * picked.aval.size)


def _remember(scope: Scope, table: Value, index: Value) -> None:
    lookup = Lookup(table.table, table.lost, index, scope.line)
    scope.lookups.setdefault(table.aval.shape, []).append(lookup)
    if table.table and is_float(table) and (not table.lost or _reads_vectors(scope.eqn)):
        scope.findings.shapes.setdefault(table.table, _origin(table).aval.shape)


def _origin(x: Value) -> Value:
    sources = x.operands if isinstance(x, Dense) else ()
    return next((_origin(source) for source in sources if source.table == x.table), x)


def _recall(scope: Scope, shape: tuple[int, ...], index: Value) -> Lookup | None:
    """The lookup that this is the gradient of, which `vmap` may have given a leading axis."""
    pending, line = scope.lookups.get(shape) or scope.lookups.get(shape[1:]), scope.line
    if not pending:
        return None
    same_ids = lambda x: x.ids.aval.shape == index.aval.shape

    def likeness(position: int) -> tuple[int, ...]:  # Gradients come in the reverse order.
        x = pending[position]
        return x.ids is index, same_ids(x), bool(x.table), x.line == line, position

    found = pending[position := max(range(len(pending)), key=likeness)]
    if sum(same_ids(x) and bool(x.table) for x in pending) > 1:
        del pending[position]  # The last of its kind stays, for a second gradient of one lookup.
    return found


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
