"""Adam (Kingma and Ba, 2015), with decoupled weight decay, or with one second moment a row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._engine import options
from jaxopt_ext._engine.catch_up import CatchUp, Coasting, Ledger, power, reach
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.rule import Hyperparameters, Slots, root, with_decay
from jaxopt_ext._engine.scalars import as_float, at
from jaxopt_ext._engine.state import Slot


class AdamState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: optax.Params | None
    nu: optax.Params
    noise_key: Array | None = None
    ledger: Ledger | None = None


class AdamWState(AdamState):
    __slots__ = ()


class RowwiseAdamState(AdamState):
    __slots__ = ()


@dataclass(frozen=True)
class Adam(Coasting):
    nesterov: bool
    decoupled_decay: bool = False

    square_slots = ("nu",)

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots
    ) -> tuple[Array, Slots]:
        if not self.decoupled_decay:
            grad = with_decay(h, grad, param)
        moments = {"nu": h.b2 * slots["nu"] + h.one_minus_b2 * self.square(h, grad)}
        mu_hat = grad
        if "mu" in slots:
            moments["mu"] = h.b1 * slots["mu"] + h.one_minus_b1 * grad
            mu_hat = moments["mu"] * h.mu_scale
            if self.nesterov:
                mu_hat += grad * h.grad_scale
        direction = mu_hat / (root(moments["nu"] * h.nu_scale + h.eps_root) + h.eps)
        if self.decoupled_decay:
            direction = with_decay(h, direction, param)
        return -h.learning_rate * direction, moments

    def square(self, h: Hyperparameters, grad: Array) -> Array:
        return grad * grad

    def coast(self, h: Hyperparameters, slots: Slots, steps: Array) -> Slots:
        decays = {"mu": h.b1, "nu": h.b2}
        return {name: power(b, steps) * slots[name] for name, b in decays.items() if name in slots}

    def direction(self, h: Hyperparameters, slots: Slots, when: str) -> Array | None:
        if "mu" not in slots:
            return None
        scale = getattr(h, f"eps_scale_{when}")
        size = root(slots["nu"] + h.eps_root * scale * scale) + h.eps * scale
        return slots["mu"] / jnp.where(size == 0, 1, size)


@dataclass(frozen=True)
class RowwiseAdam(Adam):
    row_slots = ("nu",)
    needs_blocks = True

    def square(self, h: Hyperparameters, grad: Array) -> Array:
        return h.group_sum(grad * grad) / h.group_size

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim))


@options.with_shared_keywords
def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: optax.ScalarOrSchedule = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    weight_decay: optax.ScalarOrSchedule | None = None,
    catch_up: bool = False,
    **keywords: Unpack[options.Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Adam, as `optax.adam`. At step t, counted for the whole table:

        mu = b1 * mu + (1 - b1) * g;  nu = b2 * nu + (1 - b2) * g**2
        w -= learning_rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of `mu`. The Python number 0 keeps no `mu`.
        b2: The decay of `nu`.
        eps: A number or a schedule, added outside the square root.
        eps_root: Added inside the square root.
        mu_dtype: The dtype of `mu`; overrules `state_dtype`.
        nesterov: Whether to use Nesterov momentum (NAdam).
        weight_decay: A number or a schedule; `weight_decay * w` is added to the gradient.
        catch_up: Whether a listed row takes at once the steps that dense Adam would give it
            later. This gives dense Adam's quality at the lazy price. It needs `b1**2 < b2`.
    """
    if catch_up and not options.is_off(weight_decay):
        raise ValueError(
            "catch_up cannot make up for adam's weight_decay, which passes through the moments "
            "on every step. Use adamw, whose missed decay is exact."
        )
    values = learning_rate, b1, b2, eps, eps_root, weight_decay
    return _build("adam", Adam(nesterov), AdamState, values, mu_dtype, keywords, catch_up)


@options.with_shared_keywords
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: optax.ScalarOrSchedule = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any | Callable[[optax.Params], Any] | None = None,
    *,
    nesterov: bool = False,
    catch_up: bool = False,
    **keywords: Unpack[options.Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `optax.adamw`.

    The step is that of `adam`, less `learning_rate * weight_decay * w`. `mask` is a prefix tree
    of the parameters, or a function that gives one, that is True where weights decay. With
    `catch_up`, a listed row also takes the decay that it missed.
    """
    rule = Adam(nesterov, decoupled_decay=True)
    values = learning_rate, b1, b2, eps, eps_root, weight_decay
    return _build("adamw", rule, AdamWState, values, mu_dtype, keywords, catch_up, mask)


@options.with_shared_keywords
def rowwise_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: optax.ScalarOrSchedule = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    weight_decay: optax.ScalarOrSchedule | None = None,
    **keywords: Unpack[options.Keywords],
) -> optax.GradientTransformationExtraArgs:
    """`adam` with one second moment a row: `nu`, shaped `[rows, 1]`, averages the row's `g**2`."""
    values = learning_rate, b1, b2, eps, eps_root, weight_decay
    return _build(
        "rowwise_adam", RowwiseAdam(nesterov), RowwiseAdamState, values, mu_dtype, keywords
    )


def _build(
    name: str,
    rule: Adam,
    state_type: type,
    values: tuple[Any, ...],
    mu_dtype: DTypeLike | None,
    keywords: options.Keywords,
    catch_up: bool = False,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    learning_rate, b1, b2, eps, eps_root, weight_decay = values
    betas = {"b1": b1, "b2": b2}
    sizes = {"learning_rate": learning_rate, "eps": eps, "eps_root": eps_root}
    options.require_given(**sizes, **betas)
    options.require_nonnegative(**sizes, weight_decay=weight_decay)
    options.require_fractions(**betas)
    options.require_flags(nesterov=rule.nesterov, catch_up=catch_up)
    if catch_up and all(map(options.is_concrete, (b1, b2))) and float(b1) ** 2 >= float(b2):
        raise ValueError(
            f"catch_up needs b1**2 < b2, but b1 is {b1} and b2 is {b2}: the steps after a row's "
            "last gradient would never shrink. Lower b1 or raise b2."
        )
    slots = {"mu": Slot(dtype=options.float_dtype("mu_dtype", mu_dtype)), "nu": Slot()}
    if options.is_off(b1):
        del slots["mu"]
    b1, b2 = (b if isinstance(b, float) else as_float(b) for b in (b1, b2))

    def corrections(count: Array) -> dict[str, Any]:
        t = count + 1.0
        return {
            "one_minus_b1": 1 - b1,
            "one_minus_b2": 1 - b2,
            "mu_scale": b1 / (1 - b1 ** (t + 1)) if rule.nesterov else 1 / (1 - b1**t),
            "grad_scale": (1 - b1) / (1 - b1**t),
            "nu_scale": 1 / (1 - b2**t),
        }

    def tail(count: Array, when: str) -> dict[str, Any]:
        """Where `nu` outweighs `eps` a step shrinks by b1/√b2; where it does not, by b1."""

        def eps_led(count: Array) -> Array:
            rate = learning_rate(count) if callable(learning_rate) else 1.0
            return rate * corrections(count)["mu_scale"]

        nu_led = lambda count: eps_led(count) / jnp.sqrt(corrections(count)["nu_scale"])
        ratio = b1 / jnp.sqrt(b2)
        by_nu, by_eps = reach(nu_led, ratio, count), reach(eps_led, b1, count)
        eps_scale = by_nu / jnp.where(by_eps, by_eps, 1)
        return {"tail_ratio": ratio, f"reach_{when}": by_nu, f"eps_scale_{when}": eps_scale}

    def with_tails(count: Array) -> dict[str, Any]:
        scalars = corrections(count)
        if "mu" in slots:
            scalars |= tail(count, "before") | tail(optax.safe_increment(count), "after")
        if not options.is_off(weight_decay):
            scalars["missed_decay"] = at(learning_rate, count) * at(weight_decay, count)
        return scalars

    return Optimizer(
        name,
        CatchUp(rule, callable(learning_rate)) if catch_up else rule,
        state_type,
        slots,
        sizes | betas | {"weight_decay": weight_decay},
        options.Options(**keywords),
        with_tails if catch_up else corrections,
        mask,
    ).transformation()
