"""Whole training steps of unchanged models under `jx.jit`."""

import itertools
import re
import statistics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jaxopt_ext as jx
from benchmarks import ids as shared
from benchmarks.ids import ROWS, WIDTH
from benchmarks.timing import OURS, Jitted, compare, race, report
from benchmarks.torch_peer import fastest_torch, torch_peer
from benchmarks.workloads import megabytes
from examples.wordnet import data, model

SCHEDULE = optax.cosine_decay_schedule(0.01, 10_000)


class Head(nn.Module):
    @nn.compact
    def __call__(self, rows: jax.Array) -> jax.Array:
        return nn.Dense(1)(nn.relu(nn.Dense(64)(rows.mean(1))))[:, 0]


class Bags(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        return Head(name="head")(nn.Embed(ROWS, WIDTH, dtype=self.dtype, name="table")(ids))


class Clicks(nn.Module):
    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        tables = [nn.Embed(rows, shared.CLICK_WIDTH) for rows in shared.CLICK_TABLES]
        x = jnp.concatenate([table(i) for table, i in zip(tables, ids, strict=True)], axis=1)
        for width in shared.CLICK_HIDDEN:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(x)[:, 0]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()


def train_step(state: TrainState, batch: Any) -> tuple[TrainState]:
    loss = lambda params: cross_entropy(state.apply_fn({"params": params}, batch[0]), batch[1])
    return (state.apply_gradients(grads=jax.grad(loss)(state.params)),)


def by_hand(state: TrainState, batch: Any) -> tuple[TrainState]:
    loss = lambda rows, head: cross_entropy(Head().apply({"params": head}, rows), batch[1])
    rows, head = jax.grad(loss, (0, 1))(
        state.params["table"]["embedding"][batch[0]], state.params["head"]
    )
    grads = {"table": {"embedding": jx.RowSparse(batch[0], rows, ROWS)}, "head": head}
    return (state.apply_gradients(grads=grads),)


def contestant(
    module: nn.Module, tx: Any, step: Any, batches: list[Any], jit: Any = OURS
) -> Jitted:
    params = jax.jit(module.init)(jax.random.key(0), batches[0][0])["params"]
    state = TrainState.create(apply_fn=module.apply, params=params, tx=tx)
    return Jitted(step, [state.replace(step=jnp.int32(0))], jax.device_put(batches), jit)


def one_table() -> None:
    batches = [(i, i[:, 0] % 2) for i in shared.draw_ids("uniform").reshape(16, -1, 8)]
    clip, adam = optax.clip_by_global_norm(1.0), jx.adam(SCHEDULE)
    ours, dense = optax.chain(clip, adam), optax.chain(clip, optax.adam(SCHEDULE))
    runs = {
        "ours": contestant(Bags(), ours, train_step, batches),
        "optax": contestant(Bags(), dense, train_step, batches, jax.jit),
        "hand": contestant(Bags(), jx.chain(clip, adam), by_hand, batches),
        "bfloat16": contestant(Bags(jnp.bfloat16), ours, train_step, batches),
    }
    seconds = race(runs)
    for work, name in (("Flax step", "ours"), ("the same, `Embed(dtype=bfloat16)`", "bfloat16")):
        note = megabytes(runs[name])
        compare(f"{work}: Optax / ours", seconds["optax"], seconds[name], at_least=80, note=note)
    compare("Flax step: decorator / hand-built", seconds["ours"], seconds["hand"], at_most=1.15)

    def compile_seconds(name: str, jit: Any) -> float:
        jax.clear_caches()
        return Jitted(train_step, runs[name].carry, batches, jit).compile_seconds

    pairs = [(compile_seconds("ours", OURS), compile_seconds("optax", jax.jit)) for _ in range(3)]
    medians = map(statistics.median, zip(*pairs, strict=True))
    compare("Flax step, to trace and compile: ours / plain", *medians, at_most=1.5)


def wordnet() -> None:
    graph = data.load()
    batches = jax.device_put(list(zip(*data.batches(graph, 512, 0.1, seed=0), strict=True)))
    rate = optax.linear_schedule(0.03, 0, 10**6)

    def training(tx: Any, jit: Any) -> Jitted:
        params, step = model.init(graph, seed=0), model.training_step(tx)
        return Jitted(lambda *args: step(*args)[:2], (params, tx.init(params)), batches, jit)

    # The gradients stay as rows, and nothing is summed or updated.
    params, passes = model.init(graph, seed=0), jax.jit(jx.grad(model.loss))
    cycle = itertools.cycle(batches)
    seconds = race(
        {
            "ours": training(jx.adam(rate), OURS),
            "optax": training(optax.adam(rate), jax.jit),
            "model": lambda: jax.block_until_ready(passes(params, next(cycle))),
        },
        rounds=15,
    )
    work = "WordNet step"
    compare(f"{work}: Optax / ours", seconds["optax"], seconds["ours"])
    compare(f"{work}: ours / the model's passes", seconds["ours"], seconds["model"], at_most=1.5)


def many_tables() -> None:
    lazy = jx.adam(1e-3, catch_up=False)  # As PyTorch.
    run = contestant(Clicks(), lazy, train_step, shared.click_batches())
    with torch_peer("clicks") as torch:
        seconds = race({"ours": run} | torch)
    note = f"compiles in {run.compile_seconds:.0f} s"
    compare(
        "26 tables: PyTorch / ours", fastest_torch(seconds), seconds["ours"], at_least=2, note=note
    )


def no_lookups() -> None:
    batch = jnp.ones((32, 8, WIDTH)), jnp.ones(32)
    (state,) = contestant(Head(), jx.adam(SCHEDULE), train_step, [batch]).carry
    plain, ours = (
        re.sub('"result.*?"', "", jit(train_step).lower(state, batch).as_text())
        for jit in (jax.jit, jx.jit)
    )
    verdict = "the same program" if plain == ours else "A DIFFERENT PROGRAM"
    report("no lookups: program size, ours / plain", len(ours) / len(plain), verdict)


def main() -> None:
    one_table()
    wordnet()
    many_tables()
    no_lookups()
