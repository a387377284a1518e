"""Sums bags on the owners of their rows. Each device adds the rows that it has to all the bags."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.joint import jointly
from jaxopt_ext._core.owners import Owners
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange.collectives import on_each_device, packed
from jaxopt_ext._exchange.lookups import Found
from jaxopt_ext._exchange.tables import SplitTable
from jaxopt_ext._kernels.leaf import Bags


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Pooling:
    table: SplitTable
    terms: WeightedRows  # Those of `Bags`, without their source. Every device has them all.
    count: int = field(metadata={"static": True})
    is_jagged: bool = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})


def pool(bags: Bags, owners: Owners, dtype: DTypeLike) -> Found:
    """Returns the sums, split over the owners, whose number must divide that of the bags."""
    table = SplitTable(bags.rows.source, bags.reading, owners, bags.casts)
    terms = replace(bags.rows, source=None)  # type: ignore[arg-type]
    pooling = _Pooling(table, terms, bags.count, bags.is_jagged, jnp.dtype(dtype))
    return jointly(_pool, (owners.mesh, owners.axes), pooling)


def _pool(poolings: list[_Pooling]) -> list[Found]:
    def specs(x: _Pooling) -> _Pooling:
        return replace(jax.tree.map(lambda _: PartitionSpec(), x), table=x.table.specs())

    mesh, tables = poolings[0].table.owners.mesh, [x.table for x in poolings]
    out_specs = [Found.specs(x.owners.spec(x.stored.shape)) for x in tables]
    return on_each_device(mesh, _on_device, poolings, list(map(specs, poolings)), out_specs)


def _on_device(poolings: list[_Pooling]) -> list[Found]:
    owners = poolings[0].table.owners

    def by_receiver(x: _Pooling) -> Array:
        share = x.table.own_sums(x.terms, x.count, x.is_jagged, x.dtype)
        return share.reshape(owners.devices, -1, share.shape[1])

    add_and_split = partial(lax.psum_scatter, axis_name=owners.axes, tiled=True)
    sums = packed(add_and_split, list(map(by_receiver, poolings)))
    return [
        Found(own[0].astype(x.dtype), indexing.first_element(own))
        for own, x in zip(sums, poolings, strict=True)
    ]
