"""From deferred arrays to the groups that a program takes, and back. Callers hold their locks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping, Places, Stored
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules import history as histories
from jaxopt_ext._sparsify.deferred.arrays import DeferredGroup, DeferredTable


class Given(NamedTuple):
    """The lagging tables among the leaves of a call."""

    tables: dict[Places, DeferredTable]
    groupings: tuple[Grouping, ...]
    by_group: list[dict[Places, DeferredTable]]  # The tables of each grouping.

    @classmethod
    def among(cls, leaves: Sequence[Any], positions: Sequence[int]) -> "Given":
        """`positions` are those of the deferred arrays."""
        found: dict[DeferredTable, dict[str, int]] = {}
        for position in positions:
            array = leaves[position]
            table = array.table
            if table and found.setdefault(table, {}).setdefault(array.member, position) != position:
                table.settle()  # It is given twice.
                table.group.source.note_settling()
        tables = {tuple(sorted(own.items())): table for table, own in found.items() if table.stored}
        by_group: dict[DeferredGroup, dict[Places, DeferredTable]] = {}
        for places in sorted(tables):
            by_group.setdefault(tables[places].group, {})[places] = tables[places]
        groupings = [Grouping(group.job, tuple(own)) for group, own in by_group.items()]
        return cls(tables, tuple(groupings), list(by_group.values()))

    def matching(self, grouping: Grouping, like: Group | None) -> dict[Places, DeferredTable]:
        """Those that can go on as they are stored: they stand in its places, with one history."""
        found = {x: self.tables[x] for x in grouping.tables if x in self.tables}
        group = next(iter(found.values())).group if found else None
        if group is None or group.job != grouping.job:
            return {}
        if like and like.history.entries.shape != group.history.entries.shape:
            return {}
        return {places: table for places, table in found.items() if table.group is group}


def rest_of(table: DeferredTable, places: Places) -> Stored:
    """Without the members that have a place among the leaves."""
    stored, placed = _stored(table), dict(places)
    hidden = {name: x for name, x in stored.members.items() if name not in placed}
    return Stored(hidden, stored.seen_at, stored.noise_key, stored.job)


def _stored(table: DeferredTable) -> Stored:
    assert table.stored
    return table.stored


def types_for(grouping: Grouping, leaves: Sequence[Any], shardings: Mapping[int, Any]) -> Group:
    """Of the rest of a group of plain arrays, placed as a step will return it."""

    def described(position: int) -> jax.ShapeDtypeStruct:
        x, sharding = leaves[position], shardings.get(position)
        aval = jax.typeof(x)
        if not isinstance(sharding, jax.sharding.Sharding):
            in_type = aval.sharding if aval.sharding.mesh.explicit_axes else None
            sharding = x.sharding if _is_placed(x) else in_type
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

    tables = tuple(tuple((name, described(i)) for name, i in places) for places in grouping.tables)
    return _types_for(grouping.job, tables)


def _is_placed(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return isinstance(x, jax.ShapeDtypeStruct) or getattr(x, "committed", False)


@functools.lru_cache(256)
def _types_for(job: Job, tables: tuple[tuple[tuple[str, Any], ...], ...]) -> Group:
    def beside(table: Any, shape: tuple[int, ...], dtype: Any, by_rows: bool = False) -> Any:
        sharding = table.sharding
        if isinstance(sharding, jax.NamedSharding):
            sharding = lag.rows_only(sharding, shape) if by_rows else sharding.update(spec=jax.P())
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    members, rests = [dict(table) for table in tables], []
    for table in map(lag.table_among, members):
        seen_at = beside(table, lag.seen_at_shape(job, table.shape), jnp.uint32, by_rows=True)
        key = beside(table, (), jnp.uint32) if job.formula.rounds else None
        rests.append(Stored({}, seen_at, key, job))
    history = jax.eval_shape(lambda: lag.blank_history(job, members))
    first = lag.table_among(members[0])
    return Group(jax.tree.map(lambda x: beside(first, x.shape, x.dtype), history), rests)


def blank(job: Job, types: Any, clock: Array | None = None) -> Any:
    """A blank history of those types, or the rest of a table that is up to date at `clock`."""
    leaves, structure = jax.tree.flatten(types)
    return _blank(job, structure, tuple(leaves))(clock)


@functools.lru_cache(256)
def _blank(job: Job, structure: Any, leaves: tuple[Any, ...]) -> Callable[[Array | None], Any]:
    types, rule = structure.unflatten(leaves), job.formula.rule

    def blank_bookkeeping(clock: Array | None) -> Any:
        if isinstance(types, histories.History):
            return histories.blank(rule, histories.capacity_of(rule, types), types.entries.dtype)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)
        seen_at = typed_like(zeros.seen_at + clock, jax.typeof(types.seen_at))
        return replace(zeros, seen_at=mark(seen_at, Note.BOOKKEEPING))

    return jax.jit(blank_bookkeeping, out_shardings=jax.tree.map(lambda x: x.sharding, types))


def types_of(group: Group) -> Group:
    def described(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=x.sharding if _is_placed(x) else None
        )

    return jax.tree.map(described, group)


def defer(grouping: Grouping, rest: Group, group: DeferredGroup, results: list[Any]) -> None:
    """Puts deferred arrays in the places of the members."""
    for places, stored in zip(grouping.tables, grouping.gather(rest, results).tables, strict=True):
        table = DeferredTable(group, stored)
        for name, position in places:
            results[position] = table.array(name)
