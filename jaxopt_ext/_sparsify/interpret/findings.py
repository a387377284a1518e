"""What the interpreter did, for the audit that follows it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._kernels.leaf import Leaf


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


@dataclass
class Findings:
    sparse: set[Variable] = field(default_factory=set)  # Held as rows, with zeros in the others.
    read_by_rows: set[Variable] = field(default_factory=set)
    pooled: set[Node] = field(default_factory=set)  # Lookups that a kernel may take over.
    received: set[tuple[Node, Variable]] = field(default_factory=set)  # As rows, by an optimizer.
    whole_uses: dict[object, WholeUse] = field(default_factory=dict)  # By the note of their mark.
    obstacles: dict[tuple[Node | None, Variable], Obstacle] = field(default_factory=dict)
    has_positions: bool = False  # Or the program was changed otherwise for `catch_up`.
    dense_steps: list[tuple[Node, Leaf]] = field(default_factory=list)  # Though given rows.
    culprits: dict[Node, Node] = field(default_factory=dict)  # What made such a step dense.
    without_rule: dict[Node, str] = field(default_factory=dict)  # Markers of `jx.lazy`, and why.

    @property
    def changed_anything(self) -> bool:
        return bool(self.sparse or self.read_by_rows or self.pooled or self.has_positions)
