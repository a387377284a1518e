"""Keras's average of the weights, which also advances on calls that only accumulate a gradient."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax

import jaxopt_ext as jx
from jaxopt_ext._averaged import AverageState
from jaxopt_ext._rules.wrappers import Pausable, PausableScalars

Values = tuple[list[Array], AverageState]  # The weights, and the optimizer's state.


@dataclass(frozen=True)
class Average:
    """For one call of the optimizer."""

    momentum: float
    calls_per_step: int
    calls: Any  # The number of gradients that it has had before.

    def around(self, tx: Any) -> optax.GradientTransformationExtraArgs:
        if self.calls_per_step > 1 and tx.update.catches_up:
            tx = _pausable(tx, is_paused=False)
        return self._averaged(tx)

    def between_steps(self, tx: Any, values: Values) -> Values:
        """Advances the average alone, unless this call has taken a step."""
        resting = optax.GradientTransformation(tx.init, lambda zeros, state, params: (zeros, state))
        paused = self._averaged(_pausable(tx, is_paused=True) if tx.update.catches_up else resting)

        def advance(params: list[Array], state: AverageState) -> Values:
            params, new = jx.step(paused, optax.tree.zeros_like(params), state, params)
            scalars = {name: getattr(state.inner_state, name) for name in ("count", "noise_key")}
            return params, new._replace(inner_state=new.inner_state._replace(**scalars))  # type: ignore

        has_stepped = (self.calls + 1) % self.calls_per_step == 0
        return lax.cond(has_stepped, lambda *values: values, advance, *values)

    def overwritten_if_due(self, frequency: int, values: Values) -> Values:
        """Keras overwrites on each of the calls that make up such a step."""
        params, state = values
        is_due = (self.calls // self.calls_per_step + 1) % frequency == 0
        return lax.cond(is_due, lambda: as_weights(values), lambda: params), state

    def _averaged(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        # Up to and including the first step, Keras's average is a copy of the weights.
        is_starting = self.calls < self.calls_per_step
        return jx.averaged(tx, lambda count: jnp.where(is_starting, 0.0, self.momentum))


def as_weights(values: Values) -> list[Array]:
    """Copies of the average, to take their place."""
    params, state = values
    return [jnp.array(x, param.dtype) for param, x in zip(params, state.average, strict=True)]  # type: ignore


def _pausable(tx: Any, is_paused: bool) -> optax.GradientTransformationExtraArgs:
    """The rows can lag through steps and pauses alike only if both have one rule."""
    plain = tx.update

    def hyperparameters(count: Array) -> PausableScalars:
        return PausableScalars(None if is_paused else plain.hyperparameters(count))

    return replace(
        plain, rule=Pausable(plain.rule), hyperparameters=hyperparameters
    ).transformation()
