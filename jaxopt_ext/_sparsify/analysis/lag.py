"""Chooses the tables whose unused rows will lag, before anything is rewritten.

Lagging pays only if a table goes on from step to step together with its slots: as arguments and
results of the function, or in the carry of a loop. This looks for such tables. It proves nothing,
and need not: the interpreter is right for any choice, and tells where one did not pay.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.shapes import exceeds, row_axes
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Grouping, Places
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules import history
from jaxopt_ext._rules.position import PARAM
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.flow import reach
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.primitives.steps import Step, applies, may_lag, only_averages

# A leaf that is no longer, and has no gradient here, is cheap to step on, and may be a layer.
_SHORT_LEAF = 1024

_UPDATE_IS_USED = "More is done with the optimizer's update than to scale and apply it."
_AVERAGED_OUTSIDE = "Put jx.averaged inside any wrapper that may skip the optimizer's step."
_STACK = "Its first axis is not its longest, so the leaf is taken for a stack of tables."
_VARYING = "The optimizer's hyperparameters differ between devices."
PARTED = "The table and the optimizer's state do not go on together from one step to the next."


class Reach(Enum):
    """How long rows may lag."""

    NOWHERE = auto()  # A rewrite around this one decides.
    LOOPS = auto()  # The results have to be plain arrays.
    CALLS = auto()  # The results may be deferred.


class StepLeaf(NamedTuple):
    node: Node
    number: int


class Refusal(NamedTuple):
    """Why the step on a leaf passes over every row. With no reason, that is not worth a report."""

    reason: str | None = None
    culprit: Node | None = None


class Wanted(NamedTuple):
    """Tables that should come in as a group, and for each a leaf that steps on it."""

    grouping: Grouping
    leaves: Sequence[StepLeaf]


class LagPlan:
    def __init__(self, survey: Survey, reach: Reach, refusals: Mapping[StepLeaf, Refusal]) -> None:
        """`refusals` are those that earlier attempts have found."""
        self.survey, self.reach = survey, reach
        nodes = survey.flow.nodes
        self._steps = {node: Step.of(node) for node in nodes if role(node) == Role.OPTIMIZER}
        self._before = dict(pair for node in self._steps for pair in self._successions(node))
        self.refusals = dict(refusals)
        self.short: set[StepLeaf] = set()  # A pass over one of these costs no more than its ids.
        self._candidates: dict[Node, list[StepLeaf]] = {}
        for node in filter(may_lag, nodes) if reach != Reach.NOWHERE else ():
            self._candidates[node] = list(self._candidates_in(node))

        self.lagging: set[StepLeaf] = set()
        loops = [node for node in nodes if role(node) in (Role.SCAN, Role.WHILE)]
        self.for_loops = {node: self._wanted(node.bodies[-1], carry_of(node)) for node in loops}
        # Otherwise the caller counts the steps, which spares the program a branch.
        self.empties_history = bool(self.lagging) or any(map(self._has_gap, self._candidates))
        program = survey.flow.program
        self.for_program = self._wanted(program, program.inputs) if reach == Reach.CALLS else []
        self.empties_history |= self.steps > lag.MOST_STEPS
        for leaf in self.candidates() if reach == Reach.CALLS else ():
            if leaf not in self.lagging:
                self.refusals[leaf] = self._why_parted(leaf)

    def candidates(self) -> list[StepLeaf]:
        """The leaves that would gain from lagging."""
        return [leaf for leaves in self._candidates.values() for leaf in leaves]

    @property
    def steps(self) -> int:
        return len({leaf.node for leaf in self.lagging})

    def leaf(self, key: StepLeaf) -> Any:
        """A `Leaf` of variables."""
        return self._steps[key.node].leaves[key.number]

    @cached_property
    def kept(self) -> set[Variable]:
        """The arrays that go on to a step or a result, unlike those that are only looked up."""
        stepped = (x for key in self.candidates() for x in self._members(key).values())
        return set(reach([*self.survey.flow.program.outputs, *stepped], self._earlier))

    def _candidates_in(self, node: Node) -> Iterator[StepLeaf]:
        """Short tables gain nothing by themselves, but can share the kernel of the long ones."""
        keys = [StepLeaf(node, number) for number in range(len(self._steps[node].leaves))]
        long = [key for key in keys if self._is_long_table(node, self.leaf(key))]
        short = [key for key in keys if long and key not in long and self._has_rows(self.leaf(key))]
        self.short.update(short)
        for key in keys:
            if key not in self.refusals and (key in long or key in short):
                refusal = self._obstacle(key)
                if refusal:
                    self.refusals[key] = refusal
                else:
                    yield key

    def _has_rows(self, leaf: Any) -> bool:
        return leaf.ids is not None or bool(self._tables_of(leaf))

    def _tables_of(self, leaf: Any) -> list[Table]:
        return [x for x in self.survey.tables_of(leaf.grad) if not x.is_rejected]

    def _is_long_table(self, node: Node, leaf: Any) -> bool:
        """Whether it has more rows than the step has ids."""
        if not leaf.shape:
            return False
        if leaf.ids is not None:
            return exceeds(leaf.shape[0], leaf.ids.size)
        tables = self._tables_of(leaf)
        if not tables:
            dense, zeros = self.survey.updates.sources(node, leaf.grad)
            is_idle = not dense and not self.survey.empty.isdisjoint(zeros)
            rows = math.prod(lag.seen_at_shape(_job(node), leaf.shape))
            return is_idle and exceeds(rows, _SHORT_LEAF)
        picks = [
            describe(x) for table in tables for x in table.lookups if (describe := known(x).picks)
        ]
        picked = sum(x.rows_in(x.layout) * leaf.grad.size // x.layout.count for x in picks)
        return exceeds(leaf.grad.size, picked)

    def _obstacle(self, key: StepLeaf) -> Refusal | None:
        node, leaf, job = key.node, self.leaf(key), _job(key.node)
        if job.formula.rule.lags_with_table and not applies(node):
            users = self.survey.flow.users[self._steps[node].results[key.number].out]
            culprit = next((x for x in users if role(x) != Role.SUM), users[0] if users else node)
            is_averaged = any(map(only_averages, self.survey.flow.nodes))
            advice = f" {_AVERAGED_OUTSIDE}" if is_averaged else ""
            return Refusal(_UPDATE_IS_USED + advice, culprit)
        if leaf.ids is not None and row_axes(lag.seen_at_shape(job, leaf.shape)) > 1:
            return Refusal(_STACK, node)
        scalars = node.inputs[: node.params["call"].tree.children()[0].num_leaves]
        return Refusal(_VARYING, node) if any(x.aval.mat.varying for x in scalars) else None

    def _has_gap(self, node: Node) -> bool:
        is_traced = self._steps[node].scalars.longest_gap is not None
        return is_traced or _job(node).longest_gap < history.LONGEST

    def _members(self, key: StepLeaf) -> dict[str, Variable]:
        leaf = self.leaf(key)
        return lag.members_of(_job(key.node), leaf.param, leaf.slots)

    def _wanted(self, body: Body, inputs: Sequence[Variable]) -> list[Wanted]:
        """The groups among `inputs` that the steps in `body` train."""
        positions = {variable: i for i, variable in enumerate(inputs)}
        taken: dict[int, tuple[Job, Places]] = {}
        found = []
        for node in body.walk():
            new: dict[Places, StepLeaf] = {}
            for key in self._candidates.get(node, ()):
                places = self._places(key, positions)
                if places is None:
                    continue
                table = lag.job_for_lag(_job(node)), places
                if all(i not in taken for _, i in places):
                    new[places] = key
                    taken |= {i: table for _, i in places}
                if all(taken.get(i) == table for _, i in places):
                    self.lagging.add(key)
            if new:
                grouping = Grouping.of(lag.job_for_lag(_job(node)), new)
                found.append(Wanted(grouping, [new[places] for places in grouping.tables]))
        return found

    def _places(self, key: StepLeaf, positions: Mapping[Variable, int]) -> Places | None:
        places = {name: self._place(x, positions) for name, x in self._members(key).items()}
        found = tuple((name, i) for name, i in places.items() if i is not None)
        return found if len({i for _, i in found}) == len(places) else None

    def _place(self, variable: Variable, positions: Mapping[Variable, int]) -> int | None:
        return next(
            (positions[x] for x in reach([variable], self._earlier) if x in positions), None
        )

    def _why_parted(self, key: StepLeaf) -> Refusal:
        """Making a state inside the function costs the whole table in any case."""
        positions = dict.fromkeys(self.survey.flow.program.inputs, 0)
        members = self._members(key)
        made = {name: x for name, x in members.items() if self._place(x, positions) is None}
        if members.keys() - {PARAM} and members.keys() - {PARAM} <= made.keys():
            return Refusal()
        sources = [y for x in made.values() for y in reach([x], self._earlier)]
        return Refusal(PARTED, (sources[-1].maker if sources else None) or key.node)

    def _earlier(self, variable: Variable) -> list[Variable]:
        """What it may have been before, but for the rows that were written since."""
        node = self.survey.flow.origin(variable)
        if node is None:
            return []
        if node.bodies:
            wires = (*node.entries, *node.exits)
            return [x.source for x in wires if x.target is variable and not x.shift]
        if variable in self._before:
            return [self._before[variable]]
        return node.inputs[:1] if passes_on(node) or writes_rows(node) else []

    def _successions(self, node: Node) -> Iterator[tuple[Variable, Variable]]:
        """Each array that a step writes in place, and what it was."""
        step = self._steps[node]
        for leaf, result in zip(step.leaves, step.results, strict=True):
            yield from ((result.slots[name], x) for name, x in leaf.slots.items())
            if applies(node):
                yield result.out, leaf.param


def carry_of(loop: Node) -> list[Variable]:
    """As its body takes it. The loop's first results are its last values."""
    return [wire.source for wire in loop.exits if not wire.shift]


def passes_on(node: Node) -> bool:
    """Whether its result is its first operand, with the same type."""
    if changes_mesh(node):
        return True
    adds_zero = role(node) == Role.SUM and facts.is_zero(node.inputs[-1])
    if not (adds_zero or role(node) in (Role.IDENTITY, Role.CAST)) or node.site.differentiated:
        return False
    old, new = node.inputs[0].aval, node.outputs[0].aval
    is_placed_alike = (old.sharding.spec, old.mat) == (new.sharding.spec, new.mat)
    return (old.shape, old.dtype) == (new.shape, new.dtype) and is_placed_alike


def changes_mesh(node: Node) -> bool:
    """As on the way into `auto_axes`, and out."""
    if node.name != "reshard":
        return False
    old, new = (x.aval.sharding.mesh for x in (*node.inputs, *node.outputs))
    return not old.empty and old != new


def writes_rows(node: Node) -> bool:
    is_write = role(node) in (Role.SCATTER, Role.JOIN) and known(node).picks is not None
    return is_write and not node.site.differentiated


def _job(step: Node) -> Job:
    return step.params["call"].job
