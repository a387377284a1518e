"""The rules for rows that lag: each is first taken to its position, by way of the history."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._rules import history
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots

SEEN_AT = "seen_at"  # The slot that holds, for each row, the clock when it was last up to date.


class Hyperparameters(NamedTuple):
    clock: Array  # At which the rows are up to date afterwards.
    inner: Any = None


@dataclass(frozen=True)
class Settle(Rule[Hyperparameters]):
    """Takes a row to its position, and takes no step."""

    is_optimizer = False

    inner: Rule

    @property
    def slots(self) -> dict[str, Slot]:
        stacks = self.inner.takes_stacks  # All row slots of a leaf have one shape.
        seen_at = Slot(per_row=True, stacks=stacks, dtype=jnp.dtype(jnp.uint32))
        return self.inner.slots | {SEEN_AT: seen_at}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        shift, current = caught_up(self.inner, setting.look_up, param, slots)
        return shift + jnp.zeros_like(grad), current | {SEEN_AT: h.clock}


@dataclass(frozen=True)
class CatchUp(Settle):
    """Takes a row to its position, and from there the step of the inner rule."""

    is_optimizer = True

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return self.inner.group_axes(ndim)

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        shift, current = caught_up(self.inner, setting.look_up, param, slots)
        update, new = self.inner(h.inner, grad, param + shift, current, setting)
        return shift + update, current | new | {SEEN_AT: h.clock}


def caught_up(rule: Rule, look_up: history.LookUp, param: Array, slots: Slots) -> tuple[Any, Slots]:
    """How far a stored row is from its position, and the slots of `rule` as they are now."""
    return rule.catch_up(history.entry_at(rule, look_up, slots[SEEN_AT]), param, slots)
