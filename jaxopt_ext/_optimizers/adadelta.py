"""Adadelta (Zeiler, 2012)."""

from dataclasses import dataclass
from typing import NamedTuple, Unpack

import chex
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._engine import options
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.options import Keywords, Options, unless_off
from jaxopt_ext._engine.walk import Mask
from jaxopt_ext._rules.formula import as_fraction
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, with_decay


class AdadeltaState(NamedTuple):
    count: Array  # type: ignore[assignment]
    avg_squared_grad: optax.Params
    avg_squared_update: optax.Params
    noise_key: Array | None = None


class AdadeltaHistoryState(NamedTuple):
    """The state with `catch_up`. Adding a field to `AdadeltaState` would break saved states."""

    count: Array  # type: ignore[assignment]
    avg_squared_grad: optax.Params
    avg_squared_update: optax.Params
    noise_key: Array | None
    ledger: Array


class Hyperparameters(NamedTuple):
    learning_rate: chex.Numeric
    rho: chex.Numeric
    one_minus_rho: chex.Numeric
    eps: chex.Numeric
    weight_decay: chex.Numeric | None


class Entry(NamedTuple):
    """Steps with no gradient leave a row's weight alone, and multiply both averages by `kept`."""

    kept: chex.Numeric


@dataclass(frozen=True)
class Adadelta(Rule[Hyperparameters]):
    @property
    def slots(self) -> dict[str, Slot]:
        average = Slot(holds_squares=True)
        return {"avg_squared_grad": average, "avg_squared_update": average}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        grad = with_decay(grad, h.weight_decay, param)
        squared_grad = h.rho * slots["avg_squared_grad"] + h.one_minus_rho * grad**2
        delta = grad * jnp.sqrt((slots["avg_squared_update"] + h.eps) / (squared_grad + h.eps))
        squared_update = h.rho * slots["avg_squared_update"] + h.one_minus_rho * delta**2
        averages = {"avg_squared_grad": squared_grad, "avg_squared_update": squared_update}
        return -h.learning_rate * delta, averages

    @property
    def empty_entry(self) -> Entry:
        return Entry(kept=1.0)

    def why_no_closed_form(self, h: Hyperparameters) -> str | None:
        if h.weight_decay is None:
            return None
        return (
            "Adadelta's weight_decay passes through its averages. Under optax.inject_hyperparams "
            "a decay of 0 counts too, unless it is among the static_args."
        )

    def add_idle_step(self, h: Hyperparameters, scale: chex.Numeric, entry: Entry) -> Entry:
        return Entry(h.rho * entry.kept)

    def compose(self, first: Entry, later: Entry) -> Entry:
        return Entry(first.kept * later.kept)

    def catch_up(self, entry: Entry, param: Array, slots: Slots) -> tuple[chex.Numeric, Slots]:
        return 0, {name: entry.kept * slots[name] for name in self.slots}


@options.constructor
def adadelta(
    learning_rate: optax.ScalarOrSchedule | None = None,
    rho: ArrayLike = 0.9,
    eps: optax.ScalarOrSchedule = 1e-6,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask | None = None,
    **keywords: Unpack[Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Adadelta, as `optax.adadelta`.

        a = rho * a + (1 - rho) * g**2;  d = g * sqrt((u + eps) / (a + eps))
        u = rho * u + (1 - rho) * d**2;  w -= learning_rate * d

    Args:
        learning_rate: A number or a schedule; the paper's is 1. As in Optax, None gives `d`
            itself, for a later member of a chain to scale and negate.
        rho: The decay of both averages.
        eps: A number or a schedule; it sets the size of the first steps.
        weight_decay: A number or a schedule; `weight_decay * w` is added to the gradient.
        weight_decay_mask: A prefix tree of the parameters, or a function that gives one, that
            is True where weights decay.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.adadelta(1.0, eps=0.001), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, -2.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[1.  1. ]
         [0.9 1.1]
         [1.  1. ]]
    """
    rate = -1.0 if learning_rate is None else learning_rate
    decay = as_fraction(rho)
    h = Hyperparameters(rate, decay, 1 - decay, eps, unless_off(weight_decay))
    shared = Options(**keywords)
    state_type = AdadeltaHistoryState if shared.catch_up and shared.lazy else AdadeltaState
    return Optimizer(
        "adadelta", Adadelta(), state_type, lambda count: h, shared, decay_mask=weight_decay_mask
    ).transformation()
