"""`settle` replaces the deferred arrays that `jx.jit` returns by plain ones."""

import jax
import optax

from jaxopt_ext._core.trees import PyTree, nodes_of_type
from jaxopt_ext._engine.catch_up import History, Ledger
from jaxopt_ext._sparsify.deferred.arrays import as_plain
from jaxopt_ext._upkeep import arguments


def settle(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    ids: PyTree = None,
    **extra_args: object,
) -> tuple[optax.Params, optax.OptState]:
    """Gives plain arrays with the same values. No result depends on calling it.

    `jx.jit` returns tables whose unused rows are computed when they are first read. This computes
    them now, in place, for a caller who chooses when that pass is paid, or who needs JAX's own
    type of array. With several processes, all of them have to call it.

    Args:
        tx: The transformation that made `state`.
        state: The state of `tx`, or the `opt_state` of an `nnx.Optimizer`.
        params: The parameters that it trains.
        ids: Release 0.4 settled only these rows, ahead of a lookup. A lookup is now always up to
            date, so a call with `ids` does nothing. Neither does a call under a trace.
        **extra_args: They are ignored.

    Returns:
        `(params, state)`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.sgd(0.5, weight_decay=1.0), jnp.ones(100)
        >>> step = jx.jit(lambda grad, state, table: jx.step(tx, grad, state, table))
        >>> table, state = step(jx.RowSparse([0], jnp.zeros(1), 100), tx.init(table), table)
        >>> table, state = jx.settle(tx, state, table)
        >>> type(table) is type(jnp.ones(1)), table[:2].tolist()
        (True, [0.5, 0.5])
    """
    arguments.check_params(params)
    given = params, state
    if any(nodes_of_type(given, kind) for kind in (History, Ledger)):
        raise ValueError("state is of an earlier format. Call jx.migrate(tx, state, params).")
    if ids is not None:
        return given
    return arguments.as_given(jax.tree.map(as_plain, arguments.plain(given)), given)
