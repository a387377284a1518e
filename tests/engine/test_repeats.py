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
@pytest.mark.parametrize("implementation", ["native", "xla", "triton"])
def test_plain_sgd(implementation, mode):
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
