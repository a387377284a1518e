"""Small additions to a rule, which leave its entries as they are."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._rules.rule import Setting, Slot, Slots, Wrapper


class ScaledScalars(NamedTuple):
    inner: Any
    scale: Any


@dataclass(frozen=True)
class Scaled(Wrapper[ScaledScalars]):
    """Its update is multiplied by a number, as by a later member of a chain."""

    def __call__(
        self, h: ScaledScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        update, new = self.inner(h.inner, grad, param, slots, setting)
        return h.scale * update, new

    def coasted(self, h: ScaledScalars, scale: Any, entry: Any) -> Any:
        return self.inner.coasted(h.inner, scale * h.scale, entry)


class PausableScalars(NamedTuple):
    inner: Any  # None in a pause.


@dataclass(frozen=True)
class Pausable(Wrapper[PausableScalars]):
    """In a pause it changes nothing, so that an average around it can advance alone."""

    def __call__(
        self, h: PausableScalars, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        if h.inner is None:
            return jnp.zeros_like(grad), {}
        return self.inner(h.inner, grad, param, slots, setting)

    def without_decay(self, h: PausableScalars) -> PausableScalars:
        return h if h.inner is None else PausableScalars(self.inner.without_decay(h.inner))

    def decays_only_listed_rows(self, h: PausableScalars) -> bool:
        return h.inner is not None and super().decays_only_listed_rows(h)

    def why_no_closed_form(self, h: PausableScalars) -> str | None:
        return None if h.inner is None else super().why_no_closed_form(h)

    def coasted(self, h: PausableScalars, scale: Any, entry: Any) -> Any:
        return entry if h.inner is None else self.inner.coasted(h.inner, scale, entry)


@dataclass(frozen=True)
class WithListedRows(Wrapper[Any]):
    """For a step over every row: tells the inner rule which ones are listed, from a row slot."""

    @property
    def slots(self) -> dict[str, Slot]:
        return self.inner.slots | {"listed": Slot(per_row=True)}

    def __call__(
        self, h: Any, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        return self.inner(h, grad, param, slots, setting._replace(listed=slots["listed"]))
