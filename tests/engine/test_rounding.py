"""16-bit tables and state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_ext as jx
from jaxopt_ext._rules.rounding import round_stochastically
from tests.compare import assert_array_equal, assert_close, assert_same_bits
from tests.training import EVERY, MODES, advance, normal, random_rows, run, scattered, train

both_dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@both_dtypes
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype):
    x = normal(0, 40, 1) * np.float32(10) ** np.linspace(-9, 4, 40, dtype=np.float32)[:, None]
    every_noise = np.arange(2**16, dtype=np.uint32)
    found = run(lambda x: round_stochastically(x, dtype, every_noise), x).astype(np.float64)
    low, high = found.min(1), found.max(1)
    assert_array_equal(found, found.astype(dtype).astype(np.float64))
    assert (np.nextafter(low.astype(dtype), dtype(np.inf)).astype(np.float64) >= high).all()
    assert (abs(found.mean(1) - x[:, 0]) <= (high - low) * 2**-13).all()


@both_dtypes
def test_rounding_keeps_exact_and_special_values(dtype):
    x = np.float32([0, 1, -1.5, 2**-24, np.inf, -np.inf, np.nan, jnp.finfo(dtype).max])
    found = run(lambda x: round_stochastically(x, dtype, np.uint32(2**32 - 1)), x)
    assert_array_equal(found, x, equal_nan=True)


def test_a_step_far_below_the_spacing_is_taken_on_average():
    ones = np.ones((1000, 100), jnp.bfloat16)

    @jax.jit
    def step(seed):
        tx = jx.sgd(2**-10, stochastic_rounding=True, seed=seed)
        return [advance(tx, mode, [ones] * 2, tx.init([ones] * 2), [ones] * 2)[0] for mode in MODES]

    by_update, by_step = jax.device_get(step(1))
    assert_same_bits(by_update, by_step)
    assert by_step[0].astype(float).mean() == pytest.approx(0.99902, abs=2e-5)
    assert_same_bits(step(1)[1], by_step)
    moved = [np.ravel(np.asarray(x) != 1) for x in (*by_step, step(2)[1][0])]
    neighbours = [np.roll(moved[0], shift) for shift in (1, 100)]
    # Leaves, seeds, columns and rows each draw their own noise.
    assert (abs(np.corrcoef(moved + neighbours)[0, 1:]) < 0.02).all()


@both_dtypes
@pytest.mark.parametrize("rounds", [None, True], ids=["by default", "with its own key"])
def test_noise_is_fresh_on_every_step(dtype, rounds):
    tx, ones = jx.sgd(2**-13, stochastic_rounding=rounds), np.ones(500, dtype)
    table = run(lambda g: train(tx, ones, g)[0], np.ones((1024, 500), dtype)).astype(float)
    assert table.mean() == pytest.approx(1 - 1 / 8, abs=0.004)
    assert table.std() < 0.03


def test_every_route_draws_the_same_noise():
    table = normal(0, 9, 4, dtype=jnp.bfloat16)
    ids, values = random_rows(1, 3, 6, table.shape)
    tx = jx.adagrad(0.1, state_dtype=jnp.bfloat16, stochastic_rounding=True)

    def routes():
        sparse = [train(tx, table, jx.RowSparse(ids, values, 9), mode) for mode in MODES]
        return *sparse, train(tx, table, scattered(ids, values, 9))

    by_update, by_step, dense = run(routes)
    assert_same_bits(by_update, by_step)
    assert_same_bits(by_step, dense)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "float16"])
def test_a_slow_average_keeps_moving(state_dtype):
    tx, table = jx.adam(0.1, state_dtype=state_dtype), np.ones((2, 1000), jnp.bfloat16)

    def decay():
        state = tx.init(table)
        step = lambda _, carry: advance(tx, "step", *carry, jnp.zeros_like(table))
        return jax.lax.fori_loop(0, 1000, step, (table, state._replace(nu=state.nu + 1)))[1].nu

    nu = run(decay)
    assert nu.dtype == (state_dtype or "float32")
    assert nu.astype(float).mean() == pytest.approx(0.999**1000, abs=0.003)


def test_the_dtype_arguments_of_optax_overrule_state_dtype():
    w = np.ones(2, np.float32)
    adam = jax.eval_shape(jx.adam(0.1, mu_dtype="float32", state_dtype="bfloat16").init, w)
    assert (adam.mu.dtype, adam.nu.dtype) == ("float32", "bfloat16")
    sgd = jax.eval_shape(jx.sgd(0.1, 0.9, accumulator_dtype=jnp.bfloat16).init, w)
    assert (sgd.trace.dtype, sgd.noise_key) == ("bfloat16", None)


def test_float16_squares_neither_underflow_nor_overflow():
    tx, grads = jx.adam(0.01, state_dtype="float16"), np.float32([[1e-4, 1e5], [0, 0], [0, 0]])
    param, state = run(lambda: train(tx, np.zeros(2, np.float32), grads))
    assert (state.nu > 0).all() and np.isfinite(state.nu).all()
    assert -0.03 < param[0] < 0


@pytest.mark.slow
def test_16_bit_tables_take_the_float32_step_rounded_once():
    table = normal(0, 4, 3, dtype=np.float16)
    values = np.r_[np.zeros((1, 3)), normal(1, 2, 3) * 1e-4].astype(np.float16)

    nearest = {"stochastic_rounding": False, "catch_up": False}

    def both(tx):
        rows = jx.RowSparse([0, 1, 1], values, 4)
        return [advance(tx, "step", x, tx.init(x), rows) for x in (table, table.astype("f"))]

    for (narrow, state), (wide, expected) in run(
        lambda: [both(m(**nearest)) for m in EVERY.values()]
    ):
        assert np.isfinite(narrow).all()
        assert_same_bits(narrow, wide.astype(np.float16))
        assert_close(state, expected, atol=0)


@pytest.mark.parametrize("name", EVERY)
def test_every_leaf_keeps_its_dtype_through_scan(name):
    table, (ids, values) = np.ones((4, 2), jnp.bfloat16), random_rows(0, 3, 2, (4, 2))
    describe = lambda tree: [(x.dtype, x.weak_type) for x in jax.tree.leaves(tree)]
    grads = lambda: [jx.RowSparse(ids, values, 4), scattered(ids, values, 4)]
    for mode, state_dtype in zip(MODES, (None, "float16"), strict=True):
        tx = EVERY[name](state_dtype=state_dtype)
        found = jax.eval_shape(lambda tx=tx, mode=mode: train(tx, [table] * 2, grads(), mode))
        start = jax.eval_shape(lambda p, tx=tx: (p, tx.init(p)), [table] * 2)
        assert describe(found) == describe(start)


@both_dtypes
def test_rounding_has_the_derivative_of_a_cast(dtype):
    def total(rate):
        tx, ones = jx.sgd(rate, stochastic_rounding=True), np.ones(3, dtype)
        return jx.step(tx, ones, tx.init(ones), ones)[0].astype(jnp.float32).sum()

    assert run(jax.grad(total), 0.1) == -3


@both_dtypes
def test_a_16_bit_update_lands_on_the_chosen_value_unless_it_halves_the_weight(dtype):
    tx, table = jx.sgd(0.25, stochastic_rounding=True), normal(0, 4000, dtype=dtype)
    grad = normal(1, 4000, dtype=dtype)
    update, _ = run(lambda: tx.update(grad, tx.init(table), table))
    chosen, _ = run(lambda: jx.step(tx, grad, tx.init(table), table))
    assert update.dtype == dtype  # As the gradient's, or `optax.apply_if_finite` could not skip it.
    miss = abs((table + update).astype(float) - chosen.astype(float))
    assert not miss[abs(update) <= abs(table) / 2].any()
    assert (miss <= abs(update.astype(float)) * 2 * float(jnp.finfo(dtype).eps)).all()
