"""Dense training at the lazy price: each listed row pays in advance for the steps it will miss.

After its last gradient a dense optimizer keeps moving a row, by a total that is `reach` times a
direction: its tail. A listed row takes its whole tail at once. When it is listed again it gives
back the part that the dense optimizer would not have spent yet, and takes the decay it missed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._engine.rule import H, Rule, Setting, Slot, Slots

HORIZON = 128  # Steps of a tail that are summed one by one; the rest is a geometric series.
_LOG_OF_ZERO = -100.0  # Its exponential is 0 in float32, and 0 times it is not NaN.


class Ledger(NamedTuple):
    """What `catch_up` adds to a state. All but the first two fields have one number a row."""

    clock: Array  # The steps taken, modulo 2**32: unlike `count` it never stops.
    log_decay: Array  # The log of all weight decay so far, as a sum of two floats.
    seen_at: optax.Params  # The clock when the row was last updated.
    account: optax.Params  # The rate at which its tail was paid, or minus the reach it still owes.
    decay_high: optax.Params | None  # `log_decay` when the row was last updated.
    decay_low: optax.Params | None


ROW_FIELDS = Ledger._fields[2:]


class Reach(NamedTuple):
    """How far a tail that begins at some step goes."""

    size: Array
    eps_scale: Array | None = None  # How much Adam's `eps` weighs over that tail.


class Tail(NamedTuple):
    ratio: Any  # By which each of its steps shrinks.
    before: Reach  # Beginning with this step,
    after: Reach  # and with the next.


class Outlook(NamedTuple):
    """What happens to a row that has no gradient; None for what does not."""

    tail: Tail | None
    missed_decay: Any  # The fraction of its weight that it loses in this step.


class LogDecay(NamedTuple):
    high: Array
    low: Array


class CatchUpScalars(NamedTuple):
    inner: Any
    clock: Array
    tail: Tail | None
    decay_before: LogDecay | None
    decay_after: LogDecay | None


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


def power(base: ArrayLike, exponent: Array) -> Array:
    """`base ** exponent` for a base in [0, 1], in operations that every kernel backend has."""
    return jnp.exp(exponent * jnp.maximum(jnp.log(base), _LOG_OF_ZERO))


def reach(step_size: Callable[[Array], ArrayLike], ratio: Any, count: Array) -> Array:
    """The sum over k from 1 of `ratio**k * step_size(count + k - 1)`; NaN if it has none."""
    ahead = jnp.arange(HORIZON, dtype=count.dtype)
    counts = jnp.minimum(count, jnp.iinfo(count.dtype).max - HORIZON) + ahead
    terms = power(ratio, ahead + 1.0) * jax.vmap(step_size)(counts)
    return jnp.where(ratio < 1, terms[:-1].sum() + terms[-1] / (1 - ratio), jnp.nan)


def advance(ledger: Ledger, inner: Any, outlook: Outlook) -> tuple[Ledger, CatchUpScalars]:
    """The ledger's own step, and the scalars of `CatchUp` around the `inner` rule's."""
    scalars = CatchUpScalars(inner, ledger.clock, outlook.tail, None, None)
    ledger = ledger._replace(clock=ledger.clock + 1)
    if outlook.missed_decay is None:
        return ledger, scalars
    before = LogDecay(*jnp.asarray(ledger.log_decay))
    after = _decayed(before, outlook.missed_decay)
    scalars = scalars._replace(decay_before=before, decay_after=after)
    return ledger._replace(log_decay=jnp.stack(after)), scalars


def _decayed(so_far: LogDecay, fraction: Array) -> LogDecay:
    # One float would lose steps of 1e-7 once the total is near 1 (Knuth's two-sum).
    high, low = so_far
    log_kept = jnp.maximum(jnp.log1p(-jnp.minimum(fraction, 1.0)), _LOG_OF_ZERO)
    step = log_kept.astype(low.dtype) + low
    total = high + step
    taken = total - high
    return LogDecay(total, (high - (total - taken)) + (step - taken))
