"""The XLA step tuned for one CPU: loops over blocks that stay in cache and need no temporaries."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext import _rows
from jaxopt_ext._engine import xla
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result

ROWS_BLOCK = 2**15  # Elements in a block of listed rows.
DENSE_BLOCK = 2**13  # Elements in a block of a whole leaf.
SMALL_LEAF = 2**18  # Elements up to which a loop costs more than the temporaries that it saves.


def step(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    formula = job.formula
    if job.skips_rows(scalars, leaf):
        if leaf.shape[0] <= len(leaf.grad):
            return _short_table(job, scalars, leaf)
        if leaf.grad.size > ROWS_BLOCK:
            return _listed_rows(job, scalars, leaf)
    elif formula.applies and formula.rule.needs_blocks and math.prod(leaf.shape) > SMALL_LEAF:
        axis = _axis_to_cut(job, leaf)
        if axis is not None:
            return _whole_leaf(job, scalars, leaf, axis)
    return xla.step(job, scalars, leaf)


def _short_table(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    """With no more rows than ids, computing every row costs less than sorting the ids."""
    assert leaf.ids is not None
    blank = jnp.zeros(leaf.shape, _rows.at_least_float32(leaf.grad.dtype))
    grad = _rows.add(blank, leaf.ids, leaf.grad)
    ids = _rows.put(jnp.full(len(grad), _rows.PADDING, jnp.int32), leaf.ids, leaf.ids)
    out, slots = xla.compute(job, scalars, leaf, grad, lambda x: x, [0] * grad.ndim)
    if_listed = lambda new, old: jnp.where(_rows.along_rows(ids >= 0, new), new, old)
    slots = jax.tree.map(if_listed, slots, leaf.slots)
    if job.formula.applies:
        return Result(if_listed(out, leaf.param), None, slots)
    spare = [(0, leaf.ids.size - ids.size)]
    out = jnp.pad(_rows.without_padding(ids, out), spare + [(0, 0)] * (out.ndim - 1))
    return Result(out, jnp.pad(ids, spare, constant_values=_rows.PADDING), slots)


def _listed_rows(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    ids, grad = xla.merged_rows(leaf)
    size = max(1, ROWS_BLOCK // math.prod(leaf.shape[1:]))
    applies = job.formula.applies

    def compute(index: Array, arrays: Any) -> Any:
        start, fresh = _window(index, size, ids.size)
        block_ids = jnp.where(fresh, lax.dynamic_slice_in_dim(ids, start, size), _rows.PADDING)
        current = replace(leaf, param=arrays[0] if applies else leaf.param, slots=arrays[1])
        rows = lax.dynamic_slice_in_dim(grad, start, size)
        read = lambda x: _rows.take(x, block_ids)
        origin = [block_ids] + [0] * (grad.ndim - 1)
        positions = jnp.where(block_ids < 0, _rows.PADDING, start + lax.iota(jnp.int32, size))
        block = xla.compute(job, scalars, current, rows, read, origin)
        return block_ids if applies else positions, block_ids, block

    def write(arrays: Any, pending: Any) -> Any:
        out_ids, block_ids, (out, slots) = pending
        put = lambda x, rows: _rows.put(x, block_ids, rows)
        return _rows.put(arrays[0], out_ids, out), jax.tree.map(put, arrays[1], slots)

    arrays = (leaf.param if applies else jnp.zeros(grad.shape, job.output_dtype(leaf)), leaf.slots)
    nowhere = jnp.full(size, _rows.PADDING, jnp.int32)
    blank = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), arrays)
    blocks = -(-jnp.sum(ids >= 0, dtype=jnp.int32) // size)
    out, slots = _loop(compute, write, blocks, arrays, (nowhere, nowhere, blank))
    return Result(out, None if applies else ids, slots)


def _axis_to_cut(job: Job, leaf: Leaf) -> int | None:
    """The first axis along which blocks hold whole groups, and are more than one."""
    rule = job.formula.rule
    by_rows = leaf.ids is not None or any(name in leaf.slots for name in rule.row_slots)
    axes = range(1 if by_rows else len(leaf.shape))
    grouped = rule.group_axes(len(leaf.shape))
    free = [axis for axis in axes if axis not in grouped and 1 < leaf.shape[axis] < 2**31]
    many = [axis for axis in free if leaf.shape[axis] >= 64]
    return next(iter(many or free), None)


def _whole_leaf(job: Job, scalars: Scalars, leaf: Leaf, axis: int) -> Result:
    length = leaf.shape[axis]
    size = max(1, DENSE_BLOCK * length // math.prod(leaf.shape))
    packed = None if leaf.ids is None else xla.packed(leaf)

    def compute(index: Array, arrays: Any) -> Any:
        start, fresh = _window(index, size, length)
        read = lambda x: lax.dynamic_slice_in_dim(x, start, size, axis)
        grad = (
            read(leaf.grad) if packed is None else _rows.take(packed.rows, read(packed.slot_of_row))
        )
        origin: list[Array | int] = [start if a == axis else 0 for a in range(grad.ndim)]
        current = replace(leaf, param=arrays[0], slots=arrays[1])
        block = xla.compute(job, scalars, current, grad, read, origin)
        if length % size:
            fresh = lax.expand_dims(fresh, [a for a in range(grad.ndim) if a != axis])
            block = jax.tree.map(lambda new, x: jnp.where(fresh, new, read(x)), block, arrays)
        return start, block

    def write(arrays: Any, pending: Any) -> Any:
        start, block = pending
        put = lambda x, new: lax.dynamic_update_slice_in_dim(x, new, start, axis)
        return jax.tree.map(put, arrays, block)

    arrays = (leaf.param, leaf.slots)
    first = jax.tree.map(lambda x: lax.slice_in_dim(x, 0, size, axis=axis), arrays)
    out, slots = _loop(compute, write, jnp.int32(-(-length // size)), arrays, (jnp.int32(0), first))
    return Result(out, None, slots)


def _window(index: Array, size: int, length: int) -> tuple[Array, Array]:
    """Where a block starts, moved back to fit, and which of its entries no earlier block had."""
    start = jnp.minimum(index * size, length - size)
    return start, start + lax.iota(jnp.int32, size) >= index * size


def _loop(
    compute: Callable[[Array, Any], Any],
    write: Callable[[Any, Any], Any],
    blocks: Array,
    arrays: Any,
    no_change: Any,
) -> Any:
    # Written one iteration late: writing in the iteration that reads makes XLA copy each array.
    def body(index: Array, carry: Any) -> Any:
        arrays = write(*carry)
        return arrays, compute(index, arrays)

    return lax.fori_loop(jnp.int32(0), blocks + 1, body, (arrays, no_change))[0]
