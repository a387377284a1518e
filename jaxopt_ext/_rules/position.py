"""Reading a stored table at its position."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.sharding import spec_of, vary_alike, with_automatic_sharding
from jaxopt_ext._rules import history
from jaxopt_ext._rules.catch_up import Settle, caught_up
from jaxopt_ext._rules.rule import Rule, Slots


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PositionState:
    """All that a table's position takes, but for the table. Its slots may be cut to some rows."""

    entries: Array
    slots: Slots
    rule: Rule = field(metadata={"static": True})

    @classmethod
    def of(cls, rule: Rule, entries: Any, *slots: Any) -> "PositionState":
        """From the slots in the order of their names."""
        return cls(entries, dict(zip(sorted(Settle(rule).slots), slots, strict=True)), rule)

    def position(self, rows: Array) -> Array:
        def read(self: PositionState, rows: Array) -> Array:
            return position(self.rule, history.look_up_in(self.entries), rows, self.slots)

        return with_automatic_sharding(read, spec_of(rows), *vary_alike((self, rows)))


def position(rule: Rule, look_up: history.LookUp, rows: Array, slots: Slots) -> Array:
    """The value that the dense optimizer has for some stored rows."""
    widen = partial(jax.lax.convert_element_type, new_dtype=at_least_float32(rows.dtype))
    entry = history.entry_at(rule, lambda index: widen(look_up(index)), slots["seen_at"])
    floats = {name: widen(x) for name, x in slots.items() if name != "seen_at"}
    shift, _ = caught_up(rule, entry, widen(rows), floats)
    return (widen(rows) + shift).astype(rows.dtype)
