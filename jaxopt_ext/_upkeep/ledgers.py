"""Brings the rows of a `Ledger` up to date, which `catch_up` kept in state formats 1 and 2.

A row had paid ahead a share of its tail, whose reach was summed over the rates to come. It is
settled by the difference from what the dense optimizer has spent since, and by the decay that it
missed. Its account held what it had paid, in one float:

    0 or less      nothing; it is minus the reach of the tail
    up to 2**40    all of it; it is the rate at which the tail was paid
    2**40 or more  a part; it is the reach times 2**80, and its last five bits hold the level
                   of the share, which is (level / 32)**2
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._engine.catch_up import Ledger
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._optimizers.adam import Adam
from jaxopt_ext._optimizers.sgd import Sgd
from jaxopt_ext._rules.decoupled import Decoupled
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, root
from jaxopt_ext._rules.scalars import evaluate

_HORIZON = 128  # Steps of a tail that were summed one by one; the rest was a geometric series.
_LEVEL_BITS = np.uint32(31)


class Tail(NamedTuple):
    """The one that begins with the next step."""

    ratio: Array  # By which each of its steps shrinks.
    reach: Array
    recent_reach: Array  # If every step were the largest of late.
    eps_scale: Any = None  # For Adam, how much `eps` weighs over it.


class LedgerScalars(NamedTuple):
    inner: Any
    count: Array  # type: ignore[assignment]
    clock: Array
    tail: Tail | None
    log_decay: tuple[Array, Array] | None
    scale: Array  # By which a chain multiplies the update.


class Payment(NamedTuple):
    share: Array  # Of the tail, that is paid.
    is_whole: Array
    rate: Array  # At which it was paid; known only if it is whole.
    reach: Array  # With its rates; known only if it is not.


@dataclass(frozen=True)
class SettleLedger(Rule[LedgerScalars]):
    inner: Adam | Sgd
    foresaw_rate: bool  # The reach holds the rates, so that at which a row paid is not needed.
    row_fields: tuple[str, ...]

    is_optimizer = False

    @property
    def slots(self) -> dict[str, Slot]:
        seen_at = Slot(per_row=True, dtype=jnp.dtype(jnp.uint32))
        floats = dict.fromkeys(self.row_fields, Slot(per_row=True))
        return self.inner.slots | floats | {"seen_at": seen_at}

    def __call__(
        self, h: LedgerScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        missed = (h.clock - slots["seen_at"]).astype(param.dtype)
        decays = {"mu": "b1", "nu": "b2", "trace": "momentum"}
        now = {x: _power(getattr(h.inner, decays[x]), missed) * slots[x] for x in self.inner.slots}
        shift = jnp.zeros_like(param)
        if h.tail is not None:
            shift += self._refund(h, h.tail, slots, now, missed)
        if h.log_decay is not None:
            high, low = h.log_decay
            behind = (high - slots["decay_high"]) + (low - slots["decay_low"])
            shift += (param + shift) * (jnp.exp(behind) - 1)
        return h.scale * shift, now

    def _refund(
        self, h: LedgerScalars, tail: Tail, then: Slots, now: Slots, missed: Array
    ) -> Array:
        """What a row has paid, less what the dense optimizer has spent on it since."""
        own, left = _read(then["account"]), _power(tail.ratio, missed)
        least_growth, most_growth, eps_scale_then = self._since(h, tail, missed)
        # Both bound what the gap has spent, so that a new rate does not kick the row.
        if self.foresaw_rate:
            ahead = whole = tail.reach
            most = jnp.maximum(2 * own.reach, tail.recent_reach) * (1 - left)
            spent = jnp.clip(own.reach - ahead * left, 0, most)
        else:
            whole = tail.reach * own.rate
            bounds = own.reach * least_growth, own.reach * most_growth
            ahead = jnp.clip(tail.reach * h.inner.learning_rate, *bounds)
            spent = own.reach - ahead * left
        overpaid = own.share * own.reach - jnp.where(missed == 0, 0, spent)
        owed = jnp.where(own.is_whole, 0, ahead * left - overpaid)
        refund = jnp.where(own.is_whole, whole, ahead) * self._direction(h, now, tail.eps_scale)
        refund -= owed * self._direction(h, then, eps_scale_then)
        return jnp.where(own.is_whole | (overpaid != 0), refund, 0)

    def _direction(self, h: LedgerScalars, slots: Slots, eps_scale: Any) -> Array:
        """What a reach multiplies."""
        if isinstance(self.inner, Sgd):
            return -slots["trace"] if self.inner.lr_in_momentum else slots["trace"]
        size = root(slots["nu"] + h.inner.eps_root * eps_scale**2) + h.inner.eps * eps_scale
        return slots["mu"] / jnp.where(size == 0, 1, size)

    def _since(self, h: LedgerScalars, tail: Tail, missed: Array) -> tuple[Any, Any, Any]:
        """Bounds on how Adam's bias corrections have grown the reach; the `eps_scale` then."""
        if isinstance(self.inner, Sgd):
            return 1, 1, None
        b1, b2, now = h.inner.b1, h.inner.b2, h.count + 1.0
        then = jnp.maximum(now - missed, 1)
        mu_change = (1 - _power(b1, then)) / (1 - _power(b1, now))

        def nu_change(lifetimes: float) -> Array:
            """For the step that lies so many of `mu`'s lifetimes into each tail."""
            later = lifetimes / h.inner.one_minus_b1
            return jnp.sqrt((1 - _power(b2, now + later)) / (1 - _power(b2, then + later)))

        return mu_change * nu_change(2), nu_change(0), tail.eps_scale / nu_change(0.5)


def rule_for(optimizer: Optimizer, count: Array, ledger: Ledger) -> SettleLedger:
    rule, hyperparameters = _undecayed(optimizer)
    if not isinstance(rule, Adam | Sgd):
        raise ValueError(f"old_state has a ledger, which {optimizer.name} never kept.")
    is_scheduled = callable(hyperparameters(count).learning_rate)
    foresaw_rate = is_scheduled or (isinstance(rule, Sgd) and rule.lr_in_momentum)
    fields = ("account", "decay_high", "decay_low") if ledger.decay_high else ("account",)
    return SettleLedger(rule, foresaw_rate, fields)


def scalars_for(optimizer: Optimizer, count: Array, ledger: Ledger, decays: bool) -> LedgerScalars:
    rule, hyperparameters = _undecayed(optimizer)

    def at(count: Array) -> Any:
        return evaluate(hyperparameters(count), count)

    is_scheduled = callable(hyperparameters(count).learning_rate)
    tail = None
    if rule.has_tail:
        tail = (_sgd_tail if isinstance(rule, Sgd) else _adam_tail)(rule, at, is_scheduled, count)
    high, low = ledger.log_decay
    log_decay = (high, low) if decays and ledger.decay_high else None
    return LedgerScalars(
        at(count), jnp.float32(count), ledger.clock, tail, log_decay, jnp.float32(1)
    )


def _undecayed(optimizer: Optimizer) -> tuple[Any, Callable[[Array], Any]]:
    """Its rule and its hyperparameters. The ledger itself knows all about the decay."""
    hyperparameters: Callable[[Array], Any] = optimizer.hyperparameters
    if isinstance(optimizer.rule, Decoupled):
        return optimizer.rule.inner, lambda count: hyperparameters(count).inner
    return optimizer.rule, hyperparameters


def _sgd_tail(rule: Sgd, at: Callable[[Array], Any], is_scheduled: bool, count: Array) -> Tail:
    def step_size(count: Array) -> Array:
        h = at(count)
        rate = h.learning_rate if is_scheduled and not rule.lr_in_momentum else 1.0
        return rate * (h.momentum if rule.nesterov else jnp.ones_like(h.momentum))

    ratio = at(count).momentum
    return Tail(ratio, _reach(step_size, ratio, count), _recent_reach(step_size, ratio, count))


def _adam_tail(rule: Adam, at: Callable[[Array], Any], is_scheduled: bool, count: Array) -> Tail:
    def led_by_eps(count: Array) -> Array:
        h = at(count)
        return (h.learning_rate if is_scheduled else 1.0) * h.corrections.mu

    def led_by_nu(count: Array) -> Array:
        return led_by_eps(count) * lax.rsqrt(at(count).corrections.nu)

    h = at(count)
    ratio = h.b1 / jnp.sqrt(h.b2)
    by_nu, by_eps = _reach(led_by_nu, ratio, count), _reach(led_by_eps, h.b1, count)
    eps_scale = jnp.where(by_eps == 0, lax.rsqrt(h.corrections.nu), by_nu / by_eps)
    return Tail(ratio, by_nu, _recent_reach(led_by_nu, ratio, count), eps_scale)


def _reach(step_size: Callable[[Array], Array], ratio: Array, count: Array) -> Array:
    """The sum over k from 1 of `ratio**k * step_size(count + k - 1)`."""
    ahead = jnp.arange(_HORIZON, dtype=count.dtype)
    counts = jnp.minimum(count, jnp.iinfo(count.dtype).max - _HORIZON) + ahead
    terms = _power(ratio, ahead + 1.0) * _sizes(step_size, counts)
    return terms[:-1].sum() + terms[-1] / (1 - ratio)


def _recent_reach(step_size: Callable[[Array], Array], ratio: Array, count: Array) -> Array:
    behind = 2 ** jnp.arange(_HORIZON.bit_length(), dtype=count.dtype)
    return _sizes(step_size, jnp.maximum(count - behind, 0)).max() * ratio / (1 - ratio)


def _sizes(step_size: Callable[[Array], Array], counts: Array) -> Array:
    """Past the end of its run a schedule may be anything. No step was to be taken there."""
    sizes = jax.vmap(step_size)(counts)
    return jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, 0)


def _power(base: Array, exponent: Array) -> Array:
    return jnp.exp(exponent * jnp.maximum(jnp.log(base), -100))


def _read(stored: Array) -> Payment:
    is_part = stored >= 2.0**40
    is_whole = (stored > 0) & ~is_part
    bits = lax.bitcast_convert_type(stored.astype(jnp.float32), jnp.uint32)
    part_reach = lax.bitcast_convert_type(bits & ~_LEVEL_BITS, jnp.float32) * 2.0**-80
    share = jnp.where(is_part, ((bits & _LEVEL_BITS) / 32) ** 2, is_whole)
    return Payment(share, is_whole, rate=stored, reach=jnp.where(is_part, part_reach, -stored))
