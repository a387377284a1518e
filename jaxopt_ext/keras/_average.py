"""Keras's average of the weights, from that of `jx.averaged`.

Keras advances its average on every call, also on those that only accumulate a gradient. The
weights stand still from one step to the next, so `jx.averaged` takes all of those calls at once,
as part of the step. It thus runs ahead of Keras's, by the calls that are yet to come before the
next step. A settled state has that share taken out again, and left `pending`.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

import jaxopt_ext as jx
from jaxopt_ext._averaged import AveragedState

# Taking a share out again magnifies rounding errors by one over what it had left.
_LEAST_LEFT = 1e-3


@dataclass(frozen=True)
class Average:
    """Each method takes `calls`, the number of gradients that the optimizer has had so far."""

    momentum: float
    calls_per_step: int

    def __post_init__(self) -> None:
        if not 0 <= self.momentum < 1:
            raise ValueError(
                f"ema_momentum must be at least 0 and less than 1, not {self.momentum}."
            )
        if self.momentum ** (self.calls_per_step - 1) < _LEAST_LEFT:
            least = _LEAST_LEFT ** (1 / (self.calls_per_step - 1))
            raise ValueError(
                f"With ema_momentum={self.momentum}, the average forgets nearly everything within "
                f"gradient_accumulation_steps={self.calls_per_step}, and rounding would spoil it. "
                f"Raise ema_momentum above {least:.4g}, or accumulate fewer gradients."
            )

    def around(
        self, tx: optax.GradientTransformation, calls: Any
    ) -> optax.GradientTransformationExtraArgs:
        decay = self.momentum**self.calls_per_step
        return jx.averaged(tx, lambda count: jnp.where(self.is_starting(calls), 0.0, decay))

    def is_starting(self, calls: Any) -> Any:
        """Up to and including the first step, Keras's average is a copy of the weights."""
        return calls < self.calls_per_step

    def as_keras_has_it(self, params: Any, settled: AveragedState, calls: Array) -> AveragedState:
        """From what `jx.settle` gives."""
        left, pending = self._left(calls), self._pending(calls)

        def earlier(average: Array, param: Array) -> Array:
            if self.calls_per_step == 1:
                return average
            return (param + (average - param) / left).astype(average.dtype)

        return settled._replace(
            average=[earlier(*pair) for pair in zip(settled.average, params, strict=True)],
            pending=[jnp.full_like(x, pending) for x in settled.pending],
        )

    def is_as_keras_has_it(self, state: AveragedState, calls: Array) -> Array:
        """For a state in which no row lags."""
        return jnp.array([(x == self._pending(calls)).all() for x in state.pending]).all()

    def _left(self, calls: Array) -> Array:
        """What the calls that come before the next step will leave of the average."""
        by_turn = [self.momentum**n for n in reversed(range(self.calls_per_step))]
        return jnp.array(by_turn, jnp.float32)[calls % self.calls_per_step]

    def _pending(self, calls: Array) -> Array:
        return jnp.where(self.is_starting(calls), 1, 1 - self._left(calls))
