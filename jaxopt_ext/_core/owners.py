"""Which device owns each row of a table that is split by rows. `_exchange/` explains their use."""

import math
from enum import IntEnum
from statistics import NormalDist
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from jaxopt_ext._core.sharding import size_of

MeshAxes = tuple[str, ...]

_SPARE_ROOM = 1.25  # For ids that favour some owners a little, as when the last rows are unused.
_CHANCE_OF_OVERFLOW = 0.05  # In one step on evenly spread ids, among all devices and lookups.


class Owners(NamedTuple):
    """The devices along `axes`, which each hold an equal range of a table's rows, in order."""

    mesh: AbstractMesh  # With automatic axes, so that `auto_axes` does not change the owners.
    axes: MeshAxes
    columns: tuple[MeshAxes, ...]  # The mesh axes that split each further axis of the table.
    num_rows: int
    lookups: int  # The number of lookups in the program, any of which may need another round.

    @property
    def devices(self) -> int:
        return size_of(self.mesh, self.axes)

    @property
    def rows_each(self) -> int:
        return self.num_rows // self.devices

    def of(self, ids: Array) -> Array:
        """Returns the number of the device that owns each id. Padding gets device 0."""
        return jnp.maximum(ids, 0) // self.rows_each

    def spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        """Returns the spec of rows of the table, or of an array with one number for each row."""
        columns = zip(self.columns, shape[1:], strict=False)
        return PartitionSpec(self.axes, *(axes if axes and n != 1 else None for axes, n in columns))

    def most_for_one(self, count: int) -> int:
        """Returns how many distinct ids, among `count`, can have the same owner."""
        return min(count, self.rows_each)

    def room(self, count: int) -> int:
        """Returns how many distinct ids a device with `count` ids sends each owner in a round."""
        mean = count / self.devices
        pairs = self.mesh.size * (self.devices - 1) * self.lookups
        z = -NormalDist().inv_cdf(_CHANCE_OF_OVERFLOW / pairs)
        # The number of ids for one owner is about Poisson. The last term is for its skew.
        rarely_exceeded = mean + z * math.sqrt(mean) + (z**2 - 1) / 6
        return max(1, min(int(max(rarely_exceeded, _SPARE_ROOM * mean)), self.most_for_one(count)))


class Sent(IntEnum):
    """How many terms of a gradient are known to have reached the owners of their rows."""

    NONE = 0
    ALL_THAT_FIT = 1
    ALL = 2


class Transit(NamedTuple):
    """Describes a gradient whose terms are spread over the owners of its table."""

    owners: Owners
    count: int  # type: ignore[assignment]  # How many terms each device had to send at first.
    sent: Sent

    @property
    def room(self) -> int:
        return self.owners.room(self.count)
