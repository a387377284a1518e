"""A table that is split by rows, and how one device reads its own part of it."""

import math
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.owners import Owners
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import sums, xla
from jaxopt_ext._kernels.leaf import Bags
from jaxopt_ext._rules.catch_up import PositionState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitTable:
    """The methods whose names begin with `own` run inside a `shard_map`, on one device's shard."""

    stored: Array
    reading: PositionState | None  # Brings each row up to date, if the table's rows lag.
    owners: Owners = field(metadata={"static": True})
    # Each row is converted to these dtypes, one after another, as it is read.
    casts: tuple[jnp.dtype, ...] = field(metadata={"static": True})

    @property
    def sent_dtype(self) -> jnp.dtype:
        """The narrowest dtype that holds a row exactly, once it has been cast."""
        dtypes = [self.stored.dtype, *self.casts]
        while len(dtypes) > 1 and dtypes[-1].itemsize > dtypes[-2].itemsize:
            dtypes.pop()
        return dtypes[-1]

    def specs(self) -> "SplitTable":
        specs = jax.tree.map(lambda x: self.owners.spec(x.shape), self)
        return replace(
            specs, reading=specs.reading and replace(specs.reading, entries=PartitionSpec())
        )

    def own_rows(self, ids: Array) -> Array:
        """Returns a row for each of `ids`, which this device owns. Padding gets zeros."""
        each_its_own = jnp.arange(ids.size, dtype=jnp.int32)
        ones = jnp.ones(ids.size, jnp.float32)
        bags = self._bags(each_its_own, ids.ravel(), ones, ids.size, is_jagged=False)
        rows = sums.pooled(_rows(bags).astype(self.sent_dtype), bags)
        return rows.reshape(*ids.shape, *self.stored.shape[1:])

    def own_sums(self, terms: WeightedRows, count: int, is_jagged: bool, dtype: DTypeLike) -> Array:
        """Returns this device's share of the sums of `count` bags, which `terms` describe."""
        ids, weights = terms.factors()
        # Another owner's row counts as zeros here, even if its weight is infinite.
        weights = jnp.where((ids < 0) | self._is_own(ids), weights, 0)
        bags = self._bags(terms.ids, ids, weights, count, is_jagged)
        summed = bags.summed_dtype(dtype)
        rows = _rows(bags).astype(summed) * weights.astype(summed)[:, None]
        if is_jagged:
            plain = sums.add(jnp.zeros((count, bags.width), summed), WeightedRows(terms.ids, rows))
        else:
            plain = rows.reshape(count, -1, bags.width).sum(1)
        return sums.pooled(plain, bags)

    def _is_own(self, ids: Array) -> Array:
        return (ids >= 0) & (self.owners.of(ids) == lax.axis_index(self.owners.axes))

    def _bags(
        self, bag_ids: Array, ids: Array, weights: Array, count: int, is_jagged: bool
    ) -> Bags:
        in_shard = jnp.where(self._is_own(ids), ids % self.owners.rows_each, PADDING)
        rows = WeightedRows(bag_ids, self.stored, in_shard, weights)
        width = math.prod(self.stored.shape[1:])
        return Bags(rows, count, width, is_jagged, self.reading, self.casts)


def _rows(bags: Bags) -> Array:
    ids, _ = bags.rows.factors()
    return indexing.without_padding(ids, xla.rows_of_bags(bags, ids))
