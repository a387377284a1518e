"""A plain model whose table is split by rows. It can resume on another number of devices.

Each run takes 50 more steps. On one machine:

    JAX_NUM_CPU_DEVICES=2 python -m examples.sharded_table FOLDER
    JAX_NUM_CPU_DEVICES=3 python -m examples.sharded_table FOLDER

For several processes, start each with `FOLDER ADDRESS PROCESSES RANK`, as for `jax.distributed`.
"""

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import P

import jaxopt_ext as jx
from examples.clicks import batches

ROWS, BATCH, STEPS = 120_000, 240, 50  # The number of devices has to divide the rows and the batch.
TX = optax.chain(optax.clip_by_global_norm(1.0), jx.adam(0.03))


def loss_fn(params: dict[str, jax.Array], history: jax.Array, clicked: jax.Array) -> jax.Array:
    logits = params["items"][history].sum(1) @ params["head"]
    return optax.sigmoid_binary_cross_entropy(logits, clicked).mean()


@jx.jit(donate_argnums=(0, 1))
def train_step(params: Any, state: Any, history: jax.Array, clicked: jax.Array) -> tuple:
    loss, grads = jax.value_and_grad(loss_fn)(params, history, clicked)
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def init() -> dict[str, Any]:
    params = {"items": jnp.zeros((ROWS, 16)), "head": jnp.ones(16)}
    return {"params": params, "state": TX.init(params)}


def main(folder: Path) -> float:
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Auto,))
    split, whole = jax.NamedSharding(mesh, P("devices")), jax.NamedSharding(mesh, P())

    def own_part(x: np.ndarray) -> jax.Array:
        """Every process has made the whole batch here, and takes its own part."""
        return jax.make_array_from_callback(x.shape, split, x.__getitem__)

    shardings = jax.tree.map(lambda x: split if x.ndim == 2 else whole, jax.eval_shape(init))
    run = jax.jit(init, out_shardings=shardings)()
    with ocp.CheckpointManager(folder.resolve()) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            run = checkpoints.restore(done, args=ocp.args.StandardRestore(run))
        params, state = run["params"], run["state"]
        for batch in batches(done + STEPS, BATCH)[done:]:
            params, state, loss = train_step(params, state, *map(own_part, batch))
            loss.block_until_ready()
        checkpoints.save(
            done + STEPS, args=ocp.args.StandardSave({"params": params, "state": state})
        )
    return float(loss)


if __name__ == "__main__":
    if sys.argv[2:]:
        address, processes, rank = sys.argv[2], *map(int, sys.argv[3:])
        jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    print(f"Last loss: {main(Path(sys.argv[1])):.6f}")
