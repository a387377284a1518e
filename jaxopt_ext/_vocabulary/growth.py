"""Moves every key to a larger hash table, on the host.

Keys are inserted as usual, except that none may be evicted. The few that find both of their buckets
full are placed afterwards, as in cuckoo hashing, by moving other keys to their other bucket.
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._vocabulary import slots
from jaxopt_ext._vocabulary.slots import EMPTY, Slots

_BATCH = 2**14


@usual_promotion()
def moved(old: Slots, capacity: int) -> tuple[Slots, np.ndarray]:
    """Returns the new slots, and the old row of each one's key, or the old capacity if empty."""
    keys, used_at = jax.device_get(old)
    no_key = len(keys)
    held = np.flatnonzero(used_at != EMPTY)
    old_rows, new, left_over = np.full(capacity, no_key), slots.empty(capacity), []
    for start in range(0, len(held), _BATCH):
        batch = held[start : start + _BATCH]
        padded = np.resize(keys[batch], (min(_BATCH, len(held)), 2))  # Repeats change nothing.
        new, rows = _inserted(new, padded)
        rows = np.asarray(rows)[: len(batch)]
        old_rows[rows[rows < capacity]] = batch[rows < capacity]
        left_over += batch[rows == capacity].tolist()
    for row in left_over:
        _place_by_moving_others(old_rows, row, keys)

    def in_new_places(array: np.ndarray) -> Array:
        return jnp.asarray(np.concatenate([array, np.zeros_like(array[:1])])[old_rows])

    return Slots(in_new_places(keys), in_new_places(used_at)), old_rows


@jax.jit(donate_argnums=0)
def _inserted(held: Slots, keys: Array) -> tuple[Slots, Array]:
    """Inserts a batch of keys, and evicts none.

    `slots.insert` never evicts a key that was used at the time that it is given as its last
    argument. Every batch passes the same time, so that protects all the keys of earlier batches.
    """
    none = jnp.full(len(keys), len(held.keys), jnp.int32)
    placed = slots.insert(held, keys, none, jnp.ones(len(keys), bool), jnp.uint32(EMPTY + 1))
    return placed.slots, placed.rows


_candidates = jax.jit(slots.candidates, static_argnums=0)


def _place_by_moving_others(old_rows: np.ndarray, row: int, keys: np.ndarray) -> None:
    """Searches breadth first for the shortest chain of moves that frees a slot for that key."""
    capacity, no_key = len(old_rows), len(keys)
    wanted_by: dict[int, int | None] = {}  # For a slot, the slot whose key would move there.
    waiting = collections.deque[int | None]([None])
    while waiting:
        slot = waiting.popleft()
        key = keys[row if slot is None else old_rows[slot]]
        for place in np.ravel(_candidates(capacity, key)).tolist():
            if place in wanted_by:
                continue
            wanted_by[place] = slot
            if old_rows[place] == no_key:
                return _shift(old_rows, wanted_by, place, row)
            waiting.append(place)
    raise ValueError(
        f"A capacity of {capacity} has no room for all of the keys. Pass a larger one."
    )


def _shift(old_rows: np.ndarray, wanted_by: dict[int, int | None], free: int, row: int) -> None:
    """Makes the moves of that chain, starting with the one into the free slot."""
    while (source := wanted_by[free]) is not None:
        old_rows[free], free = old_rows[source], source
    old_rows[free] = row
