"""The history: for each earlier clock, the entry that sums up the idle steps from then until now.

`catch_up.py` explains entries and clocks. The obvious history would hold one entry for each clock,
and extend all of them in every step, so a step would cost more the longer the run is. To keep that
cost fixed, the clocks are cut into blocks of `BLOCK` steps, and an entry is stored in two parts:

- Each clock has a *record*, an entry that starts at that clock. Only the records of the two newest
  blocks are extended in each step. That is long enough for a row's momentum to die away.
- After that, all records of a block are frozen at the same step. What happens from then on is the
  same for all of them, so one *block entry* holds it.

For example, at clock 5000, with blocks of 1024, blocks 3 and 4 are the newest. A row that was last
seen at clock 1500 belongs to block 1, which was frozen when block 3 began. Its entry is

    rule.compose(record of clock 1500,     # The steps from 1500 to 3072.
                 block entry of block 1)   # The steps from 3072 to 5000.

Block entries are not extended step by step either, because float32 would round a small decay away.
We keep their values from when the newest block began, here at 4096, and compose those anew in each
step with the record of that clock.

A history has a fixed capacity, which grows with the size of its tables. When it is full, every row
is *settled*, that is, brought up to date, and the history starts again from clock 0.

Kernels take the history as one vector, which is cut into pages. A page holds `BLOCK` entries, laid
out as `[fields, BLOCK]`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._rules.rule import Rule

_BLOCK_BITS = 10
BLOCK = 2**_BLOCK_BITS  # A record is extended for at least this many steps.
RECENT = 2 * BLOCK  # No record is frozen until the clock passes this.
LONGEST = BLOCK * BLOCK  # The largest capacity, at which the block entries fill their page.

# A history gets room for one step for every so many elements of its tables. Settling them when it
# is full then costs each step about a microsecond, and the history has about 1% of their bytes.
_ELEMENTS_FOR_EACH_STEP = 256
_LARGEST = 1e30  # Entries must stay finite, or multiplying one by a slot of zero would give NaN.

# The pages: the block entries now, the block entries when the newest block began, and the records.
_BLOCKS_NOW, _BLOCKS_BEFORE, _RECORDS = range(3)

# Reads elements of the history's vector by their indices. Each backend has its own.
LookUp = Callable[[Array], Array]


class History(NamedTuple):
    entries: Array
    clock: Array  # uint32


def capacity_for(elements: int) -> int:
    """Returns the number of steps to make room for, if the tables have so many elements."""
    steps = min(max(elements // _ELEMENTS_FOR_EACH_STEP, RECENT), LONGEST)
    return steps // BLOCK * BLOCK


def capacity_of(rule: Rule, history: History) -> int:
    pages = history.entries.shape[0] // _page_size(rule)
    return (pages - _RECORDS - 1) * BLOCK


def blank(rule: Rule, capacity: int, dtype: DTypeLike) -> History:
    """Returns a history at clock 0, in which every entry is empty."""
    pages = _RECORDS + capacity // BLOCK + 1
    entry = jnp.array(jax.tree.leaves(rule.empty_entry), dtype)
    entries = jnp.broadcast_to(entry[:, None], (pages, len(entry), BLOCK))
    return History(entries.reshape(-1), jnp.zeros((), jnp.uint32))


def entry_at(rule: Rule, look_up: LookUp, seen_at: Array) -> chex.ArrayTree:
    """Returns the entry for rows that were last up to date at the clock `seen_at`."""
    page_size = np.uint32(_page_size(rule))

    def read(page: Array | np.uint32, place: Array) -> chex.ArrayTree:
        start = page * page_size + place
        return _entry(rule, [look_up(start + np.uint32(i)) for i in range(0, page_size, BLOCK)])

    block, place = seen_at >> np.uint32(_BLOCK_BITS), seen_at & np.uint32(BLOCK - 1)
    record = read(block + np.uint32(_RECORDS), place)
    return rule.compose(record, read(np.uint32(_BLOCKS_NOW), block & np.uint32(BLOCK - 1)))


def look_up_in(entries: chex.Array) -> LookUp:
    return lambda index: entries.at[index].get(mode="promise_in_bounds")


def newest_pages(rule: Rule, entries: Array, clock: Array) -> Array:
    """Returns all that lookups read, and that the last `BLOCK` steps may have changed."""
    page_size = _page_size(rule)
    first = _RECORDS + jnp.maximum((clock // BLOCK).astype(jnp.int32) - 2, 0)
    records = lax.dynamic_slice_in_dim(entries, first * page_size, 3 * page_size)
    return jnp.concatenate([entries[:page_size], records])


def put_newest_pages(rule: Rule, copy: np.ndarray, pages: np.ndarray, clock: int) -> None:
    page_size = _page_size(rule)
    start = (_RECORDS + max(clock // BLOCK - 2, 0)) * page_size
    copy[:page_size], copy[start : start + 3 * page_size] = pages[:page_size], pages[page_size:]


@partial(jax.jit, static_argnums=0, inline=True)
def add_step(
    rule: Rule, history: History, h: chex.ArrayTree, nan: chex.Numeric, readers: list[Array]
) -> History:
    """Returns the history after one more step, whose hyperparameters are `h`.

    `nan` is NaN if the gradient of the unused rows was NaN, and otherwise 0. `readers` are results
    of the operations that read the history. XLA would copy it unless it is written after them.
    """
    entries, clock = history
    page_size = _page_size(rule)
    newest = (clock // BLOCK).astype(jnp.int32)
    oldest = jnp.maximum(newest - 1, 0)  # The first block that is not frozen.

    # Extend the records of the two newest blocks. Those of future clocks stay empty.
    start = (_RECORDS + oldest) * page_size
    records = lax.dynamic_slice_in_dim(entries, start, 2 * page_size).reshape(2, -1, BLOCK)
    record = _entry(rule, list(records.swapaxes(0, 1)))
    extended = jnp.stack(_fields_like(record, rule.add_idle_step(h, 1.0, record)), axis=1)
    clocks = oldest * BLOCK + lax.iota(jnp.int32, RECENT).reshape(2, 1, BLOCK)
    extended = jnp.clip(extended + nan, -_LARGEST, _LARGEST).astype(entries.dtype)
    records = jnp.where(clocks <= clock.astype(jnp.int32), extended, records)
    records = lax.optimization_barrier(records)

    # Compose the entries of the frozen blocks with the steps since the newest block began.
    before = entries[_BLOCKS_BEFORE * page_size : _RECORDS * page_size].reshape(-1, BLOCK)
    newest_block = _entry(rule, list(records[1, :, 0]))
    block = _entry(rule, list(before))
    now = jnp.stack(_fields_like(block, rule.compose(block, newest_block)))
    now = jnp.where(lax.iota(jnp.int32, BLOCK) < oldest, jnp.clip(now, -_LARGEST, _LARGEST), before)
    ends_block = clock % BLOCK == BLOCK - 1
    blocks = lax.optimization_barrier(jnp.stack([now, jnp.where(ends_block, now, before)]))

    # In a `shard_map`, all devices keep the same history, so it cannot wait for a reader that
    # differs between them.
    varying = jax.typeof(records).mat.varying
    readers = [x for x in readers if jax.typeof(x).mat.varying <= varying]
    start = indexing.after(start, [blocks, *readers])
    entries, records, blocks, start = vary_alike((entries, records, blocks, start))
    entries = lax.dynamic_update_slice_in_dim(entries, records.reshape(-1), start, 0)
    entries = lax.dynamic_update_slice_in_dim(entries, blocks.reshape(-1), 0, 0)
    return History(entries, clock + np.uint32(1))


def _page_size(rule: Rule) -> int:
    return len(jax.tree.leaves(rule.empty_entry)) * BLOCK


def _entry(rule: Rule, fields: Sequence[Array]) -> chex.ArrayTree:
    return jax.tree.unflatten(jax.tree.structure(rule.empty_entry), fields)


def _fields_like(old: chex.ArrayTree, new: chex.ArrayTree) -> list[Array]:
    """Returns the fields of `new` in the types of `old`, since a rule may give a scalar for one."""
    alike = jax.tree.map(lambda x, y: jnp.broadcast_to(y, x.shape).astype(x.dtype), old, new)
    return jax.tree.leaves(alike)
