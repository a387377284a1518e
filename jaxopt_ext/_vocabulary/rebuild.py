"""Puts keys that already have rows into new buckets, on the host, to grow or to migrate."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._vocabulary import native, slots
from jaxopt_ext._vocabulary.slots import EMPTY, Slots


@usual_promotion()
def rebuilt(old: Slots, capacity: int) -> Slots:
    """Returns slots of that capacity, in which each key keeps its row and the time of its use."""
    keys, used_at = (_padded(np.asarray(x), capacity) for x in (old.keys, old.used_at))
    held = np.flatnonzero(used_at != EMPTY).astype(np.uint32)
    # Inserting them gives the keys the first rows. Those numbers are then replaced by their own.
    numbered = _inserted(slots.empty(capacity), _padded(keys[held], capacity), len(held))
    if numbered.next_row < len(held):
        raise ValueError(
            f"At a capacity of {capacity}, over 32 of the keys have the same hashes. Grow the "
            "vocabulary to another capacity."
        )
    contents, row_bits = np.asarray(numbered.buckets), slots.row_bits(numbered)
    own_numbers = np.concatenate([np.zeros(1, np.uint32), held + 1])
    buckets = contents & ~row_bits | own_numbers[contents & row_bits]
    first_free = np.int32(used_at.argmin() if len(held) < capacity else capacity)
    return Slots(*map(jnp.array, (keys, used_at, buckets, first_free)))


@jax.jit(donate_argnums=0)
def _inserted(empty: Slots, keys: Array, count: int) -> Slots:
    no_rows, is_new = jnp.full(len(keys), len(keys), jnp.int32), jnp.arange(len(keys)) < count
    query = slots.query_for(empty, keys)
    return native.insert(empty, query, no_rows, is_new, jnp.uint32(EMPTY + 1)).slots


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate(
        [array, np.zeros_like(array, shape=(length - len(array), *array.shape[1:]))]
    )
