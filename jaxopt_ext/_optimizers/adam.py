"""Adam (Kingma and Ba, 2015), with decoupled weight decay, or with one second moment a row."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, Unpack

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._engine import options, row_slots
from jaxopt_ext._engine.optimizer import Optimizer, with_decoupled_decay
from jaxopt_ext._rules import history, tails
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, root, row_mean, with_decay
from jaxopt_ext._rules.scalars import as_eps, as_fraction

_TAIL_LEFT = 1e-4  # The share of a tail that may be dropped.
_LEAST_NU_KEPT = 1e-28  # With a `b2` of 0, nothing is kept.

_ROUNDED_B2 = (
    "b2 is a bfloat16, which cannot tell 0.999 from 1; a 1 is taken as 0.999. If it comes from "
    "optax.inject_hyperparams, pass that hyperparam_dtype=jnp.float32."
)


class AdamState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: optax.Params | None
    nu: optax.Params
    noise_key: Array | None = None
    ledger: Array | None = None


class AdamWState(AdamState):
    __slots__ = ()


class RowwiseAdamState(AdamState):
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return row_slots.fitted(super().__new__(cls, *args, **kwargs), "nu")


class Corrections(NamedTuple):
    """For the bias of the moments, which start at zero."""

    mu: Array
    grad: Array  # Nesterov's share of the gradient.
    nu: Array


class Hyperparameters(NamedTuple):
    learning_rate: Array
    b1: Array
    b2: Array
    one_minus_b1: Array
    one_minus_b2: Array
    eps: Array
    eps_root: Array
    weight_decay: Array | None
    corrections: Corrections


class Entry(NamedTuple):
    """What some steps without a gradient do to a row."""

    nu_kept: Any
    mu_kept: Any = None
    tail: tuple[tails.Part, ...] = ()
    root_share: Any = None  # That share of `eps` is under the root.


@dataclass(frozen=True)
class Adam(Rule[Hyperparameters]):
    mu: Slot | None
    nesterov: bool
    has_eps_root: bool
    rowwise: bool = False
    tail_parts: int = 1

    @property
    def slots(self) -> dict[str, Slot]:
        nu = Slot(per_row=self.rowwise, holds_squares=True)
        return {"nu": nu} if self.mu is None else {"mu": self.mu, "nu": nu}

    def __call__(
        self, h: Hyperparameters, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        decaying = param if setting.listed is None else jnp.where(setting.listed > 0, param, 0)
        grad = with_decay(grad, h.weight_decay, decaying)
        square = row_mean(grad * grad, setting) if self.rowwise else grad * grad
        moments = {"nu": h.b2 * slots["nu"] + h.one_minus_b2 * square}
        mu_hat = grad
        if self.mu is not None:
            moments["mu"] = h.b1 * slots["mu"] + h.one_minus_b1 * grad
            mu_hat = moments["mu"] * h.corrections.mu
            if self.nesterov:
                mu_hat += grad * h.corrections.grad
        if self.has_eps_root:
            size = root(moments["nu"] * h.corrections.nu + h.eps_root)
        else:  # In this form catching up can share the root.
            size = root(moments["nu"]) * jnp.sqrt(h.corrections.nu)
        direction = mu_hat / (size + h.eps)
        return -h.learning_rate * direction, moments

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim)) if self.rowwise else ()

    @property
    def blank_entry(self) -> Entry:
        if not self.has_tail:
            return Entry(nu_kept=1.0)
        return Entry(
            1.0, 1.0, (tails.Part(),) * self.tail_parts, 0.0 if self.has_eps_root else None
        )

    @property
    def has_tail(self) -> bool:
        return self.mu is not None

    def decays_only_listed_rows(self, h: Hyperparameters) -> bool:
        return h.weight_decay is not None

    def coasted(self, h: Hyperparameters, scale: Any, entry: Entry) -> Entry:
        entry = entry._replace(nu_kept=h.b2 * entry.nu_kept)
        if not self.has_tail:
            return entry
        mu_kept = h.b1 * entry.mu_kept
        size, eps = _idle_step(h, scale, mu_kept, entry.nu_kept)
        return entry._replace(
            mu_kept=mu_kept,
            tail=tails.with_step(entry.tail, size, eps),
            root_share=root(h.eps_root) / _whole_eps(h) if self.has_eps_root else None,
        )

    def followed_by(self, first: Entry, later: Entry) -> Entry:
        mu_kept = first.mu_kept * later.mu_kept if self.has_tail else None
        return first._replace(nu_kept=first.nu_kept * later.nu_kept, mu_kept=mu_kept)

    def catch_up(self, entry: Entry, param: Array, slots: Slots) -> tuple[Any, Slots]:
        moments = {"nu": entry.nu_kept * slots["nu"]}
        if not self.has_tail:
            return 0, moments
        size = root(slots["nu"])

        def movement(part: tails.Part) -> Array:
            eps = part.eps.beside(size)
            divisor = size + eps
            if self.has_eps_root:
                inside = entry.root_share**2 * part.eps.squared_under_root(slots["nu"])
                divisor = root(slots["nu"] + inside) + (1 - entry.root_share) * eps
            return part.moved * slots["mu"] / divisor

        moved = functools.reduce(jnp.add, map(movement, entry.tail))
        return moved, moments | {"mu": entry.mu_kept * slots["mu"]}


def _idle_step(h: Hyperparameters, scale: Any, mu_kept: Any, nu_kept: Any) -> tuple[Array, Array]:
    """Its `size` and `eps` in `size * mu / (sqrt(nu) + eps)`, for the moments that a row stores."""
    per_root = lax.rsqrt(jnp.maximum(nu_kept * h.corrections.nu, _LEAST_NU_KEPT))
    size = -scale * h.learning_rate * h.corrections.mu * mu_kept
    return size * per_root, _whole_eps(h) * per_root


def _whole_eps(h: Hyperparameters) -> Array:
    return jnp.maximum(h.eps + root(h.eps_root), tails.TINY)


def _tail_parts(b1: Any, b2: Any, *epsilons: Any) -> int:
    """One is enough if `eps` is fixed, and `nu` and its bias change little before a tail ends."""
    if any(map(callable, epsilons)) or not all(map(options.is_concrete, (b1, b2, *epsilons))):
        return 3
    is_short = np.all(np.asarray(b1, float) <= np.minimum(0.901, np.asarray(b2, float) ** 8))
    return 1 if is_short else 3


def _longest_gap(b1: Any, b2: Any) -> int | Array:
    """The most steps for which the closed form holds.

    A tail has to end before its record is frozen. And as `nu` fades, `eps` weighs more in each
    step. That hardly matters if the tail ends sooner; otherwise it may grow by a factor of √e.
    """
    is_static = options.is_concrete(b1) and options.is_concrete(b2)
    xp: Any = np if is_static else jnp
    b1, b2 = (np.asarray(x, float) if is_static else lax.stop_gradient(x) for x in (b1, b2))
    ends_in_time = b1 <= xp.sqrt(b2) * _TAIL_LEFT ** (1 / history.BLOCK)
    by_tail = xp.where(ends_in_time, history.LONGEST, history.RECENT)
    fading = xp.clip(-xp.log(xp.maximum(b2, tails.TINY)), 1 / history.RECENT, 1)
    gap = xp.where(b1 <= b2 * b2, by_tail, xp.floor(1 / fading)).min()
    return int(gap) if is_static else gap.astype(jnp.uint32)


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
        weight_decay: A number or a schedule; `weight_decay * w` is added to the gradient of
            the rows that are listed.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.adam(0.1), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, -2.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[1.  1. ]
         [0.9 1.1]
         [1.  1. ]]
    """
    values = learning_rate, b1, b2, eps, eps_root, weight_decay
    rule = _rule(b1, eps_root, mu_dtype, nesterov)
    return _build("adam", rule, AdamState, values, keywords).transformation()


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
    **keywords: Unpack[options.Keywords],
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `optax.adamw`.

    The step is that of `adam`, less `learning_rate * weight_decay * w`.

    Args:
        learning_rate: A number or a schedule.
        b1, b2, eps, eps_root, mu_dtype, nesterov: As for `adam`.
        weight_decay: A number or a schedule.
        mask: A prefix tree of the parameters, or a function that gives one, that is True where
            weights decay.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.adamw(0.5, weight_decay=0.5), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, -2.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[0.75 0.75]
         [0.25 1.25]
         [0.75 0.75]]
    """
    options.require_numbers(weight_decay=weight_decay)
    values = learning_rate, b1, b2, eps, eps_root, None
    plain = _build("adamw", _rule(b1, eps_root, mu_dtype, nesterov), AdamWState, values, keywords)
    return with_decoupled_decay(plain, weight_decay, mask).transformation()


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
    """`adam` with one second moment a row: `nu`, shaped `[rows, 1]`, averages the row's `g**2`.

    Args:
        learning_rate: A number or a schedule.
        b1, b2, eps, eps_root, mu_dtype, nesterov, weight_decay: As for `adam`.

    Returns:
        An Optax transformation.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.rowwise_adam(0.1), jnp.ones((3, 2))
        >>> grad = jx.RowSparse([1], jnp.array([[1.0, -2.0]]), num_rows=3)
        >>> table, state = jx.step(tx, grad, tx.init(table), table)
        >>> print(table.round(2))
        [[1.   1.  ]
         [0.94 1.13]
         [1.   1.  ]]
    """
    values = learning_rate, b1, b2, eps, eps_root, weight_decay
    rule = _rule(b1, eps_root, mu_dtype, nesterov, rowwise=True)
    return _build("rowwise_adam", rule, RowwiseAdamState, values, keywords).transformation()


def _rule(
    b1: ArrayLike,
    eps_root: ArrayLike,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    rowwise: bool = False,
) -> Adam:
    mu = Slot(dtype=options.float_dtype("mu_dtype", mu_dtype))
    return Adam(None if options.is_off(b1) else mu, nesterov, not options.is_off(eps_root), rowwise)


def _build(
    name: str,
    rule: Adam,
    state_type: type,
    values: tuple[Any, ...],
    keywords: options.Keywords,
) -> Optimizer:
    learning_rate, b1, b2, eps, eps_root, weight_decay = values
    betas = {"b1": b1, "b2": b2}
    options.require_given(learning_rate=learning_rate, eps=eps, eps_root=eps_root, **betas)
    options.require_numbers(learning_rate=learning_rate, weight_decay=weight_decay)
    options.require_nonnegative(eps=eps, eps_root=eps_root)
    options.require_fractions(**betas)
    options.require_flags(nesterov=rule.nesterov)
    if not options.is_concrete(b2) and b2.dtype == jnp.bfloat16:
        warnings.warn(_ROUNDED_B2, stacklevel=2)
    b1, b2, eps = as_fraction(b1), as_fraction(b2), as_eps(eps)
    decay = options.unless_off(weight_decay)

    def hyperparameters(count: Array) -> Hyperparameters:
        corrections = _corrections(rule, b1, b2, count)
        return Hyperparameters(
            learning_rate, b1, b2, 1 - b1, 1 - b2, eps, eps_root, decay, corrections
        )

    shared = options.Options(**keywords)
    gap = _longest_gap(b1, b2)
    rule = replace(rule, tail_parts=_tail_parts(b1, b2, eps, eps_root))
    return Optimizer(name, rule, state_type, hyperparameters, shared, longest_gap=gap)


def _corrections(rule: Adam, b1: Array, b2: Array, count: Array) -> Corrections:
    t = count + 1.0
    mu = b1 / (1 - b1 ** (t + 1)) if rule.nesterov else 1 / (1 - b1**t)
    return Corrections(mu, grad=(1 - b1) / (1 - b1**t), nu=1 / (1 - b2**t))
