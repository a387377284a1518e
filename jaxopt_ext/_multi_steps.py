"""Accumulating gradients across calls, as rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxopt_ext._chain import RowsUpdate
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._core.trees import Path, PyTreeDef, called_if_function, spread
from jaxopt_ext._engine.checks import check_real, check_state_type, cure_for_shapes, leaves_like
from jaxopt_ext._sparsify.primitives.held import hold


class MultiStepsState(NamedTuple):
    mini_step: Array  # The calls since the last step.
    gradient_step: Array  # The steps taken.
    inner_opt_state: optax.OptState
    # Of the gradients over `every_k`: a dense leaf's sum, or a table's rows, call after call.
    acc_grads: optax.Updates
    # For each leaf of `acc_grads` in order, its ids `[every_k, max_ids]`, or None if it is dense.
    ids: tuple[Array | None, ...]

    def accumulated(self, grads: optax.Updates, every_k: int) -> tuple[Any, MultiStepsState]:
        """The mean, which is whole on the last call of a step, and the state that holds `grads`."""
        structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(grads)
        if not entries:
            return grads, self
        held = leaves_like(structure, self.acc_grads, "state.acc_grads")
        means, all_ids, sums = [], [], []
        for (path, grad), ids, so_far in zip(entries, self.ids, held, strict=True):
            name = f"grads{jax.tree_util.keystr(path)}"
            _check_fits(name, grad, ids, so_far, every_k)
            share = jnp.asarray(grad).astype(so_far.dtype) / every_k
            if ids is None:
                share = mark(share, Note.DENSE_SUM)
                total = so_far + share
                mean = so_far = jnp.where(self.mini_step == 0, share, total)
            else:
                mean, ids, so_far = hold(share, ids, so_far, self.mini_step, name)
            means.append(mean)
            all_ids.append(ids)
            sums.append(so_far)
        state = self._replace(acc_grads=structure.unflatten(sums), ids=tuple(all_ids))
        return structure.unflatten(means), state

    def held(self) -> list[Array]:
        """The tables' ids and rows."""
        pairs = zip(self.ids, jax.tree.leaves(self.acc_grads), strict=True)
        return [x for ids, rows in pairs if ids is not None for x in (ids, rows)]

    def renumbered(
        self, new_ids: Callable[[Path, Array], Array], room: MultiStepsState
    ) -> MultiStepsState:
        """With other ids, or padding, for each table, and with no less room than `room`."""
        structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(self.acc_grads)
        leaves, all_ids = [], []
        for (path, rows), ids, other in zip(entries, self.ids, room.ids, strict=True):
            if ids is not None and other is not None:
                ids, rows = _widened(new_ids(path, ids), rows, other.shape[1])
            leaves.append(rows)
            all_ids.append(ids)
        return self._replace(acc_grads=structure.unflatten(leaves), ids=tuple(all_ids))


def multi_steps(
    tx: optax.GradientTransformation, every_k: int, max_ids: Any
) -> optax.GradientTransformationExtraArgs:
    """As `optax.MultiSteps`, but it holds a table's gradients as rows, and costs only those.

    Every `every_k`th call gives `tx` the mean of the gradients since its last step, in which a
    row is listed if any of them lists it. The other calls give updates of zero. The gradients
    come from `jx.jit`, or as `RowSparse`.

    Args:
        tx: Any transformation.
        every_k: The number of calls that make one step.
        max_ids: A prefix tree of the parameters, or a function that gives one. For a table it has
            the most ids that one call may list, repeats and padding included; more is an error
            when the step is traced. For a dense leaf it has None.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.multi_steps(jx.sgd(1.0), every_k=2, max_ids=1), jnp.ones(3)
        >>> state = tx.init(table)
        >>> for row in (0, 2):
        ...     table, state = jx.step(tx, jx.RowSparse([row], jnp.ones(1), 3), state, table)
        ...     print(table.tolist())
        [1.0, 1.0, 1.0]
        [0.5, 1.0, 0.5]
    """
    every_k = _count("every_k", every_k)
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> MultiStepsState:
        structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(params)
        counter = lambda: jnp.zeros((), jnp.int32)
        if not entries:
            one_leaf: Any = counter()  # So `optax.tree.map_params` takes all ids for one number.
            return MultiStepsState(counter(), counter(), inner.init(params), params, one_leaf)
        limits = spread(called_if_function(max_ids, params), params, "max_ids")
        empty = [_empty(*entry, every_k, n) for entry, n in zip(entries, limits, strict=True)]
        ids, sums = zip(*empty, strict=True)
        return MultiStepsState(
            counter(), counter(), inner.init(params), structure.unflatten(sums), ids
        )

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        check_state_type("multi_steps", state, MultiStepsState)
        means, state = state.accumulated(grads, every_k)
        is_due = state.mini_step == every_k - 1

        def take_step() -> tuple[Any, Any]:
            given = optax.tree.cast_like(means, grads)
            updates, new = inner.update(given, state.inner_opt_state, params, **extra_args)
            return updates, optax.tree.cast_like(new, state.inner_opt_state)

        def wait() -> tuple[Any, Any]:
            updates, _ = jax.eval_shape(take_step)
            return optax.tree.zeros_like(updates), state.inner_opt_state

        updates, inner_state = lax.cond(is_due, take_step, wait)
        steps = jnp.where(is_due, optax.safe_increment(state.gradient_step), state.gradient_step)
        turn = jnp.where(is_due, 0, state.mini_step + 1)
        return updates, state._replace(
            mini_step=turn, gradient_step=steps, inner_opt_state=inner_state
        )

    return optax.GradientTransformationExtraArgs(init, RowsUpdate(update))


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(
            f"{name} must be a Python integer of 1 or more, since it sets the size of the state, "
            f"not {value!r}."
        )
    return int(value)


def _empty(path: Path, param: Any, every_k: int, limit: Any) -> tuple[Array | None, Array]:
    """The ids and the sums of one leaf."""
    name = jax.tree_util.keystr(path)
    check_real(f"params{name}", param)
    dtype = at_least_float32(jnp.result_type(param))
    if limit is None:
        return None, jnp.zeros_like(param, dtype)
    limit = _count(f"max_ids{name}", limit)
    if np.ndim(param) == 0:
        raise ValueError(f"params{name} is a scalar, and has no rows. Give it None in max_ids.")
    rows = jnp.zeros((every_k * limit, *np.shape(param)[1:]), dtype)
    return jnp.full((every_k, limit), PADDING, jnp.int32), rows


def _check_fits(name: str, grad: Any, ids: Array | None, held: Any, every_k: int) -> None:
    if ids is not None and len(ids) != every_k:
        raise ValueError(
            f"every_k is {every_k}, but the state was made for {len(ids)}. Change it when "
            "state.mini_step is 0: make a new state with init, and give it the old gradient_step "
            "and inner_opt_state."
        )
    first_axis = 0 if ids is None else 1
    if np.shape(grad)[first_axis:] != np.shape(held)[first_axis:]:
        raise ValueError(
            f"{name} has shape {np.shape(grad)}, but multi_steps holds {np.shape(held)} for it. "
            + cure_for_shapes(np.shape(held), np.shape(grad))
        )


def _widened(ids: Array, rows: Array, room: int) -> tuple[Array, Array]:
    turns, own = ids.shape
    if own >= room:
        return ids, rows
    spare = [(0, 0), (0, room - own)]
    rows = jnp.pad(rows.reshape(turns, own, *rows.shape[1:]), spare + [(0, 0)] * (rows.ndim - 1))
    return jnp.pad(ids, spare, constant_values=PADDING), rows.reshape(turns * room, *rows.shape[2:])
