"""`catch_up=True` against its oracle: `lazy=False`, once a dense step has settled every row."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.training import assert_close, normal, random_rows, run, scattered, train

STEPS, ROWS = 400, 64
TABLE = normal(0, ROWS, 4)
IDS, VALUES = random_rows(1, STEPS, 4, TABLE.shape)  # A row is listed about every 16th step.
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 40, STEPS, 0.001)
EXACT = 2e-5  # The rounding of 400 float32 steps.

# Each optimizer, with the error that docs/optimizers.md states for it.
SETTINGS = {
    "momentum": (partial(jx.sgd, 0.01, 0.9), EXACT),
    "nesterov, schedule": (partial(jx.sgd, RATE, 0.9, True), EXACT),
    "lr_in_momentum, schedule": (partial(jx.sgd, RATE, 0.9, lr_in_momentum=True), EXACT),
    "decay, schedule": (partial(jx.sgd, RATE, weight_decay=0.1), EXACT),
    "momentum and decay": (partial(jx.sgd, 0.01, 0.9, weight_decay=0.01), 0.012),
    "adam": (partial(jx.adam, 0.01), EXACT),
    "nadam, schedule": (partial(jx.adam, RATE, nesterov=True), EXACT),
    "adam, eps like the gradient": (partial(jx.adam, 0.01, eps=0.3), 0.005),
    "adam, eps above the gradient": (partial(jx.adam, 1.0, eps=100.0), 0.0002),
    "adam, eps_root": (partial(jx.adam, 0.01, eps_root=0.1), 0.006),
    "adamw, schedule": (partial(jx.adamw, RATE, weight_decay=0.1), 0.003),
    "adamw without mu": (partial(jx.adamw, RATE, 0, weight_decay=0.1), EXACT),
    "momentum 0.99, schedule": (partial(jx.sgd, RATE, 0.99), 0.1),
    "adam, injected schedule": (partial(optax.inject_hyperparams(jx.adam), RATE), 0.09),
}


def settled(tx, grads):
    table, state = train(tx, TABLE, grads)
    return jx.step(tx, 0 * TABLE, state, table)[0]


def error(found, expected):
    """As a share of the distance that dense training has moved the table."""
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - TABLE)


@functools.cache
def errors():
    def both(make, rows):
        return settled(make(catch_up=True), rows), settled(make(lazy=False), rows)

    tables = run(
        lambda *rows: {
            k: both(make, jx.RowSparse(*rows, ROWS)) for k, (make, _) in SETTINGS.items()
        },
        IDS,
        VALUES,
    )
    return {name: error(*pair) for name, pair in tables.items()}


@pytest.mark.parametrize("name", SETTINGS)
def test_it_ends_where_dense_training_does(name):
    assert errors()[name] < SETTINGS[name][1]


@pytest.mark.parametrize("name", ["momentum", "nadam, schedule", "decay, schedule"])
def test_dense_gradients_may_come_on_any_step(name):
    make, dense = SETTINGS[name][0], scattered(IDS, VALUES, ROWS)
    is_dense = np.random.default_rng(2).random(STEPS) < 0.1
    dense[is_dense] += normal(3, is_dense.sum(), *TABLE.shape)
    is_dense[-1], tx = True, make(catch_up=True)

    def step(carry, given):
        (table, state), (is_dense, dense, rows) = carry, given
        on = lambda grad: lambda: jx.step(tx, grad, state, table)
        return jax.lax.cond(is_dense, on(dense), on(rows)), None

    def both():
        given = is_dense, dense, jx.RowSparse(IDS, VALUES, ROWS)
        (found, _), _ = jax.lax.scan(step, (TABLE, tx.init(TABLE)), given)
        return found, train(make(), TABLE, dense)[0]

    assert error(*run(both)) < EXACT


def test_a_gap_of_millions_of_steps_loses_no_decay():
    gap, ones = 2_000_000, np.ones((2, 1), np.float32)
    tx = jx.adamw(1e-3, 0, weight_decay=1e-4, catch_up=True)

    def wait():
        idle = lambda _, state: tx.update([None], state, [ones])[1]
        state = jax.lax.fori_loop(0, gap, idle, tx.init([ones]))
        return jx.step(tx, [jx.RowSparse([0], 0 * ones[:1], 2)], state, [ones])[0][0]

    assert run(wait)[:, 0] == pytest.approx([(1 - 1e-7) ** (gap + 1), 1], rel=1e-6)


@pytest.mark.parametrize("gap", [3, 2**31 + 5])
def test_gaps_are_counted_after_the_count_has_stopped_and_the_clock_has_wrapped(gap):
    tx, ones = jx.adam(0.1, catch_up=True), np.ones(2, np.float32)
    row = lambda g: jx.RowSparse([0], np.float32([g]), 2)

    def two_listings(gap):
        state = tx.init(ones)
        at = lambda state, clock: state._replace(ledger=state.ledger._replace(clock=clock))
        state = at(state._replace(count=jnp.int32(2**31 - 1)), jnp.uint32(2**32 - 2))
        paid, state = jx.step(tx, row(1), state, ones)
        return paid, *jx.step(tx, row(0), at(state, state.ledger.clock + gap - 1), paid)

    paid, table, state = run(two_listings, np.uint32(gap))
    assert paid[0] == pytest.approx(1 - 0.1 * 0.1 / 0.001**0.5 / (1 - 0.9 / 0.999**0.5), rel=1e-5)
    assert_close(table, paid, atol=1e-5)  # A gradient of zero adds nothing to the tail.
    assert state.mu[0] == pytest.approx(0.1 * 0.9**gap)
    assert state.count == 2**31 - 1


def test_a_masked_table_misses_no_decay():
    tx = jx.adamw(0.1, weight_decay=1.0, mask=[True, False], catch_up=True)
    ids, zeros = np.int32([[-1], [-1], [0]]), np.zeros((3, 1), np.float32)
    found, _ = run(lambda: train(tx, [np.ones(1, "f")] * 2, [jx.RowSparse(ids, zeros, 1)] * 2))
    assert np.ravel(found) == pytest.approx([0.9**3, 1])


def test_traced_betas_whose_tail_has_no_sum_give_nan_not_a_wrong_step():
    def step(b1):
        tx = jx.adam(0.1, b1, 0.5, catch_up=True)
        return train(tx, TABLE, jx.RowSparse([[0]], VALUES[:1, :1], ROWS))[0][0]

    assert np.isnan(run(step, 0.9)).all()
