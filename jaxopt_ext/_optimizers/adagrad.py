"""Adagrad (Duchi, Hazan and Singer, 2011), by element or by row."""

from dataclasses import dataclass
from typing import NamedTuple, Self, Unpack

import chex
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_ext._engine import options
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.options import Keywords, Options, unless_off
from jaxopt_ext._engine.state import fit_shardings
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, root, row_mean, with_decay


class AdagradState(NamedTuple):
    count: Array  # type: ignore[assignment]
    sum_of_squares: optax.Params
    noise_key: Array | None = None


class RowwiseAdagradState(AdagradState):
    __slots__ = ()

    def __new__(cls, *args: chex.ArrayTree, **kwargs: chex.ArrayTree) -> Self:
        return fit_shardings(super().__new__(cls, *args, **kwargs), "sum_of_squares")


class Hyperparameters(NamedTuple):
    learning_rate: chex.Numeric
    eps: chex.Numeric
    weight_decay: chex.Numeric | None


@dataclass(frozen=True)
class Adagrad(Rule[Hyperparameters]):
    rowwise: bool = False

    @property
    def slots(self) -> dict[str, Slot]:
        return {"sum_of_squares": Slot(self.rowwise, holds_squares=True, has_initial_value=True)}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        grad = with_decay(grad, h.weight_decay, param)
        square = row_mean(grad * grad, setting) if self.rowwise else grad * grad
        total = slots["sum_of_squares"] + square
        inverse_root = 1 / (root(total) + h.eps) if self.rowwise else lax.rsqrt(total + h.eps)
        scale = jnp.where(total > 0, inverse_root, 0)
        return -h.learning_rate * scale * grad, {"sum_of_squares": total}

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim)) if self.rowwise else ()

    def rests(self, h: Hyperparameters) -> bool:
        return h.weight_decay is None


@options.constructor
def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: optax.ScalarOrSchedule = 1e-7,
    *,
    weight_decay: optax.ScalarOrSchedule | None = None,
    **keywords: Unpack[Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Adagrad, as `optax.adagrad`.

        sum_of_squares += g**2;  w -= learning_rate * g / sqrt(sum_of_squares + eps)

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: Where `sum_of_squares` starts.
        eps: A number or a schedule, added inside the square root.
        weight_decay: A number or a schedule; `weight_decay * w` is added to the gradient.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.adagrad(0.5), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, -2.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[1.   1.  ]
         [0.52 1.49]
         [1.   1.  ]]
    """
    h = Hyperparameters(learning_rate, eps, unless_off(weight_decay))
    shared = Options(**keywords)
    return Optimizer(
        "adagrad", Adagrad(), AdagradState, lambda count: h, shared, initial_accumulator_value
    ).transformation()


@options.constructor
def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: optax.ScalarOrSchedule = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule | None = None,
    **keywords: Unpack[Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Adagrad with one accumulator a row, shaped `[rows, 1]`, as in Caffe2 and FBGEMM.

        sum_of_squares += mean(g**2 over the row)
        w -= learning_rate * g / (sqrt(sum_of_squares) + eps)

    Args:
        learning_rate: A number or a schedule.
        eps: A number or a schedule, added outside the square root.
        weight_decay: A number or a schedule; `weight_decay * w` is added to the gradient.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.rowwise_adagrad(0.5), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, -2.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[1.   1.  ]
         [0.68 1.63]
         [1.   1.  ]]
    """
    h = Hyperparameters(learning_rate, eps, unless_off(weight_decay))
    shared = Options(**keywords)
    return Optimizer(
        "rowwise_adagrad", Adagrad(rowwise=True), RowwiseAdagradState, lambda count: h, shared
    ).transformation()
