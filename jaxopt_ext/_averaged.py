"""`averaged` keeps an exponential average of the weights.

The average is a second optimizer step, which gets the updates of `tx` as its gradient and passes
them on. Under `jx.jit` the two steps are fused, and the average's unused rows catch up later.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._chain import RowsUpdate
from jaxopt_ext._core.trees import StateProbe
from jaxopt_ext._engine import checks, options
from jaxopt_ext._engine.catch_up import History
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._host.filling import beside_tables
from jaxopt_ext._rules.formula import as_fraction, value_at
from jaxopt_ext._rules.rule import Sum
from jaxopt_ext._rules.traced import is_on_listed_rows
from jaxopt_ext._rules.wrappers import Averaged, AveragedScalars


class AverageState(NamedTuple):
    average: optax.Params
    count: Array  # type: ignore[assignment]
    noise_key: Array | None
    inner_state: optax.OptState


class AveragedState(NamedTuple):
    """The state that release 0.4 saved. Its pickles name this class and the next, so both stay."""

    average: optax.Params
    pending: optax.Params
    inner_state: optax.OptState
    clock: "ClockState | None"


class ClockState(NamedTuple):
    count: Array  # type: ignore[assignment]
    noise_key: None
    ledger: History


def averaged(
    tx: optax.GradientTransformation, decay: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """Trains as `tx` does, and keeps an exponential average of the weights in `state.average`.

    The average starts at the initial parameters. After each step, in every row:

        average = decay * average + (1 - decay) * (params + updates)

    Args:
        tx: Any transformation. It should include all that changes the updates, such as a
            later scale, since the average sees only the updates that it gives.
        decay: A number from 0 up to 1, or a schedule.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.averaged(jx.sgd(1.0), decay=0.5), jnp.ones(3)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     table, state = jx.step(tx, jx.RowSparse([row], jnp.ones(1), 3), state, table)
        >>> table.tolist(), state.average.tolist()
        ([0.0, 0.0, 1.0], [0.25, 0.5, 1.0])
    """
    if not callable(decay):
        options.require_given(decay=decay)
        options.require_fractions(decay=decay)
        options.require_scalars(decay=decay)
    inner = optax.with_extra_args_support(tx)
    averaging = _averaging(tx, decay)

    def init(params: optax.Params) -> AverageState:
        if is_on_listed_rows.value:
            raise ValueError(
                "jx.averaged is inside jx.lazy or jx.per_row, where the average of a row that is "
                "not listed would stand still. Put it around them."
            )
        return init_average(params)._replace(inner_state=inner.init(params))

    @beside_tables
    def init_average(params: optax.Params) -> AverageState:
        # The slot starts as zeros with the right dtype and sharding, which adding to them keeps.
        state = averaging.init(params)
        copy = jax.tree.map(
            lambda zero, x: zero + jnp.asarray(x, zero.dtype), state.average, params
        )
        return state._replace(average=copy)

    def run(
        advance: optax.TransformUpdateFn,
        grads: optax.Updates,
        state: AverageState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, AverageState]:
        if params is None:
            raise ValueError("jx.averaged needs the parameters. Call update(grads, state, params).")
        if isinstance(state, StateProbe):  # `jx.migrate` is searching the chain for this average.
            return state.visit(None, grads, state.state, params), state
        checks.check_state_type("jx.averaged", state, AverageState)
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
        out, state = advance(updates, state._replace(inner_state=None), params)
        return out, state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(
        init, RowsUpdate(partial(run, averaging), partial(run, averaging.step))
    )


def _averaging(tx: optax.GradientTransformation, decay: optax.ScalarOrSchedule) -> Optimizer:
    def hyperparameters(count: Array) -> AveragedScalars:
        # The first step restarts the average, in case the weights were set after `init`.
        return AveragedScalars((), 1 - as_fraction(value_at(decay, count)), restarts=count == 0)

    state_dtype = tx.update.options.state_dtype if isinstance(tx.update, Optimizer) else None
    own = options.Options(state_dtype=state_dtype, stochastic_rounding=False)
    return Optimizer("jx.averaged", Averaged(Sum()), AverageState, hyperparameters, own)
