"""Stochastic gradient descent."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._engine import options
from jaxopt_ext._engine.catch_up import Ledger
from jaxopt_ext._engine.catch_up.outlook import Outlook, Reach, Tail, power, reach, recent_reach
from jaxopt_ext._engine.catch_up.rule import CatchUp, Coasting
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.rule import Setting, Slot, Slots, with_decay
from jaxopt_ext._engine.scalars import as_fraction, at


class SgdState(NamedTuple):
    count: Array  # type: ignore[assignment]
    trace: optax.Params | None
    noise_key: Array | None = None
    ledger: Ledger | None = None


class Hyperparameters(NamedTuple):
    learning_rate: Array
    momentum: Array | None
    weight_decay: Array | None


@dataclass(frozen=True)
class Sgd(Coasting[Hyperparameters]):
    trace: Slot | None
    nesterov: bool
    lr_in_momentum: bool

    @property
    def slots(self) -> dict[str, Slot]:
        return {} if self.trace is None else {"trace": self.trace}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        grad = with_decay(grad, h.weight_decay, param)
        if h.momentum is None:
            return -h.learning_rate * grad, {}
        if self.lr_in_momentum:
            grad = -h.learning_rate * grad
        trace = grad + h.momentum * slots["trace"]
        velocity = grad + h.momentum * trace if self.nesterov else trace
        update = velocity if self.lr_in_momentum else -h.learning_rate * velocity
        return update, {"trace": trace}

    def rests(self, h: Hyperparameters) -> bool:
        return h.momentum is None and h.weight_decay is None

    def coast(self, h: Hyperparameters, slots: Slots, steps: Array) -> Slots:
        if h.momentum is None:
            return {}
        return {"trace": power(h.momentum, steps) * slots["trace"]}

    def direction(self, h: Hyperparameters, slots: Slots, reach: Reach) -> Array:
        return -slots["trace"] if self.lr_in_momentum else slots["trace"]


@options.with_shared_keywords
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    weight_decay: optax.ScalarOrSchedule | None = None,
    lr_in_momentum: bool = False,
    catch_up: bool = False,
    **keywords: Unpack[options.Keywords],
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
        catch_up: Whether a listed row takes at once the momentum that dense training would
            give it later, and the weight decay that it missed.
    """
    options.require_given(learning_rate=learning_rate)
    options.require_nonnegative(learning_rate=learning_rate, weight_decay=weight_decay)
    options.require_fractions(momentum=momentum)
    options.require_flags(nesterov=nesterov, lr_in_momentum=lr_in_momentum, catch_up=catch_up)
    trace = Slot(dtype=options.float_dtype("accumulator_dtype", accumulator_dtype))
    rule = Sgd(None if momentum is None else trace, nesterov, lr_in_momentum)
    values: tuple[Any, ...] = learning_rate, as_fraction(momentum), options.unless_off(weight_decay)
    h = Hyperparameters(*values)
    optimizer = Optimizer("sgd", rule, SgdState, lambda count: h, options.Options(**keywords))
    if catch_up:
        foresees_rate = callable(learning_rate) or lr_in_momentum
        catching_up = CatchUp(rule, foresees_rate, decays=h.weight_decay is not None)
        optimizer = replace(optimizer, rule=catching_up, outlook=partial(_outlook, rule, h))
    return optimizer.transformation()


def _outlook(rule: Sgd, given: Hyperparameters, count: Array) -> Outlook:
    learning_rate, momentum, weight_decay = given
    missed_decay = None
    if weight_decay is not None:
        missed_decay = at(learning_rate, count) * at(weight_decay, count)
    if momentum is None:
        return Outlook(None, missed_decay)
    if missed_decay is not None:
        missed_decay /= 1 - momentum  # Decay passes through the trace, which repeats it.

    def step_size(count: Array) -> ArrayLike:
        scheduled = callable(learning_rate) and not rule.lr_in_momentum
        rate = at(learning_rate, count) if scheduled else 1.0
        return rate * momentum if rule.nesterov else rate

    before = Reach(reach(step_size, momentum, count))
    after = Reach(reach(step_size, momentum, optax.safe_increment(count)))
    recent = recent_reach(step_size, momentum, count)
    return Outlook(Tail(momentum, before, after, recent), missed_decay)
