"""Brings the rows of state formats 1 and 2 up to date.

After its last gradient a row's momentum goes on moving it. That movement is its *tail*, and equals
`reach * direction`: the direction is `trace` or `mu / (sqrt(nu) + eps)`, and the reach sums the
sizes of all the steps to come. These formats moved a row by a share of its tail at once, and noted
that payment in the row's `account`, as one float:

    0 or less      Nothing was paid. The float is minus the reach.
    up to 2**40    The whole tail was paid. The float is the learning rate at that time.
    2**40 or more  A part was paid. The float is the reach times 2**80, except that its last five
                   bits hold a level, and the share is `(level / 32)**2`.

To convert a row, take back what it has paid beyond what the dense optimizer has spent since
`seen_at`, and apply the decay that it has missed. `log_decay` is the log of all weight decay so far
as a sum of two floats, and a row's `decay_high` and `decay_low` are that sum at `seen_at`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._optimizers import adam, sgd
from jaxopt_ext._rules.formula import evaluate
from jaxopt_ext._rules.rule import Slots
from jaxopt_ext._rules.wrappers import Decoupled
from jaxopt_ext._upkeep.arguments import Saved

_HORIZON = 128  # The steps of a tail that were summed one by one. The rest was a geometric series.
_LEVEL_BITS = np.uint32(31)
_DECAY_OF_SLOT = {"mu": "b1", "nu": "b2", "trace": "momentum"}


class Tail(NamedTuple):
    """The tail that would begin with the next step."""

    ratio: Array  # The size of each of its steps, over that of the one before.
    reach: Array
    recent_reach: Array  # The reach if every step had the largest of the recent rates.
    eps_scale: Array  # For Adam, the factor by which `eps` counts over the whole tail.


class Payment(NamedTuple):
    """A decoded account."""

    share: Array
    is_whole: Array
    rate: Array  # It is known only for a whole payment.
    reach: Array  # It includes the rates, and is known only for other payments.


class Converter:
    def __init__(self, optimizer: Optimizer, ledger: Saved, count: Array) -> None:
        rule, is_decoupled = optimizer.rule, isinstance(optimizer.rule, Decoupled)
        if isinstance(rule, Decoupled):  # The ledger has all that is needed of that decay.
            rule = rule.inner
        if not isinstance(rule, adam.Adam | sgd.Sgd):
            raise ValueError(f"old_state has a ledger, which {optimizer.name} never kept.")

        def given(count: Array) -> Any:
            h: Any = optimizer.hyperparameters(count)
            return h.inner if is_decoupled else h

        def at(count: Array) -> Any:
            return evaluate(given(count), count)

        self._rule, self._ledger, self._count, self._h = rule, ledger, count, at(count)
        # A reach includes the learning rates if they vary. Otherwise it is for a rate of 1.
        self._includes_rates = is_scheduled = callable(given(count).learning_rate)
        self._tail = None
        if isinstance(rule, sgd.Sgd) and "trace" in rule.slots:
            self._includes_rates |= rule.lr_in_momentum
            self._tail = _sgd_tail(rule, at, is_scheduled, count)
        elif "mu" in rule.slots:
            self._tail = _adam_tail(at, is_scheduled, count)

    def __call__(
        self, param: Array, slots: Slots, by_row: Callable[[str], Array], decays: bool
    ) -> tuple[Array, Slots]:
        """Returns how far the weights have to move, and the new slots."""
        missed = (jnp.asarray(self._ledger["clock",]) - by_row("seen_at")).astype(param.dtype)
        now = {x: _power(getattr(self._h, _DECAY_OF_SLOT[x]), missed) * slots[x] for x in slots}
        shift = jnp.zeros_like(param)
        if self._tail is not None:
            shift += self._refund(self._tail, _payment(by_row("account")), slots, now, missed)
        if decays and any(names[0] == "decay_high" for names in self._ledger):
            high, low = jnp.asarray(self._ledger["log_decay",])
            behind = (high - by_row("decay_high")) + (low - by_row("decay_low"))
            shift += (param + shift) * (jnp.exp(behind) - 1)
        return shift, now

    def _refund(self, tail: Tail, paid: Payment, then: Slots, now: Slots, missed: Array) -> Array:
        """Returns what a row has paid, less what the dense optimizer has spent on it since."""
        left = _power(tail.ratio, missed)  # The share of the tail that is still to come.
        least_growth, most_growth, eps_scale_then = self._drift(tail, missed)
        # Past rates were not recorded. The clips keep a new rate from moving the row too far.
        if self._includes_rates:
            ahead = whole = tail.reach
            most = jnp.maximum(2 * paid.reach, tail.recent_reach) * (1 - left)
            spent = jnp.clip(paid.reach - ahead * left, 0, most)
        else:
            whole = tail.reach * paid.rate
            bounds = paid.reach * least_growth, paid.reach * most_growth
            ahead = jnp.clip(tail.reach * self._h.learning_rate, *bounds)
            spent = paid.reach - ahead * left
        overpaid = paid.share * paid.reach - jnp.where(missed == 0, 0, spent)
        owed = jnp.where(paid.is_whole, 0, ahead * left - overpaid)
        refund = jnp.where(paid.is_whole, whole, ahead) * self._direction(now, tail.eps_scale)
        refund -= owed * self._direction(then, eps_scale_then)
        return jnp.where(paid.is_whole | (overpaid != 0), refund, 0)

    def _direction(self, slots: Slots, eps_scale: Array | float) -> Array:
        if isinstance(self._rule, sgd.Sgd):
            return -slots["trace"] if self._rule.lr_in_momentum else slots["trace"]
        size = jnp.sqrt(slots["nu"] + self._h.eps_root * eps_scale**2) + self._h.eps * eps_scale
        return slots["mu"] / jnp.where(size == 0, 1, size)

    def _drift(self, tail: Tail, missed: Array) -> tuple[Array | float, ...]:
        """Returns how Adam's bias corrections have changed a tail since a row's last update.

        These are two bounds on the factor by which its reach has grown, and its `eps_scale` then.
        """
        if isinstance(self._rule, sgd.Sgd):
            return 1.0, 1.0, 1.0
        b1, b2, now = self._h.b1, self._h.b2, self._count + 1.0
        then = jnp.maximum(now - missed, 1)
        mu_change = (1 - _power(b1, then)) / (1 - _power(b1, now))

        def nu_change(lifetimes: float) -> Array:
            """Compares the corrections of `nu` in the tails that begin `now` and `then`.

            Each is read `lifetimes / (1 - b1)` steps after its tail begins.
            """
            later = lifetimes / self._h.one_minus_b1
            return jnp.sqrt((1 - _power(b2, now + later)) / (1 - _power(b2, then + later)))

        return mu_change * nu_change(2), nu_change(0), tail.eps_scale / nu_change(0.5)


def _sgd_tail(
    rule: sgd.Sgd, at: Callable[[Array], sgd.Hyperparameters], is_scheduled: bool, count: Array
) -> Tail:
    ratio = jnp.asarray(at(count).momentum)

    def step_size(count: Array) -> Array:
        rate = at(count).learning_rate if is_scheduled and not rule.lr_in_momentum else 1.0
        return rate * (ratio if rule.nesterov else jnp.ones_like(ratio))

    reach, recent = _reach(step_size, ratio, count), _recent_reach(step_size, ratio, count)
    return Tail(ratio, reach, recent, eps_scale=jnp.ones_like(ratio))


def _adam_tail(
    at: Callable[[Array], adam.Hyperparameters], is_scheduled: bool, count: Array
) -> Tail:
    def size_if_eps_dominates(count: Array) -> Array:
        h = at(count)
        return (h.learning_rate if is_scheduled else 1.0) * h.corrections.mu

    def size(count: Array) -> Array:
        return size_if_eps_dominates(count) * lax.rsqrt(at(count).corrections.nu)

    h = at(count)
    ratio = h.b1 / jnp.sqrt(h.b2)
    reach, by_eps = _reach(size, ratio, count), _reach(size_if_eps_dominates, h.b1, count)
    eps_scale = jnp.where(by_eps == 0, lax.rsqrt(h.corrections.nu), reach / by_eps)
    return Tail(ratio, reach, _recent_reach(size, ratio, count), eps_scale)


def _reach(step_size: Callable[[Array], Array], ratio: Array, count: Array) -> Array:
    """Returns the sum over k from 1 of `ratio**k * step_size(count + k - 1)`."""
    ahead = jnp.arange(_HORIZON, dtype=count.dtype)
    counts = jnp.minimum(count, jnp.iinfo(count.dtype).max - _HORIZON) + ahead
    terms = _power(ratio, ahead + 1.0) * _sizes(step_size, counts)
    return terms[:-1].sum() + terms[-1] / (1 - ratio)


def _recent_reach(step_size: Callable[[Array], Array], ratio: Array, count: Array) -> Array:
    behind = 2 ** jnp.arange(_HORIZON.bit_length(), dtype=count.dtype)
    return _sizes(step_size, jnp.maximum(count - behind, 0)).max() * ratio / (1 - ratio)


def _sizes(step_size: Callable[[Array], Array], counts: Array) -> Array:
    """Past the end of its run a schedule may be negative or NaN, which counts as no step."""
    sizes = jax.vmap(step_size)(counts)
    return jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, 0)


def _power(base: Array, exponent: Array) -> Array:
    return jnp.exp(exponent * jnp.maximum(jnp.log(base), -100))


def _payment(account: Array) -> Payment:
    is_part = account >= 2.0**40
    is_whole = (account > 0) & ~is_part
    bits = lax.bitcast_convert_type(account.astype(jnp.float32), jnp.uint32)
    part_reach = lax.bitcast_convert_type(bits & ~_LEVEL_BITS, jnp.float32) * 2.0**-80
    share = jnp.where(is_part, ((bits & _LEVEL_BITS) / 32) ** 2, is_whole)
    return Payment(share, is_whole, rate=account, reach=jnp.where(is_part, part_reach, -account))
