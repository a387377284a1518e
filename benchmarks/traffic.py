"""The bytes that one device sends in a step, read from programs compiled for many of them.

python -m benchmarks.traffic
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import P

import jaxopt_ext as jx
from benchmarks.collectives import usual_bytes

ROWS, WIDTH, BAGS, LENGTH = 2**24, 64, 256, 32  # Bags for each device.
OUT_AND_BACK = (
    2 * BAGS * LENGTH * WIDTH * 4
)  # The bytes of a device's own rows and their gradients.
DEVICES = 8, 64, 256

Encoder = Callable[[jax.Array, jax.Array], jax.Array]


def rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table.at[ids].get(out_sharding=P("devices"))


def bags(table: jax.Array, ids: jax.Array) -> jax.Array:
    return rows(table, ids).sum(1)


def bags_by_hand(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Each device adds its own rows to all the bags, in a `shard_map` of the user's."""

    def own_sums(own_rows: jax.Array, own_bags: jax.Array) -> jax.Array:
        bags = jax.lax.all_gather(own_bags, "devices", tiled=True)
        places = bags - jax.lax.axis_index("devices") * len(own_rows)
        # An id beyond the table lists no row, where a negative one would count from its end.
        places = jnp.where(places < 0, len(own_rows), places)
        own_share = own_rows.at[places].get(mode="fill", fill_value=0).sum(1)
        return jax.lax.psum_scatter(own_share, "devices", tiled=True)

    return jax.shard_map(own_sums, in_specs=P("devices"), out_specs=P("devices"))(table, ids)


def step_of(tx: optax.GradientTransformation, encode: Encoder) -> Callable[..., Any]:
    def step(table: jax.Array, state: Any, ids: jax.Array) -> tuple[Any, Any]:
        grad = jax.grad(lambda table: optax.l2_loss(encode(table, ids) - 1).sum())(table)
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    return step


def compiled_step(devices: int, spec: P, encode: Encoder, library: Any = jx) -> jax.stages.Compiled:
    tx, jit = library.adam(0.1), jx.jit if library is jx else jax.jit
    with jax.set_mesh(jax.make_mesh((devices,), ("devices",), devices=jax.devices()[:devices])):
        table = jax.ShapeDtypeStruct((ROWS, WIDTH), "float32", sharding=spec)
        ids = jax.ShapeDtypeStruct((devices * BAGS, LENGTH), "int32", sharding=P("devices"))
        jitted = jit(step_of(tx, encode), donate_argnums=(0, 1))
        return jitted.lower(table, jax.eval_shape(tx.init, table), ids).compile()


WAYS = {
    "single rows, Optax": (P("devices"), rows, optax),
    "single rows": (P("devices"), rows),
    "bags, Optax": (P("devices"), bags, optax),
    "bags, in a `shard_map` by hand": (P("devices"), bags_by_hand),
    "bags": (P("devices"), bags),
    "bags in a replicated table, Optax": (P(), bags, optax),
    "bags in a replicated table": (P(), bags),
}

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", max(DEVICES))
    print(f"A device's own rows, out and back, are {OUT_AND_BACK / 1e6:.3g} MB.\n")
    print("| MB sent by each device |", " | ".join(f"{n} devices" for n in DEVICES), "|")
    print("|---" * (1 + len(DEVICES)) + "|")
    for name, way in WAYS.items():
        cells = [usual_bytes(compiled_step(n, *way)) / 1e6 for n in DEVICES]
        print(f"| {name} |", " | ".join(f"{x:.3g}" for x in cells), "|", flush=True)
