"""Takes groups of lagging tables through branches, loops and `shard_map`.

A table passes as it is stored if all of its members do. Where they part, it is settled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping
from jaxopt_ext._rules import history as histories
from jaxopt_ext._rules.history import History
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.handlers.forms import Forms
from jaxopt_ext._sparsify.interpret.members import Assembled, Member
from jaxopt_ext._sparsify.interpret.scope import Scope


class Branched:
    """The groups among the results of a `cond`.

    A branch may write to one member and leave the `others` out of its results. They are stored
    otherwise afterwards, so they pass through too.
    """

    def __init__(self, scope: Scope, node: Node) -> None:
        self._scope, self._count = scope, len(node.outputs)
        given = {x.version: x for x in map(scope.member, node.inputs) if x}
        self.others = [sibling for member in given.values() for sibling in member.siblings()]
        self.positions: set[int] = set()
        self._like: dict[Grouping, Assembled] = {}
        self._histories: dict[Grouping, set[object]] = {}

    def choose(self, branches: Sequence[Sequence[Member | None]]) -> None:
        """A table stays lagging if it does in any branch. The other branches then settle it."""
        for held in branches:
            found = members.beside(list(self._like), members.groupings_among(held))
            for grouping in members.without(found, lambda x: all(i >= self._count for _, i in x)):
                self._like[grouping] = members.taken_as_stored(grouping, held)
                self._histories[grouping] = set()
                self.positions.update(grouping.positions)

    def leave(self, results: Sequence[Forms]) -> list[Group]:
        return [self._leave(grouping, like.group, results) for grouping, like in self._like.items()]

    def _leave(self, grouping: Grouping, like: Group, results: Sequence[Forms]) -> Group:
        def fits(member: Member) -> bool:
            return member.table.job == grouping.job and _is_alike(member.history, like.history)

        def spare() -> tuple[History, object]:
            for member in filter(fits, self.others):
                return member.history, member.version.history
            rule = grouping.job.formula.rule
            capacity = histories.capacity_of(rule, like.history)
            return histories.blank(rule, capacity, like.history.entries.dtype), object()

        found = _from_forms(grouping, results, fits, spare)
        self._histories[grouping].add(found.history)
        return lag.like(found.group, like)

    def arrive(self, groups: Sequence[Group], results: Sequence[Any]) -> list[Any]:
        results = list(results)
        for (grouping, like), group in zip(self._like.items(), groups, strict=True):
            first, *more = self._histories[grouping]
            arrived = Assembled(group, object() if more else first, like.origins)
            for position, member in arrived.members(grouping, self._scope.branch).items():
                if position < self._count:
                    results[position] = member
                else:
                    old = self.others[position - self._count]
                    self._scope.successors[old.version, old.name] = member
        return results


class Carried:
    """The groups in the carry of a loop: those that its body steps on, and any that it is given."""

    def __init__(self, scope: Scope, node: Node, starts: Sequence[Variable]) -> None:
        held, wanted = [scope.member(x) for x in starts], dict(scope.plan.for_loops[node])
        passing = members.beside(list(wanted), members.groupings_among(held))
        self._stepped, self._entering = set(wanted), dict[Grouping, Assembled]()
        for grouping in [*wanted, *passing]:
            found = members.assemble(grouping, held, lambda i: scope.settled(starts[i], node))
            if grouping in wanted:
                found = Assembled(found.group, object(), wanted[grouping])
            self._entering[grouping] = found
        self.positions = {i for grouping in self._entering for i in grouping.positions}
        self.first = [found.group for found in self._entering.values()]

    def enter(self, inner: Scope, carry: Sequence[Variable], groups: Sequence[Group]) -> None:
        for (grouping, entering), group in zip(self._entering.items(), groups, strict=True):
            for i, member in entering._replace(group=group).members(grouping, inner.branch).items():
                inner[carry[i]] = member

    def repeat(self, groups: Sequence[Group], results: Sequence[Forms]) -> list[Group]:
        """From those at the start of an iteration, and its results, those for the next."""
        return [self._repeat(*x, results) for x in zip(self._entering, groups, strict=True)]

    def _repeat(self, grouping: Grouping, before: Group, results: Sequence[Forms]) -> Group:
        identity = self._entering[grouping].history

        def fits(member: Member) -> bool:
            if grouping in self._stepped:
                return _is_alike(member.history, before.history)
            return member.version.history is identity

        found = _from_forms(grouping, results, fits, lambda: (before.history, identity))
        return lag.like(found.group, before)

    def arrive(self, scope: Scope, groups: Sequence[Group]) -> dict[int, Member]:
        found: dict[int, Member] = {}
        for (grouping, entering), group in zip(self._entering.items(), groups, strict=True):
            if grouping in self._stepped:  # A pass after the loop is paid once for all its steps.
                found |= Assembled(group, object(), entering.origins).members(grouping, object())
            else:
                found |= entering._replace(group=group).members(grouping, scope.branch)
        return found


class Mapped:
    """The groups among the results of a `shard_map`. Devices share each group's history."""

    def __init__(self, scope: Scope, node: Node) -> None:
        self._scope, self._node = scope, node
        self._given = {x.version.history for x in map(scope.member, node.inputs) if x}
        self._leaving: dict[Grouping, Assembled] = {}

    def leave(self, inner: Scope) -> tuple[dict[int, Any], list[Any]]:
        """By position, what is split as that result is; and for each group, what is not."""
        held = [self._if_it_can_leave(inner, i) for i in range(len(self._node.outputs))]
        split: dict[int, Any] = {}
        for grouping in members.groupings_among(held):
            found = self._leaving[grouping] = members.taken_as_stored(grouping, held)
            for places, table in zip(grouping.tables, found.group.tables, strict=True):
                split |= {i: (table.members[name], None) for name, i in places}
                split[places[0][1]] = table.members[places[0][0]], table.seen_at
        groups = (found.group for found in self._leaving.values())
        return split, [(x.history, [table.noise_key for table in x.tables]) for x in groups]

    def _if_it_can_leave(self, inner: Scope, position: int) -> Member | None:
        params = self._node.params
        member, spec = (
            inner.member(self._node.bodies[0].outputs[position]),
            params["out_specs"][position],
        )
        if member is None or any(spec[1:]):
            return None
        # Unless types are checked, devices with rows of their own may have taken different steps.
        may_differ = (
            any(spec) and not params["check_vma"] and member.version.history not in self._given
        )
        return None if may_differ or jax.typeof(member.history.entries).mat.varying else member

    def arrive(self, split: Sequence[Any], whole: Sequence[Any]) -> dict[int, Member]:
        found: dict[int, Member] = {}
        for (grouping, leaving), (history, keys) in zip(self._leaving.items(), whole, strict=True):
            tables = [
                lag.Stored(
                    {name: split[i][0] for name, i in x}, split[x[0][1]][1], key, grouping.job
                )
                for x, key in zip(grouping.tables, keys, strict=True)
            ]
            arrived = leaving._replace(group=Group(history, tables))
            found |= arrived.members(grouping, self._scope.branch)
        return found


def _from_forms(
    grouping: Grouping,
    results: Sequence[Forms],
    fits: Callable[[Member], bool],
    spare: Callable[[], tuple[History, object]],
) -> Assembled:
    held = [x.member for x in results]
    return members.assemble(grouping, held, lambda i: jnp.asarray(results[i].dense), fits, spare)


def _is_alike(one: History, other: History) -> bool:
    return (one.entries.shape, one.entries.dtype) == (other.entries.shape, other.entries.dtype)
