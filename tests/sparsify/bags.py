"""The ways to write a pooled lookup, and a batch for all of them."""

from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class Batch(NamedTuple):
    ids: np.ndarray  # [bags, length]
    mask: np.ndarray
    weights: np.ndarray
    owners: np.ndarray  # A bag for each of the flattened ids, in no order.

    @classmethod
    def draw(cls, seed, rows, bags, length):
        rng = np.random.default_rng(seed)
        ids = rng.integers(rows, size=(bags, length), dtype=np.int32)
        ids[::3, 0] = 7
        weights = np.float32(rng.integers(-8, 9, ids.shape) / 8)
        owners = rng.integers(1, bags, size=ids.size, dtype=np.int32)  # Bag 0 is empty.
        return cls(ids, rng.random(ids.shape) < 0.7, weights, owners)

    @property
    def count(self):
        return jnp.maximum(self.mask.sum(1, keepdims=True), 1)

    def segment_sum(self, rows, sort=False):
        owners = jnp.sort(self.owners) if sort else self.owners
        return jax.ops.segment_sum(rows, owners, len(self.ids), indices_are_sorted=sort)


def _flax(dtype=None):
    def embed(table, ids):
        return nn.Embed(*table.shape, dtype=dtype).apply({"params": {"embedding": table}}, ids)

    return embed


def _equinox(table, b):
    return jax.vmap(lambda ids: jax.vmap(eqx.nn.Embedding(weight=table))(ids).mean(0))(b.ids)


def _padded(table, b):
    rows = table.at[jnp.where(b.mask, b.ids, len(table))].get(mode="fill", fill_value=0)
    return rows.sum(1) / b.count


def _stacked(table, b):
    halves = table.reshape(2, -1, table.shape[1])
    ids = b.ids.reshape(2, -1, b.ids.shape[1]) // 2
    return jax.vmap(lambda half, ids: half[ids].sum(1))(halves, ids).reshape(len(b.ids), -1)


def _two_levels(table, b):
    return table[b.ids.reshape(len(b.ids), 2, -1)].sum((1, 2))


# Each takes a table and a `Batch` to `[bags, width]`.
POOLINGS = {
    "sum": lambda t, b: t[b.ids].sum(1),
    "mean": lambda t, b: t[b.ids].mean(1),
    "where": lambda t, b: jnp.where(b.mask[..., None], t[b.ids], 0).sum(1) / b.count,
    "where not": lambda t, b: jnp.where(~b.mask[..., None], 0.0, t[b.ids]).sum(1),
    "sum where": lambda t, b: t[b.ids].sum(1, where=b.mask[..., None]),
    "mask product": lambda t, b: (t[b.ids] * b.mask[..., None]).sum(1) / jnp.sqrt(b.count),
    "divided first": lambda t, b: (t[b.ids] / b.count[..., None]).sum(1),
    "weights": lambda t, b: (b.weights[..., None] * t[b.ids]).sum(1),
    "einsum": lambda t, b: jnp.einsum("bl,bld->bd", b.weights, t[b.ids]),
    "einsum, mask": lambda t, b: jnp.einsum("bl,bld->bd", b.mask, t[b.ids]),
    "einsum, counts": lambda t, b: jnp.einsum("bld,bl->bd", t[b.ids], b.ids % 3),
    "matmul": lambda t, b: (b.weights[:, None] @ t[b.ids])[:, 0],
    "by position": lambda t, b: jnp.einsum("bld,l->bd", t[b.ids], b.weights[0]),
    "bags last": lambda t, b: t[b.ids.T].sum(0),
    "width first": lambda t, b: jnp.einsum("bl,bld->db", b.weights, -t[b.ids]).T,
    "flat": lambda t, b: t[b.ids.ravel()].reshape(*b.ids.shape, -1).sum(1),
    "two levels": _two_levels,
    "jagged": lambda t, b: b.segment_sum(t[b.ids.ravel()]),
    "jagged, sorted": lambda t, b: b.segment_sum(t[b.ids.ravel()], sort=True),
    "jagged, weights": lambda t, b: b.segment_sum(t[b.ids.ravel()] * b.weights.reshape(-1, 1)),
    "take": lambda t, b: jnp.take(t, b.ids, axis=0).sum(1),
    "take, clip": lambda t, b: jnp.take(t, b.ids, axis=0, mode="clip").sum(1),
    "flax": lambda t, b: _flax()(t, b.ids).mean(1),
    "flax, bfloat16": lambda t, b: _flax(jnp.bfloat16)(t, b.ids).mean(1),
    "equinox": _equinox,
    "cast after": lambda t, b: t[b.ids].astype(jnp.bfloat16).sum(1, dtype=jnp.float32),
    "padding": _padded,
    "stacked": _stacked,
    "two lookups": lambda t, b: t[b.ids].sum(1) + 2 * t[b.ids[::-1]].mean(1),
}

# Each keeps the shape `[bags, length, width]`. The last few are no part of a bag.
STAGES = [
    lambda x, b: x * b.weights[..., None],
    lambda x, b: b.weights[:, :1, None] * x,
    lambda x, b: x / (2 + b.weights[0, :, None]),
    lambda x, b: -3 * x,
    lambda x, b: x * b.mask[..., None],
    lambda x, b: jnp.where(b.mask[..., None], x, 0),
    lambda x, b: jnp.where(b.mask[0, :, None], 0, x),
    lambda x, b: x.swapaxes(0, 1).reshape(x.shape),
    lambda x, b: (x.T * b.weights.T).T,
    lambda x, b: x.swapaxes(1, 2).reshape(x.shape),
    lambda x, b: x * jnp.arange(x.shape[2]),
    lambda x, b: x[:, ::-1],
]
SUMS = [
    lambda x, b: x.sum(1),
    lambda x, b: x.T.mean(1).T,
    lambda x, b: jnp.einsum("bld,bl->bd", x, b.weights),
    lambda x, b: b.segment_sum(x.reshape(-1, x.shape[2])),
    lambda x, b: x[:, 1:].sum(1),
]


def random_pooling(rng):
    steps = [*rng.choice(STAGES, rng.integers(1, 5)), rng.choice(SUMS)]

    def pooling(table, batch):
        x = table[batch.ids]
        for step in steps:
            x = step(x, batch)
        return x

    return pooling
