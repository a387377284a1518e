"""A table that has lagged, against the same optimizer with `lazy=False`, and against Optax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from jaxopt_ext._engine import lag
from tests.catch_up.common import lags
from tests.compare import assert_close, assert_same_bits
from tests.training import normal, random_rows, run, scattered, train

ROWS, STEPS = 16, 40
PARAMS = {"table": normal(0, ROWS, 4), "head": normal(1, 4), "gain": np.float32(1)}
IDS, VALUES = random_rows(2, STEPS, 2, (ROWS, 4))
DENSE = {"table": scattered(IDS, VALUES, ROWS), "head": VALUES[:, 0], "gain": VALUES[:, 0, 0]}
GRADS = DENSE | {"table": jx.RowSparse(IDS, VALUES, ROWS)}
TABLE_ONLY = {"table": True, "head": False, "gain": False}
RATE = optax.cosine_decay_schedule(0.05, 50)
PLAIN = type(jnp.ones(1))


def lagging(tx, params=PARAMS, state=None, ids=IDS, values=VALUES):
    """After a call for each step, in which the table's gradient comes from a lookup."""

    @jx.jit(strict=True)
    def step(params, state, ids, values):
        def loss(params):
            rows = (
                params["table"].at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            )
            return (
                (rows * values).sum() + params["head"] @ values[0] + params["gain"] * values[0, 0]
            )

        return jx.step(tx, jax.grad(loss)(params), state, params)

    state = tx.init(params) if state is None else state
    for batch in zip(ids, values, strict=True):
        params, state = step(params, state, *batch)
    assert lags(params["table"])
    return params, state


def settled(tx, params=PARAMS):
    return jx.settle(tx, *lagging(tx, params)[::-1])


# From a function of the rate that builds an optimizer.
WRAPPERS = {
    "none": lambda f: f(RATE),
    "chain": lambda f: optax.chain(optax.clip_by_global_norm(1.0), f(0.05)),
    "jx.chain": lambda f: jx.chain(optax.clip(1.0), f(0.05)),
    "masked": lambda f: optax.masked(f(0.05), TABLE_ONLY),
    "partition": lambda f: optax.partition({True: f(RATE), False: f(0.01)}, TABLE_ONLY),
    "inject_hyperparams": lambda f: optax.inject_hyperparams(lambda x: f(x / 2))(0.1),
    "apply_if_finite": lambda f: optax.apply_if_finite(f(0.05), 1),
    "multi_steps": lambda f: jx.multi_steps(f(0.05), 3, {"table": 2, "head": None, "gain": None}),
    "a scale after it": lambda f: optax.chain(f(1.0), optax.scale(0.05)),
    "jit": lambda f: (tx := f(0.05))._replace(update=jax.jit(tx.update)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_every_row_ends_where_the_dense_optimizer_has_it(wrapper):
    ours, dense = (WRAPPERS[wrapper](partial(jx.adam, catch_up=x, lazy=x)) for x in (True, False))
    assert_close(settled(ours)[0], run(lambda: train(jx.chain(dense), PARAMS, GRADS)[0]), atol=2e-5)


def test_it_gives_plain_arrays_with_the_moments_of_optax_and_training_goes_on():
    tx, twin = jx.adam(RATE, nesterov=True), optax.nadam(RATE)
    params, state = settled(tx)
    assert {type(x) for x in jax.tree.leaves((params, state))} == {PLAIN}
    expected, theirs = run(lambda: train(twin, PARAMS, DENSE))
    assert_close((params, state.mu, state.nu), (expected, *theirs[0][1:]), atol=2e-5)
    later, _ = run(lambda: train(twin, expected, DENSE, state=theirs))
    assert_close(lagging(tx, params, state)[0], later, atol=2e-5)


OPTIONS = {
    "momentum and decay": partial(jx.sgd, 0.05, 0.9, weight_decay=0.001),
    "decay alone": partial(jx.sgd, RATE, weight_decay=0.1),
    "lr_in_momentum": partial(jx.sgd, RATE, 0.9, lr_in_momentum=True),
    "a decay mask": partial(jx.adamw, RATE, 0, weight_decay=0.5, mask=TABLE_ONLY),
    "a masked table": partial(
        jx.adamw, RATE, weight_decay=0.5, mask={k: k == "head" for k in PARAMS}
    ),
    "16-bit state": partial(jx.adam, 0.01, state_dtype="bfloat16"),
}
INEXACT = {"16-bit state": 0.005}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow
def test_it_works_with_every_option_and_a_second_time_changes_nothing(name):
    tx = OPTIONS[name](catch_up=True)
    params, state = settled(tx)
    expected, _ = run(lambda: train(OPTIONS[name](lazy=False), PARAMS, GRADS))
    assert_close(params, expected, atol=INEXACT.get(name, 1e-5))
    assert state.count == STEPS
    assert_same_bits(jx.settle(tx, state, params), (params, state))


def test_a_16_bit_table_is_rounded_without_bias():
    tx = jx.sgd(2**-10, weight_decay=1.0)
    ones, idle = np.ones((1000, 20), jnp.bfloat16), jx.RowSparse([-1], np.ones((1, 20)), 1000)
    table, _ = jx.jit(partial(jx.step, tx))(idle, tx.init(ones), ones)
    assert lags(table) and table.dtype == jnp.bfloat16
    assert np.asarray(table, float).mean() == pytest.approx(1 - 2**-10, abs=5e-5)


def test_with_ids_or_under_a_trace_it_does_nothing():
    tx = jx.adam(0.1)
    params, state = lagging(tx)
    same, _ = jx.settle(tx, state, params, {"table": np.int32([-3]), "head": None, "gain": None})
    assert lags(same["table"]) and not jax.make_jaxpr(partial(jx.settle, tx))(state, params).eqns


def test_it_takes_any_wrapper():
    tx = optax.contrib.sam(jx.adamw(0.01), optax.sgd(0.05))
    assert_same_bits(jx.settle(tx, tx.init(PARAMS), PARAMS)[0], PARAMS)


@pytest.mark.parametrize("tx", [jx.adam(0.1), jx.adagrad(0.1)], ids=["catch_up", "no history"])
def test_no_result_shares_a_buffer_with_a_plain_argument(tx):
    params = {"table": jnp.ones((10, 4)), "head": jnp.ones(4)}
    state, ids = tx.init(params), {"table": np.int32([1]), "head": None}
    results = [jx.settle(tx, state, params)]
    results += [jx.resize(tx, state, params), jx.reset_rows(tx, state, params, ids)]
    results += [jx.migrate(tx, state, params)]
    jax.block_until_ready(results)
    for x in jax.tree.leaves((params, state)):
        x.delete()
    assert not any(x.is_deleted() for x in jax.tree.leaves(results))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_sharded_table_settles_where_it_lies(axis_type):
    tx = jx.adamw(0.1, weight_decay=0.1)
    step, grad = jx.jit(partial(jx.step, tx)), jx.RowSparse(IDS[0], VALUES[0], ROWS)
    by_rows = NamedSharding(jax.make_mesh((4,), ("rows",), (axis_type,)), jax.P("rows"))
    table = jax.device_put(PARAMS["table"], by_rows)
    table, state = step(grad, tx.init(table), table)
    settling = jax.jit(lag.settled).lower(table.table.stored, table.table.group.history)
    assert "all-" not in settling.compile().as_text()
    found = jx.settle(tx, state, table)
    for x in jax.tree.leaves(found):
        assert x.ndim < 2 or x.sharding.is_equivalent_to(by_rows, 2)
    assert_close(found, step(grad, tx.init(PARAMS["table"]), PARAMS["table"]))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("shape", [(100_000, 16), (2, 50_000, 16)], ids=["a table", "a stack"])
@pytest.mark.parametrize("make", [jx.adamw, jx.adadelta, partial(jx.sgd, momentum=0.9)])
def test_it_settles_in_place(make, shape, implementation):
    tx, table = make(0.1, implementation=implementation), jnp.ones(shape)
    grad = jax.grad(lambda table, ids: table[..., ids, :].sum())
    step = jx.jit(lambda x, state, ids: jx.step(tx, grad(x, ids), state, x), donate_argnums=(0, 1))
    table, state = step(table, tx.init(table), jnp.arange(4))
    slot = jax.tree.leaves(state)[1]
    given = slot.table.stored, slot.table.group.history
    memory = jax.jit(lag.settled, donate_argnums=0).lower(*given).compile().memory_analysis()
    assert memory.temp_size_in_bytes < table.nbytes / 4
    address = slot.stored.unsafe_buffer_pointer()
    assert jax.tree.leaves(jx.settle(tx, state, table)[1])[1].unsafe_buffer_pointer() == address
