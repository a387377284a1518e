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
from tests.compare import assert_array_equal

assign = jax.jit(lambda vocab, keys, where=None: vocab.assign(keys, where))
EXTREMES = np.array([0, 1, 2**32, 2**32 + 1, 2**63, 2**64 - 1], np.uint64)


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 2**64, count, np.uint64)


def contents(vocab):
    return dict(zip(*(x.tolist() for x in vocab.items()), strict=True))


def candidates(capacity, ids):
    return np.asarray(slots.candidates(capacity, jx.split_keys(ids))).reshape(len(ids), -1)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("capacity", "start"), [(100, 2**32 - 9), (1, 0), (512, 2**31 - 9), (7, 0), (16, 0), (24, 0)]
)
def test_random_calls_agree_with_a_dictionary_while_the_clock_wraps(capacity, start):
    rng, pool = np.random.default_rng(capacity), np.append(EXTREMES, random_ids(3 * capacity))
    vocab = jx.vocabulary(capacity)._replace(clock=jnp.uint32(start))
    owners, last_used, evicted, turned_away = {}, {}, 0, 0
    for call in range(40):
        ids = rng.choice(pool[: rng.integers(1, len(pool))], 300)
        where = rng.random(300) < rng.choice([0.02, 0.2, 1])
        known = {key: row for row, key in owners.items()}
        assert vocab.lookup(jx.split_keys(ids)).tolist() == [known.get(x, capacity) for x in ids]
        vocab, rows, fresh = assign(vocab, jx.split_keys(ids), where)
        rows, fresh = np.asarray(rows), np.asarray(fresh)

        used = set(rows[where].tolist()) - {capacity}
        places = candidates(capacity, ids)
        for i in np.flatnonzero(fresh >= 0):
            assert ids[i] not in known and fresh[i] == rows[i] and fresh[i] in places[i]
            assert owners.get(fresh[i]) not in ids[where].tolist()
            spared = [last_used.get(x, -1) for x in places[i] if x not in used]
            assert last_used.get(fresh[i], -1) <= min(spared, default=call)
            evicted += fresh[i] in owners
            owners[fresh[i]] = int(ids[i])
        last_used |= dict.fromkeys(used, call)
        known = {key: row for row, key in owners.items()}
        assert len(known) == len(owners) and contents(vocab) == known
        assert (
            rows.tolist()
            == np.where(where, [known.get(x, capacity) for x in ids], capacity).tolist()
        )
        is_turned_away = where & (rows == capacity)
        assert used.issuperset(places[is_turned_away].ravel())
        turned_away += is_turned_away.sum()
    assert vocab.stats() == (capacity, len(owners), len(owners) / capacity, evicted, turned_away, 0)
    assert evicted and (turned_away or capacity > len(ids))


@pytest.mark.parametrize(
    "ids", [random_ids(2**14), np.arange(2**14), np.arange(2**14) << 32, np.arange(2**14) * 2**14]
)
def test_nearly_every_key_holds_a_row_until_it_is_nearly_full(ids):
    for fullness, least in (0.8, 0.9999), (0.95, 0.98):
        vocab, count = jx.vocabulary(2**14), int(fullness * 2**14)
        for batch in np.split(np.arange(2**14), 16):
            vocab, _, _ = assign(vocab, jx.split_keys(ids[batch]), batch < count)
        assert vocab.stats().size >= least * count


def test_keys_that_all_want_one_bucket_fill_it_and_the_rest_are_counted():
    ids = np.arange(20_000)
    places = candidates(128, ids)
    ids = ids[(places == places[0]).all(1)][:300]
    vocab, rows, _ = assign(jx.vocabulary(128), jx.split_keys(ids))
    assert sorted(set(rows.tolist())) == [*places[0], 128]
    assert vocab.stats().turned_away == len(ids) - 16 > 200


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
    vocab = vocab._replace(totals=vocab.totals.at[1, 0].set(np.uint32(2**32 - 1)))
    assert vocab.assign(jx.split_keys([1, 2, 3]))[0].stats().turned_away == 2**32 + 1


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_rows_have_the_shape_of_the_ids(shape):
    keys = jx.split_keys(np.full(shape, 5))
    vocab, rows, fresh = jx.vocabulary(16).assign(keys)
    assert rows.shape == fresh.shape == shape
    assert_array_equal(vocab.lookup(keys), rows)


def test_every_integer_dtype_gives_the_same_key():
    for dtype in np.int8, np.int32, np.int64, ">i8":
        assert jx.split_keys(np.array([-1, 5], dtype)).tolist() == [[2**32 - 1] * 2, [5, 0]]


def test_a_list_may_mix_small_ids_with_large_ones():
    assert jx.split_keys([2**63 + 5, 17, np.int8(-1)]).tolist() == [
        [5, 2**31],
        [17, 0],
        [2**32 - 1] * 2,
    ]


def test_strict_promotion_is_no_obstacle():
    keys = jx.split_keys([1, 2, 1])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        vocab, rows, _ = jx.vocabulary(8, admit_after=2).assign(keys)
        assert rows.tolist() == vocab.lookup(keys).tolist() == [0, 8, 0]


def test_saved_vocabularies_keep_their_buckets():
    assert candidates(2**20, EXTREMES[[0, 2, 5]])[:, ::8].tolist() == [
        [511144, 530160],
        [161160, 571040],
        [62504, 1022672],
    ]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("admit_after", [2, 1])
def test_a_slot_takes_12_bytes_and_no_temporary_grows_with_the_capacity(admit_after):
    vocab = jax.eval_shape(lambda: jx.vocabulary(2**24, admit_after))
    step = jax.jit(lambda vocab, keys: vocab.assign(keys), donate_argnums=0)
    memory = step.lower(vocab, jx.split_keys(np.arange(512))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20
    assert memory.alias_size_in_bytes // 2**24 == (12 if admit_after == 1 else 20)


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
            jax.tree.map(assert_array_equal, assign(copy, keys), assign(vocab, keys))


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
    assert moved[new_rows].tolist() == rows.tolist() and moved[capacity] == 512
    assert larger.slots.used_at[new_rows].tolist() == vocab.slots.used_at[rows].tolist()
    assert larger.stats()[3:] == vocab.stats()[3:]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: v.assign(np.array([2**40, 5])), r"not int64\[2\]\. Call jx\.split_keys"),
        (lambda v: jax.jit(v.lookup)(np.array([[1, 2]])), r"not int32.*jx\.split_keys"),
        (lambda v: v.lookup(np.ones(3, np.uint32)), r"uint32\[3\].*jx\.split_keys"),
        (lambda v: v.lookup([[1, 2]]), "not list"),
        (lambda v: jx.split_keys([1.0]), "not float64"),
        (lambda v: jx.split_keys(["a"]), "hash strings"),
        (lambda v: jx.split_keys([2**64]), "up to 64 bits"),
        (lambda v: jax.jit(jx.split_keys)(3), "on the host"),
        (lambda v: v.assign(jx.split_keys([1]), np.ones(1)), "where must be flags"),
        (lambda v: v.assign(jx.split_keys([1]), np.ones(2, bool)), "must broadcast"),
        (lambda v: jx.vocabulary(0), "capacity must be"),
        (lambda v: jx.vocabulary(1e6), "capacity must be"),
        (lambda v: jx.vocabulary(8, 0), "admit_after must be"),
        (lambda v: v.grow(16, optax.identity(), (), ()), "must be more than 16"),
        (lambda v: v.grow(32, optax.identity(), (), jnp.ones(16), True), "has 24 rows"),
        (lambda v: v.grow(32, optax.identity(), (), [jnp.ones(24)] * 2), "as have 2 leaves"),
    ],
)
def test_bad_input_is_refused_by_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jx.vocabulary(16))
