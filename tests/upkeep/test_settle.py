"""`settle` against the same optimizer with `lazy=False`, and against Optax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.training import (
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    normal,
    random_rows,
    run,
    scattered,
    train,
)

ROWS, STEPS = 16, 40
PARAMS = {"table": normal(0, ROWS, 4), "head": normal(1, 4), "gain": np.float32(1)}
IDS, VALUES = random_rows(2, STEPS, 2, (ROWS, 4))
GRADS = {"table": jx.RowSparse(IDS, VALUES, ROWS), "head": VALUES[:, 0], "gain": VALUES[:, 0, 0]}
DENSE = GRADS | {"table": scattered(IDS, VALUES, ROWS)}
TABLE_ONLY = {"table": True, "head": False, "gain": False}
RATE = optax.cosine_decay_schedule(0.05, 50)


def settled(tx, params=PARAMS, grads=GRADS):
    params, state = train(jx.chain(tx), params, grads)
    return jx.settle(tx, state[0], params)


def test_a_row_that_was_never_listed_takes_all_its_decay():
    tx, ones = jx.adamw(0.01, weight_decay=0.1, catch_up=True), np.ones((2, 4), np.float32)
    grads = jx.RowSparse(np.zeros((3000, 1), int), np.ones((3000, 1, 4)), 2)
    table, state = run(lambda: train(tx, ones, grads))
    assert jx.settle(tx, state, table)[0][1] == pytest.approx([0.0497] * 4, abs=2e-5)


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
    def both():
        ours, dense = (
            WRAPPERS[wrapper](partial(jx.adam, catch_up=x, lazy=x)) for x in (True, False)
        )
        return settled(ours)[0], train(jx.chain(dense), PARAMS, GRADS)[0]

    assert_close(*run(both), atol=2e-5)


def test_the_moments_are_those_of_optax_and_training_goes_on():
    tx, twin = jx.adam(RATE, nesterov=True, catch_up=True), optax.nadam(RATE)

    def both():
        params, state = settled(tx)
        expected, theirs = train(twin, PARAMS, DENSE)
        again = train(tx, params, GRADS, state=state)
        found = params, state.mu, state.nu, jx.settle(tx, again[1], again[0])[0]
        return found, (expected, *theirs[0][1:], train(twin, expected, DENSE, state=theirs)[0])

    assert_close(*run(both), atol=2e-5)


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
    params, state = run(lambda: settled(tx))
    expected, _ = run(lambda: train(OPTIONS[name](lazy=False), PARAMS, GRADS))
    assert_close(params, expected, atol=INEXACT.get(name, 1e-5))
    assert state.count == STEPS
    assert_close(run(partial(jx.settle, tx), state, params), (params, state), rtol=1e-6, atol=0)
    assert_same_bits(run(partial(jx.settle, tx), state, params)[0], params)


def test_a_16_bit_table_is_rounded_without_bias():
    tx = jx.sgd(2**-10, weight_decay=1.0, catch_up=True, stochastic_rounding=True)
    ones, idle = np.ones((1000, 20), jnp.bfloat16), jx.RowSparse([[-1]], np.ones((1, 1, 20)), 1000)
    table, _ = run(lambda: settled(tx, ones, idle))
    assert table.dtype == jnp.bfloat16
    assert table.astype(float).mean() == pytest.approx(1 - 2**-10, abs=5e-5)


def test_it_needs_no_workers_and_no_loss_and_changes_nothing_else():
    inner = jx.sgd(0.25, 0.5)
    tx = optax.chain(jx.aggregate("workers"), inner, optax.contrib.reduce_on_plateau(patience=1))
    ones = np.ones(100, np.float32)
    state = tx.init(ones)
    grads = jx.RowSparse([[0], [-1]], np.ones((2, 1)), 100)
    table, own = run(lambda: train(inner, ones, grads))
    table, new = jx.settle(tx, (state[0], own, state[2]), table)
    assert table[0] == pytest.approx(1 - 0.25 * 1.5)
    assert_same_bits(new[2], state[2])


def test_with_ids_it_settles_only_those_rows():
    tx, stack = jx.adamw(RATE, weight_decay=0.5), np.ones((2, 300, 4), np.float32)
    params = {"table": np.tile(PARAMS["table"], (20, 1)), "stack": stack}

    def step(carry, ids):
        loss = lambda p: jnp.sin(p["table"][ids] + p["stack"][1, ids]).sum()
        return jx.step(tx, jax.grad(loss)(carry[0]), carry[1], carry[0]), None

    def all_ways():
        (stored, state), _ = jax.lax.scan(jx.sparsify(step), (params, tx.init(params)), abs(IDS))
        ids = {"table": np.int32([[3, -1], [3, 200]]), "stack": np.int32([1])}
        some, later = jx.settle(tx, state, stored, ids)
        return stored, some, jx.settle(tx, state, stored)[0], jx.settle(tx, later, some)[0]

    stored, some, every, twice = run(all_ways)
    assert_close(twice, every)
    for name, rows in (("table", [3, 200]), ("stack", [1])):
        assert_close(some[name][rows], every[name][rows])
        assert not np.allclose(some[name][rows], stored[name][rows])
        assert_same_bits(np.delete(some[name], rows, 0), np.delete(stored[name], rows, 0))


@pytest.mark.parametrize("tx", [jx.adam(0.1), jx.adagrad(0.1)], ids=["catch_up", "no history"])
def test_no_result_shares_a_buffer_with_an_argument(tx):
    params = {"table": jnp.ones((10, 4)), "head": jnp.ones(4)}
    state, ids = tx.init(params), {"table": np.int32([1]), "head": None}
    results = [jx.settle(tx, state, params, x) for x in (None, ids)]
    results += [jx.resize(tx, state, params), jx.reset_rows(tx, state, params, ids)]
    results += [jx.migrate(tx, state, params)]
    jax.block_until_ready(results)
    for x in jax.tree.leaves((params, state)):
        x.delete()
    assert not any(x.is_deleted() for x in jax.tree.leaves(results))


def test_between_the_steps_of_optax_multi_steps_too():
    inner = jx.sgd(0.5, weight_decay=1.0, catch_up=True)
    tx, ones = optax.MultiSteps(inner, 3), np.ones(1, np.float32)
    _, own = inner.update(jx.RowSparse([-1], ones, 1), inner.init(ones), ones)
    assert jx.settle(tx, tx.init(ones)._replace(inner_opt_state=own), ones)[0][0] == 0.5


def test_other_optimizers_have_nothing_to_settle():
    for tx in [optax.adam(0.1), *(make() for make in OPTIMIZERS.values())]:
        state = jax.eval_shape(tx.init, PARAMS)
        assert not jax.make_jaxpr(partial(jx.settle, tx))(state, PARAMS).eqns


@pytest.mark.parametrize(
    ("tx", "params"),
    [
        (optax.flatten(jx.adam(0.1)), PARAMS),
        (optax.flatten(jx.adam(0.1)), PARAMS["table"]),
        (optax.lookahead(jx.adam(0.1), 2, 0.5), optax.LookaheadParams(PARAMS, PARAMS)),
    ],
)
def test_a_wrapper_that_hides_the_parameters_is_refused(tx, params):
    with pytest.raises(ValueError, match="changes the parameters"):
        jax.eval_shape(lambda: jx.settle(tx, tx.init(params), params))


def test_swapped_arguments_are_refused():
    tx = jx.adam(0.1, catch_up=True)
    with pytest.raises(TypeError, match="params holds an optimizer's state"):
        jx.settle(tx, PARAMS, tx.init(PARAMS))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_sharded_table_settles_where_it_lies(axis_type):
    tx = jx.adamw(RATE, weight_decay=0.1, catch_up=True)
    table, state = run(lambda: train(tx, PARAMS["table"], GRADS["table"]))
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,))
    place = lambda x: jax.device_put(
        x, NamedSharding(mesh, jax.P("rows") if x.ndim == 2 else jax.P())
    )
    given = jax.tree.map(place, (state, table))
    compiled = jax.jit(partial(jx.settle, tx)).lower(*given).compile()
    assert "all-" not in compiled.as_text()
    for found in (compiled(*given), jx.settle(tx, *given)):
        for x in jax.tree.leaves(found):
            assert x.ndim < 2 or x.sharding.is_equivalent_to(given[1].sharding, 2)
        assert_close(found, run(partial(jx.settle, tx), state, table))


@pytest.mark.parametrize("ids", [None, np.arange(8)], ids=["all", "some"])
def test_a_donated_table_settles_in_place(ids):
    tx, table = jx.adamw(0.1, catch_up=True), jax.ShapeDtypeStruct((100_000, 16), "float32")
    settle = jax.jit(lambda table, state: jx.settle(tx, state, table, ids), donate_argnums=(0, 1))
    memory = settle.lower(table, jax.eval_shape(tx.init, table)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < table.size * 4 / 10


def test_it_may_follow_a_step_inside_sparsify():
    tx = jx.adamw(0.1, weight_decay=0.1, catch_up=True)

    def step(table, ids):
        grad = jax.grad(lambda table: (table[ids] ** 2).sum())(table)
        return jx.step(tx, grad, tx.init(table), table)

    found = run(
        jx.sparsify(lambda *x: jx.settle(tx, *step(*x)[::-1])[0], strict=True),
        PARAMS["table"],
        IDS[3] % ROWS,
    )
    assert_close(found, run(step, PARAMS["table"], IDS[3] % ROWS)[0])


def test_an_nnx_model_settles():
    model = nnx.Embed(4, 2, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    tx = jx.sgd(0.5, weight_decay=1.0, catch_up=True)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    @jx.sparsify
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.array([0])).sum())(model))

    step(model, optimizer)
    params, state = nnx.as_pure((nnx.state(model, nnx.Param), optimizer.opt_state))
    params, state = jx.settle(tx, state, params)
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(state))
    step(model, optimizer)
    params, state = nnx.as_pure((nnx.state(model, nnx.Param), optimizer.opt_state))
    assert jx.settle(tx, state, params)[0]["embedding"][:, 0].tolist() == [-0.5, 0.25, 0.25, 0.25]
