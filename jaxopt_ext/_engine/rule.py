"""What an optimizer tells the engine: its formula, and a few facts about it."""

from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import jax.numpy as jnp
from jax import Array


class Hyperparameters(SimpleNamespace):
    """This step's scalars by name. An option that is off, or masked for this leaf, is absent.

    The engine adds `group_sum(x)`, which sums over the rule's `group_axes` and keeps them,
    `group_size`, and `lazy`: whether rows that are not in this call are skipped.
    """

    def __contains__(self, name: str) -> bool:
        return name in vars(self)


Slots = dict[str, Array]


@dataclass(frozen=True)
class Rule:
    """A formula on any block of a leaf. Its fields are the options that change the code."""

    # Slots that hold one number a row, shaped [rows, 1, ...].
    row_slots: ClassVar[tuple[str, ...]] = ()
    # Slots that are sums of squares, and divide the gradient.
    square_slots: ClassVar[tuple[str, ...]] = ()
    # Whether XLA, left alone, needs leaf-sized temporaries for it.
    needs_blocks: ClassVar[bool] = False

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots
    ) -> tuple[Array, Slots]:
        """The update, and the slots that changed. All floats arrive in at least float32."""
        raise NotImplementedError

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes that `h.group_sum` reduces; none for an elementwise rule."""
        return ()

    def reads_param(self, options: Collection[str]) -> bool:
        return "weight_decay" in options

    def rests(self, options: Collection[str]) -> bool:
        """Whether a gradient of zero changes nothing."""
        return False

    def is_linear(self, options: Collection[str]) -> bool:
        """Whether the update is a fixed multiple of the gradient, so repeats need no merging."""
        return False


def root(squares: Array) -> Array:
    """A square root with slope 0 at 0, where an untouched row would put NaN into derivatives."""
    untouched = squares == 0
    return jnp.where(untouched, 0, jnp.sqrt(jnp.where(untouched, 1, squares)))


def with_decay(h: Hyperparameters, x: Array, param: Array) -> Array:
    return x + h.weight_decay * param if "weight_decay" in h else x
