"""`chain`, and the adapter by which a stock Optax transformation takes `RowSparse` gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._engine.optimizer import FusedUpdate, step
from jaxopt_ext._row_sparse import RowSparse, flat_rows, is_row_sparse, shaped_like
from jaxopt_ext._sparsify.api import accepting_rows

Result = tuple[optax.Updates, optax.OptState]  # `step` gives the new parameters, not updates.


def chain(*transformations: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Works like `optax.chain`, with the same state, but accepts `RowSparse` gradients.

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

    def fused_step(
        grads: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: object
    ) -> Result:
        *first, last = transformations
        head = optax.chain(optax.identity(), *first)  # The identity keeps it from being empty.
        grads, done = head.update(grads, (optax.EmptyState(), *state[:-1]), params, **extra_args)
        params, last_state = step(last, grads, state[-1], params, **extra_args)
        return params, (*done[1:], last_state)

    return optax.GradientTransformationExtraArgs(whole.init, RowsUpdate(whole.update, fused_step))


class RowsUpdate(FusedUpdate):
    """Makes an `update` that is written for arrays accept `RowSparse`, by rewriting it.

    `step` is what `jx.step` calls. By default it is `update` and then `optax.apply_updates`.
    """

    def __init__(
        self, update: Callable[..., Result], step: Callable[..., Result] | None = None
    ) -> None:
        def applied(
            grads: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: object
        ) -> Result:
            updates, state = update(grads, state, params, **extra_args)
            return optax.apply_updates(params, updates), state

        self._update = _accepting_row_sparse(update)
        self._step = _accepting_row_sparse(step or applied)

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> Result:
        return self._update(updates, state, params, extra_args)

    def step(
        self,
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        **extra_args: object,
    ) -> Result:
        return self._step(grads, state, params, extra_args)


def _accepting_row_sparse(fn: Callable[..., Result]) -> Callable[..., Result]:
    # The rewrite's warnings name a table by these arguments, as in `grads['items']`.
    @accepting_rows
    def named(
        grads: optax.Updates, state: optax.OptState, params: optax.Params, extra_args: dict
    ) -> Result:
        return fn(grads, state, params, **extra_args)

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params, extra_args: dict
    ) -> Result:
        if not any(map(is_row_sparse, jax.tree.leaves(grads, is_row_sparse))):
            return fn(grads, state, params, **extra_args)
        out, state = named(grads, state, params, extra_args)
        out = jax.tree.map(
            _like_gradient, grads, out, is_leaf=lambda x: x is None or is_row_sparse(x)
        )
        return out, jax.tree.map(_dense, state, is_leaf=is_row_sparse)

    return update


def _like_gradient(grad: object, update: object) -> object:
    """Gives a sparse update the id shape of its gradient, unless the update has more ids."""
    if not (isinstance(grad, RowSparse) and isinstance(update, RowSparse)):
        return update
    ids, rows = flat_rows(update)
    if exceeds(grad.ids.size, ids.size):  # The gradient had more ids than the table has rows.
        spare = [(0, grad.ids.size - ids.size)]
        ids = jnp.pad(ids, spare, constant_values=PADDING)
        rows = jnp.pad(rows, spare + [(0, 0)] * (rows.ndim - 1))
    return shaped_like(grad, ids, rows) if ids.size == grad.ids.size else update


def _dense(x: object) -> object:
    return x.todense() if isinstance(x, RowSparse) else x
