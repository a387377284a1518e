"""A table that is split by rows, of which each device pools the ids that it owns.

Only ids and `[batch, width]` cross between devices. On one machine:

    JAX_NUM_CPU_DEVICES=4 python -m examples.sharded_table

For several processes, start each with `ADDRESS PROCESSES RANK`, as for `jax.distributed`.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxopt_ext as jx
from examples.clicks import ITEMS, batches

TX = optax.chain(optax.clip_by_global_norm(1.0), jx.adam(0.03))


def own_sums(own_rows: jax.Array, own_bags: jax.Array) -> jax.Array:
    """On each device: it adds its own rows to all the bags, and gets the sums of its own."""
    bags = jax.lax.all_gather(own_bags, "devices", tiled=True)
    places = bags - jax.lax.axis_index("devices") * len(own_rows)
    # An id beyond the table lists no row, where a negative one would count from its end.
    places = jnp.where(places < 0, len(own_rows), places)
    own_share = own_rows.at[places].get(mode="fill", fill_value=0).sum(1)
    return jax.lax.psum_scatter(own_share, "devices", tiled=True)


def pooled_by_owners(table: jax.Array, bags: jax.Array) -> jax.Array:
    return jax.shard_map(own_sums, in_specs=P("devices"), out_specs=P("devices"))(table, bags)


def loss_fn(params: dict[str, jax.Array], history: jax.Array, clicked: jax.Array) -> jax.Array:
    logits = pooled_by_owners(params["items"], history) @ params["head"]
    return optax.sigmoid_binary_cross_entropy(logits, clicked).mean()


@jx.jit(donate_argnums=(0, 1))
def train_step(params: Any, state: Any, history: jax.Array, clicked: jax.Array) -> tuple:
    loss, grads = jax.value_and_grad(loss_fn)(params, history, clicked)
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


@jax.jit
def init() -> tuple[Any, Any]:
    params = {"items": jnp.zeros((ITEMS, 16), out_sharding=P("devices")), "head": jnp.ones(16)}
    return params, TX.init(params)


def main() -> float:
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))

    def spread(x: np.ndarray) -> jax.Array:
        """Every process has made the whole batch here, and takes its own part."""
        sharding = jax.NamedSharding(mesh, P("devices"))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    with jax.set_mesh(mesh):
        params, state = init()
        for batch in batches(steps=100):
            params, state, loss = train_step(params, state, *map(spread, batch))
            loss.block_until_ready()
    return float(loss)


if __name__ == "__main__":
    if sys.argv[1:]:
        address, processes, rank = sys.argv[1], *map(int, sys.argv[2:])
        jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    print(f"Last loss: {main():.6f}")
