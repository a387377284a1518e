"""The memory of a table on the host, and the handles by which programs refer to it."""

from __future__ import annotations

import contextlib
import errno
import gc
import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import DTypeLike
from tqdm.auto import tqdm

BLOCK = 2**22  # Whatever passes over a table takes about so many elements at a time.

# It is held while a program that uses any storage is dispatched, and while Python uses the bytes.
lock = threading.RLock()


class _Mapping(mmap.mmap):
    """It outlives its `Storage` for as long as a program still uses it."""

    is_in_file: bool = False
    # For a table's `seen_at`: the copy of its history that calls.py keeps, as of `clock`.
    entries: np.ndarray | None = None
    clock: int = 0


_by_address: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()


def history_copy_at(address: np.ndarray) -> _Mapping:
    return _by_address[int(address[1]) << 32 | int(address[0])]


class Folder:
    """A folder that one table and its slots have locked, until they are all dropped."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        if not _takes_lock(descriptor):
            gc.collect()  # Its last table may be garbage.
            if not _takes_lock(descriptor):
                raise FileExistsError(
                    f"Another table or process is using the folder {self.path}. Give each table a "
                    "folder of its own, or drop the other table and its optimizer's state first."
                )

    def new_file(self, size: int) -> Any:
        """Returns a file that has no name, so that none is overwritten or left behind.

        Its room is reserved, since a mapped file ends the process if its disk fills.
        """
        free = shutil.disk_usage(self.path).free
        file = tempfile.TemporaryFile(buffering=0, dir=self.path)  # noqa: SIM115
        try:
            if size > free:
                raise OSError(errno.ENOSPC, f"it has {free / 1e9:,.2f} GB free")
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            file.close()
            message = f"The disk of {self.path} has no room for {size / 1e9:,.2f} GB more"
            raise OSError(error.errno, f"{message}: {error.strerror}") from None
        return file


def _takes_lock(descriptor: int) -> bool:
    import fcntl  # Windows has none, and the package has to import there.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Storage:
    """The bytes of one array, which start as zeros. `folder` is None for one in memory."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, folder: Folder | None) -> None:
        self.type, self.folder = jax.ShapeDtypeStruct(shape, dtype), folder
        self.size = self.type.size * self.type.dtype.itemsize
        self.version = 0  # Each donation ends one.
        self.file = folder and folder.new_file(self.size)
        if self.file:
            weakref.finalize(self, self.file.close)
        self.mapping = _mapped(self.file, self.size)
        start = np.frombuffer(self.mapping, np.uint8).ctypes.data
        _by_address[start] = self.mapping
        with jax.core.eval_context(), jax.transfer_guard("allow"), jax.set_mesh(None):
            words = np.array([start % 2**32, start >> 32, folder is not None], np.uint32)
            # A program that may write is given it by donation, and returns it when it has ended.
            self.address: Array = jax.device_put(words)
        self._readers: list[Array] = []  # The tokens of other programs, which may still be running.

    def __del__(self) -> None:
        # A program that is still running may be the caller, so it is awaited in another thread.
        if hasattr(self, "_readers") and (running := _unfinished([self.address, *self._readers])):
            threading.Thread(target=_wait_for, args=(running, self.mapping)).start()

    def add_reader(self, token: Array) -> None:
        self._readers = [*_unfinished(self._readers), token]

    def wait_for_readers(self) -> None:
        _wait_for(self._readers)
        self._readers = []

    def blocks(self, work: str) -> Iterator[slice]:
        """Yields ranges of rows, with a progress bar if the caller takes long over them."""
        rows, length = self.type.shape[0], block_length(self.type.shape)
        title = f"{work} {list(self.type.shape)}"
        with tqdm(desc=title, total=rows, unit=" rows", unit_scale=True, delay=5) as progress:
            for start in range(0, rows, length):
                yield slice(start, min(start + length, rows))
                progress.update(min(length, rows - start))

    def read(self, rows: slice) -> np.ndarray:
        self.address.block_until_ready()
        stream, count = self._at_row(rows.start), rows.stop - rows.start
        data = stream.read(count * self.size // self.type.shape[0])
        return np.frombuffer(data, self.type.dtype).reshape(count, *self.type.shape[1:])

    def write(self, rows: slice, block: np.ndarray) -> None:
        self.address.block_until_ready()
        self.wait_for_readers()
        stream = self._at_row(rows.start)
        data = memoryview(np.ascontiguousarray(block, self.type.dtype).reshape(-1).view(np.uint8))
        while data:  # A file may take only a part.
            data = data[stream.write(data) :]

    def _at_row(self, row: int) -> Any:
        """A file is not read through its mapping, which takes one page at a time."""
        stream = self.file or self.mapping
        stream.seek(row * self.size // self.type.shape[0])
        return stream


def block_length(shape: tuple[int, ...]) -> int:
    return min(shape[0], max(1, BLOCK // math.prod(shape[1:])))


def _mapped(file: Any, size: int) -> _Mapping:
    if file:
        memory = _Mapping(file.fileno(), size)
        memory.is_in_file = True
        memory.madvise(mmap.MADV_RANDOM)  # Or each row that is missed reads many pages around it.
        return memory
    held = size + sum(len(x) for x in _by_address.values() if not x.is_in_file)
    installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if held > installed:
        raise MemoryError(
            f"The tables on the host and their slots would take {held / 1e9:,.1f} GB, and it has "
            f"{installed / 1e9:,.1f} GB of memory. Pass a folder to jx.on_host."
        )
    memory = _Mapping(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE") and Path("/sys/kernel/mm/transparent_hugepage").exists():
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _unfinished(results: Sequence[Any]) -> list[Array]:
    return [x for x in results if not (x.is_deleted() or x.is_ready())]


def _wait_for(results: Sequence[Array], *kept_alive: object) -> None:
    for result in results:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Its own caller is told of that.
            result.block_until_ready()


@jax.tree_util.register_pytree_node_class
class Handle:
    """One version of a storage. It is a pytree whose only leaf is the address.

    Inside `jit`, or as a description of an argument, it has that leaf but no `storage`.
    """

    committed = weak_type = False
    is_fully_addressable = is_fully_replicated = True

    def __init__(
        self,
        type: jax.ShapeDtypeStruct,
        leaves: Sequence[Any] = (),
        storage: Storage | None = None,
    ) -> None:
        self.type, self.shape, self.dtype = type, type.shape, type.dtype
        self._leaves, self._storage, self._version = leaves, storage, storage and storage.version

    @classmethod
    def of(cls, storage: Storage) -> Handle:
        return cls(storage.type, storage=storage)

    @property
    def storage(self) -> Storage:
        assert self._storage
        if self.is_deleted():
            raise RuntimeError(
                "This table on the host, or its optimizer's state, has been donated. Use the one "
                "that the function returned."
            )
        return self._storage

    @property
    def leaves(self) -> Sequence[Array]:
        return self._leaves or (self.storage.address,)

    @property
    def aval(self) -> ShapedArray:
        return ShapedArray(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return self.type.size * self.itemsize

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __getattr__(self, name: str) -> Any:
        """Answers the other questions about an array that do not need its values."""
        if name in ("sharding", "device", "devices") and self._storage:
            return getattr(self._storage.address, name)
        if name in ("ndim", "size"):
            return getattr(self.type, name)
        raise AttributeError(name)

    def is_deleted(self) -> bool:
        storage = self._storage
        if storage is None:
            return False
        # If a step has failed while it ran, only JAX has seen the donation.
        return self._version != storage.version or storage.address.is_deleted()

    def is_ready(self) -> bool:
        return self.storage.address.is_ready()  # type: ignore[attr-defined]

    def block_until_ready(self) -> None:
        self.storage.address.block_until_ready()

    def tree_flatten(self) -> tuple[Sequence[Array], jax.ShapeDtypeStruct]:
        return self.leaves, self.type

    @classmethod
    def tree_unflatten(cls, type: jax.ShapeDtypeStruct, leaves: Sequence[Array]) -> Handle:
        return cls(type, leaves)


def is_handle(x: object) -> bool:
    return type(x) is Handle


def distinct_storages(handles: Iterable[Handle]) -> list[Storage]:
    """Refuses one that comes twice, since a write to either would change both."""
    storages = [x.storage for x in handles]
    if len(set(storages)) < len(storages):
        raise ValueError("A table on the host is passed twice. Pass each table only once.")
    return storages
