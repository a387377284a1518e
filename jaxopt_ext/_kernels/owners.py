"""The shortcut by which each device reads the positions of its own rows of a sharded table.

XLA alone would fetch the rows of the table and of every slot, and so send several times as much.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core import indexing
from jaxopt_ext._core.sharding import axis_names, is_spread, mesh_of, replicate, spec_of
from jaxopt_ext._kernels.leaf import Target
from jaxopt_ext._kernels.shortcut import offer, one_by_one, shortcut
from jaxopt_ext._rules.position import PositionState


def read_by_owners(plain: Array, table: Array, reading: PositionState, ids: Array) -> Array:
    """`plain`, which holds the positions of the rows `ids`, on every device."""
    if not is_spread(table):
        return plain
    return offer(_owners_p, plain, (table, reading, replicate(ids)))


def _run(target: Target, plain: Array, given: tuple[Array, PositionState, Array]) -> Array | None:
    table, reading, ids = given
    mesh = mesh_of(table)
    if mesh.manual_axes or (mesh.auto_axes and mesh.explicit_axes):
        return None
    placement = None if mesh.explicit_axes else target.placement
    spec = placement.spec_for(table.shape) if placement else spec_of(table)
    if not spec or not spec[0] or any(spec[1:]):
        return None
    rows, whole = PartitionSpec(spec[0]), PartitionSpec()
    by_rows: Any = {"entries": whole, "others": dict.fromkeys(reading.others, rows)}
    specs = rows, replace(reading, **by_rows), whole
    on_device = partial(_on_device, axis_names(spec[0]))
    read = jax.shard_map(on_device, in_specs=specs, out_specs=whole, check_vma=False)
    if placement:
        return placement.explicitly(read, specs, table, reading, ids)
    with jax.sharding.use_abstract_mesh(mesh):
        return read(*jax.sharding.reshard((table, reading, ids), specs))


def _on_device(axes: tuple[str, ...], table: Array, reading: PositionState, ids: Array) -> Array:
    # Padding reads row 0, as in `plain`.
    own = jnp.maximum(ids, 0) - lax.axis_index(axes) * len(table)
    others = {name: indexing.take(x, own) for name, x in reading.others.items()}
    rows = replace(reading, others=others).position(indexing.take(table, own))
    is_own = indexing.along_rows((own >= 0) & (own < len(table)), rows)
    return lax.psum(jnp.where(is_own, rows, jnp.zeros_like(rows)), axes)


_owners_p = shortcut("read_by_owners", one_by_one(_run))
