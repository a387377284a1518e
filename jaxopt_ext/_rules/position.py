"""Reading rows that lag as the dense optimizer has them, without changing what is stored."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import spec_of, vary_alike, with_automatic_sharding
from jaxopt_ext._rules import history
from jaxopt_ext._rules.catch_up import SEEN_AT, caught_up
from jaxopt_ext._rules.rule import Rule, Slots

PARAM = "param"  # The name of the table itself, among those of its slots.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PositionState:
    """All that it takes to bring one stored array up to date, but for that array."""

    entries: Array
    others: Slots  # The other arrays of its table, with `SEEN_AT`. All may be cut to some rows.
    rule: Rule = field(metadata={"static": True})
    name: str = field(default=PARAM, metadata={"static": True})  # That of the array.

    @jax.jit
    def position(self, rows: Array) -> Array:
        def read(self: PositionState, rows: Array) -> Array:
            look_up = history.look_up_in(self.entries)
            return position(self.rule, look_up, self.others | {self.name: rows}, self.name)

        return with_automatic_sharding(read, spec_of(rows), *vary_alike((self, rows)))


def position(rule: Rule, look_up: history.LookUp, stored: Slots, name: str) -> Array:
    """The value that the dense optimizer has for the array `name`."""
    wide = at_least_float32(*(x.dtype for key, x in stored.items() if key != SEEN_AT))
    arrays: dict[str, Any] = {k: x if k == SEEN_AT else x.astype(wide) for k, x in stored.items()}
    param: Any = arrays.get(PARAM)
    shift, slots = caught_up(rule, lambda index: look_up(index).astype(wide), param, arrays)
    value = param + shift if name == PARAM else slots[name]
    return jnp.broadcast_to(value, stored[name].shape).astype(stored[name].dtype)
