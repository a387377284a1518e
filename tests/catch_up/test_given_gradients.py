"""Rows that are given by hand end where the dense optimizer has them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from jaxopt_ext._rules.history import BLOCK, RECENT
from tests.catch_up.common import distance, lags
from tests.compare import assert_close
from tests.training import MODES, advance, normal, random_rows, run, scattered, train

STEPS, ROWS = 400, 64
TABLE = normal(0, ROWS, 4)
IDS, VALUES = random_rows(1, STEPS, 4, TABLE.shape)  # A row is listed about every 16th step.
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 40, STEPS, 0.001)
ROUNDING = 2e-5  # That of 400 float32 steps.
OPTIMIZED = {"xla_backend_optimization_level": 2}  # For runs that take longer than compiling them.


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
    "eps like the gradient": (partial(jx.adam, 0.01, eps=0.3), 1e-3),
    "eps above the gradient": (partial(jx.adam, 1.0, eps=100.0), 1e-4),
    "eps_root": (partial(jx.adam, 0.01, eps_root=0.1), 1e-3),
    "b1 squared above b2": (partial(jx.adam, 0.01, b2=0.8), 1e-3),
    "b2 of 0": (partial(jx.adam, 1e-4, b2=0.0, eps=0.1), ROUNDING),
    "adamw, injected": (partial(optax.inject_hyperparams(jx.adamw), RATE, 0.8), ROUNDING),
    "adamw, scaled after": (partial(scaled_after, jx.adamw, weight_decay=0.1), ROUNDING),
    "a negative decay": (partial(jx.adamw, RATE, weight_decay=-0.1), ROUNDING),
    "adamw without mu": (partial(jx.adamw, RATE, 0, weight_decay=0.1), ROUNDING),
    "rowwise_adam": (partial(jx.rowwise_adam, RATE), ROUNDING),
    "adadelta": (partial(jx.adadelta, 1.0, eps=0.01), ROUNDING),
}


def lagging(tx, make_grads, mode="step", table=TABLE, **options):
    """The table after a loop of steps, in which the rows must have lagged."""
    loop = lambda table, state: train(tx, table, make_grads(), mode, state)
    step = jx.jit(loop, strict=True, donate_argnums=(0, 1), **options)
    table, state = step(jax.tree.map(jnp.array, table), tx.init(table))
    assert any(map(lags, jax.tree.leaves((table, state))))
    return table


def rows(ids=IDS, values=VALUES, num_rows=ROWS):
    return lambda: jx.RowSparse(ids, values, num_rows)


@pytest.mark.sweep(9)
@pytest.mark.parametrize("name", SETTINGS)
def test_it_ends_where_dense_training_does(name):
    make, limit = SETTINGS[name]
    dense, _ = run(lambda: train(make(lazy=False), TABLE, scattered(IDS, VALUES, ROWS)))
    assert distance(lagging(make(), rows()), dense, TABLE) < limit


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("implementation", "mode"), [("native", "update"), ("xla", "step"), ("mosaic", "update")]
)
def test_every_backend_catches_up_tables_of_any_rank(implementation, mode):
    tables = [TABLE, TABLE[:, 0], TABLE.reshape(ROWS, 2, 2)]
    values = [VALUES[:60].reshape(60, 4, -1)[..., : x[0].size] for x in tables]
    values = [v.reshape(60, 4, *x.shape[1:]) for v, x in zip(values, tables, strict=True)]
    tx = jx.adamw(RATE, weight_decay=0.5, implementation=implementation)
    found = lagging(tx, lambda: [jx.RowSparse(IDS[:60], v, ROWS) for v in values], mode, tables)
    dense = [scattered(IDS[:60], v, ROWS) for v in values]
    assert_close(found, run(lambda: train(optax.adamw(RATE, weight_decay=0.5), tables, dense)[0]))


def test_dense_gradients_and_other_batch_sizes_may_come_on_any_step():
    dense, kinds = scattered(IDS, VALUES, ROWS), np.random.default_rng(2).integers(0, 3, STEPS)
    ids = np.where(kinds[:, None] == 1, np.where(np.arange(4) == 0, IDS, -1), IDS)
    dense, tx = scattered(ids, VALUES, ROWS), jx.adamw(RATE, weight_decay=0.1)
    kinds[np.random.default_rng(3).random(STEPS) < 0.8 * (kinds == 0)] = 2

    step = jx.jit(partial(jx.step, tx), donate_argnums=(1, 2))
    table, state = jnp.array(TABLE), tx.init(TABLE)
    for kind, whole, own, values in zip(kinds[:100], dense, ids, VALUES, strict=False):
        count = 1 if kind == 1 else 4
        grad = jx.RowSparse(own[:count], values[:count], ROWS) if kind else whole
        table, state = step(grad, state, table)
    expected = run(lambda: train(optax.adamw(RATE, weight_decay=0.1), TABLE, dense[:100])[0])
    assert distance(table, expected, TABLE) < ROUNDING


@pytest.mark.parametrize("mode", MODES)
def test_rows_that_are_clipped_in_a_chain_lag_and_pass_on_nan(mode):
    tx = jx.chain(optax.clip_by_global_norm(1.0), jx.adam(0.01))
    peer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
    dense, _ = run(lambda: train(peer, TABLE, scattered(IDS, VALUES, ROWS)))
    assert distance(lagging(tx, rows(), mode), dense, TABLE) < ROUNDING
    assert np.isnan(lagging(tx, rows(IDS[:1], VALUES[:1] * np.nan), mode)).all()


def eps_from(first, later):
    return {"eps": lambda count: jnp.where(count > 10, later, first)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"b2": 0.95, "eps": 1e-4},
        {"b1": 0.99, "eps": 1e-4},
        {"b1": 0.99, "b2": 0.99, "eps": 1e-4},
        {"b2": 0.95, "eps_root": 1e-8},
        {"eps": 1e-4},
        eps_from(1e-8, 1e-3),
        eps_from(1e-3, 1e-8),
        {"b1": 0.5, "b2": 0.0},
    ],
)
def test_rare_rows_and_their_average_follow_optax_at_any_size_of_the_gradient(options):
    """The approximation is worst where the gradient is a few times `eps`."""
    table = jnp.zeros((3000, 4))
    ids, values = random_rows(2, 200, 8, table.shape)
    ids = np.maximum(ids, 0)  # To the peer, -1 is no padding.
    tx = jx.averaged(jx.adam(0.02, **options), 0.99)
    peer = optax.inject_hyperparams(optax.adam)(0.02, **options)

    @jx.jit(strict=True)
    def ours(table, state, values):
        return train(tx, table, jx.RowSparse(ids, values, len(table)), "step", state)

    @jax.jit
    def theirs(values):
        def step(carry, batch):
            weights, state, average = carry
            updates, state = peer.update(table.at[batch[0]].add(batch[1]), state)
            return (weights + updates, state, 0.99 * average + 0.01 * (weights + updates)), None

        return jax.lax.scan(step, (table, peer.init(table), table), (ids, values))[0][::2]

    for size in (1e-5, 1e-4, 1e-3, 1e-2, 1.0):
        weights, state = ours(table, tx.init(table), values * size)
        assert lags(weights)
        for found, expected in zip((weights, state.average), theirs(values * size), strict=True):
            assert distance(found, expected, table) < 1e-3, size


def coupled(library, rate):
    if library is jx:
        return jx.sgd(rate, 0.99, weight_decay=1e-4)
    return optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(rate, 0.99))


LONG_RUNS = {
    "adamw": lambda x, rate: x.adamw(rate, weight_decay=0.01),
    "coupled decay": coupled,
    "an average": lambda x, rate: jx.averaged(x.adamw(rate, weight_decay=0.01), 0.9999),
    "an average under coupled decay": lambda x, rate: jx.averaged(coupled(x, rate), 0.9999),
    "eps_root": lambda x, rate: x.adam(rate, eps_root=1e-3),
    "adadelta": lambda x, rate: x.adadelta(rate, 0.9999, eps=0.01),
    "a tail that nearly fills a block": lambda x, rate: x.adam(rate, 0.99),
    "a tail that outlasts it": lambda x, rate: x.adam(rate, 0.998, 0.9999),
    "b1 above b2 squared": lambda x, rate: x.adamw(rate, 0.999, weight_decay=0.1),
    "traced betas": lambda x, rate: optax.inject_hyperparams(x.adam)(rate, 0.999),
}


def assert_a_long_run_ends_as_with_optax(make, steps):
    """Only a few rows of a large table are ever listed, so Optax can train those alone."""
    num_rows, watched = 2**21, 40
    rng = np.random.default_rng(0)
    # Each row is half as frequent as the one before, down to those that are never listed.
    places = np.minimum(rng.geometric(0.5, (steps, 1)) - 1, watched - 1).astype(np.int32)
    values, start = normal(1, steps, 1), normal(2, num_rows)
    rate = optax.cosine_decay_schedule(1e-3, steps, 0.1)
    tx, spacing = make(jx, rate), num_rows // watched
    epoch = lambda table, state: train(
        tx, table, jx.RowSparse(places * spacing, values, num_rows), state=state
    )
    step = jx.jit(epoch, strict=True, donate_argnums=(0, 1), compiler_options=OPTIMIZED)
    found = step(jnp.array(start), tx.init(start))
    assert any(map(lags, jax.tree.leaves(found)))
    first = start[::spacing][:watched]
    with jax.enable_x64():  # In float32, Optax itself would round a small decay away.
        grads = np.float64(scattered(places, values, watched))
        dense = partial(train, make(optax, rate), np.float64(first))
        expected = jax.device_get(jax.jit(dense, compiler_options=OPTIMIZED)(grads))
    for get in [lambda run: run[0], lambda run: optax.tree.get(run[1], "average", run[0])]:
        ours = np.asarray(get(found))[::spacing][:watched]
        assert distance(ours, get(expected), first) < 1e-3
        assert distance(ours[8:], get(expected)[8:], first[8:]) < 1e-3  # The rare rows alone.


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", LONG_RUNS)
def test_rows_outlive_their_records_and_the_whole_history(name):
    assert_a_long_run_ends_as_with_optax(LONG_RUNS[name], 10 * BLOCK)


@pytest.mark.slow
@pytest.mark.long_run
@pytest.mark.parametrize("name", ["coupled decay", "an average", "eps_root"])
def test_200000_steps_end_as_with_optax(name):
    """The run with an average also checks the weights of AdamW."""
    assert_a_long_run_ends_as_with_optax(LONG_RUNS[name], 200_000)


@pytest.mark.slow
@pytest.mark.long_run
def test_100000_steps_lose_no_decay_that_is_too_small_for_one_float32_step():
    steps, ones = 100_000, np.ones(2**22, np.float32)
    tx = jx.adamw(1e-3, weight_decay=1e-5)
    idle = rows(np.full((steps, 1), -1), np.zeros((steps, 1), "f"), len(ones))
    lost = 1 - np.asarray(lagging(tx, idle, "step", ones, compiler_options=OPTIMIZED))[:10]
    assert lost == pytest.approx(1 - (1 - 1e-8) ** steps, rel=1e-3)


def test_a_full_history_is_emptied_between_calls():
    tx, steps = jx.sgd(0.01, 0.9, weight_decay=0.01), RECENT + 100
    ids, values = random_rows(1, steps, 1, TABLE.shape)
    step = jx.jit(lambda x, state, *rows: jx.step(tx, jx.RowSparse(*rows, ROWS), state, x))
    table, state = TABLE, tx.init(TABLE)
    for own in zip(ids, values, strict=True):
        table, state = step(table, state, *own)
    assert 100 < table.table.group.history.clock < 200
    twin = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.01, 0.9))
    assert (
        distance(table, run(lambda: train(twin, TABLE, scattered(ids, values, ROWS))[0]), TABLE)
        < 1e-4
    )


def test_a_masked_table_misses_no_decay():
    tx, ones = jx.adamw(0.1, weight_decay=1.0, mask=[True, False]), np.ones(100, np.float32)
    idle = rows(np.full((3, 1), -1), np.zeros((3, 1), "f"), 100)
    assert_close(lagging(tx, lambda: [idle(), idle()], "step", [ones] * 2), [0.9**3 * ones, ones])


def test_a_decay_that_is_added_to_the_gradient_acts_on_listed_rows_whose_tail_is_caught_up():
    def reference(carry, given):
        (table, state), (listed, grad) = carry, given
        updates, state = optax.adam(RATE).update(grad + 0.1 * listed * table, state)
        return (table + updates, state), None

    listed = scattered(IDS, np.ones_like(VALUES), ROWS) > 0
    start, given = (TABLE, optax.adam(RATE).init(TABLE)), (listed, scattered(IDS, VALUES, ROWS))
    expected = run(lambda: jax.lax.scan(reference, start, given)[0][0])
    tx = jx.adam(RATE, weight_decay=0.1)
    assert distance(lagging(tx, rows()), expected, TABLE) < ROUNDING
    for mode in MODES:  # So it does in a step on every row.
        found, _ = run(partial(train, tx, mode=mode), TABLE, rows()())
        assert distance(found, expected, TABLE) < ROUNDING


@pytest.mark.parametrize("mode", MODES)
def test_time_stands_still_for_a_leaf_whose_gradient_is_none(mode):
    tx, steps = jx.sgd(RATE, 0.9, weight_decay=0.1), np.arange(100)
    is_given = steps % 3 != 1

    def step(carry, given):
        take = lambda grad: lambda: advance(tx, mode, *carry, [grad])
        return jax.lax.cond(given[0], take(jx.RowSparse(*given[1:], ROWS)), take(None)), None

    given = is_given, IDS[:100], VALUES[:100]
    (([found], _), _) = jx.jit(lambda *x: jax.lax.scan(step, x, given))([TABLE], tx.init([TABLE]))

    rate = lambda count: RATE(jnp.asarray(steps[is_given])[count])
    twin = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate, 0.9))
    expected = run(lambda: train(twin, TABLE, scattered(IDS, VALUES, ROWS)[:100][is_given])[0])
    assert lags(found) and distance(found, expected, TABLE) < ROUNDING


def test_settling_much_of_a_large_table_on_each_step_is_announced():
    tx, table = jx.adam(0.01, b2=0.8), jax.ShapeDtypeStruct((10**6, 1), "f")
    step = jx.jit(partial(jx.step, tx))
    with pytest.warns(UserWarning, match=r"one step in 4 passes over a table.*catch_up=False"):
        step.trace(jx.RowSparse([0], np.ones((1, 1)), 10**6), jax.eval_shape(tx.init, table), table)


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
