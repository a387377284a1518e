"""A row under `catch_up`: its step, and its settling.

The movement that a dense optimizer gives a row after its last gradient is the row's tail. A row
that is visited takes in advance the share of its tail that it expects to fall into its next gap.
That changes nothing for its position, but keeps the stored table close to the dense one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._rules import history
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots

_MEMORY = 0.7  # How much a row that is listed on every step keeps of the share that it paid.


class Now(NamedTuple):
    """What a row that is visited has to know of the present."""

    clock: Array
    entry: Any  # That of the history at `clock`. None if the row is to pay nothing in advance.


class CatchUpScalars(NamedTuple):
    inner: Any
    scale: Array  # By which a chain multiplies the update, where that has been folded in.
    now: Now


@dataclass(frozen=True)
class _WithHistory(Rule[Any]):
    inner: Rule

    @property
    def slots(self) -> dict[str, Slot]:
        stacks = self.inner.takes_stacks  # All row slots of a leaf have one shape.
        own = {"seen_at": Slot(per_row=True, stacks=stacks, dtype=jnp.dtype(jnp.uint32))}
        if self.inner.has_tail:
            own["paid"] = Slot(per_row=True, stacks=stacks, dtype=jnp.dtype(jnp.float32))
        return self.inner.slots | own

    def entry(self, slots: Slots, setting: Setting) -> Any:
        return history.entry_at(self.inner, setting.look_up, slots["seen_at"])

    def leaving(self, now: Now, slots: Slots, share: Array | None) -> tuple[Any, Slots]:
        """What a row with these `slots` pays in advance, and the row slots that say so."""
        if not self.inner.has_tail:
            return 0, {"seen_at": now.clock}
        if share is None or now.entry is None:
            return 0, {"seen_at": now.clock, "paid": jnp.zeros((), jnp.float32)}
        return self.inner.tail(now.entry, slots, share), {"seen_at": now.clock, "paid": share}


@dataclass(frozen=True)
class CatchUp(_WithHistory):
    """Takes a row to its position, and from there the step of the inner rule."""

    longest_gap: int = history.LONGEST_GAP  # Between two visits, for the closed form to hold.

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return self.inner.group_axes(ndim)

    def __call__(
        self, h: CatchUpScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        entry = self.entry(slots, setting)
        shift, current = caught_up(self.inner, entry, param, slots)
        update, new = self.inner(h.inner, grad, param + shift, current, setting)
        share = None
        if setting.lazy and self.inner.has_tail:
            share = _expected_share(self.inner.tail_left(entry), slots["paid"])
        advance, own = self.leaving(h.now, new, share)
        return shift + h.scale * update + advance, new | own


@dataclass(frozen=True)
class Settle(_WithHistory):
    """Takes a row to its position, and takes no step."""

    is_optimizer = False

    is_for_reading: bool = False  # The caller has asked for it, and so has done with the last step.

    def __call__(
        self, now: Now, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        shift, current = caught_up(self.inner, self.entry(slots, setting), param, slots)
        if self.is_for_reading:
            current |= self.inner.for_reading(param + shift, current)
        advance, own = self.leaving(now, current, slots.get("paid") if setting.lazy else None)
        return shift + advance + jnp.zeros_like(grad), current | own


def caught_up(rule: Rule, entry: Any, param: Array, slots: Slots) -> tuple[Any, Slots]:
    """How far a stored row is from its position, and the slots of `rule` as they are now."""
    refund = -rule.tail(entry, slots, slots["paid"]) if rule.has_tail else 0
    moved, current = rule.catch_up(entry, param + refund, slots)
    return refund + moved, current


def _expected_share(left: Array, paid: Array) -> Array:
    """That of the last gap. A short one says little, so it is averaged with those before it."""
    left = jnp.minimum(jnp.abs(left), 1)
    memory = _MEMORY * left
    return memory * paid + (1 - memory) * (1 - left)
