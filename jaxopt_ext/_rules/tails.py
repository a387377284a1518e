"""Adam's tail: how far a row's momentum moves it in idle steps. This is the one approximation.

A step is *idle* for a row that has no gradient in it, and an *entry* is the few numbers that sum up
a run of such steps for all rows. `catch_up.py` explains both.

Let `mu` and `nu` be the moments that a row stores. After `k` idle steps they have become
`b1**k * mu` and `b2**k * nu`. With the bias corrections `c1` and `c2`, the k-th idle step adds

    -rate * c1 * b1**k * mu / (sqrt(c2 * b2**k * nu) + eps)  =  size_k * mu / (sqrt(nu) + eps_k)

to the weight, where `size_k` and `eps_k` are `-rate * c1 * b1**k` and `eps`, each divided by
`sqrt(c2 * b2**k)`. All rows share these two. If `eps_k` were constant, the sum of the sizes would
be all that an entry needs. But it changes from step to step, and does not factor out of the sum.

So for `s = sqrt(nu)` we look for the one effective `eps(s)` that gives the same sum:

    sum of size_k / (s + eps_k)  =  (sum of size_k) / (s + eps(s))

Weigh each `eps_k` by its size. At `s = 0`, `eps(s)` is their harmonic mean. For a large `s` it
tends to `mean - variance / s`. The simplest rational function with both limits (a Padé approximant)
is

    eps(s) = harmonic_mean + excess * s / (s + variance / excess),   excess = mean - harmonic_mean

The code does not let `variance / excess` fall below the harmonic mean.

A `Spread` holds these three statistics, and a `Part` holds one with the sum of the sizes. The error
grows with the spread, so a tail whose `eps_k` vary much is split into several parts.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

TINY = 1e-18  # It stands in for 0 in a divisor. Its square is still a normal float32.
_ROUNDING = 1e-6  # An excess below this share of the harmonic mean may be only rounding.
_NEAR = 1.5  # The factor by which `eps` may differ from its mean in a part that is not the last.


class Spread(NamedTuple):
    """Statistics of `eps` over some steps, each of which is weighted by its size."""

    harmonic_mean: chex.Numeric = 1.0
    mean: chex.Numeric = 0.0
    variance: chex.Numeric = 0.0

    def merged(self, weight: Array, other: "Spread", other_weight: Array) -> "Spread":
        """Returns the statistics of both sets of steps, whose total sizes are the two weights."""
        total = jnp.abs(weight) + jnp.abs(other_weight)
        share = jnp.abs(other_weight) / jnp.where(total < TINY, 1, total)
        rest, deviation = 1 - share, other.mean - self.mean
        return Spread(
            1 / (rest / self.harmonic_mean + share / other.harmonic_mean),
            rest * self.mean + share * other.mean,
            rest * (self.variance + share * deviation * deviation) + share * other.variance,
        )

    def effective_eps(self, root_nu: Array) -> Array:
        """Returns the `eps` for which `1 / (root_nu + eps)` equals its mean over the steps."""
        least = self.harmonic_mean
        excess = jnp.maximum(self.mean - least, 0)
        halfway = self.variance / (excess + jnp.maximum(_ROUNDING * least, TINY))
        halfway = jnp.maximum(halfway, least)
        return least + excess * (1 - halfway / (root_nu + halfway))

    def effective_eps_squared(self, nu: Array) -> Array:
        """Returns the `eps**2` for which `1 / sqrt(nu + eps**2)` equals its mean over the steps.

        Adam needs this for `eps_root`, which is added inside the square root.
        """
        least = self.harmonic_mean**2
        excess = jnp.maximum(self.mean**2 + self.variance - least, 0)
        halfway = (
            3 * self.mean**2 * (self.variance / (excess + jnp.maximum(_ROUNDING * least, TINY**2)))
        )
        halfway = jnp.maximum(halfway, least)
        return least + excess * (1 - halfway / (nu + halfway))


class Part(NamedTuple):
    """Some steps of a tail: the sum of their sizes, and the statistics of their `eps`."""

    moved: chex.Numeric = 0.0
    eps: Spread = Spread()

    def including(self, size: Array, eps: Array) -> "Part":
        return Part(self.moved + size, self.eps.merged(self.moved, Spread(eps, eps), size))


def add_step(tail: tuple[Part, ...], size: Array, eps: Array) -> tuple[Part, ...]:
    """Adds a step to the first part that is empty or has a similar `eps`, or else to the last."""
    parts = []
    for part in tail[:-1]:
        mean = part.eps.mean
        fits = (mean == 0) | ((eps < _NEAR * mean) & (mean < _NEAR * eps))
        parts.append(part.including(jnp.where(fits, size, 0), eps))
        size = jnp.where(fits, 0, size)
    return *parts, tail[-1].including(size, eps)


def parts_of(entry: chex.ArrayTree) -> list[Part]:
    return [x for x in jax.tree.leaves(entry, _is_part) if _is_part(x)]


def with_spreads(entry: chex.ArrayTree, spreads: tuple[Spread, ...]) -> chex.ArrayTree:
    """Returns `entry` with the statistics of its parts replaced by `spreads`, in order."""
    given = iter(spreads)
    return jax.tree.map(
        lambda x: x._replace(eps=next(given)) if _is_part(x) else x, entry, is_leaf=_is_part
    )


def _is_part(x: object) -> bool:
    return isinstance(x, Part)
