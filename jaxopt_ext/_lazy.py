"""`lazy`: a stock Optax optimizer on the listed rows."""

from collections import defaultdict
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._chain import RowsUpdate
from jaxopt_ext._core.dtypes import with_dtype
from jaxopt_ext._core.markers import is_on_listed_rows
from jaxopt_ext._core.row_state import RowState
from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._core.trees import Path, PyTreeDef, nodes_of_type, owner
from jaxopt_ext._sparsify.primitives.listed import Operands, on_listed_rows


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an Optax optimizer that treats each row alone, such as Lion, on the rows that are used.

    Other rows keep their weights and all their state, so training differs from that of `tx` alone.
    A dense gradient updates every row. The step on a table becomes one kernel.

    An optimizer that mixes rows, as LAMB does by a norm of the table, is reported: use
    `jx.per_row`. So is one that cannot skip steps, such as an accumulator or schedule-free.

    Args:
        tx: The Optax transformation. Its state for a table may be shaped like the table, or
            `[rows]`, or `[rows, 1]`. An optimizer of ours inside it has `catch_up=False`.

    Returns:
        An Optax transformation with the state of `tx`.

    Example:
        >>> import jax.numpy as jnp, optax, jaxopt_ext as jx
        >>> tx, table = jx.lazy(optax.lion(0.25, weight_decay=1.0)), jnp.ones(3)
        >>> grad = jx.RowSparse([1], jnp.ones(1), num_rows=3)
        >>> jx.step(tx, grad, tx.init(table), table)[0].tolist()
        [1.0, 0.5, 1.0]
    """
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> optax.OptState:
        with is_on_listed_rows(True):
            return tx.init(params)

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        with is_on_listed_rows(True):
            updates, new_state = inner.update(grads, state, params, **extra_args)
        structure: PyTreeDef
        state_structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(grads)
        outputs = structure.flatten_up_to(updates)
        weights = dict(jax.tree.leaves_with_path(params))
        new_entries, state_structure = jax.tree.flatten_with_path(new_state)
        old, new = dict(jax.tree.leaves_with_path(state)), dict(new_entries)
        slots = _slots_by_table(RowState(init, grads), old, new)
        is_schedule_free = bool(nodes_of_type(state, optax.contrib.ScheduleFreeState))
        others = _by_owner({slot: new[slot] for slot in slots[None]}, dict(entries))

        for i, (path, grad) in enumerate(entries):
            if jnp.ndim(grad):
                after = [new[slot] for slot in slots[path]]
                before = [with_dtype(old[slot], new[slot].dtype) for slot in slots[path]]
                shared = others[None] + others[path]
                outputs[i], *after = on_listed_rows(
                    Operands(grad, outputs[i], after, before, weights.get(path), shared),
                    row_axes=_row_axes(grad.shape, [x.shape for x in after]),
                    is_schedule_free=is_schedule_free,
                    hides_rows=any(x.size >= grad.size > 1 for x in shared),
                )
                new.update(zip(slots[path], after, strict=True))
        return structure.unflatten(outputs), state_structure.unflatten(new.values())

    return optax.GradientTransformationExtraArgs(init, RowsUpdate(update))


def _slots_by_table(
    rows: RowState, old: dict[Path, Any], new: dict[Path, Any]
) -> dict[Path | None, list[Path]]:
    slots = defaultdict(list)
    for path, x in new.items():
        if path in old and jnp.shape(old[path]) == jnp.shape(x):
            slots[rows.table_of(path, jnp.shape(x))].append(path)
    return slots


def _by_owner(state: dict[Path, Any], params: Container[Path]) -> dict[Path | None, list[Array]]:
    """The arrays that are no parameter's rows, by the parameter that they are for, if any."""
    found = defaultdict(list)
    for path, x in state.items():
        if isinstance(x, Array):
            found[owner(path, params)].append(x)
    return found


def _row_axes(table: tuple[int, ...], slots: list[tuple[int, ...]]) -> int | None:
    """More than one in a stack of tables, with slots such as `[tables, rows, 1]`."""

    def shared_axes(slot: tuple[int, ...]) -> int:
        return max(n for n in range(1, row_axes(slot) + 1) if slot[:n] == table[:n])

    return min((shared_axes(slot) for slot in slots if slot != table), default=None)
