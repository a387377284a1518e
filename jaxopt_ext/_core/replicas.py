"""Inside `shard_map` or `pmap`, the parts of a batch that the replicas of some array hold."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.sharding import vary_alike


def splitting_axes(batch: Any, replicated: Any) -> tuple[str, ...]:
    """The manual axes over which `batch` may differ while `replicated` does not."""

    def varying(tree: Any) -> set[str]:
        return {axis for x in jax.tree.leaves(tree) for axis in jax.typeof(x).mat.varying}

    axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    if axes and not varying(lax.axis_index(axes)):  # Types do not tell, as under `pmap`.
        return axes
    return tuple(axis for axis in axes if axis in varying(batch) - varying(replicated))


def gathered(part: Array, axes: tuple[str, ...]) -> Array:
    """All parts, one after another. Unlike `all_gather`, a sum is typed as the same everywhere."""
    if not axes:
        return part
    index, part = vary_alike((lax.axis_index(axes), part))
    is_own = jnp.arange(lax.axis_size(axes)).reshape(-1, *[1] * part.ndim) == index
    parts = lax.psum(jnp.where(is_own, part, jnp.zeros_like(part)), axes)
    return parts.astype(part.dtype).reshape(len(parts) * len(part), *part.shape[1:])


def own_part(whole: Array, axes: tuple[str, ...]) -> Array:
    """Undoes `gathered`."""
    if not axes:
        return whole
    size = len(whole) // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(whole, lax.axis_index(axes) * size, size)
