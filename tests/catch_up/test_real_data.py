"""The distances that docs/benchmarks.md states, on MovieLens and WordNet."""

import functools

import optax
import pytest

import jaxopt_ext as jx
from benchmarks import tasks
from benchmarks.distance import CASES, TO_ZERO, distance, trained

pytestmark = pytest.mark.slow

movielens = functools.cache(lambda: tasks.movielens(width=16))


def distances(task, name, steps):
    batches = [x[:steps] for x in task.batches(task.batch, 0)]
    expected, _ = trained(task, CASES[name], optax, batches)
    return [distance(task, x, expected) for x in trained(task, CASES[name], jx, batches)]


@pytest.mark.parametrize("name", CASES)
def test_movielens_ends_where_it_does_with_optax(name):
    settled, stored = distances(movielens(), name, 400)
    assert settled < CASES[name].target
    assert name != TO_ZERO or stored < 2


def test_wordnet_ends_where_it_does_with_optax():
    settled, _ = distances(tasks.wordnet(), "a constant rate", 30)
    assert settled < 0.1
