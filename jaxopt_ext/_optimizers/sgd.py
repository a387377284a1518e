"""Stochastic gradient descent."""

from dataclasses import dataclass
from typing import NamedTuple, Unpack

import chex
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._engine import options
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.options import Keywords, Options, unless_off
from jaxopt_ext._rules.formula import as_fraction
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, decay_of, with_decay


class SgdState(NamedTuple):
    count: Array  # type: ignore[assignment]
    trace: optax.Params | None
    noise_key: Array | None = None
    ledger: Array | None = None


class Hyperparameters(NamedTuple):
    learning_rate: chex.Numeric
    momentum: chex.Numeric | None
    weight_decay: chex.Numeric | None


class Entry(NamedTuple):
    """Idle steps, in which a row has no gradient, are a linear map of its weight and its trace:

        w, trace = w + growth * w + moved * trace, trace_gained * w + trace_kept * trace

    Without momentum there is only `growth`. We store that and not the factor `1 + growth`, in which
    float32 would lose a small decay. `_rules/catch_up.py` explains entries.
    """

    growth: chex.Numeric
    moved: chex.Numeric = None
    trace_gained: chex.Numeric = None
    trace_kept: chex.Numeric = None


@dataclass(frozen=True)
class Sgd(Rule[Hyperparameters]):
    trace: Slot | None
    nesterov: bool
    lr_in_momentum: bool
    decays: bool

    @property
    def slots(self) -> dict[str, Slot]:
        return {} if self.trace is None else {"trace": self.trace}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        update, trace = self._step(h, grad, param, slots.get("trace"))
        return update, {} if trace is None else {"trace": trace}

    def _step(
        self, h: Hyperparameters, grad: chex.Numeric, param: chex.Numeric, trace: chex.Numeric
    ) -> tuple[Array, Array | None]:
        grad = with_decay(grad, h.weight_decay, param)
        if h.momentum is None:
            return -h.learning_rate * grad, None
        if self.lr_in_momentum:
            grad = -h.learning_rate * grad
        trace = grad + h.momentum * trace
        velocity = grad + h.momentum * trace if self.nesterov else trace
        return velocity if self.lr_in_momentum else -h.learning_rate * velocity, trace

    def rests(self, h: Hyperparameters) -> bool:
        return h.momentum is None and h.weight_decay is None

    @property
    def empty_entry(self) -> Entry:
        if self.trace is not None:
            return Entry(growth=0.0, moved=0.0, trace_gained=0.0, trace_kept=1.0)
        return Entry(growth=0.0)

    @property
    def moves_idle_rows(self) -> bool:
        return self.trace is not None or self.decays

    def add_idle_step(self, h: Hyperparameters, scale: chex.Numeric, entry: Entry) -> Entry:
        # The map is linear, so we can step on the image of a unit weight, and then of a unit trace.
        update, gained = self._step(h, 0.0, 1 + entry.growth, entry.trace_gained)
        entry = entry._replace(growth=entry.growth + scale * update, trace_gained=gained)
        if self.trace is None:
            return entry
        update, kept = self._step(h, 0.0, entry.moved, entry.trace_kept)
        return entry._replace(moved=entry.moved + scale * update, trace_kept=kept)

    def compose(self, first: Entry, later: Entry) -> Entry:
        weight = 1 + first.growth
        growth = first.growth + later.growth * weight
        if self.trace is None:
            return Entry(growth)
        return Entry(
            growth + later.moved * first.trace_gained,
            first.moved + later.growth * first.moved + later.moved * first.trace_kept,
            later.trace_gained * weight + later.trace_kept * first.trace_gained,
            later.trace_gained * first.moved + later.trace_kept * first.trace_kept,
        )

    def catch_up(self, entry: Entry, param: Array, slots: Slots) -> tuple[Array, Slots]:
        if self.trace is None:
            return decay_of(param, entry.growth), {}
        moved = decay_of(param, entry.growth) + entry.moved * slots["trace"]
        trace = decay_of(param, entry.trace_gained) + entry.trace_kept * slots["trace"]
        return moved, {"trace": trace}


@options.constructor
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    weight_decay: optax.ScalarOrSchedule | None = None,
    lr_in_momentum: bool = False,
    **keywords: Unpack[Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent, with optional momentum, as `optax.sgd`.

        g += weight_decay * w;  trace = g + momentum * trace;  w -= learning_rate * trace

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of the trace; None keeps no trace.
        nesterov: Whether to step along `g + momentum * trace`.
        accumulator_dtype: The dtype of the trace; overrules `state_dtype`.
        weight_decay: A number or a schedule.
        lr_in_momentum: Whether the trace sums `-learning_rate * g`, as MXNet's does. Only a
            changing rate tells the difference.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.sgd(0.5), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, -2.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[1.  1. ]
         [0.5 2. ]
         [1.  1. ]]
    """
    trace = Slot(dtype=options.float_dtype("accumulator_dtype", accumulator_dtype))
    decay = unless_off(weight_decay)
    rule = Sgd(None if momentum is None else trace, nesterov, lr_in_momentum, decay is not None)
    h = Hyperparameters(learning_rate, as_fraction(momentum), decay)
    return Optimizer("sgd", rule, SgdState, lambda count: h, Options(**keywords)).transformation()
