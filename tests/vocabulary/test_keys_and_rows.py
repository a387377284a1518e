"""A vocabulary alone, against a Python dictionary."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxopt_ext as jx
from jaxopt_ext._vocabulary import slots
from tests.compare import assert_array_equal, assert_same_bits
from tests.native.common import native_calls
from tests.vocabulary.one_by_one import BACKENDS, OneByOne, assigning, buckets_of

assign = jax.jit(lambda vocab, keys, where=None: vocab.assign(keys, where))
EXTREMES = np.array([0, 1, 2**32, 2**32 + 1, 2**63, 2**64 - 1], np.uint64)


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 2**64, count, np.uint64)


def contents(vocab):
    return dict(zip(*(x.tolist() for x in vocab.items()), strict=True))


def colliding_ids(vocab, count):
    ids = np.arange(20_000, dtype=np.uint64)
    buckets = buckets_of(vocab, ids)
    return ids[(buckets == buckets[0]).all(1)][:count]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("capacity", "start"), [(100, 2**32 - 9), (1, 0), (512, 2**31 - 9), (7, 0), (32, 0), (31, 0)]
)
def test_random_calls_agree_with_one_key_at_a_time_while_the_clock_wraps(capacity, start):
    rng, expected = np.random.default_rng(capacity), OneByOne(capacity)
    pool = [EXTREMES, random_ids(3 * capacity)]
    if capacity == 100:
        pool.insert(1, colliding_ids(expected.vocab, 40))
    pool = np.concatenate(pool)
    vocabs = dict.fromkeys(BACKENDS, expected.vocab._replace(clock=jnp.uint32(start)))
    for call in range(40):
        ids = rng.choice(pool[: rng.integers(1, len(pool)) if call else 46], 300)
        where = rng.random(300) < (rng.choice([0.02, 0.2, 1]) if call else 1)
        known = [expected.rows.get(x, capacity) for x in ids.tolist()]
        assert vocabs["native"].lookup(jx.split_keys(ids)).tolist() == known
        rows, fresh = expected.assign(ids, where)
        for backend, vocab in vocabs.items():
            vocabs[backend], *found = assigning(backend)(vocab, jx.split_keys(ids), where)
            assert [x.tolist() for x in found] == [rows.tolist(), fresh.tolist()]
            assert contents(vocabs[backend]) == expected.rows
        assert_same_bits(*vocabs.values())
    totals = expected.evicted, expected.turned_away
    assert vocabs["native"].stats() == (capacity, capacity, 1, *totals, 0)
    assert expected.evicted and (expected.turned_away or capacity > len(ids))


def test_only_a_cpu_with_a_compiler_runs_it_natively(monkeypatch):
    def both(vocab, keys):
        return vocab.assign(keys), vocab.lookup(keys)

    arguments = jx.vocabulary(9), jx.split_keys([1, 2, 1])
    assert jax.jit(both).lower(*arguments).as_text().count("custom_call @jaxopt_ext_") == 3
    on_a_gpu = jax.jit(both).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert not native_calls(on_a_gpu)
    exported = jax.export.export(jax.jit(arguments[0].assign(arguments[1])[0].lookup))(arguments[1])
    assert "jaxopt_ext_" not in exported.mlir_module()
    assert exported.call(arguments[1]).tolist() == [0, 1, 0]
    monkeypatch.setenv("CC", "no-compiler")
    assert not native_calls(jax.jit(lambda *x: both(*x)).lower(*arguments))


KINDS = {
    "random": random_ids,
    "consecutive": lambda count: 10**12 + np.arange(count),
    "high word": lambda count: np.arange(count) << 32,
    "strided": lambda count: np.arange(count) * 2**14,
    "text": lambda count: [f"user/{i}" for i in range(count)],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("capacity", "calls"), [(1024, 16), (62, 1), (200_000, 1)])
def test_every_key_holds_a_row_up_to_the_full_capacity(kind, capacity, calls):
    vocab, keys = jx.vocabulary(capacity), jx.split_keys(KINDS[kind](capacity))
    for batch in np.split(keys, calls):
        vocab, _, _ = assign(vocab, batch)
    assert vocab.stats() == (capacity, capacity, 1, 0, 0, 0)
    assert_array_equal(vocab.lookup(keys), np.arange(capacity))


def test_keys_that_were_chosen_to_collide_evict_nothing_and_are_counted():
    vocab = jx.vocabulary(128)
    ids = colliding_ids(vocab, 300)
    for batch in np.split(ids, 3):
        vocab, _, _ = assign(vocab, jx.split_keys(batch))
    assert contents(vocab) == dict(zip(ids.tolist(), range(32), strict=False))
    assert vocab.stats()[3:] == (0, 300 - 32, 0)


def test_a_key_is_admitted_at_its_third_sighting_in_one_call_or_several():
    vocab, ids = jx.vocabulary(1024, admit_after=3), np.append(EXTREMES, random_ids(58))
    for sighting in (1, 2, 3, 4):
        vocab, rows, fresh = assign(vocab, jx.split_keys(ids))
        assert (rows < 1024).tolist() == [sighting >= 3] * 64
        assert (fresh >= 0).tolist() == [sighting == 3] * 64
    assert vocab.stats().not_admitted == 128
    _, rows, _ = vocab.assign(jx.split_keys([7, 8, 7, 8, 7, 8]), np.arange(6) < 5)
    assert (rows < 1024).tolist() == [True, False] * 3


def test_keys_that_come_once_are_forgotten_and_evict_nothing():
    vocab, frequent = jx.vocabulary(1024, admit_after=2), np.arange(14)
    for seed in range(400):
        vocab, rows, _ = assign(
            vocab, jx.split_keys(np.append(random_ids(50, seed), frequent.astype(np.uint64)))
        )
    assert (rows[50:] < 1024).all()
    assert vocab.stats().size < 14 + 0.002 * 400 * 50


def test_its_totals_pass_32_bits():
    vocab = jx.vocabulary(1)
    vocab = vocab._replace(totals=vocab.totals.at[0, 1].set(np.uint32(2**32 - 1)))
    assert vocab.assign(jx.split_keys([1, 2, 3]))[0].stats().turned_away == 2**32 + 1


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_rows_have_the_shape_of_the_ids(shape):
    keys = jx.split_keys(np.full(shape, 5))
    vocab, rows, fresh = jx.vocabulary(16).assign(keys)
    assert rows.shape == fresh.shape == shape
    assert_array_equal(vocab.lookup(keys), rows)


def test_fresh_acts_as_an_array():
    _, rows, fresh = jx.vocabulary(8).assign(jx.split_keys([[5, 5], [6, 7]]))
    plain = jnp.array([[0, -1], [1, 2]])
    uses = [
        np.asarray,
        lambda x: (x >= 0).sum(),
        lambda x: rows + x,
        lambda x: np.ones(2, int) * x,
        lambda x: x == x,
        lambda x: abs(x) ** 2 >> 1,
        lambda x: jnp.where(x >= 0, x, 9),
        lambda x: jnp.concatenate([x, x]),
        lambda x: np.arange(9)[x],
        lambda x: jnp.zeros(9).at[jnp.asarray(x)].set(1),
        lambda x: x[x >= 0],
        lambda x: x.T.astype(float),
        lambda x: jax.jit(lambda x: x.max())(x),
        lambda x: [int(y) for y in x.ravel()],
        lambda x: pickle.loads(pickle.dumps(x)),
    ]
    for use in uses:
        assert_array_equal(use(fresh), use(plain))


def test_strict_promotion_is_no_obstacle():
    keys = jx.split_keys([1, 2, 1])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        vocab, rows, _ = jx.vocabulary(8, admit_after=2).assign(keys)
        assert rows.tolist() == vocab.lookup(keys).tolist() == [0, 8, 0]


def test_saved_vocabularies_keep_their_buckets():
    query = slots.query_for(slots.empty(2**20), jx.split_keys(EXTREMES[[0, 2, 5]]))
    assert query.buckets.tolist() == [[4703, 63392], [6051, 64064], [20221, 96900]]
    assert (query.tags >> 21).tolist() == [456, 745, 58]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.sweep(2)
@pytest.mark.parametrize("admit_after", [2, 1])
def test_a_row_takes_18_bytes_and_no_temporary_grows_with_the_capacity(
    admit_after, backend, monkeypatch
):
    if backend == "jnp":
        monkeypatch.setenv("CC", "no-compiler")
    vocab = jax.eval_shape(lambda: jx.vocabulary(2**24, admit_after))
    step = jax.jit(lambda vocab, keys: vocab.assign(keys), donate_argnums=0)
    memory = step.lower(vocab, jx.split_keys(np.arange(512))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20
    assert memory.alias_size_in_bytes // 2**24 == (18 if admit_after == 1 else 26)


def test_it_goes_on_from_a_checkpoint_or_a_pickle(tmp_path):
    keys = jx.split_keys(random_ids(64))
    for admit_after in 1, 2:
        vocab, _, _ = assign(jx.vocabulary(1024, admit_after), keys)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / str(admit_after), vocab)
            checkpointer.wait_until_finished()
            saved = checkpointer.restore(
                tmp_path / str(admit_after), jx.vocabulary(1024, admit_after)
            )
        for copy in saved, pickle.loads(pickle.dumps(vocab)):
            assert_same_bits(assign(copy, keys), assign(vocab, keys))


@pytest.mark.parametrize("capacity", [530, pytest.param(2048, marks=pytest.mark.slow)])
def test_growing_keeps_every_key_of_a_full_vocabulary_and_its_age(capacity):
    vocab = jx.vocabulary(512)
    for seed in range(12):
        vocab, _, _ = assign(vocab, jx.split_keys(random_ids(64, seed)))
    keys, rows = vocab.items()
    tx, table = optax.sgd(1.0), jnp.arange(vocab.num_rows, dtype=float)
    larger, moved, _ = vocab.grow(capacity, tx, tx.init(table), table)
    new_rows = larger.lookup(jx.split_keys(keys))
    assert moved.shape == (larger.num_rows,) and len(keys) == 512
    assert moved[new_rows].tolist() == new_rows.tolist() == rows.tolist() and moved[capacity] == 512
    assert larger.slots.used_at[new_rows].tolist() == vocab.slots.used_at[rows].tolist()
    assert larger.stats()[3:] == vocab.stats()[3:]
    larger, rows, _ = assign(larger, jx.split_keys(np.arange(capacity - 512)))
    assert rows.tolist() == list(range(512, capacity))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: v.assign(np.array([2**40, 5])), r"not int64\[2\]\. Call jx\.split_keys"),
        (lambda v: jax.jit(v.lookup)(np.array([[1, 2]])), r"not int32.*jx\.split_keys"),
        (lambda v: v.lookup(np.ones(3, np.uint32)), r"uint32\[3\].*jx\.split_keys"),
        (lambda v: v.lookup([[1, 2]]), "not list"),
        (lambda v: v.assign(jx.split_keys([1]), np.ones(1)), "where must be flags"),
        (lambda v: v.assign(jx.split_keys([1]), np.ones(2, bool)), "must broadcast"),
        (lambda v: jx.vocabulary(0), "capacity must be"),
        (lambda v: jx.vocabulary(1e6), "capacity must be"),
        (lambda v: jx.vocabulary(8, 0), "admit_after must be"),
        (lambda v: v.grow(16, optax.identity(), (), ()), "must be more than 16"),
        (lambda v: v.grow(32, optax.identity(), (), jnp.ones(16), True), "has over 16 rows"),
        (
            lambda v: v.grow(32, optax.identity(), (), [jnp.ones(24), jnp.ones(30)]),
            "as have 2 leaves",
        ),
        (
            lambda v: jax.tree.map(lambda x: x[None], v).lookup(jx.split_keys(1)),
            "stack of replicas",
        ),
    ],
)
def test_bad_input_is_refused_by_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jx.vocabulary(16))
