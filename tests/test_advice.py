"""Each error and warning is provoked, and its advice is followed, from a state that has trained."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_ext as jx
from tests.compare import assert_allclose, assert_close
from tests.sparsify.common import training_step
from tests.training import normal, run

TABLE, IDS = normal(0, 8, 2), np.array([1, 1, 5])
ONES = np.ones_like(TABLE)
ROWS = jx.RowSparse(IDS, normal(1, 3, 2), 8)


@pytest.fixture(autouse=True)
def every_warning_is_an_error():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def advised(advice):
    return pytest.raises((TypeError, ValueError, UserWarning), match=advice)


def step(tx, grads, state, params):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jx.jit is not around")
        return run(partial(jx.step, tx), grads, state, params)


def trained(tx, params=TABLE):
    return step(tx, jax.tree.map(np.ones_like, params), tx.init(params), params)


def lookup(table, ids):
    return jnp.sin(table[ids]).sum()


def optax_after(tx, *grads, params=TABLE):
    def train(params):
        state = tx.init(params)
        for grad in grads:
            updates, state = tx.update(grad, state, params)
            params = optax.apply_updates(params, updates)
        return params

    return run(train, params)


# A state that does not fit. The cure must give the second step of a run that was never disturbed.


def cast_moments(state, dtype):
    return state._replace(mu=state.mu.astype(dtype), nu=state.nu.astype(dtype))


@pytest.mark.parametrize("saver", [optax.adam(0.1), jx.adam(0.1, catch_up=False)])
def test_another_optimizers_state_is_migrated(saver):
    tx, (params, state) = jx.adam(0.1), trained(saver)
    with advised(r"params, state = jx.migrate\(tx, state, params\)"):
        step(tx, ONES * 3, state, params)
    params, state = jx.migrate(tx, state, params)
    assert_close(step(tx, ONES * 3, state, params)[0], optax_after(optax.adam(0.1), ONES, ONES * 3))


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: jx.multi_steps(tx, 1, None)])
@pytest.mark.parametrize("rows", [5, 12])
def test_the_state_of_a_table_of_another_length_is_resized(wrap, rows):
    tx = wrap(jx.adam(0.1))
    params, state = trained(tx)
    params, grad = np.resize(params, (rows, 2)), np.full((rows, 2), 3, np.float32)
    with advised(r"state = jx.resize\(tx, state, params\)"):
        step(tx, grad, state, params)
    with advised("Call jx.resize first"):
        jx.reset_rows(tx, state, params, np.array([0]))
    new, _ = step(tx, grad, jx.resize(tx, state, params), params)
    assert_close(new[:5], optax_after(optax.adam(0.1), ONES, ONES * 3)[:5])


def test_moments_that_were_cast_are_cast_back():
    tx = jx.adam(0.1)
    params, state = trained(tx)
    state = cast_moments(state, jnp.bfloat16)
    with advised("Cast it to float32"):
        step(tx, ONES * 3, state, params)
    new, _ = step(tx, ONES * 3, cast_moments(state, np.float32), params)
    assert_close(new, optax_after(optax.adam(0.1), ONES, ONES * 3), atol=1e-3)


def test_every_k_is_changed_between_two_steps():
    old, tx = (jx.multi_steps(jx.adam(0.1), every_k, max_ids=3) for every_k in (1, 2))
    params, state = step(old, ROWS, old.init(TABLE), TABLE)
    with advised("when state.mini_step is 0.* the old gradient_step and inner_opt_state"):
        step(tx, ROWS, state, params)
    kept = {"gradient_step": state.gradient_step, "inner_opt_state": state.inner_opt_state}
    state = tx.init(params)._replace(**kept)
    for _ in range(2):
        params, state = step(tx, ROWS, state, params)
    assert state.gradient_step == 2
    assert_close(params, optax_after(optax.adam(0.1), ROWS.todense(), ROWS.todense()))


def test_max_ids_is_raised_with_gradients_held():
    small, tx = (jx.multi_steps(jx.sgd(1.0), 2, max_ids) for max_ids in (1, 3))
    first = jx.RowSparse([2], np.ones((1, 2), np.float32), 8)
    params, state = step(small, first, small.init(TABLE), TABLE)
    with advised(r"Raise its max_ids to 3.*jx.resize"):
        step(small, ROWS, state, params)
    params, _ = step(tx, ROWS, jx.resize(tx, state, params), params)
    assert_close(params, TABLE - (first.todense() + ROWS.todense()) / 2)


# Arguments. The cure must give Optax's result.


def test_a_complex_leaf_is_split_and_keeps_its_imaginary_part():
    params = TABLE * (1 + 2j)
    with advised("optax.contrib.split_real_and_imaginary"):
        jx.adam(0.1).init(params)
    tx, peer = (optax.contrib.split_real_and_imaginary(x.adam(0.1)) for x in (jx, optax))
    expected = optax_after(peer, params, params=params)
    assert_allclose(optax_after(tx, params, params=params), expected, atol=1e-5)


def test_an_integer_leaf_is_masked():
    params = {"table": TABLE, "count": np.int32(3)}
    with advised("leave it out with optax.masked"):
        jx.adam(0.1).init(params)
    tx = optax.masked(jx.adam(0.1), {"table": True, "count": False})
    new = optax_after(tx, {"table": ONES, "count": np.int32(0)}, params=params)
    assert_close(new, {"table": optax_after(optax.adam(0.1), ONES), "count": 3})


def test_a_row_sparse_is_given_the_tables_length():
    tx = jx.sgd(1.0)
    with advised("Pass num_rows=8"):
        step(tx, jx.RowSparse(IDS, ROWS.values, 6), tx.init(TABLE), TABLE)
    assert_close(step(tx, ROWS, tx.init(TABLE), TABLE)[0], TABLE - ROWS.todense())


def test_an_injected_dtype_is_made_static():
    with advised("name it in static_args"):
        optax.inject_hyperparams(jx.adam)(0.1, state_dtype=jnp.float32).init(TABLE)
    tx = optax.inject_hyperparams(jx.adam, static_args="state_dtype")(0.1, state_dtype=jnp.float32)
    assert_close(optax_after(tx, ONES), optax_after(optax.adam(0.1), ONES))


def test_injected_betas_are_kept_in_float32():
    params = jnp.asarray(TABLE, jnp.bfloat16)
    with advised("hyperparam_dtype=jnp.float32"):
        trained(optax.inject_hyperparams(jx.adam)(0.1), params)
    new, _ = trained(optax.inject_hyperparams(jx.adam, hyperparam_dtype=jnp.float32)(0.1), params)
    assert_close(new, TABLE - 0.1, atol=0.03)


def test_groups_across_rows_take_a_dense_step():
    tx, cured = (jx.group_ftrl(0.5, l1=0.1, axis=0, lazy=lazy) for lazy in (True, False))
    with advised("Pass lazy=False"):
        step(tx, ROWS, tx.init(TABLE), TABLE)
    state = tx.init(TABLE)
    assert_close(step(cured, ROWS, state, TABLE), step(tx, ROWS.todense(), state, TABLE))


def test_a_leaf_of_another_rank_gets_its_own_optimizer():
    params, grouped = {"table": TABLE, "bias": TABLE[0]}, jx.group_ftrl(0.5, axis=1)
    with advised("own optimizer with optax.partition"):
        trained(grouped, params)
    tx = optax.partition({0: grouped, 1: jx.sgd(1.0)}, {"table": 0, "bias": 1})
    assert_close(trained(tx, params)[0], {"table": trained(grouped)[0], "bias": TABLE[0] - 1})


# Steps that are slow. The cure must be silent, and leave no operation on the whole table.


def on_gradient(fn):
    return optax.stateless_with_tree_map(lambda grad, _: fn(grad))


def before_adam(tx):
    return optax.chain(tx, ADAM)


def tied(table, ids):
    return jax.nn.logsumexp(table[ids] @ table.T)


def sampled(table, ids):
    return jax.nn.logsumexp(table[ids] @ table[ids + 1].T)


def through_one_hot(table, ids):
    return jnp.sin(jax.nn.one_hot(ids, len(table)) @ table).sum()


ADAM = jx.adam(0.1)
FACTORS = normal(2, 40_000, 2)
RIEMANNIAN = optax.stateless(lambda g, p: g * (1 - (p * p).sum(-1, keepdims=True)) ** 2)
NOISE, TRUST = optax.add_noise(0.1, 0.5, 0), optax.scale_by_trust_ratio()

# The advice, then the loss and the optimizer before and after it.
SLOW_STEPS = {
    "a sampled softmax": ((tied, ADAM), (sampled, ADAM)),
    "a penalty on those rows": (
        (lambda t, i: lookup(t, i) + jnp.square(t).sum(), ADAM),
        (lambda t, i: lookup(t, i) + jnp.square(t[i]).sum(), ADAM),
    ),
    "Apply it after the lookup": (
        (lambda t, i: lookup(lax.map(jnp.tanh, t), i), ADAM),
        (lambda t, i: jnp.sin(lax.map(jnp.tanh, t[i])).sum(), ADAM),
    ),
    r"Write table\[ids\]": ((through_one_hot, ADAM), (lookup, ADAM)),
    "use one of jaxopt_ext": ((lookup, optax.adam(0.1)), (lookup, ADAM)),
    "wrap yours in jx.lazy": ((lookup, optax.lion(0.1)), (lookup, jx.lazy(optax.lion(0.1)))),
    "use the weight_decay": (
        (lookup, before_adam(optax.add_decayed_weights(0.1))),
        (lookup, jx.adam(0.1, weight_decay=0.1)),
    ),
    "Leave the table out of it, as with optax.masked": (
        (lookup, before_adam(NOISE)),
        (lookup, before_adam(optax.masked(NOISE, False))),
    ),
    "Mask with booleans": (
        (lookup, before_adam(on_gradient(lambda g: g * np.where(FACTORS > 0, np.inf, 0)))),
        (lookup, before_adam(on_gradient(lambda g: jnp.where(FACTORS > 0, g, 0)))),
    ),
    "wrap the transformation in jx.lazy": (
        (lookup, optax.chain(RIEMANNIAN, jx.sgd(0.1))),
        (lookup, optax.chain(jx.lazy(RIEMANNIAN), jx.sgd(0.1))),
    ),
    "Use jx.multi_steps": (
        (lookup, optax.MultiSteps(ADAM, 2)),
        (lookup, jx.multi_steps(ADAM, 2, max_ids=3)),
    ),
    "a number in max_ids": (
        (lookup, jx.multi_steps(ADAM, 2, max_ids=None)),
        (lookup, jx.multi_steps(ADAM, 2, max_ids=3)),
    ),
    "Put jx.multi_steps around jx.lazy": (
        (lookup, jx.lazy(optax.MultiSteps(optax.lion(0.1), 2))),
        (lookup, jx.multi_steps(jx.lazy(optax.lion(0.1)), 2, max_ids=3)),
    ),
    "mixes rows.* Use jx.per_row": (
        (lookup, jx.lazy(optax.lamb(0.1))),
        (lookup, jx.per_row(optax.lamb(0.1))),
    ),
    "cannot tell that it treats each row alone. Use jx.per_row": (
        (lookup, jx.lazy(optax.novograd(0.1))),
        (lookup, jx.per_row(optax.novograd(0.1))),
    ),
    "schedule-free.* Use jx.per_row": (
        (lookup, jx.lazy(optax.contrib.schedule_free_sgd(0.1))),
        (lookup, jx.per_row(optax.contrib.schedule_free_sgd(0.1))),
    ),
    "slowed by norm.* out of that part with optax.masked": (
        (lookup, optax.chain(jx.sgd(0.1), TRUST)),
        (lookup, optax.chain(jx.sgd(0.1), optax.masked(TRUST, False))),
    ),
    "Group along another axis": (
        (lookup, jx.group_ftrl(0.1, axis=0)),
        (lookup, jx.group_ftrl(0.1, axis=1)),
    ),
}
# The warning for each of the other steps has some advice that trains another model.
SAME_TRAINING = [
    r"Write table\[ids\]",
    "Use jx.multi_steps",
    "a number in max_ids",
    "Put jx.multi_steps around jx.lazy",
]
LARGE = jax.ShapeDtypeStruct(FACTORS.shape, np.float32)


def sparsified(loss, tx, **options):
    step = training_step(loss, tx)
    fn = jx.jit(step, tables=lambda name: name == "params", donate_argnums=(0, 1), **options)
    return fn, (LARGE, jax.eval_shape(tx.init, LARGE), IDS)


def assert_costs_only_rows(fn, args):
    fn.trace(*args)
    assert "Table-sized operations: none" in jx.explain(fn)(*args)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("advice", SLOW_STEPS)
def test_a_slow_step_is_cured(advice):
    before, after = (sparsified(*case) for case in SLOW_STEPS[advice])
    with advised(advice) as caught:
        before[0].trace(*before[1])
    assert ("changes what is trained" in str(caught.value)) == (advice not in SAME_TRAINING)
    assert_costs_only_rows(*after)


def test_a_tables_that_accepts_nothing_is_given_a_name_that_it_was_offered():
    fn, args = training_step(lambda p, i: lookup(p["items"], i), ADAM), {"items": LARGE}
    args = args, jax.eval_shape(ADAM.init, args), IDS
    with advised("accepts no leaf") as caught:
        jax.eval_shape(jx.sparsify(fn, tables=lambda name: name == "items"), *args)
    offered = str(caught.value).split("offered ")[1].split(", ")[0]
    cured = jx.jit(fn, tables=lambda name: name == offered, donate_argnums=(0, 1))
    assert_costs_only_rows(cured, args)


def test_jx_jit_takes_the_place_of_an_outer_jax_jit():
    fn, args = training_step(lookup, ADAM), (LARGE, jax.eval_shape(ADAM.init, LARGE), IDS)
    with advised("jx.jit is not around this step"):
        jax.jit(jx.sparsify(fn), donate_argnums=(0, 1)).lower(*args)
    assert_costs_only_rows(jx.jit(fn, donate_argnums=(0, 1)), args)


def test_a_gradient_that_is_returned_comes_from_jx_grad():
    with advised("Use jx.grad"):
        jax.eval_shape(jx.sparsify(jax.grad(lookup)), TABLE, IDS)
    assert_close(run(jx.grad(lookup), TABLE, IDS).todense(), run(jax.grad(lookup), TABLE, IDS))


@pytest.mark.parametrize("decorate", [jx.jit, jx.sparsify])
def test_the_decorator_goes_inside_a_vmap(decorate):
    tx = jx.adagrad(0.1)
    fn = lambda table, ids: training_step(lookup, tx)(table, tx.init(table), ids)[0]
    args = np.stack([TABLE, -TABLE]), np.stack([IDS, IDS + 1])
    with advised("Put jx.jit or jx.sparsify inside it"):
        jax.eval_shape(decorate(jax.vmap(fn)), *args)
    assert_close(run(jax.vmap(decorate(fn)), *args), run(jax.vmap(fn), *args))


def test_the_derivative_of_a_step_is_taken_outside_jx_jit():
    tx = jx.sgd(0.1, 0.9, catch_up=False)
    loss = lambda table: lookup(training_step(lookup, tx)(table, tx.init(table), IDS)[0], IDS)
    with advised("outside jx.jit"):
        jax.eval_shape(jx.jit(lambda table: jax.grad(loss)(table)[IDS]), TABLE)
    assert_close(run(jax.grad(jx.jit(loss)), TABLE), run(jax.grad(loss), TABLE))


def test_jx_per_row_is_not_blamed_for_what_comes_after_it():
    tx = optax.chain(jx.per_row(optax.noisy_sgd(0.1, key=0)), optax.ema(0.5))
    with advised("Leave the table out of it"):
        jx.jit(training_step(lookup, tx)).trace(TABLE, jax.eval_shape(tx.init, TABLE), IDS)


def test_gradients_are_added_in_a_scan():
    def add(table, total, ids):
        return total + jax.grad(lookup)(table, ids)

    def in_while(table, count):
        return table - lax.fori_loop(
            0, count, lambda _, x: add(table, x, IDS), jnp.zeros_like(table)
        )

    def in_scan(table):
        zeros, batches = jnp.zeros_like(table), np.stack([IDS, IDS])
        return table - lax.scan(lambda x, ids: (add(table, x, ids), None), zeros, batches)[0]

    with advised("in a scan"):
        jax.eval_shape(jx.sparsify(in_while), TABLE, np.int32(2))
    assert_close(run(jx.sparsify(in_scan), TABLE), run(in_while, TABLE, np.int32(2)))
