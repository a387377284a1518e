"""`per_row`: an Optax optimizer of its own for each row.

It runs `jax.vmap` of the optimizer over whole arrays, and marks the results, as `_lazy.py` does.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._chain import RowsUpdate
from jaxopt_ext._core.dtypes import with_dtype
from jaxopt_ext._core.jaxprs import closure_converted
from jaxopt_ext._core.trees import Path, PyTreeDef
from jaxopt_ext._engine.checks import cure_for_shapes, leaves_like
from jaxopt_ext._host.filling import beside_tables
from jaxopt_ext._rules.traced import is_on_listed_rows
from jaxopt_ext._sparsify.primitives.listed import Operands, on_listed_rows


def per_row(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Gives each row an optimizer of its own, which takes a step when the row is used.

    This is `jax.vmap` of `tx` over the rows that were looked up: each has its own count and norms.
    So LAMB, LARS, adaptive clipping, schedule-free and Riemannian optimizers cost only those rows,
    mostly in one kernel. A dense gradient updates every row, and every leaf is cut into rows along
    its first axis, so give dense layers another optimizer with `optax.partition`.

    Args:
        tx: Any Optax transformation that `jax.vmap` accepts. A schedule inside it counts the
            steps of the row; chain one after `per_row` to count those of the run.

    Returns:
        An Optax transformation. Its state is that of `tx`, with a tree like the parameters for
        each array, whose leaves have the rows along their first axis.

    Example:
        >>> import jax.numpy as jnp, optax, jaxopt_ext as jx
        >>> tx, table = jx.per_row(optax.lamb(0.5)), jnp.array([[1.0], [1.0], [8.0]])
        >>> grad = jx.RowSparse([1, 2], jnp.ones((2, 1)), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> table.round(2).tolist(), state[0].count.tolist()
        ([[1.0], [0.5], [4.0]], [0, 1, 1])
    """
    inner = optax.with_extra_args_support(tx)

    @beside_tables
    def init(params: optax.Params) -> optax.OptState:
        structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(params)
        row_structure, by_leaf = _state_structure(tx, entries), []
        for path, param in entries:
            with _on_a_row(path, param):
                state = _over_rows(tx.init, param)(param)
            if jax.tree.structure(state) != row_structure:
                raise ValueError(
                    f"tx keeps another kind of state for the rows of params{_name(path)} than for "
                    f"those of params{_name(entries[0][0])}. Give each a jx.per_row of its own, "
                    "with optax.partition."
                )
            by_leaf.append(jax.tree.leaves(state))
        return _joined(row_structure, structure, by_leaf)

    def update(
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(grads, lambda x: x is None)
        row_structure = _state_structure(tx, jax.tree.leaves_with_path(grads))
        fields = [leaves_like(structure, x, "state") for x in _fields(row_structure, state)]
        absent = [None] * len(entries)
        weights = absent if params is None else leaves_like(structure, params, "params")

        def row_step(grad: Array, old: list[Array], param: Array | None) -> list[Array]:
            update, new = inner.update(grad, row_structure.unflatten(old), param, **extra_args)
            return [jnp.asarray(x) for x in (update, *row_structure.flatten_up_to(new))]

        updates, by_leaf = [], []
        for i, (path, grad) in enumerate(entries):
            update, slots = None, [field[i] for field in fields]
            if grad is not None:
                _check_rows(path, grad, [*slots, weights[i]])
                update, *slots = _on_listed_rows(path, row_step, grad, slots, weights[i])
            updates.append(update)
            by_leaf.append(slots)
        return structure.unflatten(updates), _joined(row_structure, structure, by_leaf)

    return optax.GradientTransformationExtraArgs(init, RowsUpdate(update))


def _on_listed_rows(
    path: Path,
    row_step: Callable[..., list[Array]],
    grad: Array,
    old: list[Array],
    param: Array | None,
) -> Sequence[Array]:
    """Takes the step on every row, and marks the results for the rewrite.

    The marker carries the traced step of one row, which the rewrite runs on only the used rows.
    """
    traced = []

    # The step is traced inside the `vmap`, where its operands have the types of one row.
    def trace_and_run(*row: chex.ArrayTree) -> list[Array]:
        step, shared = closure_converted(row_step, *row)
        traced.append((step, shared))
        return step(shared, *row)

    with _on_a_row(path, grad):
        update, *new = _over_rows(trace_and_run, grad)(grad, old, param)
    if not np.ndim(grad):
        return [update, *new]
    ((step, shared),) = traced
    old = [with_dtype(x, y.dtype) for x, y in zip(old, new, strict=True)]
    operands = Operands(grad, update, new, old, param, shared)
    return on_listed_rows(operands, row_axes=1, row_step=step)


def _over_rows(fn: Callable, leaf: Array) -> Callable:
    return jax.vmap(fn) if np.ndim(leaf) else fn  # A scalar counts as one row.


def _state_structure(
    tx: optax.GradientTransformation, entries: list[tuple[Path, Array]]
) -> PyTreeDef:
    """Returns the structure of the state of one row."""
    # `optax.tree.map_params` calls `init` with no parameters, and then any row will do.
    path, leaf = entries[0] if entries else ((), np.zeros((1, 1), np.float32))
    row = jax.ShapeDtypeStruct(np.shape(leaf)[1:], jnp.result_type(leaf))
    with _on_a_row(path, leaf):
        return jax.tree.structure(jax.eval_shape(tx.init, row))


def _fields(row_structure: PyTreeDef, state: optax.OptState) -> list[chex.ArrayTree]:
    try:
        return row_structure.flatten_up_to(state)
    except ValueError as error:
        raise ValueError(f"state was not made by the init of this jx.per_row. {error}") from error


def _joined(
    row_structure: PyTreeDef, params: PyTreeDef, by_leaf: list[list[Array]]
) -> optax.OptState:
    """Builds the state from the slots of each leaf, with a tree like `params` in each field."""
    fields = ([own[k] for own in by_leaf] for k in range(row_structure.num_leaves))
    return row_structure.unflatten(map(params.unflatten, fields))


def _check_rows(path: Path, grad: Array, others: list[Array | None]) -> None:
    rows = np.shape(grad)[:1]
    for x in others:
        if x is not None and np.shape(x)[: len(rows)] != rows:
            raise ValueError(
                f"grads{_name(path)} has shape {np.shape(grad)}, but its parameter or state has "
                f"an array of shape {np.shape(x)}. {cure_for_shapes(np.shape(x)[:1], rows)}"
            )


@contextlib.contextmanager
def _on_a_row(path: Path, leaf: ArrayLike) -> Iterator[None]:
    """The context for tracing `tx` on one row, whose errors would not mention `jx.per_row`."""
    try:
        with is_on_listed_rows(True):
            yield
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise ValueError(
            f"jx.per_row cannot trace tx on one row of params{_name(path)}, of shape "
            f"{np.shape(leaf)[1:]}. {type(error).__name__}: {error}"
        ) from error


def _name(path: Path) -> str:
    return jax.tree_util.keystr(path)
