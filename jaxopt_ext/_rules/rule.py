"""The contract between an optimizer and the engine: its slots, its scalars and its update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.markers import is_lowering
from jaxopt_ext._core.shapes import longest, row_shape

# A rule's scalars for one step: a `NamedTuple`, with None for each option that is off.
H = TypeVar("H")

Slots = dict[str, Array]

# How far `Rule.catch_up` moves a row is linear in the fields of its entry that have these names.
_MOVEMENT_FIELDS = "growth", "moved"


def movements_of(entry: Any) -> list[Any]:
    return [x for path, x in jax.tree.leaves_with_path(entry) if path[-1].name in _MOVEMENT_FIELDS]


def map_movements(fn: Callable[[Any], Any], entry: Any) -> Any:
    return jax.tree.map_with_path(
        lambda path, x: fn(x) if path[-1].name in _MOVEMENT_FIELDS else x, entry
    )


class Slot(NamedTuple):
    """A field of the state that is a tree like the parameters."""

    per_row: bool = False  # It holds one number a row, shaped [rows, 1, ...].
    holds_squares: bool = False  # It divides the gradient, so must not underflow.
    has_initial_value: bool = False  # It starts at `initial_accumulator_value`, not at 0.
    dtype: jnp.dtype | None = None  # Overrules `state_dtype`.
    # Its rows run through the longest axis before the last, as in [tables, rows, width].
    stacks: bool = False

    def shape(self, param: tuple[int, ...]) -> tuple[int, ...]:
        if not self.per_row:
            return param
        last = longest(param, range(len(param) - 1)) if self.stacks and len(param) > 2 else 0
        return row_shape(param, last + 1)


class Setting(NamedTuple):
    """What a rule is told about the leaf that it is given a block of."""

    group_sum: Callable[[Array], Array]  # Sums over the rule's `group_axes`, and keeps them.
    group_max: Callable[[Array], Array]  # Likewise. A NaN among them gives NaN.
    group_size: Array | int
    look_up: Callable[[Array], Array]  # Reads the step's history, at flat uint32 indices.
    listed: Array | None = None  # 0 in the rows that the gradient does not list, if any are here.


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

    @property
    def takes_stacks(self) -> bool:
        """Whether `[tables, rows, width]` is to it one table with all those rows."""
        return all(self.slots[name].stacks for name in self.row_slots) and not self.group_axes(3)

    # The rest is for `catch_up`: what steps without a gradient do to a row, in closed form. An
    # entry is a `NamedTuple` of the numbers that describe a run of them. Here they do nothing.

    @property
    def blank_entry(self) -> Any:
        """For no steps, in Python numbers, with None for each field that is not needed."""
        return None

    @property
    def has_tail(self) -> bool:
        """Whether a gradient goes on moving its row. The entry's `moved` then says how far."""
        return False

    @property
    def moves_idle_rows(self) -> bool:
        return self.has_tail

    @property
    def lags_with_table(self) -> bool:
        """Whether catching up needs the weights, and not only the slots."""
        return self.moves_idle_rows

    def decays_only_listed_rows(self, h: H) -> bool:
        return False

    def why_no_closed_form(self, h: H) -> str | None:
        return None

    def coasted(self, h: H, scale: Any, entry: Any) -> Any:
        """`entry` after one more step, whose update is multiplied by `scale`."""
        return entry

    def followed_by(self, first: Any, later: Any) -> Any:
        """The entry for both runs of steps. It need hold only if a tail ends within the first."""
        return first

    def catch_up(self, entry: Any, param: Any, slots: Slots) -> tuple[Any, Slots]:
        """How far the steps of `entry` move a row, and its slots after them."""
        return 0, {name: slots[name] for name in self.slots}


@dataclass(frozen=True)
class Wrapper(Rule[H]):
    """Adds to a rule. Its scalars hold those of that rule as `inner`."""

    inner: Rule

    @property
    def slots(self) -> dict[str, Slot]:
        return self.inner.slots

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return self.inner.group_axes(ndim)

    @property
    def has_tail(self) -> bool:
        return self.inner.has_tail

    @property
    def moves_idle_rows(self) -> bool:
        return self.inner.moves_idle_rows

    def decays_only_listed_rows(self, h: Any) -> bool:
        return self.inner.decays_only_listed_rows(h.inner)

    def why_no_closed_form(self, h: Any) -> str | None:
        return self.inner.why_no_closed_form(h.inner)

    @property
    def blank_entry(self) -> Any:
        return self.inner.blank_entry

    def followed_by(self, first: Any, later: Any) -> Any:
        return self.inner.followed_by(first, later)

    def catch_up(self, entry: Any, param: Any, slots: Slots) -> tuple[Any, Slots]:
        return self.inner.catch_up(entry, param, slots)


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
    if is_lowering.value:  # No derivative can follow, and each choice costs a kernel time.
        return jnp.sqrt(squares)
    untouched = squares == 0
    return jnp.where(untouched, 0, jnp.sqrt(jnp.where(untouched, 1, squares)))


def with_decay(x: Array, weight_decay: Array | None, param: Array) -> Array:
    return x if weight_decay is None else x + weight_decay * param


def decay_of(param: Array, growth: Array) -> Array:
    """`growth * param`, but 0 with no growth: an infinite weight must not become NaN."""
    return jnp.where(growth == 0, 0, growth * param)


def row_mean(x: Array, setting: Setting) -> Array:
    return setting.group_sum(x) / setting.group_size
