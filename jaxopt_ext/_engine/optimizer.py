"""From a rule to an Optax transformation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._engine import catch_up, rounding, walk
from jaxopt_ext._engine.formula import Formula, Scalars
from jaxopt_ext._engine.leaf import Job
from jaxopt_ext._engine.options import Options, is_off
from jaxopt_ext._engine.rule import Rule
from jaxopt_ext._engine.scalars import evaluate
from jaxopt_ext._engine.state import Layout, Slot


class FusedUpdate:
    """An `update` function that can also take the whole step in one pass, for `jx.step`."""

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Optimizer(FusedUpdate):
    name: str
    rule: Rule
    state_type: Any
    slots: dict[str, Slot]
    # Numbers or schedules; None is an option that is off.
    hyperparameters: dict[str, Any]
    options: Options
    # More scalars for the rule, from the count. With `catch_up`, "missed_decay" is the fraction
    # of its weight that a row without a gradient loses in this step.
    derived: Callable[[Array], dict[str, Any]] = field(default=lambda count: {})
    decay_mask: Any = None

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self._layout.init, self)

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        return self._run(updates, state, params, applies=False)

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        return self._run(grads, state, params, applies=True)

    @cached_property
    def _layout(self) -> Layout:
        decays = not is_off(self.hyperparameters.get("weight_decay"))
        return Layout(self.state_type, self.slots, self.rule, self.options, decays)

    def _run(self, grads: Any, state: Any, params: Any, applies: bool) -> tuple[Any, Any]:
        if not jax.tree.leaves((grads, params)):
            return grads, state._replace(count=optax.safe_increment(state.count))
        layout, options = self._layout, self.options
        layout.check(self.name, state)
        state, scalars = self._advance(state)
        formula = Formula(self.rule, applies, options.stochastic_rounding, layout.rounded_slots)
        # A dense update takes its shape and sharding from the parameter or from a slot like it.
        shapeless = not (options.lazy or self.rule.rests(scalars) or self._has_whole_slot)
        if params is None and (formula.reads_param(scalars) or shapeless):
            raise ValueError(
                f"{self.name} reads the parameters with these options, but params is None. "
                "Call update(grads, state, params)."
            )
        job = Job(formula, options.lazy, options.implementation)
        out, trees = walk.step(job, scalars, grads, params, layout.trees(state), self.decay_mask)
        return out, layout.with_trees(state, trees)

    @property
    def _has_whole_slot(self) -> bool:
        return any(name not in self.rule.row_slots for name in self.slots)

    def _advance(self, state: Any) -> tuple[Any, Scalars]:
        """The state with its own scalars moved on, and this step's scalars for the rule."""
        layout, count = self._layout, state.count
        given = self.hyperparameters | {
            "rescale_grad": self.options.rescale_grad,
            "clip_gradient": self.options.clip_gradient,
        }
        if not layout.decays:
            given["weight_decay"] = None
        scalars = evaluate(given, count) | evaluate(self.derived(count), count)
        state = state._replace(count=optax.safe_increment(count))
        if layout.has_noise_key:
            scalars["noise_key"] = jnp.asarray(state.noise_key)
            state = state._replace(noise_key=rounding.advance(scalars["noise_key"]))
        if layout.has_ledger:
            ledger, readings = catch_up.advance(state.ledger, scalars.pop("missed_decay", None))
            state, scalars = state._replace(ledger=ledger), scalars | readings
        return state, scalars
