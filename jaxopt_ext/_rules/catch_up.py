"""Catching up: taking at once all the steps that a row has missed.

A dense optimizer moves every row in every step, because momentum and weight decay also act where
the gradient is zero. Call such a step *idle* for that row. We want the dense optimizer's values
at the cost of the rows that are used. So an unused row is left as it is stored, it *lags*, and its
idle steps are taken in closed form when it is next needed.

Take SGD with momentum `m`. An idle step does `trace *= m` and then `w -= rate * trace`. So after
`k` of them, with the rates `rate_1` to `rate_k`,

    trace_k = kept * trace        kept  = m**k
    w_k     = w + moved * trace   moved = -(rate_1 * m + rate_2 * m**2 + ... + rate_k * m**k)

`kept` and `moved` depend on the steps that were missed, but not on the row. The few numbers that
sum up a run of idle steps in this way are an *entry*. A rule with a closed form defines
`empty_entry` (here kept = 1 and moved = 0), `add_idle_step` and `compose`, which build entries, and
`catch_up`, which applies one to a row. Decay and averages are linear too, and only add fields.
Adam's movement is not linear in its slots, and needs the one approximation: see `tails.py`.

A *clock* counts the steps, and each row has a slot `seen_at` with the clock at which it was last up
to date. The *history* (`history.py`) gives, for any earlier clock, the entry from then until now.
So a row's *position*, the value that the dense optimizer has for it now, is

    shift, slots = rule.catch_up(history[seen_at], w, slots)
    position = w + shift

This module has the three uses of that formula. `CatchUp` goes on to take a real step, `Settle` only
stores the result, and `position` only reads it.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import spec_of, vary_alike, with_automatic_sharding
from jaxopt_ext._rules import history
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots

SEEN_AT = "seen_at"
PARAM = "param"  # The key of the table itself, in a dict that also holds its slots.


class Hyperparameters(NamedTuple):
    clock: Array  # The new value of `seen_at`.
    inner: chex.ArrayTree = None


@dataclass(frozen=True)
class Settle(Rule[Hyperparameters]):
    """Brings rows up to date, and ignores the gradient."""

    is_optimizer = False

    inner: Rule

    @property
    def slots(self) -> dict[str, Slot]:
        # In a stack `[tables, rows, width]`, each row gets its own `seen_at` only if the rule is
        # elementwise. A row slot or a reduction may span several rows, which must then lag as one.
        stacks = not (self.inner.row_slots or self.inner.group_axes(3))
        seen_at = Slot(per_row=True, stacks=stacks, dtype=jnp.dtype(jnp.uint32))
        return self.inner.slots | {SEEN_AT: seen_at}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        shift, current = caught_up(self.inner, setting.look_up, param, slots)
        return shift + jnp.zeros_like(grad), current | {SEEN_AT: h.clock}


@dataclass(frozen=True)
class CatchUp(Settle):
    """Brings rows up to date, and then takes the step of the inner rule."""

    is_optimizer = True

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return self.inner.group_axes(ndim)

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        shift, current = caught_up(self.inner, setting.look_up, param, slots)
        update, new = self.inner(h.inner, grad, param + shift, current, setting)
        return shift + update, current | new | {SEEN_AT: h.clock}


def position(rule: Rule, look_up: history.LookUp, stored: Slots, name: str) -> Array:
    """Returns the value that the dense optimizer has now for `stored[name]`."""
    wide = at_least_float32(*(x.dtype for key, x in stored.items() if key != SEEN_AT))
    arrays = {key: x if key == SEEN_AT else x.astype(wide) for key, x in stored.items()}
    param: Any = arrays.get(PARAM)  # It is absent if only the slots lag.
    shift, slots = caught_up(rule, lambda index: look_up(index).astype(wide), param, arrays)
    value = param + shift if name == PARAM else slots[name]
    return jnp.broadcast_to(value, stored[name].shape).astype(stored[name].dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PositionState:
    """What a lookup needs, beside the rows that it has read, to bring those rows up to date."""

    entries: Array  # `History.entries`.
    others: Slots  # The table's other arrays and `SEEN_AT`. The caller cuts them to the same rows.
    rule: Rule = field(metadata={"static": True})
    name: str = field(default=PARAM, metadata={"static": True})  # The array that is being read.

    @jax.jit
    def position(self, rows: Array) -> Array:
        def read(self: PositionState, rows: Array) -> Array:
            look_up = history.look_up_in(self.entries)
            return position(self.rule, look_up, self.others | {self.name: rows}, self.name)

        return with_automatic_sharding(read, spec_of(rows), *vary_alike((self, rows)))


def caught_up(
    rule: Rule, look_up: history.LookUp, param: Array, slots: Slots
) -> tuple[chex.Numeric, Slots]:
    """Returns how far a stored row has yet to move, and its slots once it has."""
    return rule.catch_up(history.entry_at(rule, look_up, slots[SEEN_AT]), param, slots)
