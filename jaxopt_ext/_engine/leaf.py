"""The work that the primitive is given for one leaf, and what it returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._engine import rounding
from jaxopt_ext._engine.formula import Block, Formula, Scalars
from jaxopt_ext._engine.rule import Slots


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Leaf:
    """A dense gradient, or the rows `grad[n, ...]` at `ids[n]`, with what they update."""

    grad: Array
    ids: Array | None  # int32; -1 is padding.
    param: Array | None
    slots: Slots
    salt: Array | None  # Sets its rounding noise apart from that of the other leaves.
    shape: tuple[int, ...] = field(metadata={"static": True})
    merged: bool = field(default=False, metadata={"static": True})  # As `_rows.merge` leaves them.


class Result(NamedTuple):
    """`out` is the new parameter, a dense update, or the update's rows at `ids`."""

    out: Any
    ids: Any
    slots: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What is static about a step."""

    formula: Formula
    lazy: bool
    implementation: str | None

    def skips_rows(self, scalars: Scalars, leaf: Leaf) -> bool:
        """Whether only the listed rows are touched."""
        return leaf.ids is not None and (self.lazy or self.formula.rule.rests(scalars))

    def returns_rows(self, scalars: Scalars, leaf: Leaf) -> bool:
        return self.skips_rows(scalars, leaf) and not self.formula.applies

    def output_dtype(self, leaf: Leaf) -> jnp.dtype:
        param_dtype = None if leaf.param is None else leaf.param.dtype
        return self.formula.output_dtype(leaf.grad.dtype, param_dtype)

    def compute(self, scalars: Scalars, leaf: Leaf, block: Block) -> tuple[Array, Slots]:
        """The formula on one block of `leaf`."""
        if leaf.salt is not None:
            scalars = {**scalars, "noise_key": rounding.scramble(scalars["noise_key"] ^ leaf.salt)}
        lazy = self.skips_rows(scalars, leaf)
        dtype = self.output_dtype(leaf)
        return self.formula(scalars, block, shape=leaf.shape, lazy=lazy, dtype=dtype)


class Target(NamedTuple):
    """Where a step is being compiled for."""

    platform: str  # "cpu", "cuda" or "other"
    partitioned: bool  # XLA will split the program over several devices.
    batched: bool  # Under `vmap`.
