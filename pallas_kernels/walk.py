"""Applies a rule along the line of each thread, chunk by chunk."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.elementwise import Elementwise, Reduce, Reduction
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
        """`read` gives the rule's arguments. Several chunks are read again for each reduction."""
        totals: list[Array] = []

        def accumulate(reduction: Reduction, chunk: Chunk, total: Array) -> Array:
            terms = rule.terms(len(totals), read(chunk.place), _in_turn(totals))
            terms = self._masked(chunk.place, reduction, terms)
            return lax.max(total, terms) if reduction.is_max else total + terms

        def update(chunk: Chunk, _: None) -> None:
            reduce = _in_turn(totals) if totals else partial(self._reduce_at_once, chunk.place)
            write(chunk, rule(read(chunk.place), reduce))

        if self.tiling.chunks > 1:
            for reduction in rule.reductions:
                total = self.over_chunks(partial(accumulate, reduction), self._neutral(reduction))
                totals.append(self._across_lanes(reduction, total))
        self.over_chunks(update, None)

    def _reduce_at_once(self, place: Place, reduction: Reduction, x: Array) -> Array:
        return self._across_lanes(reduction, self._masked(place, reduction, x))

    def _across_lanes(self, reduction: Reduction, x: Array) -> Array:
        reduce = self.threads.max if reduction.is_max else self.threads.sum
        return reduce(x, self.tiling.lanes)

    def _neutral(self, reduction: Reduction) -> Array:
        zeros = self.threads.zeros(self.tiling.vector, reduction.dtype)
        return zeros - jnp.inf if reduction.is_max else zeros

    def _masked(self, place: Place, reduction: Reduction, x: Array) -> Array:
        neutral = self._neutral(reduction)
        mask = jnp.broadcast_to(place.mask, neutral.shape)
        return lax.select(mask, jnp.broadcast_to(x, neutral.shape), neutral)


def _in_turn(totals: Sequence[Array]) -> Reduce:
    """Stands in for a rule's reductions, whose results are known."""
    remaining = iter(totals)
    return lambda *_: next(remaining)
