"""The norm of a table, a slot or an update, as a step that changes nothing.

Training loops log such norms. If the table's rows lag, the array is nowhere in memory, and
computing it would cost more than reading what is stored. As a rule, the norm gets the backends'
single pass over every row, which brings each row up to date and keeps only its sum of squares.
"""

from dataclasses import dataclass

import chex
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._rules.catch_up import PARAM, Settle, caught_up
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots

SQUARES = "squares"  # The slot that receives each row's sum of squares.
UPDATE = "update"


@dataclass(frozen=True)
class SquaredNorm(Rule[chex.ArrayTree]):
    is_optimizer = False
    has_update = False

    inner: Rule
    name: str  # `PARAM`, a slot's name, or `UPDATE` for the update of the inner rule's next step.
    lags: bool

    @property
    def slots(self) -> dict[str, Slot]:
        read = Settle(self.inner) if self.lags else self.inner
        return read.slots | {SQUARES: Slot(per_row=True)}

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim))

    def __call__(
        self, h: chex.ArrayTree, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        if self.lags:
            shift, slots = caught_up(self.inner, setting.look_up, param, slots)
            param = param + shift
        if self.name == UPDATE:
            value, _ = self.inner(h, grad, param, slots, setting)
        else:
            value = param if self.name == PARAM else slots[self.name]
        return jnp.zeros_like(grad), {SQUARES: setting.group_sum(value * value)}
