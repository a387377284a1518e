"""The CPU's loops over blocks against plain XLA, at sizes that no block divides."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_ext as jx
from jaxopt_ext._engine import cpu
from tests.training import EVERY, advance, assert_close, normal, random_rows


def check(tx, mode, table, grad, inputs, looped=True):
    """Two steps on each of `inputs`. Under `vmap` a step takes the plain path."""
    step = lambda table, state, *given: advance(tx, mode, table, state, grad(*given))
    batch, unbatch = (lambda tree, i=i: jax.tree.map(lambda x: x[i], tree) for i in (None, 0))
    blocked = jax.jit(step)
    plain = jax.jit(lambda *args: unbatch(jax.vmap(step)(*batch(args))))
    found = jax.jit(lambda table: (table, tx.init(table)))(table)
    ours, theirs = (fn.lower(*found, *inputs[0]).as_text() for fn in (blocked, plain))
    if looped:
        assert ours.count("stablehlo.while") > theirs.count("stablehlo.while")
    else:
        assert "stablehlo.sort" in theirs and "stablehlo.sort" not in ours
    for given in inputs:
        found, expected = blocked(*found, *given), plain(*found, *given)
        assert_close(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "mode", "row"),
    [
        ("adam", "step", (100,)),
        ("adamw_catch_up", "update", (100,)),
        ("rowwise_adam", "step", (7, 11)),
        ("ftrl", "update", ()),
        ("group_ftrl", "step", (cpu.ROWS_BLOCK + 1,)),
    ],
)
def test_blocks_of_listed_rows(name, mode, row):
    count = 5 * cpu.ROWS_BLOCK // (2 * int(np.prod(row))) + 1
    table = normal(0, 2 * count, *row)
    (repeats, _), (values, more) = random_rows(1, 2, count, table.shape)
    distinct = np.random.default_rng(2).permutation(len(table)).astype(np.int32)[:count]
    few = np.where(np.arange(count) == 1, len(table) - 1, -1).astype(np.int32)
    inputs = [(repeats, values), (distinct, more), (few, values), (np.full_like(few, -1), more)]
    check(EVERY[name](), mode, table, lambda *x: jx.RowSparse(*x, len(table)), inputs)


@pytest.mark.parametrize(
    ("tx", "shape"),
    [
        (EVERY["adadelta"](), (cpu.SMALL_LEAF + 77,)),
        (EVERY["ftrl"](), (3, 90_001)),
        (EVERY["group_ftrl"](axis=0), (301, 1003)),
        (EVERY["rowwise_adagrad"](), (30, 9001)),
        (EVERY["adamw_catch_up"](), (4096, 128)),
    ],
)
def test_blocks_of_a_dense_leaf(tx, shape):
    check(tx, "step", normal(0, *shape), lambda x: x, [(x,) for x in normal(1, 2, *shape)])


def test_blocks_of_a_table_with_lazy_false():
    table = normal(0, 2701, 101)
    ids, values = random_rows(1, 2, 500, table.shape)
    ids[:, :2] = 0, len(table) - 1
    grad = lambda *x: jx.RowSparse(*x, len(table))
    check(EVERY["rowwise_adam"](lazy=False), "step", table, grad, [*zip(ids, values, strict=True)])


@pytest.mark.parametrize("sparse", [False, True])
def test_blocks_draw_the_noise_of_the_whole_leaf(sparse):
    # Exact arithmetic, so that any difference is one of noise.
    table = np.ones((2701, 101), jnp.bfloat16)
    tx = jx.sgd(2**-10, stochastic_rounding=True, catch_up=True)
    ids = np.arange(1, len(table), dtype=np.int32)[::-1]
    grad = lambda values: jx.RowSparse(ids, values[1:], len(table)) if sparse else values
    check(tx, "step", table, grad, [(table,)] * 2)


@pytest.mark.parametrize("mode", ["update", "step"])
def test_a_table_with_fewer_rows_than_ids_needs_no_sort(mode):
    table, values = normal(0, 6, 3), normal(1, 8, 3)
    ids = np.array([[0, 5, 5, -1, 2, 0, 0, 5], [1, 1, -1, -1, 2, 2, 2, 1]], np.int32)
    grad = lambda ids: jx.RowSparse(ids, values, len(table))
    check(EVERY["adamw_catch_up"](), mode, table, grad, [(x,) for x in ids], looped=False)
