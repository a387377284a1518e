"""How arrays are passed on through a program: unchanged, or with a few rows written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import NamedTuple

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.flow import reach
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.primitives.steps import Step, applies

# Those whose bodies the rewrite traces again, so that it can change them.
_TRANSPARENT = (Role.BRANCHES, Role.SCAN, Role.WHILE, Role.CHECKPOINT, Role.SHARD_MAP)
_SIDE_BY_SIDE = ("device_put", "optimization_barrier")


class MoveKind(Enum):
    VIEW = auto()
    WRITE = auto()  # Of some rows.
    SUM = auto()  # With the update of its step.
    CHOICE = auto()  # By one flag, as when a step may be skipped.
    ENTRY = auto()  # Into a body.
    REPEAT = auto()  # From the end of a loop's body to its start.
    EXIT = auto()


IN_PLACE = (MoveKind.VIEW, MoveKind.WRITE)


class Move(NamedTuple):
    source: Variable
    target: Variable
    node: Node
    way: MoveKind


class Routes:
    """The moves and the users of every variable, in a program as it stands."""

    def __init__(self, program: Body) -> None:
        self.program = program
        self.body_of: dict[Node | Variable, Body] = dict.fromkeys(program.inputs, program)
        self.owner_of: dict[Body, Node] = {}
        self.users: dict[Variable, list[Node]] = defaultdict(list)  # Bodies take theirs by moves.
        self.out_of: dict[Variable, list[Move]] = defaultdict(list)
        self.into: dict[Variable, list[Move]] = defaultdict(list)
        self._ends: set[Variable] = set(program.outputs)
        self._enter(program)
        for node in [x for x in self.body_of if isinstance(x, Node) and role(x) == Role.OPTIMIZER]:
            self._add_step(node)
        # What is passed on to a step or out of the program, and is not just read on the way.
        self.kept = set(reach(self._ends, lambda x: (move.source for move in self.into[x])))

    def _enter(self, body: Body) -> None:
        for node in body.nodes:
            self.body_of |= dict.fromkeys([node, *node.outputs], body)
            if role(node) in _TRANSPARENT:
                self._enter_bodies(node)
                continue
            for variable in dict.fromkeys(node.inputs):
                self.users[variable].append(node)
            if reads_as_stored(node):
                self._ends.add(node.inputs[0])
                continue
            for move in _moves(node):
                self._add(move)

    def _enter_bodies(self, node: Node) -> None:
        for body in node.bodies:
            self.owner_of[body] = node
            self.body_of |= {x.target: body for x in node.entries if x.target in body.inputs}
            self._enter(body)
        entered = set()
        for source, target, _ in node.entries:  # A carry's start comes first.
            self._add(
                Move(source, target, node, MoveKind.REPEAT if target in entered else MoveKind.ENTRY)
            )
            entered.add(target)
        for source, target, _ in node.exits:
            self._add(Move(source, target, node, MoveKind.EXIT))

    def _add(self, move: Move) -> None:
        self.out_of[move.source].append(move)
        self.into[move.target].append(move)

    def _add_step(self, node: Node) -> None:
        step = Step.of(node)
        for leaf, result in zip(step.leaves, step.results, strict=True):
            self._ends.update([leaf.param] if leaf.param else [])
            if not applies(node) and result.ids is None:
                for update in list(reach([result.out], self._forms_of_update)):
                    for total, table in self.sums_with(update):
                        self._add_sum(total, table)

    def _forms_of_update(self, update: Variable) -> Iterator[Variable]:
        return (move.target for move in self.moves_of_update(update))

    def _add_sum(self, total: Node, table: Variable) -> None:
        """A narrow table is widened for it, and then cast back."""
        self._add(Move(table, total.outputs[0], total, MoveKind.SUM))
        if (cast := table.maker) and facts.widens(cast) and not facts.is_free(cast):
            self._add(Move(cast.inputs[0], table, cast, MoveKind.VIEW))
            for user in self.users[total.outputs[0]]:
                if role(user) == Role.CAST:
                    self._add(Move(total.outputs[0], user.outputs[0], user, MoveKind.VIEW))

    def moves_of_update(self, update: Variable) -> list[Move]:
        """Unlike a table it may be cast, and may not be written to."""
        casts = (node for node in self.users[update] if role(node) == Role.CAST)
        moves = [
            move for move in self.out_of[update] if move.way not in (MoveKind.WRITE, MoveKind.SUM)
        ]
        return [*moves, *(Move(update, node.outputs[0], node, MoveKind.VIEW) for node in casts)]

    def sums_with(self, update: Variable) -> Iterator[tuple[Node, Variable]]:
        """Each sum that applies it, with the table."""
        for node in self.users[update]:
            tables = [x for x in node.inputs if x is not update and x.shape == update.shape]
            if node.name == "add" and tables:
                yield node, tables[0]

    def origins(self, variable: Variable) -> list[Variable]:
        """Where it may come from, before any move."""
        found = reach([variable], lambda x: (move.source for move in self.into[x]))
        return [x for x in found if not self.into[x]]

    def earliest(self, variable: Variable, ways: Collection[MoveKind] = IN_PLACE) -> Variable:
        """What it was before all moves of those kinds."""
        for move in self.into[variable]:
            if move.way in ways:
                return self.earliest(move.source, ways)
        return variable

    def earliest_alike(self, variable: Variable) -> Variable:
        """With the same value and shape."""
        for move in self.into[variable]:
            if move.way == MoveKind.VIEW and move.source.shape == variable.shape:
                return self.earliest_alike(move.source)
        return variable

    def in_its_place(self, variable: Variable) -> list[Variable]:
        """All that is stored where it is, before it or after."""

        def later(x: Variable) -> Iterator[Variable]:
            return (move.target for move in self.out_of[x] if move.way in IN_PLACE)

        return list(reach([self.earliest(variable)], later))

    def sees(self, body: Body, variable: Variable) -> bool:
        """Whether a node of `body` can use `variable`. None outside a `shard_map` is split."""
        while variable.constant is None and self.body_of.get(variable) is not body:
            owner = self.owner_of.get(body)
            if owner is None or role(owner) == Role.SHARD_MAP:
                return False
            body = self.body_of[owner]
        return True


def reads_as_stored(node: Node) -> bool:
    """To take its position, for this rewrite or for one inside it."""
    return node.name == "position" or node.note is Note.AS_STORED


def _moves(node: Node) -> Iterator[Move]:
    if node.name in _SIDE_BY_SIDE:
        yield from (
            Move(*x, node, MoveKind.VIEW) for x in zip(node.inputs, node.outputs, strict=True)
        )
    elif facts.is_free(node):
        yield Move(node.inputs[0], node.outputs[0], node, MoveKind.VIEW)
    elif node.site.differentiated:
        return
    elif node.name == "select_n" and facts.scalar_behind(node.inputs[0]):
        yield from (Move(x, node.outputs[0], node, MoveKind.CHOICE) for x in node.inputs[1:])
    elif role(node) in (Role.SCATTER, Role.JOIN) and known(node).picks:
        yield Move(node.inputs[0], node.outputs[0], node, MoveKind.WRITE)
