"""A vocabulary in a training step, against dense steps with a table row for every id."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxopt_ext as jx
from tests.compare import assert_allclose, assert_array_equal

CAPACITY, WIDTH, STEPS, KNOWN = 64, 4, 24, 160
RNG = np.random.default_rng(0)
KEYS = RNG.integers(0, 2**64, KNOWN, np.uint64)
IDS = RNG.integers(0, KNOWN, (STEPS, 4, 3))
IS_GIVEN = RNG.random(IDS.shape) < 0.8
INIT = {"items": jax.nn.initializers.constant(0.5), "bias": jax.nn.initializers.zeros, "head": None}


def new_params(rows):
    return {"items": jnp.full((rows, WIDTH), 0.5), "bias": jnp.zeros(rows), "head": jnp.ones(WIDTH)}


def loss(params, rows, is_given):
    bags = jnp.einsum("bl,bld->bd", is_given.astype(float), params["items"][rows])
    scores = jnp.sin(bags) @ params["head"] + (params["bias"][rows] * is_given).sum(1)
    return ((scores - 1) ** 2).sum()


def step(tx, vocab, params, state, keys, is_given):
    vocab, rows, fresh = vocab.assign(keys, is_given)
    ids = {"items": fresh, "bias": fresh, "head": None}
    params, state = jx.renew_rows(tx, state, params, ids, INIT, jax.random.key(0))
    params, state = jx.step(tx, jax.grad(loss)(params, rows, is_given), state, params)
    return vocab, params, state


def compiled(tx):
    return jx.jit(partial(step, tx), strict=True, donate_argnums=(0, 1, 2))


def start(tx, capacity=CAPACITY):
    vocab = jx.vocabulary(capacity)
    params = new_params(vocab.num_rows)
    return vocab, params, tx.init(params)


def trained(run, carry, steps=range(STEPS)):
    for i in steps:
        carry = run(*carry, jx.split_keys(KEYS[IDS[i]]), IS_GIVEN[i])
    return carry


def by_key(tx, vocab, params, state):
    """The settled rows of every key, and the averages, with NaN for a key that has none."""
    params, state = jx.settle(tx, state, params)
    rows = np.asarray(vocab.lookup(jx.split_keys(KEYS)))
    trees = [params, *(x for _, x in optax.tree.get_all_with_path(state, "average"))]
    tables = [np.column_stack([x["items"], x["bias"]]) for x in trees]
    assert np.isfinite(tables).all()
    return np.where(rows[:, None] < vocab.capacity, np.hstack(tables)[rows], np.nan)


def with_a_row_for_every_arrival(stock, decay=None):
    """A key that comes back after it was evicted is a new key, whose row has never been used."""
    vocab, rows_of, arrivals = jx.vocabulary(CAPACITY), np.zeros(KNOWN, int), 1
    params = average = new_params(IDS.size + 1)
    state, update = stock.init(params), jax.jit(stock.update)
    for ids, is_given in zip(IDS, IS_GIVEN, strict=True):
        vocab, _, fresh = vocab.assign(jx.split_keys(KEYS[ids]), is_given)
        new = ids[np.asarray(fresh) >= 0]
        rows_of[new] = arrivals + np.arange(len(new))
        arrivals += len(new)
        params, average = (
            x | {"items": x["items"].at[rows_of[new]].set(0.5)} for x in (params, average)
        )
        grads = jax.jit(jax.grad(loss))(params, np.where(is_given, rows_of[ids], 0), is_given)
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        average = optax.incremental_update(params, average, 1 - (decay or 0))
    assert vocab.stats().evicted > 40 and not vocab.stats().turned_away
    trees = [params, average] if decay else [params]
    tables = np.hstack([np.column_stack([x["items"], x["bias"]]) for x in trees])
    is_held = np.isin(KEYS, vocab.items()[0])
    return np.where(is_held[:, None], tables[rows_of], np.nan)


PAIRS = {
    "averaged adamw": (
        jx.averaged(jx.adamw(0.05, eps=1e-3, weight_decay=0.5), 0.9),
        optax.adamw(0.05, eps=1e-3, weight_decay=0.5),
    ),
    "momentum": (jx.sgd(0.002, 0.9), optax.sgd(0.002, 0.9)),
    "clipped adagrad": (
        optax.chain(optax.clip_by_global_norm(1.0), jx.adagrad(0.1)),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
    ),
    "averaged lazy": (jx.averaged(jx.lazy(optax.adagrad(0.1)), 0.9), optax.adagrad(0.1)),
    "adadelta": (jx.adadelta(1.0), optax.adadelta(1.0)),
    "per_row": (jx.per_row(optax.adagrad(0.1)), optax.adagrad(0.1)),
    "rowwise_adam": (jx.rowwise_adam(0.05, eps=1e-3), jx.rowwise_adam(0.05, eps=1e-3, lazy=False)),
    "ftrl": (jx.ftrl(0.1), jx.ftrl(0.1, lazy=False)),
}


@pytest.mark.sweep(8)
@pytest.mark.parametrize("name", PAIRS)
def test_a_renewed_row_keeps_nothing_of_its_last_owner(name):
    tx, stock = PAIRS[name]
    expected = with_a_row_for_every_arrival(stock, 0.9 if "averaged" in name else None)
    assert_allclose(
        by_key(tx, *trained(compiled(tx), start(tx))), expected, atol=1e-3, equal_nan=True
    )


HOLDING = jx.multi_steps(jx.adam(0.05), 3, {"items": 12, "bias": 12, "head": None})


@pytest.mark.slow
def test_a_renewed_row_loses_the_gradients_that_were_held_for_it():
    tx = jx.multi_steps(jx.sgd(0.1), 2, {"items": 12, "bias": 12, "head": None})
    run, carry, is_given = compiled(tx), start(tx, capacity=1), np.arange(12).reshape(4, 3) == 0
    carry = run(*carry, jx.split_keys(np.full((4, 3), 7)), is_given)
    _, params, _ = run(*carry, jx.split_keys(np.full((4, 3), 8)), is_given)
    once = jax.grad(loss)(new_params(8), np.zeros((4, 3), int), is_given)
    assert_allclose(params["items"][0], 0.5 - 0.1 * once["items"][0] / 2, rtol=1e-5)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    "tx",
    [
        *(PAIRS[x][0] for x in ("averaged adamw", "clipped adagrad", "averaged lazy")),
        HOLDING,
        jx.per_row(optax.contrib.schedule_free_adamw(0.1)),
    ],
)
def test_nothing_is_copied_and_no_temporary_grows_with_the_capacity(tx):
    carry = jax.eval_shape(lambda: start(tx, 2**22))
    lowered = compiled(tx).lower(*carry, jx.split_keys(IDS[0]), IS_GIVEN[0])
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**21


@pytest.mark.slow
@pytest.mark.parametrize("tx", [HOLDING, PAIRS["averaged adamw"][0], jx.per_row(optax.lamb(0.1))])
def test_a_run_that_grows_on_the_way_trains_as_one_that_was_large_from_the_start(tx):
    run = compiled(tx)
    vocab, params, state = trained(run, start(tx), range(4))
    tables = {"items": True, "bias": True, "head": False}
    grown = trained(run, vocab.grow(512, tx, state, params, tables), range(4, STEPS))
    expected = by_key(tx, *trained(run, start(tx, 512)))
    assert_allclose(by_key(tx, *grown), expected, atol=1e-4, equal_nan=True)


def test_each_renewed_row_of_each_table_is_drawn_anew():
    tx, params = jx.adagrad(0.1), [jnp.zeros((400, 2)), jnp.zeros((400, 2))]
    ids = np.where(np.arange(400) % 4 == 0, -1, np.arange(400))
    init = jax.nn.initializers.normal(1.0)
    drawn, _ = jx.renew_rows(tx, tx.init(params), params, ids, init, jax.random.key(0))
    assert np.unique(np.array(drawn)[:, ids >= 0]).size == 1200
    assert not np.array(drawn)[:, ids < 0].any()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jx.jit(f)])
def test_a_table_that_is_too_short_is_refused(wrap):
    tx, params = jx.sgd(0.1), new_params(CAPACITY)
    with pytest.raises(ValueError, match=rf"has shape \({CAPACITY},.*vocab.num_rows = 72"):
        wrap(partial(step, tx))(
            jx.vocabulary(CAPACITY), params, tx.init(params), jx.split_keys(IDS[0]), IS_GIVEN[0]
        )


def scanned(vocab, keys):
    def assigned(vocab, keys):
        vocab, _, fresh = vocab.assign(keys)
        return vocab, fresh

    return jax.lax.scan(assigned, vocab, keys)[1][0]


@pytest.mark.parametrize("jit", [jax.jit, jx.jit])
@pytest.mark.parametrize(
    "fresh_from",
    [
        lambda vocab, keys: vocab.assign(keys)[2],
        lambda vocab, keys: jax.device_get(jax.jit(vocab.assign)(keys)[2]),
        lambda vocab, keys: jx.jit(vocab.assign)(keys)[2][:, 0].reshape(2, 2).T.flatten(),
        scanned,
    ],
)
def test_it_is_refused_however_the_calls_are_split_among_jits(fresh_from, jit):
    tx, table = jx.sgd(0.1), jnp.zeros((CAPACITY, 2))
    fresh = fresh_from(jx.vocabulary(CAPACITY), jx.split_keys(IDS[0]))
    with pytest.raises(ValueError, match="num_rows = 72"):
        jit(partial(jx.renew_rows, tx, init=INIT["bias"]))(
            tx.init(table), table, fresh, key=jax.random.key(0)
        )


def test_a_longer_table_trains_split_over_three_devices_and_grows():
    tx = jx.adagrad(0.1)
    with jax.set_mesh(jax.make_mesh((3,), ("x",), (AxisType.Auto,))):
        specs = {"items": jax.P("x"), "bias": jax.P("x"), "head": jax.P()}
        params = jax.device_put(new_params(75), specs)
        found = trained(compiled(tx), (jx.vocabulary(CAPACITY), params, tx.init(params)))
        vocab, params, state = found
        tables = {"items": True, "bias": True, "head": False}
        grown = vocab.grow(128, tx, state, params, tables)
        assert grown[0].num_rows == 136 and grown[1]["items"].addressable_data(0).shape[0] == 46
    assert_as_on_one_device(tx, found)
    assert_array_equal(*(by_key(tx, *jax.device_get(x)) for x in (grown, found)), equal_nan=True)


def assert_as_on_one_device(tx, found):
    expected = trained(compiled(tx), start(tx))
    jax.tree.map(assert_array_equal, found[0], expected[0])
    assert_allclose(
        by_key(tx, *jax.device_get(found)), by_key(tx, *expected), atol=1e-4, equal_nan=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_table_and_a_split_batch_get_the_rows_of_one_device(kind):
    tx, mesh = jx.adam(0.05, eps=1e-3), jax.make_mesh((2,), ("x",), (kind,))

    def sharded_step(vocab, params, state, keys, is_given):
        vocab, rows, fresh = vocab.assign(keys, is_given)
        ids = {"items": fresh, "bias": fresh, "head": None}
        params, state = jx.renew_rows(tx, state, params, ids, INIT, jax.random.key(0))
        own = jax.sharding.auto_axes(loss, out_sharding=jax.P()) if mesh.explicit_axes else loss
        return vocab, *jx.step(tx, jax.grad(own)(params, rows, is_given), state, params)

    jitted = jx.jit(sharded_step, strict=True, donate_argnums=(0, 1, 2))
    with jax.set_mesh(mesh):
        vocab, params, _ = start(tx)
        params = jax.device_put(params, {"items": jax.P("x"), "bias": jax.P("x"), "head": jax.P()})

        def run(vocab, params, state, *batch):
            return jitted(vocab, params, state, *jax.device_put(batch, jax.P("x")))

        found = trained(run, (vocab, params, tx.init(params)))
        assert found[1]["items"].sharding.spec[0] == "x"
        assert found[0].slots.keys.sharding.is_fully_replicated
        vocab, params, state = found
        grown = vocab.grow(128, tx, state, params, {"items": True, "bias": True, "head": False})
        assert grown[1]["items"].sharding.spec[0] == grown[2].mu["items"].sharding.spec[0] == "x"
    assert_as_on_one_device(tx, found)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("check_vma", [True, False])
def test_replicas_under_shard_map_assign_and_renew_the_whole_batch(check_vma):
    tx, mesh = jx.adagrad(0.1), jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    whole, split = jax.P(), jax.P("x")

    def assigned(vocab, params, state, keys, axis_name=None):
        vocab, rows, fresh = vocab.assign(keys, axis_name=axis_name)
        init, key = jax.nn.initializers.normal(1.0), jax.random.key(0)
        return vocab, jx.renew_rows(tx, state, params, fresh, init, key, axis_name), rows, fresh

    vocab = jx.vocabulary(16, admit_after=2)
    table = jnp.zeros((vocab.num_rows, 2))
    given = vocab, table, tx.init(table), jx.split_keys(KEYS[IDS[0] % 7])
    specs = {"in_specs": (whole, whole, whole, split), "out_specs": (whole, whole, split, split)}
    mapped = partial(jax.shard_map, mesh=mesh, check_vma=check_vma, **specs)
    if not check_vma:
        with pytest.raises(ValueError, match="Pass axis_name"):
            jax.jit(mapped(assigned))(*given)
    found = jax.jit(mapped(partial(assigned, axis_name=None if check_vma else "x")))(*given)
    jax.tree.map(assert_array_equal, found, jax.jit(assigned)(*given))
    assert found[0].stats().size > 1


def test_workers_under_vmap_share_one_vocabulary_by_its_axis_name():
    vocab, keys = jx.vocabulary(16), jx.split_keys(KEYS[IDS[0] % 7])
    each, rows, fresh = jax.vmap(partial(vocab.assign, axis_name="w"), axis_name="w")(keys)
    found = jax.tree.map(lambda x: x[3], each), rows, fresh
    jax.tree.map(assert_array_equal, found, vocab.assign(keys))
