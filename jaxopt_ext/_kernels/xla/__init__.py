"""The step in ordinary XLA operations. It runs everywhere, and defines what the kernels must give.

For a gradient that lists rows, it sums repeated ids, gathers those rows of the table and of each
slot, runs the formula on them, and scatters the results back. For a dense gradient it runs the
formula on whole arrays. Both are in `whole.py`.

The hard part is to keep XLA from copying a table, or storing a temporary of its size. Two cases
need another form for that. A table that is sharded by rows is updated by each device for itself,
here. A large leaf whose rule XLA's CPU compiler cannot fuse is cut into blocks, in `blocks.py`.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.sharding import spec_of, with_automatic_sharding
from jaxopt_ext._kernels import shards
from jaxopt_ext._kernels.leaf import Bags, Job, Leaf, Result
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._kernels.xla import blocks, whole
from jaxopt_ext._rules.formula import Scalars

# The ids of a bag that one thread sums. With 16, XLA's loop took up to 4 times as long on an H100.
_PART = 8


def refusals(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[str | None]:
    return [None] * len(leaves)


def run(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    return [_step(job, target, scalars, leaf) for leaf in leaves]


@partial(jax.jit, static_argnums=(0, 1))  # Leaves of one shape are traced once.
def _step(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Result:
    is_split = job.skips_rows(scalars, leaf) and shards.shard_shape(job, leaf)[0] != leaf.shape[0]
    if is_split and not shards.refusal(job, target, scalars, leaf):
        return shards.step(job, partial(_on_own_rows, job), scalars, [leaf])[0]
    axis = blocks.axis_to_cut(job, target, scalars, leaf)
    step = whole.step if axis is None else partial(blocks.step, axis)
    specs = jax.tree.map(spec_of, job.result_like(scalars, leaf))
    return with_automatic_sharding(partial(step, job), specs, scalars, leaf)


def _on_own_rows(
    job: Job, scalars: Scalars, leaves: list[Leaf], own: list[shards.Shard]
) -> list[Result]:
    """Steps on the listed rows that this device holds, so that no row of the table is sent."""
    (leaf,), (shard,) = leaves, own
    ids, grad = whole.merged_rows(leaf, keeps_size=not job.formula.applies)
    places = ids - shard.origin[0]
    places = jnp.where((places >= 0) & (places < shard.shape[0]), places, indexing.PADDING)
    origin = [ids, *(shard.origin.get(axis, 0) for axis in range(1, grad.ndim))]
    result = whole.step_on_rows(job, scalars, leaf, places, grad, origin)
    return [result if result.ids is None else result._replace(ids=ids)]


def long_bag_sums(bags: Bags, dtype: DTypeLike) -> Array | None:
    """Returns the sums of equally long bags on a GPU, or None if the user's own sum does as well.

    For an ordinary sum over long bags, XLA either reads the rows one after another, or stores them
    all to transpose them. It does well on short sums, so each bag is summed in parts.
    """
    length = bags.rows.ids.size // bags.count
    if bags.is_jagged or length <= _PART:
        return None

    def in_whole_parts(x: Array, filler: int) -> Array:
        widths = (0, 0), (0, -length % _PART)
        return jnp.pad(x.reshape(bags.count, length), widths, constant_values=filler).ravel()

    source_ids, weights = bags.rows.factors()
    source_ids = in_whole_parts(source_ids, indexing.PADDING)
    weights = in_whole_parts(weights.astype(bags.summed_dtype(dtype)), 0)
    rows = indexing.without_padding(source_ids, rows_of_bags(bags, source_ids))
    parts = (rows.astype(weights.dtype) * weights[:, None]).reshape(-1, _PART, bags.width).sum(1)
    parts = lax.optimization_barrier(parts)  # Or XLA would join the two sums again.
    return parts.reshape(bags.count, -1, bags.width).sum(1).astype(dtype)


def rows_of_bags(bags: Bags, source_ids: Array) -> Array:
    """Reads rows of the bags' table, brings them up to date, and casts them."""
    table = bags.rows.source

    def rows_of(array: Array) -> Array:
        return indexing.take(array.reshape(table.size // bags.width, -1), source_ids)

    rows = rows_of(table)
    if bags.reading:
        others = jax.tree.map(rows_of, bags.reading.others)
        rows = replace(bags.reading, others=others).position(rows)
    for dtype in bags.casts:
        rows = rows.astype(dtype)
    return rows
