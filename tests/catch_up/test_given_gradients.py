"""Rows that are given by hand end where the dense optimizer has them, once they are settled."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jaxopt_ext as jx
from jaxopt_ext._rules.history import LENGTH
from tests.catch_up.common import distance
from tests.training import MODES, advance, assert_close, normal, random_rows, run, scattered, train

STEPS, ROWS = 400, 64
TABLE = normal(0, ROWS, 4)
IDS, VALUES = random_rows(1, STEPS, 4, TABLE.shape)  # A row is listed about every 16th step.
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 40, STEPS, 0.001)
ROUNDING = 2e-5  # That of 400 float32 steps.


def scaled_after(make, **options):
    return jx.chain(make(1.0, **options), optax.scale_by_schedule(RATE))


def jumping(count):
    return jnp.where(count % 7 < 3, 0.02, 0.002)


# Each is compared with its own `lazy=False`, which tests/optimizers compares with Optax.
SETTINGS = {
    "momentum 0.99": (partial(jx.sgd, RATE, 0.99), ROUNDING),
    "momentum 1": (partial(jx.sgd, 1e-4, 1.0), 1e-4),
    "nesterov and decay": (partial(jx.sgd, RATE, 0.9, True, weight_decay=0.1), ROUNDING),
    "decay alone": (partial(jx.sgd, RATE, weight_decay=RATE), ROUNDING),
    "lr_in_momentum, scaled after": (
        partial(scaled_after, jx.sgd, momentum=0.9, lr_in_momentum=True, weight_decay=0.01),
        ROUNDING,
    ),
    "nadam, a jumping rate": (partial(jx.adam, jumping, nesterov=True), ROUNDING),
    "a rate that turns negative": (partial(jx.adam, lambda t: 0.01 - 4e-5 * t), ROUNDING),
    "eps like the gradient": (partial(jx.adam, 0.01, eps=0.3), 2e-3),
    "eps above the gradient": (partial(jx.adam, 1.0, eps=100.0), 1e-4),
    "eps_root": (partial(jx.adam, 0.01, eps_root=0.1), 4e-3),
    "b1 squared above b2": (partial(jx.adam, 0.01, b2=0.8), 1e-3),
    "b2 of 0": (partial(jx.adam, 1e-4, b2=0.0, eps=0.1), ROUNDING),
    "adamw, injected": (partial(optax.inject_hyperparams(jx.adamw), RATE, 0.8), ROUNDING),
    "adamw, scaled after": (partial(scaled_after, jx.adamw, weight_decay=0.1), ROUNDING),
    "a negative decay": (partial(jx.adamw, RATE, weight_decay=-0.1), ROUNDING),
    "adamw without mu": (partial(jx.adamw, RATE, 0, weight_decay=0.1), ROUNDING),
    "rowwise_adam": (partial(jx.rowwise_adam, RATE), ROUNDING),
    "adadelta": (partial(jx.adadelta, 1.0, eps=0.01), ROUNDING),
}


def settled(tx, grads, mode="step", table=TABLE, state=None):
    table, state = train(tx, table, grads, mode, state)
    return jx.settle(tx, state, table)[0]


@functools.cache
def distances():
    def both(make):
        grads = jx.RowSparse(IDS, VALUES, ROWS)
        return settled(make(), grads), train(make(lazy=False), TABLE, scattered(IDS, VALUES, ROWS))

    found = run(lambda: {name: both(make) for name, (make, _) in SETTINGS.items()})
    return {name: distance(ours, dense[0], TABLE) for name, (ours, dense) in found.items()}


@pytest.mark.slow
def test_it_ends_where_dense_training_does():
    assert not {name: x for name, x in distances().items() if not x < SETTINGS[name][1]}


@pytest.mark.sweep(7)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("implementation", ["native", "xla", "mosaic"])
def test_every_backend_catches_up_tables_of_any_rank(implementation, mode):
    tables = [TABLE, TABLE[:, 0], TABLE.reshape(ROWS, 2, 2)]
    values = [VALUES[:60].reshape(60, 4, -1)[..., : x[0].size] for x in tables]
    values = [v.reshape(60, 4, *x.shape[1:]) for v, x in zip(values, tables, strict=True)]
    tx = jx.adamw(RATE, weight_decay=0.5, implementation=implementation)
    found = run(
        lambda: settled(tx, [jx.RowSparse(IDS[:60], v, ROWS) for v in values], mode, tables)
    )
    dense = [scattered(IDS[:60], v, ROWS) for v in values]
    assert_close(found, run(lambda: train(optax.adamw(RATE, weight_decay=0.5), tables, dense)[0]))


def test_dense_gradients_and_other_batch_sizes_may_come_on_any_step():
    dense, kinds = scattered(IDS, VALUES, ROWS), np.random.default_rng(2).integers(0, 3, STEPS)
    ids = np.where(kinds[:, None] == 1, np.where(np.arange(4) == 0, IDS, -1), IDS)
    dense, tx = scattered(ids, VALUES, ROWS), jx.adamw(RATE, weight_decay=0.1)
    kinds[np.random.default_rng(3).random(STEPS) < 0.8 * (kinds == 0)] = 2

    def step(carry, given):
        (table, state), (kind, dense, ids, values) = carry, given
        grads = dense, jx.RowSparse(ids[:1], values[:1], ROWS), jx.RowSparse(ids, values, ROWS)
        return jax.lax.switch(kind, [partial(jx.step, tx, x, state, table) for x in grads]), None

    def both():
        (table, state), _ = jax.lax.scan(step, (TABLE, tx.init(TABLE)), (kinds, dense, ids, VALUES))
        twin = optax.adamw(RATE, weight_decay=0.1)
        return jx.settle(tx, state, table)[0], train(twin, TABLE, dense)[0]

    assert distance(*run(both), TABLE) < ROUNDING


@pytest.mark.sweep(2)
@pytest.mark.parametrize("b1", [0.9, 0.999])
def test_rows_outlive_the_history_and_the_clock_wraps(b1):
    """So many rows, and so few ids, that only the least sweep visits them."""
    num_rows, steps = 64 * LENGTH, 2 * LENGTH + 100
    rate = optax.cosine_decay_schedule(1e-3, steps, 0.1)
    tx, twin = (x.adamw(rate, b1, weight_decay=0.1) for x in (jx, optax))
    watched = np.int32([0, 17, 40_000, num_rows - 1])
    places = np.full((steps, 1), -1, np.int32)
    places[[0, 5, 6, 300, 7000], 0] = [0, 1, 2, 2, 0]
    values = np.ones((steps, 1), np.float32)

    def ours():
        state = tx.init(jnp.ones(num_rows))
        late = jnp.uint32(2**32 - LENGTH)
        ledger = state.ledger._replace(clock=late, seen_at=state.ledger.seen_at + late)
        grads = jx.RowSparse(np.where(places < 0, -1, watched[places]), values, num_rows)
        return settled(tx, grads, "step", jnp.ones(num_rows), state._replace(ledger=ledger))[
            watched
        ]

    expected = run(lambda: train(twin, np.ones(4, "f"), scattered(places, values, 4))[0])
    assert distance(run(ours), expected, np.ones(4)) < 1e-3


@pytest.mark.slow
def test_100000_steps_lose_no_decay_that_is_too_small_for_one_float32_step():
    steps, ones = 100_000, np.ones(64 * LENGTH, np.float32)
    tx = jx.adamw(1e-3, weight_decay=1e-5)
    idle = jx.RowSparse(np.full((steps, 1), -1), np.zeros((steps, 1), "f"), len(ones))
    lost = 1 - run(lambda: settled(tx, idle, "step", ones))
    assert lost == pytest.approx(1 - (1 - 1e-8) ** steps, rel=1e-3)


def test_a_rare_row_takes_its_tail_at_once_and_a_row_in_every_batch_does_not():
    tx, ones = jx.adam(0.1), np.ones(100_000, np.float32)
    ids = np.where(np.arange(200)[:, None] == 199, [[50_000, 1]], [[-1, 1]])
    values = np.ones((200, 2), np.float32)
    stored, _ = run(lambda: train(tx, ones, jx.RowSparse(ids, values, len(ones))))
    dense = np.zeros((400, 2), np.float32)
    dense[199, 0] = dense[:200, 1] = 1
    now, in_the_end = (
        run(lambda g: train(optax.adam(0.1), ones[:2], g)[0], dense[:n]) for n in (200, 400)
    )
    assert 1 - stored[50_000] == pytest.approx(1 - in_the_end[0], rel=0.05)
    assert stored[1] == pytest.approx(now[1], rel=1e-5)


def test_a_row_that_is_reset_as_its_id_is_admitted_takes_most_of_its_tail():
    tx, zeros = jx.adam(0.01), np.zeros(100_000, np.float32)
    row = lambda i, steps: jx.RowSparse(
        np.full((steps, 1), i), np.ones((steps, 1), "f"), len(zeros)
    )

    def share():
        table, state = train(tx, zeros, row(0, 200))
        state = jx.reset_rows(tx, state, table, np.int32([50_000]))
        table, state = train(tx, table, row(50_000, 1), state=state)
        table, state = train(tx, table, row(0, 100), state=state)
        return table[50_000] / jx.settle(tx, state, table)[0][50_000]

    assert 0.6 < run(share) <= 1


def test_a_masked_table_misses_no_decay():
    tx, ones = jx.adamw(0.1, weight_decay=1.0, mask=[True, False]), np.ones(100, np.float32)
    idle = jx.RowSparse(np.full((3, 1), -1), np.zeros((3, 1), "f"), 100)
    assert_close(run(lambda: settled(tx, [idle] * 2, "step", [ones] * 2)), [0.9**3 * ones, ones])


def test_a_decay_that_is_added_to_the_gradient_acts_on_listed_rows_whose_tail_is_caught_up():
    def reference(carry, given):
        (table, state), (listed, grad) = carry, given
        updates, state = optax.adam(RATE).update(grad + 0.1 * listed * table, state)
        return (table + updates, state), None

    listed = scattered(IDS, np.ones_like(VALUES), ROWS) > 0
    start, given = (TABLE, optax.adam(RATE).init(TABLE)), (listed, scattered(IDS, VALUES, ROWS))
    expected = run(lambda: jax.lax.scan(reference, start, given)[0][0])
    found = run(lambda: settled(jx.adam(RATE, weight_decay=0.1), jx.RowSparse(IDS, VALUES, ROWS)))
    assert distance(found, expected, TABLE) < ROUNDING


@pytest.mark.parametrize("mode", MODES)
def test_time_stands_still_for_a_leaf_whose_gradient_is_none(mode):
    tx, steps = jx.sgd(RATE, 0.9, weight_decay=0.1), np.arange(100)
    is_given = steps % 3 != 1

    def step(carry, given):
        take = lambda grad: lambda: advance(tx, mode, *carry, [grad])
        return jax.lax.cond(given[0], take(jx.RowSparse(*given[1:], ROWS)), take(None)), None

    def ours():
        given = is_given, IDS[:100], VALUES[:100]
        (params, state), _ = jax.lax.scan(step, ([TABLE], tx.init([TABLE])), given)
        return jx.settle(tx, state, params)[0][0]

    rate = lambda count: RATE(jnp.asarray(steps[is_given])[count])
    twin = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate, 0.9))
    expected = run(lambda: train(twin, TABLE, scattered(IDS, VALUES, ROWS)[:100][is_given])[0])
    assert distance(run(ours), expected, TABLE) < ROUNDING


def test_traced_betas_with_a_slow_tail_are_exact_in_a_step_and_reported_in_an_update():
    table = normal(0, 4000, 1)
    grads = jx.RowSparse(IDS, VALUES[..., :1], len(table))
    dense = scattered(IDS, VALUES[..., :1], len(table))
    found = run(lambda b2: settled(jx.adam(0.01, b2=b2), grads, "step", table), 0.8)
    expected = run(lambda: train(optax.adam(0.01, b2=0.8), table, dense)[0])
    assert distance(found, expected, table) < 1e-3

    def in_updates(b2):
        return train(jx.adam(0.01, b2=b2), table, grads, "update")[0]

    checked = jax.jit(checkify.checkify(in_updates))
    assert "Use jx.step or jx.sparsify" in checked(0.8)[0].get()
    assert checked(0.999)[0].get() is None


def test_a_sweep_of_much_of_a_large_table_is_announced():
    tx, table = jx.adam(0.01, b2=0.8), jax.ShapeDtypeStruct((10**6, 1), "f")
    step = lambda table: jx.step(
        tx, jx.RowSparse([0], np.ones((1, 1)), 10**6), tx.init(table), table
    )
    with pytest.warns(UserWarning, match=r"visits 1/\d+ of a table.*catch_up=False"):
        jax.eval_shape(step, table)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.adadelta(1.0, eps=0.01, weight_decay=0.1),
        lambda x: x.adamw(np.linspace(0, 0.01, ROWS, dtype="f")[:, None], weight_decay=0.1),
        lambda x: x.sgd(np.float32([0.01, 0.02, 0, 0.001]), 0.9),
    ],
    ids=["adadelta with decay", "a rate for each row", "a rate for each column"],
)
def test_what_has_no_closed_form_takes_a_dense_step_and_says_so(make):
    with pytest.warns(UserWarning, match="passes over the whole table.*catch_up=False"):
        found = run(lambda: train(make(jx), TABLE, jx.RowSparse(IDS, VALUES, ROWS))[0])
    expected = run(lambda: train(make(optax), TABLE, scattered(IDS, VALUES, ROWS))[0])
    assert distance(found, expected, TABLE) < ROUNDING


def test_an_array_of_rates_needs_no_dense_step_where_idle_rows_rest():
    rates = np.linspace(0, 0.1, ROWS, dtype=np.float32)[:, None]
    found = run(lambda: train(jx.adagrad(rates), TABLE, jx.RowSparse(IDS, VALUES, ROWS))[0])
    expected = run(lambda: train(optax.adagrad(rates), TABLE, scattered(IDS, VALUES, ROWS))[0])
    assert_close(found, expected, atol=1e-5)


def test_an_infinite_weight_that_does_not_decay_stays_infinite():
    tx, table = jx.sgd(0.1, 0.9), np.float32([1, -np.inf])
    assert run(lambda: train(tx, table, np.float32([[1, 0]] * 2))[0])[1] == -np.inf
