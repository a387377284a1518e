"""Loops over the few entries of an array that need work, at a cost that follows their number.

Shapes are static, so those entries are moved to the front of a queue. A loop then takes one chunk
at a time, and stops at the first chunk that holds only padding.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import indexing

T = TypeVar("T")

CHUNK = 128


def queued(values: Array, is_wanted: Array) -> Array:
    """Returns the wanted `values` in their order, followed by padding, in whole chunks."""
    places = jnp.where(is_wanted, jnp.cumsum(is_wanted, dtype=jnp.int32) - 1, indexing.PADDING)
    length = max(1, -(-len(values) // CHUNK)) * CHUNK
    return indexing.put(jnp.full(length, indexing.PADDING, jnp.int32), places, values)


def over_chunks(work: Callable[[Array, list[Array], T], T], queues: list[Array], carry: T) -> T:
    """Repeats `carry = work(number, a chunk of each queue, carry)` until only padding is left."""
    length = max(map(len, queues))
    queues = [jnp.pad(x, (0, length - len(x)), constant_values=indexing.PADDING) for x in queues]
    count = jnp.stack([(x[::CHUNK] >= 0).sum(dtype=jnp.int32) for x in queues]).max()

    def body(number: Array, carry: T) -> T:
        chunks = [lax.dynamic_slice_in_dim(x, number * CHUNK, CHUNK) for x in queues]
        return work(number, chunks, carry)

    return lax.fori_loop(jnp.int32(0), count, body, carry)
