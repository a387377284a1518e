"""An exponential average of the weights, kept beside a rule."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._rules.rule import Setting, Slot, Slots, Wrapper, map_movements, movements_of
from jaxopt_ext._rules.tails import Spread, parts_of, with_spreads


class Hyperparameters(NamedTuple):
    inner: Any
    rate: Any  # 1 - decay.
    restarts: Any  # 1 if the average first becomes a copy of the weights, and otherwise 0.


class Entry(NamedTuple):
    inner: Any
    forgotten: Any  # The share of the average that the steps have replaced.
    movements: tuple[Any, ...]  # The average of those of `inner`.
    spreads: tuple[Spread, ...]  # Of the parts of a tail, as the average weighs their steps.


@dataclass(frozen=True)
class Averaged(Wrapper[Hyperparameters]):
    @property
    def slots(self) -> dict[str, Slot]:
        return self.inner.slots | {"average": Slot()}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        update, new = self.inner(h.inner, grad, param, slots, setting)
        average = _towards(slots["average"], param, h.restarts)
        return update, new | {"average": _towards(average, param + update, h.rate)}

    @property
    def blank_entry(self) -> Entry:
        inner = self.inner.blank_entry
        movements, spreads = (0.0,) * len(movements_of(inner)), (Spread(),) * len(parts_of(inner))
        return Entry(inner, 0.0, movements, spreads)

    @property
    def lags_with_table(self) -> bool:
        return True

    def coasted(self, h: Hyperparameters, scale: Any, entry: Entry) -> Entry:
        entry = _averaging(entry, h.restarts)
        entry = entry._replace(inner=self.inner.coasted(h.inner, scale, entry.inner))
        return _averaging(entry, h.rate)

    def followed_by(self, first: Entry, later: Entry) -> Entry:
        # The movement of the first steps, and then the average of that of the later ones.
        through = self.inner.followed_by(first.inner, _on_average(later))
        movements = tuple(
            total + (1 - later.forgotten) * (mean - moved)
            for total, mean, moved in zip(
                movements_of(through), first.movements, movements_of(first.inner), strict=True
            )
        )
        inner = self.inner.followed_by(first.inner, later.inner)
        forgotten = _towards(first.forgotten, 1.0, later.forgotten)
        spreads = _spreads(first, later.forgotten)
        return Entry(inner, forgotten, movements, spreads)

    def catch_up(self, entry: Entry, param: Array, slots: Slots) -> tuple[Any, Slots]:
        moved, current = self.inner.catch_up(entry.inner, param, slots)
        moved_on_average, _ = self.inner.catch_up(_on_average(entry), param, slots)
        average = _towards(slots["average"], param, entry.forgotten) + moved_on_average
        return moved, current | {"average": average}


def _towards(average: Any, latest: Any, share: Any) -> Array:
    """With a share of 1, nothing is left of `average`: not its rounding, and not a NaN."""
    return jnp.where(share == 1, latest, average + share * (latest - average))


def _averaging(entry: Entry, share: Array) -> Entry:
    """`entry`, after that share of the average has been replaced by the weight."""
    pairs = zip(entry.movements, movements_of(entry.inner), strict=True)
    movements = tuple(_towards(mean, latest, share) for mean, latest in pairs)
    forgotten = _towards(entry.forgotten, 1.0, share)
    return Entry(entry.inner, forgotten, movements, _spreads(entry, share))


def _spreads(entry: Entry, share: Array) -> tuple[Spread, ...]:
    """Those of the average, once that share of it has been replaced."""
    pairs = zip(parts_of(_on_average(entry)), parts_of(entry.inner), strict=True)
    return tuple(
        mean.eps.merged((1 - share) * mean.moved, latest.eps, share * latest.moved)
        for mean, latest in pairs
    )


def _on_average(entry: Entry) -> Any:
    """The inner entry, with the average of its movements in their place."""
    means = iter(entry.movements)
    return with_spreads(map_movements(lambda _: next(means), entry.inner), entry.spreads)
