"""Inside `shard_map` or `pmap`, the parts of a batch that the replicas of some array hold."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.sharding import axis_names, vary_alike

AxisName = str | Sequence[str] | None


def splitting_axes(batch: Any, replicated: Any, axis_name: AxisName) -> tuple[str, ...]:
    """Those named, or else the manual axes over which `batch` varies and `replicated` does not."""
    if axis_name is not None:
        return axis_names(axis_name)

    def varying(tree: Any) -> set[str]:
        return {axis for x in jax.tree.leaves(tree) for axis in jax.typeof(x).mat.varying}

    axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    if axes and not varying(lax.axis_index(axes)):
        raise ValueError(
            "Under pmap or check_vma=False, types do not tell how the batch is split. Pass "
            "axis_name, with the axes over which replicas of one model have different parts of "
            "it, or () if there are none."
        )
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
