"""One exchange through the host: from the device to the host, over MPI, and back to the device.

Large buffers are cut into chunks, so that the three stages overlap. Before any data is sent, the
workers check that all have the same tree, because MPI would hang if they did not.
"""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxopt_ext._aggregate import buckets, checks
from jaxopt_ext._aggregate.buckets import Exchange
from jaxopt_ext._aggregate.link import Link
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._row_sparse import RowSparse, is_row_sparse

CHUNK_BYTES = 4 * 2**20

_CURE = (
    "Every worker must pass the same structure, shapes, dtypes and options; only the number of "
    "ids in a RowSparse may differ. A worker with no samples passes any values and num_samples=0."
)


class Stats(NamedTuple):
    """Totals over finished exchanges. A stage's time leaves out what overlapped with the others."""

    exchanges: int = 0
    bytes_sent: int = 0
    to_host_seconds: float = 0.0
    mpi_seconds: float = 0.0
    to_device_seconds: float = 0.0


@jax.tree_util.register_static
@dataclass(frozen=True)
class ExchangePlan:
    """Everything that depends only on the structure, shapes and dtypes of the tree.

    It leaves `jit` as a static result, so that a step has no Python loop over the leaves.
    """

    layout: buckets.Packing
    structure: PyTreeDef
    description: dict[str, str]  # Each leaf and option in words, on which all workers must agree.
    digest: bytes  # Of the description. Only this is sent, unless the workers disagree.
    x64: bool

    def __hash__(self) -> int:
        return hash(self.digest)


class Packed(NamedTuple):
    """The chunks of each bucket, on the device. They do not alias the caller's arrays."""

    plan: ExchangePlan
    chunks: list[list[PyTree]]


@jax.jit(static_argnames=("rank", "workers", "delay", "options"))
def pack(
    tree: PyTree,
    num_samples: ArrayLike | None,
    *,
    rank: int,
    workers: int,
    delay: int,
    options: checks.WireOptions,
) -> Packed:
    named, structure = checks.named_leaves(replicate(tree))
    leaves = list(named.values())
    leaves.insert(0, checks.as_count(num_samples, leaves))
    layout = buckets.plan(leaves, workers, options)
    counted = "not given" if num_samples is None else "given"
    description = _describe(named, num_samples=counted, delay=delay, **options._asdict())
    digest = hashlib.blake2b(repr(description).encode(), digest_size=16).digest()

    def cut(bucket: buckets.Bucket, buffer: Array) -> list[Array]:
        if bucket.exchange is Exchange.ROWS or len(bucket.members) > 1:
            return [buffer]
        size = workers * max(1, CHUNK_BYTES // (workers * buffer.dtype.itemsize))
        return [buffer.ravel()[at : at + size] for at in range(0, max(1, buffer.size), size)]

    chunks = list(map(cut, layout.buckets, buckets.pack(layout, leaves, rank)))
    plan = ExchangePlan(layout, structure, description, digest, jax.config.jax_enable_x64)
    return Packed(plan, chunks)


@jax.jit
def _unpack(packed: Packed) -> PyTree:
    buffers = [jax.tree.map(lambda *x: jnp.concatenate(x), *chunks) for chunks in packed.chunks]
    return packed.plan.structure.unflatten(buckets.unpack(packed.plan.layout, buffers)[1:])


def exchange(link: Link, packed: Packed | Exception) -> tuple[PyTree, Stats]:
    """Returns the mean over all workers, and its cost. A worker with bad input passes its error."""
    seconds = dict.fromkeys(("to_host", "mpi", "to_device"), 0.0)
    bytes_before = link.bytes_sent

    @contextlib.contextmanager
    def stage(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] += time.perf_counter() - start

    with stage("mpi"):
        _agree(link, packed if isinstance(packed, Exception) else packed.plan)
    assert isinstance(packed, Packed)
    layout, first = packed.plan.layout, packed.chunks[0][0]
    queue = [(i, chunk) for i, chunks in enumerate(packed.chunks) for chunk in chunks]
    received: list[Any] = []
    returned: list[list[PyTree]] = [[] for _ in packed.chunks]
    # Use one device, because programs for several can deadlock when two threads start them.
    device = min(first.devices(), key=lambda device: device.id)
    committed_to = device if first.committed else None

    # With `delay=1` this runs in a background thread, which the caller's JAX settings do not reach.
    with jax.enable_x64(packed.plan.x64), jax.default_device(device):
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
            mean = _unpack(Packed(packed.plan, returned))
            # Until this ends, the device may be reading buffers that the next exchange overwrites.
            jax.block_until_ready(mean)
            if isinstance(first.sharding, NamedSharding):
                mean = jax.device_put(mean, NamedSharding(first.sharding.mesh, PartitionSpec()))
    return mean, Stats(1, link.bytes_sent - bytes_before, *seconds.values())


def _describe(leaves: dict[str, Array | RowSparse], **options: object) -> dict[str, str]:
    description = {name: str(value) for name, value in options.items()}
    for name, leaf in leaves.items():
        kind = "a RowSparse of " if is_row_sparse(leaf) else ""
        description[name] = f"{kind}{leaf.dtype}{list(leaf.shape)}"
    return description


def _agree(link: Link, own: ExchangePlan | Exception) -> None:
    """Returns on every worker if all have the same plan, and otherwise raises on every worker."""
    digest = bytes(16) if isinstance(own, Exception) else own.digest
    digests = link.first_gather(np.frombuffer(digest, np.uint8))
    if isinstance(own, Exception):
        link.comm.allgather(f"{type(own).__name__}: {own}")
        raise own
    if (digests != digests[0]).any():
        raise ValueError(_disagreement(link.comm.allgather(own.description)))


def _disagreement(reports: list[Any]) -> str:
    """Names the first difference, given each worker's description or the text of its error."""
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            return f"Worker {rank} could not take part in the exchange. {report}"
    first = reports[0]
    rank, other = next((i, x) for i, x in enumerate(reports) if [*x.items()] != [*first.items()])
    for name in first | other:
        here, there = first.get(name, "absent"), other.get(name, "absent")
        if here != there:
            return f"{name} is {here} on worker 0, but {there} on worker {rank}. {_CURE}"
    here, there = next((a, b) for a, b in zip_longest(first, other) if a != b)
    return f"{here} on worker 0 stands in the place of {there} on worker {rank}. {_CURE}"
