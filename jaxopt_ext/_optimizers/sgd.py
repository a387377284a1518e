"""Stochastic gradient descent."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._engine import options
from jaxopt_ext._engine.catch_up import CatchUp, Coasting, Ledger, power, reach
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.rule import Hyperparameters, Slots, with_decay
from jaxopt_ext._engine.scalars import at
from jaxopt_ext._engine.state import Slot


class SgdState(NamedTuple):
    count: Array  # type: ignore[assignment]
    trace: optax.Params | None
    noise_key: Array | None = None
    ledger: Ledger | None = None


@dataclass(frozen=True)
class Sgd(Coasting):
    nesterov: bool
    lr_in_momentum: bool

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots
    ) -> tuple[Array, Slots]:
        grad = with_decay(h, grad, param)
        if "momentum" not in h:
            return -h.learning_rate * grad, {}
        if self.lr_in_momentum:
            grad = -h.learning_rate * grad
        trace = grad + h.momentum * slots["trace"]
        velocity = grad + h.momentum * trace if self.nesterov else trace
        return velocity if self.lr_in_momentum else -h.learning_rate * velocity, {"trace": trace}

    def rests(self, options: Collection[str]) -> bool:
        return "momentum" not in options and "weight_decay" not in options

    is_linear = rests

    def coast(self, h: Hyperparameters, slots: Slots, steps: Array) -> Slots:
        return {"trace": power(h.momentum, steps) * slots["trace"]} if "momentum" in h else {}

    def direction(self, h: Hyperparameters, slots: Slots, when: str) -> Array | None:
        if "momentum" not in h:
            return None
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
    dtype = options.float_dtype("accumulator_dtype", accumulator_dtype)
    rule = Sgd(nesterov, lr_in_momentum)
    foresees_rate = callable(learning_rate) or lr_in_momentum
    kept: Any = 0 if momentum is None else momentum

    def step_size(count: Array) -> Any:
        rate = at(learning_rate, count) if foresees_rate and not lr_in_momentum else 1.0
        return rate * kept if nesterov else rate

    def tails(count: Array) -> dict[str, Any]:
        scalars = {}
        if not options.is_off(weight_decay):
            # Decay passes through the trace, which multiplies it by 1 / (1 - momentum) in all.
            scalars["missed_decay"] = (
                at(learning_rate, count) * at(weight_decay, count) / (1 - kept)
            )
        if momentum is not None:
            scalars["tail_ratio"] = momentum
            scalars["reach_before"] = reach(step_size, momentum, count)
            scalars["reach_after"] = reach(step_size, momentum, optax.safe_increment(count))
        return scalars

    return Optimizer(
        "sgd",
        CatchUp(rule, foresees_rate) if catch_up else rule,
        SgdState,
        {} if momentum is None else {"trace": Slot(dtype=dtype)},
        {"learning_rate": learning_rate, "momentum": momentum, "weight_decay": weight_decay},
        options.Options(**keywords),
        tails if catch_up else lambda count: {},
    ).transformation()
