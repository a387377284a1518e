"""Follows a stored table through a program: to its step, and on from there.

Its rows lag, so it may only be passed on as it is, or have rows written to it. Any other use reads
it, and must see its position.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from jaxopt_ext._marks import AS_STORED
from jaxopt_ext._sparsify import facts
from jaxopt_ext._sparsify.flow import reach
from jaxopt_ext._sparsify.graph import Body, Node, Variable, Wire
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.steps import Step, applies

# Those whose bodies the rewrite traces again, so that it can change them.
_TRANSPARENT = (Role.BRANCHES, Role.SCAN, Role.WHILE, Role.CHECKPOINT, Role.SHARD_MAP)
_SIDE_BY_SIDE = ("device_put", "optimization_barrier")


class Way(Enum):
    """How one variable becomes another that is still the stored table."""

    VIEW = auto()
    WIRE = auto()  # Into or out of a body.
    CHOICE = auto()  # By one flag, as when a step may be skipped.
    WRITE = auto()  # Of some rows.
    SUM = auto()  # With the update of its step.


class Move(NamedTuple):
    source: Variable
    target: Variable
    node: Node
    way: Way


class Routes:
    """The moves and the other uses of every variable, in a program as it stands."""

    def __init__(self, program: Body) -> None:
        self.program = program
        self.body_of: dict[Node | Variable, Body] = {}
        self.owner_of: dict[Body, Node] = {}
        self.users: dict[Variable, list[Node]] = defaultdict(list)
        self.out_of: dict[Variable, list[Move]] = defaultdict(list)
        self.into: dict[Variable, list[Move]] = defaultdict(list)
        self._ends: set[Variable] = set(program.outputs)
        self._enter(program)
        for node in [x for x in self.body_of if isinstance(x, Node) and role(x) == Role.OPTIMIZER]:
            self._add_step(node)

        def sources(variable: Variable) -> Iterator[Variable]:
            return (move.source for move in self.into[variable])

        # What goes on to a step or out of the program, and so is meant as it is stored.
        self.kept = set(reach(self._ends, sources))

    def _enter(self, body: Body) -> None:
        self.body_of |= dict.fromkeys(body.inputs if body is self.program else (), body)
        for node in body.nodes:
            self.body_of |= dict.fromkeys([node, *node.outputs], body)
            if role(node) in _TRANSPARENT:
                self._enter_bodies(node)
                continue
            for variable in dict.fromkeys(node.inputs):
                self.users[variable].append(node)
            if _reads_as_stored(node):
                self._ends.add(node.inputs[0])
                continue
            for move in _moves(node):
                self._add(move)

    def _enter_bodies(self, node: Node) -> None:
        for wire in (*node.entries, *node.exits):
            self._add(Move(wire.source, wire.target, node, Way.WIRE))
        for body in node.bodies:
            self.owner_of[body] = node
            self.body_of |= {x.target: body for x in node.entries if x.target in body.inputs}
            self._enter(body)

    def _add(self, move: Move) -> None:
        self.out_of[move.source].append(move)
        self.into[move.target].append(move)

    def _add_step(self, node: Node) -> None:
        step = Step.of(node)
        for leaf, result in zip(step.leaves, step.results, strict=True):
            self._ends.update([leaf.param] if leaf.param else [])
            if not applies(node) and result.ids is None:
                for total, table in self.sums_with(result.out)[0]:
                    self._add_sum(total, table)

    def _add_sum(self, total: Node, table: Variable) -> None:
        """A narrow table is widened for it, and then cast back."""
        self._add(Move(table, total.outputs[0], total, Way.SUM))
        if (cast := table.maker) and facts.widens(cast) and not facts.is_free(cast):
            self._add(Move(cast.inputs[0], table, cast, Way.VIEW))
            for user in self.users[total.outputs[0]]:
                if role(user) == Role.CAST:
                    self._add(Move(total.outputs[0], user.outputs[0], user, Way.VIEW))

    def sums_with(self, update: Variable) -> tuple[list[tuple[Node, Variable]], list[Node]]:
        """Each sum that applies `update`, with the table; and whatever else is done with it."""

        def onward(variable: Variable) -> Iterator[Variable]:
            yield from (x.target for x in self.out_of[variable] if x.way in _UNCHANGED)
            yield from (x.outputs[0] for x in self.users[variable] if role(x) == Role.CAST)

        sums, others = [], []
        for variable in reach([update], onward):
            passing = {x.node for x in self.out_of[variable] if x.way in _UNCHANGED}
            for user in self.users[variable]:
                tables = [x for x in user.inputs if x is not variable and x.shape == variable.shape]
                if user.name == "add" and tables:
                    sums.append((user, tables[0]))
                elif user not in passing and role(user) != Role.CAST:
                    others.append(user)
        return sums, others

    def readers(self, table: Variable) -> list[Node]:
        """The users that do not pass it on as it is stored. A loop may take it by a wire."""
        keeping = {x.node for x in self.out_of[table] if x.target in self.kept}
        entering = (x.node for x in self.out_of[table] if _enters(x))
        users = dict.fromkeys([*self.users[table], *entering])
        return [x for x in users if x not in keeping and not _takes_as_stored(x, table)]

    def origins(self, table: Variable) -> list[Variable]:
        """Where it may come from, before any move."""
        found = reach([table], lambda x: (move.source for move in self.into[x]))
        return [x for x in found if not self.into[x]]

    def before_writes(self, variable: Variable) -> Variable:
        """As it was before rows were written to it."""
        for move in self.into[self.views(variable)[0]]:
            if move.way == Way.WRITE:
                return self.before_writes(move.source)
        return variable

    def sees(self, body: Body, variable: Variable) -> bool:
        """Whether a node of `body` can use `variable`. None outside a `shard_map` is split."""
        while variable.constant is None and self.body_of.get(variable) is not body:
            owner = self.owner_of.get(body)
            if owner is None or role(owner) == Role.SHARD_MAP:
                return False
            body = self.body_of[owner]
        return True

    def views(self, variable: Variable) -> list[Variable]:
        """It and what shares its memory and its shape, from the earliest on."""

        def is_view(move: Move) -> bool:
            return move.way == Way.VIEW and move.source.shape == move.target.shape

        while (earlier := next(filter(is_view, self.into[variable]), None)) is not None:
            variable = earlier.source
        return list(reach([variable], lambda x: (y.target for y in self.out_of[x] if is_view(y))))


_UNCHANGED = (Way.VIEW, Way.WIRE, Way.CHOICE)


def _moves(node: Node) -> Iterator[Move]:
    if node.name in _SIDE_BY_SIDE:
        yield from (Move(*x, node, Way.VIEW) for x in zip(node.inputs, node.outputs, strict=True))
    elif facts.is_free(node):
        yield Move(node.inputs[0], node.outputs[0], node, Way.VIEW)
    elif node.site.differentiated:
        return
    elif node.name == "select_n" and facts.scalar_behind(node.inputs[0]):
        yield from (Move(x, node.outputs[0], node, Way.CHOICE) for x in node.inputs[1:])
    elif role(node) in (Role.SCATTER, Role.JOIN) and known(node).picks:
        yield Move(node.inputs[0], node.outputs[0], node, Way.WRITE)


def _enters(move: Move) -> bool:
    return move.way == Way.WIRE and move.source in move.node.inputs and is_entry(move)


def is_entry(move: Move) -> bool:
    return any(wire[:2] == move[:2] for wire in move.node.entries)


def wire_of(move: Move) -> Wire:
    return next(x for x in (*move.node.entries, *move.node.exits) if x[:2] == move[:2])


def _reads_as_stored(node: Node) -> bool:
    """To take its position, for this rewrite or for one inside it."""
    return node.name == "position" or node.params.get("note") == AS_STORED


def _takes_as_stored(node: Node, table: Variable) -> bool:
    if _reads_as_stored(node):
        return True
    is_step = role(node) == Role.OPTIMIZER
    return is_step and any(leaf.param is table for leaf in Step.of(node).leaves)
