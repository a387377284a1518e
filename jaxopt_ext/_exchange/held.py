"""Keeps the gradients of `jx.multi_steps` on the devices that have them, until a step needs them.

The held ids `[turns, room, 1]` are split along their second axis. The rows are interleaved, as
`[room * turns, ...]`, and are split along their first.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core import indexing
from jaxopt_ext._core.owners import Owners, Sent, Transit
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._exchange.collectives import on_each_device
from jaxopt_ext._exchange.gradients import in_transit, own_terms, transit_of

Held = tuple[Array, Array]  # The ids and the rows.


def stored(held: Held, turn: Array, gradient: WeightedRows) -> Held:
    """Overwrites the ids and rows of that turn. It sends nothing."""
    transit = transit_of(gradient)

    def on_device(given: tuple[Held, Array, WeightedRows]) -> Held:
        (held_ids, held_rows), turn, gradient = given
        terms = own_terms(gradient)
        spare = held_ids.shape[1] - terms.ids.size
        ids = jnp.pad(terms.ids, (0, spare), constant_values=indexing.PADDING)
        rows = indexing.without_padding(terms.ids, terms.expanded()).astype(held_rows.dtype)
        by_turn = held_rows.reshape(held_ids.shape[1], len(held_ids), *held_rows.shape[1:])
        return (
            lax.dynamic_update_index_in_dim(held_ids, ids[:, None], turn, 0),
            lax.dynamic_update_index_in_dim(by_turn, rows, turn, 1).reshape(held_rows.shape),
        )

    specs = _specs(transit.owners, held)
    in_specs = specs, PartitionSpec(), WeightedRows.specs_for(transit)
    return on_each_device(transit.owners.mesh, on_device, (held, turn, gradient), in_specs, specs)


def total(held: Held, owners: Owners) -> WeightedRows:
    """Returns the sum of all turns, as a gradient in transit."""
    transit = Transit(owners, held[0].size // owners.devices, Sent.NONE)

    def on_device(held: Held) -> WeightedRows:
        return in_transit(WeightedRows(held[0].swapaxes(0, 1).reshape(-1), held[1]), transit)

    out_specs = WeightedRows.specs_for(transit)
    return on_each_device(owners.mesh, on_device, held, _specs(owners, held), out_specs)


def _specs(owners: Owners, held: Held) -> tuple[PartitionSpec, ...]:
    return PartitionSpec(None, owners.axes), owners.spec(held[1].shape)
