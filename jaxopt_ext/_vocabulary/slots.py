"""The hash table from keys to rows.

Each row records its key, and the time of its last use. Time is told by a *clock* that counts the
calls of `Vocabulary.assign`. A key's row is found through *slots*, of which there are 1.5 for each
row, in buckets of 16. A key hashes to two buckets, and to a *tag*. Its slot, in one of those
buckets, holds the tag in its high bits and the row's number plus 1 in the others. So only the few
rows whose tag matches have to be read.

New keys are placed in their order, by these rules:

1. If both of its buckets are full, a key is turned away. A bucket holds 10.5 keys on average, and
   since each key goes to the emptier of its two, the fullest has only a few more. So this happens
   only to keys that were chosen to collide.
2. If a row is free, the key takes the first such row, and the next slot of its emptier bucket.
3. Otherwise it takes the row and the slot of the key in its buckets that was used longest ago. If
   all of those were used in the present call, `now`, it is turned away.

The code here places a chunk of keys at once, with the same result as placing them one by one.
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

BUCKET = 16  # These slots fill a cache line.
EMPTY = 0  # An empty slot, and the `used_at` of a free row. The clock skips this value.


class Slots(NamedTuple):
    """Pickles name this class. Those of version 0.4 lack the last two fields."""

    keys: Array  # uint32[capacity, 2]: the key of each row, or zeros.
    used_at: Array  # uint32[capacity]: the clock of the call that last used each row.
    buckets: Array = None  # type: ignore[assignment]  # uint32[an even number, BUCKET]
    next_row: Array = None  # type: ignore[assignment]  # int32: no row before it is free.


class Query(NamedTuple):
    """Keys, with their hashes."""

    keys: Array  # uint32[n, 2]
    buckets: Array  # int32[n, 2]: one in each half of the table.
    tags: Array  # uint32[n]


class Placed(NamedTuple):
    slots: Slots
    rows: Array  # Each key's row, or the capacity if it has none.
    fresh: Array  # The row, at the first appearance of a key that is new, and elsewhere padding.
    evicted: Array


def empty(capacity: int) -> Slots:
    # Fewer than 32 keys cannot fill both buckets of a single pair. A larger table has a pair for
    # every 21 rows, and spare pairs, since a small number of buckets fills unevenly.
    half = 1 if capacity < 2 * BUCKET else capacity // 21 + 2
    return Slots(
        keys=jnp.zeros((capacity, 2), jnp.uint32),
        used_at=jnp.full(capacity, EMPTY, jnp.uint32),
        buckets=jnp.full((2 * half, BUCKET), EMPTY, jnp.uint32),
        next_row=jnp.zeros((), jnp.int32),
    )


def query_for(slots: Slots, keys: Array) -> Query:
    half = np.uint32(len(slots.buckets) // 2)
    buckets = jnp.stack([hashed(keys, 0) % half, half + hashed(keys, 1) % half], -1)
    return Query(keys, buckets.astype(jnp.int32), hashed(keys, 5) & ~row_bits(slots))


def row_bits(slots: Slots) -> np.uint32:
    """Returns the mask for the part of a slot that is not its tag."""
    return np.uint32(2 ** len(slots.keys).bit_length() - 1)


def find(slots: Slots, query: Query) -> Array:
    """Returns the row of each key, or the capacity if it has none."""
    capacity = len(slots.keys)
    # A slot that is empty or has another tag gives a number beyond the rows.
    rows = (_contents(slots, query) ^ query.tags[:, None]) - 1
    rows = jnp.minimum(rows, np.uint32(capacity)).astype(jnp.int32)
    is_own = are_equal(_at(slots.keys, rows), query.keys[:, None])
    return jnp.where(is_own, rows, capacity).min(1)


def insert(slots: Slots, query: Query, rows: Array, is_new: Array, now: Array) -> Placed:
    """Marks the known keys' `rows` as used, and then places the keys that are new."""

    def place_chunk(_: Array, chunks: list[Array], placed: Placed) -> Placed:
        (positions,) = chunks
        chunk = jax.tree.map(lambda x: _at(x, positions), query)
        own = _insert_chunk(placed.slots, chunk, positions >= 0, now)
        rows = indexing.put(placed.rows, positions, own.rows)
        fresh = indexing.put(placed.fresh, positions, own.fresh)
        return Placed(own.slots, rows, fresh, placed.evicted + own.evicted)

    slots = slots._replace(used_at=_touched(slots.used_at, rows, now))
    queue = queued(jnp.arange(len(rows), dtype=jnp.int32), is_new)
    nothing_fresh = jnp.full_like(rows, PADDING)
    return over_chunks(place_chunk, [queue], Placed(slots, rows, nothing_fresh, jnp.uint32(0)))


def _insert_chunk(slots: Slots, query: Query, is_given: Array, now: Array) -> Placed:
    capacity, positions = len(slots.keys), jnp.arange(CHUNK, dtype=jnp.int32)
    is_copy = are_equal(query.keys[:, None], query.keys) & is_given
    first_copy = jnp.where(is_copy, positions, CHUNK).min(1)
    known = lax.optimization_barrier(find(slots, query))  # An earlier chunk may have had the key.

    is_waiting = (first_copy == positions) & (known == capacity)
    slots, free_rows, is_waiting = _take_free_rows(slots, query, is_waiting, now)
    slots, evicted_rows = _evict(slots, query, is_waiting, now)
    fresh = jnp.maximum(free_rows, evicted_rows)
    rows = _at(jnp.where(fresh >= 0, fresh, known), first_copy)
    return Placed(slots, rows, fresh, (evicted_rows >= 0).sum(dtype=jnp.uint32))


def _take_free_rows(
    slots: Slots, query: Query, is_waiting: Array, now: Array
) -> tuple[Slots, Array, Array]:
    """Returns the new slots, each key's row or padding, and which keys came too late for one."""
    free = _free_rows(slots, is_waiting.sum(dtype=jnp.int32))
    room = jnp.tile(jnp.arange(BUCKET, 0, -1, dtype=jnp.uint32), 2)  # So the emptier bucket wins.
    may_claim = (_contents(slots, query) == EMPTY) & is_waiting[:, None] & (free[0] >= 0)
    claimed = _claim(query, jnp.where(may_claim, room, 0))

    has_slot = claimed >= 0
    offered = _at(free, jnp.cumsum(has_slot, dtype=jnp.int32) - has_slot)
    rows, is_late = jnp.where(has_slot, offered, PADDING), is_waiting & (offered < 0)
    next_row = jnp.where(is_late.any(), len(slots.keys), rows.max() + 1)
    slots = slots._replace(next_row=jnp.maximum(slots.next_row, next_row))
    return _written(slots, query, claimed, rows, now), rows, is_late


def _free_rows(slots: Slots, wanted: Array) -> Array:
    """Returns a chunk with the first free rows, at least `wanted` if there are so many.

    They follow one another, except in a vocabulary that was saved by version 0.4.
    """
    capacity = len(slots.keys)

    def goes_on(search: tuple[Array, Array]) -> Array:
        start, found = search
        return (start < capacity) & ((found >= 0).sum() < wanted)

    def search_chunk(search: tuple[Array, Array]) -> tuple[Array, Array]:
        start, found = search
        rows = start + jnp.arange(CHUNK, dtype=jnp.int32)
        is_free = (rows < capacity) & (_at(slots.used_at, rows) == EMPTY)
        both = queued(jnp.concatenate([found, rows]), jnp.concatenate([found >= 0, is_free]))
        return start + CHUNK, both[:CHUNK]

    nothing = jnp.full(CHUNK, PADDING, jnp.int32)
    return lax.while_loop(goes_on, search_chunk, (slots.next_row, nothing))[1]


def _evict(slots: Slots, query: Query, is_waiting: Array, now: Array) -> tuple[Slots, Array]:
    """Returns the new slots, and each key's row or padding."""

    def rows_in(contents: Array) -> Array:
        return (contents & row_bits(slots)).astype(jnp.int32) - 1

    held = rows_in(_contents(slots, query))
    are_both_full = (held >= 0).all(1)
    may_claim = (held >= 0) & (is_waiting & ~are_both_full)[:, None]
    claimed = _claim(query, jnp.where(may_claim, now - _at(slots.used_at, held), 0))
    rows = jnp.where(claimed >= 0, rows_in(_at(slots.buckets.ravel(), claimed)), PADDING)
    return _written(slots, query, claimed, lax.optimization_barrier(rows), now), rows


def _claim(query: Query, preferences: Array) -> Array:
    """Returns for each key its most preferred slot that no earlier key takes, or else padding.

    A preference of 0 rules a slot out. Each round chooses for all keys at once, given the choices
    of the round before. After n rounds the first n are final, and usually two rounds settle all.
    """
    offsets = jnp.arange(BUCKET, dtype=jnp.int32)
    numbers = (query.buckets[..., None] * BUCKET + offsets).reshape(preferences.shape)
    is_earlier = jnp.tri(CHUNK, k=-1, dtype=bool)[:, None]

    def choose(choices: tuple[Array, Array]) -> tuple[Array, Array]:
        claimed, _ = choices
        is_rival = is_earlier & (query.buckets[..., None] == claimed // BUCKET)
        taken_bits = jnp.bitwise_or.reduce(jnp.where(is_rival, 1 << claimed % BUCKET, 0), axis=-1)
        is_taken = (taken_bits[..., None] >> offsets & 1).astype(bool)
        left = jnp.where(is_taken.reshape(preferences.shape), 0, preferences)
        best = jnp.take_along_axis(numbers, left.argmax(1, keepdims=True), 1)[:, 0]
        new = jnp.where(left.any(1), best, PADDING)
        return new, (new != claimed).any()

    start = jnp.full(CHUNK, PADDING, jnp.int32), preferences.any()
    return lax.while_loop(lambda choices: choices[1], choose, start)[0]


def _written(slots: Slots, query: Query, claimed: Array, rows: Array, now: Array) -> Slots:
    """Gives each key that has a row that row, and the slot that it has claimed."""
    bucket, offset = jnp.divmod(jnp.where(rows >= 0, claimed, PADDING), BUCKET)
    contents = query.tags | (rows + 1).astype(jnp.uint32)
    places = slots.buckets.at[bucket, offset]
    return slots._replace(
        keys=indexing.put(slots.keys, rows, query.keys),
        used_at=_touched(slots.used_at, rows, now),
        buckets=places.set(contents, mode="drop", wrap_negative_indices=False),
    )


def _contents(slots: Slots, query: Query) -> Array:
    """Returns what the 32 slots of each key hold."""
    return _at(slots.buckets, query.buckets).reshape(-1, 2 * BUCKET)


def _touched(used_at: Array, rows: Array, now: Array) -> Array:
    return indexing.put(used_at, rows, jnp.broadcast_to(now, rows.shape))


def _at(array: Array, indices: Array) -> Array:
    """Unlike `indexing.take`, this leaves a batch that is split over devices as it is."""
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)
