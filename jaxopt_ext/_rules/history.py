"""The history: what the steps since each earlier one have done to a row that was not used.

A row with no gradient moves in a way that depends only on its own state, and on the steps that it
has missed. An *entry* is the few numbers that sum up such a run of steps. From it, `Rule.catch_up`
gives the row's *position*: the value that the dense optimizer has for it now.

A clock counts the steps since the history was blank, and each row notes the clock at which it was
last seen. Keeping an entry current for every clock would cost more with each step, so the clocks
are cut into blocks:

- Each clock has a *record*. The records of the two newest blocks take every step, through
  `Rule.coasted`. That follows the tail, the movement that a row's momentum still holds.
- Then a block's records are frozen. Its tails have ended, and what its rows still owe is a linear
  map that they all share. One entry for each block holds that map.

A row's entry is thus its record, followed by the entry of its block. The blocks' entries are
rounded only once in a block, and not on every step, so that a small decay does not get lost.

The history has room for more steps the larger its tables are. When it is full, every row is
brought up to date, and it starts blank again.

Kernels take one vector. It is cut into pages, each of which holds `BLOCK` entries, field by field.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._rules.rule import Rule

_BLOCK_BITS = 10
BLOCK = 2**_BLOCK_BITS  # Steps. A record follows its tail for at least so many.
RECENT = 2 * BLOCK  # Until the clock passes this, no record is frozen.
LONGEST = BLOCK * BLOCK  # One page holds the entries of all blocks.
# Settling so many elements takes about a microsecond, and a record has 1% of their bytes.
_ELEMENTS_FOR_EACH_STEP = 256
_LARGEST = 1e30  # A tail that grows must stay finite, or a moment of zero would turn it into NaN.

# The pages: the blocks' entries now, those when the newest block began, and then the records.
_BLOCKS_NOW, _BLOCKS_BEFORE, _RECORDS = range(3)

# From indices to those elements of the entries. Each backend has its own.
LookUp = Callable[[Array], Array]


class History(NamedTuple):
    entries: Array
    clock: Array  # uint32


def capacity_for(elements: int) -> int:
    """The steps that a history should have room for, if its tables have so many elements."""
    steps = min(max(elements // _ELEMENTS_FOR_EACH_STEP, RECENT), LONGEST)
    return steps // BLOCK * BLOCK


def capacity_of(rule: Rule, history: History) -> int:
    pages = history.entries.shape[0] // (_fields(rule) * BLOCK)
    return (pages - _RECORDS - 1) * BLOCK


def blank(rule: Rule, capacity: int, dtype: DTypeLike) -> History:
    """One that changes no row."""
    pages = _RECORDS + capacity // BLOCK + 1
    entry = jnp.array(jax.tree.leaves(rule.blank_entry), dtype)
    entries = jnp.broadcast_to(entry[:, None], (pages, len(entry), BLOCK))
    return History(entries.reshape(-1), jnp.zeros((), jnp.uint32))


def entry_at(rule: Rule, look_up: LookUp, seen_at: Array) -> Any:
    """That of the rows which were last seen at this clock."""
    page_size = np.uint32(_fields(rule) * BLOCK)

    def read(page: Any, place: Array) -> Any:
        start = page * page_size + place
        return _entry(rule, [look_up(start + np.uint32(i)) for i in range(0, page_size, BLOCK)])

    block, place = seen_at >> np.uint32(_BLOCK_BITS), seen_at & np.uint32(BLOCK - 1)
    record = read(block + np.uint32(_RECORDS), place)
    return rule.followed_by(record, read(np.uint32(_BLOCKS_NOW), block & np.uint32(BLOCK - 1)))


def look_up_in(entries: Any) -> LookUp:
    return lambda index: entries.at[index].get(mode="promise_in_bounds")


@partial(jax.jit, static_argnums=0, inline=True)
def advanced(rule: Rule, history: History, h: Any, nan: Any, readers: list[Array]) -> History:
    """With one more step, whose scalars are `h`.

    `nan` is NaN if the gradient of the unused rows was, and otherwise 0. `readers` are results of
    what reads the history, which XLA would copy unless it is written after them.
    """
    entries, clock = history
    page_size = _fields(rule) * BLOCK
    newest = (clock // BLOCK).astype(jnp.int32)
    oldest = jnp.maximum(newest - 1, 0)  # The first block that is not frozen.

    start = (_RECORDS + oldest) * page_size
    records = lax.dynamic_slice_in_dim(entries, start, 2 * page_size).reshape(2, -1, BLOCK)
    record = _entry(rule, list(records.swapaxes(0, 1)))
    coasted = jnp.stack(jax.tree.leaves(_like(record, rule.coasted(h, 1.0, record))), axis=1)
    clocks = oldest * BLOCK + lax.iota(jnp.int32, RECENT).reshape(2, 1, BLOCK)
    coasted = jnp.clip(coasted + nan, -_LARGEST, _LARGEST).astype(entries.dtype)
    records = jnp.where(clocks <= clock.astype(jnp.int32), coasted, records)
    records = lax.optimization_barrier(records)

    before = entries[_BLOCKS_BEFORE * page_size : _RECORDS * page_size].reshape(-1, BLOCK)
    newest_block = _entry(rule, list(records[1, :, 0]))
    block = _entry(rule, list(before))
    now = jnp.stack(jax.tree.leaves(_like(block, rule.followed_by(block, newest_block))))
    now = jnp.where(lax.iota(jnp.int32, BLOCK) < oldest, jnp.clip(now, -_LARGEST, _LARGEST), before)
    ends_block = clock % BLOCK == BLOCK - 1
    blocks = lax.optimization_barrier(jnp.stack([now, jnp.where(ends_block, now, before)]))

    shared = jax.typeof(records).mat.varying  # Devices with rows of their own keep one history.
    readers = [x for x in readers if jax.typeof(x).mat.varying <= shared]
    start = indexing.after(start, [blocks, *readers])
    entries, records, blocks, start = vary_alike((entries, records, blocks, start))
    entries = lax.dynamic_update_slice_in_dim(entries, records.reshape(-1), start, 0)
    entries = lax.dynamic_update_slice_in_dim(entries, blocks.reshape(-1), 0, 0)
    return History(entries, clock + np.uint32(1))


def _fields(rule: Rule) -> int:
    return len(jax.tree.leaves(rule.blank_entry))


def _entry(rule: Rule, fields: list[Array]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(rule.blank_entry), fields)


def _like(old: Any, new: Any) -> Any:
    """A field that is the same in all entries comes from a rule as one number."""
    return jax.tree.map(lambda x, y: jnp.broadcast_to(y, x.shape).astype(x.dtype), old, new)
