"""The bytes that cross devices in a step, read from programs compiled for 8 and 64 of them.

python -m benchmarks.traffic
"""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

import jaxopt_ext as jx
from examples.sharded_table import pooled_by_owners

ROWS, WIDTH, BAGS, LENGTH = 2**20, 64, 256, 32  # Bags for each device.
DEVICES = 8, 64

_COLLECTIVES = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"


def collective_bytes(compiled: jax.stages.Compiled) -> int:
    """The size of the results of its collectives, on one device."""
    results = re.findall(rf" = (.*?) (?:{_COLLECTIVES})(?:-start)?\(", compiled.as_text())
    total = 0
    for bits, shape in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", " ".join(results)):
        total += math.prod(int(n) for n in shape.split(",") if n) * int(bits or 8) // 8
    return total


def looked_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table.at[ids].get(out_sharding=jax.P("devices")).sum(1)


def moved(devices: int, spec: jax.P, pool: Callable[..., jax.Array], is_ours: bool) -> int:
    tx = jx.adam(0.1) if is_ours else optax.adam(0.1)

    def step(table: jax.Array, state: Any, ids: jax.Array) -> tuple[Any, Any]:
        grad = jax.grad(lambda table: jnp.tanh(pool(table, ids)).mean())(table)
        return jx.step(tx, grad, state, table)

    mesh = jax.make_mesh((devices,), ("devices",), devices=jax.devices()[:devices])
    with jax.set_mesh(mesh):
        table = jax.ShapeDtypeStruct((ROWS, WIDTH), "float32", sharding=NamedSharding(mesh, spec))
        ids = jax.ShapeDtypeStruct((devices * BAGS, LENGTH), "int32", sharding=jax.P("devices"))
        jitted = (jx.jit if is_ours else jax.jit)(step, donate_argnums=(0, 1))
        return collective_bytes(jitted.lower(table, jax.eval_shape(tx.init, table), ids).compile())


WAYS = {
    "replicated": (jax.P(), looked_up),
    "sharded by rows": (jax.P("devices"), looked_up),
    "sharded by rows, pooled by their owners": (jax.P("devices"), pooled_by_owners),
}

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", max(DEVICES))
    titles = [f"{n} devices: {who}" for n in DEVICES for who in ("Optax", "ours")]
    print("| MB, for a table that is |", " | ".join(titles), "|\n" + "|---" * 5 + "|")
    for name, way in WAYS.items():
        cells = [moved(n, *way, is_ours) / 1e6 for n in DEVICES for is_ours in (False, True)]
        print(f"| {name} |", " | ".join(f"{x:.3g}" for x in cells), "|")
