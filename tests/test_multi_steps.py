"""`multi_steps` against one step on the joined batch, and against `optax.MultiSteps`."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.compare import assert_close, assert_same_bits
from tests.sparsify.common import temporary_bytes, training_step, warnings_of
from tests.training import EVERY, MODES, normal, run, train

ROWS, EVERY_K = 200, 3
PARAMS = {"table": normal(0, ROWS, 4), "head": normal(1, 4)}
MAX_IDS = {"table": 8, "head": None}
STRICTLY = partial(jx.jit, strict=True)
BATCHES = np.random.default_rng(2).integers(0, 20, (2 * EVERY_K, 4, 2))


def loss(params, ids):
    rows = params["table"][ids].astype(jnp.float32)
    return jnp.mean(jnp.tanh(rows.sum(1)) @ params["head"].astype(jnp.float32))


def fitted(tx, batches, params=PARAMS, state=None, wrap=STRICTLY):
    def step(carry, ids):
        return training_step(loss, tx)(*carry, ids)[:2], None

    def fit(params, state, batches):
        return jax.lax.scan(step, (params, state), batches)[0]

    return jax.device_get(wrap(fit)(params, tx.init(params) if state is None else state, batches))


INNER = {name: EVERY[name]() for name in ("sgd", "adamw_catch_up", "rowwise_adagrad", "ftrl")} | {
    "clipping": optax.chain(
        optax.clip_by_global_norm(0.1), jx.adam(optax.linear_schedule(1, 0, 3))
    ),
    "partition": optax.partition(
        {0: jx.adadelta(1.0), 1: optax.adam(0.1)}, {"table": 0, "head": 1}
    ),
    "apply_if_finite": optax.apply_if_finite(jx.adagrad(0.1), 1),
    "jx.lazy": jx.lazy(optax.rmsprop(0.1)),
}


@pytest.mark.parametrize("name", INNER)
@pytest.mark.slow
def test_it_equals_one_step_on_the_joined_batch(name):
    params, state = fitted(jx.multi_steps(INNER[name], EVERY_K, MAX_IDS), BATCHES)
    expected = fitted(INNER[name], BATCHES.reshape(2, -1, 2))
    assert_close((params, state.inner_opt_state), expected, atol=1e-5)
    assert (state.mini_step, state.gradient_step) == (0, 2)


@pytest.mark.parametrize("max_ids", [MAX_IDS, None, {"table": ROWS, "head": 4}])
def test_between_steps_and_with_dense_leaves_it_is_optax_multi_steps(max_ids):
    tx = jx.multi_steps(jx.adam(0.1, lazy=False), EVERY_K, max_ids)
    found, _ = fitted(tx, BATCHES[:5], wrap=jx.jit if max_ids is MAX_IDS else jax.jit)
    expected, _ = fitted(optax.MultiSteps(optax.adam(0.1), 3), BATCHES[:5], wrap=jax.jit)
    assert_close(found, expected)


def test_a_transformation_may_come_before_it():
    clip = optax.clip_by_global_norm(0.1)
    found, _ = fitted(optax.chain(clip, jx.multi_steps(jx.sgd(1.0), 3, MAX_IDS)), BATCHES)
    twin = optax.chain(clip, optax.MultiSteps(optax.sgd(1.0), 3).gradient_transformation())
    assert_close(found, fitted(twin, BATCHES, wrap=jax.jit)[0])


@pytest.mark.parametrize("mode", MODES)
def test_it_takes_rows_by_hand_and_sums_16_bits_in_float32(mode):
    tx, table = jx.multi_steps(jx.sgd(1.0), 512, max_ids=2), np.zeros((5000, 1), jnp.bfloat16)
    grads = jx.RowSparse(np.int32([[7]] * 512), np.ones((512, 1, 1), jnp.bfloat16), 5000)
    found, _ = run(lambda grads: train(tx, table, grads, mode), grads)
    assert found.dtype == jnp.bfloat16 and found[7] == -1 and np.count_nonzero(found) == 1


def test_a_run_that_is_restored_between_microbatches_reaches_the_same_bits(tmp_path):
    tx = jx.multi_steps(INNER["adamw_catch_up"], EVERY_K, MAX_IDS)
    halfway = fitted(tx, BATCHES[:4])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "4", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "4", (PARAMS, tx.init(PARAMS)))
    restored = pickle.loads(pickle.dumps(jax.device_get(restored)))
    resumed = fitted(tx, BATCHES[4:], *restored)
    assert_same_bits(resumed, fitted(tx, BATCHES[4:], *halfway))
    assert_close(resumed, fitted(tx, BATCHES))


@pytest.mark.parametrize("name", ["adamw_catch_up", "clipping", "jx.lazy"])
def test_it_costs_only_rows(name):
    tx = jx.multi_steps(INNER[name], EVERY_K, MAX_IDS)
    params = PARAMS | {"table": jax.ShapeDtypeStruct((10**6, 4), "float32")}
    step = jx.jit(training_step(loss, tx), strict=True, donate_argnums=(0, 1))
    given = params, jax.eval_shape(tx.init, params), BATCHES[0]
    assert temporary_bytes(step.lower(*given).compile()) < 10**5
    assert "Table-sized operations: none" in jx.explain(step)(*given)


def test_a_call_that_takes_no_step_stores_no_update():
    tx = jx.multi_steps(jx.adam(0.1), 64, {"table": 1000, "head": None})
    params = jax.eval_shape(lambda: {"table": jnp.zeros((10**6, 64)), "head": jnp.zeros(64)})
    step = jx.jit(training_step(loss, tx), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), BATCHES[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 1000 * 64 * 4 / 4


def test_a_table_that_a_call_does_not_look_up_lists_no_rows():
    tx, params = (
        jx.multi_steps(jx.adamw(0.1, catch_up=False), 1, MAX_IDS | {"other": 1}),
        PARAMS | {"other": PARAMS["table"]},
    )
    found, _ = fitted(tx, BATCHES[:1], params)
    assert_same_bits(found["other"], params["other"])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_sharded_table_accumulates(axis_type):
    tx = jx.multi_steps(INNER["adamw_catch_up"], EVERY_K, MAX_IDS)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    table = jax.device_put(PARAMS["table"], NamedSharding(mesh, jax.P("x", "y")))
    ids = BATCHES.reshape(6, 8)
    grads = {"table": jx.RowSparse(ids, normal(0, 6, 8, 4), ROWS), "head": normal(1, 6, 4)}
    expected, _ = run(partial(train, tx), PARAMS, grads)
    with jax.set_mesh(mesh):
        found, _ = jax.jit(partial(train, tx))(PARAMS | {"table": table}, grads)
    assert found["table"].sharding.is_equivalent_to(table.sharding, 2)
    assert_close(found, expected)


def test_it_works_in_an_nnx_optimizer():
    model = nnx.Embed(ROWS, 2, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jx.multi_steps(jx.sgd(1.0), 2, max_ids=1), wrt=nnx.Param)

    @jx.jit
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda model: model(ids).sum())(model))

    for row in (0, 1, 1, 2, 3):
        step(model, optimizer, np.array([row]))
    assert model.embedding[:4, 0].tolist() == [0.5, 0, 0.5, 1]


def test_map_params_reaches_the_sums_and_not_the_ids():
    tx = jx.multi_steps(jx.adam(0.1), EVERY_K, MAX_IDS)
    state = tx.init(PARAMS)
    marked = optax.tree.map_params(tx, lambda _: "like", state)
    assert marked.acc_grads == marked.inner_opt_state.mu == dict.fromkeys(PARAMS, "like")
    assert_same_bits(marked.ids, state.ids)


def test_what_does_not_fit_is_refused_before_it_runs():
    def lower(max_ids=MAX_IDS, every_k=EVERY_K, wrap=jx.sparsify, state=None):
        tx = jx.multi_steps(jx.sgd(0.1), every_k, max_ids)
        jax.jit(wrap(training_step(loss, tx))).lower(PARAMS, state or tx.init(PARAMS), BATCHES[0])

    for message, options in {
        r"grads\['table'\] lists 8 ids.*room for 7": {"max_ids": MAX_IDS | {"table": 7}},
        "is dense, and so lists all": {"wrap": lambda fn: fn},
        "prefix of params": {"max_ids": {"table": 8}},
        "every_k must be a Python integer": {"every_k": lambda step: 3},
        r"max_ids\['table'\] must be": {"max_ids": MAX_IDS | {"table": 0}},
        "was made for 2": {"state": jx.multi_steps(jx.sgd(0.1), 2, MAX_IDS).init(PARAMS)},
    }.items():
        with pytest.raises(ValueError, match=message):
            lower(**options)


def test_a_dense_sum_for_a_table_is_reported_and_the_cure_named():
    lazy = jx.adam(0.1, catch_up=False)
    stock, ours = optax.MultiSteps(lazy, 2), jx.multi_steps(lazy, 2, None)
    for tx, cure in [(stock, "Use jx.multi_steps"), (ours, "max_ids")]:
        _, (warning,) = warnings_of(training_step(loss, tx), PARAMS, tx.init(PARAMS), BATCHES[0])
        assert cure in warning and "training changes" in warning


STACK = normal(3, 3, 2000, 4)
STACK_IDS = np.random.default_rng(4).integers(0, 6, (4, 3, 5)) * 399  # For each call and layer.


def through_layers(stack, ids):
    def layer(x, own):
        return jnp.tanh(x + own[0][own[1]]), None

    return jax.lax.scan(layer, jnp.ones((5, 4)), (stack, ids))[0].sum()


def test_a_stack_of_tables_is_held_by_rows_and_trains_as_with_optax():
    ours = jx.multi_steps(jx.adamw(0.1), 2, max_ids=15)
    assert ours.init(STACK).acc_grads.shape == (3, 10, 4)

    def trained(tx, jit):
        step, carry = jit(training_step(through_layers, tx)), (STACK, tx.init(STACK))
        for ids in STACK_IDS:
            carry = step(*carry, ids)[:2]
        return carry[0]

    expected = trained(optax.MultiSteps(optax.adamw(0.1), 2), jax.jit)
    assert_close(trained(ours, STRICTLY), expected, atol=1e-4)


def test_a_layer_that_is_reset_or_removed_loses_its_held_rows_and_the_others_keep_theirs():
    tx = jx.multi_steps(jx.sgd(1.0), 2, max_ids=15)
    state = STRICTLY(training_step(through_layers, tx))(STACK, tx.init(STACK), STACK_IDS[0])[1]
    half = np.asarray(jax.grad(through_layers)(STACK, STACK_IDS[0])) / 2

    def finished(tx, stack, state):
        return STRICTLY(training_step(lambda x, ids: 0 * through_layers(x, ids), tx))(
            stack, state, STACK_IDS[1, : len(stack)]
        )[0]

    reset = jx.reset_rows(tx, state, STACK, np.int32([1]))
    assert_close(finished(tx, STACK, reset), STACK - half * np.float32([1, 0, 1])[:, None, None])
    roomier = jx.multi_steps(jx.sgd(1.0), 2, max_ids=20)
    shorter = jx.resize(roomier, state, STACK[:2])
    assert_close(finished(roomier, STACK[:2], shorter), (STACK - half)[:2])


def test_a_short_table_with_long_rows_can_still_be_held_by_its_first_axis():
    def loss(stack, ids):
        return jnp.sin(stack[ids]).sum()

    tx, ids = jx.multi_steps(jx.sgd(1.0), 1, max_ids=3), np.int32([2, 0, 2, 2])
    saved_before = tx.init(STACK)._replace(
        acc_grads=jnp.zeros((8, 2000, 4)), ids=(jnp.full((1, 8), -1, jnp.int32),)
    )
    for state in tx.init(STACK), saved_before:
        found = STRICTLY(training_step(loss, tx))(STACK, state, ids)[0]
        assert_close(found, STACK - jax.grad(loss)(STACK, ids), atol=1e-5)
    with pytest.raises(ValueError, match="lists 6000 ids"):
        stacked = jx.multi_steps(jx.sgd(1.0), 1, max_ids=8)
        STRICTLY(training_step(loss, stacked))(STACK, stacked.init(STACK), ids)


@pytest.mark.parametrize("rows", [1500, 2500])
def test_held_rows_stay_in_their_layers_when_the_tables_of_a_stack_change_length(rows):
    tx, ids = jx.multi_steps(jx.sgd(1.0), 2, max_ids=6), np.int32([5, 1700])
    step = STRICTLY(training_step(lambda stack, ids: stack[:, ids].sum(), tx))
    state = step(STACK, tx.init(STACK), ids)[1]
    expected = np.zeros((3, rows, 4), np.float32)
    zeros = expected.copy()
    for row in (5, 1700, 5, 7):
        expected[:, row : row + 1] -= 0.5
    assert_close(step(zeros, jx.resize(tx, state, zeros), np.int32([5, 7]))[0], expected)
