"""Makes gradients that are in transit to their owners, adds them, and delivers them.

Outside a `shard_map` such a gradient is `WeightedRows` whose arrays are split over the owners.
Inside one, `own_terms` gives a device's own part, and `in_transit` turns that back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core import weighted_rows
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.joint import jointly
from jaxopt_ext._core.owners import Owners, Sent, Transit
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange import parcels
from jaxopt_ext._exchange.collectives import Route, all_gather, all_to_all_with_max, on_each_device
from jaxopt_ext._exchange.parcels import Parcels

R = TypeVar("R")


def transit_of(gradient: WeightedRows) -> Transit:
    assert gradient.transit
    return gradient.transit


def own_terms(gradient: WeightedRows) -> WeightedRows:
    return replace(gradient, split_over=transit_of(gradient).owners.axes).as_local()


def in_transit(
    terms: WeightedRows, transit: Transit, has_strays: Array | None = None
) -> WeightedRows:
    has_strays = has_strays if transit.sent == Sent.ALL_THAT_FIT else None
    part = terms.as_part(transit.owners.axes)
    return replace(part, split_over=(), transit=transit, has_strays=has_strays)


def strays(ids: Array, owners: Owners) -> Array:
    """Returns `ids`, with padding in the place of those that this device owns."""
    return jnp.where(owners.of(ids) == lax.axis_index(owners.axes), PADDING, ids)


def over_terms(
    fn: Callable[[list[WeightedRows]], R], gradients: Sequence[WeightedRows], out_specs: object
) -> R:
    """Calls `fn` on each device, with its own terms of each gradient."""

    def on_device(gradients: list[WeightedRows]) -> R:
        return fn(list(map(own_terms, gradients)))

    transits = list(map(transit_of, gradients))
    in_specs = list(map(WeightedRows.specs_for, transits))
    return on_each_device(transits[0].owners.mesh, on_device, [*gradients], in_specs, out_specs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Slopes:
    ids: Array
    rows: Array
    route: Route = field(metadata={"static": True})

    @property
    def transit(self) -> Transit:
        route = self.route
        count = route.ids_each(self.ids.size) * route.size(route.replicas)
        return Transit(route.owners, count, Sent.NONE)


def of_lookup(ids: Array, rows: Array, route: Route) -> WeightedRows:
    """Returns the gradient with one of `rows` for each of `ids`, which are split as the batch is.

    Devices that own the same rows have to take the same step. So they first share their terms.
    """
    key = route.owners.mesh, route.replicas
    return jointly(_of_lookups, key, _Slopes(ids, rows, route))


def _of_lookups(lookups: list[_Slopes]) -> list[WeightedRows]:
    route, transits = lookups[0].route, [x.transit for x in lookups]

    def share(x: _Slopes) -> WeightedRows:
        rows = x.rows.reshape(x.ids.size, *x.rows.shape[x.ids.ndim :])
        return WeightedRows(x.route.own_share(x.ids.ravel()), x.route.own_share(rows, 0))

    def on_device(lookups: list[_Slopes]) -> list[WeightedRows]:
        terms = all_gather(list(map(share, lookups)), route.replicas)
        return list(map(in_transit, terms, transits))

    in_specs = [replace(x, ids=x.route.ids_spec, rows=x.route.rows_spec) for x in lookups]
    out_specs = list(map(WeightedRows.specs_for, transits))
    return on_each_device(route.owners.mesh, on_device, lookups, in_specs, out_specs)


def of_replicated(terms: WeightedRows, owners: Owners) -> WeightedRows:
    """Lets each device keep the terms of its own rows, if all have all the terms."""
    transit = Transit(owners, 0, Sent.ALL)

    def on_device(terms: WeightedRows) -> WeightedRows:
        ids = jnp.where(strays(terms.ids, owners) >= 0, PADDING, terms.ids)
        return in_transit(replace(terms, ids=ids), transit)

    columns = PartitionSpec(None, *owners.spec(terms.shape)[1:])
    in_specs = replace(jax.tree.map(lambda _: PartitionSpec(), terms), source=columns)
    return on_each_device(owners.mesh, on_device, terms, in_specs, WeightedRows.specs_for(transit))


def total(addends: Sequence[WeightedRows]) -> WeightedRows | None:
    """Adds gradients, of which some are in transit, or returns None if they are split unalike."""
    owners = next(x.transit.owners for x in addends if x.transit)
    if any(x.split_over or (x.transit and x.transit.owners != owners) for x in addends):
        return None
    addends = [x if x.transit else of_replicated(x, owners) for x in addends]
    transits = list(map(transit_of, addends))
    transit = Transit(owners, sum(x.count for x in transits), min(x.sent for x in transits))

    def on_device(addends: list[WeightedRows]) -> WeightedRows:
        flags = jnp.array([x.has_strays for x in addends if x.has_strays is not None], bool)
        terms = weighted_rows.concatenate(list(map(own_terms, addends)))
        return in_transit(terms, transit, flags.any())

    in_specs, out_specs = (
        list(map(WeightedRows.specs_for, transits)),
        WeightedRows.specs_for(transit),
    )
    return on_each_device(owners.mesh, on_device, addends, in_specs, out_specs)


def sum_of_stack(stack: WeightedRows) -> WeightedRows:
    """Adds the gradients that a `scan` has stacked."""
    each, length = transit_of(stack), len(stack.ids)
    transit = each._replace(count=length * each.count)

    def on_device(stack: WeightedRows) -> WeightedRows:
        terms = jax.vmap(own_terms)(stack)
        source_ids, weights = terms.factors()
        firsts = terms.source.shape[1] * jnp.arange(length, dtype=jnp.int32)[:, None]
        terms = terms.with_factors(
            jnp.where(source_ids >= 0, source_ids + firsts, PADDING), weights
        )
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), terms)
        return in_transit(flat, transit, jax.tree.map(jnp.any, stack.has_strays))

    in_specs = jax.tree.map(lambda spec: PartitionSpec(None, *spec), WeightedRows.specs_for(each))
    out_specs = WeightedRows.specs_for(transit)
    return on_each_device(each.owners.mesh, on_device, stack, in_specs, out_specs)


def deliver(gradient: WeightedRows) -> WeightedRows:
    """Returns the same gradient, after one round has taken all terms that fit to their owners."""
    transit = transit_of(gradient)
    if transit.sent != Sent.NONE:
        return gradient
    return jointly(_deliver, (transit.owners.mesh, transit.owners.axes), gradient)


def _deliver(gradients: list[WeightedRows]) -> list[WeightedRows]:
    transits = [_after_delivery(transit_of(x)) for x in gradients]

    def pack(terms: WeightedRows, transit: Transit) -> Parcels:
        owners = transit.owners
        ids = strays(terms.ids, owners)
        ranks = parcels.ranks(ids, owners.of(ids), owners.rows_each, owners.devices)
        return Parcels.of(owners, transit.room, ids, ranks)

    def without(terms: WeightedRows, sent: Parcels) -> WeightedRows:
        return replace(terms, ids=jnp.where(sent.places >= 0, PADDING, terms.ids))

    def on_device(all_terms: list[WeightedRows]) -> list[WeightedRows]:
        sent = list(map(pack, all_terms, transits))
        kept = list(map(without, all_terms, sent))
        is_left = [strays(x.ids, own.owners).max() >= 0 for x, own in zip(kept, sent, strict=True)]
        contents = list(map(Parcels.contents, sent, all_terms))
        arrived, flags = all_to_all_with_max(contents, jnp.stack(is_left), transits[0].owners.axes)
        return list(map(in_transit, map(with_arrivals, kept, arrived), transits, flags))

    return over_terms(on_device, gradients, list(map(WeightedRows.specs_for, transits)))


def _after_delivery(transit: Transit) -> Transit:
    all_fit = transit.room >= transit.owners.most_for_one(transit.count)
    return transit._replace(sent=Sent.ALL if all_fit else Sent.ALL_THAT_FIT)


def with_arrivals(kept: WeightedRows, arrived: tuple[Array, Array]) -> WeightedRows:
    ids, rows = (x.reshape(-1, *x.shape[2:]) for x in arrived)
    return weighted_rows.concatenate([kept, WeightedRows(ids, rows)])
