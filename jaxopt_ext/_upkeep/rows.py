"""Changes an optimizer's state when rows of a table are added, dropped, reused or moved.

It works for any transformation. The old state is walked beside `tx.init(params)`, `RowState` tells
which leaves have a row for each row of a table, and new rows are taken from the fresh state. Under
`jit` that state is never built in full, since XLA computes only the rows that are read of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.nn.initializers import Initializer
from jax.tree_util import GetAttrKey, keystr
from jax.typing import ArrayLike

from jaxopt_ext._core import indexing, replicas
from jaxopt_ext._core.queues import CHUNK, over_chunks, queued
from jaxopt_ext._core.sharding import spec_of, vary_alike, with_automatic_sharding
from jaxopt_ext._core.trees import Path, PyTree, PyTreeDef, RowState, spread
from jaxopt_ext._engine.state import sampled
from jaxopt_ext._multi_steps import MultiStepsState
from jaxopt_ext._upkeep import arguments

ParamsAndState = tuple[optax.Params, optax.OptState]


def resize(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params
) -> optax.OptState:
    """Returns the state for `params`, whose tables have gained or lost rows at their ends.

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
    tables, rows = dict(jax.tree.leaves_with_path(params)), RowState(tx.init, params)

    def resized(path: Path, old: Array, fresh: Array) -> Array:
        if np.shape(old) == fresh.shape:
            return old
        if np.ndim(old) != fresh.ndim or np.shape(old)[1:] != fresh.shape[1:]:
            cure = "Only the number of rows, the first axis, may change."
            raise _wrong_shape(path, old, fresh, cure)
        if rows.table_of(path, fresh.shape) is None:
            raise _hidden(path)
        new = with_automatic_sharding(_overlaid, spec_of(fresh), fresh, old)
        return new if isinstance(new, jax.core.Tracer) else jax.device_put(new, fresh.sharding)

    def without_dropped(table: Path, ids: Array) -> Array:
        return jnp.where(ids < np.shape(tables[table])[0], ids, indexing.PADDING)

    state = _map_state(resized, without_dropped, rows, state, tx.init(params))
    return arguments.as_given(state, given)


@jax.jit
def _overlaid(fresh: Array, old: Array) -> Array:
    """Returns `fresh`, with its first rows replaced by those of `old`."""
    return jnp.concatenate([old[: len(fresh)].astype(fresh.dtype), fresh[len(old) :]])


def reset_rows(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params, ids: PyTree
) -> optax.OptState:
    """Returns the state with some rows as `tx.init` makes them, so that new items can use them.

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
    tables, rows = dict(jax.tree.leaves_with_path(params)), RowState(tx.init, params)
    chosen = arguments.ids_by_table(ids, params)

    def reset(path: Path, old: Array, fresh: Array) -> Array | _Write:
        if np.shape(old) != fresh.shape:
            raise _wrong_shape(path, old, fresh, "Call jx.resize first.")
        table = rows.table_of(path, fresh.shape)
        if table in chosen:
            old, own, fresh = vary_alike((jnp.asarray(old), chosen[table], fresh))
            return _Write(table, old, own, indexing.take(fresh, own))
        # A leaf that is large enough may hold the rows of a chosen table in some other layout.
        is_large = fresh.ndim and any(fresh.size >= len(tables[x]) for x in chosen)
        if is_large and rows.parameter_of(path, fresh.shape) in (None, *chosen):
            raise _hidden(path)
        return old

    def without_reset(table: Path, held: Array) -> Array:
        if table not in chosen:
            return held
        is_among = partial(jnp.isin, method="sort")
        is_reset = with_automatic_sharding(is_among, spec_of(held), held, chosen[table])
        return jnp.where(is_reset, indexing.PADDING, held)

    with sampled():
        initial = tx.init(params)
    state = _written(_map_state(reset, without_reset, rows, state, initial))
    return arguments.as_given(state, given)


@dataclass(frozen=True)
class _Write:
    """A write of `rows` to `array` at `ids` that is still to be made."""

    table: Path
    array: Array
    ids: Array
    rows: Array


def _written(state: optax.OptState) -> optax.OptState:
    """Makes the writes among the leaves of `state`.

    A fresh row may be computed from an array that is written, as an average's is from its table.
    XLA would then copy that array, so each write is ordered after the reads of its table's rows.
    """
    writes = [x for x in jax.tree.leaves(state) if isinstance(x, _Write)]
    rows = {id(x): lax.optimization_barrier(x.rows) for x in writes}

    # All writes of a table use one array of ids, so that the rewrite sees that they hit the same
    # rows, and can let the other rows go on lagging.
    ids = {x.table: x.ids for x in writes}
    for x in writes:
        ids[x.table] = indexing.after(ids[x.table], [rows[id(x)]])

    def write(x: Array | _Write) -> Array:
        if not isinstance(x, _Write):
            return x
        return indexing.put(*vary_alike((x.array, ids[x.table], rows[id(x)])))

    return jax.tree.map(write, state)


def renew_rows(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    ids: PyTree,
    init: PyTree,
    key: Array,
    axis_name: replicas.AxisName = None,
) -> tuple[optax.Params, optax.OptState]:
    """Draws new weights for some rows and resets their state, so nothing is left of their past.

    Call it between `vocab.assign` and the lookup. Under `jx.jit`, with the parameters and the
    state donated, it costs only the rows that are renewed.

    Args:
        tx: One of our optimizers, or any chain or wrapper that holds some.
        state: The state of `tx`, or the `opt_state` of an `nnx.Optimizer`.
        params: The parameters that it trains.
        ids: A prefix tree of `params`, as for `reset_rows`. Give each table of a vocabulary the
            `fresh` that `vocab.assign` returned, and other leaves None. Negative ids are padding.
        init: An initializer as in `jax.nn.initializers`, or a prefix tree of them. It is asked
            for a few rows at a time, so its scale must not depend on their number.
        key: A random key, new for each call, and the same on every replica.
        axis_name: As for `vocab.assign`. Each replica gathers the ids of all, and renews them all.

    Returns:
        The new `(params, state)`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table, zeros = jx.adam(0.1), jnp.ones(3), jax.nn.initializers.zeros
        >>> fresh, key = jnp.array([-1, 2]), jax.random.key(0)
        >>> jx.renew_rows(tx, tx.init(table), table, fresh, zeros, key)[0].tolist()
        [1.0, 1.0, 0.0]
    """
    arguments.check_params(params)
    given = params, state
    params, state = jax.tree.map(jnp.asarray, arguments.plain(given))
    tables = dict(jax.tree.leaves_with_path(params))
    chosen = arguments.ids_by_table(ids, params)
    if not chosen:
        return arguments.as_given((params, state), given)
    initializers = dict(zip(tables, spread(init, params, "init"), strict=True))
    # Most ids are padding, so the others are moved to the front and taken a chunk at a time.
    queues = [_queue(own, tables[path], axis_name) for path, own in chosen.items()]

    def renew_chunk(number: Array, chunks: list[Array], carry: ParamsAndState) -> ParamsAndState:
        params, state = carry
        rows = dict(zip(chosen, chunks, strict=True))
        subkeys = jax.random.split(jax.random.fold_in(key, number), len(chosen))
        keys = dict(zip(chosen, subkeys, strict=True))

        def drawn(path: Path, table: Array) -> Array:
            if path not in chosen:
                return table
            new = _draw(path, initializers[path], keys[path], table)
            return indexing.put(table, rows[path], new)

        params = jax.tree.map_with_path(drawn, params)
        by_table = jax.tree.map_with_path(lambda path, _: rows.get(path), params)
        return params, reset_rows(tx, state, params, by_table)

    return arguments.as_given(over_chunks(renew_chunk, queues, (params, state)), given)


def _queue(ids: Array, table: Array, axis_name: replicas.AxisName) -> Array:
    ids = replicas.gathered(ids, replicas.splitting_axes(ids, table, axis_name))
    return queued(ids, ids >= 0)


def _draw(path: Path, init: Initializer, key: Array, table: Array) -> Array:
    if not callable(init):
        raise TypeError(
            f"init for params{keystr(path)} is {init!r}. Pass a function of "
            "(key, shape, dtype), such as jax.nn.initializers.normal(0.01)."
        )
    return init(key, (CHUNK, *table.shape[1:]), table.dtype)


def move_shared_row(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    tables: PyTree,
    old_row: int,
    new_row: int,
    num_rows: int,
) -> ParamsAndState:
    """Lengthens the flagged `tables` and their state to at least `num_rows`, for `vocab.grow`.

    The rows before `old_row` stay. That row, which unknown keys share, is copied to all later ones.
    Any gradients that `multi_steps` holds for it go to only one of those copies, `new_row`.
    """
    given = params, state
    params, state = arguments.plain(given)
    entries = jax.tree.leaves_with_path(params)
    flags = spread(tables, params, "tables")
    sources = {}
    for (path, table), is_chosen in zip(entries, flags, strict=True):
        if is_chosen and np.shape(table)[:1] <= (old_row,):
            raise ValueError(
                f"params{keystr(path)} has shape {np.shape(table)}, but a table of "
                f"this vocabulary has over {old_row} rows. Pass tables, with False for that leaf."
            )
        if is_chosen:
            length = _evenly_split(max(num_rows, len(table)), jnp.asarray(table))
            sources[path] = np.minimum(np.arange(length, dtype=np.int32), old_row)
    rows = RowState(tx.init, params)

    def moved(path: Path, old: Array, fresh: Array) -> Array:
        table = rows.table_of(path, np.shape(old))
        if table in sources:
            return _taken(old, sources[table])
        if np.shape(old) != fresh.shape:
            raise _hidden(path)
        return old

    def renumbered(table: Path, ids: Array) -> Array:
        return jnp.where(ids == old_row, new_row, ids) if table in sources else ids

    params = jax.tree.map_with_path(
        lambda path, x: _taken(x, sources[path]) if path in sources else x, params
    )
    state = _map_state(moved, renumbered, rows, state, tx.init(params))
    return arguments.as_given((params, state), given)


def _evenly_split(length: int, table: Array) -> int:
    """Rounds a length up to a multiple of the number of devices that split the table's rows."""
    parts = len(table) // table.sharding.shard_shape(table.shape)[0]
    return math.ceil(length / parts) * parts


def _taken(table: ArrayLike, rows: np.ndarray) -> Array:
    """Returns `table[rows]`, with the sharding of `table`."""
    table = jnp.asarray(table)
    taken = with_automatic_sharding(lambda x: x[rows], spec_of(table), table)
    return jax.device_put(taken, table.sharding) if table.committed else taken


def _map_state(
    change: Callable[[Path, Array, Array], Array | _Write],
    renumber: Callable[[Path, Array], Array],
    rows: RowState,
    state: optax.OptState,
    initial: optax.OptState,
) -> optax.OptState:
    """Maps `change(path, old, fresh)` over the leaves of `state` and `initial`.

    The gradients that `multi_steps` holds for a table are stored by call, and not by row. So they
    stay where they are, and their ids go through `renumber(table, ids)`.
    """

    def new_ids(path: Path, ids: Array) -> Array:
        table = rows.parameter_of(path)
        if table is None:
            raise _hidden(path)
        return renumber(table, ids)

    def walk(prefix: Path, old: optax.OptState, fresh: optax.OptState) -> optax.OptState:
        def visit(path: Path, old: optax.OptState, fresh: optax.OptState) -> optax.OptState:
            path = prefix + path
            if not isinstance(old, MultiStepsState):
                return change(path, old, jnp.asarray(fresh))
            sums, inner = (*path, GetAttrKey("acc_grads")), (*path, GetAttrKey("inner_opt_state"))
            new = old.map_gradients(sums, walk, new_ids, fresh)
            inner_state = walk(inner, old.inner_opt_state, fresh.inner_opt_state)
            return new._replace(inner_opt_state=inner_state)

        return jax.tree.map_with_path(
            visit, old, fresh, is_leaf=lambda x: isinstance(x, MultiStepsState)
        )

    return walk((), _in_structure_of(initial, state), initial)


def _in_structure_of(initial: optax.OptState, state: optax.OptState) -> optax.OptState:
    """Returns the leaves of `state` in the structure of `initial`, which must have the same paths.

    The two may differ in static fields, such as the table's length in Equinox's `Embedding`.
    """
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


def _wrong_shape(path: Path, old: Array, fresh: Array, cure: str) -> ValueError:
    return ValueError(
        f"state{keystr(path)} has shape {np.shape(old)}, but these params need {fresh.shape}. "
        + cure
    )


def _hidden(path: Path) -> ValueError:
    return ValueError(
        f"The rows of state{keystr(path)} are not those of any parameter, as under "
        "optax.flatten. Call this on the optimizer inside that wrapper."
    )
