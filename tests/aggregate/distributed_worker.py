"""One of two processes under `jax.distributed`. Its arguments are an address and its rank."""

import sys

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_ext as jx
from tests.aggregate import common

if __name__ == "__main__":
    assert "mpi4py" not in sys.modules  # It is optional, and importing it starts MPI.
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("i",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P())
    def step(ids, targets):
        tree, count = common.local(jax.lax.pcast(common.PARAMS, "i", to="varying"), ids, targets)
        return [jx.all_mean(tree, "i", num_samples=count, wire_dtype=x) for x in (None, "float16")]

    spread = lambda x: jax.make_array_from_process_local_data(NamedSharding(mesh, P("i")), x[rank])
    exact, compressed = step(*map(spread, common.batch(2)))
    common.assert_close(exact, common.joined(2))
    common.assert_close(compressed, common.joined(2), 3e-3)
    print("bits", b"".join(common.bits((exact, compressed))).replace(b"\0", b"").hex())
