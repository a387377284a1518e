"""Implements `Threads` in plain JAX, with all programs at once. It defines what `gpu` must do."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.threads import THREADS, Buffer, Kernel, Place, T


def call(
    name: str,
    kernel: Kernel,
    programs: int,
    reads: Sequence[Array],
    updated: Sequence[Array],
    new: Sequence[jax.ShapeDtypeStruct],
) -> list[Array]:
    """Does what `gpu.call` does. New arrays start as NaN, so that unwritten elements show."""
    writes = [*updated, *(jnp.full(x.shape, jnp.nan, x.dtype) for x in new)]
    if max(programs * THREADS, *(x.size for x in (*reads, *writes))) >= 2**31:
        raise ValueError(
            'On a CPU, implementation="mosaic" takes only arrays of fewer than 2**31 elements. '
            "Pass implementation=None."
        )

    def body(refs: Sequence[Ref]) -> None:
        kernel(Interpreter(programs), jax.tree.map(jnp.ravel, reads), refs)

    with jax.named_scope(name):
        results = pl.run_state(body)([x.ravel() for x in writes])
    return [x.reshape(like.shape) for x, like in zip(results, writes, strict=True)]


class Interpreter:
    def __init__(self, programs: int) -> None:
        thread = lax.iota(jnp.int32, programs * THREADS)
        self.program, self.number = thread // THREADS, thread % THREADS

    def load(self, buffer: Buffer, place: Place) -> Array:
        value = jnp.zeros((), buffer.dtype)
        for ref, index in zip(buffer.refs, self._indices(buffer, place), strict=True):
            value = jnp.where(index < ref.size, ref[...].at[index].get(mode="clip"), value)
        return value

    def store(self, buffer: Buffer, place: Place, value: Array) -> None:
        for ref, index in zip(buffer.refs, self._indices(buffer, place), strict=True):
            ref[...] = ref[...].at[index].set(value, mode="drop")

    def _indices(self, buffer: Buffer, place: Place) -> list[Array]:
        """Returns indices for each array. They are out of bounds for threads that skip it."""
        offset = place.row * place.row_length
        if place.column is not None:
            offset += place.column
        if place.vector is not None:
            offset += self.iota(place.vector).astype(jnp.int32)
        indices = []
        for task, (ref, size) in enumerate(zip(buffer.refs, buffer.sizes, strict=True)):
            mask = place.mask if len(buffer.refs) == 1 else place.mask & (buffer.task == task)
            if place.may_overrun:
                mask &= offset < size
            indices.append(jnp.where(mask, buffer.member * size + offset, ref.size))
        return indices

    def zeros(self, vector: int, dtype: DTypeLike) -> Array:
        return jnp.zeros((vector, self.number.size), dtype)

    def iota(self, vector: int) -> Array:
        return lax.broadcasted_iota(jnp.uint32, (vector, self.number.size), 0)

    def sum(self, x: Array, lanes: int) -> Array:
        return jnp.repeat(x.reshape(len(x), -1, lanes).sum((0, 2)), lanes)

    def max(self, x: Array, lanes: int) -> Array:
        x = x.reshape(len(x), -1, lanes)
        has_nan = jnp.isnan(x).any((0, 2))  # On a CPU, the maximum of jax 0.10 may drop it.
        return jnp.repeat(jnp.where(has_nan, jnp.nan, x.max((0, 2))), lanes)

    def math(self, name: str, *operands: Array) -> Array:
        return getattr(lax, name)(*operands)

    def sync_warp(self) -> None:
        """Does nothing, since here all threads keep in step."""

    def loop(self, times: Array, body: Callable[[Array, T], T], initial: T) -> T:
        return lax.fori_loop(jnp.int32(0), times.max(), body, initial)

    def when_any(self, condition: Array, body: Callable[[], None]) -> None:
        body()
