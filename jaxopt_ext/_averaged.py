"""`averaged`: an exponential average of the weights, at the cost of the rows."""

import collections
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._chain import RowsUpdate
from jaxopt_ext._core.markers import is_on_listed_rows
from jaxopt_ext._engine import checks, options, row_slots
from jaxopt_ext._engine.catch_up import History
from jaxopt_ext._engine.optimizer import FusedUpdate, Optimizer
from jaxopt_ext._rules.averaged import Averaged, Hyperparameters
from jaxopt_ext._rules.catch_up import CatchUp
from jaxopt_ext._rules.rule import Sum
from jaxopt_ext._rules.scalars import as_fraction, at


class _AveragedFields(NamedTuple):
    average: optax.Params
    pending: optax.Params  # For each row, the share of `average` that its weight is still owed.
    inner_state: optax.OptState
    clock: "ClockState | None"  # None if the history in `inner_state` serves the average too.


class AveragedState(_AveragedFields):
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return row_slots.fitted(super().__new__(cls, *args, **kwargs), "pending")


class ClockState(NamedTuple):
    count: Array  # type: ignore[assignment]
    noise_key: None
    ledger: History


def averaged(
    tx: optax.GradientTransformation, decay: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """Trains as `tx` does, and keeps an exponential average of the weights in `state.average`.

    From the initial parameters on, as if for every row and after every step:

        average = decay * average + (1 - decay) * params

    Rows catch up when they are used, so call `jx.settle` before you read the average.

    Args:
        tx: Any transformation. Put this directly around an optimizer with `catch_up`, and not
            around a chain or wrapper that holds one, or the step is dense.
        decay: A number from 0 up to 1, or a schedule.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.averaged(jx.sgd(1.0), decay=0.5), jnp.ones(3)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     table, state = jx.step(tx, jx.RowSparse([row], jnp.ones(1), 3), state, table)
        >>> table, state = jx.settle(tx, state, table)
        >>> table.tolist(), state.average.tolist()
        ([0.0, 0.0, 1.0], [0.25, 0.5, 1.0])
    """
    if not callable(decay):
        options.require_given(decay=decay)
        options.require_fractions(decay=decay)
        options.require_scalars(decay=decay)
    if isinstance(tx.update, Optimizer) and isinstance(tx.update.layout.rule, CatchUp):
        joint = _InOneStep(_WithAverage(tx.update, decay))
        return optax.GradientTransformationExtraArgs(joint.init, joint)
    return _in_a_second_step(optax.with_extra_args_support(tx), decay)


class _WithAverage:
    """An optimizer with the slots of the average, which are kept apart from its own state."""

    def __init__(self, plain: Optimizer, decay: optax.ScalarOrSchedule) -> None:
        def hyperparameters(count: Array) -> Hyperparameters:
            return Hyperparameters(plain.hyperparameters(count), 1 - as_fraction(at(decay, count)))

        self.plain = plain
        self.optimizer = replace(
            plain,
            name=f"jx.averaged around {plain.name}",
            rule=Averaged(plain.rule),
            state_type=_with_average(plain.state_type),
            hyperparameters=hyperparameters,
        )

    def init(self, params: optax.Params) -> tuple[Any, Any, Any]:
        """The average, what is pending of it, and the optimizer's own state."""
        if is_on_listed_rows.value:
            raise ValueError(
                "jx.averaged is inside jx.lazy or jx.per_row, where the average of a row that is "
                "not listed would stand still. Put it around them."
            )
        # Both start as zeros, which have the right dtype and sharding. A sum keeps those.
        average, pending, own = self._parts(self.optimizer.layout.init(params))
        average = jax.tree.map(lambda zero, x: zero + jnp.asarray(x, zero.dtype), average, params)
        # All of it is pending, so it starts from the first weights seen, should they be set later.
        pending = jax.tree.map(lambda zero: zero + 1, pending)
        return average, pending, own

    def run(
        self, grads: Any, state: AveragedState, own: Any, params: Any, applies: bool
    ) -> tuple[Any, tuple[Any, Any, Any]]:
        if params is None:
            raise ValueError("jx.averaged needs the parameters. Call update(grads, state, params).")
        checks.check_state_type(self.optimizer.name, own, self.plain.state_type)
        whole = self.optimizer.state_type(state.average, state.pending, *own)
        out, whole = (self.optimizer.step if applies else self.optimizer)(grads, whole, params)
        return out, self._parts(whole)

    def _parts(self, whole: Any) -> tuple[Any, Any, Any]:
        average, pending, *own = whole
        return average, pending, self.plain.state_type(*own)


@cache
def _with_average(state_type: Any) -> Any:
    return collections.namedtuple(state_type.__name__, ["average", "pending", *state_type._fields])


@dataclass(frozen=True)
class _InOneStep(FusedUpdate):
    """For an optimizer whose rows lag: their average needs the same history."""

    averaging: _WithAverage

    def init(self, params: optax.Params) -> AveragedState:
        return AveragedState(*self.averaging.init(params), None)

    def __call__(
        self, updates: optax.Updates, state: Any, params: optax.Params = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        return self._run(updates, state, params, applies=False)

    def step(
        self, grads: optax.Updates, state: Any, params: optax.Params, **extra_args: Any
    ) -> tuple[Any, Any]:
        return self._run(grads, state, params, applies=True)

    def _run(self, grads: Any, state: Any, params: Any, applies: bool) -> tuple[Any, Any]:
        checks.check_state_type("jx.averaged", state, AveragedState)
        out, parts = self.averaging.run(grads, state, state.inner_state, params, applies)
        return out, AveragedState(*parts, None)


def _in_a_second_step(
    tx: optax.GradientTransformationExtraArgs, decay: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """That step is given the updates of `tx`, and passes them on."""
    unrounded = options.Options(stochastic_rounding=False)
    passing_on = Optimizer("this transformation", Sum(), ClockState, lambda count: (), unrounded)
    averaging = _WithAverage(passing_on, decay)

    def init(params: optax.Params) -> AveragedState:
        average, pending, clock = averaging.init(params)
        return AveragedState(average, pending, tx.init(params), clock)

    def run(applies: bool, grads: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        checks.check_state_type("jx.averaged", state, AveragedState)
        updates, inner_state = tx.update(grads, state.inner_state, params, **extra_args)
        out, (average, pending, clock) = averaging.run(updates, state, state.clock, params, applies)
        return out, AveragedState(average, pending, inner_state, clock)

    return optax.GradientTransformationExtraArgs(
        init, RowsUpdate(partial(run, False), partial(run, True))
    )
