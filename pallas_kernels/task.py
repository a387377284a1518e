"""What the kernels are asked to do."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.runs import Runs

Slots = dict[str, Array]


class Element(NamedTuple):
    """What a rule is given about one element of a leaf."""

    grad: Array
    param: Array | None
    slots: Slots
    # Both uint32. The column counts through all axes but the first.
    row: Array
    column: Array


# From the scalars of the launch and of the task, an element, functions for the sum and the maximum
# over its group, and one that looks up the launch's table at an index of its row, to the output and
# the new slots.
Function = Callable[[Array], Array]
Rule = Callable[[Any, Any, Element, Function, Function, Function], tuple[Array, Slots]]


class Plan(NamedTuple):
    """What is static about a task."""

    # "rows" visits the listed rows; "standard" visits all, with zeros for the unlisted.
    kind: Literal["dense", "rows", "standard"]
    shape: tuple[int, ...]  # The arrays need only have its size: they are read as flat memory.
    group_axes: tuple[int, ...]  # Neighbours.
    row_slots: tuple[str, ...]  # The slots of one number a row.
    dtypes: frozenset[jnp.dtype]


class Task(NamedTuple):
    """A step on one leaf. Its result is `(out, slots)`; slots are updated in place.

    The tasks of a launch differ only in their arrays and in the length of their first axis.
    """

    plan: Plan
    scalars: Any
    grad: Array | None  # The whole gradient, or the rows that `runs` sums. None stands for zeros.
    runs: Runs | None  # Tasks that share a sort share these, and `grad`.
    window: range  # Those of the runs that are its own.
    first_row: Array | None  # The id of its first row, if it holds only some rows of a table.
    param: Array | None
    slots: Slots
    # None writes `out` over `param`. For the kind "rows" a new one has a row for each run, with
    # zeros at padding and for the rows of other shards.
    new_out: jax.ShapeDtypeStruct | None

    @property
    def rows(self) -> int:
        """How many are visited."""
        return len(self.window) if self.plan.kind == "rows" else self.plan.shape[0]
