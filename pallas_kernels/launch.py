"""Runs one kernel on several tasks, and on each member of a batch, in one launch.

The tasks share all the code: a thread only picks its own task's arrays. So the time to compile
hardly grows with their number.
"""

import importlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.threads import Buffer, Threads


class Part(NamedTuple):
    """One task's share of a launch. All have the same structure, and the same dtypes."""

    programs: int
    reads: Any
    writes: Any  # An array is updated in place; a `ShapeDtypeStruct` is allocated.


class Program(NamedTuple):
    threads: Threads
    task: Array
    number: Array  # Among the programs of that task.

    def own(self, values: Sequence[int]) -> Array:
        """Its task's value, of one for each task."""
        return _choose(self.task, values)


# Of the program, and of a `Buffer` in the place of each array that a part reads, and writes.
Body = Callable[[Program, Any, Any], None]


def launch(name: str, body: Body, parts: Sequence[Part], interpret: bool) -> list[Any]:
    """The `writes` of each part, after `body` has run on all its programs."""
    # Mosaic GPU is slow to import, and is not there on every platform.
    machine = importlib.import_module(f"{__package__}.{'interpreter' if interpret else 'gpu'}")
    firsts = list(itertools.accumulate((part.programs for part in parts), initial=0))
    reads = list({id(x): x for x in jax.tree.leaves([part.reads for part in parts])}.values())
    writes, structure = jax.tree.flatten([part.writes for part in parts])
    updated = [i for i, x in enumerate(writes) if not isinstance(x, jax.ShapeDtypeStruct)]
    new = [i for i in range(len(writes)) if i not in updated]

    def as_writes(arrays: Sequence[Any]) -> list[Any]:
        by_position = dict(zip(updated + new, arrays, strict=True))
        return jax.tree.unflatten(structure, [by_position[i] for i in range(len(writes))])

    def call(batch: tuple[int, ...], given: list[Array], held: list[Array]) -> list[Array]:
        batch_size = math.prod(batch)

        def kernel(threads: Threads, read_refs: Sequence[Any], write_refs: Sequence[Any]) -> None:
            program, member = _locate(threads, firsts, batch_size)
            ref_of = {id(x): ref for x, ref in zip(reads, read_refs, strict=True)}

            def buffer(*refs: Any) -> Buffer:
                is_shared = all(ref is refs[0] for ref in refs)
                return Buffer(refs[:1] if is_shared else refs, program.task, member, batch_size)

            read = jax.tree.map(lambda x: ref_of[id(x)], [part.reads for part in parts])
            body(program, jax.tree.map(buffer, *read), jax.tree.map(buffer, *as_writes(write_refs)))

        shapes = [jax.ShapeDtypeStruct((*batch, *writes[i].shape), writes[i].dtype) for i in new]
        if batch_size == 0:
            return [*held, *(jnp.zeros(x.shape, x.dtype) for x in shapes)]
        return machine.call(name, kernel, batch_size * firsts[-1], given, held, shapes)

    return as_writes(_batchable(call)(reads, [writes[i] for i in updated]))


def _locate(threads: Threads, firsts: list[int], batch_size: int) -> tuple[Program, Array]:
    """A thread's program, and its member of the batch. `firsts` ends with their number in each."""
    member, number = jnp.int32(0), threads.program
    if batch_size > 1:
        member = lax.div(number, jnp.int32(firsts[-1]))
        number = lax.rem(number, jnp.int32(firsts[-1]))
    task = jnp.int32(0)
    for i, first in enumerate(firsts[1:-1], 1):
        task = jnp.where(number >= first, jnp.int32(i), task)
    return Program(threads, task, number - _choose(task, firsts[:-1])), member


def _choose(task: Array, values: Sequence[int]) -> Array:
    chosen = jnp.int32(values[0])
    for i, (before, value) in enumerate(itertools.pairwise(values), 1):
        if value != before:
            chosen = jnp.where(task >= i, jnp.int32(value), chosen)
    return chosen


def _batchable(call: Callable[..., list[Array]], batch: tuple[int, ...] = ()) -> Any:
    """`call(batch, ...)`, for which `vmap` lengthens the batch. Mosaic cannot batch in place."""

    @jax.custom_batching.custom_vmap
    def batchable(*operands: Any) -> list[Array]:
        return call(batch, *operands)

    @batchable.def_vmap
    def _(size: int, is_batched: Any, *operands: Any) -> tuple[list[Array], list[bool]]:
        def with_axis(has_axis: bool, x: Array) -> Array:
            return x if has_axis else lax.broadcast(x, (size,))

        operands = jax.tree.map(with_axis, tuple(is_batched), operands)
        results = _batchable(call, (size, *batch))(*operands)
        return results, [True] * len(results)

    return batchable
