"""Applies a rule along the line of each thread, chunk by chunk."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.elementwise import Elementwise
from pallas_kernels.threads import Place, T, Threads
from pallas_kernels.tiling import Line, Tiling


class Chunk(NamedTuple):
    place: Place
    ends_line: Array  # True in one thread of a line, in its last chunk.


class Walk(NamedTuple):
    threads: Threads
    tiling: Tiling
    line: Line

    def over_chunks(self, body: Callable[[Chunk, T], T], initial: T) -> T:
        count = self.tiling.chunks

        def on_chunk(number: Array, carry: T) -> T:
            ends_line = (self.line.lane == 0) & (number == count - 1)
            return body(Chunk(self.tiling.place(self.line, number), ends_line), carry)

        if count == 1:
            return on_chunk(jnp.int32(0), initial)
        return lax.fori_loop(jnp.int32(0), jnp.int32(count), on_chunk, initial)

    def apply(
        self, rule: Elementwise, read: Callable[[Place], Any], write: Callable[[Chunk, Any], None]
    ) -> None:
        """`read` gives the rule's arguments. Several chunks are read once more for each sum."""
        totals: list[Array] = []

        def add(chunk: Chunk, total: Array) -> Array:
            summand = rule.summand(len(totals), read(chunk.place), _in_turn(totals))
            return total + self._masked(chunk.place, summand)

        def update(chunk: Chunk, _: None) -> None:
            group_sum = _in_turn(totals) if totals else partial(self._sum_at_once, chunk.place)
            write(chunk, rule(read(chunk.place), group_sum))

        if self.tiling.chunks > 1:
            for dtype in rule.sum_dtypes:
                total = self.over_chunks(add, self.threads.zeros(self.tiling.vector, dtype))
                totals.append(self.threads.sum(total, self.tiling.lanes))
        self.over_chunks(update, None)

    def _sum_at_once(self, place: Place, x: Array) -> Array:
        return self.threads.sum(self._masked(place, x), self.tiling.lanes)

    def _masked(self, place: Place, x: Array) -> Array:
        zeros = self.threads.zeros(self.tiling.vector, x.dtype)
        mask = jnp.broadcast_to(place.mask, zeros.shape)
        return lax.select(mask, jnp.broadcast_to(x, zeros.shape), zeros)


def _in_turn(totals: Sequence[Array]) -> Callable[[Array], Array]:
    """Stands in for a rule's sums, whose results are known."""
    remaining = iter(totals)
    return lambda _: next(remaining)
