"""XLA's loops over blocks against plain XLA, at sizes that no block divides."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_ext as jx
from jaxopt_ext._kernels.xla import blocks
from tests.compare import assert_close
from tests.training import EVERY, normal, random_rows

ON_XLA = {name: partial(make, implementation="xla") for name, make in EVERY.items()}


def check(tx, table, grad, inputs):
    """Two steps on each of `inputs`. Under `vmap` a step takes the plain path."""
    step = lambda table, state, *given: jx.step(tx, grad(*given), state, table)
    batch, unbatch = (lambda tree, i=i: jax.tree.map(lambda x: x[i], tree) for i in (None, 0))
    blocked = jax.jit(step)
    plain = jax.jit(lambda *args: unbatch(jax.vmap(step)(*batch(args))))
    found = jax.jit(lambda table: (table, tx.init(table)))(table)
    ours, theirs = (fn.lower(*found, *inputs[0]).as_text() for fn in (blocked, plain))
    assert ours.count("stablehlo.while") > theirs.count("stablehlo.while")
    for given in inputs:
        found, expected = blocked(*found, *given), plain(*found, *given)
        assert_close(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("tx", "shape"),
    [
        (ON_XLA["adadelta"](), (blocks.SMALL_LEAF + 77,)),
        (ON_XLA["ftrl"](), (3, 90_001)),
        (ON_XLA["group_ftrl"](axis=0), (301, 1003)),
        (ON_XLA["rowwise_adagrad"](), (30, 9001)),
        (ON_XLA["rowwise_adam"](), (4096, 128)),
    ],
)
def test_blocks_of_a_dense_leaf(tx, shape):
    check(tx, normal(0, *shape), lambda x: x, [(x,) for x in normal(1, 2, *shape)])


def test_blocks_of_a_table_with_lazy_false():
    table = normal(0, 2701, 101)
    ids, values = random_rows(1, 2, 500, table.shape)
    ids[:, :2] = 0, len(table) - 1
    grad = lambda *x: jx.RowSparse(*x, len(table))
    check(ON_XLA["rowwise_adam"](lazy=False), table, grad, [*zip(ids, values, strict=True)])


def test_blocks_draw_the_noise_of_the_whole_leaf():
    # Exact arithmetic, so that any difference is one of noise.
    table = np.ones((2701, 101), jnp.bfloat16)
    tx = jx.rowwise_adagrad(2**-10, eps=0.0, implementation="xla")
    check(tx, table, lambda x: x, [(table,)])
