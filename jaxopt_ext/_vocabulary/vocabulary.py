"""`jx.vocabulary` and the methods of the `Vocabulary` that it returns."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import optax
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxopt_ext._core import replicas
from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._core.sharding import replicate, spec_of, vary_alike, with_automatic_sharding
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._upkeep import arguments
from jaxopt_ext._upkeep.fresh_rows import FreshRows
from jaxopt_ext._upkeep.rows import move_shared_row
from jaxopt_ext._vocabulary import native, sketch, slots
from jaxopt_ext._vocabulary.keys import checked, joined
from jaxopt_ext._vocabulary.rebuild import rebuilt
from jaxopt_ext._vocabulary.slots import EMPTY, Slots

_MOST_ROWS = 2**30
# The shape of `totals` in version 0.4. It gives such a vocabulary away even after a loader has
# filled in the missing fields from a template.
OLD_TOTALS_SHAPE = (3, 2)


class Stats(NamedTuple):
    capacity: int
    size: int  # The keys that hold a row.
    fullness: float  # Their share of the capacity.
    evicted: int  # How often a key has lost its row to another.
    turned_away: int  # Sightings of a key that found no row that it could take.
    not_admitted: int  # Sightings of a key that had not been seen often enough.


class Vocabulary(NamedTuple):
    """A map from keys to rows. Saved ones name this class and its fields, so those must stay."""

    slots: Slots
    sightings: Array  # The cells of `sketch.py`.
    admit_after: Array
    clock: Array  # It counts the calls of `assign` that had keys, modulo 2**32.
    totals: Array  # uint32[2, 3]: the low and the high words of the last three fields of `Stats`.

    @property
    def capacity(self) -> int:
        """How many keys it can hold, and the number of the row that all others share."""
        return self.slots.used_at.shape[-1]

    @property
    def num_rows(self) -> int:
        """The fewest rows that its tables may have. Give them more to split them evenly."""
        multiple = min(1024, max(8, 2 ** self.capacity.bit_length() // 256))
        return (self.capacity // multiple + 1) * multiple

    @usual_promotion()
    def assign(
        self, keys: ArrayLike, where: ArrayLike | None = None, axis_name: replicas.AxisName = None
    ) -> tuple["Vocabulary", Array, FreshRows]:
        """Gives each key its row. A new key gets a free row, or else one that was used long ago.

        Args:
            keys: From `jx.split_keys`.
            where: Flags that broadcast to the shape of the ids. A key that is False here, such
                as padding, gets the shared row and changes nothing.
            axis_name: The mapped axes over which replicas have different parts of the batch. Each
                replica gathers the whole batch and assigns it. Inside `shard_map`, the default is
                the axes over which the keys vary and the vocabulary does not.

        Returns:
            `(vocab, rows, fresh)`, the last two in the shape of the ids. `fresh` lists once each
            row that went to a new key, and is -1 elsewhere. Pass it to `jx.renew_rows`. It acts as
            an array, and also tells that function how long the tables have to be.
        """
        self._check_format()
        keys = checked(keys)
        is_given = _flags(where, keys.shape[:-1])
        axes = replicas.splitting_axes((keys, is_given), self, axis_name)
        specs = jax.tree.map(lambda _: PartitionSpec(), self), *[_spec_of_rows(keys)] * 2

        def run(vocab: Vocabulary, keys: Array, is_given: Array) -> tuple[Vocabulary, Array, Array]:
            flat = replicate((keys.reshape(-1, 2), is_given.reshape(-1)))
            whole = (replicas.gathered(x, axes) for x in flat)
            vocab, *found = _assign(*vary_alike((vocab, *whole)))
            rows, fresh = (replicas.own_part(x, axes).reshape(is_given.shape) for x in found)
            return vocab, rows, fresh

        vocab, rows, fresh = with_automatic_sharding(run, specs, self, keys, is_given)
        return vocab, rows, FreshRows(fresh, self.num_rows)

    @usual_promotion()
    def lookup(self, keys: ArrayLike) -> Array:
        """Returns each key's row, or the shared one. It changes nothing, so use it to evaluate."""

        def run(held: Slots, keys: Array) -> Array:
            return _find(held, keys.reshape(-1, 2)).reshape(keys.shape[:-1])

        self._check_format()
        keys = checked(keys)
        return with_automatic_sharding(run, _spec_of_rows(keys), self.slots, keys)

    def items(self, dtype: npt.DTypeLike = np.uint64) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids that hold a row, and their rows. Call it outside `jit`.

        Args:
            dtype: The integer type of the ids. Pass `np.int64` if you gave it negative ones.
        """
        self._check_format()
        keys, used_at = jax.device_get((self.slots.keys, self.slots.used_at))
        rows = np.flatnonzero(used_at != EMPTY).astype(np.int32)
        return joined(keys[rows], dtype), rows

    def stats(self) -> Stats:
        """Returns how full it is, and its totals since it was made. Call it outside `jit`."""
        self._check_format()
        size = int(jnp.count_nonzero(self.slots.used_at))
        totals = joined(np.asarray(self.totals).T).tolist()
        return Stats(self.capacity, size, size / self.capacity, *totals)

    def grow(
        self,
        capacity: int,
        tx: optax.GradientTransformation,
        state: optax.OptState,
        params: optax.Params,
        tables: PyTree = None,
    ) -> tuple["Vocabulary", optax.Params, optax.OptState]:
        """Enlarges the vocabulary and its tables. Every key keeps its row. Call it outside jit.

        Args:
            capacity: The capacity of the new vocabulary.
            tx, state, params: As for `jx.reset_rows`.
            tables: A prefix tree of `params`, which is True for the tables of this vocabulary.
                It may be left out if only one leaf is long enough to be its table.

        Returns:
            The new `(vocab, params, state)`.
        """
        self._check_format()
        larger = vocabulary(capacity, int(self.admit_after))
        if capacity <= self.capacity:
            raise ValueError(f"capacity is {capacity}, but must be more than {self.capacity}.")
        if tables is None:
            tables = _only_table(params, self.num_rows)
        params, state = move_shared_row(
            tx, state, params, tables, self.capacity, capacity, larger.num_rows
        )
        larger = larger._replace(
            slots=rebuilt(self.slots, capacity),
            clock=jnp.array(self.clock),
            totals=jnp.array(self.totals),
        )
        return larger, params, state

    def _check_format(self) -> None:
        """Checks the shapes and dtypes, on which the native code relies."""
        if self.slots.buckets is None or np.shape(self.totals) == OLD_TOTALS_SHAPE:
            raise ValueError(
                "This vocabulary was saved by version 0.4. Convert it once, with "
                "vocab = jx.migrate(vocab)."
            )
        for name, own, like in zip(Slots._fields, self.slots, _types(self.capacity), strict=True):
            if (own.shape, own.dtype) != (like.shape, like.dtype):
                raise ValueError(
                    f"vocab.slots.{name} is {own.dtype}{list(own.shape)}, but must be "
                    f"{like.dtype}{list(like.shape)}. If it is a stack of replicas, as after pmap, "
                    "take one with jax.tree.map(lambda x: x[0], vocab)."
                )


def vocabulary(capacity: int, admit_after: int = 1) -> Vocabulary:
    """A map from 64-bit keys to the rows of a table, which works inside `jit`.

    It is a pytree of plain arrays, to be donated and saved like an optimizer's state. Its tables
    have `vocab.num_rows` rows, or more. Every key without a row of its own gets the row
    `capacity`. See the methods `assign`, `lookup`, `items`, `stats` and `grow`.

    Args:
        capacity: How many keys it can hold. Once it is full, new keys evict old ones.
        admit_after: At which sighting a key gets a row. Above 1, keys that come only once do not
            evict others, and counting the sightings takes about `8 * capacity` more bytes.

    Returns:
        The empty vocabulary.

    Example:
        >>> import jaxopt_ext as jx
        >>> vocab, rows, fresh = jx.vocabulary(8).assign(jx.split_keys([2**40, 5, 2**40]))
        >>> rows.tolist(), fresh.tolist()
        ([0, 1, 0], [0, 1, -1])
        >>> vocab.lookup(jx.split_keys([5, 6])).tolist()
        [1, 8]
    """
    _require_count("capacity", capacity, _MOST_ROWS)
    _require_count("admit_after", admit_after, sketch.MOST_SIGHTINGS)
    return Vocabulary(
        slots.empty(capacity),
        sketch.empty(capacity, admit_after),
        admit_after=jnp.array(admit_after, jnp.uint32),
        clock=jnp.zeros((), jnp.uint32),
        totals=jnp.zeros((2, 3), jnp.uint32),
    )


@functools.cache
def _types(capacity: int) -> Slots:
    return jax.eval_shape(lambda: slots.empty(capacity))


@jax.jit
def _find(held: Slots, keys: Array) -> Array:
    return native.find(held, slots.query_for(held, keys))


@jax.jit
def _assign(vocab: Vocabulary, keys: Array, is_given: Array) -> tuple[Vocabulary, Array, Array]:
    capacity, sightings = vocab.capacity, vocab.sightings
    if not len(keys):
        return vocab, jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.int32)
    now = jnp.maximum(vocab.clock + 1, EMPTY + 1)
    query = slots.query_for(vocab.slots, keys)
    rows = jnp.where(is_given, native.find(vocab.slots, query), capacity)
    is_new = is_unknown = is_given & (rows == capacity)
    if sightings.size > 1:
        sightings, counts = sketch.sighted(sightings, keys, is_unknown)
        is_new &= counts >= vocab.admit_after
    placed = native.insert(vocab.slots, query, rows, is_new, now)

    turned_away = (is_new & (placed.rows == capacity)).sum(dtype=jnp.uint32)
    not_admitted = (is_unknown & ~is_new).sum(dtype=jnp.uint32)
    totals = _plus(vocab.totals, jnp.stack([placed.evicted, turned_away, not_admitted]))
    vocab = Vocabulary(placed.slots, sightings, vocab.admit_after, now, totals)
    return vocab, placed.rows, placed.fresh


def _only_table(params: optax.Params, num_rows: int) -> PyTree:
    flags = jax.tree.map(lambda x: np.shape(x)[:1] >= (num_rows,), arguments.plain(params))
    count = sum(jax.tree.leaves(flags))
    if count != 1:
        raise ValueError(
            f"A table of this vocabulary has {num_rows} rows or more, as have {count} leaves of "
            "params. Pass tables, with True for its own tables and False for the other leaves."
        )
    return flags


def _plus(totals: Array, counts: Array) -> Array:
    """Adds 32-bit counts to totals of two words, with the carry."""
    low = totals[0] + counts
    return jnp.stack([low, totals[1] + (low < counts).astype(jnp.uint32)])


def _flags(where: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    flags = jnp.asarray(True if where is None else where)
    if flags.dtype != jnp.bool_:
        raise TypeError(f"where must be flags, not {flags.dtype}. Pass, for instance, ids != 0.")
    pairs = zip(flags.shape[::-1], shape[::-1], strict=False)
    if flags.ndim > len(shape) or any(own not in (1, length) for own, length in pairs):
        raise ValueError(f"where has shape {flags.shape}, but must broadcast to {shape}.")
    return jnp.broadcast_to(flags, shape)


def _spec_of_rows(keys: Array) -> PartitionSpec:
    return PartitionSpec(*spec_of(keys)[: keys.ndim - 1])


def _require_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= most:
        raise ValueError(f"{name} must be a Python integer from 1 to {most:,}, not {value!r}.")
