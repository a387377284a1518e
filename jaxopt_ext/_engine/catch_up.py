"""Dense training at the lazy price: each listed row pays in advance for the steps it will miss.

After its last gradient a dense optimizer keeps moving a row, by a total that is `reach` times a
direction: its tail. A listed row takes its whole tail at once. When it is listed again it gives
back the part that the dense optimizer would not have spent yet, and takes the decay it missed.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.rule import Hyperparameters, Rule, Slots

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


@dataclass(frozen=True)
class Coasting(Rule):
    """A rule that knows in closed form what it does with gradients of zero."""

    def coast(self, h: Hyperparameters, slots: Slots, steps: Array) -> Slots:
        """The slots after so many steps without a gradient."""
        raise NotImplementedError

    def direction(self, h: Hyperparameters, slots: Slots, when: str) -> Array | None:
        """What `reach` multiplies, "before" or "after" this step; None if there is no tail."""
        raise NotImplementedError


@dataclass(frozen=True)
class CatchUp(Rule):
    inner: Coasting
    # The reach already holds the rates to come, so the rate at which a row paid is not needed.
    foresees_rate: bool

    @property
    def row_slots(self) -> tuple[str, ...]:  # type: ignore[override]
        return ROW_FIELDS

    @property
    def square_slots(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.inner.square_slots

    needs_blocks = True

    def reads_param(self, options: Collection[str]) -> bool:
        return self.inner.reads_param(options)

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots
    ) -> tuple[Array, Slots]:
        missed = (h.clock - slots["seen_at"]).astype(grad.dtype)
        coasted = {**slots, **self.inner.coast(h, slots, missed)}
        shift = self._settlement(h, slots, coasted, missed)
        changed = {"seen_at": h.clock + 1}
        if "weight_decay" in h:
            behind = (h.high_before - slots["decay_high"]) + (h.low_before - slots["decay_low"])
            shift += (param + shift) * (jnp.exp(behind) - 1)
            changed |= {"decay_high": h.high_after, "decay_low": h.low_after}

        update, new = self.inner(h, grad, param + shift, coasted)

        direction = self.inner.direction(h, new, "after")
        if direction is not None:
            reach = h.reach_after * (1 if self.foresees_rate else h.learning_rate)
            if h.lazy:
                update -= reach * direction
            # A rate of 0 must still mark the row as paid: the rates to come may not be 0.
            changed["account"] = jnp.maximum(h.learning_rate, 1e-30) if h.lazy else -reach
        return shift + update, changed | new

    def _settlement(self, h: Hyperparameters, then: Slots, now: Slots, missed: Array) -> Any:
        """What takes a row to where the dense optimizer has it, weight decay aside."""
        account = then["account"]
        paid = account > 0
        moments = {k: jnp.where(paid, x, then[k]) for k, x in now.items() if k not in ROW_FIELDS}
        direction = self.inner.direction(h, moments, "before")
        if direction is None:
            return 0
        rate = jnp.where(paid, account, h.learning_rate)
        unspent = h.reach_before * (1 if self.foresees_rate else rate)
        # After a dense step the tail is unpaid, and the part of it that was missed is paid late.
        late = account + unspent * power(h.tail_ratio, missed)
        amount = jnp.where(paid, unspent, jnp.where((account < 0) & (missed > 0), late, 0))
        return jnp.where(amount == 0, 0, amount * direction)


def power(base: Array, exponent: Array) -> Array:
    """`base ** exponent` for a base in [0, 1], in operations that every kernel backend has."""
    return jnp.exp(exponent * jnp.maximum(jnp.log(base), _LOG_OF_ZERO))


def reach(step_size: Callable[[Array], Any], ratio: Any, count: Array) -> Array:
    """The sum over k from 1 of `ratio**k * step_size(count + k - 1)`; NaN if it has none."""
    ahead = jnp.arange(HORIZON, dtype=count.dtype)
    counts = jnp.minimum(count, jnp.iinfo(count.dtype).max - HORIZON) + ahead
    terms = power(ratio, ahead + 1.0) * jax.vmap(step_size)(counts)
    return jnp.where(ratio < 1, terms[:-1].sum() + terms[-1] / (1 - ratio), jnp.nan)


def advance(ledger: Ledger, decay: Any) -> tuple[Ledger, Scalars]:
    """The ledger's own step, in which weights lose the fraction `decay`, and what rows read."""
    scalars = {"clock": ledger.clock}
    log_decay = ledger.log_decay
    if decay is not None:
        # One float would lose steps of 1e-7 once the total is near 1 (Knuth's two-sum).
        high, low = log_decay
        step = (
            jnp.maximum(jnp.log1p(-jnp.minimum(decay, 1.0)), _LOG_OF_ZERO).astype(low.dtype) + low
        )
        total = high + step
        taken = total - high
        log_decay = jnp.stack([total, (high - (total - taken)) + (step - taken)])
        scalars |= {"high_before": high, "low_before": low}
        scalars |= {"high_after": log_decay[0], "low_after": log_decay[1]}
    return ledger._replace(clock=ledger.clock + 1, log_decay=log_decay), scalars
