"""The state of rows that come, go or move. Fresh rows are taken from `tx.init`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.sharding import spec_of, vary_alike, with_automatic_sharding
from jaxopt_ext._core.trees import Path, PyTree, PyTreeDef, RowState, nodes_of_type, owner, spread
from jaxopt_ext._engine.state import sampled
from jaxopt_ext._multi_steps import MultiStepsState
from jaxopt_ext._upkeep import arguments

# From a leaf's path, its old value and its fresh one, to its new value.
Renewal = Callable[[Path, Any, Any], Any]
# From a table's path and the ids that `multi_steps` holds for it, to their new numbers.
Renumbering = Callable[[Any, Array], Array]


def resize(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params
) -> optax.OptState:
    """The state for `params`, whose tables have gained or lost rows at their ends.

    Other rows keep their state, and new ones get that of `tx.init`.

    Args:
        tx: One of our optimizers, or any chain or wrapper that holds some.
        state: The state of `tx` for the old tables, or the `opt_state` of an `nnx.Optimizer`.
        params: The parameters, with the new tables.

    Returns:
        The new state.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx = jx.adagrad(0.1, initial_accumulator_value=0.5)
        >>> _, state = tx.update(jnp.ones(2), tx.init(jnp.ones(2)))
        >>> jx.resize(tx, state, jnp.ones(3)).sum_of_squares.tolist()
        [1.5, 1.5, 0.5]
    """
    arguments.check_params(params)
    given = state
    state, params = arguments.plain((state, params))
    shapes = {path: np.shape(x) for path, x in jax.tree.leaves_with_path(params)}
    rows = RowState(tx.init, params)

    def resized(path: Path, old: Any, fresh: Any) -> Any:
        if np.shape(old) == fresh.shape:
            return old
        if np.ndim(old) != fresh.ndim or np.shape(old)[1:] != fresh.shape[1:]:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} has shape {np.shape(old)}, but these params "
                f"need {fresh.shape}. Only the number of rows, the first axis, may change."
            )
        if rows.table_of(path, fresh.shape) is None:
            raise ValueError(_hidden(path))
        return _with_first_rows(fresh, old)

    def if_kept(table: Path, ids: Array) -> Array:
        return jnp.where(ids < shapes[table][0], ids, indexing.PADDING)

    return arguments.as_given(_renewed(tx, state, params, resized, if_kept), given)


def reset_rows(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params, ids: Any
) -> optax.OptState:
    """The state with some rows as `tx.init` gives them, for rows that are given to new items.

    Set their weights yourself, first. Under `jx.jit`, with the parameters and the state donated
    and returned, it costs only those rows.

    Args:
        tx: One of our optimizers, or any chain or wrapper that holds some.
        state: The state of `tx`, or the `opt_state` of an `nnx.Optimizer`.
        params: The parameters that it trains.
        ids: A prefix tree of `params`, with an array of ids for each table, and None for what
            stays as it is. Ids may repeat, and negative ones are padding. One beyond its table is
            an error; under `jit` it is ignored, and `checkify` reports it.

    Returns:
        The new state.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, params = jx.adagrad(0.1, initial_accumulator_value=0.5), {"items": jnp.ones(3)}
        >>> _, state = tx.update(params, tx.init(params))
        >>> state = jx.reset_rows(tx, state, params, {"items": jnp.array([2, -1])})
        >>> state.sum_of_squares["items"].tolist()
        [1.5, 1.5, 0.5]
    """
    arguments.check_params(params)
    given = state
    state, params = arguments.plain((state, params))
    tables, chosen = dict(jax.tree.leaves_with_path(params)), arguments.ids_by_table(ids, params)
    row_state = RowState(tx.init, params)

    def reset(path: Path, old: Any, fresh: Any) -> Any:
        if np.shape(old) != fresh.shape:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} has shape {np.shape(old)}, but these params "
                f"need {fresh.shape}. Call jx.resize first."
            )
        table = row_state.table_of(path, fresh.shape)
        parameter = owner(path, tables) if table is None else table
        if parameter is not None and parameter not in chosen:
            return old
        if table is None:
            if fresh.ndim and any(fresh.size >= len(tables[x]) for x in chosen):
                raise ValueError(_hidden(path))
            return old
        old, own, rows = vary_alike((jnp.asarray(old), chosen[table], fresh))
        return _Write(table, old, own, indexing.take(rows, own))

    def unless_reset(table: Path, held: Array) -> Array:
        is_reset = table in chosen and jnp.isin(held, chosen[table], method="sort")
        return jnp.where(is_reset, indexing.PADDING, held)

    with sampled():
        return arguments.as_given(_written(_renewed(tx, state, params, reset, unless_reset)), given)


@dataclass(frozen=True)
class _Write:
    table: Path
    array: Array
    ids: Array
    rows: Array


def _written(state: PyTree) -> Any:
    """A fresh row may be computed from the state, so no write comes before all are at hand."""
    writes = [x for x in jax.tree.leaves(state) if isinstance(x, _Write)]
    rows = {id(x): lax.optimization_barrier(x.rows) for x in writes}

    # One array of ids for each table shows the rewrite that its slots are reset in the same rows.
    ids = {x.table: x.ids for x in writes}
    for x in writes:
        ids[x.table] = indexing.after(ids[x.table], [rows[id(x)]])

    def write(x: Any) -> Any:
        if not isinstance(x, _Write):
            return x
        return indexing.put(*vary_alike((x.array, ids[x.table], rows[id(x)])))

    return jax.tree.map(write, state)


def moved_rows(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    tables: Any,
    old_length: int,
    sources: np.ndarray,
    heir: int,
) -> tuple[optax.Params, optax.OptState]:
    """With row `i` of the flagged `tables` taken from `sources[i]`.

    Several rows may be copies of the source of `heir`, which alone gets its held gradients.
    """
    given = params, state
    params, state = arguments.plain(given)
    entries = jax.tree.leaves_with_path(params)
    flags = spread(tables, params, "tables")
    chosen = {path: x for (path, x), flag in zip(entries, flags, strict=True) if flag}
    for path, table in chosen.items():
        if np.shape(table)[:1] != (old_length,):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has shape {np.shape(table)}, but a table of "
                f"this vocabulary has {old_length} rows. Pass tables, with False for that leaf."
            )
    targets = np.full(old_length, indexing.PADDING, np.int32)
    targets[sources] = np.arange(len(sources))
    targets[sources[heir]] = heir
    row_state = RowState(tx.init, params)

    def moved(path: Path, old: Any, fresh: Any) -> Any:
        if row_state.table_of(path, np.shape(old)) in chosen:
            return _taken(old, sources)
        if np.shape(old) != fresh.shape:
            raise ValueError(_hidden(path))
        return old

    def renumber(table: Path, ids: Array) -> Array:
        if table not in chosen:
            return ids
        return jnp.where(ids < 0, ids, indexing.take(jnp.asarray(targets), ids))

    params = jax.tree.map_with_path(lambda k, x: _taken(x, sources) if k in chosen else x, params)
    return arguments.as_given((params, _renewed(tx, state, params, moved, renumber)), given)


def _taken(table: ArrayLike, rows: np.ndarray) -> Array:
    """With the sharding of `table`."""
    table = jnp.asarray(table)
    taken = with_automatic_sharding(lambda x: x[rows], spec_of(table), table)
    return jax.device_put(taken, table.sharding) if table.committed else taken


def _hidden(path: Path) -> str:
    return (
        f"The rows of state{jax.tree_util.keystr(path)} are not those of any parameter, as under "
        "optax.flatten. Call this on the optimizer inside that wrapper."
    )


def _renewed(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    renew: Renewal,
    renumber: Renumbering,
) -> Any:
    tables, initial = dict(jax.tree.leaves_with_path(params)), tx.init(params)
    state = _in_structure_of(initial, state)

    def weeded(old: MultiStepsState, fresh: MultiStepsState) -> MultiStepsState:
        return old.renumbered(lambda path, ids: renumber(owner(path, tables), ids), room=fresh)

    state = map_nodes(weeded, MultiStepsState, state, initial)
    # Arrays whose first axis does not number a table's rows.
    others = [x for own in nodes_of_type(state, MultiStepsState) for x in own.held()]

    def renewed(path: Path, old: Any, fresh: Any) -> Any:
        return old if any(old is x for x in others) else renew(path, old, jnp.asarray(fresh))

    return jax.tree.map_with_path(renewed, state, initial)


def _in_structure_of(initial: Any, state: optax.OptState) -> Any:
    """A model may hold a table's length beside its leaves, as Equinox's `Embedding` does."""
    structure: PyTreeDef
    expected, structure = jax.tree.flatten_with_path(initial)
    found = dict(jax.tree.leaves_with_path(state))
    if type(state) is not type(initial) or list(found) != [path for path, _ in expected]:
        raise ValueError(
            "state differs in structure from tx.init(params). Pass the tx that made it, and "
            "params with the same leaves; convert one of another format with jx.migrate. "
            f"{jax.tree.structure(state)} is not {structure}"
        )
    return structure.unflatten(found.values())


def _with_first_rows(fresh: Array, old: Any) -> Array:
    """`fresh`, with its dtype and its sharding, but with the rows that `old` has too."""
    joined = with_automatic_sharding(_overlaid, spec_of(fresh), fresh, old)
    return joined if isinstance(joined, jax.core.Tracer) else jax.device_put(joined, fresh.sharding)


@jax.jit
def _overlaid(fresh: Array, old: Array) -> Array:
    return jnp.concatenate([old[: len(fresh)].astype(fresh.dtype), fresh[len(old) :]])


def map_nodes(fn: Any, kind: Any, tree: PyTree, other: Any) -> Any:
    """`tree` with `fn(node, other's)` for each named tuple of that kind, the inner ones first."""

    def visit(node: Any, others: Any) -> Any:
        if not isinstance(node, kind):
            return node
        return fn(kind(*map_nodes(fn, kind, tuple(node), tuple(others))), others)

    return jax.tree.map(visit, tree, other, is_leaf=lambda x: isinstance(x, kind))
