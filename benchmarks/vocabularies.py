"""What a vocabulary adds to a step, its hits against FBGEMM's, and its worst keys."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa

import jaxopt_ext as jx
from benchmarks.catch_up import RATE, WARM_UP, looked_up, ours, step_of
from benchmarks.ids import IDS, VOCABULARY, WIDTH, draw_ids, held_keys
from benchmarks.timing import Jitted, compare, race, report
from benchmarks.torch_peer import fastest_torch, torch_peer
from benchmarks.workloads import megabytes
from jaxopt_ext._vocabulary import slots

NORMAL, ZEROS = jax.nn.initializers.normal(0.01), jax.nn.initializers.zeros
RNG = np.random.default_rng(0)


def random_ids(*shape: int) -> np.ndarray:
    return RNG.integers(0, 2**64, shape, np.uint64)


def zipf_ids(batches: int) -> np.ndarray:
    """Their tail has no end, so that every batch brings new keys."""
    return RNG.zipf(1.2, (batches, IDS)).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def warmed(step: Callable[..., Any], carry: Any, ids: np.ndarray, calls: int) -> Jitted:
    run = Jitted(step, carry, list(map(jax.device_put, jx.split_keys(ids))))
    for _ in range(calls):
        run()
    return run


def assigning(ids: np.ndarray, vocab: Any, calls: int = WARM_UP) -> Jitted:
    def step(vocab: Any, _: jax.Array, keys: jax.Array) -> Any:
        vocab, rows, fresh = vocab.assign(keys)
        return vocab, rows + fresh

    return warmed(step, (vocab, jnp.zeros(IDS, jnp.int32)), ids, calls)


def filled(ids: np.ndarray) -> Any:
    return jx.vocabulary(VOCABULARY).assign(jx.split_keys(ids))[0]


def whole_step(tx: Any, vocab: Any, ids: np.ndarray, init: Any = NORMAL) -> Jitted:
    def step(vocab: Any, table: jax.Array, state: Any, keys: jax.Array) -> Any:
        vocab, rows, fresh = vocab.assign(keys)
        key = jax.random.key(vocab.clock)
        table, state = jx.renew_rows(tx, state, table, fresh, init, key)
        return vocab, *step_of(tx, looked_up)(table, state, rows)

    table = jnp.zeros((vocab.num_rows, WIDTH))
    return warmed(step, (vocab, table, tx.init(table)), ids, WARM_UP)


def against_the_plain_step() -> None:
    ids = zipf_ids(1100)  # No batch comes twice.
    seen = np.unique(ids[:WARM_UP])
    report("keys of a Zipf batch that are new", np.setdiff1d(ids[WARM_UP], seen).size, "")
    for name, tx, target in ("Adagrad", jx.adagrad(RATE), 2), ("Adam", jx.adam(RATE), 1.4):
        runs = {
            "plain": ours(tx, looked_up, draw_ids("Zipf")),
            "with free rows": whole_step(tx, jx.vocabulary(VOCABULARY), ids),
            "whose new rows are zeros": whole_step(tx, jx.vocabulary(VOCABULARY), ids, ZEROS),
            "that is full": whole_step(tx, filled(random_ids(VOCABULARY)), ids),
        }
        seconds = race(runs, rounds=15)
        for kind in list(runs)[1:]:
            work = f"{name}, a vocabulary {kind}: with `assign` and `renew_rows` / without"
            compare(work, seconds[kind], seconds["plain"], megabytes(runs[kind]), at_most=target)


def against_fbgemm() -> None:
    keys, lookup = held_keys(), jax.jit(lambda vocab, keys: vocab.lookup(keys))

    def looking_up(ids: np.ndarray) -> Callable[[], Any]:
        vocab, batches = filled(keys), itertools.cycle(list(jnp.array(jx.split_keys(ids))))
        return lambda: lookup(vocab, next(batches)).block_until_ready()

    for kind in "uniform", "Zipf":
        hits = keys[draw_ids(kind, len(keys))]
        runs = {"lookup": looking_up(hits), "assign": assigning(hits, filled(keys))}
        with torch_peer("hash", kind) as torch:
            seconds = race(runs | torch, rounds=15)
        for method in runs:
            work = f"{IDS:,} {kind} hits: FBGEMM's lookup / our `{method}`"
            compare(work, fastest_torch(seconds), seconds[method], at_least=1.5)


def strings() -> None:
    texts = [f"https://example.com/items/{x:x}" for x in random_ids(1_000_000)]
    kinds = {"a list": texts, "NumPy": np.array(texts), "pandas": pd.Series(texts)}
    kinds["Arrow"] = pa.array(texts)
    seconds = race({name: partial(jx.split_keys, x) for name, x in kinds.items()}, rounds=3)
    for name in kinds:
        report(f"millions of strings a second, from {name}", 1 / seconds[name], "", at_least=1)


def worst_keys() -> None:
    """Every batch is new. Keys that collide are found by trying, so the vocabulary is small."""
    capacity, batches = 2**13, 64
    counting = np.arange(batches * IDS, dtype=np.uint64).reshape(batches, IDS)
    pool = random_ids(2**25)
    held = jx.vocabulary(capacity).slots
    buckets = jax.jit(lambda keys: slots.query_for(held, keys).buckets)(jx.split_keys(pool))
    first, second = np.asarray(buckets, np.int64).T
    # Runs of keys with both buckets in common, in which each next run has other buckets.
    in_runs = pool[np.lexsort((first, (second - first) % (len(held.buckets) // 2)))]
    kinds = {
        "consecutive": counting,
        "equal": counting // IDS,
        "different in the high word": counting << np.uint64(32),
        "with one bucket in common": np.resize(pool[first == 0], counting.shape),
        "with both in common, run after run": in_runs[: counting.size].reshape(counting.shape),
    }
    streams = kinds | {"random": random_ids(batches, IDS)}
    runs = {name: assigning(ids, jx.vocabulary(capacity), batches) for name, ids in streams.items()}
    seconds = race(runs)
    for name in kinds:
        compare(f"`assign`: keys {name} / random", seconds[name], seconds["random"], at_most=10)


def main() -> None:
    against_the_plain_step()
    against_fbgemm()
    strings()
    worst_keys()
