"""The part of a state that tells how far the rows of a stored table lag, and where to find it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.shapes import row_axes, row_shape
from jaxopt_ext._kernels.leaf import Job, Result
from jaxopt_ext._rules.catch_up import CatchUp
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.passes.catch_up.routes import IN_PLACE, Move, MoveKind, Routes
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step


class Lag(NamedTuple):
    """Of variables, or of their values."""

    history: Any
    clock: Any
    slots: dict[str, Any]


class Visit(NamedTuple):
    """One leaf of a step, or of a settlement."""

    node: Node
    leaf: Any  # A `Leaf` of variables.
    result: Result

    @property
    def job(self) -> Job:
        return self.node.params["call"].job

    @property
    def rule(self) -> Any:
        return self.job.formula.rule

    @property
    def may_leave_rows_behind(self) -> bool:
        return self.job.lazy and (self.leaf.ids is not None or isinstance(self.rule, CatchUp))

    def before(self) -> Lag:
        scalars = Step.of(self.node).scalars
        clock = scalars.sweep.start if isinstance(self.rule, CatchUp) else scalars.rule.clock
        return Lag(scalars.history, clock, self.leaf.slots)

    def after(self) -> Lag:
        scalars = Step.of(self.node).scalars
        if isinstance(self.rule, CatchUp):
            return Lag(scalars.sweep.entries, scalars.rule.now.clock, self.result.slots)
        return Lag(scalars.history, scalars.rule.clock, self.result.slots)


def is_same(routes: Routes, one: Lag, other: Lag) -> bool:
    """Whether they are of one state, of which some rows may have been reset in between."""
    return routes.earliest(one.slots["seen_at"]) is routes.earliest(other.slots["seen_at"])


def moved(routes: Routes, lag: Lag, move: Move, forwards: bool = True) -> Lag | None:
    """The state at the other end of a table's `move`, if it makes that move too."""
    if (
        move.way == MoveKind.WRITE and not forwards
    ):  # Their state may have been reset with those rows.
        return jax.tree.map(lambda x: _before_writes(routes, x), lag)
    if move.way in IN_PLACE:
        return lag
    kind = _kind(move)

    def across(variable: Variable) -> Variable | None:
        for own in routes.in_its_place(variable):
            for other in routes.out_of[own] if forwards else routes.into[own]:
                if _kind(other) == kind:
                    return other.target if forwards else other.source
        # What a loop does not change it takes from around it.
        outside = routes.earliest_alike(variable)
        is_loop = role(move.node) in (Role.SCAN, Role.WHILE)
        return outside if is_loop and routes.sees(routes.body_of[move.node], outside) else None

    found = jax.tree.map(across, lag)
    return found if len(jax.tree.leaves(found)) == len(jax.tree.leaves(lag)) else None


def seen_from(routes: Routes, body: Body, table: Variable, lag: Lag) -> Lag | None:
    """`lag`, in variables with which a node of `body` can read `table`."""
    lag = jax.tree.map(routes.earliest_alike, lag)
    shapes = (x.shape for x in lag.slots.values())
    fits = len(lag.history.shape) == 1 and all(_fits(table.shape, shape) for shape in shapes)
    return lag if fits and all(routes.sees(body, x) for x in jax.tree.leaves(lag)) else None


def _fits(table: tuple[int, ...], slot: tuple[int, ...]) -> bool:
    return slot in (table, row_shape(table, row_axes(slot)))


def _before_writes(routes: Routes, variable: Variable) -> Variable:
    for move in routes.into[routes.earliest_alike(variable)]:
        if move.way == MoveKind.WRITE:
            return _before_writes(routes, move.source)
    return variable


def _kind(move: Move) -> Hashable:
    """Equal for moves that are made together."""
    if move.way == MoveKind.CHOICE:
        flag = facts.scalar_behind(move.node.inputs[0])
        return flag and facts.expression(flag), move.node.inputs.index(move.source)
    if move.way == MoveKind.EXIT and role(move.node) == Role.BRANCHES:
        place = move.node.outputs.index(move.target)
        return move.node, tuple(body.outputs[place] is move.source for body in move.node.bodies)
    wires = move.node.exits if move.way == MoveKind.EXIT else move.node.entries
    return move.node, move.way, next((x.shift for x in wires if x[:2] == move[:2]), 0)
