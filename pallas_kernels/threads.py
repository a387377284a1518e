"""What a kernel can do.

A kernel is written for all its threads at once. A value has the shape `[threads]`, one number for
each, or `[vector, threads]`, if each holds several neighbouring elements. Threads meet only within
a warp, so there is no shared memory and no barrier across a program.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

WARP = 32
THREADS = 128  # In a program: Mosaic GPU launches whole warpgroups.

T = TypeVar("T")


class Buffer(NamedTuple):
    """The array in memory that a thread uses: the part `member` of `refs[task]`."""

    refs: Sequence[Any]  # A single one serves every task.
    task: Array
    member: Array
    batch_size: int  # How many members lie one after another in each array.

    @property
    def dtype(self) -> jnp.dtype:
        return self.refs[0].dtype

    @property
    def sizes(self) -> list[int]:
        """Of one member of each array."""
        return [ref.size // self.batch_size for ref in self.refs]


class Place(NamedTuple):
    """Each thread's elements, from `row * row_length + column` on, which may pass 2**31."""

    row: Array
    column: Array | None
    row_length: int
    vector: int | None  # How many neighbours. None is one, in a value of the shape `[threads]`.
    mask: Array  # Where it is false, a load gives zeros and a store does nothing.
    may_overrun: bool = False  # Elements beyond the end of the array are masked too.


def at(index: Array, mask: Array) -> Place:
    """One element for each thread."""
    return Place(index, None, 1, None, mask)


class Threads(Protocol):
    """Those that a kernel runs on."""

    program: Array  # The number of each thread's program.
    number: Array  # Of each thread in its program.

    def load(self, buffer: Buffer, place: Place) -> Array: ...

    def store(self, buffer: Buffer, place: Place, value: Array) -> None: ...

    def zeros(self, vector: int, dtype: DTypeLike) -> Array:
        """In a form that a loop can carry."""

    def iota(self, vector: int) -> Array:
        """The number of each element among those of its thread, as uint32."""

    def sum(self, x: Array, lanes: int) -> Array:
        """Over the elements of each `lanes` neighbouring threads. The whole warp must call it."""

    def max(self, x: Array, lanes: int) -> Array:
        """As `sum`. A NaN among them gives NaN."""

    def math(self, name: str, *operands: Array) -> Array:
        """The function of that name in `lax`, on floats of one shape."""

    def sync_warp(self) -> None:
        """No thread of a warp goes on before the others have come here."""

    def loop(self, times: Array, body: Callable[[Array, T], T], initial: T) -> T:
        """`fori_loop`, at least as many times as each thread asks for."""

    def when_any(self, condition: Array, body: Callable[[], None]) -> None:
        """Runs `body`, except perhaps on warps in which `condition` is false throughout."""


# Of the threads, the refs that are read, and those that are written.
Kernel = Callable[[Threads, Sequence[Any], Sequence[Any]], None]
