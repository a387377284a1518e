"""What the interpreter did, recorded for the audit and the report that follow it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._exchange.collectives import Route
from jaxopt_ext._sparsify.analysis.lag import Refusal, StepLeaf
from jaxopt_ext._sparsify.analysis.laziness import Verdict


class Obstacle(Enum):
    """Why a handler could not keep rows. report/reports.py has the advice for each."""

    ACCUMULATOR = auto()
    BATCHED_STEP = auto()
    GROUPS_ACROSS_ROWS = auto()
    HIDDEN_ROWS = auto()
    NOT_FLAT = auto()
    SCHEDULE_FREE = auto()


class WholeUse(NamedTuple):
    """All of a variable was needed for `user`, or for a result if that is None."""

    variable: Variable
    user: Node | None


class PassKind(Enum):
    SETTLES = auto()  # The table is updated in place, and lags no longer.
    READS = auto()  # A member's values are computed, and the stored table stays as it is.
    TAKES_NORM = auto()  # Only a sum of squares is kept.


class Pass(NamedTuple):
    """Every row of a lagging table was brought up to date for `user`, or for a result."""

    origin: Hashable  # The step or the argument that let the table lag.
    user: Node | None
    kind: PassKind
    is_rare: bool  # The pass is in a branch, or after a loop, and so is not paid in every step.
    is_late: bool  # A step has overwritten the table by then, so its old arrays have to be copied.


class Exchange(NamedTuple):
    """What each device sends for a lookup in a split table, or for its gradient."""

    route: Route
    ids: int  # Of the whole batch.
    bytes_sent: int  # In a step that takes one round.
    is_pooled: bool  # The owners sum its bags.


@dataclass
class Findings:
    """The record of one run of the interpreter."""

    # The variables that were held as rows, with zeros in all other rows.
    sparse: set[Variable] = field(default_factory=set)
    # The arrays of which only some rows were computed.
    read_by_rows: set[Variable] = field(default_factory=set)
    # The arrays that were written from a few rows, each with an operation that wrote them.
    written: dict[Variable, Node] = field(default_factory=dict)
    written_whole: set[Variable] = field(default_factory=set)  # Those that took a dense step.
    # The lookups, and the sums of lookups, that a kernel may take over (`_kernels/shortcuts.py`).
    pooled: set[Node] = field(default_factory=set)
    # Each optimizer's operation, with a gradient that it received as rows.
    received: set[tuple[Node, Variable]] = field(default_factory=set)
    # These three are keyed by the note of a mark. An entry counts if its mark is not dead code.
    whole_uses: dict[object, WholeUse] = field(default_factory=dict)
    plain_reads: dict[object, WholeUse] = field(default_factory=dict)  # Of all of a plain array.
    passes: dict[object, Pass] = field(default_factory=dict)
    obstacles: dict[tuple[Node | None, Variable], Obstacle] = field(default_factory=dict)
    # The leaves that were planned to lag, but whose gradient turned out not to allow it.
    refusals: dict[StepLeaf, Refusal] = field(default_factory=dict)
    # The leaves that take a step on every row, although their gradient arrived as rows.
    dense_steps: list[StepLeaf] = field(default_factory=list)
    exchanges: dict[Node, Exchange] = field(default_factory=dict)
    # By the note of a mark, the gradients in transit that all devices may be given after all.
    gathered: dict[object, Node] = field(default_factory=dict)
    has_lag: bool = False
    # The markers of `jx.lazy` that could not be translated into a rule, each with the reason.
    without_rule: dict[Node, Verdict] = field(default_factory=dict)

    @property
    def changed_anything(self) -> bool:
        return bool(
            self.sparse or self.read_by_rows or self.pooled or self.has_lag or self.dense_steps
        )
