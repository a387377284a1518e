"""Adam's tail: how far a row's momentum moves it in steps without a gradient.

Each such step adds `size * mu / (sqrt(nu) + eps)` to the weight, for the moments that the row
stores. All rows share `size` and `eps`, but both differ from step to step, and `eps` does not
factor out of the sum. So a `Part` holds the sum of the sizes and the `Spread` of `eps`, from which
a row finds the one `eps` that gives it the same sum. That is the only approximation in catching up.
Its error grows with the spread, so a tail whose `eps` varies much is cut into several parts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

TINY = 1e-18  # It stands in for 0 in a divisor. Its square is still a normal float32.
_ROUNDING = 1e-6
_NEAR = 1.5  # The factor by which `eps` may differ from its mean in a part that is not the last.


class Spread(NamedTuple):
    """Of `eps` over some steps, each of which weighs as much as its size."""

    harmonic_mean: Any = 1.0
    mean: Any = 0.0
    variance: Any = 0.0

    def merged(self, weight: Array, other: "Spread", other_weight: Array) -> "Spread":
        total = jnp.abs(weight) + jnp.abs(other_weight)
        share = jnp.abs(other_weight) / jnp.where(total < TINY, 1, total)
        rest, deviation = 1 - share, other.mean - self.mean
        return Spread(
            1 / (rest / self.harmonic_mean + share / other.harmonic_mean),
            rest * self.mean + share * other.mean,
            rest * (self.variance + share * deviation * deviation) + share * other.variance,
        )

    def beside(self, size: Array) -> Array:
        """The one `eps` for which `1 / (size + eps)` is its mean over the steps.

        This is a Padé approximant: exact at a size of 0, and to third order for a large one.
        """
        least = self.harmonic_mean
        excess = jnp.maximum(self.mean - least, 0)
        halfway = self.variance / (excess + jnp.maximum(_ROUNDING * least, TINY))
        halfway = jnp.maximum(halfway, least)
        return least + excess * (1 - halfway / (size + halfway))

    def squared_under_root(self, nu: Array) -> Array:
        """Likewise, the one `eps**2` for which `1 / sqrt(nu + eps**2)` is its mean."""
        least = self.harmonic_mean**2
        excess = jnp.maximum(self.mean**2 + self.variance - least, 0)
        halfway = (
            3 * self.mean**2 * (self.variance / (excess + jnp.maximum(_ROUNDING * least, TINY**2)))
        )
        halfway = jnp.maximum(halfway, least)
        return least + excess * (1 - halfway / (nu + halfway))


class Part(NamedTuple):
    moved: Any = 0.0
    eps: Spread = Spread()

    def including(self, size: Array, eps: Array) -> "Part":
        return Part(self.moved + size, self.eps.merged(self.moved, Spread(eps, eps), size))


def with_step(tail: tuple[Part, ...], size: Array, eps: Array) -> tuple[Part, ...]:
    """The step joins the first part that is empty or has about its `eps`, or else the last."""
    parts = []
    for part in tail[:-1]:
        mean = part.eps.mean
        fits = (mean == 0) | ((eps < _NEAR * mean) & (mean < _NEAR * eps))
        parts.append(part.including(jnp.where(fits, size, 0), eps))
        size = jnp.where(fits, 0, size)
    return *parts, tail[-1].including(size, eps)


def parts_of(entry: Any) -> list[Part]:
    return [x for x in jax.tree.leaves(entry, _is_part) if _is_part(x)]


def with_spreads(entry: Any, spreads: tuple[Spread, ...]) -> Any:
    """One for each of its parts."""
    given = iter(spreads)
    return jax.tree.map(
        lambda x: x._replace(eps=next(given)) if _is_part(x) else x, entry, is_leaf=_is_part
    )


def _is_part(x: Any) -> bool:
    return isinstance(x, Part)
