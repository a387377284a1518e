"""Whole steps on pooled bags, in one table and in a DLRM, against FBGEMM."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks import chart
from benchmarks import ids as shared
from benchmarks.chart import Seconds
from benchmarks.ids import BAG_LENGTH, BAGS, WIDTH, BagBatch, DlrmBatch
from benchmarks.timing import OURS, Jitted, compare, race, report
from benchmarks.torch_peer import fastest_torch, torch_peer
from benchmarks.workloads import megabytes, on_table, through_update

RATE = 0.01
CHART = Path("fbgemm.png")


def summed(table: jax.Array, batch: BagBatch) -> jax.Array:
    return table[batch.ids.reshape(-1, BAG_LENGTH)].sum(1)


def weighted(table: jax.Array, batch: BagBatch) -> jax.Array:
    ids, weights = (x.reshape(-1, BAG_LENGTH) for x in (batch.ids, batch.weights))
    return jnp.einsum("bl,bld->bd", weights, table[ids])


def jagged(table: jax.Array, batch: BagBatch) -> jax.Array:
    return jax.ops.segment_sum(table[batch.ids], batch.owners, len(batch.targets))


def regression(pooling: Callable[..., jax.Array], kind: str, bags: int = BAGS) -> Jitted:
    tx = jx.rowwise_adagrad(RATE)

    def loss(table: jax.Array, batch: BagBatch) -> jax.Array:
        return optax.l2_loss(pooling(table, batch), batch.targets).sum()

    def step(table: jax.Array, state: Any, batch: BagBatch) -> Any:
        return through_update(tx, jax.grad(loss)(table, batch), state, table)

    batches = jax.device_put(shared.bag_batches(kind, bags))
    return on_table(tx, batches, step)


def one_table() -> dict[str, Seconds]:
    steps = {}
    for pooling in summed, weighted, jagged:
        for kind in ("uniform", "Zipf"):
            run = regression(pooling, kind)
            with torch_peer("bags", kind, pooling.__name__) as torch:
                seconds = race({"ours": run} | torch, rounds=15)
            work = f"{pooling.__name__} bags, {kind} ids"
            steps[work] = Seconds(fastest_torch(seconds), seconds["ours"])
            compare(f"{work}: FBGEMM / ours", *steps[work], megabytes(run), at_least=2.5)
    return steps


def growth() -> None:
    runs = {"more": regression(summed, "uniform", 10 * BAGS), "few": regression(summed, "uniform")}
    compare("bags: ten times the ids / once", *race(runs).values(), at_most=12)
    count = BAGS * BAG_LENGTH
    held = runs["few"].temporary_bytes
    allowed = 4 * (BAGS * WIDTH * 4) + 32 * count
    work = "bags: temporaries / (4x the output + 32 bytes an id)"
    report(work, held / allowed, f"{held / 1e6:.1f} MB", at_most=1)


class Dlrm(nn.Module):
    @nn.compact
    def __call__(self, batch: DlrmBatch) -> jax.Array:
        dense = batch.numbers
        for width in shared.DLRM_BOTTOM:
            dense = nn.relu(nn.Dense(width)(dense))
        sizes = zip(shared.CLICK_TABLES, batch.bags, strict=True)
        pooled = [nn.Embed(rows, WIDTH)(ids).sum(1) for rows, ids in sizes]
        features = jnp.concatenate([dense, *pooled], axis=1).reshape(len(dense), -1, WIDTH)
        left, right = np.triu_indices(features.shape[1], 1)
        pairs = jnp.einsum("bid,bjd->bij", features, features)[:, left, right]
        x = jnp.concatenate([dense, pairs], axis=1)
        for width in shared.DLRM_TOP:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(x)[:, 0]


def dlrm_step(tx: Any) -> Callable[..., Any]:
    def loss(params: Any, batch: DlrmBatch) -> jax.Array:
        logits = Dlrm().apply({"params": params}, batch)
        return optax.sigmoid_binary_cross_entropy(logits, batch.clicked).mean()

    def step(params: Any, state: Any, batch: DlrmBatch) -> Any:
        return through_update(tx, jax.grad(loss)(params, batch), state, params)

    return step


def dlrm() -> Seconds:
    batches = jax.device_put(shared.dlrm_batches())
    params = jax.jit(Dlrm().init)(jax.random.key(0), batches[0])["params"]
    labels = {name: name.split("_")[0] for name in params}
    ours = optax.partition({"Embed": jx.rowwise_adagrad(RATE), "Dense": jx.adagrad(RATE)}, labels)
    plain, shapes = optax.adagrad(RATE), jax.eval_shape(lambda: params)

    run = Jitted(dlrm_step(ours), (params, ours.init(params)), batches)
    with torch_peer("DLRM") as torch:
        seconds = race({"ours": run} | torch, rounds=15)
    step = Seconds(fastest_torch(seconds), seconds["ours"])
    compare("DLRM: PyTorch with FBGEMM / ours", *step, megabytes(run), at_least=1.2)

    def compile_seconds(tx: Any, jit: Callable[..., Any]) -> float:
        jax.clear_caches()
        carry = shapes, jax.eval_shape(tx.init, shapes)
        return Jitted(dlrm_step(tx), carry, batches, jit).compile_seconds

    pairs = [(compile_seconds(ours, OURS), compile_seconds(plain, jax.jit)) for _ in range(3)]
    medians = map(statistics.median, zip(*pairs, strict=True))
    compare("DLRM, to trace and compile: ours / Optax", *medians, at_most=1)
    return step


def main() -> None:
    steps = one_table()
    growth()
    steps["a DLRM of 26 tables"] = dlrm()
    if all(step.fbgemm for step in steps.values()):
        chart.draw(steps, CHART)
