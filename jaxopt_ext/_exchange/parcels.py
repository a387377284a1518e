"""Sorts one device's ids into a parcel for each owner. It all runs inside a `shard_map`."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.owners import Owners
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import sums
from jaxopt_ext._kernels.leaf import Bags


def ranks(keys: Array, owner: Array, keys_each: int, devices: int) -> Array:
    """Returns for each key how many distinct keys of the same owner are smaller.

    Owner `i` has the `keys_each` keys from `i * keys_each` on. Keys are compared as unsigned.
    """
    distinct, slots = indexing.distinct(keys.astype(jnp.int32))
    firsts = jnp.arange(devices, dtype=jnp.uint32) * jnp.uint32(keys_each)
    starts = jnp.searchsorted(distinct.astype(jnp.uint32), firsts).astype(jnp.int32)
    return slots - indexing.take(starts, owner)


class Parcels(NamedTuple):
    """What a device sends in one round: `room` places for each owner. Repeats share a place."""

    owners: Owners
    room: int
    places: Array  # For each of the device's ids, its place, or padding if it is not sent now.

    @classmethod
    def of(cls, owners: Owners, room: int, ids: Array, ranks: Array) -> "Parcels":
        """Packs the ids whose rank is from 0 to `room - 1`."""
        fits = (ids >= 0) & (ranks >= 0) & (ranks < room)
        return cls(owners, room, jnp.where(fits, owners.of(ids) * room + ranks, PADDING))

    @property
    def shape(self) -> tuple[int, int]:
        return self.owners.devices, self.room

    def ids(self, ids: Array) -> Array:
        """Returns the id in each place."""
        empty = jnp.full(math.prod(self.shape), PADDING, jnp.int32)
        return indexing.put(empty, self.places, ids).reshape(self.shape)

    def contents(self, terms: WeightedRows) -> tuple[Array, Array]:
        """Returns the id in each place, and the sum of its terms, which has at least 32 bits."""
        count, row_shape = math.prod(self.shape), terms.shape[1:]
        by_place = replace(terms, ids=self.places)
        zeros = jnp.zeros((count, *row_shape), at_least_float32(terms.dtype))
        rows = sums.add(zeros, by_place).reshape(count, -1)
        rows = sums.pooled(rows, Bags(by_place, count, math.prod(row_shape)))
        return self.ids(terms.ids), rows.reshape(*self.shape, *row_shape)
