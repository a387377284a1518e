"""Brings the rows of a `History` up to date, which `catch_up` kept in state format 3.

It had one entry for each clock modulo 4096, stored field by field. Beside today's fields, an entry
held the tail that was to be expected, of which each row had `paid` a share in advance. An average
took each weight one visit late: the share of it that was still owed was `pending`.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._optimizers import adadelta, adam, sgd
from jaxopt_ext._rules import averaged, decoupled, tails
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, movements_of, root

_LENGTH = 4096


@dataclass(frozen=True)
class SettleHistory(Rule[None]):
    inner: Rule  # That of the optimizer, without an average.
    has_average: bool

    is_optimizer = False

    @property
    def slots(self) -> dict[str, Slot]:
        per_row = Slot(per_row=True, stacks=self.inner.takes_stacks)
        slots = self.inner.slots | {"seen_at": per_row._replace(dtype=jnp.dtype(jnp.uint32))}
        slots |= {"paid": per_row} if self.inner.has_tail else {}
        return slots | ({"average": Slot(), "pending": per_row} if self.has_average else {})

    @property
    def size(self) -> int:
        """That of the entries."""
        counter = itertools.count()
        slots: Any = dict.fromkeys(self.slots, 1.0)
        jax.eval_shape(lambda: self._caught_up(lambda: jnp.float32(next(counter)), 1.0, slots))
        return next(counter) * _LENGTH

    def __call__(
        self, h: None, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        place, starts = slots["seen_at"] % np.uint32(_LENGTH), itertools.count(0, _LENGTH)

        def next_field() -> Array:
            return setting.look_up(place + np.uint32(next(starts)))

        shift, current = self._caught_up(next_field, param, slots)
        return shift + jnp.zeros_like(grad), current

    def _caught_up(self, next_field: Callable[[], Array], param: Any, slots: Slots) -> Any:
        entry, paid = _entry(self.inner, next_field, slots)
        if not self.has_average:
            moved, current = self.inner.catch_up(entry, param - paid, slots)
            return moved - paid, current
        has_steps, last_rate, forgotten = next_field() > 0, next_field(), next_field()
        movements = tuple(next_field() for _ in movements_of(entry))
        due = jnp.where(has_steps, slots["pending"], 0)
        spreads = tuple(part.eps for part in tails.parts_of(entry))
        whole = averaged.Entry(entry, due + forgotten * (1 - due), movements, spreads)
        moved, current = averaged.Averaged(self.inner).catch_up(whole, param - paid, slots)
        pending = jnp.where(has_steps, last_rate, slots["pending"])
        average = (1 - pending) * current["average"] + pending * (param - paid + moved)
        return moved - paid, current | {"average": average}


def _entry(rule: Rule, next_field: Callable[[], Array], slots: Slots) -> tuple[Any, Any]:
    """Today's entry, and what the row has paid in advance."""
    if isinstance(rule, decoupled.Decoupled):
        growth = next_field()
        inner, paid = _entry(rule.inner, next_field, slots)
        return decoupled.Entry(growth, inner), paid
    if isinstance(rule, adam.Adam) and rule.has_tail:
        nu_kept, mu_kept, moved, *eps, root_share, reach, reach_eps = (
            next_field() for _ in range(9)
        )
        paid = slots["paid"] * reach * slots["mu"] / (root(slots["nu"]) + reach_eps)
        tail = (tails.Part(moved, tails.Spread(*eps)),)
        return adam.Entry(nu_kept, mu_kept, tail, root_share), paid
    if isinstance(rule, sgd.Sgd) and rule.has_tail:
        *fields, reach = (next_field() for _ in range(5))
        return sgd.Entry(*fields), slots["paid"] * reach * slots["trace"]
    if isinstance(rule, adam.Adam | sgd.Sgd | adadelta.Adadelta):
        return type(rule.blank_entry)(next_field()), 0
    return None, 0
