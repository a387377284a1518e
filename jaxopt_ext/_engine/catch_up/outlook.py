"""What happens to a row that has no gradient, as the scalars of one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._engine.catch_up import Ledger

HORIZON = 128  # Steps of a tail that are summed one by one; the rest is a geometric series.
_LOG_OF_ZERO = -100.0  # Its exponential is 0 in float32, and 0 times it is not NaN.


class Reach(NamedTuple):
    """How far a tail that begins at some step goes."""

    size: Array
    # For Adam: how much `eps` weighs over that tail, and the number of its first step, from 1.
    eps_scale: Any = None
    start: Any = None


class Tail(NamedTuple):
    ratio: Any  # By which each of its steps shrinks.
    before: Reach  # Beginning with this step,
    after: Reach  # and with the next.
    recent: Array  # The reach that it would have if every step were the largest of late.


class Outlook(NamedTuple):
    """What happens to a row that has no gradient; None for what does not."""

    tail: Tail | None
    missed_decay: Any  # The fraction of its weight that it loses in this step.


class LogDecay(NamedTuple):
    high: Array
    low: Array


class CatchUpScalars(NamedTuple):
    inner: Any
    clock: Array
    tail: Tail | None
    decay_before: LogDecay | None
    decay_after: LogDecay | None


def power(base: ArrayLike, exponent: Array) -> Array:
    """`base ** exponent` for a base in [0, 1], in operations that every kernel backend has."""
    return jnp.exp(exponent * jnp.maximum(jnp.log(base), _LOG_OF_ZERO))


def reach(step_size: Callable[[Array], ArrayLike], ratio: Any, count: Array) -> Array:
    """The sum over k from 1 of `ratio**k * step_size(count + k - 1)`; NaN if it has none."""
    ahead = jnp.arange(HORIZON, dtype=count.dtype)
    counts = jnp.minimum(count, jnp.iinfo(count.dtype).max - HORIZON) + ahead
    terms = power(ratio, ahead + 1.0) * _sizes(step_size, counts)
    return jnp.where(ratio < 1, terms[:-1].sum() + terms[-1] / (1 - ratio), jnp.nan)


def recent_reach(step_size: Callable[[Array], ArrayLike], ratio: Any, count: Array) -> Array:
    behind = 2 ** jnp.arange(HORIZON.bit_length(), dtype=count.dtype)
    return _sizes(step_size, jnp.maximum(count - behind, 0)).max() * ratio / (1 - ratio)


def _sizes(step_size: Callable[[Array], ArrayLike], counts: Array) -> Array:
    sizes = jnp.asarray(jax.vmap(step_size)(counts))
    # Past the end of its run a schedule may be anything. No step is taken there.
    return jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, 0)


def advance(ledger: Ledger, inner: Any, outlook: Outlook) -> tuple[Ledger, CatchUpScalars]:
    """The ledger's own step, and the scalars of `CatchUp` around the `inner` rule's."""
    scalars = CatchUpScalars(inner, ledger.clock, outlook.tail, None, None)
    ledger = ledger._replace(clock=ledger.clock + 1)
    if outlook.missed_decay is None:
        return ledger, scalars
    before = LogDecay(*jnp.asarray(ledger.log_decay))
    after = _decayed(before, outlook.missed_decay)
    scalars = scalars._replace(decay_before=before, decay_after=after)
    return ledger._replace(log_decay=jnp.stack(after)), scalars


def _decayed(so_far: LogDecay, fraction: Array) -> LogDecay:
    # One float would lose steps of 1e-7 once the total is near 1 (Knuth's two-sum).
    high, low = so_far
    log_kept = jnp.maximum(jnp.log1p(-jnp.minimum(fraction, 1.0)), _LOG_OF_ZERO)
    step = log_kept.astype(low.dtype) + low
    total = high + step
    taken = total - high
    return LogDecay(total, (high - (total - taken)) + (step - taken))
