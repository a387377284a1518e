"""A step that is skipped when its gradient is not finite, however that is written."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from jax import lax
from jax.flatten_util import ravel_pytree

import jaxopt_ext as jx
from tests.compare import assert_allclose, assert_array_equal
from tests.sparsify.common import IDS, ROWS, WIDTH, assert_sparse_and_equal, normal

PARAMS = {"table": normal(ROWS, WIDTH), "head": normal(WIDTH)}
BROKEN = PARAMS | {"head": np.full(WIDTH, np.inf, np.float32)}


def loss(params, ids):
    return (jnp.tanh(params["table"][ids]) @ params["head"]).sum()


def each_leaf(params, ids):
    grads = jax.grad(loss)(params, ids)
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(grads)]).all(), grads


def flattened(params, ids):
    grads = jax.grad(loss)(params, ids)
    return jnp.isfinite(ravel_pytree(grads)[0]).all(), grads


def dynamic_scale(params, ids):
    _, is_finite, _, grads = DynamicScale().value_and_grad(loss)(params, ids)
    return is_finite, grads


def by_where(ok, update, old):
    return jax.tree.map(lambda new, old: jnp.where(ok, new, old), update(), old)


def by_select_of_the_opposite(ok, update, old):
    is_bad = ~ok
    return jax.tree.map(lambda new, old: lax.select(is_bad, old, new), update(), old)


def with_a_use_in_between(ok, update, old):
    new = update()
    params = by_where(ok, lambda: new[0], old[0])
    params["head"] *= 1 + jnp.abs(params["head"]).min()
    return params, by_where(ok, lambda: new[1], old[1])


def by_a_flag_for_each_leaf(ok, update, old):
    count = 1 - ok.astype(int)
    return jax.tree.map(lambda new, old: jnp.where(~(count > 0), new, old), update(), old)


def by_two_guards(ok, update, old):
    other = old[0]["head"][0] < 9
    return by_where(other, lambda: by_where(ok, update, old), old)


def by_cond_afterwards(ok, update, old):
    new = update()
    return lax.cond(ok, lambda: new, lambda: old)


def by_cond(ok, update, old):
    return lax.cond(ok, update, lambda: old)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("params", [PARAMS, BROKEN], ids=["finite", "not finite"])
@pytest.mark.parametrize(
    ("check", "guard", "last"),
    [
        (dynamic_scale, by_where, jx.adagrad(0.1)),
        (each_leaf, by_where, optax.adagrad(0.1)),
        (each_leaf, by_select_of_the_opposite, jx.adagrad(0.1)),
        (each_leaf, with_a_use_in_between, jx.lazy(optax.adagrad(0.1))),
        (each_leaf, by_a_flag_for_each_leaf, jx.adagrad(0.1)),
        (each_leaf, by_two_guards, jx.adagrad(0.1)),
        (each_leaf, by_cond_afterwards, jx.adagrad(0.1)),
        (flattened, by_cond, jx.adagrad(0.1)),
    ],
)
def test_a_guarded_step_is_in_place(params, check, guard, last):
    tx = optax.chain(optax.clip_by_global_norm(1.0), last)

    def step(params, state, ids):
        ok, grads = check(params, ids)

        def update():
            updates, new_state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), new_state

        return guard(ok, update, (params, state))

    assert_sparse_and_equal(step, params, tx.init(params), IDS)


def test_statistics_of_the_flattened_gradient():
    def step(params, state, ids):
        grads = jax.grad(loss)(params, ids)
        flat = ravel_pytree(grads)[0]
        logs = jnp.linalg.norm(flat), jnp.vdot(flat, flat), jnp.abs(flat).max(), (flat != 0).sum()
        return optax.apply_updates(params, grads), state, logs

    assert_sparse_and_equal(step, PARAMS, (), IDS)


def test_a_guard_that_needs_the_update_copies_the_state_and_explain_says_so():
    tx = jx.adam(0.1, catch_up=False)

    def step(params, state, ids):
        updates, new_state = tx.update(jax.grad(loss)(params, ids), state, params)
        new = optax.apply_updates(params, updates), new_state
        return by_where(jnp.isfinite(updates["table"]).all(), lambda: new, (params, state))

    assert "192,000 bytes: copy at" in jx.explain(step)(PARAMS, tx.init(PARAMS), IDS)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_finite_check_is_of_the_sums_of_repeats(dtype):
    table, ids = np.zeros((ROWS, WIDTH), dtype), np.int32([7, 7, 3, ROWS])

    def is_finite(table, slopes):
        loss = lambda table: (table.at[ids].get(mode="fill", fill_value=0) * slopes[:, None]).sum()
        return jnp.isfinite(jax.grad(loss)(table)).all()

    check, large = jx.jit(is_finite, strict=True), 0.75 * np.finfo(dtype).max
    for slopes, expected in [
        ([1, 2, 3, 4], True),
        ([large, large, 0, 0], False),
        ([large, -large, large, large], True),
        ([0, 0, np.nan, 0], False),
        ([np.inf, -np.inf, 0, 0], False),
        ([1, 2, 3, np.nan], True),  # That id is outside the table.
    ]:
        assert check(table, np.array(slopes, dtype)) == expected, slopes


def test_a_finite_check_sees_the_weights_of_bags():
    def is_finite(table, weights):
        loss = lambda table: 8 * jnp.einsum("bl,blw->bw", weights, table[IDS]).sum()
        return jnp.isfinite(jax.grad(loss)(table)).all()

    check = jx.jit(is_finite, strict=True)
    for weight, expected in (1, True), (2e37, True), (3e37, False), (np.nan, False):
        assert check(PARAMS["table"], np.full(IDS.shape, weight, np.float32)) == expected, weight


def test_finite_flags_that_are_also_used_otherwise_are_those_of_each_element():
    def step(params, state, ids):
        grad = jax.grad(loss)(params, ids)["table"]
        flags = jnp.isfinite(grad)
        return params, state, (flags.all(), flags.sum())

    assert_sparse_and_equal(step, BROKEN, (), IDS)


def unscaled(grad):
    return grad.astype(jnp.float32) / 1024


# Each takes the gradients of two lookups. The first overflows; with the second added, it would not.
AFTER_AN_OVERFLOW = {
    "widened and scaled": lambda first, second: unscaled(first),
    "scaled": lambda first, second: first / 1024,
    "widened": lambda first, second: first.astype(jnp.float32),
    "negated and clipped": lambda first, second: optax.clip_by_global_norm(1).update(
        -unscaled(first), ()
    )[0],
    "added": lambda first, second: first + second,
    "scaled and added": lambda first, second: unscaled(first) + unscaled(second),
}


@pytest.mark.sweep(5)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("rows", [6, 12, ROWS])
@pytest.mark.parametrize("derive", AFTER_AN_OVERFLOW.values(), ids=AFTER_AN_OVERFLOW)
def test_a_sum_that_has_overflowed_fails_the_check_of_what_is_made_from_it(derive, rows, dtype):
    table, ids = np.zeros((rows, WIDTH), dtype), np.int32([5, 5, 5, 5, 0, 1, 2, 3, 4, 0, 1, 2])

    def checked(table, slope):
        first = jax.grad(lambda table: (table[ids] * slope).sum())(table)
        second = jax.grad(lambda table: (table[ids[:3]] * -slope).sum())(table)
        largest = jnp.abs(first).max()  # This sums its repeats.
        return jnp.isfinite(derive(first, second)).all(), largest

    check, slope = jx.jit(checked), dtype(0.3 * np.finfo(dtype).max)
    assert check(table, slope) == (False, np.inf)
    assert all(check(table, dtype(1)))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.parametrize("summary", [lambda x: x, optax.tree.norm], ids=["elements", "norm"])
@pytest.mark.parametrize(
    ("optimizer", "rows"), [(optax.adagrad, ROWS), (jx.adagrad, 400), (jx.adagrad, ROWS)]
)
def test_a_guard_lets_no_overflow_of_float16_into_the_table(optimizer, summary, rows, is_logged):
    tx, table, ids = optimizer(0.1), normal(rows, WIDTH), np.arange(800) % 400
    ids[:4] = 7

    def step(table, state, scale):
        scaled_loss = lambda half: (half[ids].astype(jnp.float32) * scale).sum()
        narrow = jax.grad(scaled_loss)(table.astype(jnp.float16))
        logged = jnp.abs(narrow).max() if is_logged else None
        grad = unscaled(narrow)
        is_finite = jnp.isfinite(summary(grad)).all()
        updates, new_state = tx.update(grad, state, table)
        new = optax.apply_updates(table, updates), new_state
        return by_where(is_finite, lambda: new, (table, state)), logged

    for scale in 30000.0, 3.0:
        found, _ = jx.jit(step)(table, tx.init(table), scale)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    assert (found[0][:400] < table[:400]).all()


def test_a_guard_that_widens_float16_sees_the_overflow_that_the_update_does():
    def step(table, state, ids):
        grad = jax.grad(lambda table: (table[ids].astype(jnp.float32) * 3e4).sum())(table)
        is_finite = jnp.isfinite(optax.tree.norm(grad.astype(jnp.float32)))
        return jnp.where(is_finite, table - 1e-4 * grad, table), state

    table = normal(ROWS, WIDTH).astype(np.float16)
    assert_sparse_and_equal(step, table, (), np.int32([7, 7, 7, 3]), in_place=False)


def guarded_by_the_norm(tx, table, grad, narrowed=lambda grad: grad):
    updates, _ = tx.update(narrowed(grad), tx.init(table), table)
    is_finite = jnp.isfinite(optax.tree.norm(grad))
    return jnp.where(is_finite, optax.apply_updates(table, updates), table)


def test_a_guard_sees_an_overflow_of_float16_that_is_widened_and_narrowed_again():
    def step(table, ids):
        grad = jax.grad(lambda table: (table[ids].astype(jnp.float32) * 3e4).sum())(table)
        return guarded_by_the_norm(jx.sgd(1e-3), table, grad.astype(jnp.float32), jnp.float16)

    table = normal(ROWS, WIDTH).astype(np.float16)
    assert_array_equal(jx.jit(step)(table, np.int32([7, 7, 7, 3])), table)


UNSCALINGS = {
    "traced": lambda grad, scale: grad / scale,
    "constant": lambda grad, scale: grad * 2.0**-120,
    "in a branch": lambda grad, scale: jax.lax.cond(
        scale > 1, lambda: grad * 2.0**-120, lambda: grad / 2
    ),
}


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (optax.sgd, jnp.bfloat16),
        (optax.adagrad, jnp.float32),
        (jx.adagrad, jnp.float32),
        (jx.adagrad, jnp.bfloat16),
    ],
)
@pytest.mark.parametrize("unscale", UNSCALINGS.values(), ids=UNSCALINGS)
def test_a_huge_loss_scale_loses_no_update_and_hides_no_overflow(unscale, optimizer, dtype):
    tx = optax.chain(optax.clip_by_global_norm(0.5), optimizer(2.0**-10))
    table, ids = np.zeros((ROWS, WIDTH), np.float32), np.int32([7, 7, 7, 3])

    def step(table, slopes, scale):
        loss = lambda table: (table.astype(dtype)[ids] * slopes[:, None]).sum() * scale
        return guarded_by_the_norm(tx, table, unscale(jax.grad(loss)(table), scale))

    for slope, is_taken in (1, True), (128, False):
        given = table, np.full(4, slope, np.float32), 2.0**120
        expected = jax.jit(step)(*given)
        assert expected[7].any() == is_taken
        assert_allclose(jx.jit(step)(*given), expected, rtol=1e-5)


@pytest.mark.parametrize("scale", [3e38, -1e30, 0.3, 1e-30, 0.0, np.inf, np.nan])
def test_a_traced_scale_of_any_size_divides_the_rows(scale):
    def step(table, slope, scale):
        return table - 1e-4 * (jax.grad(lambda table: (table[IDS] * slope).sum())(table) / scale)

    slope = scale / 100 if np.isfinite(scale) and scale else 1.0
    table, counts = np.zeros((ROWS, WIDTH), np.float32), np.bincount(IDS.ravel(), minlength=ROWS)
    with np.errstate(all="ignore"):  # Not plain JAX: under 0.10, a division by 3e38 gives 0.
        expected = table - 1e-4 * (counts[:, None] * slope / scale)
    assert_allclose(jx.jit(step)(table, slope, scale), expected, rtol=1e-5, equal_nan=True)
