"""`Member`, which the interpreter holds in place of a table or a slot whose unused rows lag.

Dense Adam moves every row in every step. To skip that work, a row is left as it is until it is next
used, and then catches up from a history of the steps that it missed. So the stored arrays are out
of date, and only make sense together. The table and its slots are the *members* of a stored table,
and the tables that share one history are a *group*. `_engine/lag.py` has those types.

A `Member` stands for the value that dense training gives one of these arrays. A lookup, a write to
rows, an optimizer's step, a loop and a branch work on what is stored. Every other operation is
given the up-to-date value, at the cost of a pass over the table.

A program handles the members one by one, and may drop, swap or mix them. So wherever a group is
needed, the functions below check that its members still belong together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
from jax import Array

from jaxopt_ext._core.sharding import mesh_of
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping, Places, Stored
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules.catch_up import PositionState
from jaxopt_ext._rules.history import History


@dataclass(eq=False, frozen=True)
class Version:
    """Identifies one stored table between two writes. Its members share this object."""

    history_id: object  # The same object for all tables whose histories are equal.
    # Where the table began to lag: at an optimizer's step, or in an argument that came in lagging.
    origin: Hashable
    branch: object  # The `Scope.branch` in which this version was made.
    written_rows: object = None  # Identifies the rows of the last write, which are up to date.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Member:
    """The array `name` of a stored table, as it would be once it has caught up with `history`."""

    table: Stored
    history: History
    name: str = field(metadata={"static": True})
    version: Version = field(metadata={"static": True})

    @property
    def stored(self) -> Array:
        return self.table.members[self.name]

    @property
    def reading(self) -> PositionState | None:
        """What brings stored rows up to date as they are read, or None if they always are."""
        return self.table.reading(self.history, self.name)

    def with_stored(self, array: Array) -> Member:
        """Replaces the stored array by one with the same values, and so keeps the version."""
        return replace(self, table=self.table.with_member(self.name, array))

    def specs(self, spec: jax.P) -> Member:
        """Returns a partition spec for each stored array, given that of this member."""

        def fitted(x: Array) -> jax.P:
            return jax.P(*(own if n != 1 else None for own, n in zip(spec, x.shape, strict=False)))

        whole = jax.tree.map(lambda _: jax.P(), self.history)
        return replace(self, table=jax.tree.map(fitted, self.table), history=whole)

    def on_mesh_of(self, aval: jax.core.ShapedArray) -> Member:
        """Retypes the stored arrays for the mesh of `aval`, which differs inside `auto_axes`."""
        mesh = aval.sharding.mesh
        if mesh.empty or mesh.explicit_axes == mesh_of(self.stored).explicit_axes:
            return self
        specs = self.specs(aval.sharding.spec)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.reshard(self, specs)

    def siblings(self) -> list[Member]:
        """Returns all members of the table, including this one."""
        return [replace(self, name=name) for name in self.table.members]


class TrackedGroup(NamedTuple):
    """A group, with the ids from which a `Version` of each of its tables is made."""

    group: Group
    history_id: object
    origins: Sequence[Hashable]  # One for each table.

    def members(self, grouping: Grouping, branch: object) -> dict[int, Member]:
        """Returns its members, in new versions, by their positions in `grouping`."""
        found: dict[int, Member] = {}
        tables = zip(grouping.tables, self.group.tables, self.origins, strict=True)
        for places, table, origin in tables:
            version = Version(self.history_id, origin, branch)
            found |= {i: Member(table, self.group.history, name, version) for name, i in places}
        return found


def groupings_among(members: Sequence[Member | None]) -> list[Grouping]:
    """Finds the tables that have all of their members in the sequence, and groups them."""
    places: dict[Version, dict[str, int]] = defaultdict(dict)
    for position, member in enumerate(members):
        if member:
            places[member.version].setdefault(member.name, position)
    tables = {member.version: member.table for member in members if member}
    by_history: dict[tuple[object, Job], list[Places]] = defaultdict(list)
    for version, own in places.items():
        table = tables[version]
        if own.keys() == table.members.keys():
            by_history[version.history_id, table.job].append(tuple(sorted(own.items())))
    return [Grouping.of(job, tables) for (_, job), tables in by_history.items()]


def without(groupings: Iterable[Grouping], is_left_out: Callable[[Places], bool]) -> list[Grouping]:
    """Removes some tables from `groupings`, and then the groupings that are empty."""
    kept = (Grouping.of(x.job, (y for y in x.tables if not is_left_out(y))) for x in groupings)
    return [grouping for grouping in kept if grouping.tables]


def beside(chosen: Sequence[Grouping], others: Iterable[Grouping]) -> list[Grouping]:
    """Returns `others` without the tables that share a position with a `chosen` one."""
    taken = {position for grouping in chosen for position in grouping.positions}
    return without(others, lambda places: any(position in taken for _, position in places))


def as_stored(grouping: Grouping, members: Sequence[Member | None]) -> TrackedGroup:
    """Returns the group for one of the `groupings_among(members)`."""
    found = [x for places in grouping.tables if (x := _table_at(places, grouping.job, members))]
    group = Group(found[0].history, [x.table for x in found])
    return TrackedGroup(group, found[0].version.history_id, [x.version.origin for x in found])


def assemble(
    grouping: Grouping,
    members: Sequence[Member | None],
    settled: Callable[[int], Array],
    fits: Callable[[Member], bool] = lambda member: True,
    spare: tuple[History, object] | None = None,
) -> TrackedGroup:
    """Makes a group of whatever values stand at the positions of `grouping`.

    The group takes the history of the first table whose members belong together and which `fits`.
    Without such a table it takes the `spare` history and its id, or else a blank one. Tables with
    that history are taken as they are stored. The others join with their `settled` values.
    """
    tables = [_table_at(places, grouping.job, members) for places in grouping.tables]
    first = next((x for x in tables if x and fits(x)), None)
    shared_id = first and first.version.history_id
    tables = [x if x and x.version.history_id is shared_id else None for x in tables]
    arrays = [
        x.table.members if x else {name: settled(position) for name, position in places}
        for x, places in zip(tables, grouping.tables, strict=True)
    ]
    if first:
        history, history_id = first.history, first.version.history_id
    else:
        history, history_id = spare or (lag.blank_history(grouping.job, arrays), object())
    stored = [
        x.table if x else lag.up_to_date(grouping.job, own, history.clock)
        for x, own in zip(tables, arrays, strict=True)
    ]
    origins = [x and x.version.origin for x in tables]
    return TrackedGroup(Group(history, stored), history_id, origins)


def _table_at(places: Places, job: Job, members: Sequence[Member | None]) -> Member | None:
    found = as_one_table({name: members[position] for name, position in places})
    return found if found and found.table.job == job else None


def as_one_table(by_name: Mapping[str, Member | None]) -> Member | None:
    """Returns one of the values, if they are just the members of one table, each by its name."""
    first, arrays = next(iter(by_name.values())), {}
    if first is None or first.table.members.keys() != by_name.keys():
        return None
    for name, member in by_name.items():
        if member is None or member.name != name or member.version is not first.version:
            return None
        arrays[name] = member.stored  # A sharding constraint may have replaced this one's array.
    return replace(first, table=replace(first.table, members=arrays))
