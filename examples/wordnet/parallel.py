"""The WordNet example, with each batch split between workers.

JAX_NUM_CPU_DEVICES=2 python -m examples.wordnet.parallel devices
mpiexec -n 2 python -m mpi4py -m examples.wordnet.parallel mpi
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType
from tqdm import tqdm

import jaxopt_ext as jx
from examples.wordnet import data, model


def across_devices(tx: optax.GradientTransformation) -> Callable[..., Any]:
    mesh = jax.make_mesh((jax.device_count(),), ("workers",), axis_types=(AxisType.Auto,))
    whole, split = jax.P(), jax.P("workers")

    @jx.jit(donate_argnums=(0, 1))
    @jax.shard_map(mesh=mesh, in_specs=(whole, whole, (split, whole)), out_specs=whole)
    def step(params: model.Params, state: Any, batch: Any) -> Any:
        own = jax.lax.pcast(params, "workers", to="varying")  # Keeps each gradient local.
        loss, grads = jx.all_mean(jax.value_and_grad(model.loss)(own, batch), "workers")
        return *jx.step(tx, grads, state, params), loss

    return step


def through_the_host(tx: optax.GradientTransformation, comm: Any) -> Callable[..., Any]:
    workers = jx.HostAggregator(comm)
    gradient = jx.jit(jx.value_and_grad(model.loss))
    apply = jx.jit(
        lambda params, state, grads: jx.step(tx, grads, state, params), donate_argnums=(0, 1)
    )

    def step(params: model.Params, state: Any, batch: Any) -> Any:
        links = np.array_split(batch[0], comm.size)[comm.rank]
        loss, grads = workers.aggregate(gradient(params, (links, batch[1])), num_samples=len(links))
        return *apply(params, state, grads), loss

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("route", choices=["devices", "mpi"])
    parser.add_argument("--epochs", type=float, default=4)
    args = parser.parse_args()

    graph = data.load()
    batches = data.batches(graph, 512, args.epochs, seed=0)
    tx = jx.adam(optax.linear_schedule(0.03, 0, len(batches[0])))
    if args.route == "mpi":
        from mpi4py.MPI import COMM_WORLD

        step, workers, first = (
            through_the_host(tx, COMM_WORLD),
            COMM_WORLD.size,
            COMM_WORLD.rank == 0,
        )
    else:
        step, workers, first = across_devices(tx), jax.device_count(), True

    params = model.init(graph, seed=0)
    state = tx.init(params)
    for batch in tqdm(list(zip(*batches, strict=True)), disable=not first, mininterval=1):
        params, state, loss = jax.block_until_ready(step(params, state, batch))
    if first:
        quality = np.mean(1 / model.ranks(jax.device_get(params), graph, graph.test))
        print(f"{workers} workers: last loss {loss:.4f}, held-out MRR {quality:.3f}")


if __name__ == "__main__":
    main()
