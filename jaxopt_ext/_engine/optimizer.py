"""From a rule to an Optax transformation."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._core.markers import instead_of_step, is_on_listed_rows
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._engine import walk
from jaxopt_ext._engine.options import Options, unless_off
from jaxopt_ext._engine.state import StateFields
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._rules import decoupled, history, rounding
from jaxopt_ext._rules.dependence import dependence
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Rule
from jaxopt_ext._rules.scalars import evaluate, is_narrow

_ARRAYS = "A hyperparameter is an array, so each element has a history of its own."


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
    # The most steps for which the rule's closed form holds. It may be traced.
    longest_gap: int | Array = history.LONGEST

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self)

    def init(self, params: optax.Params) -> optax.OptState:
        return self._here().layout.init(params)

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        return self._here()._run(updates, state, params, applies=False)

    def step(
        self, grads: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: Any
    ) -> tuple[optax.Params, optax.OptState]:
        return self._here()._run(grads, state, params, applies=True)

    def _here(self) -> "Optimizer":
        if is_on_listed_rows.value:
            return replace(self, options=replace(self.options, catch_up=False))
        return self

    @property
    def catches_up(self) -> bool:
        """Whether a step changes the rows that it does not list, in a way that can be put off."""
        rule = self.rule
        changes_idle_rows = rule.blank_entry is not None and (rule.moves_idle_rows or rule.slots)
        return bool(changes_idle_rows and self.options.catch_up and self.options.lazy)

    @cached_property
    def layout(self) -> StateFields:
        has_format = self.catches_up and "ledger" in self.state_type._fields
        return StateFields(self.state_type, self.rule, self.options, self.initial_value, has_format)

    def _run(
        self,
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        applies: bool,
    ) -> tuple[chex.ArrayTree, optax.OptState]:
        if instead_of_step.value is not None:
            return instead_of_step.value(self, grads, state, params), state
        if not jax.tree.leaves((grads, params)):
            return grads, state._replace(count=optax.safe_increment(state.count))
        self.layout.check(self.name, state)
        plans = self.plans(state, grads, params, applies)
        self._check_params_are_given(plans[True], params)
        slots = {name: getattr(state, name) for name in self.rule.slots}
        out, slots = walk.step(plans, grads, params, slots, self.decay_mask)
        return out, self._advanced(state)._replace(**slots)

    def plans(
        self, state: optax.OptState, grads: optax.Updates, params: optax.Params, applies: bool
    ) -> dict[bool, walk.Plan]:
        """The next step, by whether the decay mask leaves a leaf in."""
        count, options = state.count, self.options
        given: Any = self.hyperparameters(count), options.rescale_grad, options.clip_gradient
        scalars = evaluate(Scalars(*given), count)
        rounds_param = options.stochastic_rounding
        if rounds_param is None:
            rounds_param = _has_16_bits(grads if params is None else params)
        if rounds_param or self.layout.has_noise_key:
            scalars = scalars._replace(noise_key=self.layout.noise_key(state))
        formula = Formula(self.rule, applies, bool(rounds_param), self.layout.rounded_slots)
        plans = {True: self._plan(formula, scalars)}
        if self.decay_mask is not None:
            undecayed = self.rule.without_decay(scalars.rule)
            plans[False] = self._plan(formula, scalars._replace(rule=undecayed))
        return plans

    def _plan(self, formula: Formula, scalars: Scalars) -> walk.Plan:
        job = Job(formula, self.options.lazy and not self.catches_up, self.options.implementation)
        if not self.catches_up:
            return walk.Plan(job, scalars)
        why_dense = _ARRAYS if scalars.has_arrays else self.rule.why_no_closed_form(scalars.rule)
        if why_dense:
            return walk.Plan(replace(job, why_dense=why_dense), scalars)
        if isinstance(self.longest_gap, int):
            return walk.Plan(replace(job, catches_up=True, longest_gap=self.longest_gap), scalars)
        scalars = scalars._replace(longest_gap=self.longest_gap)
        return walk.Plan(replace(job, catches_up=True), scalars)

    def _check_params_are_given(self, plan: walk.Plan, params: optax.Params | None) -> None:
        if params is not None:
            return
        h, options = plan.scalars.rule, self.options
        # A dense update takes its shape and sharding from the parameter or a slot like it.
        is_dense = not (options.lazy or self.rule.rests(h))
        needs_shape = is_dense and all(slot.per_row for slot in self.rule.slots.values())
        if needs_shape or options.stochastic_rounding or dependence(self.rule, h).reads_param:
            raise ValueError(
                f"{self.name} reads the parameters with these options, but params is None. "
                "Call update(grads, state, params)."
            )

    def _advanced(self, state: optax.OptState) -> Any:
        state = state._replace(count=optax.safe_increment(state.count))
        if self.layout.has_noise_key:
            state = state._replace(noise_key=rounding.advance(jnp.asarray(state.noise_key)))
        return state


def _has_16_bits(tree: PyTree) -> bool:
    return any(is_narrow(x) for x in jax.tree.leaves(tree, is_row_sparse))


def with_decoupled_decay(
    optimizer: Optimizer, weight_decay: optax.ScalarOrSchedule | None, mask: walk.Mask | None
) -> Optimizer:
    """For one that has no weight decay of its own."""

    def hyperparameters(count: Array) -> decoupled.Hyperparameters:
        return decoupled.Hyperparameters(optimizer.hyperparameters(count), unless_off(weight_decay))

    return replace(
        optimizer,
        rule=decoupled.Decoupled(optimizer.rule),
        state_type=_with_ledger(optimizer.state_type),
        hyperparameters=hyperparameters,
        decay_mask=mask,
    )


@cache
def _with_ledger(state_type: Any) -> Any:
    """Only Keras needs a new type, and it saves a state leaf by leaf."""
    if "ledger" in state_type._fields:
        return state_type
    return collections.namedtuple(state_type.__name__, [*state_type._fields, "ledger"])
