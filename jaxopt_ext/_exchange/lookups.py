"""Looks rows up by sending each distinct id to its owner, which sends back the row."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.joint import jointly
from jaxopt_ext._exchange import parcels
from jaxopt_ext._exchange.collectives import (
    Route,
    all_gather,
    all_to_all,
    all_to_all_with_max,
    on_each_device,
)
from jaxopt_ext._exchange.parcels import Parcels
from jaxopt_ext._exchange.tables import SplitTable


class Found(NamedTuple):
    rows: Array
    # A number that is ready when the table has been read, for a later write to wait for. It differs
    # between devices, but is typed as replicated, so that waiting needs no collective.
    when_read: Array

    @classmethod
    def specs(cls, of_rows: Any) -> "Found":
        return cls(of_rows, cast(Array, PartitionSpec()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Lookup:
    table: SplitTable
    ids: Array
    route: Route = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})


def look_up(table: SplitTable, ids: Array, route: Route, dtype: DTypeLike) -> Found:
    """Returns a row for each of `ids`, split as they are. Padding gets zeros."""
    key = route.owners.mesh, route.owners.axes, route.sharing
    return jointly(_look_up, key, _Lookup(table, ids, route, jnp.dtype(dtype)))


def _look_up(lookups: list[_Lookup]) -> list[Found]:
    in_specs = [replace(x, table=x.table.specs(), ids=x.route.ids_spec) for x in lookups]
    out_specs = [Found.specs(x.route.rows_spec) for x in lookups]
    return on_each_device(lookups[0].route.owners.mesh, _on_device, lookups, in_specs, out_specs)


class _Wanted(NamedTuple):
    """The ids that one device wants from one table."""

    table: SplitTable
    ids: Array
    ranks: Array  # The order of each id among the distinct ids for its owner.
    room: int

    @classmethod
    def of(cls, lookup: _Lookup) -> "_Wanted":
        owners, ids = lookup.route.owners, lookup.route.own_share(lookup.ids.ravel())
        ranks = parcels.ranks(ids, owners.of(ids), owners.rows_each, owners.devices)
        return cls(lookup.table, ids, jnp.where(ids >= 0, ranks, -1), owners.room(ids.size))

    @property
    def may_overflow(self) -> bool:
        return self.room < self.table.owners.most_for_one(self.ids.size)

    @property
    def rounds(self) -> Array:
        return self.ranks.max() // self.room + 1

    def parcels(self, round_number: Array | int) -> Parcels:
        ranks = self.ranks - round_number * self.room
        return Parcels.of(self.table.owners, self.room, self.ids, ranks)


def _on_device(lookups: list[_Lookup]) -> list[Found]:
    route, wanted = lookups[0].route, list(map(_Wanted.of, lookups))

    def take_round(number: Array, so_far: list[Array]) -> list[Array]:
        return _round(wanted, number, so_far)[0]

    rows, rounds = _round(wanted, 0, [jnp.zeros((), x.table.sent_dtype) for x in wanted])
    if any(x.may_overflow for x in wanted):
        rows = lax.fori_loop(jnp.int32(1), rounds, take_round, rows)

    def found(lookup: _Lookup, shares: Array, own: Array) -> Found:
        rows = shares[: lookup.ids.size].reshape(*lookup.ids.shape, *shares.shape[1:])
        return Found(rows.astype(lookup.dtype), indexing.first_element(own))

    return list(map(found, lookups, all_gather(rows, route.sharing), rows))


def _round(
    wanted: list[_Wanted], number: Array | int, so_far: list[Array]
) -> tuple[list[Array], Array]:
    """Adds the rows of this round to `so_far`. Also returns how many rounds any device needs."""
    axes, sent = wanted[0].table.owners.axes, [x.parcels(number) for x in wanted]
    questions = [own.ids(x.ids) for own, x in zip(sent, wanted, strict=True)]
    asked, rounds = all_to_all_with_max(
        questions, jnp.stack([x.rounds for x in wanted]).max(), axes
    )
    answers = [x.table.own_rows(ids) for x, ids in zip(wanted, asked, strict=True)]

    def unpacked(own: Parcels, answer: Array, before: Array) -> Array:
        rows = indexing.take(answer.reshape(-1, *answer.shape[2:]), own.places)
        return jnp.where(indexing.along_rows(own.places >= 0, rows), rows, before)

    return list(map(unpacked, sent, all_to_all(answers, axes), so_far)), rounds
