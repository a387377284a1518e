"""Deferred arrays, and the tables and groups that they share. They settle when they are read."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._core import jax_internals
from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._core.sites import Site
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Stored
from jaxopt_ext._host import readers
from jaxopt_ext._host.storage import Handle, is_handle
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules.history import History, capacity_of
from jaxopt_ext._sparsify.offload import programs as offload

# The monitor warns after this many settlings, if at most two calls separate each from the last.
_SETTLINGS_WORTH_A_WARNING = 10


class SettlingMonitor:
    """Warns once if the tables that one function returns are settled after nearly every call."""

    def __init__(self) -> None:
        self.calls = 0
        self._last_settled = 0
        self._in_a_row = 0
        self._has_warned = False

    def note_settling(self) -> None:
        if self.calls == self._last_settled or self._has_warned:
            return
        self._in_a_row = self._in_a_row + 1 if self.calls <= self._last_settled + 2 else 0
        self._last_settled = self.calls
        if self._in_a_row == _SETTLINGS_WORTH_A_WARNING:
            self._has_warned = True
            warnings.warn(
                f"A table or its optimizer's state is read whole at {Site().line}, after nearly "
                "every step, and each time that passes over all of its rows. The values are right. "
                "Read it less often, or look up only some rows, as table[ids] or under jx.jit.",
                stacklevel=2,
            )


class DeferredGroup:
    """The tables that one optimizer step trains, and the history of steps that they share."""

    def __init__(self, job: Job, history: History, room: int, monitor: SettlingMonitor) -> None:
        self.job, self.history, self.monitor = job, history, monitor
        self.room = room  # A lower bound on the number of steps that still fit into the history.
        # Checkpointers read from other threads, and reading changes the tables in place.
        self.lock = threading.RLock()
        self.has_x64 = jax.config.jax_enable_x64
        self._tables: list[weakref.ref[DeferredTable]] = []

    def add(self, table: DeferredTable) -> None:
        self._tables = [ref for ref in self._tables if ref()] + [weakref.ref(table)]

    def tables(self) -> list[DeferredTable]:
        """Returns the tables that are still referenced and have not been settled."""
        return [table for ref in self._tables if (table := ref()) and table.stored]

    def is_full(self) -> bool:
        """Whether the history has no room for the steps of one more call."""
        if self.room < lag.MOST_STEPS:  # Reading the clock waits for the device, so do it rarely.
            self.room = capacity_of(self.job.formula.rule, self.history) - int(self.history.clock)
        return self.room < lag.MOST_STEPS


class DeferredTable:
    """One lagging table, with its slots: the optimizer's arrays for it, such as Adam's moments.

    It refers to its deferred arrays weakly. So after settling, a user who keeps the weights and
    drops the state does not keep the moments in memory.
    """

    def __init__(self, group: DeferredGroup, stored: Stored) -> None:
        self.group = group
        self.stored: Stored | None = stored  # None once it is settled.
        self._arrays: list[weakref.ref[DeferredArray]] = []
        self._copies: dict[str, Array] = {}
        group.add(self)

    def array(self, name: str) -> DeferredArray:
        assert self.stored
        array = DeferredArray(self, name, self.stored.members[name])
        self._arrays.append(weakref.ref(array))
        return array

    def settle(self) -> None:
        """Brings all rows up to date in place. With several processes, all must call it."""
        with self.group.lock:
            if self.stored is None:
                return
            with self._own_settings():
                members = _settled(self.stored, self.group.history).members
            self.stored = None
            for ref in self._arrays:
                if (array := ref()) is not None:
                    array.become(members[array.member])

    def settle_for_reader(self) -> None:
        """Settles the table because the user's code needs it whole, which may merit a warning."""
        self.settle()
        self.group.monitor.note_settling()

    def read(self, array: DeferredArray) -> Array:
        """Returns the true value of one of the table's arrays."""
        with self.group.lock:
            if self.stored is None:
                return array.stored
            if array.is_fully_addressable:
                self.settle()
                value = array.stored
            else:
                # Settling rounds the stored rows. If only this process settled, its replica would
                # drift from those of the other processes. So it computes a copy instead.
                if array.member not in self._copies:
                    with self._own_settings():
                        copy = _from_local_shards(self.stored, self.group.history, array.member)
                    self._copies[array.member] = copy
                value = self._copies[array.member]
        self.group.monitor.note_settling()
        return value

    @contextlib.contextmanager
    def _own_settings(self) -> Iterator[None]:
        """Restores the step's JAX settings. The reader may have others, or be inside a trace."""
        assert self.stored
        with (
            jax.default_device(
                jax.tree.leaves(self.stored.seen_at)[0].addressable_shards[0].device
            ),
            jax.core.eval_context(),
            jax.set_mesh(None),
            jax.enable_x64(self.group.has_x64),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            usual_promotion(),
        ):
            yield


def _settled(table: Stored, history: History) -> Stored:
    if is_handle(table.seen_at):
        return offload.call(_settled_on_host, (table, history), _DONATES_THE_TABLE)
    arrays, structure = jax.tree.flatten(table)
    shardings = tuple(x.sharding if x.committed else None for x in arrays)
    return _jitted_settling(structure, shardings)(table, history)


_DONATES_THE_TABLE = True, False


@functools.partial(jax.jit, donate_argnums=0)
def _settled_on_host(table: Stored, history: History) -> tuple[Stored, offload.End]:
    return offload.trace(lag.settled, (table, history), _DONATES_THE_TABLE)


@functools.lru_cache(256)
def _jitted_settling(
    structure: PyTreeDef, shardings: tuple[jax.sharding.Sharding | None, ...]
) -> Callable[[Stored, History], Stored]:
    return jax.jit(lag.settled, donate_argnums=0, out_shardings=structure.unflatten(shardings))


def _from_local_shards(table: Stored, history: History, name: str) -> Array:
    """Computes the true value of one array of `table` without talking to other processes."""
    array, reading = table.members[name], table.reading(history, name)

    def up_to_date(shard: jax.Shard) -> Array:
        if reading is None:
            return shard.data.copy()
        others = {key: _matching_part(shard, array, x) for key, x in reading.others.items()}
        entries = _shard_on(shard.device, history.entries).data
        return type(reading)(entries, others, reading.rule, name).position(shard.data)

    shards = [up_to_date(shard) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _shard_on(device: jax.Device, array: Array) -> jax.Shard:
    return next(x for x in array.addressable_shards if x.device == device)


def _matching_part(shard: jax.Shard, array: Array, other: Array) -> Array:
    """Returns the part of `other` that covers the same elements as this `shard` of `array`."""
    own = _shard_on(shard.device, other)
    cuts = []
    for wanted, held, length, other_length in zip(
        shard.index, own.index, array.shape, other.shape, strict=True
    ):
        start, stop, _ = wanted.indices(length)
        first, last, _ = held.indices(other_length)
        if length == other_length and not first <= start <= stop <= last:
            raise ValueError(
                "A table and its optimizer's state are sharded differently, so one process cannot "
                "read it alone. Call jx.settle(tx, state, params) in every process first."
            )
        cuts.append(slice(start - first, stop - first) if length == other_length else slice(None))
    return own.data[tuple(cuts)]


class DeferredArray(jax.Array):
    """An array that `jx.jit` has returned, of which some rows are computed when they are read."""

    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 100

    # Computes `array[ids]` without settling. It is a `jx.jit` function, so `jit.py` assigns it.
    look_up: Callable[[DeferredArray, object], Array]

    def __init__(self, table: DeferredTable | None, member: str, stored: Any) -> None:
        self.table = table  # None once it is settled.
        self.member = member  # The name of this array in its table: the weights' or a slot's.
        self.stored = stored  # An array, or the `Handle` of one on the host.

    def with_stored(self, stored: Array | Handle) -> DeferredArray:
        return DeferredArray(None, "", stored)

    def become(self, settled: Array) -> None:
        self.stored, self.table = settled, None

    def __jax_array__(self) -> Array:
        return self if is_handle(self.stored) else self.whole()

    def whole(self) -> Array:
        """Returns the values, as one of JAX's own arrays."""
        if is_handle(self.stored):
            return readers.view_for_linen(self.stored)
        table = self.table
        return self.stored if table is None else table.read(self)

    def __array__(self, dtype: Any = None, *args: Any, **kwargs: Any) -> np.ndarray:
        if not is_handle(self.stored):
            return self.whole().__array__(dtype, *args, **kwargs)
        if table := self.table:
            table.settle_for_reader()
        return readers.copy_of(self.stored).astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        if is_handle(self.stored):
            return f"Array(shape={self.shape}, dtype={self.dtype}, on the host)"
        return repr(self.whole())

    def __str__(self) -> str:
        return repr(self) if is_handle(self.stored) else str(self.whole())

    def __format__(self, spec: str) -> str:
        return repr(self) if is_handle(self.stored) else format(self.whole(), spec)

    def copy_to_host_async(self) -> None:
        if not is_handle(self.stored):
            self.whole().copy_to_host_async()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(_PLAIN, name):  # `hasattr` must not settle.
            raise AttributeError(name)
        return getattr(self.whole(), name)

    def __getitem__(self, index: object) -> Any:
        is_eager = jax_internals.is_outside_any_trace() and self.is_fully_addressable
        if is_eager and is_handle(self.stored):
            return self._part_from_host(index)
        if is_eager and self.table and _is_ids(index):
            return DeferredArray.look_up(self, index)
        return self.whole()[index]

    def _part_from_host(self, index: object) -> Array:
        ids, *columns = index if isinstance(index, tuple) and index else (index,)
        if isinstance(ids, slice | list):
            ids = np.arange(*ids.indices(len(self))) if isinstance(ids, slice) else np.array(ids)
        if _is_ids(ids) and all(map(_is_basic_index, columns)):
            rows = DeferredArray.look_up(self, ids)
            return rows[*[slice(None)] * np.ndim(ids), *columns]
        return self.whole()[index]

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self.whole())  # type: ignore[arg-type]

    def __len__(self) -> int:
        return self.shape[0]

    def block_until_ready(self) -> DeferredArray:
        with self._locked():
            self.stored.block_until_ready()
        return self

    def is_ready(self) -> bool:
        with self._locked():
            return self.stored.is_ready()  # type: ignore[attr-defined]

    def is_deleted(self) -> bool:
        with self._locked():
            return self.stored.is_deleted()

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        table = self.table
        return table.group.lock if table else contextlib.nullcontext()


def _is_ids(index: object) -> bool:
    if isinstance(index, jax.Array | np.ndarray | np.integer):
        return jnp.issubdtype(index.dtype, jnp.integer)
    return type(index) is int


def _is_basic_index(x: object) -> bool:
    return x is None or x is ... or type(x) in (slice, int) or isinstance(x, np.integer)


def as_plain(x: Any) -> Any:
    """Settles a deferred array and returns its plain array. One on the host stays as it is."""
    if not isinstance(x, DeferredArray):
        return x
    if table := x.table:
        table.settle()
    return x if is_handle(x.stored) else x.stored


_PLAIN = jax_internals.PlainArray
# The attributes that do not depend on the values, and so are taken from the stored array.
_DESCRIPTIONS = (
    "aval committed _committed device devices dtype format is_fully_addressable "
    "is_fully_replicated itemsize nbytes ndim on_device_size_in_bytes shape sharding size "
    "weak_type __numpy_dtype__"
)
# The attributes that belong to the Python object itself, and are not forwarded.
_OWN = (
    "__class__ __cuda_array_interface__ __del__ __delattr__ __dict__ __dir__ "
    "__getattribute__ __getstate__ __init_subclass__ __new__ __release_buffer__ __setattr__ "
    "__setstate__ __sizeof__ __subclasshook__ __weakref__"
)


def _forward_attributes() -> None:
    """Gives `DeferredArray` the attributes of a plain array. Most of them settle it first."""

    def of_stored(name: str) -> property:
        return property(lambda self: getattr(self.stored, name))

    def of_value(name: str) -> property:
        return property(lambda self: getattr(self.whole(), name))

    def method(name: str) -> Callable[..., object]:
        return lambda self, *args, **kwargs: getattr(self.whole(), name)(*args, **kwargs)

    for name in set(dir(_PLAIN)) - {*_OWN.split(), *vars(DeferredArray)}:
        if name in _DESCRIPTIONS.split():
            setattr(DeferredArray, name, of_stored(name))
        elif callable(getattr(_PLAIN, name)):
            setattr(DeferredArray, name, method(name))
        elif not name.startswith("__"):
            setattr(DeferredArray, name, of_value(name))


_forward_attributes()


@functools.cache
def can_defer() -> bool:
    """Registers `DeferredArray` with JAX. Warns and returns False if this JAX rejects it."""
    try:
        jax_internals.register_array_type(DeferredArray, DeferredArray.whole)
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with jax.core.eval_context(), jax.transfer_guard("allow"), no_mesh:
            probe = DeferredArray(None, "", jax.device_put(np.ones(1, np.float32)))
            jax.jit(lambda x: x + probe).lower(probe)
        return True
    except Exception as error:
        warnings.warn(
            f"jx.jit cannot defer rows under jax {jax.__version__}, so each step passes over its "
            f"tables. Upgrade jaxopt_ext, or install an earlier JAX. {error!r}",
            stacklevel=2,
        )
        return False
