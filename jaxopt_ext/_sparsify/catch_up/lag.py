"""The part of a state that tells how far the rows of a stored table lag, and where to find it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jaxopt_ext._engine.catch_up.rule import CatchUp
from jaxopt_ext._engine.leaf import Job, Result
from jaxopt_ext._sparsify import facts
from jaxopt_ext._sparsify.catch_up.tables import Move, Routes, Way, wire_of
from jaxopt_ext._sparsify.graph import Node, Variable
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.steps import Step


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


def spread(
    routes: Routes, found: dict[Variable, Lag | None], table: Variable, lag: Lag | None
) -> Iterator[Variable]:
    """Notes in `found` the lag of each variable that is `table` as it is stored, and yields them.

    None stands for one whose state is out of reach.
    """
    waiting = [(table, lag)]
    while waiting:
        table, lag = waiting.pop(0)
        if table in found:
            continue
        found[table] = lag
        yield table
        for move in routes.out_of[table]:
            if move.target in routes.kept and move.way != Way.SUM:
                waiting.append((move.target, lag and _moved(routes, lag, move, forwards=True)))
        for move in routes.into[table]:
            if _is_only_source(routes, move):
                waiting.append((move.source, lag and _moved(routes, lag, move, forwards=False)))


def _is_only_source(routes: Routes, move: Move) -> bool:
    """The start of a loop counts as one: what comes around again is found from its own step."""
    is_start = move.way == Way.WIRE and move.source in move.node.inputs and not move.target.maker
    return is_start or move.way in (Way.VIEW, Way.WRITE)


def _moved(routes: Routes, lag: Lag, move: Move, forwards: bool) -> Lag | None:
    """The state at the other end of `move`, if it makes the same move."""
    if move.way == Way.WRITE and not forwards:  # Their state may have been reset with them.
        return jax.tree.map(routes.before_writes, lag)
    if move.way in (Way.VIEW, Way.WRITE):
        return lag if move.source.shape == move.target.shape else None
    if move.way == Way.WIRE and wire_of(move).shift:
        return None
    here, there = (move.source, move.target) if forwards else (move.target, move.source)
    is_alike = _alike(move)

    def across(variable: Variable) -> Variable | None:
        for view in routes.views(variable):
            for other in routes.out_of[view] if forwards else routes.into[view]:
                if is_alike(other):
                    return other.target if forwards else other.source
        is_constant = move.way == Way.WIRE and routes.body_of.get(here) is not None
        earliest = routes.views(variable)[0]
        body = routes.body_of.get(there)
        is_loop = role(move.node) in (Role.SCAN, Role.WHILE)
        return (
            earliest if is_constant and is_loop and body and routes.sees(body, earliest) else None
        )

    moved = jax.tree.map(across, lag)
    return moved if len(jax.tree.leaves(moved)) == len(jax.tree.leaves(lag)) else None


def _alike(move: Move) -> Callable[[Move], bool]:
    """Whether another variable's move is made together with this one, and in its direction."""

    def flag(choice: Move) -> Any:
        scalar = facts.scalar_behind(choice.node.inputs[0])
        return scalar and (facts.expression(scalar), choice.node.inputs.index(choice.source))

    def kind(wire: Move) -> Any:
        return wire.node, wire.target in wire.node.outputs, wire.source in wire.node.inputs

    if move.way == Way.CHOICE:
        return lambda other: other.way == Way.CHOICE and flag(other) == flag(move)
    return lambda other: other.way == Way.WIRE and kind(other) == kind(move)
