"""What the interpreter did, for the audit that follows it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.analysis.lag import Refusal, StepLeaf


class Obstacle(Enum):
    """Why a handler could not keep rows, where its operation alone does not tell."""

    ACCUMULATOR = auto()
    BATCHED_STEP = auto()
    GROUPS_ACROSS_ROWS = auto()
    HIDDEN_ROWS = auto()
    NOT_FLAT = auto()
    SCHEDULE_FREE = auto()


class WholeUse(NamedTuple):
    """A value that was held as rows is needed whole: by `user`, or else as a result."""

    variable: Variable
    user: Node | None


class Pass(NamedTuple):
    """Every row of a lagging table is brought up to date: for `user`, or else as a result."""

    origin: Hashable  # As in `Version`.
    user: Node | None
    settles: bool  # In place, so that the table stops lagging. Otherwise it is only read.
    is_rare: bool  # It is in a branch, or after a loop, and so is not paid with every step.


@dataclass
class Findings:
    sparse: set[Variable] = field(default_factory=set)  # Held as rows, with zeros in the others.
    read_by_rows: set[Variable] = field(default_factory=set)
    pooled: set[Node] = field(default_factory=set)  # Lookups that a kernel may take over.
    received: set[tuple[Node, Variable]] = field(default_factory=set)  # As rows, by an optimizer.
    whole_uses: dict[object, WholeUse] = field(default_factory=dict)  # By the note of their mark.
    obstacles: dict[tuple[Node | None, Variable], Obstacle] = field(default_factory=dict)
    # Those on a lagging table, by the note of their mark.
    passes: dict[object, Pass] = field(default_factory=dict)
    refusals: dict[StepLeaf, Refusal] = field(default_factory=dict)  # Found by a step itself.
    dense_steps: list[StepLeaf] = field(default_factory=list)  # Though given rows.
    has_lag: bool = False
    without_rule: dict[Node, str] = field(default_factory=dict)  # Markers of `jx.lazy`, and why.

    @property
    def changed_anything(self) -> bool:
        return bool(
            self.sparse or self.read_by_rows or self.pooled or self.has_lag or self.dense_steps
        )
