"""Stock Optax transformations that accept `RowSparse` gradients: `chain` and `lazy`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_ext import _trees
from jaxopt_ext._engine.optimizer import FusedUpdate
from jaxopt_ext._engine.step import step
from jaxopt_ext._row_sparse import flat_rows, is_row_sparse, shaped_like
from jaxopt_ext._rows import PADDING, exceeds
from jaxopt_ext._sparsify.listed import on_listed_rows_p
from jaxopt_ext._sparsify.transform import accepting_rows


def chain(*transformations: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """As `optax.chain`, with the same state, but every member accepts `RowSparse` gradients.

    A member that needs a table's dense gradient gets it, with a warning.
    """
    whole = optax.chain(*transformations)

    def fused(grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        *first, last = transformations
        head = optax.chain(optax.identity(), *first)
        grads, done = head.update(grads, (optax.EmptyState(), *state[:-1]), params, **extra_args)
        params, last_state = step(last, grads, state[-1], params, **extra_args)
        return params, (*done[1:], last_state)  # type: ignore[index]

    return optax.GradientTransformationExtraArgs(whole.init, RowsUpdate(whole.update, fused))


class RowsUpdate(FusedUpdate):
    """An `update` and its step, which are written for arrays, made to accept `RowSparse`."""

    def __init__(self, update: Callable[..., Any], step: Callable[..., Any]) -> None:
        self._update, self._step = _accepting_rows(update), _accepting_rows(step)

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        return self._update(updates, state, params, **extra_args)

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        return self._step(grads, state, params, **extra_args)


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an elementwise Optax optimizer, such as Lion or RMSProp, on the listed rows only.

    Other rows keep their weights and state. A dense gradient updates every row, and the state is
    that of `tx`. An optimizer that takes a norm over the table, such as LAMB, still reads all of
    it, and a warning says so. So does an accumulator, such as `optax.MultiSteps`, which would
    lose updates if it skipped rows.
    """
    inner = optax.with_extra_args_support(tx)

    def update(grads: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, new_state = inner.update(grads, state, params, **extra_args)
        structure: Any
        state_structure: Any
        entries, structure = jax.tree.flatten_with_path(grads)
        outputs = structure.flatten_up_to(updates)
        old = dict(jax.tree.leaves_with_path(state))
        new, state_structure = jax.tree.flatten_with_path(new_state)
        leaves = dict(new)
        owned: dict[Any, list[Any]] = {path: [] for path, _ in entries}
        for path in leaves:
            owner = _trees.owner(path, owned)
            if owner is not None and path in old:
                owned[owner].append(path)
        for i, (path, grad) in enumerate(entries):
            shape = jnp.shape(grad)
            paths = [p for p in owned[path] if jnp.shape(leaves[p]) == jnp.shape(old[p]) == shape]
            if shape:
                before = (jnp.asarray(old[p], leaves[p].dtype) for p in paths)
                outputs[i], *after = on_listed_rows_p.bind(
                    grad, outputs[i], *(leaves[p] for p in paths), *before
                )
                leaves.update(zip(paths, after, strict=True))
        return structure.unflatten(outputs), state_structure.unflatten(leaves.values())

    return optax.GradientTransformationExtraArgs(tx.init, _accepting_rows(update))


def _accepting_rows(fn: Callable[..., Any]) -> Callable[..., Any]:
    def named(grads: Any, state: Any, params: Any, extra_args: Any) -> Any:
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

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        if not any(map(is_row_sparse, jax.tree.leaves(updates, is_row_sparse))):
            return fn(updates, state, params, **extra_args)
        out, state = sparse(updates, state, params, extra_args)
        is_leaf = lambda x: x is None or is_row_sparse(x)
        dense = lambda x: x.todense() if is_row_sparse(x) else x
        out = jax.tree.map(like_gradient, updates, out, is_leaf=is_leaf)
        return out, jax.tree.map(dense, state, is_leaf=is_row_sparse)

    return update
