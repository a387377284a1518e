"""Steps on a large leaf in a loop over blocks, for rules that XLA cannot fuse on a CPU.

On whole arrays, a rule with groups, or with slots that depend on each other, would store
temporaries as large as the leaf. In the loop they are only as large as a block.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._kernels.xla import whole
from jaxopt_ext._rules.catch_up import Settle
from jaxopt_ext._rules.formula import Scalars, dependence
from jaxopt_ext._rules.rule import Slots

BLOCK = 2**13  # Elements.
SMALL_LEAF = 2**18  # Up to this many elements, a loop costs more than the temporaries do.

Arrays = tuple[Array | None, Slots]  # The parameter and the slots.


class Pending(NamedTuple):
    """A block that is computed, but not yet written."""

    start: Array
    arrays: Arrays


def axis_to_cut(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> int | None:
    """Returns an axis along which to cut the leaf without cutting a group, or None for no loop."""
    # A loop would gather a sharded leaf, and under `vmap` it would copy the leaf in each round.
    if target.platform != "cpu" or target.partitioned or target.batched:
        return None
    rule = job.formula.rule
    if job.skips_rows(scalars, leaf) or not (job.formula.applies or type(rule) is Settle):
        return None
    grouped = rule.group_axes(len(leaf.shape))
    fuses = not (grouped or rule.row_slots or dependence(rule, scalars.rule).mixes_slots)
    if fuses or math.prod(leaf.shape) <= SMALL_LEAF:
        return None
    by_rows = leaf.ids is not None or rule.row_slots
    axes = range(1 if by_rows else len(leaf.shape))
    free = [axis for axis in axes if axis not in grouped and 1 < leaf.shape[axis] < 2**31]
    many = [axis for axis in free if leaf.shape[axis] >= 64]
    return next(iter(many or free), None)


def step(axis: int, job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    length = leaf.shape[axis]
    size = max(1, BLOCK * length // math.prod(leaf.shape))
    packed = None if leaf.ids is None else whole.packed(leaf)

    def compute(index: Array, arrays: Arrays) -> Pending:
        start = jnp.minimum(index * size, length - size)  # The last block is moved back to fit.

        def read(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, size, axis)

        if packed is None:
            grad = read(leaf.stored_grad)
        else:
            grad = indexing.take(packed.rows, read(packed.row_of_id))
        origin: whole.Origin = [start if a == axis else 0 for a in range(grad.ndim)]
        current = replace(leaf, param=arrays[0], slots=arrays[1])
        out, slots = whole.compute(job, scalars, current, grad, read, origin)
        block = out if job.formula.applies else None, slots
        if length % size:  # Then the last block overlaps rows that have had their step.
            fresh = start + lax.iota(jnp.int32, size) >= index * size

            def where_fresh(new: Array, old: Array) -> Array:
                mask = lax.expand_dims(fresh, [a for a in range(new.ndim) if a != axis])
                return jnp.where(mask, new, read(old))

            block = jax.tree.map(where_fresh, block, arrays)
        return Pending(start, block)

    # Each block is written one iteration late. XLA would copy an array that is read, then written.
    def advance(index: Array, carry: tuple[Arrays, Pending]) -> tuple[Arrays, Pending]:
        arrays, (start, block) = carry
        arrays = jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new, start, axis), arrays, block
        )
        return arrays, compute(index, arrays)

    arrays = (leaf.param, leaf.slots)
    first = jax.tree.map(lambda x: lax.slice_in_dim(x, 0, size, axis=axis), arrays)
    count = jnp.int32(-(-length // size))
    carry = arrays, Pending(jnp.int32(0), first)
    (out, slots), _ = lax.fori_loop(jnp.int32(0), count + 1, advance, carry)
    # The only formula here that returns an update is `Settle`, bringing slots alone up to date.
    # Its update is zeros, like its gradient.
    return Result(out if job.formula.applies else leaf.grad, None, slots)
