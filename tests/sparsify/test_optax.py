import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_ext as jx
from tests.compare import assert_allclose, assert_array_equal
from tests.sparsify.common import (
    IDS,
    ROWS,
    WIDTH,
    assert_close,
    assert_sparse_and_equal,
    normal,
    training_step,
    warnings_of,
)

PARAMS = {"table": normal(ROWS, WIDTH), "head": normal(WIDTH)}
SCHEDULE = optax.linear_schedule(0.1, 0.01, 10)


def loss(params, ids):
    return (jnp.tanh(params["table"][ids]) @ params["head"]).sum()


def injected(limit, rate):
    return optax.chain(optax.clip(limit), optax.clip_by_global_norm(limit), jx.adagrad(rate))


STOCK = {
    "clipping and a schedule": optax.chain(
        optax.clip(0.5), optax.clip_by_global_norm(1.0), optax.scale(2.0), optax.sgd(SCHEDULE)
    ),
    "adagrad": optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(SCHEDULE)),
    "zero_nans": optax.chain(optax.zero_nans(), optax.sgd(0.1)),
    "masked": optax.masked(optax.sgd(0.1), lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    "partition": optax.partition(
        {"rows": optax.adagrad(0.1), "rest": optax.adamw(0.1)}, {"table": "rows", "head": "rest"}
    ),
    "inject_hyperparams": optax.inject_hyperparams(injected)(0.5, SCHEDULE),
    "injected adagrad": optax.inject_hyperparams(optax.adagrad)(0.1),
    "apply_if_finite": optax.apply_if_finite(optax.chain(optax.clip(0.5), jx.adagrad(0.1)), 3),
    "apply_if_finite, stock": optax.apply_if_finite(optax.adagrad(SCHEDULE), 3),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_optax_stays_sparse(name):
    tx = STOCK[name]
    assert_sparse_and_equal(training_step(loss, tx), PARAMS, tx.init(PARAMS), IDS)


@pytest.mark.parametrize(
    "last",
    [optax.adagrad(0.1), jx.adagrad(0.1, lazy=False), jx.adam(0.1, lazy=False)],
    ids=["stock", "resting", "standard"],
)
@pytest.mark.parametrize("fused", [False, True])
def test_one_nan_through_clipping_reaches_every_row(last, fused):
    tx = optax.chain(optax.clip_by_global_norm(1.0), last)

    def step(params, state, ids):
        grads = jax.grad(loss)(params, ids)
        return jx.step(
            jx.chain(optax.clip_by_global_norm(1.0), last) if fused else tx, grads, state, params
        )

    params = PARAMS | {"head": np.full(WIDTH, np.nan, np.float32)}
    assert np.isnan(jax.jit(step)(params, tx.init(params), IDS)[0]["table"]).all()
    assert_sparse_and_equal(step, params, tx.init(params), IDS, in_place=False, equal_nan=True)


def test_a_step_that_is_not_finite_is_rejected():
    tx = STOCK["apply_if_finite"]
    params = PARAMS | {"head": np.full(WIDTH, np.inf, np.float32)}
    assert_sparse_and_equal(training_step(loss, tx), params, tx.init(params), IDS, equal_nan=True)


@pytest.mark.parametrize(
    "scale",
    [
        lambda g, total: g / jnp.sqrt(total + 1e-7),
        lambda g, total: lax.rsqrt(1e-7 + total) * g,
        lambda g, total: g / (1e-7 + total**0.5),
        lambda g, total: jnp.where(total == 0, 0, lax.rsqrt(total)) * g,
    ],
)
def test_adagrad_is_recognised_however_it_is_spelled(scale):
    def step(table, total, ids):
        grad = jax.grad(lambda t: jnp.sin(t[ids]).sum())(table)
        total = grad * grad + total
        return table - 0.1 * scale(grad, total), total

    assert_sparse_and_equal(step, PARAMS["table"], np.zeros_like(PARAMS["table"]), IDS)


@pytest.mark.parametrize(
    "inverse_root",
    [
        lambda total: jnp.where(lax.lt(0.0, total), lax.rsqrt(total), 0),
        lambda total: jnp.where(total <= 0, 0, lax.rsqrt(total)),
        lambda total: jnp.where(total != 0, lax.rsqrt(total), 0),
    ],
    ids=["0 < total", "total <= 0", "total != 0"],
)
def test_adagrad_with_another_check_for_zero_is_right_and_is_reported(inverse_root):
    def step(table, total, ids):
        grad = jax.grad(lambda t: jnp.sin(t[ids]).sum())(table)
        total = grad * grad + total
        return table - 0.1 * inverse_root(total) * grad, total

    args = PARAMS["table"], np.maximum(PARAMS["table"], 0), IDS
    found, (message,) = warnings_of(step, *args)
    assert "Only the cost changes" in message
    assert_close(found, jax.jit(step)(*args))


def test_logging_and_masking_the_gradient_stay_sparse():
    def step(table, state, ids):
        grad = jax.grad(lambda t: jnp.sin(t[ids]).sum())(table)
        grad = grad.at[0].set(0) * (jnp.arange(ROWS) != 7)[:, None]
        logs = optax.tree.norm(grad), jnp.abs(grad).max(), grad.mean(0), (grad == 0).sum()
        return table - grad, state, logs

    assert_sparse_and_equal(step, PARAMS["table"], (), IDS)


def by_hand(tx):
    """The step on a `RowSparse` that no rewriting built."""

    def step(params, state, ids):
        on_rows = lambda rows, head: (jnp.tanh(rows) @ head).sum()
        value, (rows, head) = jax.value_and_grad(on_rows, (0, 1))(
            params["table"][ids], params["head"]
        )
        grads = {"table": jx.RowSparse(ids, rows, ROWS), "head": head}
        return *jx.step(tx, grads, state, params), value

    return step


def warmed(tx):
    """A state with moments in every row, so that lazy and dense steps differ."""
    return jax.jit(lambda p: tx.update(p, tx.init(p), p)[1])(PARAMS)


@pytest.mark.parametrize(
    "tx",
    [jx.adamw(SCHEDULE, catch_up=True), jx.group_ftrl(0.1, l1=0.01), jx.rowwise_adagrad(0.1)],
    ids=["catch_up", "group_ftrl", "rowwise"],
)
def test_our_optimizers_receive_the_rows(tx):
    assert_sparse_and_equal(training_step(loss, tx), PARAMS, warmed(tx), IDS, reference=by_hand(tx))


def test_a_step_under_checkpoint_stays_sparse():
    tx = jx.adam(0.1)
    step = jax.checkpoint(training_step(loss, tx))
    assert_sparse_and_equal(step, PARAMS, warmed(tx), IDS, reference=by_hand(tx))


def test_a_frozen_table_lists_no_rows():
    tx = jx.adam(0.1, catch_up=False)
    frozen = lambda p, ids: loss(p | {"table": lax.stop_gradient(p["table"])}, ids)
    params, _, _ = jx.jit(training_step(frozen, tx))(PARAMS, warmed(tx), IDS)
    assert_array_equal(params["table"], PARAMS["table"])
    assert (params["head"] != PARAMS["head"]).all()


def in_python(grad, params, batches):
    return jax.tree.map(lambda *g: sum(g) / 2, *(grad(params, ids) for ids in batches))


def in_scan(grad, params, batches):
    add = lambda total, ids: (jax.tree.map(lambda t, g: t + g / 2, total, grad(params, ids)), None)
    return lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)[0]


def from_the_first(grad, params, batches):
    add = lambda total, ids: (optax.tree.add(total, grad(params, ids)), None)
    return optax.tree.scale(0.5, lax.scan(add, grad(params, batches[0]), batches[1:])[0])


@pytest.mark.sweep(3)
@pytest.mark.parametrize("accumulate", [in_python, in_scan, from_the_first])
def test_microbatches_act_as_one_joined_batch(accumulate):
    tx = jx.adam(0.1)

    def step(params, state, batches):
        return jx.step(tx, accumulate(jax.grad(loss), params, batches), state, params)

    joined = lambda p, s, ids: by_hand(jx.adam(0.1, rescale_grad=0.5))(p, s, ids.ravel())[:2]
    assert_sparse_and_equal(step, PARAMS, warmed(tx), np.array([[1, 2], [2, 3]]), reference=joined)


@pytest.mark.parametrize("loop", ["scan outside", "scan inside", "while inside"])
def test_an_epoch_stays_sparse(loop):
    tx = jx.adam(0.1, catch_up=False)

    def epoch(step):
        def run(params, state, batches):
            if loop == "while inside":
                body = lambda i, carry: step(*carry, batches[i])[:2]
                return lax.fori_loop(0, batches[0, 0] + 1, body, (params, state))
            return lax.scan(lambda c, ids: (step(*c, ids)[:2], None), (params, state), batches)[0]

        return run

    step = training_step(loss, tx)
    step = jx.sparsify(step, strict=True) if loop == "scan outside" else step
    assert_sparse_and_equal(epoch(step), PARAMS, warmed(tx), IDS, reference=epoch(by_hand(tx)))


def test_two_lookups_are_summed_before_the_optimizer():
    tx, table = jx.adagrad(0.1, 0.0), np.ones((8, 1), np.float32)
    two = lambda t, _: t[jnp.array([1, 2])].sum() + t[jnp.array([2, 3])].sum()
    _, state, _ = jx.jit(training_step(two, tx), strict=True)(table, tx.init(table), 0)
    assert_array_equal(state.sum_of_squares[:5, 0], [0, 1, 4, 1, 0])


@pytest.mark.parametrize(
    ("clip", "row", "dense"), [(optax.clip_by_global_norm(5), 3, 4), (optax.clip(4), 4, 4)]
)
def test_clipping_sees_the_sum_of_repeats(clip, row, dense):
    grads = jx.RowSparse([1, 1], np.full((2, 1), 3.0), 8), np.array([8.0])
    tx = jx.chain(clip)
    (rows, rest), _ = jax.jit(tx.update)(grads, tx.init(None))
    assert_allclose([rows.todense().sum(), rows.todense()[1, 0], rest[0]], [row, row, dense])


def test_chain_is_optax_chain_with_rows():
    members = optax.clip_by_global_norm(1.0), optax.scale_by_schedule(SCHEDULE), jx.adagrad(0.1)
    ours, stock = (
        optax.apply_if_finite(jx.chain(*members), 2),
        optax.apply_if_finite(optax.chain(*members), 2),
    )
    reference = training_step(loss, stock)
    assert_sparse_and_equal(by_hand(ours), PARAMS, stock.init(PARAMS), IDS, reference=reference)


def test_step_is_one_pass_through_a_chain():
    tx, table = jx.chain(optax.clip(0.5), jx.adadelta(1.0)), jnp.ones((1024, 512))
    fused = jax.jit(lambda p, s, g: jx.step(tx, g, s, p), donate_argnums=(0, 1))
    memory = fused.lower(table, tx.init(table), table).compile().memory_analysis()
    separate = jax.jit(lambda p, s, g: tx.update(g, s, p))(table, tx.init(table), table)
    assert_close(fused(table + 0, tx.init(table), table), (table + separate[0], separate[1]))
    assert memory.temp_size_in_bytes < 1.5 * table.nbytes  # The clipped gradient, and no update.


def test_a_member_of_a_chain_that_needs_the_table_gets_it():
    grad, table = jx.RowSparse([1], np.ones((1, 2)), 8), jnp.ones((8, 2))
    tx = jx.chain(optax.adam(0.1))
    with pytest.warns(UserWarning, match=r"grads \[8, 2\] is made dense"):
        result = jax.jit(tx.update)(grad, tx.init(table))
    assert_close(result, jax.jit(tx.update)(grad.todense(), tx.init(table)))


@pytest.mark.parametrize(
    "stock", [optax.lion(0.1), optax.rmsprop(0.1, momentum=0.5), optax.yogi(0.1)]
)
@pytest.mark.parametrize("rows_from", ["sparsify", "hand"])
def test_lazy_updates_only_the_listed_rows(stock, rows_from):
    def reference(params, state, ids):
        listed = jnp.zeros((ROWS, 1), bool).at[ids].set(True)
        keep = lambda new, old: jnp.where(listed, new, old) if new.ndim == 2 else new
        *new, value = training_step(loss, stock)(params, state, ids)
        return *jax.tree.map(keep, tuple(new), (params, state)), value

    tx = jx.lazy(stock)
    step = by_hand(tx) if rows_from == "hand" else training_step(loss, tx)
    assert_sparse_and_equal(step, PARAMS, warmed(stock), IDS, reference=reference)


def test_lazy_with_a_dense_gradient_is_the_stock_optimizer():
    stock = optax.rmsprop(0.1)
    run = lambda tx: jax.jit(jax.vmap(jax.grad(lambda p: tx.update(p, tx.init(p))[0].sum())))
    assert_close(run(jx.lazy(stock))(normal(2, 3, 4)), run(stock)(normal(2, 3, 4)))


def test_vmap_over_a_sparsified_step_keeps_it_lazy():
    tx = jx.adam(0.1)
    run = lambda step: jax.jit(jax.vmap(step, (None, None, 0)))(PARAMS, warmed(tx), IDS)
    assert_close(run(jx.sparsify(training_step(loss, tx), strict=True)), run(by_hand(tx)))


def test_the_decorator_outside_jit_keeps_its_donation_and_compiles_once(caplog):
    tx = jx.adam(0.1)
    step = jx.sparsify(jax.jit(training_step(loss, tx), donate_argnums=(0, 1)), strict=True)
    params, state = jax.device_put(jax.tree.map(np.copy, PARAMS)), warmed(tx)
    expected = jax.jit(by_hand(tx))(params, state, IDS)
    result = step(params, state, IDS)
    assert_close(result, expected)
    assert params["table"].is_deleted()
    with jax.log_compiles():
        step(*result[:2], IDS)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_the_decorator_around_more_than_a_jit_warns():
    tx = optax.sgd(0.1)
    inner = jax.jit(training_step(loss, tx), donate_argnums=0)
    with pytest.warns(UserWarning, match="Put jx.jit in the place of both"):
        jx.sparsify(lambda p: inner(p, tx.init(p), IDS)[2] + 1)(PARAMS)
