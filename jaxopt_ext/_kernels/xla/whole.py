"""The step on whole arrays, or on all the listed rows at once."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxopt_ext._core import indexing, jaxprs
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules.formula import Block, FlatIndex, Scalars
from jaxopt_ext._rules.history import look_up_in
from jaxopt_ext._rules.rule import Setting, Slots

# Says where a block lies in its leaf. For each axis it has the first index, or all the indices.
Origin = list[Array | int]

# Rules apply these to the gradient alone, before they combine it with other arrays.
_ON_GRADIENT = (lax.convert_element_type_p, lax.integer_pow_p, lax.max_p, lax.min_p, lax.mul_p)


def step(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    if job.skips_rows(scalars, leaf):
        ids, grad = merged_rows(leaf, keeps_size=not job.formula.applies)
        return step_on_rows(job, scalars, leaf, ids, grad, [ids, *[0] * (grad.ndim - 1)])

    def everywhere(grad: Array) -> tuple[Array, Slots]:
        return compute(job, scalars, leaf, grad, lambda x: x, [0] * grad.ndim)

    if leaf.ids is None:
        out, slots = everywhere(leaf.stored_grad)
    else:
        out, slots = _call_on_packed(everywhere, packed(leaf))
    # A row slot's new values may be just a broadcast scalar, which is not sharded. The select gives
    # them the sharding of the old values.
    slots |= {k: jnp.where(True, slots[k], leaf.slots[k]) for k in job.formula.rule.row_slots}
    return Result(out, None, slots)


def step_on_rows(
    job: Job, scalars: Scalars, leaf: Leaf, ids: Array, grad: Array, origin: Origin
) -> Result:
    """Steps on the distinct rows `ids` of the leaf's arrays, which may be one device's shards."""

    def read(x: Array) -> Array:
        # Padding reads ones: at a zero its unused square root would put NaN into derivatives.
        return x.at[ids].get(mode="fill", fill_value=1, wrap_negative_indices=False)

    updating = replace(job, formula=replace(job.formula, applies=False))
    adds = job.formula.applies and _can_scatter_add(updating, scalars, leaf)
    out, rows = compute(updating if adds else job, scalars, leaf, grad, read, origin)
    # XLA copies an array unless each write to it depends on all reads of it. `indexing.after`
    # makes the ids of a write depend on a read.
    places = ids
    # Catching up computes each new array from several old ones, so all writes wait for all results.
    if scalars.history is not None:
        out, rows = lax.optimization_barrier((out, rows))
        places = indexing.after(ids, [out, *rows.values()])
    slots = {
        k: indexing.put(x, indexing.after(places, [read(x)]), rows[k])
        for k, x in leaf.slots.items()
    }
    if not job.formula.applies:
        return Result(indexing.without_padding(ids, out), ids, slots)
    assert leaf.param is not None
    write = indexing.scatter_add if adds else indexing.put
    return Result(write(leaf.param, places, out), None, slots)


def _can_scatter_add(updating: Job, scalars: Scalars, leaf: Leaf) -> bool:
    """Returns whether a scatter-add applies the update exactly, so the table need not be read."""
    assert leaf.param is not None
    is_wide = leaf.param.dtype == at_least_float32(leaf.param.dtype, leaf.grad.dtype)
    return is_wide and not updating.formula.reads_param(scalars)


def merged_rows(leaf: Leaf, keeps_size: bool = False) -> tuple[Array, Array]:
    """Returns the gradient's distinct ids and their summed rows.

    With `keeps_size` there are as many as were given, and padding comes last. Otherwise a table
    with fewer rows than ids needs no sort, and padding may be anywhere.
    """
    ids, rows, num_rows = leaf.rows.ids, leaf.rows.expanded(), leaf.shape[0]
    if leaf.is_merged:
        return ids, rows
    if keeps_size or not exceeds(ids.shape[0], num_rows):
        return indexing.merge(ids, rows)
    zeros = jnp.zeros((num_rows, *rows.shape[1:]), at_least_float32(rows.dtype))
    return indexing.full_ids(indexing.listed(ids, num_rows)), indexing.scatter_add(zeros, ids, rows)


def compute(
    job: Job,
    scalars: Scalars,
    leaf: Leaf,
    grad: Array,
    read: Callable[[Array], Array],
    origin: Origin,
) -> tuple[Array, Slots]:
    """Runs the formula on the block that `read` cuts from each array of the leaf."""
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
    setting = Setting(group_sum, group_max, job.group_size(leaf), look_up_in(scalars.history))
    out, slots = job.compute(scalars, leaf, block, setting)
    return out, {name: x.reshape(stored[name].shape) for name, x in slots.items()}


def _position(block: Array, origin: Origin, shape: tuple[int, ...]) -> FlatIndex:
    terms = []
    for axis, start in enumerate(origin[: block.ndim]):
        index = jnp.asarray(start).astype(jnp.uint32)
        if index.ndim == 0:
            index += lax.iota(jnp.uint32, block.shape[axis])
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        terms.append(lax.expand_dims(index * stride, [a for a in range(block.ndim) if a != axis]))
    row, *columns = terms or [jnp.uint32(0)]
    return FlatIndex(row, sum(columns, row))


class Packed(NamedTuple):
    """The dense gradient `rows[row_of_id]`, which a step on every row reads without storing it."""

    rows: Array  # The last one is zeros, for all the ids that are not listed.
    row_of_id: Array

    def unpack(self) -> Array:
        return indexing.take(self.rows, self.row_of_id)


def packed(leaf: Leaf) -> Packed:
    ids, rows = merged_rows(leaf)
    rows = jnp.concatenate([rows, jnp.zeros((1, *rows.shape[1:]), rows.dtype)])
    numbers = jnp.arange(ids.size, dtype=jnp.int32)
    return Packed(rows, indexing.put(jnp.full(leaf.shape[0], ids.size, jnp.int32), ids, numbers))


def _call_on_packed(
    fn: Callable[[Array], tuple[Array, Slots]], grad: Packed
) -> tuple[Array, Slots]:
    """Returns `fn(grad.unpack())`, but applies what needs only the gradient before unpacking it.

    XLA stores a gather that has two users, as Adam's two moments would be. This gives each moment
    its own gather, one of `g` and one of `g**2`, and XLA fuses both.
    """

    def unpacked(x: Array | Packed) -> Array:
        return x.unpack() if isinstance(x, Packed) else x

    def apply(eqn: JaxprEqn, operands: list[Array | Packed]) -> list[Array | Packed]:
        has_packed = any(isinstance(x, Packed) for x in operands)
        has_other_arrays = any(jnp.ndim(x) for x in operands if not isinstance(x, Packed))
        if eqn.primitive not in _ON_GRADIENT or not has_packed or has_other_arrays:
            return [*jaxprs.bind(eqn.primitive, list(map(unpacked, operands)), eqn.params)]
        rows = [x.rows if isinstance(x, Packed) else x for x in operands]
        return [grad._replace(rows=x) for x in jaxprs.bind(eqn.primitive, rows, eqn.params)]

    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(jax.eval_shape(grad.unpack))
    inputs: list[Array | Packed] = [grad]
    results = jaxprs.evaluate(jaxpr, inputs, apply)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(unpacked, results))
