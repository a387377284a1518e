"""Takes the norm of a gradient that is in transit, and tells whether it is finite."""

import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32, narrowed
from jaxopt_ext._core.joint import jointly
from jaxopt_ext._core.owners import MeshAxes
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange import rounds
from jaxopt_ext._exchange.gradients import deliver, over_terms, transit_of
from jaxopt_ext._exchange.rounds import Gradients
from jaxopt_ext._kernels import shortcuts, sums
from jaxopt_ext._kernels.leaf import Bags

# Gives a number for each gradient, from a device's own terms of it and the rows of its table.
Measure = Callable[[list[WeightedRows], list[int]], list[Array]]


def squared_norm(gradient: WeightedRows) -> Array:
    """The gradient must have been through `deliver`."""
    return jointly(_squared_norms, _key(gradient), gradient)


def all_finite(gradient: WeightedRows, dtype: DTypeLike) -> Array:
    """Returns whether all sums are finite in `dtype`."""
    return jointly(
        _all_finite, (_key(gradient), jnp.dtype(dtype)), (gradient, jnp.zeros((), dtype))
    )


def _key(gradient: WeightedRows) -> Hashable:
    owners = transit_of(gradient).owners
    return owners.mesh, owners.axes, _splitting(gradient), at_least_float32(gradient.dtype)


def _splitting(gradient: WeightedRows) -> MeshAxes:
    """Returns the mesh axes along which devices have different parts of the table."""
    owners = transit_of(gradient).owners
    return tuple(name for axes in (owners.axes, *owners.columns) for name in axes)


def _squared_norms(gradients: list[WeightedRows]) -> list[Array]:
    def squares(all_terms: list[WeightedRows], lengths: list[int]) -> list[Array]:
        plains, bags = [], []
        for terms, num_rows in zip(all_terms, lengths, strict=True):
            plains.append(jnp.square(sums.merge(terms, num_rows)[1]).sum())
            bags.append(Bags(terms, num_rows, width=math.prod(terms.shape[1:])))
        return plains if sums.without_kernels.value else shortcuts.squared_norms(plains, bags)

    return list(_summed_over_rows(squares, gradients))


def _all_finite(items: list[tuple[WeightedRows, Array]]) -> list[Array]:
    """Repeats are summed only in the rare step whose terms are so large that a sum can overflow."""
    gradients, dtype = [x for x, _ in items], items[0][1].dtype

    def bounds(all_terms: list[WeightedRows]) -> Array:
        own = jnp.stack([x.bound_of_sums() for x in all_terms])
        return lax.psum(own, _splitting(gradients[0]))

    def count_faults(all_terms: list[WeightedRows], lengths: list[int]) -> list[Array]:
        merged = (indexing.without_padding(*x) for x in map(sums.merge, all_terms, lengths))
        return [(~jnp.isfinite(narrowed(x, dtype))).any().astype(jnp.int32) for x in merged]

    def check_sums() -> Array:
        return _summed_over_rows(count_faults, list(map(deliver, gradients))) == 0

    is_safe = over_terms(bounds, gradients, PartitionSpec()) < jnp.finfo(dtype).max
    return list(lax.cond(is_safe.all(), lambda: is_safe, check_sums))


def _summed_over_rows(measure: Measure, gradients: list[WeightedRows]) -> Array:
    """Returns the sum of `measure` over all devices and rounds, for each gradient."""
    numbered, axes = dict(enumerate(gradients)), _splitting(gradients[0])

    def of_round(given: Gradients) -> Array:
        def on_device(all_terms: list[WeightedRows]) -> Array:
            own = measure(all_terms, [transit_of(x).owners.num_rows for x in given.values()])
            by_number = dict(zip(given, own, strict=True))
            zero = jnp.zeros_like(own[0])
            return lax.psum(
                jnp.stack([by_number.get(i, zero) for i in range(len(gradients))]), axes
            )

        return over_terms(on_device, [*given.values()], jax.P())

    first = of_round({i: rounds.first(x) for i, x in numbered.items()})
    return rounds.later(numbered, lambda total, given: total + of_round(given), first)
