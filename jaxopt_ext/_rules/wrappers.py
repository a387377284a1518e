"""Rules that add something to another rule: a scale, a pause, weight decay, or an average.

Decay and averages also act in idle steps, so they extend the inner rule's entry (see
`catch_up.py`). They can do so for any inner rule thanks to one convention. The fields of an entry
that are named `growth` or `moved` are its *movements*, and the distance that `Rule.catch_up` moves
a row is linear in them. So to shrink or to average that distance, for all rows at once, a wrapper
shrinks or averages those fields.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._rules.rule import H, Rule, Setting, Slot, Slots, decay_of
from jaxopt_ext._rules.tails import Spread, parts_of, with_spreads

_MOVEMENTS = "growth", "moved"


def movements_of(entry: chex.ArrayTree) -> list[Array]:
    return [x for path, x in jax.tree.leaves_with_path(entry) if path[-1].name in _MOVEMENTS]


def _map_movements(fn: Callable[[Array], Array], entry: chex.ArrayTree) -> chex.ArrayTree:
    return jax.tree.map_with_path(
        lambda path, x: fn(x) if path[-1].name in _MOVEMENTS else x, entry
    )


@dataclass(frozen=True)
class Wrapper(Rule[H]):
    """Leaves everything to the inner rule, whose hyperparameters are `h.inner`."""

    inner: Rule

    @property
    def slots(self) -> dict[str, Slot]:
        return self.inner.slots

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return self.inner.group_axes(ndim)

    @property
    def empty_entry(self) -> chex.ArrayTree:
        return self.inner.empty_entry

    def compose(self, first: chex.ArrayTree, later: chex.ArrayTree) -> chex.ArrayTree:
        return self.inner.compose(first, later)

    def catch_up(
        self, entry: chex.ArrayTree, param: Array, slots: Slots
    ) -> tuple[chex.Numeric, Slots]:
        return self.inner.catch_up(entry, param, slots)

    @property
    def moves_idle_rows(self) -> bool:
        return self.inner.moves_idle_rows

    def decays_only_listed_rows(self, h: Any) -> bool:
        return h.inner is not None and self.inner.decays_only_listed_rows(h.inner)

    def why_no_closed_form(self, h: Any) -> str | None:
        return None if h.inner is None else self.inner.why_no_closed_form(h.inner)


class ScaledScalars(NamedTuple):
    inner: chex.ArrayTree
    scale: chex.Numeric


@dataclass(frozen=True)
class Scaled(Wrapper[ScaledScalars]):
    """Multiplies the update by a number, in the place of a later member of a chain."""

    def __call__(
        self, h: ScaledScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        update, new = self.inner(h.inner, grad, param, slots, setting)
        return h.scale * update, new

    def add_idle_step(
        self, h: ScaledScalars, scale: chex.Numeric, entry: chex.ArrayTree
    ) -> chex.ArrayTree:
        return self.inner.add_idle_step(h.inner, scale * h.scale, entry)


class PausableScalars(NamedTuple):
    inner: chex.ArrayTree  # None in a pause.


@dataclass(frozen=True)
class Pausable(Wrapper[PausableScalars]):
    """Can *pause*: take a step that changes nothing, in which an `Averaged` around it still moves.

    Keras advances its average in that way in the calls that only accumulate a gradient.
    """

    def __call__(
        self, h: PausableScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        if h.inner is None:
            return jnp.zeros_like(grad), {}
        return self.inner(h.inner, grad, param, slots, setting)

    def without_decay(self, h: PausableScalars) -> PausableScalars:
        return h if h.inner is None else PausableScalars(self.inner.without_decay(h.inner))

    def add_idle_step(
        self, h: PausableScalars, scale: chex.Numeric, entry: chex.ArrayTree
    ) -> chex.ArrayTree:
        return entry if h.inner is None else self.inner.add_idle_step(h.inner, scale, entry)


@dataclass(frozen=True)
class WithListedRows(Wrapper[chex.ArrayTree]):
    """Tells the inner rule which rows the gradient lists, in a step that visits every row.

    Adam's `weight_decay` applies only to those rows, and a gradient of zero does not identify them.
    """

    @property
    def slots(self) -> dict[str, Slot]:
        return self.inner.slots | {"listed": Slot(per_row=True)}

    def __call__(
        self, h: chex.ArrayTree, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        return self.inner(h, grad, param, slots, setting._replace(listed=slots["listed"]))


class DecoupledScalars(NamedTuple):
    inner: chex.ArrayTree
    weight_decay: chex.Numeric  # None if it is off.

    @property
    def shrinkage(self) -> Array:
        """The share of a weight that one step takes away."""
        return self.inner.learning_rate * self.weight_decay


class DecoupledEntry(NamedTuple):
    growth: chex.Numeric  # The steps multiply the weight by `1 + growth`.
    inner: chex.ArrayTree


@dataclass(frozen=True)
class Decoupled(Wrapper[DecoupledScalars]):
    """Subtracts `learning_rate * weight_decay * w` before the inner step, as AdamW and Keras do."""

    def __call__(
        self, h: DecoupledScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        if h.weight_decay is None:
            return self.inner(h.inner, grad, param, slots, setting)
        decay = h.shrinkage * param
        update, new = self.inner(h.inner, grad, param - decay, slots, setting)
        return update - decay, new

    @property
    def empty_entry(self) -> DecoupledEntry:
        return DecoupledEntry(0.0, self.inner.empty_entry)

    def add_idle_step(
        self, h: DecoupledScalars, scale: chex.Numeric, entry: DecoupledEntry
    ) -> DecoupledEntry:
        if h.weight_decay is not None:
            entry = self._decayed(entry, -scale * h.shrinkage)
        return entry._replace(inner=self.inner.add_idle_step(h.inner, scale, entry.inner))

    def compose(self, first: DecoupledEntry, later: DecoupledEntry) -> DecoupledEntry:
        growth, inner = self._decayed(first, later.growth)
        return DecoupledEntry(growth, self.inner.compose(inner, later.inner))

    def _decayed(self, entry: DecoupledEntry, growth: Array) -> DecoupledEntry:
        """Multiplies by `1 + growth` both the weight and what momentum has added to it so far."""
        inner = _map_movements(lambda moved: moved + growth * moved, entry.inner)
        return DecoupledEntry(entry.growth + growth * (1 + entry.growth), inner)

    def catch_up(self, entry: DecoupledEntry, param: Array, slots: Slots) -> tuple[Array, Slots]:
        moved, current = self.inner.catch_up(entry.inner, param, slots)
        return decay_of(param, entry.growth) + moved, current

    @property
    def moves_idle_rows(self) -> bool:
        return True


class AveragedScalars(NamedTuple):
    inner: chex.ArrayTree
    rate: chex.Numeric  # 1 - decay.
    restarts: chex.Numeric  # 1 to reset the average to the weights before this step, and else 0.


class AveragedEntry(NamedTuple):
    inner: chex.ArrayTree
    forgotten: chex.Numeric  # The share of the stored average that the steps have replaced.
    movements: tuple[chex.Numeric, ...]  # The running average of each movement of `inner`.
    spreads: tuple[Spread, ...]  # The statistics of each part of Adam's tail, averaged likewise.

    def averaged_inner(self) -> chex.ArrayTree:
        """Returns an inner entry that moves a row by the running average of its movement."""
        means = iter(self.movements)
        return with_spreads(_map_movements(lambda _: next(means), self.inner), self.spreads)

    def blended(self, share: Array) -> "AveragedEntry":
        """Returns the entry after `share` of the average has been replaced by the weight."""
        pairs = zip(self.movements, movements_of(self.inner), strict=True)
        movements = tuple(_blend(mean, latest, share) for mean, latest in pairs)
        forgotten = _blend(self.forgotten, 1.0, share)
        return AveragedEntry(self.inner, forgotten, movements, self.blended_spreads(share))

    def blended_spreads(self, share: Array) -> tuple[Spread, ...]:
        pairs = zip(parts_of(self.averaged_inner()), parts_of(self.inner), strict=True)
        return tuple(
            mean.eps.merged((1 - share) * mean.moved, latest.eps, share * latest.moved)
            for mean, latest in pairs
        )


@dataclass(frozen=True)
class Averaged(Wrapper[AveragedScalars]):
    """Keeps an exponential average of the weights in one more slot.

    During idle steps the weight is the stored weight plus a movement. So afterwards the average is
    a blend of the stored average and the stored weight, plus the running average of the movement.
    """

    @property
    def slots(self) -> dict[str, Slot]:
        return self.inner.slots | {"average": Slot()}

    def __call__(
        self, h: AveragedScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        update, new = self.inner(h.inner, grad, param, slots, setting)
        average = _blend(slots["average"], param, h.restarts)
        return update, new | {"average": _blend(average, param + update, h.rate)}

    @property
    def empty_entry(self) -> AveragedEntry:
        inner = self.inner.empty_entry
        movements = (0.0,) * len(movements_of(inner))
        return AveragedEntry(inner, 0.0, movements, (Spread(),) * len(parts_of(inner)))

    def add_idle_step(
        self, h: AveragedScalars, scale: chex.Numeric, entry: AveragedEntry
    ) -> AveragedEntry:
        entry = entry.blended(h.restarts)
        entry = entry._replace(inner=self.inner.add_idle_step(h.inner, scale, entry.inner))
        return entry.blended(h.rate)

    def compose(self, first: AveragedEntry, later: AveragedEntry) -> AveragedEntry:
        # These would be the averaged movements, had the average equalled the weight after `first`.
        # It differed by `mean - moved`, and the later steps keep a share of that difference.
        without_difference = self.inner.compose(first.inner, later.averaged_inner())
        terms = movements_of(without_difference), first.movements, movements_of(first.inner)
        movements = tuple(
            total + (1 - later.forgotten) * (mean - moved)
            for total, mean, moved in zip(*terms, strict=True)
        )
        inner = self.inner.compose(first.inner, later.inner)
        forgotten = _blend(first.forgotten, 1.0, later.forgotten)
        return AveragedEntry(inner, forgotten, movements, first.blended_spreads(later.forgotten))

    def catch_up(self, entry: AveragedEntry, param: Array, slots: Slots) -> tuple[Array, Slots]:
        moved, current = self.inner.catch_up(entry.inner, param, slots)
        moved_on_average, _ = self.inner.catch_up(entry.averaged_inner(), param, slots)
        average = _blend(slots["average"], param, entry.forgotten) + moved_on_average
        return moved, current | {"average": average}

    @property
    def lags_with_table(self) -> bool:
        return True


def _blend(average: chex.Numeric, latest: chex.Numeric, share: chex.Numeric) -> Array:
    """Moves `average` towards `latest`. A share of 1 gives `latest` exactly, even from a NaN."""
    return jnp.where(share == 1, latest, average + share * (latest - average))
