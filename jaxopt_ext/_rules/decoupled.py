"""Weight decay that bypasses a rule's state, as in AdamW and in all of Keras's optimizers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from jaxopt_ext._rules.rule import Setting, Slots, Wrapper, decay_of, map_movements


class Hyperparameters(NamedTuple):
    inner: Any
    weight_decay: Any

    @property
    def loss(self) -> Any:
        """The share of a weight that a step takes away."""
        return self.inner.learning_rate * self.weight_decay


class Entry(NamedTuple):
    growth: Any  # What the weight gains for each unit of itself, which decay makes negative.
    inner: Any


@dataclass(frozen=True)
class Decoupled(Wrapper[Hyperparameters]):
    """Takes `learning_rate * weight_decay * w` from a weight, and then the inner rule's step."""

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        if h.weight_decay is None:
            return self.inner(h.inner, grad, param, slots, setting)
        decay = h.loss * param
        update, new = self.inner(h.inner, grad, param - decay, slots, setting)
        return update - decay, new

    @property
    def blank_entry(self) -> Entry:
        return Entry(0.0, self.inner.blank_entry)

    @property
    def moves_idle_rows(self) -> bool:
        return True

    def coasted(self, h: Hyperparameters, scale: Any, entry: Entry) -> Entry:
        if h.weight_decay is not None:
            entry = self._grown(entry, -scale * h.loss)
        return entry._replace(inner=self.inner.coasted(h.inner, scale, entry.inner))

    def followed_by(self, first: Entry, later: Entry) -> Entry:
        growth, inner = self._grown(first, later.growth)
        return Entry(growth, self.inner.followed_by(inner, later.inner))

    def _grown(self, entry: Entry, growth: Array) -> Entry:
        """Decay also shrinks what a tail has added to the weight so far."""
        inner = entry.inner
        if self.has_tail:
            inner = map_movements(lambda moved: moved + growth * moved, inner)
        return Entry(entry.growth + growth * (1 + entry.growth), inner)

    def catch_up(self, entry: Entry, param: Array, slots: Slots) -> tuple[Any, Slots]:
        moved, current = self.inner.catch_up(entry.inner, param, slots)
        return decay_of(param, entry.growth) + moved, current
