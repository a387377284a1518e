"""Trains a model on a mesh, and compares it with plain `jax.jit` on one device."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.compare import assert_close
from tests.sparsify.common import fresh, normal

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ROWS, WIDTH, BATCH, LENGTH = 24_000, 16, 96, 10  # 2, 3, 4 and 8 all divide the rows and the batch.


class Split(NamedTuple):
    """A mesh, and how the tables and the batch lie on it."""

    kinds: tuple = (EXPLICIT,)
    shape: tuple = (4,)
    table: P = P("x")
    batch: P = P("x")

    @property
    def mesh(self):
        devices = jax.devices()[: math.prod(self.shape)]
        return jax.make_mesh(self.shape, ("x", "y")[: len(self.shape)], self.kinds, devices=devices)

    def put(self, x, spec):
        return jax.device_put(x, NamedSharding(self.mesh, P(*spec[: x.ndim])))

    def placed(self, params):
        """The leaves whose names have "table" in them are split."""

        def place(path, x):
            return self.put(x, self.table if "table" in jax.tree_util.keystr(path) else P())

        return jax.tree.map_with_path(place, params)


def take(table, ids, **options):
    """`table[ids]`, with the `out_sharding` that explicit axes need."""
    of_ids, of_table = (jax.typeof(x).sharding for x in (ids, table))
    out = P(*of_ids.spec, *of_table.spec[1:]) if of_table.mesh.explicit_axes else None
    return table.at[ids].get(out_sharding=out, **options)


def rows(params, ids):
    return jnp.sin(take(params["table"], ids).astype(jnp.float32)).sum(1)


def bags(params, ids):
    return take(params["table"], ids).astype(jnp.float32).sum(1)


def loss_of(encode):
    return lambda params, ids: (jnp.sin(encode(params, ids)) * params["head"]).sum() / len(ids)


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(0.1), tx)


def model(dtype=np.float32, rows=ROWS):
    return {"table": normal(rows, WIDTH, dtype=dtype), "head": normal(WIDTH, seed=1)}


def hard_ids(rows=ROWS, shape=(BATCH, LENGTH), seed=0):
    """A batch of each kind, by name. They have one shape, and so share a compiled step."""
    rng, count = np.random.default_rng(seed), math.prod(shape)
    even = rng.integers(0, rows, count)
    kinds = {
        "evenly spread": even,
        "all equal": np.full(count, rng.integers(rows)),
        "on the first owner": rng.integers(0, rows // 8, count),
        "distinct, on the last owner": (rows - 1 - np.arange(count)) % rows,
        "sorted by frequency": (rng.zipf(1.1, count) - 1) % rows,
        "sorted": np.sort(even),
        "padded": np.where(rng.random(count) < 0.7, -1, even),
        "out of range": rng.integers(-2 * rows, 2 * rows, count),
        "evenly spread again": rng.permutation(even),
    }
    return {name: ids.reshape(shape).astype(np.int32) for name, ids in kinds.items()}


def train(split, step, tx, params, batches, tolerance=1e-4, equal_nan=False):
    """Checks each loss and the final state, and returns the compiled step."""
    on_one = jax.jit(step) if not needs_rows(tx) else jx.jit(step, donate_argnums=(0, 1))
    expected = fresh((params, tx.init(params)))
    losses = []
    for ids in batches.values():
        *expected, loss = on_one(*expected, ids)
        losses.append(loss)

    with jax.set_mesh(split.mesh):
        params = split.placed(params)
        found, ours = (params, tx.init(params)), jx.jit(step, donate_argnums=(0, 1), strict=True)
        for (name, ids), loss in zip(batches.items(), losses, strict=True):
            ids = jax.tree.map(lambda x: split.put(x, split.batch), ids)
            *found, own_loss = ours(*found, ids)
            assert_close({name: own_loss}, {name: loss}, tolerance, tolerance, equal_nan=equal_nan)
        compiled = ours.lower(*found, ids).compile()
    assert_close(
        without_held_rows(found),
        without_held_rows(expected),
        tolerance,
        tolerance,
        equal_nan=equal_nan,
    )
    return compiled


def needs_rows(tx):
    return getattr(tx.update, "needs_rows", False)


def without_held_rows(tree):
    is_held = lambda x: hasattr(x, "inner_opt_state")
    return jax.tree.map(lambda x: x.inner_opt_state if is_held(x) else x, tree, is_leaf=is_held)
