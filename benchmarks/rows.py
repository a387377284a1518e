"""Row-sparse steps on a 1M x 64 table with 8,192 ids, against Optax, PyTorch and FBGEMM."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_ext as jx
from benchmarks.ids import IDS, ROWS, WIDTH
from benchmarks.timing import Jitted, compare, race, report
from benchmarks.torch_peer import fastest_torch, torch_peer
from benchmarks.workloads import gradients, megabytes, on_rows, on_scattered, on_table

RATE = 0.01


def plain_lazy_adam(table: jax.Array, state: Any, batch: Any) -> tuple[jax.Array, Any]:
    """What a user of plain JAX would write. `state` is that of `optax.scale_by_adam`."""
    ids, slots = jnp.unique(batch[0], return_inverse=True, size=IDS, fill_value=ROWS)
    grad = jax.ops.segment_sum(batch[1], slots, IDS)
    count = state.count + 1
    mu = 0.9 * state.mu[ids] + 0.1 * grad
    nu = 0.999 * state.nu[ids] + 0.001 * grad**2
    direction = mu / (1 - 0.9**count) / (jnp.sqrt(nu / (1 - 0.999**count)) + 1e-8)
    state = optax.ScaleByAdamState(count, state.mu.at[ids].set(mu), state.nu.at[ids].set(nu))
    return table.at[ids].add(-RATE * direction), state


def adam(kind: str) -> None:
    batches, dense = gradients(kind), optax.adam(RATE)
    runs = {
        "lazy": on_table(jx.adam(RATE, catch_up=False), batches),
        "catch_up": on_table(jx.adam(RATE), batches),
        "xla": on_table(jx.adam(RATE, implementation="xla"), batches),
        "plain": on_table(optax.scale_by_adam(), batches, plain_lazy_adam, jit=jax.jit),
        "optax": on_table(dense, batches, on_scattered(dense), jit=jax.jit),
    }
    with torch_peer("SparseAdam", kind) as torch:
        seconds = race(runs | torch)
    lazy, catch_up, sparse_adam = seconds["lazy"], seconds["catch_up"], fastest_torch(seconds)
    work = f"Adam, {kind} ids"
    compare(f"{work}: Optax / ours", seconds["optax"], catch_up, megabytes(runs["catch_up"]))
    compare(f"{work}: `SparseAdam` / ours", sparse_adam, catch_up)
    compare(f"{work}: on XLA / native", seconds["xla"], catch_up, megabytes(runs["xla"]))
    compare(f"{work}: ours / lazy", catch_up, lazy)
    work = f"lazy Adam, {kind} ids"
    compare(f"{work}: Optax / ours", seconds["optax"], lazy, at_least=150)
    compare(f"{work}: `SparseAdam` / ours", sparse_adam, lazy, at_least=8)
    compare(f"{work}: plain JAX / ours", seconds["plain"], lazy, at_least=3)


def rowwise_adagrad(kind: str) -> None:
    batches, rounded = gradients(kind), jx.rowwise_adagrad(RATE)
    runs = {
        "float32": on_table(jx.rowwise_adagrad(RATE), batches),
        "bfloat16": on_table(rounded, batches, dtype=jnp.bfloat16),
    }
    with torch_peer("FBGEMM", kind) as torch:
        seconds = race(runs | torch, rounds=15)
    work, wide = f"row-wise Adagrad, {kind} ids", seconds["float32"]
    compare(f"{work}: FBGEMM / ours", fastest_torch(seconds), wide, at_least=1.3)
    note = megabytes(runs["bfloat16"])
    compare(f"{work}: bfloat16, stochastic / float32", seconds["bfloat16"], wide, note, at_most=1.3)
    if kind == "uniform":
        size = sum(x.nbytes for x in jax.tree.leaves(runs["bfloat16"].carry)) / (ROWS * WIDTH)
        report("bfloat16 table, row-wise Adagrad: bytes a parameter", size, "")


def adagrad() -> None:
    with torch_peer("Adagrad", "uniform") as torch:
        seconds = race({"ours": on_table(jx.adagrad(RATE), gradients())} | torch)
    compare("Adagrad: PyTorch / ours", fastest_torch(seconds), seconds["ours"], at_least=3)


def plain_sgd() -> None:
    def bare(table: jax.Array, batch: Any) -> tuple[jax.Array]:
        return (table.at[batch[0]].add(-RATE * batch[1]),)

    runs = {
        "ours": on_table(jx.sgd(RATE), gradients()),
        "bare": Jitted(bare, [jnp.ones((ROWS, WIDTH))], gradients(), jax.jit),
    }
    compare("plain SGD: ours / `table.at[ids].add`", *race(runs).values(), at_most=1.2)


def standard_mode() -> None:
    tx, momentum = jx.adam(RATE, lazy=False), optax.sgd(RATE, 0.9)
    runs = {
        "rows": on_table(tx, gradients()),
        "dense": on_table(tx, [jnp.full((ROWS, WIDTH), 0.5)], on_rows(tx)),
    }
    note = megabytes(runs["rows"])
    compare("`lazy=False` Adam: ours / our dense step", *race(runs).values(), note, at_most=1)
    runs = {
        "optax": on_table(momentum, gradients(), on_scattered(momentum), jit=jax.jit),
        "ours": on_table(jx.sgd(RATE, 0.9, lazy=False), gradients()),
    }
    compare("`lazy=False` momentum: Optax / ours", *race(runs).values())


def main() -> None:
    for kind in ("uniform", "Zipf"):
        adam(kind)
        rowwise_adagrad(kind)
    adagrad()
    plain_sgd()
    standard_mode()
