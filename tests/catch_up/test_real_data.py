"""The distances that docs/benchmarks.md states, on MovieLens and WordNet."""

import functools

import optax
import pytest

import jaxopt_ext as jx
from benchmarks import tasks
from benchmarks.distance import CASES, distance, trained

pytestmark = pytest.mark.slow

movielens = functools.cache(lambda: tasks.movielens(width=16))


def percent_from_optax(task, name, steps):
    batches = [x[:steps] for x in task.batches(task.batch, 0)]
    found, expected = (trained(task, CASES[name], library, batches) for library in (jx, optax))
    return distance(task, found, expected)


@pytest.mark.parametrize("name", CASES)
def test_movielens_ends_where_it_does_with_optax(name):
    assert percent_from_optax(movielens(), name, 400) < CASES[name].target


def test_wordnet_ends_where_it_does_with_optax():
    assert percent_from_optax(tasks.wordnet(), "a constant rate", 30) < 0.1
