"""Hands a gradient to its owners a few rows at a time, each row with all of its terms.

If `deliver` has left no term behind, the first round has the whole gradient. Otherwise it has
nothing, and a loop goes through the rows of each owner in the order of their *keys*. In each round,
every device finds for each owner the first key that does not fit in its parcel. The least of those,
over all devices, is that owner's *limit*, and the round takes the rows from the last limit to this.

A key is a hash of the id. In the order of the ids themselves, devices that have separate ranges of
them, as in a sorted batch, would take turns, where they can all send at once.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core import indexing
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.owners import Owners, Sent, Transit
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange import parcels
from jaxopt_ext._exchange.collectives import all_to_all, on_each_device
from jaxopt_ext._exchange.gradients import (
    in_transit,
    own_terms,
    strays,
    transit_of,
    with_arrivals,
)
from jaxopt_ext._exchange.parcels import Parcels
from jaxopt_ext._kernels.leaf import group_by

T = TypeVar("T")

# Gradients by any numbers of the caller's. Those of a round are in transit, with all terms sent.
Gradients = dict[int, WeightedRows]

_END = np.uint32(2**32 - 1)  # It is above every key, and is also the key of padding.
_GOLDEN_RATIO = 0.6180339887  # Its multiples spread evenly, whatever range they are taken from.


def first(gradient: WeightedRows) -> WeightedRows:
    """Returns the first round of a gradient that has been through `deliver`."""
    ids, has_strays = gradient.ids, gradient.has_strays
    ids = ids if has_strays is None else jnp.where(has_strays, PADDING, ids)
    return replace(gradient, ids=ids, transit=_all_sent(transit_of(gradient)), has_strays=None)


def later(gradients: Gradients, use: Callable[[T, Gradients], T], carry: T) -> T:
    """Calls `use` on its last result and on each further round, of the gradients that have any."""
    unsure = [i for i, x in gradients.items() if x.has_strays is not None]
    for group in group_by(lambda i: transit_of(gradients[i]).owners.axes, unsure):
        carry = _loop({i: gradients[i] for i in group}, use, carry)
    return carry


def _loop(gradients: Gradients, use: Callable[[T, Gradients], T], carry: T) -> T:
    def advance(state: tuple[Array, T]) -> tuple[Array, T]:
        limits, terms = _next_round([*gradients.values()], state[0])
        return limits, use(state[1], dict(zip(gradients, terms, strict=True)))

    def first_limits(x: WeightedRows) -> Array:
        assert x.has_strays is not None
        return jnp.where(x.has_strays, jnp.zeros(transit_of(x).owners.devices, jnp.uint32), _END)

    start = jnp.stack(list(map(first_limits, gradients.values()))), carry
    return lax.while_loop(lambda state: (state[0] < _END).any(), advance, start)[1]


def _all_sent(transit: Transit) -> Transit:
    return transit._replace(sent=Sent.ALL)


class _Queue(NamedTuple):
    """One device's terms of one gradient, in the order in which the rounds take them."""

    terms: WeightedRows
    transit: Transit
    keys: Array  # `_END` for the terms that an earlier round has taken.
    is_stray: Array
    ranks: Array

    @classmethod
    def of(cls, gradient: WeightedRows, last_limits: Array) -> "_Queue":
        terms, transit = own_terms(gradient), transit_of(gradient)
        owners, owner = transit.owners, transit.owners.of(terms.ids)
        keys = _keys(terms.ids, owners)
        keys = jnp.where((terms.ids >= 0) & (keys >= indexing.take(last_limits, owner)), keys, _END)
        is_stray = (strays(terms.ids, owners) >= 0) & (keys < _END)
        ranks = parcels.ranks(
            jnp.where(is_stray, keys, _END), owner, _keys_each(owners), owners.devices
        )
        return cls(terms, transit, keys, is_stray, ranks)

    def own_limits(self) -> Array:
        owners = self.transit.owners
        left_out = jnp.where(self.is_stray & (self.ranks >= self.transit.room), self.keys, _END)
        return jnp.full(owners.devices, _END).at[owners.of(self.terms.ids)].min(left_out)

    def below(self, limits: Array) -> tuple[WeightedRows, Parcels]:
        """Returns the terms of this round that the device owns, and the parcels for the others."""
        owners, ids = self.transit.owners, self.terms.ids
        ids = jnp.where(self.keys < indexing.take(limits, owners.of(ids)), ids, PADDING)
        kept = replace(self.terms, ids=jnp.where(self.is_stray, PADDING, ids))
        return kept, Parcels.of(owners, self.transit.room, strays(ids, owners), self.ranks)


def _next_round(gradients: list[WeightedRows], limits: Array) -> tuple[Array, list[WeightedRows]]:
    """Takes the limits `[gradients, owners]` of the last round. Returns the next, and its terms."""
    transits = [_all_sent(transit_of(x)) for x in gradients]
    owners = transits[0].owners

    def on_device(given: tuple[list[WeightedRows], Array]) -> tuple[Array, list[WeightedRows]]:
        queues = list(map(_Queue.of, *given))
        limits = lax.pmin(jnp.stack([x.own_limits() for x in queues]), owners.axes)
        kept, sent = zip(*map(_Queue.below, queues, limits), strict=True)
        arrived = all_to_all(
            list(map(Parcels.contents, sent, (x.terms for x in queues))), owners.axes
        )
        return limits, list(map(in_transit, map(with_arrivals, kept, arrived), transits))

    in_specs = [WeightedRows.specs_for(transit_of(x)) for x in gradients], PartitionSpec()
    out_specs = PartitionSpec(), list(map(WeightedRows.specs_for, transits))
    return on_each_device(owners.mesh, on_device, (gradients, limits), in_specs, out_specs)


def _keys_each(owners: Owners) -> int:
    return 1 << (owners.rows_each - 1).bit_length()


def _keys(ids: Array, owners: Owners) -> Array:
    """Shuffles the ids of each owner. An odd factor permutes the numbers below a power of two."""
    size = _keys_each(owners)
    factor = np.uint32(int(_GOLDEN_RATIO * size) | 1)
    in_shard = (ids % owners.rows_each).astype(jnp.uint32)
    return owners.of(ids).astype(jnp.uint32) * np.uint32(size) + in_shard * factor % np.uint32(size)
