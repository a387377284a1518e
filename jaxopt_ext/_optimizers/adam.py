"""Adam (Kingma and Ba, 2015), with decoupled weight decay, or with one second moment a row.

A step is *idle* for a row that has no gradient in it. The row's *tail* is how far its momentum
moves it in such steps, and `_rules/tails.py` approximates that in one or more *parts*. The history
(`_rules/history.py`) keeps a *record* of the steps since each earlier one. It *freezes* a record,
and so cuts off its tail, after at least one *block* of `history.BLOCK` steps.
"""

import functools
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, Unpack

import chex
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._engine import options
from jaxopt_ext._engine.optimizer import Optimizer, with_decoupled_decay
from jaxopt_ext._engine.options import Keywords, Options, is_concrete, is_off, unless_off
from jaxopt_ext._engine.state import fit_shardings
from jaxopt_ext._engine.walk import Mask
from jaxopt_ext._rules import history, tails
from jaxopt_ext._rules.formula import as_float, as_fraction
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, root, row_mean, with_decay

_TAIL_LEFT = 1e-4  # The share of a tail that may still be left when its record is frozen.
_LEAST_NU_KEPT = 1e-28  # We divide by the share of `nu` that is kept, which is 0 if `b2` is.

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

    def __new__(cls, *args: chex.ArrayTree, **kwargs: chex.ArrayTree) -> Self:
        return fit_shardings(super().__new__(cls, *args, **kwargs), "nu")


class Corrections(NamedTuple):
    """The factors that correct the bias of the moments, which start at zero."""

    mu: Array
    grad: Array  # Nesterov's share of the gradient.
    nu: Array


class Hyperparameters(NamedTuple):
    learning_rate: chex.Numeric
    b1: chex.Numeric
    b2: chex.Numeric
    one_minus_b1: chex.Numeric
    one_minus_b2: chex.Numeric
    eps: chex.Numeric
    eps_root: chex.Numeric
    weight_decay: chex.Numeric | None
    corrections: Corrections


class Entry(NamedTuple):
    """What some idle steps do to a row. `_rules/tails.py` derives it."""

    nu_kept: chex.Numeric  # The steps multiply `nu` by this.
    mu_kept: chex.Numeric = None
    tail: tuple[tails.Part, ...] = ()
    root_share: chex.Numeric = None  # The share of `_whole_eps` that comes from `eps_root`.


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
        else:
            size = root(moments["nu"]) * jnp.sqrt(h.corrections.nu)
        direction = mu_hat / (size + h.eps)
        return -h.learning_rate * direction, moments

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim)) if self.rowwise else ()

    @property
    def empty_entry(self) -> Entry:
        if self.mu is None:
            return Entry(nu_kept=1.0)
        tail = (tails.Part(),) * self.tail_parts
        return Entry(1.0, 1.0, tail, root_share=0.0 if self.has_eps_root else None)

    @property
    def moves_idle_rows(self) -> bool:
        return self.mu is not None

    def decays_only_listed_rows(self, h: Hyperparameters) -> bool:
        return h.weight_decay is not None

    def add_idle_step(self, h: Hyperparameters, scale: chex.Numeric, entry: Entry) -> Entry:
        entry = entry._replace(nu_kept=h.b2 * entry.nu_kept)
        if self.mu is None:
            return entry
        mu_kept = h.b1 * entry.mu_kept
        per_root = lax.rsqrt(jnp.maximum(entry.nu_kept * h.corrections.nu, _LEAST_NU_KEPT))
        size = -scale * h.learning_rate * h.corrections.mu * mu_kept * per_root
        return entry._replace(
            mu_kept=mu_kept,
            tail=tails.add_step(entry.tail, size, _whole_eps(h) * per_root),
            root_share=root(h.eps_root) / _whole_eps(h) if self.has_eps_root else None,
        )

    def compose(self, first: Entry, later: Entry) -> Entry:
        mu_kept = None if self.mu is None else first.mu_kept * later.mu_kept
        return first._replace(nu_kept=first.nu_kept * later.nu_kept, mu_kept=mu_kept)

    def catch_up(self, entry: Entry, param: Array, slots: Slots) -> tuple[chex.Numeric, Slots]:
        moments = {"nu": entry.nu_kept * slots["nu"]}
        if self.mu is None:
            return 0, moments
        size = root(slots["nu"])

        def movement(part: tails.Part) -> Array:
            eps = part.eps.effective_eps(size)
            divisor = size + eps
            if self.has_eps_root:
                inside = entry.root_share**2 * part.eps.effective_eps_squared(slots["nu"])
                divisor = root(slots["nu"] + inside) + (1 - entry.root_share) * eps
            return part.moved * slots["mu"] / divisor

        moved = functools.reduce(jnp.add, map(movement, entry.tail))
        return moved, moments | {"mu": entry.mu_kept * slots["mu"]}


def _whole_eps(h: Hyperparameters) -> Array:
    """Returns what the step divides by where `nu` is 0."""
    return jnp.maximum(h.eps + root(h.eps_root), tails.TINY)


def _tail_parts(b1: ArrayLike, b2: ArrayLike, *epsilons: optax.ScalarOrSchedule) -> int:
    """Chooses the number of parts of a tail.

    One is enough if `eps` is fixed, and a tail ends before `nu` and its correction change much.
    """
    if any(map(callable, epsilons)) or not all(map(is_concrete, (b1, b2, *epsilons))):
        return 3
    is_short = np.all(np.asarray(b1, float) <= np.minimum(0.901, np.asarray(b2, float) ** 8))
    return 1 if is_short else 3


def _longest_gap(b1: chex.Numeric, b2: chex.Numeric) -> int | Array:
    """Returns the most idle steps for which the closed form holds. All rows must then catch up.

    The steps of a tail shrink by `b1 / sqrt(b2)` each. If it has not died away within a block of
    the history, its record must not be frozen. And as `nu` decays, the `eps_k` of `tails.py` grow.
    With `b1 <= b2**2` the tail ends before that matters. Otherwise we let them grow by at most √e.
    """
    is_static = is_concrete(b1) and is_concrete(b2)
    xp: Any = np if is_static else jnp
    b1, b2 = (np.asarray(x, float) if is_static else lax.stop_gradient(x) for x in (b1, b2))
    ends_in_time = b1 <= xp.sqrt(b2) * _TAIL_LEFT ** (1 / history.BLOCK)
    by_tail = xp.where(ends_in_time, history.LONGEST, history.RECENT)
    fading = xp.clip(-xp.log(xp.maximum(b2, tails.TINY)), 1 / history.RECENT, 1)
    gap = xp.where(b1 <= b2 * b2, by_tail, xp.floor(1 / fading)).min()
    return int(gap) if is_static else gap.astype(jnp.uint32)


@options.constructor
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
    **keywords: Unpack[Keywords],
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
            the rows that a step looks up.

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
    given = _Arguments(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov, weight_decay)
    return _adam("adam", AdamState, given, keywords).transformation()


@options.constructor
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: optax.ScalarOrSchedule = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: bool = False,
    **keywords: Unpack[Keywords],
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
    given = _Arguments(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov, weight_decay=None)
    plain = _adam("adamw", AdamWState, given, keywords)
    return with_decoupled_decay(plain, weight_decay, mask).transformation()


@options.constructor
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
    **keywords: Unpack[Keywords],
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
    given = _Arguments(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov, weight_decay)
    return _adam("rowwise_adam", RowwiseAdamState, given, keywords, rowwise=True).transformation()


class _Arguments(NamedTuple):
    learning_rate: optax.ScalarOrSchedule
    b1: ArrayLike
    b2: chex.Numeric
    eps: optax.ScalarOrSchedule
    eps_root: ArrayLike
    mu_dtype: DTypeLike | None
    nesterov: bool
    weight_decay: optax.ScalarOrSchedule | None


def _adam(
    name: str, state_type: type, given: _Arguments, keywords: Keywords, rowwise: bool = False
) -> Optimizer:
    if not is_concrete(given.b2) and given.b2.dtype == jnp.bfloat16:
        warnings.warn(_ROUNDED_B2, stacklevel=2)
    b1, b2, eps, eps_root = as_fraction(given.b1), as_fraction(given.b2), given.eps, given.eps_root
    if getattr(eps, "dtype", None) == jnp.float16:  # It rounds 1e-8 to 0, which would give 0 / 0.
        eps = jnp.maximum(as_float(eps), 1e-8)

    def hyperparameters(count: Array) -> Hyperparameters:
        t = count + 1.0
        mu = b1 / (1 - b1 ** (t + 1)) if given.nesterov else 1 / (1 - b1**t)
        corrections = Corrections(mu, grad=(1 - b1) / (1 - b1**t), nu=1 / (1 - b2**t))
        rate, decay = given.learning_rate, unless_off(given.weight_decay)
        return Hyperparameters(rate, b1, b2, 1 - b1, 1 - b2, eps, eps_root, decay, corrections)

    mu = Slot(dtype=options.float_dtype("mu_dtype", given.mu_dtype))
    parts = _tail_parts(b1, b2, eps, eps_root)
    rule = Adam(
        None if is_off(given.b1) else mu, given.nesterov, not is_off(eps_root), rowwise, parts
    )
    shared, gap = Options(**keywords), _longest_gap(b1, b2)
    return Optimizer(name, rule, state_type, hyperparameters, shared, longest_gap=gap)
