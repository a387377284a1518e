"""The hash table from keys to rows. The number of a key's slot is its row.

A key hashes to two buckets of eight slots, and lives in one of those sixteen. A new key takes an
empty one, or else evicts the key that was used longest ago. Time is told by a *clock* that counts
the calls of `Vocabulary.assign`. A key that was used in the present call, `now`, is never evicted.

New keys are inserted in parallel, a chunk at a time. In each round every waiting key claims its
best slot. Of those that claim the same one, the first wins, and the others try again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.queues import CHUNK, over_chunks, queued
from jaxopt_ext._vocabulary.keys import are_equal, hashed

BUCKET = 8  # Eight keys fill a cache line.
EMPTY = 0  # The `used_at` of an empty slot. The clock skips this value.
_OLDEST = np.uint32(2**32 - 1)


class Slots(NamedTuple):
    keys: Array  # uint32[capacity, 2]; zeros in an empty slot.
    used_at: Array  # uint32[capacity]: the clock of the call that last used each.


class Placed(NamedTuple):
    slots: Slots
    rows: Array  # Each key's row, or the capacity if it has none.
    fresh: Array  # The row, at the first appearance of a key that is new, and elsewhere padding.
    evicted: Array


class _Claims(NamedTuple):
    used_at: Array
    is_waiting: Array
    won: Array  # For each key, its slot or padding.
    evicted: Array


def empty(capacity: int) -> Slots:
    return Slots(jnp.zeros((capacity, 2), jnp.uint32), jnp.full(capacity, EMPTY, jnp.uint32))


def candidates(capacity: int, keys: Array) -> Array:
    """Returns each key's `[2, BUCKET]` slots: one bucket in each half of the table."""
    size, buckets = min(BUCKET, capacity), -(-capacity // BUCKET)
    half = -(-buckets // 2)
    first = hashed(keys, 0) % np.uint32(half)
    second = np.uint32(half) + hashed(keys, 1) % np.uint32(max(1, buckets - half))
    # If the capacity is not a multiple of the size, the last bucket overlaps the one before.
    starts = jnp.minimum(jnp.stack([first, second], -1).astype(jnp.int32) * BUCKET, capacity - size)
    return starts[..., None] + jnp.arange(size, dtype=jnp.int32)


def find(slots: Slots, keys: Array) -> Array:
    """Returns the row of each of `keys[n, 2]`, or the capacity if it has none."""
    capacity = len(slots.keys)

    def first_match(places: Array, is_match: Array) -> Array:
        return jnp.where(is_match, places, capacity).min((-2, -1))

    places = candidates(capacity, keys)
    rows = first_match(places, are_equal(_buckets(slots.keys, places), keys[:, None, None]))
    # Only the key 0 looks like an empty slot, so the others need not read `used_at`.
    zero = jnp.zeros((1, 2), jnp.uint32)
    places = candidates(capacity, zero)
    is_held = are_equal(_buckets(slots.keys, places), zero) & (_buckets(slots.used_at, places) > 0)
    return jnp.where(are_equal(keys, zero), first_match(places, is_held), rows)


def insert(slots: Slots, keys: Array, rows: Array, is_new: Array, now: Array) -> Placed:
    """Finds slots for the keys that are new, among those that were not used at `now`."""

    def place_chunk(_: Array, chunks: list[Array], placed: Placed) -> Placed:
        (positions,) = chunks
        own = _insert_chunk(placed.slots, indexing.take(keys, positions), positions >= 0, now)
        rows = indexing.put(placed.rows, positions, own.rows)
        fresh = indexing.put(placed.fresh, positions, own.fresh)
        return Placed(own.slots, rows, fresh, placed.evicted + own.evicted)

    queue = queued(jnp.arange(len(keys), dtype=jnp.int32), is_new)
    nothing_fresh = jnp.full_like(rows, PADDING)
    return over_chunks(place_chunk, [queue], Placed(slots, rows, nothing_fresh, jnp.uint32(0)))


def _insert_chunk(slots: Slots, keys: Array, is_given: Array, now: Array) -> Placed:
    capacity, positions = len(slots.keys), jnp.arange(CHUNK, dtype=jnp.int32)
    places = candidates(capacity, keys)

    def first_of(is_alike: Array) -> Array:
        """Returns the position of the first True in each row of a square matrix."""
        return jnp.where(is_alike, positions, CHUNK).min(1)

    first_copy = first_of(are_equal(keys[:, None], keys) & is_given)
    known = find(slots, keys)  # An earlier chunk may have had the same key.

    def claim(claims: _Claims) -> _Claims:
        used_at, is_waiting, won, evicted = claims
        target, age = _oldest(used_at, places, now)
        is_waiting &= age > 0
        wins = is_waiting & (first_of((target[:, None] == target) & is_waiting) == positions)
        evicted += (wins & (age <= _OLDEST - BUCKET)).sum(dtype=jnp.uint32)
        # All that is read from `used_at` must be at hand before the write, or XLA copies it.
        target, is_waiting, evicted = lax.optimization_barrier(
            (jnp.where(wins, target, PADDING), is_waiting & ~wins, evicted)
        )
        return _Claims(touched(used_at, target, now), is_waiting, jnp.maximum(won, target), evicted)

    is_waiting = (first_copy == positions) & (known == capacity)
    start = _Claims(slots.used_at, is_waiting, jnp.full_like(positions, PADDING), jnp.uint32(0))
    used_at, _, won, evicted = lax.while_loop(lambda x: x.is_waiting.any(), claim, start)
    rows = indexing.take(jnp.where(won >= 0, won, known), first_copy)
    return Placed(Slots(indexing.put(slots.keys, won, keys), used_at), rows, won, evicted)


def _oldest(used_at: Array, places: Array, now: Array) -> tuple[Array, Array]:
    """Returns each key's least recently used slot, and how many calls ago it was used."""
    times = _buckets(used_at, places)
    # Buckets fill from their start, so this prefers the empty slot of the emptier one.
    if_empty = _OLDEST - jnp.arange(places.shape[-1], dtype=jnp.uint32)
    ages = jnp.where(times == EMPTY, if_empty, jnp.minimum(now - times, _OLDEST - BUCKET))
    age = ages.max((1, 2))
    return jnp.where(ages == age[:, None, None], places, len(used_at)).min((1, 2)), age


def touched(used_at: Array, rows: Array, now: Array) -> Array:
    return indexing.put(used_at, rows, jnp.broadcast_to(now, rows.shape))


def _buckets(array: Array, places: Array) -> Array:
    """Returns `array[places]`, and reads each bucket as one slice."""

    def read(start: Array) -> Array:
        return lax.dynamic_slice_in_dim(
            array, start, places.shape[-1], allow_negative_indices=False
        )

    return jax.vmap(jax.vmap(read))(places[..., 0])
