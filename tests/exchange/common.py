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
from benchmarks.collectives import collectives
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


def adam():
    return jx.adamw(0.01, eps=1e-2)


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


def train(
    split,
    step,
    tx,
    params=None,
    batches=None,
    is_lazy=False,
    expected_losses=None,
    tolerance=1e-4,
    equal_nan=False,
):
    """Checks each loss and the final state, and returns the compiled step.

    The reference has a dense gradient, unless the optimizer `is_lazy` and so needs the ids.
    """
    params, batches = params or model(), batches or hard_ids()
    on_one = (jx.jit if is_lazy else jax.jit)(step, donate_argnums=(0, 1))
    expected, losses = fresh((params, tx.init(params))), {}
    for name, ids in batches.items():
        *expected, losses[name] = on_one(*expected, ids)
    assert expected_losses in (None, list(losses.values()))

    with jax.set_mesh(split.mesh):
        params, ours = split.placed(params), jx.jit(step, donate_argnums=(0, 1), strict=True)
        found, own_losses = (params, jax.jit(tx.init)(params)), {}
        compiled = ours.lower(*found, split.put(ids, split.batch)).compile()
        for name, ids in batches.items():
            *found, loss = ours(*found, split.put(ids, split.batch))
            own_losses[name] = jax.device_get(loss)
    found, expected = map(without_held_rows, ((own_losses, found), (losses, expected)))
    assert_close(found, expected, tolerance, tolerance, equal_nan=equal_nan)
    return compiled


def without_held_rows(tree):
    is_held = lambda x: hasattr(x, "inner_opt_state")
    return jax.tree.map(lambda x: x.inner_opt_state if is_held(x) else x, tree, is_leaf=is_held)


def assert_stays_with_owners(compiled, most=0.5):
    """No collective, even in a rare branch, has `most` of a row for each id of the whole batch."""
    largest = max(x.result_bytes for x in collectives(compiled))
    assert largest < most * BATCH * LENGTH * WIDTH * 4
