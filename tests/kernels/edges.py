"""Awkward leaves, on which the kernels must agree with the XLA path. `gpu_check` runs them too."""

import contextlib
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_ext as jx
from pallas_kernels import update
from tests import compare
from tests.training import run_lagging


class Edge(NamedTuple):
    optimizer: Any
    leaves: list  # Of (shape, ids); None for a dense gradient.
    mode: str = "step"
    dtype: Any = jnp.float32


# Runs that start and end on both sides of the borders of the tree of sums, shuffled.
_LENGTHS = [1, 15, 16, 17, 2100, 31, 32, 1, 40]
SKEWED = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3, 5, 6, 7, 8, -1], _LENGTHS))
FEW = np.array([7, -1, 0, 7, 3])
NOTHING, PADDING = np.zeros(0, int), np.full(3, -1)
_ROUNDED = {"stochastic_rounding": True, "state_dtype": jnp.float16, "seed": 3}

EDGES = {
    "skewed_ids": Edge(partial(jx.adagrad, 0.1), [((9, 10), SKEWED)]),
    "shared_sort": Edge(
        partial(jx.adagrad, 0.1),
        [((9, 3), FEW), ((9, 3), SKEWED[:200]), ((8, 3), PADDING), ((9, 3), SKEWED[:70])],
    ),
    "shared_update": Edge(
        partial(jx.adagrad, 0.1),
        [((9, 3), SKEWED[:40]), ((8, 3), NOTHING), ((8, 3), FEW)],
        "update",
    ),
    "shared_programs": Edge(  # Each table has several programs, across its rows or along them.
        partial(jx.adagrad, 0.1),
        [((n, width), np.arange(n - 1)) for width in (100, 600) for n in (8, 11)],
        "update",
    ),
    "ragged_dense": Edge(partial(jx.adam, 0.1), [((), None), ((2051,), None), ((0, 3), None)]),
    "dense_update": Edge(partial(jx.ftrl, 0.1, l1=0.3), [((3, 343), None)], "update"),
    "rows_update": Edge(
        partial(jx.adadelta, 1.0), [((8, 1500), FEW), ((8,), PADDING), ((8,), NOTHING)], "update"
    ),
    "standard": Edge(partial(jx.sgd, 0.1, 0.9, lazy=False), [((70, 20), FEW), ((8,), NOTHING)]),
    "row_slots": Edge(partial(jx.rowwise_adam, 0.1), [((8, 2, 3), FEW), ((5, 300), None)]),
    "catch_up": Edge(partial(jx.adamw, 0.1), [((8, 1100), FEW), ((3, 2), None)]),
    "rounding": Edge(
        partial(jx.sgd, 2**-7, 0.5, **_ROUNDED),
        [((8, 2, 65), FEW), ((3, 343), None)],
        dtype=jnp.bfloat16,
    ),
    "row_groups": Edge(partial(jx.group_ftrl, 0.1, l1=0.6), [((8, 10), FEW), ((7,), None)]),
    "inner_groups": Edge(
        partial(jx.group_ftrl, 0.1, l1=0.6, axis=1, lazy=False),
        [((8, 3, 5), FEW), ((2, 200, 11), None)],
    ),
    "groups_across_rows": Edge(
        partial(jx.group_ftrl, 0.1, l1=0.6, axis=0, lazy=False), [((40, 2, 3), FEW)]
    ),
    "two_sums_along_wide_rows": Edge(
        partial(jx.group_ftrl, 0.1, l1=0.6), [((8, 4096), FEW)], "update"
    ),
    "float16_at_odd_widths": Edge(
        partial(jx.sgd, 2**-7, stochastic_rounding=True),
        [((9, 1), SKEWED[:40]), ((8, 33), FEW), ((9, 33), FEW)],
        dtype=jnp.float16,
    ),
}


def make_leaf(rng, shape, ids, dtype=jnp.float32):
    """A parameter and its gradient, in eighths so that sums are exact in any order."""
    eighths = lambda shape: np.asarray(rng.integers(-8, 9, shape) / 8).astype(dtype)
    return eighths(shape), eighths(shape if ids is None else (len(ids), *shape[1:]))


def as_gradient(param, ids, values):
    return values if ids is None else jx.RowSparse(ids, values, len(param))


def train(edge, implementation):
    """The results of three steps. The ids move, so that rows are skipped and listed again."""
    rng = np.random.default_rng(1)
    params, values = zip(*(make_leaf(rng, *leaf, edge.dtype) for leaf in edge.leaves), strict=True)
    tx = edge.optimizer(implementation=implementation)

    def advance(carry, shift):
        params, state = carry
        move = lambda ids: (
            None if ids is None else jnp.where(ids < 0, ids, ids ^ (shift * (ids < 8)))
        )
        grads = tuple(map(as_gradient, params, [move(ids) for _, ids in edge.leaves], values))
        if edge.mode == "step":
            return (carry := jx.step(tx, grads, state, params)), carry
        updates, state = tx.update(grads, state, params)
        rows = [(x.ids, x.values) if isinstance(x, jx.RowSparse) else x for x in updates]
        return (params, state), (rows, state)

    shifts = np.int32([0, 1, 0])
    return run_lagging(lambda p: jax.lax.scan(advance, (p, tx.init(p)), shifts)[1], params)


# With `in_rounds`, a program takes several runs. Some rounds hold padding, and some lie past it.
LONG = Edge(
    partial(jx.adagrad, 0.1),
    [
        ((n, 100), np.arange(count) % distinct - 1)
        for n, count, distinct in [(99, 90, 37), (70, 53, 99)]
    ],
)


@contextlib.contextmanager
def in_rounds():
    """Has small launches work as those of a hundred thousand ids do."""
    with mock.patch.multiple(update, ENOUGH_PROGRAMS=1, MOST_ROUNDS=4):
        jax.clear_caches()
        yield
    jax.clear_caches()


def batched(implementation):
    """A step under two `vmap`s. The second member of a ragged leaf is not aligned for vectors."""
    rng = np.random.default_rng(2)
    pairs = [make_leaf(rng, (2, 3, *shape), None) for shape in [(8, 12), (len(FEW), 12), (515,)]]
    (table, _), (rows, _), (vector, slope) = pairs
    ids = np.stack([FEW, FEW[::-1], FEW // 2])

    def step(rate, params, ids, values):
        tx = jx.adagrad(rate, implementation=implementation)
        return jx.step(tx, [jx.RowSparse(ids, values[0], 8), values[1]], tx.init(params), params)

    over_both = jax.vmap(jax.vmap(step, (None, 0, 0, 0)), (0, 0, None, 0))
    return over_both(np.float32([0.1, 0.2]), [table, vector], ids, [rows, slope])


def assert_agree(found, expected):
    """Tight enough that a 16-bit value must have the same bits."""
    compare.assert_close(found, expected, rtol=2e-5, atol=2e-6, same_types=True)
