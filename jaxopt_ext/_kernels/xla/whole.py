"""The step on whole arrays, or on all the listed rows at once."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.xla.packed import Packed, call_on_packed, pack
from jaxopt_ext._rules.formula import Block, FlatIndex, Scalars
from jaxopt_ext._rules.history import look_up_in
from jaxopt_ext._rules.rule import Slots


def step(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    if job.skips_rows(scalars, leaf):
        return _listed_rows(job, scalars, leaf)

    def everywhere(grad: Array) -> tuple[Array, Slots]:
        return compute(job, scalars, leaf, grad, lambda x: x, [0] * grad.ndim)

    if leaf.ids is None:
        out, slots = everywhere(leaf.stored_grad)
    else:
        out, slots = call_on_packed(everywhere, packed(leaf))
    # A row slot's new values may depend on no array, and a select keeps the sharding of the old.
    slots |= {k: jnp.where(True, slots[k], leaf.slots[k]) for k in job.formula.rule.row_slots}
    return Result(out, None, slots)


def _listed_rows(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    ids, grad = merged_rows(leaf, keeps_size=not job.formula.applies)
    origin: list[Array | int] = [ids, *[0] * (grad.ndim - 1)]
    return at_places(job, scalars, leaf, ids, grad, origin)


def at_places(
    job: Job, scalars: Scalars, leaf: Leaf, ids: Array, grad: Array, origin: list[Array | int]
) -> Result:
    """For merged `ids` that count from the start of the arrays in hand. See also `compute`."""

    def read(x: Array) -> Array:
        # Padding reads ones: at a zero its unused square root would put NaN into derivatives.
        return x.at[ids].get(mode="fill", fill_value=1, wrap_negative_indices=False)

    updating = replace(job, formula=replace(job.formula, applies=False))
    adds = job.formula.applies and _needs_no_weights(updating, scalars, leaf)
    out, rows = compute(updating if adds else job, scalars, leaf, grad, read, origin)
    places = ids
    if scalars.history is not None:  # Each new row reads every old array, which XLA would copy.
        out, rows = lax.optimization_barrier((out, rows))
        places = indexing.after(ids, [out, *rows.values()])
    # A new row need not depend on the old one, so the ids are made to.
    slots = {
        k: indexing.put(x, indexing.after(places, [read(x)]), rows[k])
        for k, x in leaf.slots.items()
    }
    if not job.formula.applies:
        return Result(indexing.without_padding(ids, out), ids, slots)
    assert leaf.param is not None
    write = indexing.scatter_add if adds else indexing.put
    return Result(write(leaf.param, places, out), None, slots)


def _needs_no_weights(updating: Job, scalars: Scalars, leaf: Leaf) -> bool:
    """Whether a scatter-add applies the update exactly. Then a sharded table's rows stay put."""
    assert leaf.param is not None
    is_wide = leaf.param.dtype == at_least_float32(leaf.param.dtype, leaf.grad.dtype)
    return is_wide and not updating.formula.reads_param(scalars)


def merged_rows(leaf: Leaf, keeps_size: bool = False) -> tuple[Array, Array]:
    """Distinct ids, with padding anywhere among them unless their number is kept."""
    ids, rows, num_rows = leaf.rows.ids, leaf.rows.expanded(), leaf.shape[0]
    if leaf.is_merged:
        return ids, rows
    if keeps_size or not exceeds(ids.shape[0], num_rows):
        return indexing.merge(ids, rows)
    zeros = jnp.zeros((num_rows, *rows.shape[1:]), at_least_float32(rows.dtype))
    return indexing.full_ids(indexing.listed(ids, num_rows)), indexing.scatter_add(zeros, ids, rows)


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
    param = leaf.param if job.formula.reads_param(scalars) else None
    position = None if leaf.salt is None else _position(grad, origin, leaf.shape)
    stored = jax.tree.map(read, leaf.slots)
    slots = {name: indexing.along_rows(x, grad) for name, x in stored.items()}
    block = Block(grad, jax.tree.map(read, param), slots, position)
    axes = job.formula.rule.group_axes(grad.ndim)

    def group_sum(x: Array) -> Array:
        # As in the kernels, a value that the group shares counts once for each element.
        return jnp.sum(jnp.broadcast_to(x, grad.shape), axes, keepdims=True)

    def group_max(x: Array) -> Array:
        x = jnp.broadcast_to(x, grad.shape)
        greatest = lax.reduce_max(x, axes)
        if jnp.issubdtype(x.dtype, jnp.floating):  # On a CPU, jax 0.10 may drop a NaN.
            greatest = jnp.where(jnp.isnan(x).any(axes), jnp.nan, greatest)
        return lax.expand_dims(greatest, axes)

    def in_block(hyperparameter: Array) -> Array:
        is_array = hyperparameter.ndim > 0
        return read(jnp.broadcast_to(hyperparameter, leaf.shape)) if is_array else hyperparameter

    scalars = scalars._replace(rule=jax.tree.map(in_block, scalars.rule))
    look_up = look_up_in(scalars.history)
    out, slots = job.compute(scalars, leaf, block, group_sum, group_max, look_up)
    return out, {name: x.reshape(stored[name].shape) for name, x in slots.items()}


def _position(block: Array, origin: list[Array | int], shape: tuple[int, ...]) -> FlatIndex:
    terms = []
    for axis, start in enumerate(origin[: block.ndim]):
        index = jnp.asarray(start).astype(jnp.uint32)
        if index.ndim == 0:
            index += lax.iota(jnp.uint32, block.shape[axis])
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        terms.append(lax.expand_dims(index * stride, [a for a in range(block.ndim) if a != axis]))
    row, *columns = terms or [jnp.uint32(0)]
    return FlatIndex(row, sum(columns, row))
