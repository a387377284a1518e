"""The kernel of a step: sum the gradient, read the rest, run the rule and write the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import sums
from pallas_kernels.elementwise import Arguments, Elementwise
from pallas_kernels.launch import Part, Program, launch
from pallas_kernels.runs import run_of_each_row
from pallas_kernels.scalars import Packed, pack
from pallas_kernels.task import Element, Rule, Slots, Task
from pallas_kernels.threads import Place, at
from pallas_kernels.tiling import Tiling, for_plan
from pallas_kernels.walk import Chunk, Walk


class Reads(NamedTuple):
    """Of arrays outside a kernel, and of their buffers inside."""

    scalars: Packed
    task_scalars: Packed
    first_row: Packed
    table: Any  # That the rule looks up, if any.
    grad: Any  # Dense, a `sums.Tree`, or None.
    lookup: Any  # For the kind "rows" the id of each run; for "standard" the run of each row.
    param: Any  # None if it is written too.


class Writes(NamedTuple):
    out: Any
    slots: dict[str, Any]


def run(
    rule: Rule, scalars: Any, table: Array | None, tasks: Sequence[Task], interpret: bool
) -> list[Writes]:
    """The results of `tasks`, from one launch."""
    plan, tiling = tasks[0].plan, for_plan(tasks[0].plan)
    packed = pack([scalars]), pack([x.scalars for x in tasks]), pack([x.first_row for x in tasks])
    one_for_each_sort = {id(task.runs): task for task in tasks if task.runs is not None}
    trees = {key: _tree_and_lookup(task, interpret) for key, task in one_for_each_sort.items()}

    def part(task: Task) -> Part:
        grad, lookup = trees.get(id(task.runs), (task.grad, None))
        param, out = (None, task.param) if task.new_out is None else (task.param, task.new_out)
        reads = Reads(*packed, table, grad, lookup, param)
        return Part(tiling.programs(task.rows), reads, Writes(out, task.slots))

    body = partial(_program, _traced(rule, scalars, table, tasks[0]), tasks, tiling)
    return launch(f"{plan.kind}_step", body, [part(task) for task in tasks], interpret)


def _tree_and_lookup(task: Task, interpret: bool) -> tuple[sums.Tree | None, Array]:
    assert task.runs is not None
    tree = None if task.grad is None else sums.grow(task.grad, task.runs, interpret)
    ids = task.runs.ids
    if task.plan.kind == "rows":
        return tree, ids
    return tree, run_of_each_row(ids if task.first_row is None else ids - task.first_row, task.rows)


def _traced(rule: Rule, scalars: Any, table: Array | None, task: Task) -> Elementwise:
    grad: Any = task.grad
    if grad is None:
        grad = jax.ShapeDtypeStruct((), jnp.float32)
    elif task.runs is not None and task.runs.order is not None:
        grad = jax.ShapeDtypeStruct((), sums.dtype_for(grad))
    index = jnp.uint32(0)
    element = Element(grad, task.param, task.slots, index, index)
    return Elementwise(rule, (scalars, task.scalars, element), table)


class _Listed(NamedTuple):
    """For the kind "rows": each thread's run, and its row of the table."""

    run: Array
    row: Array
    exists: Array


def _program(
    rule: Elementwise,
    tasks: Sequence[Task],
    tiling: Tiling,
    program: Program,
    reads: Reads,
    writes: Writes,
) -> None:
    task, threads = tasks[0], program.threads
    walk = Walk(threads, tiling, tiling.line(program, [x.rows for x in tasks]))
    if task.plan.kind != "rows":
        memory = _Memory(task, tiling, program, reads, writes, None)
        walk.apply(rule, memory.read, memory.write)
        return

    listed = _listed(tasks, program, reads, tiling.place(walk.line))
    memory = _Memory(task, tiling, program, reads, writes, listed)
    # With many repeats, most runs are padding.
    threads.when_any(listed.exists, lambda: walk.apply(rule, memory.read, memory.write))

    def clear_padding(chunk: Chunk, _: None) -> None:
        is_padding = jnp.where(listed.exists, False, chunk.place.mask)
        zero = jnp.zeros((), writes.out.dtype)
        threads.store(writes.out, chunk.place._replace(mask=is_padding), zero)

    if task.new_out is not None:
        walk.over_chunks(clear_padding, None)


def _listed(tasks: Sequence[Task], program: Program, reads: Reads, line: Place) -> _Listed:
    run = line.row + program.own([task.window.start for task in tasks])
    row = program.threads.load(reads.lookup, at(run, line.mask))
    first_row = reads.first_row.load(program)
    if first_row is not None:
        row -= first_row
    num_rows = program.own([task.plan.shape[0] for task in tasks])
    return _Listed(run, row, line.mask & (row >= 0) & (row < num_rows))


@dataclass(frozen=True)
class _Memory:
    """Reads a rule's arguments and writes its results, for a place among the visited rows."""

    task: Task  # Any of the launch.
    tiling: Tiling
    program: Program
    reads: Reads
    writes: Writes
    listed: _Listed | None

    def read(self, visited: Place) -> Arguments:
        # The gradient comes first, or the rest would hold registers while it is summed.
        grad, place = self._gradient(visited), self._in_leaf(visited)
        load = self.program.threads.load
        param_buffer = self.writes.out if self.task.new_out is None else self.reads.param
        param = None if param_buffer is None else load(param_buffer, place)
        slots = {
            name: load(x, at(place.row, place.mask) if self._is_row_slot(name) else place)
            for name, x in self.writes.slots.items()
        }
        # No lane writes a row slot before all have read it. This also keeps the compiler from
        # putting these loads off, one after another, until each is needed.
        self.program.threads.sync_warp()
        values = (
            self.reads.scalars.load(self.program),
            self.reads.task_scalars.load(self.program),
            Element(grad, param, slots, *self._row_and_column(place)),
        )

        def look_up(index: Array) -> Array:
            return load(self.reads.table, at(index.astype(jnp.int32), place.mask))

        return Arguments(values, look_up, self.program.threads.math)

    def write(self, chunk: Chunk, results: tuple[Array, Slots]) -> None:
        threads, (out, slots) = self.program.threads, results
        place = self._in_leaf(chunk.place)
        in_output = place if self.task.new_out is None else place._replace(row=chunk.place.row)
        threads.store(self.writes.out, in_output, out)
        once = at(place.row, place.mask & chunk.ends_line)
        for name, buffer in self.writes.slots.items():
            threads.store(buffer, once if self._is_row_slot(name) else place, slots[name])

    def _is_row_slot(self, name: str) -> bool:
        return name in self.task.plan.row_slots

    def _in_leaf(self, visited: Place) -> Place:
        if self.listed is None:
            return visited
        return visited._replace(row=self.listed.row, mask=visited.mask & self.listed.exists)

    def _gradient(self, visited: Place) -> Array:
        threads = self.program.threads
        if self.reads.grad is None:
            return threads.zeros(self.tiling.vector, jnp.dtype(jnp.float32))
        if self.task.plan.kind == "dense":
            return threads.load(self.reads.grad, visited)
        if self.listed is None:
            run = threads.load(self.reads.lookup, at(visited.row, visited.mask))
            exists = run >= 0
        else:
            run, exists = self.listed.run, self.listed.exists
        in_runs = visited._replace(row=run, mask=visited.mask & exists)
        return sums.sum_runs(threads, self.reads.grad, in_runs)

    def _row_and_column(self, place: Place) -> tuple[Array, Array]:
        assert place.column is not None
        row, first_column = place.row.astype(jnp.uint32), place.column.astype(jnp.uint32)
        offsets = self.program.threads.iota(self.tiling.vector)
        if self.tiling.is_flat:
            first = row * place.row_length + first_column
            return offsets + jnp.broadcast_to(first, offsets.shape), jnp.uint32(0)
        return row, offsets + jnp.broadcast_to(first_column, offsets.shape)
