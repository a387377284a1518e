"""The entries of a history: what the steps since each of the last ones have done to an idle row.

A row with no gradient moves in a way that depends only on its state and on the step at which it
was last visited. So its position, the value that the dense optimizer has for it now, follows in
closed form from that step's entry.

The entries are one vector. It holds each field in turn, for each clock modulo `LENGTH`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._rules.rule import Rule

LENGTH = 4096  # Steps. A power of two, so that the clock may wrap.
# Between two visits to a row. After `LENGTH` steps its entry would already be the newest again.
LONGEST_GAP = LENGTH // 2
_LARGEST = 1e30  # A tail that grows must stay finite, or a moment of zero would turn it into NaN.

# From indices to those elements of the entries. Each backend has its own.
LookUp = Callable[[Array], Array]


def blank(rule: Rule, dtype: DTypeLike) -> Array:
    """Entries that change no row."""
    return jnp.repeat(jnp.array(jax.tree.leaves(rule.blank_entry), dtype), LENGTH)


def size(rule: Rule) -> int:
    return len(jax.tree.leaves(rule.blank_entry)) * LENGTH


def entry_at(rule: Rule, look_up: LookUp, seen_at: Array) -> Any:
    """That of the rows that were last visited at this clock."""
    structure: Any = jax.tree.structure(rule.blank_entry)
    place = _place(seen_at)
    starts = (np.uint32(field * LENGTH) for field in range(structure.num_leaves))
    return structure.unflatten([look_up(place + start) for start in starts])


def look_up_in(entries: Any) -> LookUp:
    return lambda index: entries.at[index].get(mode="promise_in_bounds")


@partial(jax.jit, static_argnums=0, inline=True)
def advanced(rule: Rule, entries: Array, h: Any, scale: Array, clock: Array) -> Array:
    """After a step that ends at `clock`. Its own entry takes the place of the oldest."""
    structure: Any = jax.tree.structure(rule.blank_entry)
    older = rule.coasted(h, scale, structure.unflatten(list(entries.reshape(-1, LENGTH))))
    is_newest = lax.iota(jnp.uint32, LENGTH) == _place(clock)

    def merged(newest: Array, others: Array) -> Array:
        return jnp.where(is_newest, newest, others).astype(entries.dtype)

    fields = jax.tree.leaves(jax.tree.map(merged, rule.newest_entry(h, scale), older))
    return jnp.clip(jnp.concatenate(fields), -_LARGEST, _LARGEST)


def _place(clock: Array) -> Array:
    return clock & np.uint32(LENGTH - 1)
