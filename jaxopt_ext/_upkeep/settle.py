"""`settle`: from the stored tables to those of the dense optimizer."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.sharding import mesh_of
from jaxopt_ext._core.trees import Path, nodes_of_type
from jaxopt_ext._engine import sweep, walk
from jaxopt_ext._engine.catch_up import History, Ledger
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._kernels import backends, primitive
from jaxopt_ext._rules.catch_up import CatchUp, Settle
from jaxopt_ext._rules.rule import Slots
from jaxopt_ext._upkeep import arguments
from jaxopt_ext._upkeep.traced_update import FoundLeaf, TracedUpdate


def settle(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    ids: Any = None,
    **extra_args: Any,
) -> tuple[optax.Params, optax.OptState]:
    """Brings rows up to date, so that the tables equal those of dense training.

    A step does not touch a row that it does not use, although momentum and weight decay would
    move it. A step under `jx.sparsify` makes up for that as it reads. Call this before you read a
    table elsewhere, as when you evaluate or export. It takes no step, so training may go on from
    its results, or from its arguments.

    Args:
        tx: One of our optimizers, or any chain or wrapper that holds some.
        state: The state of `tx`, or the `opt_state` of an `nnx.Optimizer`.
        params: The parameters that it trains.
        ids: None passes over each table once. Otherwise a prefix tree of `params`, as for
            `reset_rows`: only those rows are settled, at their cost under `jax.jit`.
        **extra_args: Those that `tx.update` cannot do without, other than a loss `value`.

    Returns:
        The new `(params, state)`.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.sgd(0.5, weight_decay=1.0), jnp.ones(100)
        >>> table, state = jx.step(tx, jx.RowSparse([0], jnp.zeros(1), 100), tx.init(table), table)
        >>> table[:2].tolist(), jx.settle(tx, state, table)[0][:2].tolist()
        ([0.5, 1.0], [0.5, 0.5])
    """
    arguments.check_params(params)
    if nodes_of_type(params, History):
        raise TypeError("params holds an optimizer's state. Call jx.settle(tx, state, params).")
    if nodes_of_type(state, Ledger):
        raise ValueError("state is of an earlier format. Call jx.migrate(tx, state, params).")
    given = params, state
    params, state = arguments.plain(given)
    chosen = None if ids is None else arguments.ids_by_table(ids, params)
    if not nodes_of_type(state, History):
        return arguments.as_given((params, state), given)
    run = partial(_settle, tx, extra_args, chosen)
    # Eagerly, jax 0.10 has no devices for the graph's constants.
    is_explicit = mesh_of((state, params)).explicit_axes
    return arguments.as_given((jax.jit(run) if is_explicit else run)(state, params), given)


def _settle(
    tx: optax.GradientTransformation,
    extra_args: dict[str, Any],
    chosen: dict[Path, Array] | None,
    state: optax.OptState,
    params: optax.Params,
) -> tuple[Any, Any]:
    update = TracedUpdate(tx, state, params, extra_args, _settling_step)
    leaves = list(update.leaves(Settle))
    if len(leaves) < len(jax.tree.leaves([x.seen_at for x in nodes_of_type(state, History)])):
        raise ValueError("state has a ledger that tx does not use. Pass the tx that made it.")
    for found in leaves:
        if chosen is None:
            update.write(found, *settled(found))
        elif found.path in chosen:
            update.write(found, *_settled_rows(found, chosen[found.path]))
    return update.current()


def _settling_step(
    optimizer: Optimizer, grads: optax.Updates, state: optax.OptState, params: optax.Params
) -> Any:
    layout = optimizer.layout
    layout.check(optimizer.name, state)
    if not isinstance(layout.rule, CatchUp) or not jax.tree.leaves(grads):
        return grads
    plans = optimizer.settling_plans(state, state.ledger, grads, params)
    return walk.step(plans, grads, params, layout.trees(state), optimizer.decay_mask)[0]


def settled(found: FoundLeaf) -> tuple[Array, Slots]:
    """Every row of a leaf."""
    formula = replace(found.job.formula, applies=True)
    job = replace(found.job, formula=formula, lazy=False, implementation=backends.DEFINITION)
    ((param, _, slots),) = primitive.step(job, found.scalars, [found.leaf])
    return param, slots


def _settled_rows(found: FoundLeaf, ids: Array) -> tuple[Array, Slots]:
    leaf, scalars = found.leaf, found.scalars
    assert leaf.param is not None and scalars.history is not None
    # In a stack, an id stands for all the rows of one table.
    rows_in_each = math.prod(leaf.shape[1 : found.job.row_axes(leaf)])
    rows = ids[:, None] * rows_in_each + jnp.arange(rows_in_each, dtype=jnp.int32)
    rows = jnp.where(ids[:, None] >= 0, rows, PADDING).reshape(-1)
    clock = scalars.rule.clock
    return sweep.settled_rows(found.job, leaf.param, leaf.slots, scalars.history, clock, rows)
