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


def scheduled_after(make, **options):
    return jx.chain(make(1.0, **options), optax.scale_by_schedule(RATE))


# Each optimizer, with the error that docs/catch_up.md states for it.
SETTINGS = {
    "momentum": (partial(jx.sgd, 0.01, 0.9), EXACT),
    "nesterov, schedule": (partial(jx.sgd, RATE, 0.9, True), EXACT),
    "lr_in_momentum, schedule": (partial(jx.sgd, RATE, 0.9, lr_in_momentum=True), EXACT),
    "decay, schedule": (partial(jx.sgd, RATE, weight_decay=0.1), EXACT),
    "momentum and decay": (partial(jx.sgd, 0.01, 0.9, weight_decay=0.01), 0.012),
    "adam": (partial(jx.adam, 0.01), EXACT),
    "nadam, schedule": (partial(jx.adam, RATE, nesterov=True), EXACT),
    "adam, eps like the gradient": (partial(jx.adam, 0.01, eps=0.3), 0.005),
    "adam, eps above the gradient": (partial(jx.adam, 1.0, eps=100.0), 0.012),
    "adam, eps_root": (partial(jx.adam, 0.01, eps_root=0.1), 0.006),
    "adamw, schedule": (partial(jx.adamw, RATE, weight_decay=0.1), 0.003),
    "adamw without mu": (partial(jx.adamw, RATE, 0, weight_decay=0.1), EXACT),
    "momentum 0.99, schedule": (partial(jx.sgd, RATE, 0.99), 0.1),
    "adam, injected schedule": (partial(optax.inject_hyperparams(jx.adam), RATE), 0.09),
    "adam, schedule after": (partial(scheduled_after, jx.adam), 0.09),
    "adamw, schedule after": (partial(scheduled_after, jx.adamw, weight_decay=0.1), 0.55),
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
        state = at(state._replace(count=jnp.int32(2**31 - 1)), jnp.uint32(2**32 - 2))  # A long gap.
        paid, state = jx.step(tx, row(1), state, ones)
        return paid, *jx.step(tx, row(0), at(state, state.ledger.clock + gap - 1), paid)

    paid, table, state = run(two_listings, np.uint32(gap))
    assert paid[0] == pytest.approx(1 - 0.1 * 0.1 / 0.001**0.5 / (1 - 0.9 / 0.999**0.5), rel=1e-5)
    # A gradient of zero adds nothing to the tail, so the row is as far along it as dense Adam's.
    left = (0.9 / 0.999**0.5) ** (gap + 1)
    assert_close(jx.settle(tx, state, table)[0], paid + (1 - paid) * left, atol=1e-5)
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


def closed_loop(tx, listed, curvature, sparse=True, state=None, table=None):
    """The last table and state, for a loss of `curvature * w**2 / 2` on the rows that it lists."""
    num_rows = listed.shape[1]
    table = jnp.ones((num_rows, len(curvature))) if table is None else table

    def step(carry, listed):
        table, state = carry
        grad = jx.RowSparse(jnp.where(listed, np.arange(num_rows), -1), curvature * table, num_rows)
        return jx.step(tx, grad if sparse else grad.todense(), state, table, value=1.0), None

    return jax.lax.scan(step, (table, tx.init(table) if state is None else state), listed)[0]


FREQUENCIES = [1, 0.95, 0.7, 0.3, 0.1, 0.03, 0.01]


@pytest.mark.slow
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("momentum", [0.5, 0.9, 0.97, 0.99])
def test_it_is_stable_at_half_of_any_rate_at_which_dense_training_is(momentum, nesterov):
    rates = np.float32(2 ** np.arange(-8, 2.5, 0.25))  # One for each column.
    listed = np.random.default_rng(0).random((10_000, 16 * 7)) < np.repeat(FREQUENCIES, 16)
    in_bursts = (np.arange(10_000)[:, None] + np.arange(16)) % 50 < 10
    listed = np.concatenate([listed, in_bursts], axis=1)

    def highest_stable_rates(tx, sparse):
        table, _ = run(lambda listed: closed_loop(tx, listed, rates, sparse), listed)
        has_shrunk = (abs(table) < 1).reshape(8, 16, -1).all(1)
        assert has_shrunk[:, 0].all() and not has_shrunk[:, -1].any()
        return rates[has_shrunk.argmin(1) - 1]

    dense = highest_stable_rates(optax.sgd(1.0, momentum, nesterov), sparse=False)
    ours = highest_stable_rates(jx.sgd(1.0, momentum, nesterov, catch_up=True), sparse=True)
    assert (ours >= dense / 2).all(), dense / ours


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sgd", (1.0, 0.9)),
        ("sgd", (0.1, 0.99)),
        ("adam", (0.05, 0.9, 0.95)),
        ("adam", (0.03, 0.99)),
    ],
)
def test_a_regression_on_common_and_rare_features_ends_as_with_dense_training(name, arguments):
    rng, sizes = np.random.default_rng(0), np.array([2, 5, 20, 200, 3000])
    ids = rng.integers(0, sizes, (800, 256, 5)) + np.r_[0, sizes.cumsum()[:-1]]
    targets = normal(1, sizes.sum())[ids].sum(-1)

    def losses(tx):
        def loss(table, ids, targets):
            return jnp.mean((table[ids].sum(-1) - targets) ** 2)

        def step(carry, batch):
            value, grad = jax.value_and_grad(loss)(carry[0], *batch)
            return jx.step(tx, grad, carry[1], carry[0]), value

        def fit(table, *batches):
            return jax.lax.scan(step, (table, tx.init(table)), batches)[1]

        return fit

    given = np.zeros(sizes.sum(), np.float32), ids, targets
    dense = run(losses(getattr(optax, name)(*arguments)), *given)
    ours = run(jx.sparsify(losses(getattr(jx, name)(*arguments, catch_up=True))), *given)
    assert ours[-50:].mean() < 1.5 * dense[-50:].mean() < dense[0] / 10


def jumping(count):
    return jnp.where(count % 7 < 3, 0.1, 0.01)


def on_a_plateau(make):
    tx = jx.chain(make(0.1), optax.contrib.reduce_on_plateau(0.5, patience=3))
    return tx, tx


# From an optimizer's constructor to what trains first, and what trains after resuming.
RATE_CHANGES = {
    "injected": lambda make: [optax.inject_hyperparams(lambda rate: make(rate))(jumping)] * 2,
    "plateau": on_a_plateau,
    "a lower rate on resuming": lambda make: (make(0.1), make(0.01)),
    "another schedule on resuming": lambda make: (make(jumping), make(lambda _: 0.2)),
}


@pytest.mark.parametrize("change", RATE_CHANGES)
@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_a_row_that_is_in_every_batch_follows_the_dense_optimizer(name, change):
    listed = np.random.default_rng(0).random((20, 2)) < [1, 0.5]

    def first_row(**options):
        make = lambda rate: getattr(jx, name)(rate, 0.9, **options)
        table = state = None
        for tx in RATE_CHANGES[change](make):
            table, state = closed_loop(tx, listed, np.float32([0.3, 2]), state=state, table=table)
        return table[0]

    assert_close(*run(lambda: (first_row(catch_up=True), first_row(lazy=False))))


@pytest.mark.parametrize("as_given", [float, optax.constant_schedule])
@pytest.mark.parametrize("new_rate", [1e-4, 1e-2])
def test_a_new_rate_does_not_kick_a_row_that_owes_its_tail(new_rate, as_given):
    """The tail holds 99 steps, of which the gap has spent one."""
    ones, row = np.ones(1, np.float32), lambda i, g: jx.RowSparse([[i]], np.float32([[g]]), 1)

    def moved():
        table, state = train(jx.sgd(as_given(1e-3), 0.99, catch_up=True), ones, row(0, 1))
        tx = jx.sgd(as_given(new_rate), 0.99, catch_up=True)
        later, state = train(tx, table, row(-1, 0), state=state)
        return (table - jx.settle(tx, state, later)[0])[0]

    assert 0 <= run(moved) <= 2e-3


@pytest.mark.parametrize("power", [0.9, 1])
def test_a_schedule_may_be_nan_or_negative_past_its_end(power):
    rate = lambda count: 0.01 * (1 - count / STEPS) ** power
    make = partial(jx.adam, rate)

    def both(*rows):
        tx, rows = make(catch_up=True), jx.RowSparse(*rows, ROWS)
        table, state = train(tx, TABLE, rows)
        return jx.settle(tx, state, table)[0], train(make(lazy=False), TABLE, rows)[0]

    assert error(*run(both, IDS, VALUES)) < EXACT
