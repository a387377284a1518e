"""Runs one kernel on several tasks, and on each member of a `vmap` batch, in one launch.

A *task* is the work on one leaf, and a *program* is one block of the GPU's threads.

The programs of the tasks are numbered one after another. If two tasks need 3 and 2 programs, then
program 4 finds that it is the second of task 1, and picks that task's arrays. So the tasks share
all the code, and the time to compile hardly grows with their number.
"""

import importlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax

from pallas_kernels.threads import Buffer, Threads, at


class Part(NamedTuple):
    """One task's share of a launch. The trees of all parts have the same structure and dtypes."""

    programs: int
    reads: object  # A tree of arrays.
    writes: object  # In this tree an array is updated in place, and a `ShapeDtypeStruct` allocated.


class Program(NamedTuple):
    threads: Threads
    task: Array
    number: Array  # The number of this program among those of its task.

    def own(self, values: Sequence[int]) -> Array:
        """Returns the value of this program's task, given one for each task."""
        return _choose(self.task, values)


def launch(
    name: str, body: Callable[..., None], parts: Sequence[Part], interpret: bool
) -> list[Any]:
    """Runs `body(program, reads, writes)` in every program, and returns the `writes` of each part.

    `body` gets the trees of a part with a `Buffer` in the place of each array.
    """
    # Mosaic GPU is slow to import, and is not there on every platform.
    machine = importlib.import_module(f"{__package__}.{'interpreter' if interpret else 'gpu'}")
    firsts = list(itertools.accumulate((part.programs for part in parts), initial=0))
    reads = list({id(x): x for x in jax.tree.leaves([part.reads for part in parts])}.values())
    writes, structure = jax.tree.flatten([part.writes for part in parts])
    updated = [i for i, x in enumerate(writes) if not isinstance(x, jax.ShapeDtypeStruct)]
    new = [i for i in range(len(writes)) if i not in updated]

    def as_writes(arrays: Sequence[Array | Ref]) -> list[object]:
        by_position = dict(zip(updated + new, arrays, strict=True))
        return jax.tree.unflatten(structure, [by_position[i] for i in range(len(writes))])

    def call(batch: tuple[int, ...], given: list[Array], held: list[Array]) -> list[Array]:
        batch_size = math.prod(batch)

        def kernel(threads: Threads, read_refs: Sequence[Ref], write_refs: Sequence[Ref]) -> None:
            program, member = _locate(threads, firsts, batch_size)
            ref_of = {id(x): ref for x, ref in zip(reads, read_refs, strict=True)}

            def buffer(*refs: Ref) -> Buffer:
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
    """Returns a thread's program, and its member of the batch.

    `firsts` has the first program of each task, and then the number of programs of one member.
    """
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


def _batchable(
    call: Callable[..., list[Array]], batch: tuple[int, ...] = ()
) -> Callable[..., list[Array]]:
    """Wraps `call` so that each enclosing `vmap` adds its size to the argument `batch`.

    Mosaic's own rule for `vmap` cannot update arrays in place.
    """

    @jax.custom_batching.custom_vmap
    def batchable(*operands: list[Array]) -> list[Array]:
        return call(batch, *operands)

    @batchable.def_vmap
    def _(
        size: int, is_batched: list[list[bool]], *operands: list[Array]
    ) -> tuple[list[Array], list[bool]]:
        def with_axis(has_axis: bool, x: Array) -> Array:
            return x if has_axis else lax.broadcast(x, (size,))

        operands = jax.tree.map(with_axis, tuple(is_batched), operands)
        results = _batchable(call, (size, *batch))(*operands)
        return results, [True] * len(results)

    return batchable


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedScalars:
    """A tree of scalars for each task, or one for all, in one array for each dtype.

    XLA makes such an array in one fusion, and a kernel has room for only so many operands.
    """

    arrays: dict[str, Any]  # Each holds the first task's scalars, then the next task's.
    structure: Any = field(metadata={"static": True})
    dtypes: tuple[str, ...] = field(metadata={"static": True})  # Those of one tree's leaves.
    is_shared: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, trees: Sequence[object]) -> "PackedScalars":
        leaves, structure = jax.tree.flatten(trees[0])
        dtypes = tuple(x.dtype.name for x in leaves)
        scalars = jax.tree.leaves(list(trees))
        arrays = {
            dtype: jnp.stack([x for x in scalars if x.dtype == dtype])
            for dtype in sorted(set(dtypes))
        }
        if "bool" in arrays:  # A load takes at least 16 bits.
            arrays["bool"] = arrays["bool"].astype(jnp.int32)
        return cls(arrays, structure, dtypes, is_shared=len(trees) == 1)

    def load(self, program: Program) -> Any:
        """Returns the tree of the program's task. It is called inside a kernel."""
        leaves = []
        for i, dtype in enumerate(self.dtypes):
            first = 0 if self.is_shared else program.task * self.dtypes.count(dtype)
            index = jnp.int32(self.dtypes[:i].count(dtype)) + first
            number = program.threads.load(self.arrays[dtype], at(index, jnp.bool_(True)))
            leaves.append(number != 0 if dtype == "bool" else number)
        return self.structure.unflatten(leaves)
