"""What the interpreter holds in place of a table, or a slot, whose rows lag.

A `Member` stands for the value that dense training gives that array. Handlers that know how can
work on what is stored. Every other operation is given that value, at the cost of a pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxopt_ext._core.sharding import mesh_of
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping, Places, Stored
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules.history import History
from jaxopt_ext._rules.position import PositionState


@dataclass(eq=False, frozen=True)
class Version:
    """Members with the same version belong to one stored table."""

    history: object  # The same object for all tables whose histories are equal.
    origin: Hashable  # Whose choice it was to let these rows lag: a step's, or the caller's.
    branch: object  # That of the scope in which it was made.
    current_rows: Any = None  # Tells which rows are known not to lag, after a write to them.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Member:
    table: Stored
    history: History
    name: str = field(metadata={"static": True})
    version: Version = field(metadata={"static": True})

    @property
    def stored(self) -> Array:
        return self.table.members[self.name]

    @property
    def reading(self) -> PositionState | None:
        return self.table.reading(self.history, self.name)

    def with_stored(self, array: Array) -> Member:
        """For an array with the same values."""
        return replace(self, table=self.table.with_member(self.name, array))

    def specs(self, spec: jax.P) -> Member:
        """For all that is stored, if this member is split by `spec`."""

        def fitted(x: Array) -> jax.P:
            return jax.P(*(own if n != 1 else None for own, n in zip(spec, x.shape, strict=False)))

        whole = jax.tree.map(lambda _: jax.P(), self.history)
        return replace(self, table=jax.tree.map(fitted, self.table), history=whole)

    def on_mesh_of(self, aval: jax.core.ShapedArray) -> Member:
        """Inside `auto_axes`, and again after it, its arrays have other types."""
        mesh = aval.sharding.mesh
        if mesh.empty or mesh.explicit_axes == mesh_of(self.stored).explicit_axes:
            return self
        specs = self.specs(aval.sharding.spec)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.reshard(self, specs)

    def siblings(self) -> list[Member]:
        return [replace(self, name=name) for name in self.table.members]


class Assembled(NamedTuple):
    """A group, and what is known of it."""

    group: Group
    history: object  # As in `Version`.
    origins: Sequence[Hashable]

    def members(self, grouping: Grouping, branch: object) -> dict[int, Member]:
        """By their positions."""
        found: dict[int, Member] = {}
        for places, table, origin in zip(
            grouping.tables, self.group.tables, self.origins, strict=True
        ):
            version = Version(self.history, origin, branch)
            found |= {i: Member(table, self.group.history, name, version) for name, i in places}
        return found


def groupings_among(members: Sequence[Member | None]) -> list[Grouping]:
    """Those of the tables that have all of their members there."""
    places: dict[Version, dict[str, int]] = defaultdict(dict)
    for position, member in enumerate(members):
        if member:
            places[member.version].setdefault(member.name, position)
    tables = {member.version: member.table for member in members if member}
    by_history: dict[tuple[object, Job], list[Places]] = defaultdict(list)
    for version, own in places.items():
        table = tables[version]
        if own.keys() == table.members.keys():
            by_history[version.history, table.job].append(tuple(sorted(own.items())))
    return [Grouping.of(job, tables) for (_, job), tables in by_history.items()]


def without(groupings: Iterable[Grouping], is_left_out: Callable[[Places], bool]) -> list[Grouping]:
    kept = (Grouping.of(x.job, (y for y in x.tables if not is_left_out(y))) for x in groupings)
    return [grouping for grouping in kept if grouping.tables]


def beside(chosen: Sequence[Grouping], others: Iterable[Grouping]) -> list[Grouping]:
    """Of `others`, the tables that share no position with those that are `chosen`."""
    taken = {position for grouping in chosen for position in grouping.positions}
    return without(others, lambda places: any(position in taken for _, position in places))


def assemble(
    grouping: Grouping,
    members: Sequence[Member | None] | Mapping[int, Member | None],
    settled: Callable[[int], Array],
    fits: Callable[[Member], bool] = lambda member: True,
    spare: Callable[[], tuple[History, object]] | None = None,
) -> Assembled:
    """Any values as a group.

    A table is taken as it is stored if its members belong together, and its history `fits` and is
    that of the first such table. The others join that history with their `settled` values. If
    there is no such table, the history is the `spare` one, or else blank.
    """
    found = [_table_at(places, grouping.job, members) for places in grouping.tables]
    first = next((x for x in found if x and fits(x)), None)
    if first:
        found = [x if x and x.version.history is first.version.history else None for x in found]
    else:
        found = [None] * len(found)
    arrays = [
        x.table.members if x else {name: settled(position) for name, position in places}
        for x, places in zip(found, grouping.tables, strict=True)
    ]
    if first:
        history, identity = first.history, first.version.history
    else:
        history, identity = (
            spare() if spare else (lag.blank_history(grouping.job, arrays), object())
        )
    tables = [
        x.table if x else lag.up_to_date(grouping.job, own, history.clock)
        for x, own in zip(found, arrays, strict=True)
    ]
    return Assembled(Group(history, tables), identity, [x and x.version.origin for x in found])


def taken_as_stored(grouping: Grouping, members: Sequence[Member | None]) -> Assembled:
    """For one of the `groupings_among` those members."""
    found: list[Any] = [_table_at(places, grouping.job, members) for places in grouping.tables]
    group = Group(found[0].history, [x.table for x in found])
    return Assembled(group, found[0].version.history, [x.version.origin for x in found])


def _table_at(places: Places, job: Job, members: Any) -> Member | None:
    """One of its members. Each has its own array, which a sharding constraint may have moved."""
    own = [members[position] for _, position in places]
    first = own[0]
    for member, (name, _) in zip(own, places, strict=True):
        if member is None or member.name != name or member.version is not first.version:
            return None
    if first.table.job != job:
        return None
    return replace(first, table=replace(first.table, members={x.name: x.stored for x in own}))
