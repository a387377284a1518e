"""Takes an optimizer's step, or adds to a table, with gradients that may be in transit."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.owners import Sent
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange import rounds
from jaxopt_ext._exchange.collectives import on_each_device
from jaxopt_ext._exchange.gradients import deliver, transit_of
from jaxopt_ext._exchange.rounds import Gradients
from jaxopt_ext._kernels import primitive, sums
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules.formula import Scalars


def can_step(job: Job, scalars: Scalars) -> bool:
    """Returns whether `step` takes gradients in transit for this job."""
    return job.formula.applies and not job.needs_all_ids(scalars)


def step(job: Job, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    """Does as `primitive.step`, and leaves each gradient that is in transit with its owners."""
    leaves = [_delivered(job, scalars, leaf) for leaf in leaves]
    in_transit = {i: leaf.rows for i, leaf in enumerate(leaves) if _is_in_transit(leaf)}

    def first(leaf: Leaf) -> Leaf:
        return (
            replace(leaf, grad=_as_owned(rounds.first(leaf.rows))) if _is_in_transit(leaf) else leaf
        )

    def step_again(before: list[Result], gradients: Gradients) -> list[Result]:
        again = [
            replace(leaves[i], grad=_as_owned(x), param=before[i].out, slots=before[i].slots)
            for i, x in gradients.items()
        ]
        results = dict(zip(gradients, primitive.step(job, scalars, again), strict=True))
        return [results.get(i, x) for i, x in enumerate(before)]

    return rounds.later(
        in_transit, step_again, primitive.step(job, scalars, list(map(first, leaves)))
    )


def when_written(leaf: Leaf, slot: Array) -> Array:
    """Returns an array to wait for in the place of a new slot, so that waiting sends nothing."""
    if not _is_in_transit(leaf):
        return slot
    owners = transit_of(leaf.rows).owners
    specs = owners.spec(slot.shape), PartitionSpec()
    return on_each_device(owners.mesh, indexing.first_element, slot, *specs)


def add(table: Array, gradient: WeightedRows) -> Array:
    """Returns `table + gradient`, as `sums.add` does."""
    leaf = Leaf(gradient, table, {}, None, table.shape)
    return step(sums.job(applies=True), Scalars(None), [leaf])[0].out


def _is_in_transit(leaf: Leaf) -> bool:
    return leaf.ids is not None and leaf.rows.transit is not None


def _delivered(job: Job, scalars: Scalars, leaf: Leaf) -> Leaf:
    """A step on every row cannot be repeated in rounds. It is given the sum of all rounds."""
    if not _is_in_transit(leaf):
        return leaf
    gradient = deliver(leaf.rows)
    if job.skips_rows(scalars, leaf) or transit_of(gradient).sent == Sent.ALL:
        return replace(leaf, grad=gradient)
    assert leaf.param is not None
    zeros = jnp.zeros_like(leaf.param, at_least_float32(gradient.dtype))
    return replace(leaf, grad=add(zeros, gradient))


def _as_owned(gradient: WeightedRows) -> WeightedRows:
    """Tells the backends that each device has all terms of its own rows, and no others."""
    transit = transit_of(gradient)
    assert transit.sent == Sent.ALL
    return replace(gradient, split_over=transit.owners.axes, transit=None)
