"""Turns a rule into an Optax transformation.

An `Optimizer` is the `update` function of such a transformation. It evaluates the hyperparameters
for the current step, decides whether rows may be skipped, and hands the leaves to `walk.py`.

An optimizer that catches up always asks for the dense step, which is its definition. It only sets
`Job.catches_up`, which permits `jx.jit` to leave unused rows for later, as `lag.py` describes.
"""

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

from jaxopt_ext._core.trees import StateProbe
from jaxopt_ext._engine import walk
from jaxopt_ext._engine.options import Options, unless_off
from jaxopt_ext._engine.state import StateFields
from jaxopt_ext._host.filling import beside_tables
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._rules import history, rounding
from jaxopt_ext._rules.formula import Formula, Scalars, dependence, evaluate, has_16_bits
from jaxopt_ext._rules.rule import Rule
from jaxopt_ext._rules.traced import is_on_listed_rows
from jaxopt_ext._rules.wrappers import Decoupled, DecoupledScalars

_ARRAYS = "A hyperparameter is an array, so each element has a history of its own."


class FusedUpdate:
    """An `update` function that can also take the whole step in one pass, for `jx.step`."""

    def step(
        self,
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        **extra_args: object,
    ) -> tuple[optax.Params, optax.OptState]:
        raise NotImplementedError


def step(
    tx: optax.GradientTransformation,
    grads: chex.ArrayTree,
    state: optax.OptState,
    params: chex.ArrayTree,
    **extra_args: object,
) -> tuple[chex.ArrayTree, optax.OptState]:
    """Takes one step, as `tx.update` and `optax.apply_updates` would.

    For an optimizer of this package, or a `jx.chain` that ends in one, the update is never
    stored: each parameter is read and written once. Donate `params` and `state` to `jax.jit`
    to have them updated in place.

    Args:
        tx: Any Optax transformation.
        grads: The gradient of `params`, in which a table's may be a `RowSparse`.
        state: The state of `tx`.
        params: The parameters.
        **extra_args: Passed on to `tx.update`.

    Returns:
        The new `(params, state)`.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.sgd(0.5), jnp.ones(3)
        >>> grad = jx.RowSparse(jnp.array([1]), jnp.ones(1), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> table.tolist()
        [1.0, 0.5, 1.0]
    """
    if params is None:
        raise ValueError("params is None. Call jx.step(tx, grads, state, params).")
    if isinstance(tx.update, FusedUpdate):
        return tx.update.step(grads, state, params, **extra_args)
    updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), state


@dataclass(frozen=True, eq=False)
class Optimizer(FusedUpdate):
    name: str
    rule: Rule
    state_type: Any
    # Takes the count of steps to the rule's hyperparameters, each of which may be a schedule.
    hyperparameters: Callable[[Array], tuple]
    options: Options
    initial_value: ArrayLike = 0.0  # For the slots with `has_initial_value`.
    decay_mask: walk.Mask | None = None
    # The most idle steps for which the rule's closed form holds. It may be traced.
    longest_gap: int | Array = history.LONGEST

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self)

    def init(self, params: optax.Params) -> optax.OptState:
        return beside_tables(self._in_context().layout.init)(params)

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        return self._in_context()._run(updates, state, params, applies=False)

    def step(
        self,
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        **extra_args: object,
    ) -> tuple[optax.Params, optax.OptState]:
        return self._in_context()._run(grads, state, params, applies=True)

    def _in_context(self) -> "Optimizer":
        """Turns catching up off inside `jx.lazy` and `jx.per_row`, which freeze unlisted rows."""
        if is_on_listed_rows.value:
            return replace(self, options=replace(self.options, catch_up=False))
        return self

    @property
    def catches_up(self) -> bool:
        """Tells whether idle steps change a row or its slots, and the options ask to defer them."""
        rule = self.rule
        changes_idle_rows = rule.empty_entry is not None and (rule.moves_idle_rows or rule.slots)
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
        if isinstance(state, StateProbe):  # `jx.migrate` is looking for the owner of an old state.
            return state.visit(self, grads, state.state, params), state
        if not jax.tree.leaves((grads, params)):
            return grads, state._replace(count=optax.safe_increment(state.count))
        self.layout.check(self.name, state)
        plans = self._plans(state, grads, params, applies)
        self._check_params_are_given(plans[True], params)
        slots = {name: getattr(state, name) for name in self.rule.slots}
        out, slots = walk.step(plans, grads, params, slots, self.decay_mask)
        state = state._replace(count=optax.safe_increment(state.count), **slots)
        if self.layout.has_noise_key:
            state = state._replace(noise_key=rounding.advance(jnp.asarray(state.noise_key)))
        return out, state

    def _plans(
        self, state: optax.OptState, grads: optax.Updates, params: optax.Params, applies: bool
    ) -> dict[bool, walk.Plan]:
        """Returns the plans for the next step, keyed by whether the decay mask selects a leaf."""
        count, options = state.count, self.options
        given: chex.ArrayTree = (
            self.hyperparameters(count),
            options.rescale_grad,
            options.clip_gradient,
        )
        scalars = Scalars(*evaluate(given, count))
        rounds_param = options.stochastic_rounding
        if rounds_param is None:
            leaves = jax.tree.leaves(grads if params is None else params, is_row_sparse)
            rounds_param = any(map(has_16_bits, leaves))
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


def with_decoupled_decay(
    optimizer: Optimizer, weight_decay: optax.ScalarOrSchedule | None, mask: walk.Mask | None
) -> Optimizer:
    """Adds the weight decay of AdamW to an optimizer that has no decay of its own."""

    def hyperparameters(count: Array) -> DecoupledScalars:
        return DecoupledScalars(optimizer.hyperparameters(count), unless_off(weight_decay))

    return replace(
        optimizer,
        rule=Decoupled(optimizer.rule),
        state_type=_with_ledger(optimizer.state_type),
        hyperparameters=hyperparameters,
        decay_mask=mask,
    )


@cache
def _with_ledger(state_type: Any) -> type:
    """Adds the field `ledger`, since with decay any optimizer catches up.

    The new type cannot be pickled. Only Keras needs one, and it saves a state leaf by leaf.
    """
    if "ledger" in state_type._fields:
        return state_type
    return collections.namedtuple(state_type.__name__, [*state_type._fields, "ledger"])
