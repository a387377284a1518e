"""What `jx.jit` makes of short tables, of a guard, and of a stacked table."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks import ids as shared
from benchmarks.ids import ROWS, WIDTH
from benchmarks.timing import OURS, Jitted, compare, race

STACK = 16


def training(
    look_up: Callable[..., jax.Array],
    params: Any,
    tx: optax.GradientTransformation,
    batches: Any,
    is_sparse: bool = True,
    is_guarded: bool = False,
) -> Jitted:
    def step(params: Any, state: Any, ids: jax.Array) -> Any:
        grads = jax.grad(lambda params: jnp.tanh(look_up(params, ids)).mean())(params)
        updates, new_state = tx.update(grads, state, params)
        new = optax.apply_updates(params, updates), new_state
        if not is_guarded:
            return new
        is_finite = jnp.isfinite(grads).all()
        return jax.tree.map(lambda x, y: jnp.where(is_finite, x, y), new, (params, state))

    jit = OURS if is_sparse else jax.jit
    return Jitted(step, (params, tx.init(params)), list(jax.device_put(batches)), jit)


def short_tables(rows: int, rows_used: int, count: int) -> None:
    batches = (np.random.default_rng(0).zipf(1.1, (16, 8, count)) % rows_used).astype(np.int32)

    def run(tx: optax.GradientTransformation, is_sparse: bool) -> Jitted:
        tables = [jnp.full((rows, 16), 0.01, jnp.float32) for _ in range(8)]
        return training(summed, tables, tx, batches, is_sparse)

    def summed(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
        return jnp.asarray(sum(table[own] for table, own in zip(tables, ids, strict=True)))

    runs = {
        "optax": run(optax.adam(0.01), False),
        "ours": run(jx.adam(0.01), True),
        "lazy": run(jx.adam(0.01, catch_up=False), True),
    }
    seconds = race(runs, rounds=21)
    work = f"8 tables of {rows:,} rows, {rows_used:,} in use, batch {count:,}: Optax / ours"
    compare(work, seconds["optax"], seconds["ours"], at_least=0.95)
    compare(f"{work}, lazy", seconds["optax"], seconds["lazy"])


def one_table() -> None:
    batches, tx = shared.draw_ids("uniform"), jx.adam(0.01)

    def flat(tx: optax.GradientTransformation, is_guarded: bool = False) -> Jitted:
        table = jnp.full((ROWS, WIDTH), 0.01, jnp.float32)
        return training(lambda table, ids: table[ids], table, tx, batches, is_guarded=is_guarded)

    clipped = optax.chain(optax.clip_by_global_norm(1.0), tx)
    for name, own in (("Adam", tx), ("Adam and clipping", clipped)):
        seconds = race({"guarded": flat(own, is_guarded=True), "plain": flat(own)}, rounds=21)
        compare(f"{name}: guarded / unguarded", seconds["guarded"], seconds["plain"], at_most=1.15)

    tables = jnp.full((STACK, ROWS // STACK, WIDTH), 0.01, jnp.float32)
    own_ids = batches.reshape(len(batches), STACK, -1) % (ROWS // STACK)
    stacked = training(jax.vmap(lambda table, ids: table[ids]), tables, tx, own_ids)
    seconds = race({"stacked": stacked, "flat": flat(tx)}, rounds=21)
    compare(f"{STACK} stacked tables / one flat", seconds["stacked"], seconds["flat"], at_most=1.2)


def main() -> None:
    for sizes in (24, 24, 32_768), (24, 20, 32_768), (200, 200, 1024), (1000, 1000, 512):
        short_tables(*sizes)
    one_table()
