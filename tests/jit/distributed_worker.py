"""One of two processes under `jax.distributed`. Its arguments are an address and its rank."""

import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.catch_up.common import IDS, lags
from tests.jit.common import OPTIMIZERS, assert_near, start, trained


def placed(tree, sharding):
    def place(x):
        own = sharding if x.ndim == 2 else sharding.update(spec=jax.P())
        return jax.make_array_from_callback(x.shape, own, np.asarray(x).__getitem__)

    return jax.tree.map(place, tree)


def assert_own_rows_near(found, expected):
    for shard in found.addressable_shards:
        assert_near(shard.data, np.asarray(expected)[shard.index])


if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    batches = IDS * 17
    for spec in jax.P("x"), jax.P():
        carry = trained(jx, batches[:12], placed(start(), NamedSharding(mesh, spec)))
        if rank == 0:  # It reads alone, which must neither wait for the other nor change a bit.
            assert_own_rows_near(carry[0]["table"], trained(optax, batches[:12])[0]["table"])
        assert lags(carry[0]["table"])
        params, state = trained(jx, batches[12:20], carry)
        table = jx.settle(OPTIMIZERS[jx], state, params)[0]["table"]
        assert_own_rows_near(table, trained(optax, batches[:20])[0]["table"])
    print("bits", np.asarray(table)[batches].tobytes().hex())
