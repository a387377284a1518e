"""Adam (Kingma and Ba, 2015), with decoupled weight decay, or with one second moment a row."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._engine import options, row_slots
from jaxopt_ext._engine.catch_up import Ledger
from jaxopt_ext._engine.catch_up.outlook import Outlook, Reach, Tail, power, reach, recent_reach
from jaxopt_ext._engine.catch_up.rule import CatchUp, Coasting, Earlier
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.rule import Setting, Slot, Slots, root, row_mean, with_decay
from jaxopt_ext._engine.scalars import as_eps, as_fraction, at

_ROUNDED_B2 = (
    "b2 is a bfloat16, which cannot tell 0.999 from 1; a 1 is taken as 0.999. If it comes from "
    "optax.inject_hyperparams, pass that hyperparam_dtype=jnp.float32."
)


class AdamState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: optax.Params | None
    nu: optax.Params
    noise_key: Array | None = None
    ledger: Ledger | None = None


class AdamWState(AdamState):
    __slots__ = ()


@row_slots.in_fields("nu")
class RowwiseAdamState(AdamState):
    __slots__ = ()


class Corrections(NamedTuple):
    """For the bias of the moments, which start at zero."""

    mu: Array
    grad: Array  # Nesterov's share of the gradient.
    nu: Array


class Hyperparameters(NamedTuple):
    learning_rate: Array
    b1: Array
    b2: Array
    one_minus_b1: Array
    one_minus_b2: Array
    eps: Array
    eps_root: Array
    weight_decay: Array | None
    corrections: Corrections


@dataclass(frozen=True)
class Adam(Coasting[Hyperparameters]):
    mu: Slot | None
    nesterov: bool
    decoupled_decay: bool = False
    rowwise: bool = False

    @property
    def slots(self) -> dict[str, Slot]:
        nu = Slot(per_row=self.rowwise, holds_squares=True)
        return {"nu": nu} if self.mu is None else {"mu": self.mu, "nu": nu}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        if not self.decoupled_decay:
            grad = with_decay(grad, h.weight_decay, param)
        square = row_mean(grad * grad, setting) if self.rowwise else grad * grad
        moments = {"nu": h.b2 * slots["nu"] + h.one_minus_b2 * square}
        mu_hat = grad
        if self.mu is not None:
            moments["mu"] = h.b1 * slots["mu"] + h.one_minus_b1 * grad
            mu_hat = moments["mu"] * h.corrections.mu
            if self.nesterov:
                mu_hat += grad * h.corrections.grad
        direction = mu_hat / (root(moments["nu"] * h.corrections.nu + h.eps_root) + h.eps)
        if self.decoupled_decay:
            direction = with_decay(direction, h.weight_decay, param)
        return -h.learning_rate * direction, moments

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim)) if self.rowwise else ()

    def coast(self, h: Hyperparameters, slots: Slots, steps: Array) -> Slots:
        decays = {"mu": h.b1, "nu": h.b2}
        return {name: power(decays[name], steps) * slots[name] for name in self.slots}

    def direction(self, h: Hyperparameters, slots: Slots, reach: Reach) -> Array:
        scale = reach.eps_scale
        size = root(slots["nu"] + h.eps_root * scale * scale) + h.eps * scale
        return slots["mu"] / jnp.where(size == 0, 1, size)

    def earlier(self, h: Hyperparameters, reach: Reach, steps: Array) -> Earlier:
        """Only the bias corrections differ: `mu`'s shrinks the steps, and `nu`'s grows them."""
        start = jnp.maximum(reach.start - steps, 1)
        mu_change = (1 - power(h.b1, start)) / (1 - power(h.b1, reach.start))
        bias_then, bias_now = power(h.b2, start), power(h.b2, reach.start)

        def nu_change(lifetimes: float) -> Array:
            """For the step that lies so many of `mu`'s lifetimes into each tail."""
            fading = power(h.b2, lifetimes / h.one_minus_b1)
            return jnp.sqrt((1 - bias_now * fading) / (1 - bias_then * fading))

        # The typical step of a tail lies at about half a lifetime, and never beyond two.
        reach = reach._replace(eps_scale=reach.eps_scale / nu_change(0.5))
        return Earlier(reach, least_growth=mu_change * nu_change(2), most_growth=nu_change(0))


@options.with_shared_keywords
def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: optax.ScalarOrSchedule = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    weight_decay: optax.ScalarOrSchedule | None = None,
    catch_up: bool = False,
    **keywords: Unpack[options.Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Adam, as `optax.adam`. At step t, counted for the whole table:

        mu = b1 * mu + (1 - b1) * g;  nu = b2 * nu + (1 - b2) * g**2
        w -= learning_rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of `mu`. The Python number 0 keeps no `mu`.
        b2: The decay of `nu`.
        eps: A number or a schedule, added outside the square root.
        eps_root: Added inside the square root.
        mu_dtype: The dtype of `mu`; overrules `state_dtype`.
        nesterov: Whether to use Nesterov momentum (NAdam).
        weight_decay: A number or a schedule; `weight_decay * w` is added to the gradient.
        catch_up: Whether a listed row takes at once the steps that dense Adam would give it
            later. This gives dense Adam's quality at the lazy price. It needs `b1**2 < b2`.
    """
    if catch_up and not options.is_off(weight_decay):
        raise ValueError(
            "catch_up cannot make up for adam's weight_decay, which passes through the moments "
            "on every step. Use adamw, whose missed decay is exact."
        )
    values = learning_rate, b1, b2, eps, eps_root, weight_decay
    rule = Adam(_mu(b1, mu_dtype), nesterov)
    return _build("adam", rule, AdamState, values, keywords, catch_up)


@options.with_shared_keywords
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: optax.ScalarOrSchedule = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any | Callable[[optax.Params], Any] | None = None,
    *,
    nesterov: bool = False,
    catch_up: bool = False,
    **keywords: Unpack[options.Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `optax.adamw`.

    The step is that of `adam`, less `learning_rate * weight_decay * w`. `mask` is a prefix tree
    of the parameters, or a function that gives one, that is True where weights decay. With
    `catch_up`, a listed row also takes the decay that it missed.
    """
    rule = Adam(_mu(b1, mu_dtype), nesterov, decoupled_decay=True)
    values = learning_rate, b1, b2, eps, eps_root, weight_decay
    return _build("adamw", rule, AdamWState, values, keywords, catch_up, mask)


@options.with_shared_keywords
def rowwise_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: optax.ScalarOrSchedule = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    weight_decay: optax.ScalarOrSchedule | None = None,
    **keywords: Unpack[options.Keywords],
) -> optax.GradientTransformationExtraArgs:
    """`adam` with one second moment a row: `nu`, shaped `[rows, 1]`, averages the row's `g**2`."""
    values = learning_rate, b1, b2, eps, eps_root, weight_decay
    rule = Adam(_mu(b1, mu_dtype), nesterov, rowwise=True)
    return _build("rowwise_adam", rule, RowwiseAdamState, values, keywords)


def _mu(b1: ArrayLike, mu_dtype: DTypeLike | None) -> Slot | None:
    slot = Slot(dtype=options.float_dtype("mu_dtype", mu_dtype))
    return None if options.is_off(b1) else slot


def _build(
    name: str,
    rule: Adam,
    state_type: type,
    values: tuple[Any, ...],
    keywords: options.Keywords,
    catch_up: bool = False,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    learning_rate, b1, b2, eps, eps_root, weight_decay = values
    betas = {"b1": b1, "b2": b2}
    sizes = {"learning_rate": learning_rate, "eps": eps, "eps_root": eps_root}
    options.require_given(**sizes, **betas)
    options.require_nonnegative(**sizes, weight_decay=weight_decay)
    options.require_fractions(**betas)
    options.require_flags(nesterov=rule.nesterov, catch_up=catch_up)
    if catch_up and all(map(options.is_concrete, (b1, b2))) and float(b1) ** 2 >= float(b2):
        raise ValueError(
            f"catch_up needs b1**2 < b2, but b1 is {b1} and b2 is {b2}: the steps after a row's "
            "last gradient would never shrink. Lower b1 or raise b2."
        )
    if not options.is_concrete(b2) and b2.dtype == jnp.bfloat16:
        warnings.warn(_ROUNDED_B2, stacklevel=2)
    b1, b2, eps = as_fraction(b1), as_fraction(b2), as_eps(eps)
    decay = options.unless_off(weight_decay)

    def hyperparameters(count: Array) -> Hyperparameters:
        corrections = _corrections(rule, b1, b2, count)
        return Hyperparameters(
            learning_rate, b1, b2, 1 - b1, 1 - b2, eps, eps_root, decay, corrections
        )

    shared = options.Options(**keywords)
    mask = None if decay is None else mask
    optimizer = Optimizer(name, rule, state_type, hyperparameters, shared, decay_mask=mask)
    if catch_up:
        catching_up = CatchUp(rule, callable(learning_rate), decays=decay is not None)
        outlook = partial(_outlook, rule, learning_rate, b1, b2, decay)
        optimizer = replace(optimizer, rule=catching_up, outlook=outlook)
    return optimizer.transformation()


def _corrections(rule: Adam, b1: Array, b2: Array, count: Array) -> Corrections:
    t = count + 1.0
    mu = b1 / (1 - b1 ** (t + 1)) if rule.nesterov else 1 / (1 - b1**t)
    return Corrections(mu, grad=(1 - b1) / (1 - b1**t), nu=1 / (1 - b2**t))


def _outlook(
    rule: Adam,
    learning_rate: optax.ScalarOrSchedule,
    b1: Array,
    b2: Array,
    weight_decay: optax.ScalarOrSchedule | None,
    count: Array,
) -> Outlook:
    """Where `nu` outweighs `eps` a step of the tail shrinks by b1/√b2; elsewhere, by b1."""
    missed_decay = None
    if weight_decay is not None:
        missed_decay = at(learning_rate, count) * at(weight_decay, count)
    if rule.mu is None:
        return Outlook(None, missed_decay)
    ratio = b1 / jnp.sqrt(b2)

    def led_by_eps(count: Array) -> Array:
        rate = learning_rate(count) if callable(learning_rate) else 1.0
        return rate * _corrections(rule, b1, b2, count).mu

    def led_by_nu(count: Array) -> Array:
        return led_by_eps(count) / jnp.sqrt(_corrections(rule, b1, b2, count).nu)

    def reach_from(count: Array) -> Reach:
        by_nu, by_eps = reach(led_by_nu, ratio, count), reach(led_by_eps, b1, count)
        has_ended = by_eps == 0  # No rate is left, but a row may still owe a part of its tail.
        of_this_step = _corrections(rule, b1, b2, count).nu ** -0.5
        over_the_tail = by_nu / jnp.where(has_ended, 1, by_eps)
        return Reach(by_nu, jnp.where(has_ended, of_this_step, over_the_tail), count + 1.0)

    before, after = reach_from(count), reach_from(optax.safe_increment(count))
    return Outlook(Tail(ratio, before, after, recent_reach(led_by_nu, ratio, count)), missed_decay)
