"""The contract between an optimizer and the engine.

An optimizer is written as a `Rule`: a few lines of `jnp` that take a gradient, a parameter and the
optimizer's *slots* (such as Adam's two moments) to an update and new slots. A rule knows nothing of
trees, ids or devices. Each backend calls it on whatever block of a leaf it has loaded, so the same
lines serve a dense leaf in XLA and one row of a table in a kernel.

Options that change the code are fields of the rule, which is hashable and so can key a cache of
kernels. Numbers, which may differ from step to step, are passed to it as `h`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import chex
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.shapes import longest, row_shape

# A rule's hyperparameters for one step: a `NamedTuple`, with None for each option that is off.
H = TypeVar("H")

Slots = dict[str, Array]


class Slot(NamedTuple):
    """Describes a field of the optimizer's state that holds an array for each parameter."""

    per_row: bool = False  # A "row slot" holds one number for each row, shaped [rows, 1, ...].
    holds_squares: bool = False  # The gradient is divided by it, so it must not underflow.
    has_initial_value: bool = False  # It starts at `initial_accumulator_value`, not at 0.
    dtype: jnp.dtype | None = None  # Overrules `state_dtype`.
    # Only for a row slot. If true, a parameter [tables, rows, width] gets [tables, rows, 1], and
    # not [tables, 1, 1]. The longest axis before the last is assumed to be the axis of the rows.
    stacks: bool = False

    def shape(self, param: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the slot's shape for a parameter of the shape `param`."""
        if not self.per_row:
            return param
        last = longest(param, range(len(param) - 1)) if self.stacks and len(param) > 2 else 0
        return row_shape(param, last + 1)


class Setting(NamedTuple):
    """What a backend provides to a rule, beside the arrays of the block.

    A *group* is the elements that a rule reduces together, such as a row in row-wise Adagrad.
    """

    group_sum: Callable[[Array], Array]  # Sums over the rule's `group_axes`, keeping the axes.
    group_max: Callable[[Array], Array]  # Takes the maximum likewise. Any NaN gives NaN.
    group_size: Array | int
    look_up: Callable[[Array], Array]  # Reads the history of catching up, at flat uint32 indices.
    # 1 in the rows that the gradient lists and 0 in others. None if the block has no others.
    listed: Array | None = None


@dataclass(frozen=True)
class Rule(Generic[H]):
    """The arithmetic of one optimizer. A subclass defines at least `slots` and `__call__`."""

    # A dense gradient is reported only if it reaches an optimizer, and not a helper such as `Sum`.
    is_optimizer: ClassVar[bool] = True
    has_update: ClassVar[bool] = True  # Otherwise its update is zeros, which need not be stored.

    @property
    def slots(self) -> dict[str, Slot]:
        return {}

    def __call__(
        self, h: H, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        """Returns the update and the slots that changed. All floats arrive in at least float32."""
        raise NotImplementedError

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        """Returns the adjacent axes that `group_sum` reduces. An elementwise rule has none."""
        return ()

    def rests(self, h: H) -> bool:
        """Tells whether a gradient of zero leaves the weight and the slots as they are."""
        return False

    def without_decay(self, h: Any) -> H:
        """Returns the hyperparameters for a leaf that the mask of weight decay leaves out."""
        return h._replace(weight_decay=None)

    @property
    def row_slots(self) -> tuple[str, ...]:
        return tuple(name for name, slot in self.slots.items() if slot.per_row)

    # The rest gives the closed form of idle steps, in which a row has no gradient. `catch_up.py`
    # derives it. The defaults are for a rule that leaves such a row alone.

    @property
    def empty_entry(self) -> chex.ArrayTree:
        """The entry for no idle steps, in Python numbers. Fields that are not needed are None."""
        return None

    def add_idle_step(self, h: H, scale: chex.Numeric, entry: chex.ArrayTree) -> chex.ArrayTree:
        """Returns `entry` extended by one idle step, whose update is multiplied by `scale`."""
        return entry

    def compose(self, first: chex.ArrayTree, later: chex.ArrayTree) -> chex.ArrayTree:
        """Returns the entry for the steps of `first` followed by those of `later`.

        It may assume that the movement from momentum has died away by the end of `first`.
        """
        return first

    def catch_up(
        self, entry: chex.ArrayTree, param: Array, slots: Slots
    ) -> tuple[chex.Numeric, Slots]:
        """Returns how far the steps of `entry` move a row, and the row's slots after them."""
        return 0, {name: slots[name] for name in self.slots}

    @property
    def moves_idle_rows(self) -> bool:
        """Tells whether an idle step changes the weights, through momentum or decay."""
        return False

    @property
    def lags_with_table(self) -> bool:
        """Tells whether catching up needs the weights, and not only the slots."""
        return self.moves_idle_rows

    def decays_only_listed_rows(self, h: H) -> bool:
        """Tells whether the rule has a weight decay that it does not apply in idle steps."""
        return False

    def why_no_closed_form(self, h: H) -> str | None:
        """Returns a message for the user, if idle steps have no closed form with these options."""
        return None


@dataclass(frozen=True)
class Sum(Rule[None]):
    """Makes the gradient the update, to sum the rows of repeated ids or to add rows to a table."""

    is_optimizer = False

    def __call__(
        self, h: None, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        return grad, {}


def root(squares: Array) -> Array:
    """Returns the square root, with a slope of 0 at 0.

    The true slope is infinite there, so an unused row would put NaN into the derivative of a step.
    """
    # Both arms of each select hold the same number, so compilers remove them, and only derivatives
    # see them. There they discard the NaN of `0 * inf`: the first in reverse mode, and the second
    # in forward mode. `checkify.nan_checks` still reports that NaN.
    is_zero = squares == 0
    roots = jnp.sqrt(jnp.where(is_zero, lax.stop_gradient(squares), squares))
    return jnp.where(is_zero, lax.stop_gradient(roots), roots)


def with_decay(x: Array, weight_decay: Array | None, param: Array) -> Array:
    return x if weight_decay is None else x + weight_decay * param


def decay_of(param: Array, growth: Array) -> Array:
    """Returns `growth * param`, but 0 with no growth, so that an infinite weight gives no NaN."""
    return jnp.where(growth == 0, 0, growth * param)


def row_mean(x: Array, setting: Setting) -> Array:
    return setting.group_sum(x) / setting.group_size
