"""The single-pass step."""

from typing import Any

import chex
import optax

from jaxopt_ext._engine.optimizer import FusedUpdate


def step(
    tx: optax.GradientTransformation,
    grads: chex.ArrayTree,
    state: optax.OptState,
    params: chex.ArrayTree,
    **extra_args: Any,
) -> tuple[chex.ArrayTree, optax.OptState]:
    """Takes one step, as `tx.update` and `optax.apply_updates` would.

    For an optimizer of this package, or a `jx.chain` that ends in one, the update is never
    stored: each parameter is read and written once. Donate `params` and `state` to `jax.jit`
    to have them updated in place.

    Args:
        tx: Any Optax transformation.
        grads: The gradient of `params`, in which a table's may be a `RowSparse`.
        state: The state of `tx`.
        params: The parameters.
        **extra_args: Passed on to `tx.update`.

    Returns:
        The new `(params, state)`.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.sgd(0.5), jnp.ones(3)
        >>> grad = jx.RowSparse(jnp.array([1]), jnp.ones(1), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> table.tolist()
        [1.0, 0.5, 1.0]
    """
    if params is None:
        raise ValueError("params is None. Call jx.step(tx, grads, state, params).")
    if isinstance(tx.update, FusedUpdate):
        return tx.update.step(grads, state, params, **extra_args)
    updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), state
