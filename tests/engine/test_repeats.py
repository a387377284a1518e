"""Repeats are summed before they meet the table. One by one, each would be rounded away."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.training import MODES, advance, run

TABLE, IDS = np.ones((100, 4), np.float32), np.arange(2048, dtype=np.int32) % 2
TINY = np.full((2048, 4), 2**-27, np.float32)  # A sixteenth of the spacing at 1.
MOVED = 1024 * 2**-27


def assert_moved(table, by):
    assert table[:3, 0].tolist() == [1 + by, 1 + by, 1]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("implementation", ["native", "xla", "mosaic"])
def test_plain_sgd_sums_repeats_before_it_rounds(implementation, mode):
    tx = jx.sgd(1.0, implementation=implementation)
    step = lambda ids, rows: advance(tx, mode, TABLE, tx.init(TABLE), jx.RowSparse(ids, rows, 100))
    assert_moved(run(step, IDS, TINY)[0], -MOVED)


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_sums_with_a_table(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    grad = jax.grad(lambda table: (table[IDS] * TINY).sum())
    stock = optax.sgd(1.0)
    by_optax = lambda x: optax.apply_updates(x, stock.update(grad(x), stock.init(x))[0])
    assert_moved(run(lambda x: x + jx.RowSparse(IDS, TINY, 100), TABLE), MOVED)
    assert_moved(run(jx.sparsify(lambda x: x + grad(x)), TABLE), MOVED)
    assert_moved(run(jx.sparsify(lambda x: x - grad(x)), TABLE), -MOVED)
    assert_moved(run(jx.sparsify(by_optax), jnp.asarray(TABLE)), -MOVED)


@pytest.mark.parametrize(
    "total", [lambda x: jnp.zeros(x.shape) + x, lambda x: x.sum_duplicates().todense()]
)
def test_a_sum_can_be_transposed(total):
    ids, weights = np.int32([3, -1, 0, 3]), np.arange(10, dtype=np.float32).reshape(5, 2)
    transposed = jax.linear_transpose(lambda x: total(jx.RowSparse(ids, x, 5)), TINY[:4, :2])
    assert transposed(weights)[0].tolist() == [[6, 7], [0, 0], [0, 1], [6, 7]]


def test_merged_ids_do_not_depend_on_the_values():
    merged = lambda x: jx.RowSparse([3, 0, 3], x, 5).sum_duplicates().ids
    assert jax.vmap(merged, out_axes=None)(TINY[:2, :3]).tolist() == [0, 3, -1]


def test_a_sum_is_exported_for_any_number_of_ids():
    (count,) = jax.export.symbolic_shape("count")
    shapes = jax.ShapeDtypeStruct((count,), IDS.dtype), jax.ShapeDtypeStruct((count, 4), TINY.dtype)
    add = jax.jit(lambda ids, rows: TABLE + jx.RowSparse(ids, rows, 100))
    assert_moved(jax.export.export(add)(*shapes).call(IDS, TINY), MOVED)
