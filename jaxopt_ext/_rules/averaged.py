"""An exponential average of the weights, kept beside a rule.

A step cannot know the weight that it leaves: a chain may yet scale its update, and the caller may
round or project the row. So it notes the share of the average that is `pending`, and the row's
next visit takes that share from the weight that it finds.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._rules.rule import MOVEMENT_FIELDS, Setting, Slot, Slots, Wrapper


class Hyperparameters(NamedTuple):
    inner: Any
    rate: Any  # 1 - decay.


class Entry(NamedTuple):
    inner: Any
    has_steps: Any  # 0 or 1.
    pending: Any  # The rate of the last of its steps. The next two fields are for the others.
    forgotten: Any  # The share of the average that they have replaced.
    movements: tuple[Any, ...]  # The average of those of `inner`.


@dataclass(frozen=True)
class Averaged(Wrapper[Hyperparameters]):
    @property
    def slots(self) -> dict[str, Slot]:
        pending = Slot(per_row=True, stacks=self.inner.takes_stacks, dtype=jnp.dtype(jnp.float32))
        return self.inner.slots | {"average": Slot(), "pending": pending}

    def without_decay(self, h: Hyperparameters) -> Hyperparameters:
        return h._replace(inner=self.inner.without_decay(h.inner))

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        update, new = self.inner(h.inner, grad, param, slots, setting)
        return update, new | self.for_reading(param, slots) | {"pending": h.rate}

    def for_reading(self, param: Array, slots: Slots) -> Slots:
        average = _towards(slots["average"], param, slots["pending"])
        return {"average": average, "pending": jnp.zeros((), jnp.float32)}

    @property
    def blank_entry(self) -> Entry:
        return _before_any_step(self.inner.blank_entry)

    @property
    def moves_idle_rows(self) -> bool:
        """Even if they stay, whatever writes to one must first let its average catch up."""
        return True

    def decays_only_listed_rows(self, h: Hyperparameters) -> bool:
        return self.inner.decays_only_listed_rows(h.inner)

    def why_no_closed_form(self, h: Hyperparameters) -> str | None:
        return self.inner.why_no_closed_form(h.inner)

    def newest_entry(self, h: Hyperparameters, scale: Array) -> Entry:
        return _before_any_step(self.inner.newest_entry(h.inner, scale))

    def coasted(self, h: Hyperparameters, scale: Array, entry: Entry) -> Entry:
        pairs = zip(entry.movements, _movements(entry.inner), strict=True)
        movements = tuple(_towards(mean, latest, entry.pending) for mean, latest in pairs)
        forgotten = _towards(entry.forgotten, 1.0, entry.pending)
        inner = self.inner.coasted(h.inner, scale, entry.inner)
        return Entry(inner, 1.0, h.rate, forgotten, movements)

    def catch_up(self, entry: Entry, param: Array, slots: Slots) -> tuple[Any, Slots]:
        moved, current = self.inner.catch_up(entry.inner, param, slots)
        mean_entry = _with_movements(entry.inner, entry.movements)
        moved_on_average, _ = self.inner.catch_up(mean_entry, param, slots)
        has_steps = entry.has_steps > 0
        due = jnp.where(has_steps, slots["pending"], 0)
        share = _towards(due, 1.0, entry.forgotten)
        average = _towards(slots["average"], param, share) + moved_on_average
        pending = jnp.where(has_steps, entry.pending, slots["pending"])
        return moved, current | {"average": average, "pending": pending}


def _towards(average: Any, latest: Any, share: Any) -> Array:
    """With a share of 1, nothing is left of `average`: not its rounding, and not a NaN."""
    return jnp.where(share == 1, latest, average + share * (latest - average))


def _before_any_step(inner: Any) -> Entry:
    return Entry(inner, 0.0, 0.0, 0.0, (0.0,) * len(_movements(inner)))


def _movements(entry: Any) -> list[Any]:
    return [x for path, x in jax.tree.leaves_with_path(entry) if path[-1].name in MOVEMENT_FIELDS]


def _with_movements(entry: Any, movements: tuple[Any, ...]) -> Any:
    given = iter(movements)
    return jax.tree.map_with_path(
        lambda path, x: next(given) if path[-1].name in MOVEMENT_FIELDS else x, entry
    )
