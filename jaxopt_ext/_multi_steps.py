"""`multi_steps` accumulates gradients across calls, and holds those of a table as rows.

A dense leaf has a running sum. For a table, call number `k` of a step stores its ids in `ids[k]`,
and its rows in block `k` of `acc_grads`. Nothing is summed until the last call, when all the blocks
together are the gradient that the inner optimizer gets, repeated ids and all.

For a table that is split by rows, the blocks are *interleaved*: the row for `ids[k, i]` is at
`i * every_k + k`. When that array is split as the table is, every device has a part of each block,
and can store the rows of its own part of the batch. A last axis of length 1 in `ids` tells this.

For a stack of tables `[layers, rows, width]`, an id is a pair of a layer and a row, so `ids` has a
third axis. The blocks are stored as `[layers, ..., width]`, only so that they can be sharded as the
stack is: a row's place among them says nothing about its layer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_ext._chain import RowsUpdate
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._core.shapes import longest
from jaxopt_ext._core.sharding import axis_names, mesh_of, replicate, size_of, typed_like
from jaxopt_ext._core.trees import Path, PyTree, PyTreeDef, called_if_function, spread
from jaxopt_ext._engine.checks import check_real, check_state_type, cure_for_shapes, leaves_like
from jaxopt_ext._sparsify.primitives.held import hold, is_interleaved
from jaxopt_ext._sparsify.primitives.layout import Layout

_LONG_AXIS = 1024  # An axis that is longer than this may number the rows of a stacked table.


class MultiStepsState(NamedTuple):
    mini_step: Array  # The calls since the last step.
    gradient_step: Array  # The steps taken.
    inner_opt_state: optax.OptState
    # The gradients divided by `every_k`: their sum for a dense leaf, and their rows for a table.
    acc_grads: optax.Updates
    # For each leaf of `acc_grads` in order, its ids `[every_k, max_ids, ...]`, or None if dense.
    ids: tuple[Array | None, ...]

    def add(self, grads: optax.Updates, every_k: int) -> tuple[optax.Updates, MultiStepsState]:
        """Returns the mean gradient, which is complete on a step's last call, and the new state."""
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
            elif ids.ndim == 2 or is_interleaved(ids):
                mean, ids, so_far = hold(share, ids, so_far, self.mini_step, name)
            else:
                mean, ids, so_far = _hold_stack(share, ids, so_far, self.mini_step, name)
            means.append(mean)
            all_ids.append(ids)
            sums.append(so_far)
        state = self._replace(acc_grads=structure.unflatten(sums), ids=tuple(all_ids))
        return structure.unflatten(means), state

    def map_gradients(
        self,
        prefix: Path,
        change_sum: Callable[[Path, Array, Array], Array],
        change_ids: Callable[[Path, Array], Array],
        fresh: MultiStepsState,
    ) -> MultiStepsState:
        """Maps `change_sum(path, sum, fresh sum)` over dense leaves, and `change_ids` over tables.

        Paths begin with `prefix`. `fresh` is a new state from `init`. If it has a larger `max_ids`
        for a table, the held ids and rows are padded to that size.
        """
        structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(self.acc_grads)
        fresh_sums = jax.tree.leaves(fresh.acc_grads)
        leaves, all_ids = [], []
        for i, (path, held) in enumerate(entries):
            ids, fresh_ids = self.ids[i], fresh.ids[i]
            if ids is None or fresh_ids is None:
                held = change_sum(prefix + path, held, fresh_sums[i])
            elif ids.ndim == 2:
                ids = change_ids(prefix + path, ids)
                if ids.shape[1] < fresh_ids.shape[1]:
                    ids, held = _widened(ids, held, fresh_ids, fresh_sums[i])
            else:  # An id has a coordinate for each axis of rows, of which the first changes.
                ids = ids.at[..., 0].set(change_ids(prefix + path, ids[..., 0]))
                if ids.shape[1] < fresh_ids.shape[1]:
                    ids, held = _widened(ids, held, fresh_ids, fresh_sums[i])
            leaves.append(held)
            all_ids.append(ids)
        return self._replace(acc_grads=structure.unflatten(leaves), ids=tuple(all_ids))


def multi_steps(
    tx: optax.GradientTransformation, every_k: int, max_ids: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Works like `optax.MultiSteps`, but holds a table's gradients as rows, and costs only those.

    Every `every_k`th call gives `tx` the mean of the gradients since its last step, in which a
    row counts as used if any of those calls looked it up. The other calls give updates of zero.
    The gradients come from `jx.jit`, or as `RowSparse`.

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
        # Each counter is an array of its own, since one array cannot be donated twice.
        mini_step, gradient_step = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        if not entries:
            # `optax.tree.map_params` calls `init` on an empty tree to find the fields that mirror
            # the parameters, and then maps over that result and the real state together. `ids` is
            # no such field, so it is one leaf here, which matches a real tuple of any length.
            one_leaf: PyTree = jnp.zeros((), jnp.int32)
            return MultiStepsState(mini_step, gradient_step, inner.init(params), params, one_leaf)
        limits = spread(called_if_function(max_ids, params), params, "max_ids")
        empty = [_empty(*entry, every_k, n) for entry, n in zip(entries, limits, strict=True)]
        ids, sums = zip(*empty, strict=True)
        acc_grads = structure.unflatten(sums)
        return MultiStepsState(mini_step, gradient_step, inner.init(params), acc_grads, ids)

    def update(
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        check_state_type("multi_steps", state, MultiStepsState)
        means, state = state.add(grads, every_k)
        is_due = state.mini_step == every_k - 1

        def take_step() -> tuple[optax.Updates, optax.OptState]:
            given = optax.tree.cast_like(means, grads)
            updates, new = inner.update(given, state.inner_opt_state, params, **extra_args)
            return updates, optax.tree.cast_like(new, state.inner_opt_state)

        def wait() -> tuple[optax.Updates, optax.OptState]:
            updates, _ = jax.eval_shape(take_step)
            return optax.tree.zeros_like(updates), state.inner_opt_state

        updates, inner_state = lax.cond(is_due, take_step, wait)
        steps = jnp.where(is_due, optax.safe_increment(state.gradient_step), state.gradient_step)
        mini_step = jnp.where(is_due, 0, state.mini_step + 1)
        return updates, state._replace(
            mini_step=mini_step, gradient_step=steps, inner_opt_state=inner_state
        )

    return optax.GradientTransformationExtraArgs(init, RowsUpdate(update))


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(
            f"{name} must be a Python integer of 1 or more, since it sets the size of the state, "
            f"not {value!r}."
        )
    return int(value)


def _empty(
    path: Path, param: ArrayLike, every_k: int, limit: int | None
) -> tuple[Array | None, Array]:
    """Returns the initial `ids` and `acc_grads` of one leaf."""
    name = jax.tree_util.keystr(path)
    check_real(f"params{name}", param)
    dtype = at_least_float32(jnp.result_type(param))
    if limit is None:
        return None, jnp.zeros_like(param, dtype)
    limit = _count(f"max_ids{name}", limit)
    if np.ndim(param) == 0:
        raise ValueError(f"params{name} is a scalar, and has no rows. Give it None in max_ids.")
    shape = np.shape(param)
    axis = longest(shape, range(len(shape) - 1) or [0])
    # If the first axis is shorter than `limit` and a later one is long, `limit` slices of the first
    # axis would take more memory than the parameter. So it is taken for a stack of tables.
    if not (axis and limit > shape[0] and shape[axis] > _LONG_AXIS):
        if _may_be_split(param):
            return _empty_split(param, every_k, limit, dtype)
        rows = jnp.zeros((every_k * limit, *shape[1:]), dtype)
        return jnp.full((every_k, limit), PADDING, jnp.int32), rows
    tables = math.prod(shape[:axis])
    each = math.ceil(limit / tables)
    rows = jnp.zeros((*shape[:axis], every_k * each, *shape[axis + 1 :]), dtype)
    return jnp.full((every_k, tables * each, axis + 1), PADDING, jnp.int32), rows


def _may_be_split(table: ArrayLike) -> bool:
    """It asks only the table's type, so that `init` gives the same shapes under a trace."""
    sharding = jax.typeof(table).sharding
    if sharding.mesh.empty or sharding.mesh.manual_axes or sharding.mesh.size == 1:
        return False
    return bool(sharding.mesh.auto_axes or sharding.spec[0])


def _empty_split(table: Any, every_k: int, limit: int, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Returns interleaved ids and rows, which are split over devices as `table` is."""
    ids_shape, shape = (every_k, limit, 1), (every_k * limit, *table.shape[1:])
    is_traced = isinstance(table, jax.core.Tracer)
    if is_traced and mesh_of(table).auto_axes:
        # Tracing hides this sharding. So both arrays are computed from the table, from which XLA
        # passes it on to them. `where(True, ...)` then lets XLA drop that computation.
        widths = [(0, shape[0] - len(table), 0), *[(0, 0, 0)] * (table.ndim - 1)]
        rows = lax.pad(table.astype(dtype), jnp.zeros((), dtype), widths)
        ids = rows.reshape(limit, every_k, -1).sum(2, keepdims=True).swapaxes(0, 1)
        return jnp.where(True, PADDING, ids.astype(jnp.int32)), jnp.where(True, 0, rows)

    sharding = jax.typeof(table).sharding if is_traced else table.sharding
    owners = size_of(mesh_of(table), axis_names(sharding.spec[0] if sharding.spec else None))
    spec = sharding.spec if limit % owners == 0 else ()
    shardings = sharding.update(spec=jax.P(None, *spec[:1])), sharding.update(spec=jax.P(*spec))

    def empty() -> tuple[Array, Array]:
        return jnp.full(ids_shape, PADDING, jnp.int32), jnp.zeros(shape, dtype)

    if is_traced:
        return jax.sharding.reshard(empty(), shardings)
    return jax.jit(empty, out_shardings=shardings)()


def _hold_stack(
    gradient: Array, ids: Array, held: Array, turn: Array, name: str
) -> tuple[Array, Array, Array]:
    """Calls `hold` with ids that count through the rows of all the stack's tables."""
    layout = Layout(gradient.shape, tuple(range(ids.shape[-1])))
    lengths = np.int32(gradient.shape[: ids.shape[-1]])
    exists = ((ids >= 0) & (ids < lengths)).all(-1)  # The tables may have been shortened.
    flat = layout.ids({axis: ids[..., axis] for axis in layout.axes}, exists)
    mean, flat, rows = hold(gradient, flat, _as_rows(ids, held), turn, name)
    coordinates = layout.coordinates(flat)
    ids = jnp.stack([jnp.where(flat < 0, PADDING, coordinates[x]) for x in layout.axes], axis=-1)
    return mean, ids, rows.reshape(held.shape)


def _as_rows(ids: Array, held: Array) -> Array:
    """Returns the held blocks of a stack as `[every_k * max_ids, ...]`."""
    return held.reshape(len(ids) * ids.shape[1], *held.shape[ids.shape[-1] :])


def _check_fits(name: str, grad: ArrayLike, ids: Array | None, held: Array, every_k: int) -> None:
    if ids is not None and len(ids) != every_k:
        raise ValueError(
            f"every_k is {every_k}, but the state was made for {len(ids)}. Change it when "
            "state.mini_step is 0: make a new state with init, and give it the old gradient_step "
            "and inner_opt_state."
        )
    first_axis = 0 if ids is None else math.prod(ids.shape[2:])  # Ids index those before it.
    if np.shape(grad)[first_axis:] != np.shape(held)[first_axis:]:
        raise ValueError(
            f"{name} has shape {np.shape(grad)}, but multi_steps holds {np.shape(held)} for it. "
            + cure_for_shapes(np.shape(held), np.shape(grad))
        )


def _widened(ids: Array, held: Array, fresh_ids: Array, fresh: Array) -> tuple[Array, Array]:
    """Pads the ids and the rows of each call, to the shapes and shardings of the fresh ones."""

    def padded(old: Array, blocks: int, like: Array, filler: int) -> Array:
        by_block = replicate(old).reshape(blocks, -1)
        spare = (0, 0), (0, (like.size - old.size) // blocks)
        new = jnp.pad(by_block, spare, constant_values=filler).reshape(like.shape)
        return typed_like(new, jax.typeof(like))

    if is_interleaved(ids) != is_interleaved(fresh_ids):
        held = relaid(ids, held)
    blocks = 1 if is_interleaved(fresh_ids) else len(ids)
    return padded(ids, len(ids), fresh_ids, PADDING), padded(held, blocks, fresh, 0)


def relaid(ids: Array, rows: Array) -> Array:
    """Interleaves the held rows of a table, or undoes that if `ids` say that they are."""
    grid = ids.shape[1::-1] if is_interleaved(ids) else ids.shape[:2]
    return jnp.asarray(replicate(rows)).reshape(*grid, -1).swapaxes(0, 1).reshape(rows.shape)
