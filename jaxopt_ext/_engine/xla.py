"""The step in plain XLA operations on whole arrays. This defines what the other paths compute."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext import _rows
from jaxopt_ext._engine.formula import Block, Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result
from jaxopt_ext._engine.packed import Packed, call_on_packed, pack
from jaxopt_ext._engine.rule import Slots


def step(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    if job.skips_rows(scalars, leaf):
        return _listed_rows(job, scalars, leaf)
    whole = lambda grad: compute(job, scalars, leaf, grad, lambda x: x, [0] * grad.ndim)
    out, slots = whole(leaf.grad) if leaf.ids is None else call_on_packed(whole, packed(leaf))
    return Result(out, None, slots)


def _listed_rows(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    ids, grad = merged_rows(leaf)
    # Padding reads ones: at a zero its unused square root would put NaN into derivatives.
    read = lambda x: x.at[ids].get(mode="fill", fill_value=1, wrap_negative_indices=False)
    out, rows = compute(job, scalars, leaf, grad, read, [ids] + [0] * (grad.ndim - 1))
    # A new row need not depend on the old one (the ledger's do not), so the ids are made to.
    slots = {k: _rows.put(x, _rows.after(ids, [read(x)]), rows[k]) for k, x in leaf.slots.items()}
    if job.formula.applies:
        assert leaf.param is not None
        return Result(_rows.put(leaf.param, ids, out), None, slots)
    return Result(_rows.without_padding(ids, out), ids, slots)


def merged_rows(leaf: Leaf) -> tuple[Array, Array]:
    assert leaf.ids is not None
    return (leaf.ids, leaf.grad) if leaf.merged else _rows.merge(leaf.ids, leaf.grad)


def packed(leaf: Leaf) -> Packed:
    return pack(*merged_rows(leaf), leaf.shape[0])


def compute(
    job: Job,
    scalars: Scalars,
    leaf: Leaf,
    grad: Array,
    read: Callable[[Array], Array],
    origin: list[Array | int],
) -> tuple[Array, Slots]:
    """The formula on the block that `read` cuts from each array.

    `origin` has, for each axis, the index at which the block starts, or all of its indices.
    """
    param = (
        read(leaf.param) if job.formula.reads_param(scalars) and leaf.param is not None else None
    )
    row_start, offset = (0, 0) if leaf.salt is None else _flat_index(grad, origin, leaf.shape)
    group_sum = partial(jnp.sum, axis=job.formula.rule.group_axes(grad.ndim), keepdims=True)
    block = Block(grad, param, jax.tree.map(read, leaf.slots), row_start, offset, group_sum)
    return job.compute(scalars, leaf, block)


def _flat_index(
    block: Array, origin: list[Array | int], shape: tuple[int, ...]
) -> tuple[Array, Array | int]:
    terms = []
    for axis, start in enumerate(origin[: block.ndim]):
        index = jnp.asarray(start).astype(jnp.uint32)
        if index.ndim == 0:
            index += lax.iota(jnp.uint32, block.shape[axis])
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        terms.append(lax.expand_dims(index * stride, [a for a in range(block.ndim) if a != axis]))
    return (terms[0], sum(terms[1:])) if terms else (jnp.uint32(0), 0)
