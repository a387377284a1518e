"""The contract between an optimizer and the engine: its slots, its scalars and its update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

# A rule's scalars for one step: a `NamedTuple`, with None for each option that is off.
H = TypeVar("H")

Slots = dict[str, Array]


class Slot(NamedTuple):
    """A field of the state that is a tree like the parameters."""

    per_row: bool = False  # It holds one number a row, shaped [rows, 1, ...].
    holds_squares: bool = False  # It divides the gradient, so must not underflow.
    has_initial_value: bool = False  # It starts at `initial_accumulator_value`, not at 0.
    dtype: jnp.dtype | None = None  # Overrules `state_dtype`.


class Setting(NamedTuple):
    """What a rule is told about the leaf that it is given a block of."""

    group_sum: Callable[[Array], Array]  # Sums over the rule's `group_axes`, and keeps them.
    group_size: Array | int
    lazy: bool  # Rows that the gradient does not list are skipped.


@dataclass(frozen=True)
class Rule(Generic[H]):
    """A formula on any block of a leaf. Its fields are the options that change the code."""

    is_optimizer: ClassVar[bool] = True  # Its step trains, and so should be given rows.

    @property
    def slots(self) -> dict[str, Slot]:
        return {}

    def __call__(
        self, h: H, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        """The update, and the slots that changed. All floats arrive in at least float32."""
        raise NotImplementedError

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        """The neighbouring axes that `group_sum` reduces; none for an elementwise rule."""
        return ()

    def rests(self, h: H) -> bool:
        """Whether a gradient of zero changes nothing."""
        return False

    def without_decay(self, h: Any) -> H:
        """The scalars for a leaf that the decay mask leaves out."""
        return h._replace(weight_decay=None)

    @property
    def row_slots(self) -> tuple[str, ...]:
        return tuple(name for name, slot in self.slots.items() if slot.per_row)


@dataclass(frozen=True)
class Sum(Rule[None]):
    """The update is the gradient, so a step only sums repeats, or adds them to a table."""

    is_optimizer = False

    def __call__(
        self, h: None, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        return grad, {}


def root(squares: Array) -> Array:
    """A square root with slope 0 at 0, where an untouched row would put NaN into derivatives."""
    untouched = squares == 0
    return jnp.where(untouched, 0, jnp.sqrt(jnp.where(untouched, 1, squares)))


def with_decay(x: Array, weight_decay: Array | None, param: Array) -> Array:
    return x if weight_decay is None else x + weight_decay * param


def row_mean(x: Array, setting: Setting) -> Array:
    return setting.group_sum(x) / setting.group_size
