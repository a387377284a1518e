"""`renew_rows`: new weights and a fresh state for rows that change hands."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._core import indexing, replicas
from jaxopt_ext._core.queues import CHUNK, over_chunks, queued
from jaxopt_ext._core.trees import Path, spread
from jaxopt_ext._upkeep import arguments
from jaxopt_ext._upkeep.rows import reset_rows

# By the `id` of an array of ids that still lives, the rows of the table that it is meant for.
_expected_rows: dict[int, int] = {}


def expect_table_of(ids: Array, num_rows: int) -> None:
    """A plain array cannot say so, and `jit` would clip the shared row of a shorter table."""
    _expected_rows[id(ids)] = num_rows
    weakref.finalize(ids, _expected_rows.pop, id(ids), None)


def renew_rows(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    ids: Any,
    init: Any,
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
        ids: A prefix tree of `params`, as for `reset_rows`: mostly `fresh` for each table of a
            vocabulary, and None for the other leaves. Negative ids are padding.
        init: An initializer as in `jax.nn.initializers`, or a prefix tree of them. It is asked
            for a few rows at a time, so its scale must not depend on their number.
        key: A random key, new for each call, and the same on every replica.
        axis_name: As for `vocab.assign`: each replica renews the rows of all.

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
    _check_lengths(ids, tables)
    chosen = arguments.ids_by_table(ids, params)
    if not chosen:
        return arguments.as_given((params, state), given)
    initializers = dict(zip(tables, spread(init, params, "init"), strict=True))
    queues = [_queue(own, tables[path], axis_name) for path, own in chosen.items()]

    def renew_chunk(number: Array, chunks: list[Array], carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        rows = dict(zip(chosen, chunks, strict=True))
        keys = dict(
            zip(chosen, jax.random.split(jax.random.fold_in(key, number), len(chosen)), strict=True)
        )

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


def _draw(path: Path, init: Any, key: Array, table: Array) -> Array:
    if not callable(init):
        raise TypeError(
            f"init for params{jax.tree_util.keystr(path)} is {init!r}. Pass a function of "
            "(key, shape, dtype), such as jax.nn.initializers.normal(0.01)."
        )
    return init(key, (CHUNK, *table.shape[1:]), table.dtype)


def _check_lengths(ids: Any, tables: dict[Path, Array]) -> None:
    for prefix, own in jax.tree.leaves_with_path(arguments.plain(ids)):
        expected = _expected_rows.get(id(own))
        for path in arguments.paths_below(prefix, tables) if expected else ():
            table = tables[path]
            if table.shape[:1] != (expected,):
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has shape {table.shape}, but its "
                    f"vocabulary needs vocab.num_rows = {expected} rows. Make the table so long, "
                    "or give this leaf None in ids."
                )
