"""The MPI calls of `HostAggregator`, which receive into buffers that are reused."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from jaxopt_ext._aggregate import shutdown
from jaxopt_ext._aggregate.buckets import mean_of_pieces
from jaxopt_ext._core.indexing import PADDING

if TYPE_CHECKING:
    from mpi4py.MPI import Datatype, Intracomm, Request

_ALIGNMENT = 64  # A CPU device reads host memory with this alignment without copying it.

# The communicators of links that are gone. The next link frees them, since garbage is collected on
# any thread, and MPI may not allow that.
_unused: list[Intracomm] = []


class Link:
    """Collectives on NumPy arrays. A result is overwritten by the next call with the same `key`."""

    def __init__(self, comm: Intracomm) -> None:
        while _unused:
            _unused.pop().Free()
        shutdown.register(comm)
        self.comm = comm.Dup()  # The caller may go on using its own, from another thread.
        weakref.finalize(self, _unused.append, self.comm)
        self.rank: int = comm.Get_rank()
        self.workers: int = comm.Get_size()
        self.bytes_sent = 0
        self._memory: dict[Hashable, np.ndarray] = {}

    def first_gather(self, x: np.ndarray) -> np.ndarray:
        """Gathers `x` to begin an exchange. Unlike `gather`, it raises if a worker has ended."""
        out = self._buffer("first gather", (self.workers, *x.shape), x.dtype)
        shutdown.wait_for_peers(self.comm, self.comm.Iallgather(self._counted(x), out))
        return out

    def gather(self, key: Hashable, x: np.ndarray) -> np.ndarray:
        out = self._buffer(key, (self.workers, *x.shape), x.dtype)
        _wait(self.comm.Iallgather(_bytes(self._counted(x)), _bytes(out)))
        return out

    def sum(self, key: Hashable, x: np.ndarray) -> np.ndarray:
        out = self._buffer(key, x.shape, x.dtype)
        _wait(self.comm.Iallreduce(self._counted(x), out))
        return out

    def compressed_mean(self, key: Hashable, x: np.ndarray, counts: np.ndarray) -> np.ndarray:
        pieces = self._buffer("pieces", (self.workers, x.size // self.workers), x.dtype)
        _wait(self.comm.Ialltoall(_bytes(self._counted(x)), _bytes(pieces)))
        with np.errstate(all="ignore"):  # An infinite gradient is passed on, without a warning.
            return self.gather(key, mean_of_pieces(pieces, counts)).ravel()

    def gather_rows(
        self, key: Hashable, ids: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns every worker's ids and rows, padded to one length. Padding is not sent."""
        own = np.count_nonzero(ids != PADDING)
        listed, lengths = self.gather("lengths", np.array([own, len(ids)], np.int64)).T
        # Pad to the longest input, not to the most distinct ids, so that shapes do not vary.
        stacked = (self.workers, int(lengths.max()))
        all_ids = self._buffer((key, "ids"), stacked, ids.dtype)
        all_rows = self._buffer((key, "rows"), stacked + rows.shape[1:], rows.dtype)
        all_ids.fill(PADDING)
        starts = np.arange(self.workers) * stacked[1]
        for x, out in (ids, all_ids), (rows, all_rows):
            with _row_type(x) as row:
                sent = [_bytes(self._counted(x[:own])), own, row]
                _wait(self.comm.Iallgatherv(sent, [_bytes(out), (listed, starts), row]))
        return all_ids, all_rows

    def _counted(self, x: np.ndarray) -> np.ndarray:
        self.bytes_sent += x.nbytes
        return x

    def _buffer(self, key: Hashable, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if key not in self._memory or self._memory[key].size < size:
            memory = np.zeros(size + _ALIGNMENT, np.uint8)
            self._memory[key] = memory[-memory.ctypes.data % _ALIGNMENT :]
        return self._memory[key][:size].view(dtype).reshape(shape)


@contextlib.contextmanager
def _row_type(x: np.ndarray) -> Iterator[Datatype]:
    """An MPI type for one row. Counts are 32-bit, so counting bytes would stop at 2 GiB."""
    from mpi4py import MPI

    row = MPI.BYTE.Create_contiguous(math.prod(x.shape[1:]) * x.itemsize).Commit()
    try:
        yield row
    finally:
        row.Free()


def _bytes(x: np.ndarray) -> np.ndarray:
    """Views `x` as bytes, since MPI has no type for 16-bit floats."""
    return x.reshape(-1).view(np.uint8)


def _wait(request: Request) -> None:
    shutdown.wait_until(request.Test)
