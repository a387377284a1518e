"""One exchange through the host: device to host, over MPI, and back, a chunk at a time."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxopt_ext._aggregate import agreement, buckets, checks
from jaxopt_ext._aggregate.buckets import Exchange
from jaxopt_ext._aggregate.link import Link
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.trees import PyTree

CHUNK_BYTES = 4 * 2**20


class Stats(NamedTuple):
    """Totals of finished exchanges. A stage counts the time for which it held up the other two."""

    exchanges: int = 0
    bytes_sent: int = 0
    to_host_seconds: float = 0.0
    mpi_seconds: float = 0.0
    to_device_seconds: float = 0.0


@jax.tree_util.register_static
@dataclass(frozen=True)
class ExchangePlan:
    """All that depends on the tree's type alone. It leaves `jit` as a static result, so that a
    step pays for no loop over the leaves in Python."""

    layout: buckets.Packing
    structure: PyTreeDef
    description: agreement.Description
    x64: bool

    def __hash__(self) -> int:
        return hash(self.description.digest)


class Parcel(NamedTuple):
    """For each bucket, its chunks on the device. None of them is an array of the caller's."""

    plan: ExchangePlan
    chunks: list[list[Any]]


@jax.jit(static_argnames=("rank", "workers", "delay", "options"))
def wrap(
    tree: PyTree,
    num_samples: ArrayLike | None,
    *,
    rank: int,
    workers: int,
    delay: int,
    options: checks.WireOptions,
) -> Parcel:
    named, structure = checks.named_leaves(replicate(tree))
    leaves = list(named.values())
    leaves.insert(0, checks.as_count(num_samples, leaves))
    layout = buckets.plan(leaves, workers, options)
    counted = "not given" if num_samples is None else "given"
    description = agreement.describe(named, num_samples=counted, delay=delay, **options._asdict())

    def cut(bucket: buckets.Bucket, buffer: Any) -> list[Any]:
        if bucket.exchange is Exchange.ROWS or len(bucket.members) > 1:
            return [buffer]
        size = workers * max(1, CHUNK_BYTES // (workers * buffer.dtype.itemsize))
        return [buffer.ravel()[at : at + size] for at in range(0, max(1, buffer.size), size)]

    chunks = list(map(cut, layout.buckets, buckets.pack(layout, leaves, rank)))
    return Parcel(ExchangePlan(layout, structure, description, jax.config.jax_enable_x64), chunks)


@jax.jit
def _unwrap(parcel: Parcel) -> Any:
    buffers = [jax.tree.map(lambda *x: jnp.concatenate(x), *chunks) for chunks in parcel.chunks]
    return parcel.plan.structure.unflatten(buckets.unpack(parcel.plan.layout, buffers)[1:])


def exchange(link: Link, parcel: Parcel | Exception) -> tuple[Any, Stats]:
    """The mean of all workers' parcels, and what it cost."""
    seconds = dict.fromkeys(("to_host", "mpi", "to_device"), 0.0)
    bytes_before = link.bytes_sent

    @contextlib.contextmanager
    def stage(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] += time.perf_counter() - start

    with stage("mpi"):
        agreement.agree(link, parcel if isinstance(parcel, Exception) else parcel.plan.description)
    assert isinstance(parcel, Parcel)
    layout, first = parcel.plan.layout, parcel.chunks[0][0]
    queue = [(i, chunk) for i, chunks in enumerate(parcel.chunks) for chunk in chunks]
    received: list[Any] = []
    returned: list[list[Any]] = [[] for _ in parcel.chunks]
    # One device: programs for several, started from two threads, can deadlock.
    device = min(first.devices(), key=lambda device: device.id)
    committed_to = device if first.committed else None

    # The caller's settings do not reach another thread.
    with jax.enable_x64(parcel.plan.x64), jax.default_device(device):
        for key, (i, chunk) in enumerate(queue):
            # Both copies are asynchronous: while MPI works, the next chunk comes and the last goes.
            with stage("to_host"):
                jax.copy_to_host_async([upcoming for _, upcoming in queue[key : key + 2]])
                sent = jax.tree.map(np.asarray, chunk)
            with stage("mpi"):
                match layout.buckets[i].exchange:
                    case Exchange.SUM:
                        received.append(link.sum(key, sent))
                    case Exchange.COMPRESSED:
                        counts = buckets.counts_in(layout, received[0])
                        received.append(link.compressed_mean(key, sent, counts))
                    case Exchange.ROWS:
                        received.append(link.gather_rows(key, *sent))
            with stage("to_device"):
                returned[i].append(jax.device_put(received[key], committed_to))
        with stage("to_device"):
            mean = _unwrap(Parcel(parcel.plan, returned))
            # Until this ends, the device may be reading buffers that the next exchange overwrites.
            jax.block_until_ready(mean)
            if isinstance(first.sharding, NamedSharding):
                mean = jax.device_put(mean, NamedSharding(first.sharding.mesh, PartitionSpec()))
    return mean, Stats(1, link.bytes_sent - bytes_before, *seconds.values())
