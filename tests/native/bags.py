"""Seeded random bags, whose sums NumPy takes one id at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import cpu, sums
from jaxopt_ext._kernels.leaf import Bags
from tests.compare import assert_allclose, assert_array_equal

HOSTILE_IDS = [-1, -2, -(2**31), 2**31 - 1, 2**30]
# Width, bags and their length: on both sides of a vector and of the 256 columns that are summed
# at once, enough work for every thread, and bags so long that threads share them.
SIZES = [(1, 9, 1), (17, 1, 70), (64, 700, 40), (513, 5, 3), (1040, 3, 33), (17, 2, 5000)]


def eighths(rng, shape, dtype):
    """Sums of these are exact in any order."""
    return np.asarray(rng.integers(-8, 9, shape) / 8).astype(dtype)


def _indices(rng, size, limit):
    indices = rng.integers(limit, size=size, dtype=np.int32)
    indices[rng.integers(size, size=3)] = rng.choice([limit, *HOSTILE_IDS], 3)
    return indices


def random_bags(rng, width, count, length, jagged, dtype=np.float32):
    rows, size = rng.integers(1, 90), count * length
    ids, weights = _indices(rng, size, rows), eighths(rng, size, np.float32)
    owners = _indices(rng, size, count) if jagged else np.arange(size, dtype=np.int32) // length
    table = eighths(rng, (rows, width), dtype)
    return Bags(WeightedRows(owners, table, ids, weights), count, width, jagged)


def expected_sums(bags):
    owners, table, ids, weights = jax.tree.leaves(bags.rows)
    kept = (ids >= 0) & (ids < len(table)) & (owners >= 0) & (owners < bags.count)
    terms = weights[kept, None] * table[ids[kept]].astype(np.float64)
    result = np.zeros((bags.count, bags.width))
    np.add.at(result, owners[kept], terms)
    return result


def native_results(bags):
    """The sums, their squared norm, and the sums once more as a gradient that is added to zeros."""
    results = [cpu.bag_sums(bags, jnp.float32, squared) for squared in (False, True)]
    if bags.is_jagged:
        zeros = jnp.zeros((bags.count, bags.width))
        results += [sums.add(zeros, bags.rows)]
    return results


def check_bags(dtype=np.float32):
    rng = np.random.default_rng(0)
    cases = [random_bags(rng, *x, jagged, dtype) for x in SIZES for jagged in (False, True)]
    results = jax.jit(lambda cases: [native_results(bags) for bags in cases])(cases)
    for bags, (pooled, squared_norm, *added) in zip(cases, results, strict=True):
        expected = expected_sums(bags)
        for found in (pooled, *added):
            assert_array_equal(found, expected)
        assert_allclose(squared_norm, (expected**2).sum(), rtol=1e-6)
