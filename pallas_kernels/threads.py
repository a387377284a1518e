"""The interface through which a kernel reaches memory and its neighbouring threads.

A kernel is written for all its threads at once. A value has the shape `[threads]`, one number for
each, or `[vector, threads]`, if each holds several neighbouring elements. A *program* is a block of
128 threads. They exchange values only within a warp, so there is no shared memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array, Ref
from jax.typing import DTypeLike

WARP = 32
THREADS = 128  # A program has this many, since Mosaic GPU launches whole warpgroups.

T = TypeVar("T")


class Buffer(NamedTuple):
    """An array in memory. Which one a thread uses depends on its task, and on its batch member."""

    refs: Sequence[Ref]  # There is one for each task, or a single one that all tasks share.
    task: Array
    member: Array
    batch_size: int  # How many members lie one after another in each array.

    @property
    def dtype(self) -> jnp.dtype:
        return self.refs[0].dtype

    @property
    def sizes(self) -> list[int]:
        """Returns the number of elements that one batch member has in each array."""
        return [ref.size // self.batch_size for ref in self.refs]


class Place(NamedTuple):
    """Where each thread's elements start: at `row * row_length + column`, which may pass 2**31."""

    row: Array
    column: Array | None
    row_length: int
    vector: int | None  # How many elements each thread takes. None is one, with no vector axis.
    mask: Array  # Where it is false, a load gives zeros and a store does nothing.
    may_overrun: bool = False  # Elements beyond the end of the array are masked too.


def at(index: Array, mask: Array) -> Place:
    """Returns the place at which each thread takes the one element `index`."""
    return Place(index, None, 1, None, mask)


class Threads(Protocol):
    """The threads that a kernel runs on."""

    program: Array  # The number of each thread's program.
    number: Array  # The number of each thread within its program.

    def load(self, buffer: Buffer, place: Place) -> Array: ...

    def store(self, buffer: Buffer, place: Place, value: Array) -> None: ...

    def zeros(self, vector: int, dtype: DTypeLike) -> Array:
        """Returns zeros of shape `[vector, threads]`, in a layout that a loop can carry."""

    def iota(self, vector: int) -> Array:
        """Returns the number of each element among those of its thread, as uint32."""

    def sum(self, x: Array, lanes: int) -> Array:
        """Sums all elements of each `lanes` neighbouring threads. The whole warp must call it."""

    def max(self, x: Array, lanes: int) -> Array:
        """Takes the maximum of the elements that `sum` would add. It is NaN if any of them is."""

    def math(self, name: str, *operands: Array) -> Array:
        """Applies the function that has this name in `lax` to floats of one shape."""

    def sync_warp(self) -> None:
        """Waits until all threads of the warp have come here."""

    def loop(self, times: Array, body: Callable[[Array, T], T], initial: T) -> T:
        """Runs a `fori_loop` in which each thread takes at least its own number of rounds."""

    def when_any(self, condition: Array, body: Callable[[], None]) -> None:
        """Runs `body`, except perhaps on warps in which `condition` is false throughout."""


# A kernel takes the threads, the refs that it reads, and the refs that it writes.
Kernel = Callable[[Threads, Sequence[Ref], Sequence[Ref]], None]
