import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from jaxopt_ext._host.calls import by_callback
from tests.compare import assert_array_equal, assert_close
from tests.exchange.common import ROWS, WIDTH, adam, bags, clipped, hard_ids, loss_of, model, rows
from tests.host.common import assert_trains_alike, placed, trained
from tests.sparsify.common import normal, training_step

IDS = hard_ids()["evenly spread"]

OPTIMIZERS = {
    "clipped adamw": clipped(adam()),
    "sgd with momentum": jx.sgd(0.1, 0.9, weight_decay=0.01),
    "a step on every row": clipped(jx.sgd(0.1, 0.9, lazy=False)),
    "adadelta": jx.adadelta(1.0),
    "row-wise adagrad": clipped(jx.rowwise_adagrad(0.1)),
    "multi_steps": jx.multi_steps(clipped(adam()), 2, {"table": IDS.size, "head": None}),
    "group ftrl": jx.group_ftrl(0.1),
    "averaged": jx.averaged(adam(), 0.9),
    "stock sgd": optax.sgd(0.1),
    "lazy stock adagrad": jx.lazy(optax.adagrad(0.1)),
    "per row": jx.per_row(optax.lamb(0.01)),
    "skipped steps": optax.apply_if_finite(jx.rowwise_adam(0.01, eps=1e-2), 3),
    "frozen": optax.multi_transform(
        {"table": optax.set_to_zero(), "head": adam()}, {"table": "table", "head": "head"}
    ),
    "injected": optax.inject_hyperparams(jx.adam)(0.01, eps=1e-2),
}


@pytest.mark.sweep(7)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(name, tmp_path):
    number, tx = list(OPTIMIZERS).index(name), OPTIMIZERS[name]
    step = training_step(loss_of(rows if number % 3 else bags), tx)
    assert_trains_alike(
        step, tx, folder=None if number % 4 else tmp_path, by_python=number % 2 == 1
    )


def in_other_ways(params, ids):
    table = params["table"]
    return rows({"table": 2 * table}, ids) + table[3] + table[ids, 2:3].sum(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("params", "encode"),
    [
        (model(jnp.bfloat16), rows),
        (model(rows=100), rows),
        (model(), in_other_ways),
        (
            {"table": normal(ROWS), "head": normal(WIDTH)},
            lambda x, ids: x["table"][ids].sum(1)[:, None],
        ),
    ],
    ids=["bfloat16", "fewer rows than ids", "scaled and sliced", "a vector"],
)
def test_other_tables_and_lookups(params, encode):
    tx, batches = adam(), [*hard_ids(len(params["table"])).values()]
    assert_trains_alike(training_step(loss_of(encode), tx), tx, params, batches)


@pytest.mark.slow
def test_a_nan_reaches_every_row_through_clipping():
    tx = clipped(jx.adagrad(0.1))
    step = training_step(loss_of(lambda x, ids: jnp.take(x["table"], ids, axis=0).sum(1)), tx)
    assert_trains_alike(step, tx, batches=[IDS, IDS + ROWS - 1], equal_nan=True)


@pytest.mark.parametrize("num_rows", [ROWS, pytest.param(4 * ROWS, marks=pytest.mark.slow)])
def test_a_long_scan_by_callback_freezes_and_empties_its_history(num_rows):
    """A history holds 2,048 steps for the smaller table, and 5,120 for the larger."""
    tx = jx.sgd(0.01, 0.9, weight_decay=0.01)

    def steps(params, state, batches):
        def step(carry, ids):
            *carry, loss = training_step(loss_of(rows), tx)(*carry, ids)
            return tuple(carry), loss

        carry, losses = jax.lax.scan(step, (params, state), batches)
        return *carry, losses

    batches = np.random.default_rng(0).integers(num_rows, size=(2, 2300, 2, 2), dtype=np.int32)
    assert_trains_alike(steps, tx, model(rows=num_rows), [*batches], by_python=True)


@pytest.mark.slow
def test_a_vocabulary_renews_rows():
    tx, vocab = adam(), jx.vocabulary(1500)
    params = {"table": normal(vocab.num_rows, WIDTH), "head": normal(WIDTH)}

    def step(params, state, keys):
        state, vocab = state
        vocab, ids, fresh = vocab.assign(keys)
        init, key = jax.nn.initializers.normal(), jax.random.key(vocab.clock)
        params, state = jx.renew_rows(tx, state, params, {"table": fresh, "head": None}, init, key)
        params, state, loss = training_step(loss_of(rows), tx)(params, state, ids)
        return params, (state, vocab), loss

    def init(params):
        return tx.init(params), jax.tree.map(jnp.copy, vocab)

    batches = [jx.split_keys(ids) for ids in hard_ids().values()]
    assert_trains_alike(step, optax.GradientTransformation(init, None), params, batches)


def test_only_ids_rows_and_the_newest_history_cross_to_the_host():
    tx, params = adam(), {"table": jx.on_host(jax.ShapeDtypeStruct((10**6, WIDTH), "float32"))}
    params["head"] = jnp.ones(WIDTH)
    with by_callback(True):
        step = jx.jit(training_step(loss_of(rows), tx), donate_argnums=(0, 1), strict=True)
        text = step.lower(params, tx.init(params), IDS).compile().as_text()
    assert f"[{10**6}" not in text
    callbacks = [line for line in text.splitlines() if "python_cpu_callback" in line]
    shapes = [x for line in callbacks for x in re.findall(r"\d\[([\d,]+)\]", line)]
    assert len(callbacks) == 2
    assert max(math.prod(map(int, x.split(","))) for x in shapes) < 50_000


def test_explain_takes_it():
    tx, params = adam(), placed(model(), on_host=True)
    step = jx.jit(training_step(loss_of(rows), tx), donate_argnums=(0, 1))
    assert "[24000, 16]: sparse" in jx.explain(step)(params, tx.init(params), IDS)


def test_a_table_on_the_host_and_one_on_the_device_share_an_optimizer():
    tx = adam()
    step = training_step(
        loss_of(lambda x, ids: rows(x, ids) * bags({"table": x["other"]}, ids)), tx
    )
    params = model() | {"other": normal(2 * ROWS, WIDTH, seed=2)}
    assert_trains_alike(step, tx, params, by_python=True)


def test_reading_between_steps_changes_nothing():
    tx, batches = adam(), [*hard_ids().values()]
    step = jx.jit(training_step(loss_of(rows), tx), donate_argnums=(0, 1))
    evaluate, results = jx.jit(loss_of(bags)), []
    for on_host in True, False:
        params = placed(model(), on_host)
        carry, seen = (params, tx.init(params)), []
        for half in batches[:4], batches[4:]:
            carry, _ = trained(step, carry, half)
            seen += (
                evaluate(carry[0], IDS),
                carry[0]["table"][IDS],
                np.asarray(carry[1].mu["table"]),
            )
            carry = jx.settle(tx, carry[1], carry[0])
        results.append(seen)
    assert_close(*results)


@pytest.mark.parametrize(
    "index", [np.s_[IDS, :], np.s_[5:1:-2, 3], np.s_[7, None, np.int64(2)], np.s_[IDS, ..., 1]]
)
def test_indexing_rows_and_columns(index):
    values = model()["table"]
    assert_array_equal(jx.on_host(values)[index], np.asarray(values)[index])


@pytest.mark.parametrize(
    ("init", "deviation"),
    [
        (jax.nn.initializers.uniform(12**0.5), 1),
        (jax.nn.initializers.variance_scaling(1, "fan_in", "truncated_normal", out_axis=0), 0.25),
    ],
    ids=["uniform", "truncated normal"],
)
def test_initializers_keep_their_scale(init, deviation):
    table = jx.on_host(init)(jax.random.PRNGKey(0), (10_000, WIDTH))
    assert jax.device_get(table).std() == pytest.approx(deviation, rel=0.01)
