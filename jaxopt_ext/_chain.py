"""`chain`, and what makes a stock Optax transformation accept `RowSparse` gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._engine.optimizer import FusedUpdate
from jaxopt_ext._engine.step import step
from jaxopt_ext._row_sparse import flat_rows, is_row_sparse, shaped_like
from jaxopt_ext._sparsify.api import accepting_rows


def chain(*transformations: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """As `optax.chain`, with the same state, but every member accepts `RowSparse` gradients.

    A member that needs a table's dense gradient gets it, with a warning.

    Args:
        *transformations: Any Optax transformations, in the order in which they act.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, optax, jaxopt_ext as jx
        >>> tx, table = jx.chain(optax.clip(1.0), jx.sgd(0.5)), jnp.ones(3)
        >>> grad = jx.RowSparse([1], jnp.array([9.0]), num_rows=3)
        >>> jx.step(tx, grad, tx.init(table), table)[0].tolist()
        [1.0, 0.5, 1.0]
    """
    whole = optax.chain(*transformations)

    def fused(
        grads: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: Any
    ) -> tuple[Any, Any]:
        *first, last = transformations
        head = optax.chain(optax.identity(), *first)
        grads, done = head.update(grads, (optax.EmptyState(), *state[:-1]), params, **extra_args)
        params, last_state = step(last, grads, state[-1], params, **extra_args)
        return params, (*done[1:], last_state)  # type: ignore[index]

    return optax.GradientTransformationExtraArgs(whole.init, RowsUpdate(whole.update, fused))


class RowsUpdate(FusedUpdate):
    """An `update` and its step, which are written for arrays, made to accept `RowSparse`."""

    def __init__(self, update: Callable[..., Any], step: Callable[..., Any] | None = None) -> None:
        def applied(
            grads: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: Any
        ) -> tuple[Any, Any]:
            updates, state = update(grads, state, params, **extra_args)
            return optax.apply_updates(params, updates), state

        self._update = _accepting_row_sparse(update)
        self._step = _accepting_row_sparse(step or applied)

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        **extra_args: Any,
    ) -> Any:
        return self._update(updates, state, params, **extra_args)

    def step(
        self, grads: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: Any
    ) -> tuple[Any, Any]:
        return self._step(grads, state, params, **extra_args)


def _accepting_row_sparse(fn: Callable[..., Any]) -> Callable[..., Any]:
    def named(
        grads: optax.Updates, state: optax.OptState, params: optax.Params, extra_args: Any
    ) -> Any:
        return fn(grads, state, params, **extra_args)

    sparse = accepting_rows(named)

    def like_gradient(grad: Any, update: Any) -> Any:
        if not (is_row_sparse(grad) and is_row_sparse(update)):
            return update
        ids, rows = flat_rows(update)
        if exceeds(grad.ids.size, ids.size):  # It had more ids than the table has rows.
            spare = [(0, grad.ids.size - ids.size)]
            ids = jnp.pad(ids, spare, constant_values=PADDING)
            rows = jnp.pad(rows, spare + [(0, 0)] * (rows.ndim - 1))
        return shaped_like(grad, ids, rows) if ids.size == grad.ids.size else update

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        **extra_args: Any,
    ) -> Any:
        if not any(map(is_row_sparse, jax.tree.leaves(updates, is_row_sparse))):
            return fn(updates, state, params, **extra_args)
        out, state = sparse(updates, state, params, extra_args)
        is_leaf = lambda x: x is None or is_row_sparse(x)
        dense = lambda x: x.todense() if is_row_sparse(x) else x
        out = jax.tree.map(like_gradient, updates, out, is_leaf=is_leaf)
        return out, jax.tree.map(dense, state, is_leaf=is_row_sparse)

    return update
