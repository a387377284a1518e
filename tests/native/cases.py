"""Seeded random steps, on which the native backend must agree with XLA.

`python -m tests.native.cases` runs those that reach all of the C, with whatever `$CC` is.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_ext as jx
from jaxopt_ext._row_sparse import from_valid_rows
from tests import compare
from tests.kernels import edges
from tests.native.bags import HOSTILE_IDS, check_bags, eighths
from tests.native.sorts import check_sort
from tests.training import EVERY, advance, run_lagging
from tests.vocabulary.one_by_one import OneByOne

# On both sides of a vector's 16 lanes, a span's 2,048 elements, and 256 lines side by side.
ROW_SHAPES = [(), (1,), (10,), (16,), (17,), (64,), (3, 5), (2, 16), (513,), (2050,), (3, 272)]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def random_leaves(seed, dtype=np.float32, special=False, row_shapes=ROW_SHAPES):
    """For each row shape a parameter, its ids or None, and its gradient's values for two steps."""
    rng, leaves = np.random.default_rng(seed), []
    for i, row in enumerate(row_shapes):
        rows, count = rng.integers(1, 90), rng.integers(1, 150)
        ids = rng.integers(-1, rows, (2, count), np.int32) if (i + seed) % 3 else None
        values = eighths(rng, (2, rows if ids is None else count, *row), dtype)
        if special:
            values.flat[rng.integers(values.size, size=len(SPECIAL))] = SPECIAL
        leaves.append((eighths(rng, (rows, *row), dtype), ids, values))
    return leaves


def two_steps(tx, leaves, mode):
    def run(leaves):
        params = [param for param, _, _ in leaves]
        grads = [
            values if ids is None else from_valid_rows(ids, values, len(param))
            for param, ids, values in leaves
        ]
        step = lambda carry, grads: (advance(tx, mode, *carry, grads), None)
        return jax.lax.scan(step, (params, tx.init(params)), grads)[0]

    return jax.device_get(run_lagging(run, leaves))


def assert_agree(found, expected, rtol=1e-4, atol=1e-5, equal_nan=False):
    compare.assert_close(found, expected, rtol, atol, equal_nan=equal_nan, same_types=True)


def check(make, leaves, mode="step", **tolerance):
    found, expected = (two_steps(make(implementation=x), leaves, mode) for x in ("native", "xla"))
    assert_agree(found, expected, **tolerance)


def check_hostile_ids(lazy, mode):
    """`RowSparse` turns these into padding, but the kernel must not rely on that."""
    rng = np.random.default_rng(0)
    for width in (10, 64):
        table, values = (
            eighths(rng, (7, width), np.float32),
            eighths(rng, (2, 9, width), np.float32),
        )
        hostile = np.int32([[6, 7, 8, 0, *HOSTILE_IDS]] * 2)
        padded = np.where((hostile < 0) | (hostile > 6), -1, hostile)
        make = partial(EVERY["adamw_catch_up"], lazy=lazy)
        found = two_steps(make(implementation="native"), [(table, hostile, values)], mode)
        assert_agree(found, two_steps(make(implementation="xla"), [(table, padded, values)], mode))


def check_many_chunks():
    """Enough work for every thread, with one id that fills a third of the batch."""
    rng = np.random.default_rng(0)
    ids = np.where(rng.random((2, 9000)) < 0.3, 4099, rng.integers(0, 5000, (2, 9000), np.int32))
    leaves = [
        (eighths(rng, (5000, w), np.float32), ids, eighths(rng, (2, 9000, w), np.float32))
        for w in (1, 10, 48)
    ]
    check(EVERY["rowwise_adam"], leaves)


def check_vocabulary():
    """Fills it, evicts and turns keys away, with enough keys for several threads."""
    rng, vocab, expected = np.random.default_rng(0), jx.vocabulary(3001), OneByOne(3001)
    for known in 2000, 4000, 20_000:
        ids, where = rng.integers(known, size=9001), rng.random(9001) < 0.9
        vocab, *found = vocab.assign(jx.split_keys(ids), where)
        compare.assert_array_equal(np.array(found), expected.assign(ids, where))


def main():
    odd_ids = edges.EDGES["rows_update"]
    edges.assert_agree(edges.train(odd_ids, "native"), edges.train(odd_ids, "xla"))
    check(EVERY["adamw_catch_up"], random_leaves(0, special=True), equal_nan=True)
    check(partial(EVERY["group_ftrl"], axis=0, lazy=False), random_leaves(1), "update")
    with jax.enable_x64():
        check(EVERY["rowwise_adagrad"], random_leaves(1, np.float64))
    rounded = partial(jx.sgd, 2**-7, 0.5, stochastic_rounding=True, state_dtype=jnp.bfloat16)
    check(rounded, random_leaves(2, jnp.float16, special=True), equal_nan=True)
    check_hostile_ids(lazy=True, mode="update")
    check_hostile_ids(lazy=False, mode="step")
    check_many_chunks()
    check_bags()
    check_sort(140_000, 5000)
    check_vocabulary()
    print("agreed")


if __name__ == "__main__":
    main()
