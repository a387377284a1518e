"""Keras's `use_ema`, built on `jx.averaged`.

With `gradient_accumulation_steps`, Keras advances its average in every call, even one that only
accumulates a gradient. Such a call therefore takes a *paused* step: the optimizer inside
`jx.averaged` changes nothing, and the average moves towards the weights.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import keras
import optax
from jax import Array, lax

import jaxopt_ext as jx
from jaxopt_ext._rules.wrappers import Pausable, PausableScalars
from jaxopt_ext.keras._accumulation import Values


@dataclass(frozen=True)
class Average:
    """The settings of the average in one call of the optimizer."""

    momentum: float
    calls_per_step: int
    calls: Array  # The number of earlier calls.

    def around(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        if self.calls_per_step > 1 and tx.update.catches_up:
            tx = _pausable(tx, is_paused=False)
        return self._averaged(tx)

    def between_steps(self, tx: optax.GradientTransformation, values: Values) -> Values:
        """Advances the average alone, unless this call has taken a step."""
        resting = optax.GradientTransformation(tx.init, lambda zeros, state, params: (zeros, state))
        paused = self._averaged(_pausable(tx, is_paused=True) if tx.update.catches_up else resting)

        def advance(params: list[Array], state: optax.OptState) -> Values:
            params, new = jx.step(paused, optax.tree.zeros_like(params), state, params)
            # A pause must not count as a step of the optimizer.
            scalars = {name: getattr(state.inner_state, name) for name in ("count", "noise_key")}
            return params, new._replace(inner_state=new.inner_state._replace(**scalars))

        has_stepped = (self.calls + 1) % self.calls_per_step == 0
        return lax.cond(has_stepped, lambda *values: values, advance, *values)

    def overwritten_if_due(self, frequency: int, values: Values) -> Values:
        """Sets the weights to the average in each call of every `frequency`th step, like Keras."""
        params, state = values
        is_due = (self.calls // self.calls_per_step + 1) % frequency == 0
        return lax.cond(is_due, lambda: as_weights(values), lambda: params), state

    def _averaged(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        # Up to and including the first step, Keras's average is a copy of the weights.
        is_starting = self.calls < self.calls_per_step
        return jx.averaged(tx, lambda count: jnp.where(is_starting, 0.0, self.momentum))


def as_weights(values: Values) -> list[Array]:
    """Returns copies of the averages, in the dtypes of the weights."""
    params, state = values
    return [jnp.array(x, param.dtype) for param, x in zip(params, state.average, strict=True)]


def check_can_replace(averages: list[keras.Variable], weights: list[keras.Variable]) -> None:
    for average, weight in zip(averages, weights, strict=True):
        if jnp.promote_types(average.dtype, weight.dtype) != average.dtype:
            raise ValueError(
                f"use_ema cannot be honoured with this state_dtype: the average of {weight.path} "
                f"would be {average.dtype}, and could not take the place of weights that are "
                f"{weight.dtype}. Leave state_dtype out."
            )


def _pausable(tx: optax.GradientTransformation, is_paused: bool) -> optax.GradientTransformation:
    """Returns `tx` with a rule that can take both steps and pauses.

    A table's unused rows can stay out of date only while every step on it has the same rule.
    """
    plain = tx.update

    def hyperparameters(count: Array) -> PausableScalars:
        return PausableScalars(None if is_paused else plain.hyperparameters(count))

    pausable = replace(plain, rule=Pausable(plain.rule), hyperparameters=hyperparameters)
    return pausable.transformation()
