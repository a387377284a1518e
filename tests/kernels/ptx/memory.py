"""A launch's global memory. It refuses stray accesses at once, and finds races at the end."""

from typing import NamedTuple

import numpy as np

_GAP = 4096  # Between buffers, so that an address just beyond one lies in no other.


class Fault(AssertionError):
    """What the card would not report, but would answer with wrong numbers."""


class Threads(NamedTuple):
    """Who makes an access. Nothing orders warps, and only a barrier orders the lanes of one."""

    warp: np.ndarray  # Counted through all programs.
    lane: np.ndarray
    barriers_passed: np.ndarray

    def where(self, mask):
        return Threads(*(x[mask] for x in self))


class Memory:
    def __init__(self, arrays, is_writable):
        sizes = np.array([x.nbytes for x in arrays])
        self.starts = _GAP + np.cumsum([0, *(sizes // _GAP + 2) * _GAP])[:-1]
        self._ends, self._is_writable = self.starts + sizes, np.array(is_writable)
        self._bytes = np.zeros((self._ends[-1] // _GAP + 1) * _GAP, np.uint8)
        self._arrays, self._accesses = arrays, [np.zeros((5, 0), int)]
        for i, x in enumerate(arrays):
            self.array(i)[...] = x

    def array(self, i):
        like = self._arrays[i]
        return self._bytes[self.starts[i] : self._ends[i]].view(like.dtype).reshape(like.shape)

    def load(self, addresses, size, threads):
        is_writable = self._is_writable[self._buffers(addresses, size)]
        values = self._bytes.view(f"u{size}")[addresses // size].astype(np.uint64)
        self._note(addresses[is_writable], threads.where(is_writable), False)
        return values

    def store(self, addresses, size, threads, values):
        if not self._is_writable[self._buffers(addresses, size)].all():
            raise Fault("a store to an input")
        self._bytes.view(f"u{size}")[addresses // size] = values.astype(f"u{size}")
        self._note(addresses, threads, True)

    def _buffers(self, addresses, size):
        buffers = np.searchsorted(self.starts, addresses, "right") - 1
        if ((buffers < 0) | (addresses + size > self._ends[buffers])).any():
            raise Fault("an address outside every buffer")
        return buffers

    def _note(self, addresses, threads, is_store):
        flags = np.full(len(addresses), is_store)
        self._accesses.append(np.stack([addresses, *threads, flags]))

    def check_for_races(self):
        address, warp, lane, barriers, is_store = np.concatenate(self._accesses, axis=1)
        is_store = is_store.astype(bool)
        if (is_store & _varies(warp, among=address)).any():
            raise Fault("a race between warps")
        moment = address * (barriers.max(initial=0) + 1) + barriers
        if (is_store & _varies(lane, among=moment)).any():
            raise Fault("a race between lanes")


def _varies(values, among):
    """For each, whether some other with the same key in `among` has another value."""
    _, first, group = np.unique(among, return_index=True, return_inverse=True)
    return np.bincount(group, values != values[first][group])[group] > 0
