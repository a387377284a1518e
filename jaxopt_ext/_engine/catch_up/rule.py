"""Dense training at the lazy price: each listed row pays in advance for the steps it will miss.

After its last gradient a dense optimizer keeps moving a row, by a total that is `reach` times a
direction: its tail. A listed row takes its whole tail at once. When it is listed again it gives
back the part that the dense optimizer would not have spent yet, and takes the decay it missed.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._engine.catch_up.outlook import CatchUpScalars, Reach, power
from jaxopt_ext._engine.rule import H, Rule, Setting, Slot, Slots


@dataclass(frozen=True)
class Coasting(Rule[H]):
    """A rule that knows in closed form what it does with gradients of zero."""

    def coast(self, h: H, slots: Slots, steps: Array) -> Slots:
        """The slots after so many steps without a gradient."""
        raise NotImplementedError

    def direction(self, h: H, slots: Slots, reach: Reach) -> Array:
        """What `reach` multiplies."""
        raise NotImplementedError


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
        missed = (h.clock - slots["seen_at"]).astype(grad.dtype)
        coasted = self.inner.coast(h.inner, slots, missed)
        shift = self._settlement(h, slots, coasted, missed)
        changed = {"seen_at": h.clock + 1}
        if h.decay_before and h.decay_after:
            high, low = h.decay_before
            behind = (high - slots["decay_high"]) + (low - slots["decay_low"])
            shift += (param + shift) * (jnp.exp(behind) - 1)
            changed |= {"decay_high": h.decay_after.high, "decay_low": h.decay_after.low}

        update, new = self.inner(h.inner, grad, param + shift, coasted, setting)

        if h.tail:
            rate = h.inner.learning_rate
            reach = self._at_rate(h.tail.after, rate)
            if setting.lazy:
                update -= reach * self.inner.direction(h.inner, new, h.tail.after)
                # A rate of 0 must still mark the row as paid: the rates to come may not be 0.
                changed["account"] = jnp.maximum(rate, 1e-30)
            else:
                changed["account"] = -reach
        return shift + update, changed | new

    def _settlement(self, h: CatchUpScalars, then: Slots, now: Slots, missed: Array) -> Any:
        """What takes a row to where the dense optimizer has it, weight decay aside."""
        if h.tail is None:
            return 0
        account = then["account"]
        paid = account > 0
        unspent = self._at_rate(h.tail.before, jnp.where(paid, account, h.inner.learning_rate))
        # After a dense step the tail is unpaid, and the part of it that was missed is paid late.
        owes = (account < 0) & (missed > 0)
        late = jnp.where(owes, account + unspent * power(h.tail.ratio, missed), 0)
        amount = jnp.where(paid, unspent, late)
        moments = {name: jnp.where(paid, x, then[name]) for name, x in now.items()}
        direction = self.inner.direction(h.inner, moments, h.tail.before)
        return jnp.where(amount == 0, 0, amount * direction)

    def _at_rate(self, reach: Reach, rate: Array) -> Array:
        return reach.size if self.foresees_rate else reach.size * rate
