"""`jx.per_row`, against a loop that gives each row an Optax optimizer of its own."""

import importlib
import inspect
import pickle
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxopt_ext as jx
from tests.compare import assert_allclose

ROWS, WIDTH = 40, 5
RNG = np.random.default_rng(0)
TABLE, TARGET = RNG.standard_normal((2, ROWS, WIDTH), np.float32)
BATCHES = RNG.integers(0, 6, (8, 4), np.int32)
RATE = 0.05


def loss(table, ids):
    target = jnp.asarray(TARGET)[ids].reshape(len(ids), *table.shape[1:])
    return ((table[ids].astype(jnp.float32) - target) ** 2).sum()


def step_of(tx, **extra_args):
    def step(table, state, ids):
        updates, state = tx.update(jax.grad(loss)(table, ids), state, table, **extra_args)
        return optax.apply_updates(table, updates), state

    return step


def trained(tx, table=TABLE, state=None, batches=BATCHES, **extra_args):
    step = jx.jit(step_of(tx, **extra_args), strict=True)
    table = jnp.asarray(table)
    state = tx.init(table) if state is None else state
    for ids in batches:
        table, state = step(table, state, ids)
    return table, state


def row_by_row(tx, table=TABLE, **extra_args):
    rows, update = list(jnp.asarray(table)), jax.jit(optax.with_extra_args_support(tx).update)
    states = [tx.init(row) for row in rows]
    for ids in BATCHES:
        grad = jax.jit(jax.grad(loss))(np.stack(rows), ids)
        for i in set(ids.tolist()):
            change, states[i] = update(grad[i], states[i], rows[i], **extra_args)
            rows[i] = optax.apply_updates(rows[i], change)
    return np.stack(rows), jax.tree.map(lambda *x: np.stack(list(map(as_numbers, x))), *states)


def as_numbers(x):
    is_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x, np.float64)


def assert_close(found, expected, tolerance=2e-4):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(as_numbers(ours), as_numbers(theirs), tolerance, tolerance)


def implementation(tx, table=TABLE):
    lines = jx.explain(step_of(tx))(table, tx.init(table), BATCHES[0]).splitlines()
    return lines[lines.index("Implementations:") + 1].split(": ", 1)[1]


def from_a_rate(module):
    """Each constructor that needs no more than a rate."""
    for name, constructor in inspect.getmembers(module, inspect.isfunction):
        arguments = inspect.signature(constructor).parameters
        needed = {key for key, x in arguments.items() if x.default is x.empty}
        is_optimizer = "learning_rate" in arguments and not name.startswith("scale_by")
        if is_optimizer and needed <= {"learning_rate"} and name != "noisy_sgd":
            with warnings.catch_warnings(action="ignore"):  # Some are deprecated.
                yield name, constructor(learning_rate=RATE)


contrib = optax.contrib
OPTIMIZERS = {
    **dict(from_a_rate(optax)),
    **dict(from_a_rate(contrib)),
    "lbfgs": optax.lbfgs(RATE, linesearch=None),  # A line search needs a loss for each row.
    "noisy_sgd": optax.noisy_sgd(RATE, key=0),
    "polyak_sgd": optax.polyak_sgd(RATE),
    "mechanize": contrib.mechanize(optax.adam(RATE)),
    "schedule_free": contrib.schedule_free(optax.rmsprop(RATE), RATE),
    "sam": contrib.sam(optax.sgd(RATE), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "MultiSteps": optax.MultiSteps(optax.adam(RATE), 2).gradient_transformation(),
    "apply_if_finite": optax.apply_if_finite(optax.adam(RATE), 2),
    "clipping": optax.chain(optax.clip_by_global_norm(1.0), optax.adaptive_grad_clip(0.5)),
    "a schedule": optax.adam(optax.cosine_decay_schedule(RATE, 4)),
    "injected": optax.inject_hyperparams(optax.lamb)(RATE),
    "ours": jx.adamw(RATE, catch_up=False),
}
OPTIMIZERS.pop("sophia", None)  # It needs a loss for each row too.
QUICK = "lamb", "lars", "schedule_free_adamw", "noisy_sgd"


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in OPTIMIZERS]
)
def test_each_row_trains_as_with_an_optimizer_of_its_own(name):
    tx, extra_args = OPTIMIZERS[name], {} if name == "sam" else {"value": jnp.float32(3.0)}
    assert_close(trained(jx.per_row(tx), **extra_args), row_by_row(tx, **extra_args))


def test_the_optimizers_of_optax_are_found():
    assert {"adafactor", "lion", "muon", "prodigy", "sm3"} <= OPTIMIZERS.keys()


@pytest.mark.parametrize("name", ["lamb", "lars", "schedule_free_adamw", "clipping"])
def test_the_step_is_one_kernel(name):
    assert implementation(jx.per_row(OPTIMIZERS[name])).startswith("native")


def test_what_no_kernel_has_runs_on_rows_and_explain_says_why():
    tx = optax.stateless(lambda grad, _: -RATE * jnp.sort(grad))
    assert implementation(jx.per_row(tx)).startswith("xla (no kernel has its sort")
    assert_close(trained(jx.per_row(tx)), row_by_row(tx))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ["lamb", "lbfgs", "noisy_sgd"])
def test_a_step_has_no_temporary_that_grows_with_the_table(name):
    tx, table = jx.per_row(OPTIMIZERS[name]), jax.ShapeDtypeStruct((10**6, WIDTH), "float32")
    step = jx.jit(step_of(tx), strict=True, donate_argnums=(0, 1))
    compiled = step.lower(table, jax.eval_shape(tx.init, table), BATCHES[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5


def test_a_dense_gradient_lists_every_row_and_a_scalar_is_one():
    tx, params = optax.lamb(RATE), {"table": TABLE, "vector": TABLE[0], "scalar": TABLE[0, 0]}
    ours = jx.per_row(tx)
    updates, state = jax.jit(ours.update)(params, ours.init(params), params)
    alone = jax.jit(lambda x: tx.update(x, tx.init(x), x)[0])
    assert_close(updates["table"][3], alone(TABLE[3]))
    assert_close(updates["vector"][1], alone(TABLE[0, 1]))
    assert_close(updates["scalar"], alone(TABLE[0, 0]))
    assert {k: x.shape for k, x in state[0].count.items()} == {
        "table": (ROWS,),
        "vector": (WIDTH,),
        "scalar": (),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lamb", "lbfgs"])
def test_an_injected_rate_counts_the_steps_of_the_run_under_partition(name):
    schedule = optax.linear_schedule(1.0, 0.1, len(BATCHES))
    inside = optax.inject_hyperparams(
        lambda rate: jx.per_row(optax.chain(OPTIMIZERS[name], optax.scale(rate)))
    )
    tx = optax.partition({"own": inside(schedule), "other": optax.adam(1.0)}, "own")
    after = optax.chain(jx.per_row(OPTIMIZERS[name]), optax.scale_by_schedule(schedule))
    assert_close(trained(tx)[0], trained(after)[0])
    assert not np.allclose(trained(after)[0], trained(jx.per_row(OPTIMIZERS[name]))[0])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(ROWS, 1, WIDTH), (ROWS, WIDTH, 1)])
def test_a_row_may_have_several_axes(shape):
    tx, table = optax.lamb(RATE), TABLE.reshape(shape)
    assert_close(trained(jx.per_row(tx), table), row_by_row(tx, table))


@pytest.mark.parametrize("width", [64, pytest.param(1100, marks=pytest.mark.slow)])
def test_rows_that_fill_a_tile_or_overflow_it_train_alike(width):
    tx, table = optax.lamb(RATE, weight_decay=0.1), jnp.asarray(np.resize(TABLE, (ROWS, width)))
    ours = jx.per_row(tx)
    grad = jx.RowSparse(np.arange(20), jnp.cos(table[:20]), ROWS)
    found, _ = jax.jit(partial(jx.step, ours))(grad, ours.init(table), table)
    change = jax.vmap(lambda row: tx.update(jnp.cos(row), tx.init(row), row)[0])(table[:20])
    assert_close(found, table.at[:20].add(change), tolerance=1e-5)


@pytest.mark.slow
def test_a_16_bit_table_keeps_the_dtypes_of_optax():
    tx, table = optax.lamb(RATE), TABLE.astype(jnp.bfloat16)
    found = trained(jx.per_row(tx), table)
    assert found[0].dtype == found[1][0].mu.dtype == jnp.bfloat16
    assert_close(found[0], row_by_row(tx, table)[0], tolerance=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lamb", "lbfgs"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_table_that_is_split_by_rows_stays_so(name, kind):
    tx, mesh = jx.per_row(OPTIMIZERS[name]), jax.make_mesh((2,), ("x",), (kind,))
    expected = trained(tx)

    def step(table, state, ids):
        def loss(table):
            placed = {"out_sharding": jax.P()} if kind == AxisType.Explicit else {}
            return ((table.at[ids].get(**placed) - jnp.asarray(TARGET)[ids]) ** 2).sum()

        return jx.step(tx, jax.grad(loss)(table), state, table)

    with jax.set_mesh(mesh):
        table = jax.device_put(TABLE, jax.P("x"))
        state, step = tx.init(table), jx.jit(step, strict=True)
        for ids in BATCHES:
            table, state = step(table, state, ids)
    assert_close((table, state), expected)
    assert table.sharding.spec[0] == "x"


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ["lamb", "lbfgs", "noisy_sgd"])
def test_rows_are_reset_added_and_saved_with_all_their_state(name):
    tx = jx.per_row(OPTIMIZERS[name])
    table, state = jx.settle(tx, *trained(tx)[::-1])
    longer = jnp.concatenate([table, table[:2]])
    new = jx.reset_rows(tx, jx.resize(tx, state, longer), longer, jnp.array([1]))
    new = pickle.loads(pickle.dumps(new))
    new = jx.migrate(tx, new, longer)[1]

    def rows(tree, *ids):
        return jax.tree.map(lambda x: x[np.array(ids)], tree)

    assert_close(rows(new, 1, ROWS + 1), rows(tx.init(longer), 1, ROWS + 1))
    assert_close(rows(new, 0, 2, 3), rows(state, 0, 2, 3))


@pytest.mark.slow
def test_an_nnx_optimizer_takes_it():
    nnx = importlib.import_module("flax.nnx")  # It does not import on every JAX.
    model = nnx.Embed(ROWS, WIDTH, embedding_init=lambda *_: jnp.asarray(TABLE), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jx.per_row(optax.lamb(RATE)), wrt=nnx.Param)

    @nnx.jit
    @jx.sparsify
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda m: loss(m.embedding[...], ids))(model))

    for ids in BATCHES:
        step(model, optimizer, ids)
    assert_close(model.embedding[...], row_by_row(optax.lamb(RATE))[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lamb", "lbfgs"])
def test_rows_by_hand_with_padding_take_the_same_step(name):
    tx, table, ids = jx.per_row(OPTIMIZERS[name]), jnp.asarray(TABLE), BATCHES[0]
    grad = jx.grad(loss)(table, ids) + jx.RowSparse([-1], jnp.full((1, WIDTH), jnp.nan), ROWS)
    assert_close(jx.step(tx, grad, tx.init(table), table), trained(tx, batches=[ids]))


def test_what_cannot_be_traced_on_a_row_is_refused_by_its_operation():
    tx = jx.per_row(optax.stateless(lambda grad, _: grad @ jnp.ones((3, 3))))
    with pytest.raises(ValueError, match=r"one row of params\['a'\], of shape \(5,\).*dot_general"):
        tx.update({"a": TABLE}, tx.init({"a": TABLE}))


def test_the_state_of_another_table_or_optimizer_is_refused():
    tx = jx.per_row(optax.adam(RATE))
    with pytest.raises(ValueError, match=r"jx\.resize"):
        tx.update(TABLE, tx.init(TABLE[:9]))
    with pytest.raises(ValueError, match="state was not made by"):
        tx.update(TABLE, optax.sgd(RATE).init(TABLE))
