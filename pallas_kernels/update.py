"""The kernel of a step, which sums the gradient, loads the rest, runs the rule and stores.

`tiling.py` defines the *kinds* of step, and the *lines* and *chunks* into which a leaf is cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import sums
from pallas_kernels.launch import PackedScalars, Part, Program, launch
from pallas_kernels.runs import Gradient, run_of_each_row
from pallas_kernels.sums import A
from pallas_kernels.threads import Buffer, Place, T, Threads, at
from pallas_kernels.tiling import Line, Plan, Tiling, for_plan

Slots = dict[str, Array]

ENOUGH_PROGRAMS = 2**13  # Rounds must leave at least so many, to keep a card busy.
MOST_ROUNDS = 16  # More gained nothing on an H100.


class Task(NamedTuple):
    """A step on one leaf. The tasks of a launch differ only in their arrays and number of rows."""

    plan: Plan
    scalars: object  # A tree of numbers that the rule gets for this task alone.
    gradient: Gradient
    first_row: Array | None  # The id of its first row, if it holds only some rows of a table.
    param: Array | None
    slots: Slots  # They are updated in place.
    # The type of the output, or None to write that over `param`. For the kind "rows" it has a row
    # for each run, with zeros for padding and for the rows of other shards.
    new_out: jax.ShapeDtypeStruct | None

    @property
    def visited_rows(self) -> int:
        return len(self.gradient.window) if self.plan.kind == "rows" else self.plan.shape[0]


class Elements(NamedTuple):
    """What a rule is given about the elements that the threads are at."""

    scalars: object
    task_scalars: object
    grad: Array
    param: Array | None
    slots: Slots
    row: Array  # uint32
    column: Array  # uint32. It counts through all axes but the first.
    look_up: Callable[[Array], Array]  # Reads the launch's `table` at one index for each thread.
    threads: Threads


class Reduction(NamedTuple):
    """A sum or a maximum over a group."""

    is_max: bool
    dtype: jnp.dtype


Reduce = Callable[[Reduction, Array], Array]  # Gives the result of a reduction from its terms.


class Rule(Protocol):
    """The arithmetic of a step."""

    @property
    def reductions(self) -> list[Reduction]:
        """The reductions that the rule asks for, in their order."""

    def __call__(self, elements: Elements, reduce: Reduce) -> tuple[Array, Slots]:
        """Returns the output and the new slots."""

    def terms(self, index: int, elements: Elements, reduce: Reduce) -> Array:
        """Returns the terms of one reduction. It calls `reduce` only for the earlier ones."""


class Reads(NamedTuple, Generic[A]):
    scalars: PackedScalars
    task_scalars: PackedScalars
    first_row: PackedScalars
    table: A | None
    grad: sums.Tree[A]  # For a dense gradient it has only one level, and no runs.
    row_map: A | None  # For the kind "rows" the id of each run; for "standard" each row's run.
    param: A | None  # It is None if the parameter is updated in place, as `Writes.out`.


class Writes(NamedTuple, Generic[T]):
    out: T
    slots: dict[str, T]


@dataclass(frozen=True)
class _Rounds:
    """Lets each program do the work of `count` programs, one after another.

    If ids repeat, most runs are padding. A program that finds padding loads nothing in its later
    rounds, where separate programs would each have to start, and wait for an id, to find the same.
    """

    tiling: Tiling
    count: int

    @classmethod
    def of(cls, tasks: Sequence[Task], tiling: Tiling) -> "_Rounds":
        runs = tasks[0].gradient.runs
        # Only our own sort is known to put all padding last.
        if tasks[0].plan.kind != "rows" or runs is None or runs.order is None:
            return cls(tiling, 1)
        programs = sum(tiling.programs(task.visited_rows) for task in tasks)
        return cls(tiling, max(1, min(programs // ENOUGH_PROGRAMS, MOST_ROUNDS)))

    def programs(self, task: Task) -> int:
        return pl.cdiv(self.tiling.programs(task.visited_rows), self.count)

    def line(self, program: Program, tasks: Sequence[Task], round: Array | int) -> Line:
        """Returns each thread's line.

        Program `p` of `n` does the work of `p`, `p + n`, `p + 2n` and so on. The real runs come
        first, so every program gets its share of them.
        """
        number = program.number + round * program.own(list(map(self.programs, tasks)))
        return self.tiling.line(program._replace(number=number), [x.visited_rows for x in tasks])


def run(
    rule: Rule, scalars: object, table: Array | None, tasks: Sequence[Task], interpret: bool
) -> list[Writes[Array]]:
    """Runs `tasks` in one launch. They share a tree of `scalars`, and `table`.

    `table` is not a leaf, but an array that the rule may index through `Elements.look_up`.
    """
    plan, tiling = tasks[0].plan, for_plan(tasks[0].plan)
    shared = PackedScalars.of([scalars])
    own = PackedScalars.of([task.scalars for task in tasks])
    first_rows = PackedScalars.of([task.first_row for task in tasks])
    by_gradient = {id(task.gradient.runs or task): task for task in tasks}  # One for each sort.
    trees = {key: _tree_and_row_map(task, interpret) for key, task in by_gradient.items()}

    def part(task: Task) -> Part:
        tree, row_map = trees[id(task.gradient.runs or task)]
        param, out = (None, task.param) if task.new_out is None else (task.param, task.new_out)
        reads = Reads(shared, own, first_rows, table, tree, row_map, param)
        return Part(rounds.programs(task), reads, Writes[object](out, dict(task.slots)))

    rounds = _Rounds.of(tasks, tiling)
    body = partial(_on_listed_rows if plan.kind == "rows" else _on_all_rows, rule, tasks, rounds)
    return launch(f"{plan.kind}_step", body, list(map(part, tasks)), interpret)


def _tree_and_row_map(task: Task, interpret: bool) -> tuple[sums.Tree[Array], Array | None]:
    values, runs, _ = task.gradient
    if runs is None:
        return sums.Tree([values], None, None), None
    tree = sums.build_tree(values, runs, interpret)
    if task.plan.kind == "rows":
        return tree, runs.ids
    ids = runs.ids if task.first_row is None else runs.ids - task.first_row
    return tree, run_of_each_row(ids, task.visited_rows)


class _Listed(NamedTuple):
    """Each thread's run and its row of the table, in a step of the kind "rows"."""

    run: Array
    row: Array
    exists: Array


class _Chunk(NamedTuple):
    place: Place
    ends_line: Array  # It is true in one thread of each line, in the line's last chunk.


def _on_all_rows(
    rule: Rule,
    tasks: Sequence[Task],
    rounds: _Rounds,
    program: Program,
    reads: Reads[Buffer],
    writes: Writes[Buffer],
) -> None:
    tiling = rounds.tiling
    walk = _Walk(program.threads, tiling, rounds.line(program, tasks, 0))
    walk.apply(rule, _Memory(tasks[0], tiling, program, reads, writes, listed=None))


def _on_listed_rows(
    rule: Rule,
    tasks: Sequence[Task],
    rounds: _Rounds,
    program: Program,
    reads: Reads[Buffer],
    writes: Writes[Buffer],
) -> None:
    task, threads, tiling = tasks[0], program.threads, rounds.tiling
    first_run = program.own([x.gradient.window.start for x in tasks])
    num_rows = program.own([x.plan.shape[0] for x in tasks])
    first_row = reads.first_row.load(program)

    def id_in(round: Array | int, may_be_listed: Array | bool) -> Array:
        assert reads.row_map is not None
        place = tiling.place(rounds.line(program, tasks, round))
        mask = place.mask & may_be_listed
        return jnp.where(mask, threads.load(reads.row_map, at(first_run + place.row, mask)), -1)

    def step(round: Array | int, own_id: Array) -> None:
        walk = _Walk(threads, tiling, rounds.line(program, tasks, round))
        row = own_id if first_row is None else own_id - first_row
        listed = _Listed(
            first_run + tiling.place(walk.line).row, row, (row >= 0) & (row < num_rows)
        )
        memory = _Memory(task, tiling, program, reads, writes, listed)
        # With many repeats most runs are padding, so whole warps have nothing to do.
        threads.when_any(listed.exists, lambda: walk.apply(rule, memory))

        def clear_padding(chunk: _Chunk, _: None) -> None:
            is_padding = jnp.where(listed.exists, False, chunk.place.mask)
            zero = jnp.zeros((), writes.out.dtype)
            threads.store(writes.out, chunk.place._replace(mask=is_padding), zero)

        if task.new_out is not None:
            walk.over_chunks(clear_padding, None)

    def one_round(round: Array, own_id: Array) -> Array:
        # Padding is sorted last, so after one id of padding a thread needs no more loads. The next
        # id is loaded before the step, so that it has arrived when its round begins.
        next_id = id_in(round + 1, (own_id >= 0) & (round + 1 < rounds.count))
        step(round, own_id)
        return next_id

    if rounds.count == 1:
        step(0, id_in(0, True))
    else:
        lax.fori_loop(jnp.int32(0), jnp.int32(rounds.count), one_round, id_in(0, True))


@dataclass(frozen=True)
class _Memory:
    """Loads a rule's arguments and stores its results.

    It is given places among the *visited* rows. In a step of the kind "rows" those are the runs,
    which it translates to rows of the table. In other steps they are the table's own rows.
    """

    task: Task  # Any task of the launch will do, since only what they share is used.
    tiling: Tiling
    program: Program
    reads: Reads[Buffer]
    writes: Writes[Buffer]
    listed: _Listed | None

    def read(self, visited: Place) -> Elements:
        # The gradient comes first, or the rest would hold registers while it is summed.
        grad, place = self._gradient(visited), self._in_leaf(visited)
        threads = self.program.threads
        param_buffer = self.writes.out if self.task.new_out is None else self.reads.param
        param = None if param_buffer is None else threads.load(param_buffer, place)
        slots = {
            name: threads.load(x, at(place.row, place.mask) if self._is_row_slot(name) else place)
            for name, x in self.writes.slots.items()
        }
        # No lane may write a row slot before all have read it. This also keeps the compiler from
        # delaying each of these loads until it is needed, which would run them one after another.
        threads.sync_warp()

        def look_up(index: Array) -> Array:
            assert self.reads.table is not None
            return threads.load(self.reads.table, at(index.astype(jnp.int32), place.mask))

        shared = self.reads.scalars.load(self.program)
        own = self.reads.task_scalars.load(self.program)
        row, column = self._row_and_column(place)
        return Elements(shared, own, grad, param, slots, row, column, look_up, threads)

    def write(self, chunk: _Chunk, out: Array, slots: Slots) -> None:
        threads, place = self.program.threads, self._in_leaf(chunk.place)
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
        if self.reads.row_map is None:  # The gradient is dense.
            return threads.load(self.reads.grad.levels[0], visited)
        if self.listed is None:
            run = threads.load(self.reads.row_map, at(visited.row, visited.mask))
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


class _Walk(NamedTuple):
    """Takes each thread along its line, one chunk at a time."""

    threads: Threads
    tiling: Tiling
    line: Line

    def over_chunks(self, body: Callable[[_Chunk, T], T], initial: T) -> T:
        count = self.tiling.chunks

        def on_chunk(number: Array, carry: T) -> T:
            ends_line = (self.line.lane == 0) & (number == count - 1)
            return body(_Chunk(self.tiling.place(self.line, number), ends_line), carry)

        if count == 1:
            return on_chunk(jnp.int32(0), initial)
        return lax.fori_loop(jnp.int32(0), jnp.int32(count), on_chunk, initial)

    def apply(self, rule: Rule, memory: _Memory) -> None:
        """Applies the rule to the whole line.

        A line of one chunk is reduced in registers as the rule runs. A longer one is first read
        once for each reduction, and the rule then runs with their totals known.
        """
        totals: list[Array] = []

        def known_totals() -> Reduce:
            remaining = iter(totals)
            return lambda *_: next(remaining)

        def accumulate(reduction: Reduction, chunk: _Chunk, total: Array) -> Array:
            terms = rule.terms(len(totals), memory.read(chunk.place), known_totals())
            terms = self._masked(chunk.place, reduction, terms)
            return lax.max(total, terms) if reduction.is_max else total + terms

        def update(chunk: _Chunk, _: None) -> None:
            def reduce_now(reduction: Reduction, x: Array) -> Array:
                return self._across_lanes(reduction, self._masked(chunk.place, reduction, x))

            reduce = known_totals() if totals else reduce_now
            memory.write(chunk, *rule(memory.read(chunk.place), reduce))

        if self.tiling.chunks > 1:
            for reduction in rule.reductions:
                total = self.over_chunks(partial(accumulate, reduction), self._neutral(reduction))
                totals.append(self._across_lanes(reduction, total))
        self.over_chunks(update, None)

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
