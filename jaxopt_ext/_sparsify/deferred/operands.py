"""Converts deferred arrays to the operands of a compiled program, and its results back.

A program takes the stored arrays in the places of the deferred ones. After the user's arguments it
takes the *bookkeeping* of each group: a `Group` with the history, the clocks of each table's rows,
and any slots that the user did not pass. Callers hold the locks of the groups.

A `Grouping` says where a group is among the flattened arguments or results: it has the position of
each array of each of the group's tables.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._core.trees import PyTree, PyTreeDef
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping, Places, Stored
from jaxopt_ext._host import filling
from jaxopt_ext._host.filling import handle_of
from jaxopt_ext._host.storage import Handle, is_handle
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules import history as histories
from jaxopt_ext._sparsify.deferred.arrays import DeferredArray, DeferredGroup, DeferredTable

# The traced leaves of a call: arrays of any kind, their shapes, numbers and `RowSparse`.
Leaves = Sequence[PyTree]
# Tables by their `Places`: the name of each array that was passed, with its position in the leaves.
Tables = dict[Places, DeferredTable]

Bookkeeping = TypeVar("Bookkeeping", histories.History, Stored)


class GivenTables(NamedTuple):
    """The lagging tables among the leaves of a call."""

    tables: Tables
    groupings: tuple[Grouping, ...]
    by_group: list[Tables]  # The tables of each grouping.

    @classmethod
    def among(cls, leaves: Leaves, positions: Sequence[int]) -> "GivenTables":
        """Collects the tables of the deferred arrays, which are at `positions` in `leaves`."""
        found: dict[DeferredTable, dict[str, int]] = {}
        for position in positions:
            array = leaves[position]
            table = array.table
            if table and found.setdefault(table, {}).setdefault(array.member, position) != position:
                table.settle_for_reader()  # The array is passed twice, but can have only one place.
        tables = {tuple(sorted(own.items())): table for table, own in found.items() if table.stored}
        by_group: dict[DeferredGroup, Tables] = {}
        for places in sorted(tables):
            by_group.setdefault(tables[places].group, {})[places] = tables[places]
        groupings = [Grouping(group.job, tuple(own)) for group, own in by_group.items()]
        return cls(tables, tuple(groupings), list(by_group.values()))

    def matching(self, grouping: Grouping, types: Group | None) -> Tables:
        """Returns the tables that need no settling for a program that expects `grouping`.

        They must be at its positions, come from the same optimizer and share one history. If the
        program was compiled ahead of time, that history must also have the size in `types`.
        """
        found = {x: self.tables[x] for x in grouping.tables if x in self.tables}
        group = group_of(found)
        if group is None or group.job != grouping.job:
            return {}
        if types and types.history.entries.shape != group.history.entries.shape:
            return {}
        return {places: table for places, table in found.items() if table.group is group}


def group_of(tables: Tables) -> DeferredGroup | None:
    return next(iter(tables.values())).group if tables else None


def bookkeeping_of(table: DeferredTable, places: Places) -> Stored:
    """Returns what is stored for `table`, except for the arrays that are among the leaves."""
    stored, passed = table.stored, dict(places)
    assert stored
    others = {name: x for name, x in stored.members.items() if name not in passed}
    return Stored(others, stored.seen_at, stored.noise_key, stored.job)


def types_of(group: Group) -> Group:
    def described(x: Array) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if _is_placed(x) else None)

    return jax.tree.map(described, group)


def blank_types(grouping: Grouping, leaves: Leaves, in_shardings: Sequence[object] | None) -> Group:
    """Returns the types of the bookkeeping for tables that are given as plain arrays.

    They are sharded as the step will return them, so that its second call does not compile again.
    """

    def described(position: int) -> ShapeDtypeStruct:
        x, sharding = leaves[position], in_shardings[position] if in_shardings else None
        aval = jax.typeof(x)
        if not isinstance(sharding, jax.sharding.Sharding):
            in_type = aval.sharding if aval.sharding.mesh.explicit_axes else None
            sharding = x.sharding if _is_placed(x) else in_type
        return ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

    tables = tuple(tuple((name, described(i)) for name, i in places) for places in grouping.tables)
    group = _blank_types(grouping.job, tables)

    def beside_table(stored: Stored, places: Places) -> Stored:
        handle = handle_of(leaves[places[0][1]])
        if handle is None:
            return stored
        return replace(
            stored, seen_at=Handle(stored.seen_at, jax.eval_shape(lambda: handle.leaves))
        )

    return Group(group.history, list(map(beside_table, group.tables, grouping.tables)))


def _is_placed(x: object) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return isinstance(x, ShapeDtypeStruct) or getattr(x, "committed", False)


@functools.lru_cache(256)
def _blank_types(job: Job, tables: tuple[tuple[tuple[str, Array], ...], ...]) -> Group:
    members, bookkeeping = [dict(table) for table in tables], []
    for table in map(lag.table_among, members):
        seen_at = _on_devices_of(table, lag.seen_at_shape(job, table.shape), jnp.uint32, True)
        key = _on_devices_of(table, (), jnp.uint32) if job.formula.rounds else None
        bookkeeping.append(Stored({}, seen_at, key, job))
    history = jax.eval_shape(lambda: lag.blank_history(job, members))
    first = lag.table_among(members[0])
    return Group(
        jax.tree.map(lambda x: _on_devices_of(first, x.shape, x.dtype), history), bookkeeping
    )


def _on_devices_of(
    table: Array, shape: tuple[int, ...], dtype: DTypeLike, splits_rows: bool = False
) -> PyTree:
    """Describes an array that is replicated on the table's devices, or split as its rows are."""
    sharding = table.sharding
    if isinstance(sharding, jax.NamedSharding):
        sharding = lag.rows_only(sharding, shape) if splits_rows else sharding.update(spec=jax.P())
    return ShapeDtypeStruct(shape, dtype, sharding=sharding)


def blank_table(job: Job, types: Stored, clock: Array, member: object) -> Stored:
    """Makes the bookkeeping of a table that is up to date at `clock`, and has that `member`."""
    handle = handle_of(member)
    if handle is None:
        return blank(job, types, clock)
    seen_at = filling.constant(types.seen_at.type, handle.storage.folder, np.asarray(clock))
    seen_at.storage.mapping.clock = int(clock)
    key = None if types.noise_key is None else jnp.zeros((), jnp.uint32)
    return replace(types, seen_at=seen_at, noise_key=key)


def blank(job: Job, types: Bookkeeping, clock: Array | None = None) -> Bookkeeping:
    """Makes an empty history, or the bookkeeping of a table that is up to date at `clock`."""
    leaves, structure = jax.tree.flatten(types)
    return _jitted_blank(job, structure, tuple(leaves))(clock)


@functools.lru_cache(256)
def _jitted_blank(
    job: Job, structure: PyTreeDef, leaves: tuple[ShapeDtypeStruct, ...]
) -> Callable[[Array | None], PyTree]:
    types, rule = structure.unflatten(leaves), job.formula.rule

    def blank_bookkeeping(clock: Array | None) -> histories.History | Stored:
        if isinstance(types, histories.History):
            return histories.blank(rule, histories.capacity_of(rule, types), types.entries.dtype)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)
        seen_at = typed_like(zeros.seen_at + clock, jax.typeof(types.seen_at))
        return replace(zeros, seen_at=mark(seen_at, Note.BOOKKEEPING))

    return jax.jit(blank_bookkeeping, out_shardings=jax.tree.map(lambda x: x.sharding, types))


def defer(
    grouping: Grouping, bookkeeping: Group, group: DeferredGroup, results: list[Array]
) -> None:
    """Replaces the stored arrays among a program's `results` with deferred arrays."""
    stored_tables = grouping.gather(bookkeeping, results).tables
    for places, stored in zip(grouping.tables, stored_tables, strict=True):
        table = DeferredTable(group, stored)
        for name, position in places:
            results[position] = table.array(name)


def wrap_handles(results: list[Any]) -> list[Any]:
    """Gives the user an array for each table on the host that does not lag."""
    return [DeferredArray(None, "", x) if is_handle(x) else x for x in results]
