"""FTRL-Proximal (McMahan et al., 2013), with a lasso on elements or on groups."""

from dataclasses import dataclass
from typing import NamedTuple, Unpack

import chex
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._engine import options
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.options import Keywords, Options
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, root


class FtrlState(NamedTuple):
    count: Array  # type: ignore[assignment]
    sum_of_squares: optax.Params
    linear: optax.Params
    noise_key: Array | None = None


class GroupFtrlState(FtrlState):
    __slots__ = ()


class Hyperparameters(NamedTuple):
    learning_rate: chex.Numeric
    beta: chex.Numeric
    l1: chex.Numeric
    l2: chex.Numeric


@dataclass(frozen=True)
class Ftrl(Rule[Hyperparameters]):
    warm_start: bool

    @property
    def slots(self) -> dict[str, Slot]:
        squares = Slot(holds_squares=True, has_initial_value=True)
        return {"sum_of_squares": squares, "linear": Slot()}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        paused = h.learning_rate == 0
        per_rate = 1 / jnp.where(paused, 1, h.learning_rate)
        squares = slots["sum_of_squares"] + grad * grad
        size = root(squares)
        curvature = (h.beta + size) * per_rate + h.l2
        flat = curvature == 0  # With no gradient yet and no penalty, the weight stays where it is.
        divisor = jnp.where(flat, 1, curvature)
        if self.warm_start:
            pull = self.absorbed(h, slots["linear"], setting)[0] + grad
            linear = pull - param * curvature
            absorbed, pruned = self.absorbed(h, linear, setting)
            # This is the update of the other branch, with `param * curvature` cancelled by hand,
            # since in floats it would not cancel exactly.
            update = (absorbed - pull) / divisor
        else:
            growth = (size - root(slots["sum_of_squares"])) * per_rate
            linear = slots["linear"] + grad - param * growth
            absorbed, pruned = self.absorbed(h, linear, setting)
            update = (absorbed - linear) / divisor - param
        update = jnp.where(flat, 0, jnp.where(pruned, -param, update))
        new = {"sum_of_squares": squares, "linear": linear}
        return jnp.where(paused, 0, update), {k: jnp.where(paused, slots[k], new[k]) for k in new}

    def absorbed(self, h: Hyperparameters, linear: Array, setting: Setting) -> tuple[Array, Array]:
        """Returns the part of `linear` that the soft threshold removes, and whether that is all."""
        return jnp.minimum(jnp.maximum(linear, -h.l1), h.l1), jnp.abs(linear) <= h.l1


@dataclass(frozen=True)
class GroupFtrl(Ftrl):
    axis: int

    def absorbed(self, h: Hyperparameters, linear: Array, setting: Setting) -> tuple[Array, Array]:
        threshold = h.l1 * setting.group_size**0.5
        squared_norm = setting.group_sum(linear * linear)
        pruned = squared_norm <= threshold * threshold
        norm = jnp.sqrt(jnp.where(pruned, 1, squared_norm))
        return linear * jnp.where(pruned, 1, threshold / norm), pruned

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return (self.axis + ndim if self.axis < 0 else self.axis,) if ndim else ()


@options.constructor
def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    beta: ArrayLike = 1.0,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    initial_accumulator_value: ArrayLike = 0.0,
    *,
    warm_start: bool = True,
    **keywords: Unpack[Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Follow the regularized leader, which prunes weights to exact zeros.

        n += g**2;  d = (beta + sqrt(n)) / learning_rate + l2
        z += g - shrink(z, l1) - w * d;  w = -shrink(z, l1) / d

    `shrink(z, l1)` moves `z` towards 0 by `l1`, and stops at 0. From zero weights at a constant
    rate this is FTRL-Proximal (McMahan et al., 2013). It acts on the rows that a step looks up.

    Args:
        learning_rate: A number or a schedule. A step at rate 0 changes only the count.
        beta: Damps the first steps.
        l1: The soft threshold.
        l2: The ridge penalty. TensorFlow doubles its own: pass twice its value.
        initial_accumulator_value: Where `n` starts.
        warm_start: Whether to start from the weights as they are. If False, `z` gains
            `g - w * (the growth of sqrt(n)) / learning_rate`, as in the textbook, which forgets
            the initial weights at their first update, and scales the weights with the rate.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.ftrl(1.0, l1=1.5), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, -2.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[1.   1.  ]
         [0.   1.17]
         [1.   1.  ]]
    """
    h = Hyperparameters(learning_rate, beta, l1, l2)
    return _ftrl("ftrl", Ftrl(warm_start), FtrlState, h, initial_accumulator_value, keywords)


@options.constructor
def group_ftrl(
    learning_rate: optax.ScalarOrSchedule,
    beta: ArrayLike = 1.0,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    initial_accumulator_value: ArrayLike = 0.0,
    *,
    warm_start: bool = True,
    axis: int | None = None,
    **keywords: Unpack[Keywords],
) -> optax.GradientTransformationExtraArgs:
    """`ftrl` with a group lasso, which prunes whole rows of a table or inputs of a layer.

    Args:
        learning_rate, beta, l2, initial_accumulator_value, warm_start: As for `ftrl`.
        l1: The soft threshold, `l1 * sqrt(shape[axis])`, acts on the norm of each group.
        axis: The axis along which a group lies; by default the last.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.group_ftrl(1.0, l1=3.0), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, 1.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[1. 1.]
         [0. 0.]
         [1. 1.]]
    """
    rule = GroupFtrl(warm_start, -1 if axis is None else options.static_integer("axis", axis))
    h = Hyperparameters(learning_rate, beta, l1, l2)
    return _ftrl("group_ftrl", rule, GroupFtrlState, h, initial_accumulator_value, keywords)


def _ftrl(
    name: str, rule: Ftrl, state: type, h: Hyperparameters, initial: ArrayLike, keywords: Keywords
) -> optax.GradientTransformationExtraArgs:
    options.require_nonnegative(learning_rate=h.learning_rate)  # Others take a negative rate.
    shared = Options(**keywords)
    return Optimizer(name, rule, state, lambda count: h, shared, initial).transformation()
