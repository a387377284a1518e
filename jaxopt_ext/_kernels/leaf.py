"""The work that the primitive is given for one leaf, and what it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels.placement import Placement
from jaxopt_ext._rules import rounding
from jaxopt_ext._rules.formula import Block, Formula, Scalars
from jaxopt_ext._rules.history import LONGEST
from jaxopt_ext._rules.rule import Setting, Slots


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Leaf:
    """A gradient, dense or as rows, with what it updates."""

    grad: Array | WeightedRows
    param: Array | None
    slots: Slots  # A row slot may lack its last axes, of length 1. Results keep each shape.
    salt: Array | None  # Sets its rounding noise apart from that of the other leaves.
    shape: tuple[int, ...] = field(metadata={"static": True})
    # The shape of the tables before and after the step, if they are flattened for it.
    stored_shape: tuple[int, ...] | None = field(default=None, metadata={"static": True})

    @property
    def rows(self) -> WeightedRows:
        """The gradient, which must not be dense."""
        assert isinstance(self.grad, WeightedRows)
        return self.grad

    @property
    def ids(self) -> Array | None:
        return self.grad.ids if isinstance(self.grad, WeightedRows) else None

    @property
    def stored_grad(self) -> Array:
        """The array that holds the gradient's numbers."""
        return self.grad.source if isinstance(self.grad, WeightedRows) else self.grad

    @property
    def is_merged(self) -> bool:
        return isinstance(self.grad, WeightedRows) and self.grad.is_merged

    @property
    def is_weighted(self) -> bool:
        return isinstance(self.grad, WeightedRows) and not self.grad.is_plain


class Result(NamedTuple):
    """`out` is the new parameter, a dense update, or the update's rows at merged `ids`."""

    out: Any
    ids: Any
    slots: dict[str, Any]


class Summary(NamedTuple):
    """Enough to recognize a leaf's step again when it is lowered."""

    formula: Formula
    implementation: str | None
    shape: tuple[int, ...]
    dtype: jnp.dtype
    has_ids: bool


@dataclass(frozen=True)
class Job:
    """What is static about a step."""

    formula: Formula
    lazy: bool
    implementation: str | None
    # It steps on every row, but the rewrite may leave the unlisted ones to catch up later,
    catches_up: bool = False
    longest_gap: int = LONGEST  # after at most so many steps.
    why_dense: str | None = None  # If it was to skip rows, and the user is told that it cannot.

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """`jx.jit` needs it in every call, and a formula is slow to hash."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    def skips_rows(self, scalars: Scalars, leaf: Leaf) -> bool:
        """Whether only the listed rows are touched."""
        return leaf.ids is not None and (self.lazy or self.formula.rule.rests(scalars.rule))

    def returns_rows(self, scalars: Scalars, leaf: Leaf) -> bool:
        return self.skips_rows(scalars, leaf) and not self.formula.applies

    def output_dtype(self, leaf: Leaf) -> jnp.dtype:
        param_dtype = None if leaf.param is None else leaf.param.dtype
        return self.formula.output_dtype(leaf.grad.dtype, param_dtype)

    def summary(self, leaf: Leaf) -> Summary:
        has_ids = leaf.ids is not None
        return Summary(self.formula, self.implementation, leaf.shape, leaf.grad.dtype, has_ids)

    def group_size(self, leaf: Leaf) -> int:
        return math.prod(leaf.shape[a] for a in self.formula.rule.group_axes(len(leaf.shape)))

    def compute(
        self,
        scalars: Scalars,
        leaf: Leaf,
        block: Block,
        group_sum: Callable[[Array], Array],
        group_max: Callable[[Array], Array],
        look_up: Callable[[Array], Array],
        group_size: Array | None = None,  # For code that serves leaves of many shapes.
    ) -> tuple[Array, Slots]:
        """The formula on one block of `leaf`."""
        if leaf.salt is not None and scalars.noise_key is not None:
            scalars = scalars._replace(noise_key=rounding.scramble(scalars.noise_key ^ leaf.salt))
        size = self.group_size(leaf) if group_size is None else group_size
        setting = Setting(group_sum, group_max, size, look_up)
        return self.formula(scalars._replace(history=None), block, setting, self.output_dtype(leaf))

    def result_like(self, scalars: Scalars, leaf: Leaf) -> Result:
        """For each output, the input that has its sharding and, unless it is pooled, its shape."""
        if self.returns_rows(scalars, leaf):
            return Result(leaf.stored_grad, leaf.ids, leaf.slots)
        if leaf.ids is None and not self.formula.applies:
            return Result(leaf.grad, None, leaf.slots)
        return Result(self.tables(leaf)[0], None, leaf.slots)

    def row_axes(self, leaf: Leaf) -> int:
        """How many axes number the rows of its row slots: more than one in a stack of tables."""
        return max((row_axes(leaf.slots[x].shape) for x in self.formula.rule.row_slots), default=1)

    def tables(self, leaf: Leaf) -> list[Array]:
        """The parameter, if it is given, and the slots of its shape."""
        row_slots = self.formula.rule.row_slots
        slots = [x for name, x in leaf.slots.items() if name not in row_slots]
        return slots if leaf.param is None else [leaf.param, *slots]


Card = Any  # A `jax.Device` that is an NVIDIA GPU, in this machine or only compiled for.


class Target(NamedTuple):
    """Where a step is being compiled for."""

    platform: str  # "cpu", "cuda" or "other"
    partitioned: bool  # XLA will split the program over several devices.
    batched: bool = False  # Under `vmap`.
    batch_is_split: bool = False  # Over an explicit mesh axis, which types inside it do not show.
    exported: bool = False  # By `jax.export`, to run in another process.
    placement: Placement | None = None  # On automatic mesh axes.
    card: Card | None = None  # None too for a program that is lowered with no card in sight.
