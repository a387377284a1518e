"""From a rule to an Optax transformation."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._core.markers import Note, instead_of_step, is_on_listed_rows, mark
from jaxopt_ext._core.sharding import replicate, spec_of, typed_like
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._engine import sweep, walk
from jaxopt_ext._engine.catch_up import ENTRIES_FIELD, History
from jaxopt_ext._engine.options import Options, unless_off
from jaxopt_ext._engine.state import StateFields
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._rules import decoupled, history, rounding
from jaxopt_ext._rules.catch_up import CatchUp, CatchUpScalars, Now, Settle
from jaxopt_ext._rules.dependence import dependence
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Rule
from jaxopt_ext._rules.scalars import as_float, evaluate, is_narrow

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
    # The most steps for which the rule's closed form holds: a power of two, which may be traced.
    longest_gap: int | Array = history.LONGEST_GAP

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

    @cached_property
    def layout(self) -> StateFields:
        rule, options = self.rule, self.options
        lags = rule.blank_entry is not None and (rule.moves_idle_rows or rule.slots)
        if lags and options.catch_up and options.lazy:
            is_static = isinstance(self.longest_gap, int)
            rule = CatchUp(rule, int(self.longest_gap) if is_static else history.LONGEST_GAP)
        has_mask = self.decay_mask is not None
        return StateFields(self.state_type, rule, options, self.initial_value, has_mask)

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
        layout = self.layout
        layout.check(self.name, state)
        plans = self.plans(state, grads, params, applies)
        self._check_params_are_given(plans[True], params)
        state = self._advanced(state)
        if isinstance(layout.rule, CatchUp):
            state, plans = _with_history(layout.rule, self.longest_gap, state, plans)
        out, trees = walk.step(plans, grads, params, layout.trees(state), self.decay_mask)
        return out, layout.with_trees(state, trees)

    def plans(
        self, state: optax.OptState, grads: optax.Updates, params: optax.Params, applies: bool
    ) -> dict[bool, walk.Plan]:
        """The next step of the rule itself, by whether the decay mask leaves a leaf in."""
        count, options = state.count, self.options
        given: Any = self.hyperparameters(count), options.rescale_grad, options.clip_gradient
        scalars = evaluate(Scalars(*given), count)
        rounds_param = options.stochastic_rounding
        if rounds_param is None:
            rounds_param = _has_16_bits(grads if params is None else params)
        if rounds_param or self.layout.has_noise_key:
            scalars = scalars._replace(noise_key=self.layout.noise_key(state))
        formula = Formula(self.rule, applies, bool(rounds_param), self.layout.rounded_slots)
        job = Job(formula, options.lazy, options.implementation)
        plans = {True: walk.Plan(job, scalars)}
        if self.decay_mask is not None:
            undecayed = self.rule.without_decay(scalars.rule)
            plans[False] = walk.Plan(job, scalars._replace(rule=undecayed))
        return plans

    def settling_plans(
        self, state: optax.OptState, ledger: History, grads: optax.Updates, params: optax.Params
    ) -> dict[bool, walk.Plan]:
        """As `plans`, to take every row to the position that `ledger` gives it."""
        rule, plans = self.rule, self.plans(state, grads, params, applies=False)
        is_masked = ledger.undecayed_entries is not None
        if len(ledger.entries) != history.size(rule) or (is_masked and False not in plans):
            raise ValueError(
                f"The state's ledger is not one that {self.name} keeps. Pass the tx that made it, "
                "with its decay mask."
            )
        now = Now(jnp.asarray(ledger.clock), None)
        for decays, (job, scalars) in plans.items():
            entries = _whole(getattr(ledger, ENTRIES_FIELD[decays or not is_masked]))
            job = replace(job, formula=replace(job.formula, rule=Settle(rule, is_for_reading=True)))
            plans[decays] = walk.Plan(*sweep.settling(job, scalars, entries, now))
        return plans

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


def _whole(entries: ArrayLike) -> Array:
    """Whoever splits every array of a state over devices splits these too."""
    entries = jnp.asarray(entries)
    return replicate(entries) if any(spec_of(entries)) else entries


def _has_16_bits(tree: PyTree) -> bool:
    return any(is_narrow(x) for x in jax.tree.leaves(tree, is_row_sparse))


def _with_history(
    rule: CatchUp, longest_gap: int | Array, state: optax.OptState, plans: dict[bool, walk.Plan]
) -> tuple[Any, dict[bool, walk.Plan]]:
    """The state with this step in its history, and `plans` for the rule that catches up."""
    ledger, catching_up = state.ledger, {}
    start = jnp.asarray(ledger.clock)
    clock = start + np.uint32(1)
    gap = None if isinstance(longest_gap, int) else longest_gap
    for decays, (job, scalars) in plans.items():
        field = ENTRIES_FIELD[decays]
        h, stored = scalars.rule, jnp.asarray(getattr(ledger, field))
        before = _whole(stored)
        scale = mark(jnp.ones((), before.dtype), Note.UPDATE_SCALE)
        why_dense = _ARRAYS if scalars.has_arrays else rule.inner.why_no_closed_form(h)
        if why_dense:  # No row will lag, so only the newest entry will be read.
            newest, after = None, history.blank(rule.inner, before.dtype)
        else:
            newest = jax.tree.map(as_float, rule.inner.newest_entry(h, scale))
            after = history.advanced(rule.inner, before, h, scale, clock)
        own = CatchUpScalars(h, scale, Now(clock, newest))
        scalars = scalars._replace(rule=own, history=before, sweep=sweep.Sweep(start, after, gap))
        job = Job(replace(job.formula, rule=rule), not why_dense, job.implementation, why_dense)
        catching_up[decays] = walk.Plan(job, scalars)
        is_split = any(spec_of(stored))
        ledger = ledger._replace(
            **{field: typed_like(after, jax.typeof(stored)) if is_split else after}
        )
    return state._replace(ledger=ledger._replace(clock=clock)), catching_up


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
