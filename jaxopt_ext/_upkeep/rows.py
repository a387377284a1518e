"""Rows that come and go: `resize` and `reset_rows`. Both take fresh rows from `tx.init`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext import _rows, _trees
from jaxopt_ext._engine.catch_up import Ledger
from jaxopt_ext._engine.checks import row_shape
from jaxopt_ext._mesh import replicate, spec_of, vary_alike, with_automatic_sharding
from jaxopt_ext._multi_steps import MultiStepsState
from jaxopt_ext._row_sparse import checked_ids
from jaxopt_ext._trees import Path

# From a leaf's path, its old value and its fresh one, to its new value.
Renewal = Callable[[Path, Any, Any], Any]
# From a table's path and the ids that `multi_steps` holds for it, to those that must go.
Staleness = Callable[[Any, Array], Any]


def resize(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params
) -> optax.OptState:
    """The state for `params`, whose tables have gained or lost rows at their ends.

    Other rows keep their state, and new ones start fresh, as of now: they owe no weight decay.

    >>> import jax.numpy as jnp, jaxopt_ext as jx
    >>> tx = jx.adagrad(0.1, initial_accumulator_value=0.5)
    >>> _, state = tx.update(jnp.ones(2), tx.init(jnp.ones(2)))
    >>> jx.resize(tx, state, jnp.ones(3)).sum_of_squares.tolist()
    [1.5, 1.5, 0.5]
    """
    shapes = {path: np.shape(x) for path, x in jax.tree.leaves_with_path(params)}

    def resized(path: Path, old: Any, fresh: Any) -> Any:
        if np.shape(old) == fresh.shape:
            return old
        if np.ndim(old) != fresh.ndim or np.shape(old)[1:] != fresh.shape[1:]:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} has shape {np.shape(old)}, but these params "
                f"need {fresh.shape}. Only the number of rows, the first axis, may change."
            )
        if not any(fresh.shape in (shape, row_shape(shape)) for shape in shapes.values()):
            raise ValueError(_hidden(path))
        return _with_first_rows(fresh, old)

    def is_gone(table: Path, ids: Array) -> Array:
        return ids >= shapes[table][0]

    return _renewed(tx, state, params, resized, is_gone)


def reset_rows(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params, ids: Any
) -> optax.OptState:
    """The state with some rows fresh, as of now, for rows that are given to new items.

    Under `jax.jit`, with the state donated, it costs only those rows. Set their weights yourself.

    >>> import jax.numpy as jnp, jaxopt_ext as jx
    >>> tx, params = jx.adagrad(0.1, initial_accumulator_value=0.5), {"items": jnp.ones(3)}
    >>> _, state = tx.update(params, tx.init(params))
    >>> state = jx.reset_rows(tx, state, params, {"items": jnp.array([2, -1])})
    >>> state.sum_of_squares["items"].tolist()
    [1.5, 1.5, 0.5]

    Args:
        tx: One of our optimizers, or any chain or wrapper that holds some.
        state: The state of `tx`.
        params: The parameters that it trains.
        ids: A prefix tree of `params`, with an array of ids for each table, and None for what
            stays as it is. Ids may repeat, and negative ones are padding. One beyond its table is
            an error; under `jit` it is ignored, and `checkify` reports it.
    """
    given = _trees.spread(ids, params, "ids, with an array and not a list for each table,")
    tables = dict(jax.tree.leaves_with_path(params))
    chosen = {
        path: _checked(path, table, own)
        for (path, table), own in zip(tables.items(), given, strict=True)
        if own is not None
    }

    def reset(path: Path, old: Any, fresh: Any) -> Any:
        if np.shape(old) != fresh.shape:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} has shape {np.shape(old)}, but these params "
                f"need {fresh.shape}. Call jx.resize first."
            )
        table = _trees.owner(path, tables)
        if table is not None and table not in chosen:
            return old
        shape = () if table is None else np.shape(tables[table])
        if table is None or fresh.shape not in (shape, row_shape(shape)):
            if fresh.ndim and any(fresh.size >= len(tables[x]) for x in chosen):
                raise ValueError(_hidden(path))
            return old
        old, own, rows = vary_alike((jnp.asarray(old), chosen[table], fresh))
        return _rows.put(old, own, _rows.take(rows, own))

    def is_reset(table: Path, held: Array) -> Any:
        return table in chosen and jnp.isin(held, chosen[table], method="sort")

    return _renewed(tx, state, params, reset, is_reset)


def _checked(path: Path, table: Any, ids: Any) -> Array:
    if np.ndim(table) == 0:
        raise ValueError(
            f"params{jax.tree_util.keystr(path)} is a scalar, and has no rows. Give it None in ids."
        )
    return replicate(checked_ids(ids, len(table))).reshape(-1)


def _hidden(path: Path) -> str:
    return (
        f"The rows of state{jax.tree_util.keystr(path)} are not those of any parameter, as under "
        "optax.flatten or lookahead. Call this on the optimizer inside that wrapper."
    )


def _renewed(tx: Any, state: Any, params: Any, renew: Renewal, is_stale: Staleness) -> Any:
    if params is None:
        raise ValueError("params is None. Pass the parameters that tx trains.")
    tables, initial = dict(jax.tree.leaves_with_path(params)), tx.init(params)
    state = _in_structure_of(initial, state)

    def weeded(old: MultiStepsState, fresh: MultiStepsState) -> MultiStepsState:
        return old.without(lambda path, ids: is_stale(_trees.owner(path, tables), ids), room=fresh)

    state = _trees.map_nodes(weeded, MultiStepsState, state, initial)
    fresh = _trees.map_nodes(_as_of, Ledger, initial, state)
    # Arrays whose first axis does not number a table's rows.
    others = [x for own in _trees.nodes_of_type(state, MultiStepsState) for x in own.held()]
    others += [ledger.log_decay for ledger in _trees.nodes_of_type(state, Ledger)]

    def renewed(path: Path, old: Any, fresh: Any) -> Any:
        return old if any(old is x for x in others) else renew(path, old, jnp.asarray(fresh))

    return jax.tree.map_with_path(renewed, state, fresh)


def _in_structure_of(initial: Any, state: Any) -> Any:
    """A model may hold a table's length beside its leaves, as Equinox's `Embedding` does."""
    structure: Any
    expected, structure = jax.tree.flatten_with_path(initial)
    found = dict(jax.tree.leaves_with_path(state))
    if type(state) is not type(initial) or list(found) != [path for path, _ in expected]:
        raise ValueError(
            "state differs in structure from tx.init(params). Pass the tx that made it, and "
            f"params with the same leaves. {jax.tree.structure(state)} is not {structure}"
        )
    return structure.unflatten(found.values())


def _as_of(fresh: Ledger, now: Ledger) -> Ledger:
    """With rows that have missed nothing."""
    high, low = jnp.asarray(now.log_decay)
    return fresh._replace(
        seen_at=jax.tree.map(lambda zeros: zeros + now.clock, fresh.seen_at),
        decay_high=jax.tree.map(lambda zeros: zeros + high, fresh.decay_high),
        decay_low=jax.tree.map(lambda zeros: zeros + low, fresh.decay_low),
    )


def _with_first_rows(fresh: Array, old: Any) -> Array:
    """`fresh`, with its dtype and its sharding, but with the rows that `old` has too."""
    joined = with_automatic_sharding(_overlaid, spec_of(fresh), fresh, old)
    return joined if isinstance(joined, jax.core.Tracer) else jax.device_put(joined, fresh.sharding)


@jax.jit
def _overlaid(fresh: Array, old: Array) -> Array:
    return jnp.concatenate([old[: len(fresh)].astype(fresh.dtype), fresh[len(old) :]])
