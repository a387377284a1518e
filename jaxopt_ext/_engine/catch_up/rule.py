"""The step of a row under `catch_up`, and its settlement.

After its last gradient a dense optimizer keeps moving a row, by a total that is a reach times a
direction: its tail. A listed row expects its next gap to be like its last ones, and takes at once
the share of the tail that falls into such a gap. When it is listed again it is settled: it takes or
gives back the difference from what the dense optimizer has spent, and takes the decay it missed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._engine.catch_up import account
from jaxopt_ext._engine.catch_up.outlook import CatchUpScalars, Reach, Tail, power
from jaxopt_ext._engine.rule import H, Rule, Setting, Slot, Slots


class Earlier(NamedTuple):
    reach: Reach  # As far as `direction` reads it.
    # The factor by which the reach has grown since lies between these, if the rate is constant.
    least_growth: Any
    most_growth: Any


@dataclass(frozen=True)
class Coasting(Rule[H]):
    """A rule that knows in closed form what it does with gradients of zero."""

    def coast(self, h: H, slots: Slots, steps: Array) -> Slots:
        """The slots after so many steps without a gradient."""
        raise NotImplementedError

    def direction(self, h: H, slots: Slots, reach: Reach) -> Array:
        """What `reach` multiplies."""
        raise NotImplementedError

    def earlier(self, h: H, reach: Reach, steps: Array) -> Earlier:
        """What is known of the tail that began so many steps before that of `reach`."""
        return Earlier(reach, least_growth=1, most_growth=1)


class Settled(NamedTuple):
    """A row as the dense optimizer has it before this step."""

    shift: Any  # From where the row stands.
    slots: Slots  # Those of the inner rule.
    missed: Array


@dataclass(frozen=True)
class CatchUp(Rule[CatchUpScalars]):
    inner: Coasting
    # The reach already holds the rates to come, so the rate at which a row paid is not needed.
    foresees_rate: bool
    decays: bool

    @property
    def slots(self) -> dict[str, Slot]:
        ledger = {
            "seen_at": Slot(per_row=True, dtype=jnp.dtype(jnp.uint32)),
            "account": Slot(per_row=True),
        }
        if self.decays:
            part = Slot(per_row=True, dtype=jnp.dtype(jnp.float32))
            ledger |= {"decay_high": part, "decay_low": part}
        return self.inner.slots | ledger

    def without_decay(self, h: CatchUpScalars) -> CatchUpScalars:
        inner = self.inner.without_decay(h.inner)
        return h._replace(inner=inner, decay_before=None, decay_after=None)

    def __call__(
        self, h: CatchUpScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        settled = self.settled(h, param, slots)
        update, new = self.inner(h.inner, grad, param + settled.shift, settled.slots, setting)
        changed = {"seen_at": h.clock + 1}
        if h.decay_after:
            changed |= {"decay_high": h.decay_after.high, "decay_low": h.decay_after.low}
        if h.tail:
            rate = h.inner.learning_rate
            reach = self.at_rate(h.tail.after, rate)
            changed["account"] = account.unpaid(reach)
            if setting.lazy:
                expected = _expected_share(h.tail, account.read(slots["account"]), settled.missed)
                share, changed["account"] = account.pay(expected, reach, rate, h.clock)
                update -= share * reach * self.inner.direction(h.inner, new, h.tail.after)
        return settled.shift + update, changed | new

    def settled(self, h: CatchUpScalars, param: Array, slots: Slots) -> Settled:
        missed = (h.clock - slots["seen_at"]).astype(param.dtype)
        coasted = self.inner.coast(h.inner, slots, missed)
        shift = self._refund(h, slots, coasted, missed)
        if h.decay_before:
            high, low = h.decay_before
            behind = (high - slots["decay_high"]) + (low - slots["decay_low"])
            shift += (param + shift) * (jnp.exp(behind) - 1)
        return Settled(shift, coasted, missed)

    def at_rate(self, reach: Reach, rate: Array) -> Array:
        return reach.size if self.foresees_rate else reach.size * rate

    def _refund(self, h: CatchUpScalars, then: Slots, now: Slots, missed: Array) -> Any:
        """What a row has paid, less what the dense optimizer has spent on it since."""
        if h.tail is None:
            return 0
        own = account.read(then["account"])
        earlier = self.inner.earlier(h.inner, h.tail.before, missed)
        left = power(h.tail.ratio, missed)
        if self.foresees_rate:
            gap = _gap_under_a_schedule(h.tail, own.reach, left)
        else:
            gap = _gap_at_one_rate(
                h.tail.before.size * h.inner.learning_rate, own.reach, left, earlier
            )
        overpaid = own.share * own.reach - jnp.where(missed == 0, 0, gap.spent)

        # As all that is ahead, less what the row owes of it: with a large `eps`, Adam's direction
        # changes during a gap.
        ahead = jnp.where(own.is_whole, self.at_rate(h.tail.before, own.rate), gap.ahead)
        owed = jnp.where(own.is_whole, 0, gap.ahead * left - overpaid)
        refund = ahead * self.inner.direction(h.inner, now, h.tail.before)
        refund -= owed * self.inner.direction(h.inner, then, earlier.reach)
        return jnp.where(own.is_whole | (overpaid != 0), refund, 0)


class Gap(NamedTuple):
    """A gap has spent the reach that was ahead before it, less what is left of that after it.

    So a new rate would count as spent over the whole tail, and kick the row, if nothing held it.
    """

    ahead: Array
    spent: Array


def _gap_under_a_schedule(tail: Tail, reach_then: Array, left: Array) -> Gap:
    most = jnp.maximum(2 * reach_then, tail.recent) * (1 - left)
    return Gap(tail.before.size, _within(reach_then - tail.before.size * left, 0, most))


def _gap_at_one_rate(reach_now: Array, reach_then: Array, left: Array, earlier: Earlier) -> Gap:
    least, most = reach_then * earlier.least_growth, reach_then * earlier.most_growth
    ahead = _within(reach_now, least, most)
    return Gap(ahead, reach_then - ahead * left)


def _expected_share(tail: Tail, own: account.Account, missed: Array) -> Array:
    """That of the last gap. A short one says little, so it is averaged with those before it."""
    left = power(tail.ratio, missed)
    memory = 0.7 * left
    return memory * own.share + (1 - memory) * (1 - left)


def _within(x: Array, least: Any, most: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, least), most)


class SettleScalars(NamedTuple):
    step: CatchUpScalars  # Of the step that would come next.
    scale: Array  # By which a chain multiplies that step's update.


@dataclass(frozen=True)
class Settle(Rule[SettleScalars]):
    """Takes a row to where the dense optimizer has it, and takes no step."""

    catch_up: CatchUp

    is_optimizer = False

    @property
    def slots(self) -> dict[str, Slot]:
        return self.catch_up.slots

    def __call__(
        self, h: SettleScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        step = h.step
        settled = self.catch_up.settled(step, param, slots)
        changed = {"seen_at": step.clock}
        if step.decay_before:
            changed |= {"decay_high": step.decay_before.high, "decay_low": step.decay_before.low}
        if step.tail:
            reach = self.catch_up.at_rate(step.tail.before, step.inner.learning_rate)
            changed["account"] = account.unpaid(reach)
        return h.scale * settled.shift + jnp.zeros_like(param), changed | settled.slots
