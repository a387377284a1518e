"""`lazy`: a stock Optax optimizer on the *listed* rows, those whose ids a sparse gradient holds.

It runs the optimizer on whole arrays, and marks the update and the state of each parameter. The
rewrite then computes only the listed rows: see `_sparsify/passes/row_rules.py`.
"""

from collections import defaultdict

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._chain import RowsUpdate
from jaxopt_ext._core.dtypes import with_dtype
from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._core.trees import Path, PyTreeDef, RowState, nodes_of_type
from jaxopt_ext._host.filling import beside_tables
from jaxopt_ext._rules.traced import is_on_listed_rows
from jaxopt_ext._sparsify.primitives.listed import Operands, on_listed_rows


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an Optax optimizer that treats each row alone, such as Lion, on the rows that are used.

    Other rows keep their weights and all their state, so training differs from that of `tx` alone.
    A dense gradient updates every row. The step on a table usually becomes one kernel.

    An optimizer that mixes rows, as LAMB does by a norm of the table, costs the whole table and
    gets a warning: use `jx.per_row`. A schedule-free optimizer and `optax.MultiSteps` have to
    update every row in every step, so they also cost the whole table. Use `jx.per_row` for the
    first, and `jx.multi_steps` around `jx.lazy` for the second.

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

    @beside_tables
    def init(params: optax.Params) -> optax.OptState:
        with is_on_listed_rows(True):
            return tx.init(params)

    def update(
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        with is_on_listed_rows(True):
            updates, new_state = inner.update(grads, state, params, **extra_args)
        structure: PyTreeDef
        state_structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(grads)
        outputs = structure.flatten_up_to(updates)
        weights = dict(jax.tree.leaves_with_path(params))
        new_entries, state_structure = jax.tree.flatten_with_path(new_state)
        old, new = dict(jax.tree.leaves_with_path(state)), dict(new_entries)
        slots, others = _by_parameter(RowState(init, grads), old, new)
        is_schedule_free = bool(nodes_of_type(state, optax.contrib.ScheduleFreeState))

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


def _by_parameter(
    rows: RowState, old: dict[Path, Array], new: dict[Path, Array]
) -> tuple[dict[Path, list[Path]], dict[Path | None, list[Array]]]:
    """Returns the paths of each parameter's slots, and the other arrays of the new state.

    Both are keyed by a parameter's path. Arrays that all share, such as a count, have the key None.
    """
    slots, others = defaultdict(list), defaultdict(list)
    for path, x in new.items():
        if path not in old or jnp.shape(old[path]) != jnp.shape(x):
            continue
        table = rows.table_of(path, jnp.shape(x))
        if table is not None:
            slots[table].append(path)
        elif isinstance(x, Array):
            others[rows.parameter_of(path)].append(x)
    return slots, others


def _row_axes(table: tuple[int, ...], slots: list[tuple[int, ...]]) -> int | None:
    """Returns how many axes number the rows: 1 for a slot `[rows]`, 2 for `[tables, rows, 1]`."""

    def shared_axes(slot: tuple[int, ...]) -> int:
        return max(n for n in range(1, row_axes(slot) + 1) if slot[:n] == table[:n])

    return min((shared_axes(slot) for slot in slots if slot != table), default=None)
