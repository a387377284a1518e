"""From a rule to an Optax transformation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._engine import rounding, walk
from jaxopt_ext._engine.catch_up.outlook import Outlook, advance
from jaxopt_ext._engine.formula import Formula, Scalars
from jaxopt_ext._engine.leaf import Job
from jaxopt_ext._engine.options import Options
from jaxopt_ext._engine.rule import Rule
from jaxopt_ext._engine.scalars import evaluate
from jaxopt_ext._engine.state import Layout


class FusedUpdate:
    """An `update` function that can also take the whole step in one pass, for `jx.step`."""

    def step(
        self, grads: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: Any
    ) -> tuple[optax.Params, optax.OptState]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Optimizer(FusedUpdate):
    name: str
    rule: Rule
    state_type: Any
    # From the count to the rule's scalars, each of which may still be a schedule.
    hyperparameters: Callable[[Array], tuple]
    options: Options
    initial_value: ArrayLike = 0.0  # Of the slots that have one.
    decay_mask: walk.Mask | None = None
    outlook: Callable[[Array], Outlook] | None = None  # For `CatchUp`, from the count.

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self._layout.init, self)

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        return self._run(updates, state, params, applies=False)

    def step(
        self, grads: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: Any
    ) -> tuple[optax.Params, optax.OptState]:
        return self._run(grads, state, params, applies=True)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.state_type, self.rule, self.options, self.initial_value)

    def _run(
        self, grads: optax.Updates, state: Any, params: optax.Params | None, applies: bool
    ) -> tuple[chex.ArrayTree, optax.OptState]:
        if not jax.tree.leaves((grads, params)):
            return grads, state._replace(count=optax.safe_increment(state.count))
        layout, options = self._layout, self.options
        layout.check(self.name, state)
        state, scalars = self._advance(state)
        formula = Formula(self.rule, applies, options.stochastic_rounding, layout.rounded_slots)
        if params is None and (formula.reads_param(scalars) or self._needs_shape(scalars)):
            raise ValueError(
                f"{self.name} reads the parameters with these options, but params is None. "
                "Call update(grads, state, params)."
            )
        job = Job(formula, options.lazy, options.implementation)
        out, trees = walk.step(job, scalars, grads, params, layout.trees(state), self.decay_mask)
        return out, layout.with_trees(state, trees)

    def _needs_shape(self, scalars: Scalars) -> bool:
        """A dense update takes its shape and sharding from the parameter or a slot like it."""
        if self.options.lazy or self.rule.rests(scalars.rule):
            return False
        return all(slot.per_row for slot in self.rule.slots.values())

    def _advance(self, state: Any) -> tuple[Any, Scalars]:
        """The state with its own scalars moved on, and this step's scalars."""
        count, options = state.count, self.options
        given: Any = self.hyperparameters(count), options.rescale_grad, options.clip_gradient
        scalars = evaluate(Scalars(*given), count)
        state = state._replace(count=optax.safe_increment(count))
        if self._layout.has_noise_key:
            key = jnp.asarray(state.noise_key)
            scalars = scalars._replace(noise_key=key)
            state = state._replace(noise_key=rounding.advance(key))
        if self.outlook is not None:
            outlook = evaluate(self.outlook(count), count)
            ledger, own = advance(state.ledger, scalars.rule, outlook)
            state, scalars = state._replace(ledger=ledger), scalars._replace(rule=own)
        return state, scalars
