"""A vocabulary in plain Python, which follows the documented rules for one key at a time."""

import functools
import os
from unittest import mock

import jax
import numpy as np

import jaxopt_ext as jx
from jaxopt_ext._vocabulary import slots

BACKENDS = "native", "jnp"


@functools.cache
def assigning(backend):
    """Returns a jitted `assign`. With no C compiler, it runs as it does on other devices."""
    assign = jax.jit(lambda vocab, keys, where: vocab.assign(keys, where))

    def run(*arguments):
        with mock.patch.dict(os.environ, {} if backend == "native" else {"CC": "no-compiler"}):
            return assign(*arguments)

    return run


def buckets_of(vocab, ids):
    return np.asarray(slots.query_for(vocab.slots, jx.split_keys(ids)).buckets)


class OneByOne:
    def __init__(self, capacity):
        self.capacity, self.vocab = capacity, jx.vocabulary(capacity)
        self.buckets = [[] for _ in self.vocab.slots.buckets]
        self.rows, self.used_at = {}, {}
        self.now = self.evicted = self.turned_away = 0

    def assign(self, ids, where):
        self.now += 1
        self.used_at |= {x: self.now for x in ids[where].tolist() if x in self.rows}
        rows, fresh = np.full(len(ids), self.capacity), np.full(len(ids), -1)
        buckets = buckets_of(self.vocab, ids)
        for i in np.flatnonzero(where):
            key = int(ids[i])
            if key not in self.rows and self._place(key, [self.buckets[x] for x in buckets[i]]):
                fresh[i] = self.rows[key]
            rows[i] = self.rows.get(key, self.capacity)
            self.turned_away += key not in self.rows
        return rows, fresh

    def _place(self, key, buckets):
        emptier, held = min(buckets, key=len), buckets[0] + buckets[1]
        if len(emptier) == 16:
            return False
        if len(self.rows) < self.capacity:
            emptier.append(key)
            self.rows[key] = len(self.rows)
        else:
            oldest = min(held, key=self.used_at.get)
            if self.used_at[oldest] == self.now:
                return False
            bucket = buckets[oldest in buckets[1]]
            bucket[bucket.index(oldest)] = key
            self.rows[key] = self.rows.pop(oldest)
            self.evicted += 1
        self.used_at[key] = self.now
        return True
