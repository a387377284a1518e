"""Counts how often keys without a row have been seen, for `admit_after`.

Each key hashes to two cells. A cell holds a 12-bit fingerprint of the key that it counts for, and
the count in the bits above. In any call in which a cell's own key does not appear, another key may
take the cell over, so keys that do not come again are forgotten. A key's count is the larger of the
counts in its two cells.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._vocabulary.keys import hashed

_FINGERPRINT_BITS = 12
_ONE = np.uint32(2**_FINGERPRINT_BITS)  # A count of one.
MOST_SIGHTINGS = 2**16  # Well below where a count wraps.


def empty(capacity: int, admit_after: int) -> Array:
    """Returns the cells. If none is needed there is one, since Orbax refuses an empty array."""
    return jnp.zeros(1 if admit_after == 1 else max(4096, 2 * capacity), jnp.uint32)


def sighted(cells: Array, keys: Array, is_seen: Array) -> tuple[Array, Array]:
    """Adds these sightings. Returns the cells, and each key's count, which includes them."""
    hashes = jnp.concatenate([hashed(keys, number) for number in (2, 3)])
    places = jnp.where(jnp.tile(is_seen, 2), (hashes % len(cells)).astype(jnp.int32), PADDING)
    fingerprints = jnp.tile(hashed(keys, 4) % _ONE, 2)

    def read(cells: Array) -> Array:
        return lax.optimization_barrier(indexing.take(cells, places))

    def where(is_chosen: Array) -> Array:
        return jnp.where(is_chosen, places, PADDING)

    def counted(cells: Array, is_chosen: Array) -> Array:
        return indexing.scatter_add(cells, where(is_chosen), jnp.full_like(fingerprints, _ONE))

    before = read(cells)
    cells = counted(cells, before % _ONE == fingerprints)
    is_free = read(cells) == before  # The key that the cell counts for is not in this call.
    cells = indexing.put(cells, where(is_free), jnp.zeros_like(fingerprints))
    # Of several keys that want one cell, the same gets it on every device.
    cells = cells.at[where(is_free)].max(fingerprints, mode="drop", wrap_negative_indices=False)
    cells = counted(cells, is_free & (read(cells) == fingerprints))
    after = read(cells)
    return cells, jnp.where(after % _ONE == fingerprints, after // _ONE, 0).reshape(2, -1).max(0)
