"""`jx.averaged`, against an average that is taken of every row after every dense step."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.compare import assert_allclose

ROWS, WIDTH, STEPS, DECAY = 2048, 4, 120, 0.97
RNG = np.random.default_rng(0)
TABLE, TARGET = RNG.standard_normal((2, ROWS, WIDTH), np.float32)
IDS = (RNG.zipf(1.3, (STEPS, 16)) % ROWS).astype(np.int32)
SCHEDULE = optax.linear_schedule(0.1, 0.01, STEPS)


def gradient(table, ids):
    target = jnp.asarray(TARGET)[ids]
    return jax.grad(lambda t: ((t[ids].astype(jnp.float32) - target) ** 2).sum())(table)


def unchanged(table, ids):
    return table


def dense_run(tx, decay=DECAY, after=unchanged, lazy=False):
    def step(carry, given):
        (table, state, average), (count, ids) = carry, given
        updates, new = tx.update(gradient(table, ids), state, table)
        if lazy:
            listed = jnp.zeros((ROWS, 1), bool).at[ids].set(True)
            keep = lambda x, old: jnp.where(listed, x, old) if x.ndim == 2 else x
            updates, new = jax.tree.map(keep, (updates, new), (0 * updates, state))
        table = optax.apply_updates(table, updates)
        kept = decay(count) if callable(decay) else decay
        return (after(table, ids), new, kept * average + (1 - kept) * table), None

    start = jnp.asarray(TABLE), tx.init(jnp.asarray(TABLE)), jnp.asarray(TABLE)
    (table, _, average), _ = jax.lax.scan(step, start, (jnp.arange(STEPS), IDS))
    return table, average


def step_of(tx, after=unchanged):
    def step(table, state, ids):
        updates, state = tx.update(gradient(table, ids), state, table)
        return after(optax.apply_updates(table, updates), ids), state

    return step


def sparse(step):
    return jx.jit(step, strict=True)


def trained(step, table, state, batches=IDS):
    for ids in batches:
        table, state = step(table, state, ids)
    return table, state


def average_in(state):
    return optax.tree.get(state, "average")


def run(tx, after=unchanged, compiled=sparse, table=TABLE):
    table = jnp.asarray(table)
    table, state = trained(compiled(step_of(tx, after)), table, tx.init(table))
    return table, average_in(state)


def assert_near(found, expected, share=1e-3):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= share * np.linalg.norm(theirs - TABLE)


PAIRS = {
    "adamw": (jx.adamw(SCHEDULE, weight_decay=0.1), optax.adamw(SCHEDULE, weight_decay=0.1)),
    "adagrad": (jx.adagrad(0.1), optax.adagrad(0.1)),
    "adam": (jx.adam(0.05, nesterov=True), optax.adam(0.05, nesterov=True)),
    "sgd": (jx.sgd(0.01), optax.sgd(0.01)),
    "momentum": (
        jx.sgd(0.002, 0.9, weight_decay=0.1),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.002, 0.9)),
    ),
    "adadelta": (jx.adadelta(1.0), optax.adadelta(1.0)),
    "rowwise_adam": (jx.rowwise_adam(0.05), jx.rowwise_adam(0.05, lazy=False)),
    "rowwise_adagrad": (jx.rowwise_adagrad(0.1), jx.rowwise_adagrad(0.1, lazy=False)),
    "ftrl": (jx.ftrl(0.1), jx.ftrl(0.1, lazy=False)),
    "group_ftrl": (jx.group_ftrl(0.1), jx.group_ftrl(0.1, lazy=False)),
    "a chain": (
        optax.chain(optax.clip_by_global_norm(1.0), jx.adagrad(0.1)),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
    ),
    "a chain that catches up": (
        optax.chain(optax.clip(1.0), jx.adam(1.0), optax.scale_by_schedule(SCHEDULE)),
        optax.chain(optax.clip(1.0), optax.adam(1.0), optax.scale_by_schedule(SCHEDULE)),
    ),
    "xla": (jx.adam(0.05, implementation="xla"), optax.adam(0.05)),
    "mosaic": (jx.adam(0.05, implementation="mosaic"), optax.adam(0.05)),
}


@pytest.mark.sweep(11)
@pytest.mark.parametrize("name", PAIRS)
def test_it_is_the_dense_average_of_the_dense_run(name):
    ours, stock = PAIRS[name]
    assert_near(run(jx.averaged(ours, DECAY)), dense_run(stock))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("ours", [jx.adam(0.05, catch_up=False), jx.lazy(optax.adam(0.05))])
def test_the_idle_rows_of_a_lazy_optimizer_are_averaged_too(ours):
    assert_near(run(jx.averaged(ours, DECAY)), dense_run(optax.adam(0.05), lazy=True))


def test_a_scale_that_comes_after_it_is_taken_in_and_reported():
    scale = optax.scale_by_schedule(SCHEDULE)
    with pytest.warns(UserWarning, match="changed by mul.*around the whole chain"):
        found = run(optax.chain(jx.averaged(jx.adam(1.0), 0.5), scale))
    expected = dense_run(optax.chain(optax.adam(1.0), scale), 0.5)
    assert_near(found, expected)
    cured = jx.averaged(optax.chain(jx.adam(1.0), scale), 0.5)
    assert_near(run(cured, compiled=jax.jit), expected)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", ["adagrad", "adam"])
def test_a_write_to_idle_rows_does_not_reach_back_into_their_average(name):
    def bumped(table, ids):
        return table.at[ids[:1] + 1000].add(1.0)

    ours, stock = PAIRS[name]
    assert_near(run(jx.averaged(ours, 0.999), bumped), dense_run(stock, 0.999, bumped))


def test_a_lookup_of_the_average_inside_the_step_is_up_to_date():
    tx, table = jx.averaged(jx.adam(0.05), DECAY), jnp.asarray(TABLE)
    step = sparse(lambda table, state, ids: (*step_of(tx)(table, state, ids), state.average[ids]))
    state = tx.init(table)
    for ids in IDS:
        table, state, _ = step(table, state, ids)
    rare = jnp.arange(100, 116)
    expected = dense_run(optax.adam(0.05))[1][rare]
    assert_allclose(step(table, state, rare)[2], expected, atol=1e-4)


@pytest.mark.slow
def test_an_injected_decay_follows_its_schedule_under_partition():
    decay = optax.linear_schedule(0.0, 0.99, STEPS)
    inject = optax.inject_hyperparams(lambda rate, decay: jx.averaged(jx.adam(rate), decay))
    tx = optax.partition({"own": inject(0.05, decay), "other": jx.sgd(1.0)}, "own")
    assert_near(run(tx), dense_run(optax.adam(0.05), decay))


def test_a_decay_of_one_on_some_steps_leaves_them_out():
    def decay(count):
        return jnp.where(count % 3 == 0, 0.5, 1.0)

    found = run(jx.averaged(jx.sgd(0.005, 0.9), decay))
    assert_near(found, dense_run(optax.sgd(0.005, 0.9), decay))


@pytest.mark.slow
def test_around_a_wrapper_that_skips_steps_it_is_dense_and_names_the_cure():
    with pytest.warns(UserWarning, match="Put jx.averaged inside any wrapper"):
        found = run(jx.averaged(optax.apply_if_finite(jx.adam(0.05), 1), DECAY), compiled=jx.jit)
    expected = dense_run(optax.adam(0.05))
    assert_near(found, expected)
    assert_near(run(optax.apply_if_finite(jx.averaged(jx.adam(0.05), DECAY), 1)), expected)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", ["adamw", "adagrad"])
def test_settling_and_pickling_on_the_way_change_nothing(name):
    tx, table = jx.averaged(PAIRS[name][0], DECAY), jnp.asarray(TABLE)
    step, state = sparse(step_of(tx)), tx.init(table)
    for batches, ids in zip(np.split(IDS, 3), (None, IDS[79], None), strict=True):
        table, state = trained(step, table, state, batches)
        table, state = jx.settle(tx, state, table, ids)
        table, state = jx.settle(tx, pickle.loads(pickle.dumps(state)), table, ids)
    assert_near((table, state.average), dense_run(PAIRS[name][1]))


@pytest.mark.slow
def test_a_new_or_reset_row_is_averaged_from_the_weights_that_it_is_given():
    tx, table = jx.averaged(jx.adam(0.05), DECAY), jnp.asarray(TABLE)
    table, state = trained(sparse(step_of(tx)), table, tx.init(table), IDS[:10])
    table = jnp.concatenate([table, jnp.full((2, WIDTH), 3.0)])
    table = table.at[1].set(7.0)
    state = jx.reset_rows(tx, jx.resize(tx, state, table), table, jnp.array([1]))
    table, state = trained(sparse(step_of(tx)), table, state, IDS[:3] + 1)
    assert state.average[jnp.array([1, ROWS, ROWS + 1]), 0].tolist() == [7, 3, 3]


@pytest.mark.slow
def test_a_16_bit_table_has_an_average_of_32_bits():
    table, average = run(jx.averaged(jx.adam(0.05), DECAY), table=TABLE.astype(jnp.bfloat16))
    assert (table.dtype, average.dtype) == (jnp.bfloat16, jnp.float32)
    assert_near([average], dense_run(optax.adam(0.05))[1:], share=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "adagrad"])
def test_a_sharded_table_has_a_sharded_average(name):
    ours, stock = PAIRS[name]
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    table = jax.device_put(TABLE, jax.NamedSharding(mesh, jax.P("x")))
    found = run(jx.averaged(ours, DECAY), table=table)
    assert_near(found, dense_run(stock))
    assert found[1].sharding.is_equivalent_to(table.sharding, 2)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", ["adamw", "adagrad"])
def test_a_step_has_no_table_sized_temporary(name):
    tx, table = jx.averaged(PAIRS[name][0], DECAY), jax.ShapeDtypeStruct((10**6, WIDTH), "float32")
    step = jx.jit(step_of(tx), strict=True, donate_argnums=(0, 1))
    compiled = step.lower(table, jax.eval_shape(tx.init, table), IDS[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**6


@pytest.mark.parametrize("decay", [1.0, -0.1, None, np.full(2, 0.5), "0.9"])
def test_a_bad_decay_is_refused_by_name(decay):
    with pytest.raises((TypeError, ValueError), match="decay"):
        jx.averaged(jx.adam(0.1), decay)


def test_the_state_of_the_optimizer_alone_is_refused():
    table = jnp.ones(3)
    with pytest.raises(TypeError, match=r"jx\.averaged needs its own AverageState"):
        jx.averaged(jx.adam(0.1), DECAY).update(table, jx.adam(0.1).init(table), table)
