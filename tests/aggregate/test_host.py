"""`HostAggregator` with one worker: buffers, the background thread and bad input."""

import sys
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from mpi4py import MPI

import jaxopt_ext as jx
from jaxopt_ext._aggregate import exchange
from jaxopt_ext._aggregate.link import Link
from tests.aggregate.common import assert_close
from tests.compare import assert_array_equal


def watched(on_reduce):
    """A communicator that calls `on_reduce(sent, received)` before each all-reduce."""

    class Watched(MPI.Intracomm):
        def Iallreduce(self, sent, received):
            on_reduce(sent, received)
            return super().Iallreduce(sent, received)

    return Watched(MPI.COMM_SELF)


def test_small_leaves_share_a_buffer_large_ones_are_cut_and_buffers_are_reused():
    calls, chunk = [], exchange.CHUNK_BYTES // 4
    workers = jx.HostAggregator(watched(lambda x, out: calls.append((x.size, out.ctypes.data))))
    tree = [np.full(2, i, "f") for i in range(20)] + [np.arange(2 * chunk + 5, dtype="f")]
    for _ in range(2):
        found = workers.aggregate(tree)
    assert_array_equal(np.concatenate(found), np.concatenate(tree))
    assert [size for size, _ in calls[:4]] == [41, chunk, chunk, 5]
    assert calls[:4] == calls[4:]


@pytest.mark.parametrize("wire_dtype", [None, jnp.bfloat16])
def test_later_exchanges_leave_a_mean_alone(wire_dtype):
    workers = jx.HostAggregator(MPI.COMM_SELF, bucket_bytes=0, wire_dtype=wire_dtype)
    tree = lambda x: [np.full(64, x, dtype) for dtype in (np.float32, jnp.bfloat16)]
    means = [workers.aggregate(tree(x)) for x in range(3)]
    assert [[float(leaf[0]) for leaf in mean] for mean in means] == [[0, 0], [1, 1], [2, 2]]


def test_the_caller_may_donate_and_overwrite_while_the_exchange_runs():
    go = threading.Event()
    workers = jx.HostAggregator(watched(lambda *_: go.wait(60)), delay=1, bucket_bytes=0)
    on_device, on_host = jnp.ones(1024), np.ones(1024, "f")
    assert workers.aggregate([on_device, on_host]) is None
    jax.jit(lambda x: x + 1, donate_argnums=0)(on_device).block_until_ready()
    on_host += 1
    go.set()
    assert on_device.is_deleted()
    assert_close(workers.flush(), [np.ones(1024)] * 2, 0)


def test_an_error_in_the_background_reaches_the_caller_once():
    errors = [OSError("link down")]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    workers = jx.HostAggregator(watched(fail_once), delay=1)
    workers.aggregate(1.0)
    with pytest.raises(OSError, match="link down"):
        workers.aggregate(2.0)
    assert [workers.aggregate(3.0), workers.flush(), workers.flush()] == [None, 3, None]


def test_stats_count_distinct_rows_and_reset_drops_the_pending_mean():
    workers = jx.HostAggregator(MPI.COMM_SELF, delay=1)
    rows = jx.RowSparse([5, 9, 5, -1], np.ones((4, 10), "f"), 10**6)
    for _ in range(3):
        workers.aggregate(rows)
    digest, count, lengths, row = 16, 4, 16, 4 + 10 * 4
    assert workers.stats[:2] == (2, 2 * (digest + count + lengths + 2 * row))
    assert min(workers.stats[2:]) > 0
    workers.reset()
    assert not any(workers.stats)
    assert workers.flush() is None


def test_float64_survives_the_background_thread():
    workers = jx.HostAggregator(MPI.COMM_SELF, delay=1)
    with jax.enable_x64():
        workers.aggregate(np.array([1 + 1e-12]))
        assert workers.flush().tolist() == [1 + 1e-12]


def test_the_mean_is_on_the_devices_of_the_tree():
    workers, x = jx.HostAggregator(MPI.COMM_SELF, delay=1), np.arange(4, dtype="f")
    for place in jax.devices()[2], NamedSharding(jax.make_mesh((4,), ("i",)), P("i")):
        tree = jax.device_put([x, x, jx.RowSparse(np.arange(4), x, 4)], place)
        workers.aggregate(tree)
        found = workers.flush()
        assert_close(found, [x, x, x], 0)
        assert found[0].devices() == tree[0].devices()


def test_a_bad_delay_communicator_or_caller_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="delay is 2"):
        jx.HostAggregator(MPI.COMM_SELF, delay=2)
    with pytest.raises(TypeError, match="mpi4py communicator"):
        jx.HostAggregator("world")
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(jx.HostAggregator(MPI.COMM_SELF).aggregate)(1.0)
    monkeypatch.setattr(MPI, "Query_thread", lambda: MPI.THREAD_SERIALIZED)
    with pytest.raises(RuntimeError, match="THREAD_MULTIPLE"):
        jx.HostAggregator(MPI.COMM_SELF, delay=1)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"jaxopt_ext\[mpi\]"):
        jx.HostAggregator(MPI.COMM_SELF)


@pytest.mark.parametrize("delay", [0, 1])
def test_the_mean_lands_on_the_default_device_of_the_caller(delay):
    workers, device = jx.HostAggregator(MPI.COMM_WORLD, delay=delay), jax.devices()[1]
    with jax.default_device(device):
        means = [workers.aggregate(jnp.ones(4)), workers.flush()]
    assert means[delay].devices() == {device}


def test_rows_are_counted_as_rows_and_not_as_bytes():
    """An MPI that counts in `int` could not place the second worker's rows 2 GiB on."""
    link, calls = Link(MPI.COMM_WORLD), []
    real = link.comm

    def gather(sent, received):
        calls.append((sent[1], received[1][0].tolist(), received[2].Get_size()))
        return real.Iallgatherv(sent, received)

    link.comm = SimpleNamespace(Iallgather=real.Iallgather, Iallgatherv=gather)
    _, rows = link.gather_rows(0, np.int32([4, 2, -1]), np.ones((3, 128), np.float32))
    assert calls == [(2, [2], 4), (2, [2], 512)] and (rows[0, :2] == 1).all()
