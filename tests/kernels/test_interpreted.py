from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from jaxopt_ext._kernels import lowering
from jaxopt_ext._kernels import sums as engine_sums
from pallas_kernels import gpu, interpreter, sums
from tests.compare import assert_array_equal
from tests.kernels import edges
from tests.kernels.edges import EDGES, FEW, Edge, assert_agree, make_leaf, train
from tests.kernels.programs import OPTIMIZERS
from tests.kernels.test_lowering import needs_mosaic_gpu
from tests.sparsify.common import training_step


@pytest.fixture
def launched(monkeypatch):
    """The name and the number of programs of each launch that is traced."""
    launches, real_call = [], interpreter.call

    def call(name, kernel, programs, *arrays):
        launches.append((name, programs))
        return real_call(name, kernel, programs, *arrays)

    monkeypatch.setattr(interpreter, "call", call)
    jax.clear_caches()
    yield launches
    jax.clear_caches()


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", EDGES)
def test_the_kernel_agrees_with_xla(name):
    assert_agree(train(EDGES[name], "mosaic"), train(EDGES[name], "xla"))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), list(enumerate(OPTIMIZERS))[1::2])
def test_the_kernel_agrees_with_xla_on_random_leaves(seed, name):
    rng = np.random.default_rng(seed)
    row_shape = tuple(rng.choice([1, 2, 3, 5, 12, 66], rng.integers(1, 3)).tolist())
    # A dense leaf takes a kernel of its own, so only every third optimizer gets one.
    leaves = [] if seed % 3 else [((int(rng.integers(1, 9)), *row_shape), None)]
    for rows in rng.integers(8, 40, 2).tolist():
        leaves.append(((rows, *row_shape), rng.zipf(1.3, rng.integers(1, 80)) % (rows + 1) - 1))
    edge = Edge(OPTIMIZERS[name], leaves, mode=("step", "update")[seed % 2])
    assert_agree(train(edge, "mosaic"), train(edge, "xla"))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("mode", ["step", "update"])
def test_a_program_may_take_several_rounds(mode, launched):
    edge = edges.LONG._replace(mode=mode)
    with edges.in_rounds():
        assert_agree(train(edge, "mosaic"), train(edge, "xla"))
    assert ("rows_step", 8) in launched  # In one round the tables would take 18 and 11.


def test_a_batch_of_tables_is_one_launch(launched):
    run = jax.jit(edges.batched, static_argnums=0)
    assert_agree(run("mosaic"), run("xla"))
    assert ("rows_step", 6) in launched


def test_a_derivative_goes_through_a_kernel():
    table, rows = make_leaf(np.random.default_rng(0), (8, 4), FEW)

    def slope(implementation):
        def size(rate):
            tx = jx.adagrad(rate, implementation=implementation)
            return (jx.step(tx, jx.RowSparse(FEW, rows, 8), tx.init(table), table)[0] ** 2).sum()

        return jax.jit(jax.grad(size))(0.1)

    assert_agree(slope("mosaic"), slope("xla"))


def test_small_leaves_of_one_dtype_share_launches_and_keep_their_order(launched):
    params = [np.full(3 - i % 3, i, np.float32) for i in range(34)] + [np.ones(2, np.float16)]
    tx = jx.sgd(0.25, implementation="mosaic")
    new, _ = jax.jit(lambda p: jx.step(tx, p, tx.init(p), p))(params)
    assert_agree(new, [x - x / 4 for x in params])
    assert [programs for _, programs in launched] == [32, 2, 1]


def test_no_run_needs_a_long_loop():
    tree = sums.Tree([None] * 5, None, None)
    start = np.random.default_rng(0).integers(0, 900_000, 1000, np.int32)
    counts = np.stack([x.length for x in sums.edges(tree, start, start + 100_000)])
    assert counts.max() < 2 * sums.FAN_IN
    assert_array_equal(sums.FAN_IN ** np.arange(5) @ counts, 100_000)


@pytest.mark.parametrize("catch_up", [True, False])
def test_ids_that_sparsify_has_merged(catch_up):
    table, rows = make_leaf(np.random.default_rng(0), (8, 4), FEW)

    def run(implementation):
        tx = jx.adam(0.1, implementation=implementation, catch_up=catch_up)

        def step(tables, state):
            grad = jax.grad(lambda x: sum((table[np.abs(FEW)] * rows).sum() for table in x))(tables)
            return jx.step(tx, optax.clip(0.5).update(grad, None)[0], state, tables)

        tables = [table, np.tile(table, (2, 1))]
        return jx.jit(step, strict=True)(tables, tx.init(tables))

    assert_agree(run("mosaic"), run("xla"))


@pytest.fixture
def as_on_a_gpu(monkeypatch, launched):
    """The default takes a GPU's path, with the interpreter in the place of the card."""
    real_target = lowering.target_of
    monkeypatch.setattr(lowering, "target_of", lambda _, ctx: real_target("cuda", ctx))
    monkeypatch.setattr(gpu, "call", interpreter.call)
    return launched


def pooled_loss(params, ids):
    return sum(jnp.sin(x[ids % len(x)].sum(1)).sum() for x in params)


@pytest.mark.slow
@needs_mosaic_gpu
@pytest.mark.parametrize(
    "wrap",
    [
        lambda step: step,
        lambda step: lambda *x: jax.lax.fori_loop(0, 1, lambda _, y: step(*y, x[2])[:2], x[:2]),
    ],
    ids=["alone", "in a loop"],
)
def test_the_norms_of_tables_of_one_width_are_one_launch(wrap, as_on_a_gpu):
    rng = np.random.default_rng(0)
    params = [make_leaf(rng, shape, None)[0] for shape in [(50, 4), (70, 6), (9, 4), (300, 4)]]
    given = rng.integers(0, 40, (8, 3), np.int32)

    def stepped(transform, sgd):
        tx = optax.chain(optax.clip_by_block_rms(0.01), optax.clip_by_global_norm(0.1), sgd(1.0))
        step = transform(wrap(training_step(pooled_loss, tx)))
        return jax.jit(step)(params, tx.init(params), given)[0]

    found = stepped(partial(jx.sparsify, strict=True), jx.sgd)
    assert_agree(found, stepped(lambda step: step, optax.sgd))
    # Two widths. The second clip's norms depend on the first's, but have their shapes.
    assert sorted(x for x in as_on_a_gpu if x[0] == "squared_norm") == [
        ("squared_norm", 1),
        ("squared_norm", 3),
    ]


@pytest.mark.slow
@needs_mosaic_gpu
@pytest.mark.parametrize("work_of_a_sort", [0, 2**28])
def test_short_tables_get_the_sums_of_the_plain_step(work_of_a_sort, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(engine_sums, "_WORK_OF_A_SORT", work_of_a_sort)
    rng = np.random.default_rng(0)
    params = [make_leaf(rng, shape, None)[0] for shape in [(3,), (9, 2, 3)]]
    given = rng.integers(-12, 12, 200, np.int32)

    def loss(params, ids):
        lookups = [
            x.at[ids[:n]].get(mode="fill", fill_value=0) for x in params for n in (5, 6, 200)
        ]
        return sum(jnp.sin(rows).sum() for rows in lookups) / 100

    def stepped(transform, sgd):
        tx = optax.chain(optax.clip(0.1), sgd(1.0))
        return jax.jit(transform(training_step(loss, tx)))(params, tx.init(params), given)[0]

    assert_agree(stepped(jx.sparsify, jx.sgd), stepped(lambda step: step, optax.sgd))
    assert any(name == "sum_repeats" for name, _ in as_on_a_gpu) == (work_of_a_sort == 0)
