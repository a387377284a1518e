"""What a vocabulary adds to a step, how full it gets, and what its worst keys cost."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_ext as jx
from benchmarks.catch_up import RATE, WARM_UP, looked_up, ours, step_of
from benchmarks.ids import IDS, WIDTH, draw_ids
from benchmarks.timing import Jitted, compare, race, report
from benchmarks.workloads import megabytes
from jaxopt_ext._vocabulary import slots

CAPACITY = 2**20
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


def assigning(ids: np.ndarray, capacity: int = CAPACITY, calls: int = WARM_UP) -> Jitted:
    def step(vocab: Any, _: jax.Array, keys: jax.Array) -> Any:
        vocab, rows, fresh = vocab.assign(keys)
        return vocab, rows + fresh

    return warmed(step, (jx.vocabulary(capacity), jnp.zeros(IDS, jnp.int32)), ids, calls)


def whole_step(tx: Any, ids: np.ndarray) -> Jitted:
    def step(vocab: Any, table: jax.Array, state: Any, keys: jax.Array) -> Any:
        vocab, rows, fresh = vocab.assign(keys)
        key, init = jax.random.key(vocab.clock), jax.nn.initializers.normal(0.01)
        table, state = jx.renew_rows(tx, state, table, fresh, init, key)
        return vocab, *step_of(tx, looked_up)(table, state, rows)

    vocab = jx.vocabulary(CAPACITY)
    table = jnp.zeros((vocab.num_rows, WIDTH))
    return warmed(step, (vocab, table, tx.init(table)), ids, WARM_UP)


def against_the_plain_step() -> None:
    ids = zipf_ids(2000)  # No batch comes twice.
    seen = np.unique(ids[:WARM_UP])
    report("keys of a Zipf batch that are new", np.setdiff1d(ids[WARM_UP], seen).size, "")
    for name, tx in ("Adam", jx.adam(RATE)), ("lazy Adam", jx.adam(RATE, catch_up=False)):
        plain, whole = ours(tx, looked_up, draw_ids("Zipf")), whole_step(tx, ids)
        seconds = race({"plain": plain, "assign": assigning(ids), "whole": whole}, rounds=15)
        work, note = f"{IDS:,} Zipf keys, {name}", megabytes(whole)
        compare(f"{work}: `assign` / the step", seconds["assign"], seconds["plain"], at_most=0.9)
        compare(
            f"{work}: with it and renewal / not",
            seconds["whole"],
            seconds["plain"],
            note,
            at_most=2.6,
        )


def fullness() -> None:
    assign = jax.jit(lambda vocab, keys: vocab.assign(keys)[0], donate_argnums=0)
    for share, target in (0.8, 99.99), (0.95, 98):
        ids, vocab = random_ids(round(share * CAPACITY / IDS), IDS), jx.vocabulary(CAPACITY)
        for batch in ids:
            vocab = assign(vocab, jx.split_keys(batch))
        held = 100 * vocab.stats().size / ids.size
        report(f"% of keys that hold a row, {share:.0%} full", held, f"{held:.4f}", at_least=target)


def worst_keys() -> None:
    """Every batch is new. Keys that collide are found by trying, so the vocabulary is small."""
    capacity, batches = 2**13, 64
    counting = np.arange(batches * IDS, dtype=np.uint64).reshape(batches, IDS)
    pool = random_ids(2**25)
    places = jax.jit(lambda keys: slots.candidates(capacity, keys)[..., 0])(jx.split_keys(pool))
    first, second = np.asarray(places, np.int64).T
    # Runs of keys with both buckets in common, in which each next run has other buckets.
    in_runs = pool[np.lexsort((first, (second - first) % (capacity // 2)))]
    kinds = {
        "consecutive": counting,
        "equal": counting // IDS,
        "different in the high word": counting << np.uint64(32),
        "with one bucket in common": np.resize(pool[first == 0], counting.shape),
        "with both in common, run after run": in_runs[: counting.size].reshape(counting.shape),
    }
    runs = {name: assigning(ids, capacity, batches) for name, ids in kinds.items()}
    # Random keys crowd each other in so small a vocabulary, so they also get a roomy one.
    runs["random"] = assigning(random_ids(batches, IDS), capacity, batches)
    runs["random, in 1M slots"] = assigning(random_ids(500, IDS), calls=1)
    seconds = race(runs)
    usual = min(seconds["random"], seconds["random, in 1M slots"])
    for name in kinds:
        compare(f"`assign`: keys {name} / random", seconds[name], usual, at_most=10)


def main() -> None:
    against_the_plain_step()
    fullness()
    worst_keys()
