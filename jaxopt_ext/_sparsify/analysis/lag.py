"""Chooses the tables whose unused rows will lag, before anything is rewritten.

A row *lags* if it puts off its optimizer steps until it is next read. That pays only if a table
goes on from step to step together with its slots: as arguments and results of the function, or in
the carry of a loop. So each leaf with more rows than its step has ids is a candidate. Its
*members*, the parameter and the slots, are followed back through earlier steps and writes to rows.
If all of them are inputs of a loop's body, or of the program, the plan asks for those inputs as a
*group*: lagging tables that share one history of steps (`_engine/lag.py`).

The choice affects only speed, because the interpreter brings all rows up to date for any operation
that it does not recognize. Where lagging did not pay, `report/audit.py` says so, and the plan is
made again with a `Refusal` for that leaf.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax.extend.core.primitives import get_p

from jaxopt_ext._core.graph import Body, Node, Variable, reachable
from jaxopt_ext._core.shapes import exceeds, row_axes
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Grouping, Places
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules import history
from jaxopt_ext._rules.catch_up import PARAM
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.primitives import Role, Trait, has, known, role
from jaxopt_ext._sparsify.primitives.steps import Step, applies, may_lag, only_averages

# An unused leaf with at most this many rows is cheap to step on, and is probably no table.
_SHORT_LEAF = 1024
_SMALL_TABLE = 2**16  # A dense step on so many elements is quicker than adding to the history.

_UPDATE_IS_USED = "More is done with the optimizer's update than to scale and apply it."
_AVERAGED_OUTSIDE = "Put jx.averaged inside any wrapper that may skip the optimizer's step."
_IN_REF = "The table or its state is held in a jax.Ref. Take and return them as arrays."
_STACK = "Its first axis is not its longest, so the leaf is taken for a stack of tables."
_VARYING = "The optimizer's hyperparameters differ between devices."
PARTED = "The table and the optimizer's state do not go on together from one step to the next."
READ_WHOLE = "It reads all of the table, or of its state, in every step."


class Reach(Enum):
    """How long rows may lag."""

    NOWHERE = auto()  # Not at all, since a rewrite around this one decides.
    LOOPS = auto()  # Within a loop, since the results have to be plain arrays.
    CALLS = auto()  # From call to call, since the results may be deferred arrays.


class StepLeaf(NamedTuple):
    """One of the leaves that a step trains."""

    node: Node
    number: int


class Refusal(NamedTuple):
    """Why the step on a leaf passes over every row. One without a reason is not reported."""

    reason: str | None = None
    culprit: Node | None = None


class Wanted(NamedTuple):
    """Tables that should come in as a group, and for each the leaf that first steps on it."""

    grouping: Grouping
    leaves: Sequence[StepLeaf]


class LagPlan:
    def __init__(self, survey: Survey, reach: Reach, refusals: Mapping[StepLeaf, Refusal]) -> None:
        self.survey, self.reach = survey, reach
        self.refusals = dict(refusals)  # It starts with those that earlier attempts have found.
        self.short: set[StepLeaf] = set()  # The step looks up most of their rows.
        self.lagging: set[StepLeaf] = set()

        program, nodes = survey.program, survey.flow.nodes
        self._steps = {node: Step.of(node) for node in nodes if role(node) == Role.OPTIMIZER}
        self._overwritten = dict(x for step in self._steps.values() for x in _overwrites(step))
        may_choose = [] if reach == Reach.NOWHERE else filter(may_lag, nodes)
        self._candidates = {node: list(self._candidates_in(node)) for node in may_choose}

        loops = [node for node in nodes if role(node) in (Role.SCAN, Role.WHILE)]
        self.for_loops = {node: self._wanted(node.bodies[-1], _carry_of(node)) for node in loops}
        lags_in_a_loop = bool(self.lagging)
        self.for_program: list[Wanted] = []
        if reach == Reach.CALLS:
            self.for_program = self._wanted(program, program.inputs)
            parted = [key for key in self.candidates() if key not in self.lagging]
            self.refusals |= {key: self._why_parted(key) for key in parted}

        # A full history has to be emptied, by bringing all rows up to date. Usually the caller
        # counts the steps and does that between calls. If it cannot, the program gets a branch.
        limits_gap = any(map(self._limits_gap, self._candidates))
        self.empties_history = lags_in_a_loop or limits_gap or self.steps > lag.MOST_STEPS

    def candidates(self) -> list[StepLeaf]:
        """Returns the leaves that would gain from lagging."""
        return [leaf for leaves in self._candidates.values() for leaf in leaves]

    @property
    def steps(self) -> int:
        """The number of steps in the program that have a lagging leaf."""
        return len({leaf.node for leaf in self.lagging})

    def leaf(self, key: StepLeaf) -> Any:
        """Returns a `Leaf` that holds variables in place of its arrays."""
        return self._steps[key.node].leaves[key.number]

    def scalars(self, key: StepLeaf) -> Scalars:
        return self._steps[key.node].scalars

    def row_size(self, key: StepLeaf) -> int:
        """Returns how many elements of the leaf lag as one row."""
        shape = self.leaf(key).shape
        return math.prod(shape[row_axes(lag.seen_at_shape(_job(key.node), shape)) :])

    @cached_property
    def kept(self) -> set[Variable]:
        """The variables that reach an optimizer's step or a result of the function."""
        stepped = (x for key in self.candidates() for x in self._members(key).values())
        return set(reachable([*self.survey.program.outputs, *stepped], self._earlier))

    def _candidates_in(self, node: Node) -> Iterator[StepLeaf]:
        """Yields the leaves of a step that are long tables.

        If there are any, the short tables lag too, so that one kernel call can update them all.
        """
        keys = [StepLeaf(node, number) for number in range(len(self._steps[node].leaves))]
        long = [key for key in keys if self._is_long_table(node, self.leaf(key))]
        short = [key for key in keys if long and key not in long and self._has_rows(self.leaf(key))]
        self.short.update(short)
        for key in keys:
            if key in self.refusals or not (key in long or key in short):
                continue
            if refusal := self._obstacle(key):
                self.refusals[key] = refusal
            else:
                yield key

    def _has_rows(self, leaf: Any) -> bool:
        return leaf.ids is not None or bool(self._tables_of(leaf))

    def _tables_of(self, leaf: Any) -> list[Table]:
        return [x for x in self.survey.tables_of(leaf.grad) if not x.is_rejected]

    def _is_long_table(self, node: Node, leaf: Any) -> bool:
        """Returns whether the step skips so many rows that lagging is worth its fixed cost."""
        if not leaf.shape:
            return False
        if leaf.ids is not None:
            return exceeds(leaf.shape[0], leaf.ids.size)
        tables = self._tables_of(leaf)
        if not tables:
            computed, zeros = self.survey.updates.sources(node, leaf.grad)
            is_unused = not computed and not self.survey.empty.isdisjoint(zeros)
            rows = math.prod(lag.seen_at_shape(_job(node), leaf.shape))
            return is_unused and exceeds(rows, _SHORT_LEAF)
        picks = [
            describe(x) for table in tables for x in table.lookups if (describe := known(x).picks)
        ]
        picked = sum(x.rows_in(x.layout) * leaf.grad.size // x.layout.count for x in picks)
        if is_quicker_whole(leaf.grad.size, picked, self.survey.shares_launches):
            return False
        return exceeds(leaf.grad.size, picked)

    def _obstacle(self, key: StepLeaf) -> Refusal | None:
        """Returns why the leaf cannot lag wherever its table comes from, if there is a reason."""
        node, leaf, job = key.node, self.leaf(key), _job(key.node)
        if job.formula.rule.lags_with_table and not applies(node):
            users = self.survey.program.users(self._steps[node].results[key.number].out)
            culprit = next((x for x in users if role(x) != Role.SUM), users[0] if users else node)
            is_averaged = any(map(only_averages, self.survey.flow.nodes))
            advice = f" {_AVERAGED_OUTSIDE}" if is_averaged else ""
            return Refusal(_UPDATE_IS_USED + advice, culprit)
        if leaf.ids is not None and row_axes(lag.seen_at_shape(job, leaf.shape)) > 1:
            return Refusal(_STACK, node)
        scalars = jax.tree.leaves(self._steps[node].scalars)
        return Refusal(_VARYING, node) if any(x.aval.mat.varying for x in scalars) else None

    def _limits_gap(self, node: Node) -> bool:
        """Returns whether the step's rule lets a row miss fewer steps than a history holds."""
        is_traced = self._steps[node].scalars.longest_gap is not None
        return is_traced or _job(node).longest_gap < history.LONGEST

    def _members(self, key: StepLeaf) -> dict[str, Variable]:
        leaf = self.leaf(key)
        return lag.members_of(_job(key.node), leaf.param, leaf.slots)

    def _wanted(self, body: Body, inputs: Sequence[Variable]) -> list[Wanted]:
        """Returns the groups among `inputs` that the steps in `body` train, and lets those lag."""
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
                # An input joins one group. A later step on it lags only if it is of the same kind.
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
        """Returns the input that each member of the leaf comes from, if each has its own."""
        places = {name: self._place(x, positions) for name, x in self._members(key).items()}
        found = tuple((name, i) for name, i in places.items() if i is not None)
        return found if len({i for _, i in found}) == len(places) else None

    def _place(self, variable: Variable, positions: Mapping[Variable, int]) -> int | None:
        earlier = reachable([variable], self._earlier)
        return next((positions[x] for x in earlier if x in positions), None)

    def _why_parted(self, key: StepLeaf) -> Refusal:
        """Explains why a candidate does not come in with the arguments."""
        positions = dict.fromkeys(self.survey.program.inputs, 0)
        members = self._members(key)
        made = {name: x for name, x in members.items() if self._place(x, positions) is None}
        sources = [y for x in made.values() for y in reachable([x], self._earlier)]
        if read := next(filter(None, (x.made_by(get_p) for x in sources)), None):
            return Refusal(_IN_REF, read)
        slots = members.keys() - {PARAM}
        if slots and slots <= made.keys():  # To make a new state costs the whole table anyway.
            return Refusal()
        return Refusal(PARTED, (sources[-1].maker if sources else None) or key.node)

    def _earlier(self, variable: Variable) -> list[Variable]:
        """Returns what the array may have been before the last step, or write to its rows."""
        node = self.survey.program.origin(variable)
        if node is None:
            return []
        if node.bodies:
            return [x.source for x in node.wires if x.target is variable and not x.shift]
        if variable in self._overwritten:
            return [self._overwritten[variable]]
        return node.inputs[:1] if passes_on(node) or writes_rows(node) else []


def is_quicker_whole(size: int, picked: int, shares_launches: bool) -> bool:
    """Returns whether a small table is best stepped whole, if a step reads so many elements."""
    return exceeds(_SMALL_TABLE, size) and exceeds(4 * picked, size) and not shares_launches


def _overwrites(step: Step) -> Iterator[tuple[Variable, Variable]]:
    """Yields each result that the step writes in place, with the operand that it overwrites."""
    for leaf, result in step.pairs:
        yield from ((result.slots[name], x) for name, x in leaf.slots.items())
        if step.job.formula.applies:
            yield result.out, leaf.param


def _carry_of(loop: Node) -> list[Variable]:
    """Returns the carry as the body takes it, in the order of the loop's results."""
    return [wire.source for wire in loop.exits if not wire.shift]


def passes_on(node: Node) -> bool:
    """Returns whether its result is its first operand, with the same type."""
    if changes_mesh(node):
        return True
    adds_zero = role(node) == Role.SUM and ranges.is_zero(node.inputs[-1])
    if not (adds_zero or role(node) in (Role.IDENTITY, Role.CAST)) or node.site.differentiated:
        return False
    old, new = node.inputs[0].aval, node.outputs[0].aval
    is_placed_alike = (old.sharding.spec, old.mat) == (new.sharding.spec, new.mat)
    return (old.shape, old.dtype) == (new.shape, new.dtype) and is_placed_alike


def changes_mesh(node: Node) -> bool:
    """Returns whether it moves an array to another mesh, as `auto_axes` does at both ends."""
    if not has(node, Trait.RESHARD):
        return False
    old, new = (x.aval.sharding.mesh for x in (*node.inputs, *node.outputs))
    return not old.empty and old != new


def writes_rows(node: Node) -> bool:
    """Returns whether it is a write such as `table.at[ids].set(rows)`, outside any derivative."""
    is_write = role(node) in (Role.SCATTER, Role.JOIN) and known(node).picks is not None
    return is_write and not node.site.differentiated


def _job(step: Node) -> Job:
    return step.params["call"].job
