"""The mean over workers inside `shard_map` or `pmap`, with JAX's collectives."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._aggregate import buckets, checks
from jaxopt_ext._aggregate.buckets import Exchange
from jaxopt_ext._core.row_aware import call_row_aware
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._row_sparse import RowSparse

Axes = tuple[Hashable, ...]


def all_mean(
    tree: PyTree,
    axis_name: Hashable,
    *,
    num_samples: ArrayLike | None = None,
    bucket_bytes: int = checks.BUCKET_BYTES,
    wire_dtype: DTypeLike | None = None,
) -> PyTree:
    """The mean of `tree` over workers, weighted by their samples, inside `shard_map` or `pmap`.

    If each worker passes its mean over its own samples, all get the mean over the joined batch,
    with identical bits. Sums run in at least float32.

    Args:
        tree: Gradients, losses and metrics: arrays and `RowSparse`. Floats keep their dtype;
            integers and booleans come back as float32. A `RowSparse` travels as ids and rows,
            and comes back with flat, distinct ids, and room for those of every worker.
        axis_name: The name of the axis of workers, or a tuple of names.
        num_samples: This worker's count; by default all count the same. A worker with 0 adds
            nothing, whatever it holds. If all have 0, the mean is zero.
        bucket_bytes: Leaves of up to this size share one buffer, and so one collective.
        wire_dtype: A narrower float dtype to send floats in. Scalars are always sent in full.

    Returns:
        A tree like `tree`, which is the same on every worker.

    Example:
        >>> import jax, jax.numpy as jnp, jaxopt_ext as jx
        >>> mean = lambda loss, n: jx.all_mean(loss, "workers", num_samples=n)
        >>> losses, counts = jnp.array([1.0, 5.0, jnp.nan]), jnp.array([3, 1, 0])
        >>> jax.vmap(mean, axis_name="workers")(losses, counts).tolist()
        [2.0, 2.0, 2.0]
    """
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    options = checks.checked_options(bucket_bytes, wire_dtype)
    checks.check_count(num_samples)
    named, structure = checks.named_leaves(tree)
    typed_axes = _typed_axes(axes)
    for name, leaf in named.items():
        _check_not_summed(name, leaf, typed_axes)
    leaves = list(named.values())
    count = checks.as_count(num_samples, leaves)
    _, *means = call_row_aware(_all_mean, [count, *leaves], axes, options)
    return structure.unflatten(means)


def aggregate(
    axis_name: Hashable,
    *,
    bucket_bytes: int = checks.BUCKET_BYTES,
    wire_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`all_mean` as a transformation, to put first in a chain.

    Args:
        axis_name, bucket_bytes, wire_dtype: As for `all_mean`.

    Returns:
        An Optax transformation, whose `update` takes this worker's `num_samples=`.

    Example:
        >>> import jax, jax.numpy as jnp, optax, jaxopt_ext as jx
        >>> tx = optax.chain(jx.aggregate("workers"), jx.sgd(1.0))
        >>> update = lambda grad, n: tx.update(grad, tx.init(grad), num_samples=n)[0]
        >>> jax.vmap(update, axis_name="workers")(jnp.array([1.0, 5.0]), jnp.array([3, 1])).tolist()
        [-2.0, -2.0]
    """
    options = checks.checked_options(bucket_bytes, wire_dtype)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        *,
        num_samples: ArrayLike | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        # `jx.migrate` traces the chain with no workers around it.
        if "is_probing" in extra_args:
            return updates, state
        return all_mean(updates, axis_name, num_samples=num_samples, **options._asdict()), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def _all_mean(leaves: list[PyTree], axes: Axes, options: checks.WireOptions) -> list[PyTree]:
    layout = buckets.plan(leaves, lax.axis_size(axes), options, axes)
    rank = lax.axis_index(axes)
    first, *others = (vary_alike(buffer, rank) for buffer in buckets.pack(layout, leaves, rank))
    exchanged = [lax.psum(first, axes)]
    counts = buckets.counts_in(layout, exchanged[0])
    to = "invarying" if _typed_axes(axes) else "varying"
    gather = partial(lax.all_gather, axis_name=axes, to=to)
    for bucket, buffer in zip(layout.buckets[1:], others, strict=True):
        match bucket.exchange:
            case Exchange.SUM:
                exchanged.append(lax.psum(buffer, axes))
            case Exchange.COMPRESSED:
                pieces = buffer.reshape(layout.workers, buffer.size // layout.workers)
                pieces = lax.all_to_all(pieces, axes, 0, 0)
                exchanged.append(gather(buckets.mean_of_pieces(pieces, counts)).ravel())
            case Exchange.ROWS:
                exchanged.append(gather(buffer))
    return buckets.unpack(layout, exchanged)


def _typed_axes(axes: Axes) -> frozenset[Hashable]:
    """Returns the `axes` for which JAX's types record whether a value differs between workers.

    Under `pmap` or `check_vma=False` there are none.
    """
    try:
        return jax.typeof(lax.axis_index(axes)).mat.varying
    except NameError as error:
        raise NameError(
            f"axis_name is {axes}, but no shard_map or pmap around this call has such an axis. "
            "Name one that does. Under plain jit, leave the call out: XLA sums the gradients."
        ) from error


def _check_not_summed(name: str, leaf: Array | RowSparse, axes: frozenset[Hashable]) -> None:
    arrays = [x for x in jax.tree.leaves(leaf) if isinstance(x, jax.core.Tracer) and x.size]
    if not arrays or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return
    same = tuple(sorted(axes.difference(*(jax.typeof(x).mat.varying for x in arrays)), key=str))
    if same:
        raise ValueError(
            f"{name} is the same on every worker along {same}. If it is the gradient of a "
            "replicated parameter, autodiff has already summed it, and its mean would be that "
            f"sum. Take the gradient at jax.lax.pcast(params, {same}, to='varying'). "
            "If it is no gradient, leave it out of the tree."
        )
