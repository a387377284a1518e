"""The types in which a backend is given its work, and returns its results."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._rules import rounding
from jaxopt_ext._rules.catch_up import PositionState
from jaxopt_ext._rules.formula import Block, Formula, Scalars
from jaxopt_ext._rules.history import LONGEST
from jaxopt_ext._rules.rule import Setting, Slots

T = TypeVar("T")
R = TypeVar("R")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Leaf:
    """One parameter of a model with its slots and its gradient, which is dense or a set of rows."""

    grad: Array | WeightedRows
    param: Array | None
    slots: Slots  # A row slot may omit its trailing axes of length 1. Results keep each shape.
    salt: Array | None  # Makes its rounding noise differ from that of the other leaves.
    shape: tuple[int, ...] = field(metadata={"static": True})
    # A stack `[tables, rows, width]` may have been reshaped to one table for the step. This is then
    # the shape of the stack.
    stored_shape: tuple[int, ...] | None = field(default=None, metadata={"static": True})

    @property
    def rows(self) -> WeightedRows:
        """Returns the gradient, which must not be dense."""
        assert isinstance(self.grad, WeightedRows)
        return self.grad

    @property
    def ids(self) -> Array | None:
        return self.grad.ids if isinstance(self.grad, WeightedRows) else None

    @property
    def stored_grad(self) -> Array:
        """Returns the array that holds the gradient's numbers."""
        return self.grad.source if isinstance(self.grad, WeightedRows) else self.grad

    @property
    def is_merged(self) -> bool:
        return isinstance(self.grad, WeightedRows) and self.grad.is_merged

    @property
    def is_weighted(self) -> bool:
        return isinstance(self.grad, WeightedRows) and not self.grad.is_plain


class Result(NamedTuple):
    """The outputs of a step on one leaf. They are arrays, or variables of the rewrite's graph."""

    out: Any  # The new parameter, a dense update, or the rows of an update.
    ids: Any  # For the rows of an update, their distinct ids. Otherwise it is None.
    slots: dict[str, Any]


class Summary(NamedTuple):
    """The key by which `jx.explain` matches a traced step with the backend that it was given."""

    formula: Formula
    implementation: str | None
    shape: tuple[int, ...]
    dtype: jnp.dtype
    has_ids: bool


@dataclass(frozen=True)
class Job:
    """The static part of a step, which all its leaves share."""

    formula: Formula
    lazy: bool  # Rows that the gradient does not list are left as they are.
    implementation: str | None
    # The step is defined on every row, but the rewrite may let unlisted rows catch up later.
    catches_up: bool = False
    longest_gap: int = LONGEST  # The most steps for which a row may lag.
    why_dense: str | None = None  # Why these options cannot skip rows, in words for the user.
    why_named: str = "asked for by name"  # Why it has an `implementation`, likewise.

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Is cached because `jx.jit` hashes a job in every call, and a formula is slow to hash."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    def skips_rows(self, scalars: Scalars, leaf: Leaf) -> bool:
        """Returns whether the step touches only the rows that the gradient lists."""
        return leaf.ids is not None and (self.lazy or self.formula.rule.rests(scalars.rule))

    def needs_all_ids(self, scalars: Scalars) -> bool:
        """Whether the rule treats listed rows differently, and so must see them all at once."""
        return self.catches_up and self.formula.rule.decays_only_listed_rows(scalars.rule)

    def returns_rows(self, scalars: Scalars, leaf: Leaf) -> bool:
        return self.skips_rows(scalars, leaf) and not self.formula.applies

    def returns_dense_update(self, scalars: Scalars, leaf: Leaf) -> bool:
        gives_update = self.formula.rule.has_update and not self.formula.applies
        return gives_update and not self.skips_rows(scalars, leaf)

    def output_dtype(self, leaf: Leaf) -> jnp.dtype:
        param_dtype = None if leaf.param is None else leaf.param.dtype
        return self.formula.output_dtype(leaf.grad.dtype, param_dtype)

    def summary(self, leaf: Leaf) -> Summary:
        has_ids = leaf.ids is not None
        return Summary(self.formula, self.implementation, leaf.shape, leaf.grad.dtype, has_ids)

    def group_size(self, leaf: Leaf) -> int:
        return math.prod(leaf.shape[a] for a in self.formula.rule.group_axes(len(leaf.shape)))

    def compute(
        self, scalars: Scalars, leaf: Leaf, block: Block, setting: Setting
    ) -> tuple[Array, Slots]:
        """Returns the output and the new slots for one block of `leaf`."""
        if leaf.salt is not None and scalars.noise_key is not None:
            scalars = scalars._replace(noise_key=rounding.scramble(scalars.noise_key ^ leaf.salt))
        return self.formula(scalars._replace(history=None), block, setting, self.output_dtype(leaf))

    def result_like(self, scalars: Scalars, leaf: Leaf) -> Result:
        """Returns, in the place of each output, an input that has the same sharding.

        It has the same shape too, with one exception: the gradient of a pooled lookup stores a row
        for each bag, but its update has a row for each id.
        """
        if self.returns_rows(scalars, leaf):
            return Result(leaf.stored_grad, leaf.ids, leaf.slots)
        if leaf.ids is None and not self.formula.applies:
            return Result(leaf.grad, None, leaf.slots)
        return Result(self.tables(leaf)[0], None, leaf.slots)

    def row_axes(self, leaf: Leaf) -> int:
        """Returns how many axes index a row slot: two for a stack `[tables, rows, width]`."""
        return max((row_axes(leaf.slots[x].shape) for x in self.formula.rule.row_slots), default=1)

    def tables(self, leaf: Leaf) -> list[Array]:
        """Returns the parameter, if it is given, and the slots that have its shape."""
        row_slots = self.formula.rule.row_slots
        slots = [x for name, x in leaf.slots.items() if name not in row_slots]
        return slots if leaf.param is None else [leaf.param, *slots]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bags:
    """A pooled lookup: the array `[count, width]` in which each row is a sum of weighted rows."""

    rows: WeightedRows  # Their source is the table. It has any shape, and is read as `[-1, width]`.
    count: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    # If this is false, `rows.ids` are those of equally long bags in order, and may go unread.
    is_jagged: bool = field(default=True, metadata={"static": True})
    reading: PositionState | None = None  # Brings each row up to date, if the table's rows lag.
    # Each row is converted to these dtypes, one after another, as it is read.
    casts: tuple[jnp.dtype, ...] = field(default=(), metadata={"static": True})

    def summed_dtype(self, result: DTypeLike) -> jnp.dtype:
        return at_least_float32((self.rows.dtype, *self.casts)[-1], result)


def group_by(key: Callable[[int], Hashable], indices: Iterable[int]) -> list[list[int]]:
    """Returns the indices in groups that each have one key."""
    groups: dict[Hashable, list[int]] = {}
    for index in indices:
        groups.setdefault(key(index), []).append(index)
    return list(groups.values())


def run_in_groups(
    run: Callable[[list[T]], Iterable[R]], items: Sequence[T], groups: Iterable[list[int]]
) -> dict[int, R]:
    """Calls `run` on the items of each group, and returns their results by rising index."""
    results: dict[int, R] = {}
    for group in groups:
        results.update(zip(group, run([items[index] for index in group]), strict=True))
    return dict(sorted(results.items()))
