import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import pallas as pl

import jaxopt_ext as jx
import pallas_kernels
from pallas_kernels import tree
from tests.kernels.edges import EDGES, FEW, assert_agree, make_leaf, train

BACKENDS = [name for name in pallas_kernels.BACKENDS if pallas_kernels.backend(name)]


@functools.cache
def on_xla(name):
    return train(EDGES[name], "xla")


@pytest.mark.parametrize(
    ("name", "backend"),
    [(n, b) for n, edge in EDGES.items() for b in BACKENDS if b in edge.backends],
)
def test_kernel_agrees_with_xla(name, backend):
    assert_agree(train(EDGES[name], backend), on_xla(name))


@pytest.mark.parametrize("backend", BACKENDS)
def test_vmap_and_grad_go_through_a_kernel(backend):
    table, rows = make_leaf(np.random.default_rng(0), (8, 4), FEW)

    def run(implementation):
        def step(rate, ids):
            tx = jx.adagrad(rate, implementation=implementation)
            return jx.step(tx, jx.RowSparse(ids, rows, 8), tx.init(table), table)[0]

        batched = lambda: jax.vmap(step)(np.float32([0.1, 0.2]), np.stack([FEW, FEW[::-1]]))
        slope = lambda: jax.grad(lambda rate: (step(rate, FEW) ** 2).sum())(0.1)
        return jax.jit(lambda: (batched(), slope()))()

    assert_agree(run(backend), run("xla"))


def test_small_leaves_share_launches_and_keep_their_order(monkeypatch):
    launches, pallas_call = [], pl.pallas_call
    monkeypatch.setattr(
        pl, "pallas_call", lambda *a, **k: launches.append(k) or pallas_call(*a, **k)
    )
    params = [np.full(3 - i % 3, i, np.float32) for i in range(18)]
    tx = jx.sgd(0.25, implementation="triton")
    new, _ = jax.jit(lambda p: jx.step(tx, p, tx.init(p), p))(params)
    assert_agree(new, [0.75 * x for x in params])
    assert [launch["grid"] for launch in launches] == [(16,), (2,)]


def test_no_run_needs_a_long_loop():
    grown = tree.Tree([None] * 4, None, None)
    start = np.random.default_rng(0).integers(0, 900_000, 1000, np.int32)
    counts = jax.jit(lambda x: jnp.stack([e.length for e in tree.edges(grown, x, x + 100_000)]))(
        start
    )
    assert counts.max() < 2 * tree.FAN_IN
    np.testing.assert_array_equal(tree.FAN_IN ** np.arange(4) @ np.asarray(counts), 100_000)


@pytest.mark.skipif("mosaic" not in BACKENDS, reason="Mosaic GPU needs jax 0.11")
def test_mosaic_has_no_race_unless_ids_are_wrongly_called_distinct():
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params

    from jaxopt_ext._engine.backends.pallas import tasks
    from jaxopt_ext._engine.backends.shards import Shard
    from jaxopt_ext._engine.backends.xla import whole
    from jaxopt_ext._engine.formula import Formula, Scalars
    from jaxopt_ext._engine.leaf import Job, Leaf
    from jaxopt_ext._optimizers.adagrad import Hyperparameters, RowwiseAdagrad

    job = Job(Formula(RowwiseAdagrad(), applies=True), lazy=True, implementation="mosaic")
    scalars = Scalars(Hyperparameters(jnp.float32(0.1), jnp.float32(1e-8), None))
    quietly = {"on_race": "warn"} if hasattr(params.InterpretGPUParams, "on_race") else {}
    kernel = tasks.Kernel("mosaic", params.InterpretGPUParams(detect_races=True, **quietly))

    def run(ids, merged=False):
        table, grad = make_leaf(np.random.default_rng(0), (8, 128), ids)
        slots = {"sum_of_squares": np.ones((8, 1), np.float32)}
        leaf = Leaf(grad, ids, table, slots, None, (8, 128), merged)
        step = lambda leaf: tasks.step(job, kernel, scalars, [leaf], [Shard((8, 128), {})])
        (result,) = jax.block_until_ready(jax.jit(step)(leaf))
        return leaf, result, gpu_callbacks.get_races().races_found

    for ids in (None, FEW.astype(np.int32)):
        leaf, result, raced = run(ids)
        assert not raced
        assert_agree(result, jax.jit(lambda leaf: whole.step(job, scalars, leaf))(leaf))
    assert run(np.int32([3, 3]), merged=True)[2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_ids_that_sparsify_has_merged(backend):
    table, rows = make_leaf(np.random.default_rng(0), (8, 4), FEW)

    def run(implementation):
        tx = jx.adam(0.1, implementation=implementation)

        def step(table):
            grad = jax.grad(lambda table: (table[np.abs(FEW)] * rows).sum())(table)
            return jx.step(tx, optax.clip(0.5).update(grad, None)[0], tx.init(table), table)

        return jax.jit(jx.sparsify(step, strict=True))(table)

    assert_agree(run(backend), run("xla"))
