"""Run by `mpiexec`: every check of `HostAggregator` that needs other processes."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI

import jaxopt_ext as jx
from jaxopt_ext._aggregate import exchange
from tests.aggregate import common
from tests.aggregate.common import assert_close, listed
from tests.compare import assert_array_equal

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
is_last = rank == size - 1
floats = lambda *x: np.array(x, "f")
rows_of_8 = jax.jit(lambda ids, rows: jx.RowSparse(ids, rows, 8))


def assert_same_everywhere(tree):
    assert world.allgather(common.bits(tree)) == [common.bits(tree)] * size


def equals_the_joined_batch():
    ids, targets = (x[rank] for x in common.batch(size))
    length = max(2, common.COUNTS[rank])  # Workers hold different numbers of rows.
    (loss, grads), count = jax.jit(common.local)(common.PARAMS, ids[:length], targets[:length])
    large = np.random.default_rng(2).normal(size=(size, 7, 29)).astype("f")  # Several chunks.
    expected = *common.joined(size), np.average(large, 0, common.COUNTS[:size])
    for wire_dtype, tolerance in (None, 1e-5), (jnp.float16, 3e-3):
        workers = jx.HostAggregator(world, bucket_bytes=64, wire_dtype=wire_dtype)
        found = workers.aggregate((loss, grads, large[rank]), num_samples=count)
        assert_close(found, expected, tolerance)
        assert_same_everywhere(found)


def weights_padding_and_no_samples():
    workers, x = jx.HostAggregator(world), floats(1, 5, np.nan)[rank]

    def mean(ids, count):
        read, unread = rows_of_8(np.array([ids]), floats(2)), rows_of_8(np.arange(0), floats())
        return workers.aggregate((x, read, unread, rank, None), num_samples=count)

    weighted = mean(rank, [3, 1, 0][rank])
    assert listed(weighted[1]) == [0, 1]
    padded = mean(3 if rank == 1 else -1, int(rank < 2))
    assert listed(padded[1]) == [3]
    nothing = mean(rank, 0)
    assert listed(nothing[1]) == listed(nothing[2]) == []
    zeros = np.zeros(8)
    assert_close(weighted, (2, floats(1.5, 0.5, *zeros[2:]), zeros, 0.25, None), 0)
    assert_close(padded, (3, np.eye(8)[3], zeros, 0.5, None), 0)
    assert_close(nothing, (0, zeros, zeros, 0, None), 0)


def float16_neither_overflows_nor_underflows():
    x = np.array([30_000, 2**-24], np.float16)
    for wire_dtype in None, jnp.float16:
        found = jx.HostAggregator(world, wire_dtype=wire_dtype).aggregate(x, num_samples=100)
        assert_array_equal(found, x, strict=True)


def delayed_training():
    workers, weight, seen = jx.HostAggregator(world, delay=1), 1.0, []
    for _ in range(3):
        grad = workers.aggregate(weight + rank - (size - 1) / 2)
        weight -= 0.0 if grad is None else 0.1 * float(grad)
        seen.append(weight)
    assert_close(
        np.array([*seen, weight - 0.1 * float(workers.flush())]), floats(1, 0.9, 0.8, 0.71)
    )
    assert workers.flush() is None


def delay_does_not_wait_for_the_other_workers():
    workers = jx.HostAggregator(world, delay=1)
    if is_last:
        world.Barrier()  # The others reach this only after their `aggregate` has returned.
    workers.aggregate(float(rank))
    if not is_last:
        world.Barrier()
    assert_close(workers.flush(), (size - 1) / 2)


def all_workers_learn_of_a_difference():
    x, last = floats(1, 2), size - 1
    ordered = lambda keys: collections.OrderedDict.fromkeys(keys, x)
    differences = [
        ({"a": x[:1]}, 1, rf"tree\['a'\] is float32\[2\] on worker 0, but float32\[1\] .* {last}"),
        ({"a": x.astype("e")}, 1, r"tree\['a'\] .* but float16"),
        ({"a": x, "b": x}, 1, r"tree\['b'\] is absent on worker 0"),
        ({"a": rows_of_8(np.arange(0), floats())}, 1, r"tree\['a'\] .* but a RowSparse"),
        ({"a": x}, None, "num_samples is given on worker 0, but not given"),
        ({"a": x}, -1, "num_samples is -1"),
        ({"a": "name"}, 1, r"tree\['a'\] has type str"),
    ]
    for delay in 0, 1:
        workers = jx.HostAggregator(world, delay=delay)
        both = lambda tree, n, w=workers: [w.aggregate(tree, num_samples=n), w.flush()]
        for tree, count, message in differences:
            with pytest.raises((ValueError, TypeError), match=message):
                both(*((tree, count) if is_last else ({"a": x}, 1)))
        with pytest.raises(ValueError, match=r"tree\['a'\] .* in the place of tree\['b'\]"):
            both(ordered("ba" if is_last else "ab"), 1)
        with pytest.raises(ValueError, match="num_samples is -1"):
            both({"a": x}, -1)
        assert_close(both({"a": x}, 1)[delay], {"a": x})


def communicators_are_freed():
    """MPICH has about 2,000. Workers need not drop an aggregator at the same time."""
    kept = collections.deque(maxlen=1 + rank)
    for _ in range(2100 if size == 2 else 10):  # More workers than cores take long to meet.
        own = world.Dup()
        kept.append(jx.HostAggregator(own))
        own.Free()
    assert_close(kept[-1].aggregate(float(rank)), (size - 1) / 2)


if __name__ == "__main__":
    exchange.CHUNK_BYTES = 256
    equals_the_joined_batch()
    weights_padding_and_no_samples()
    float16_neither_overflows_nor_underflows()
    delayed_training()
    delay_does_not_wait_for_the_other_workers()
    all_workers_learn_of_a_difference()
    communicators_are_freed()
    print("passed")
