"""Gathers a batch inside `shard_map` or `pmap`, so that replicas of an array change it alike.

If each device assigned only its own keys to its copy of a vocabulary, the copies would diverge.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.sharding import axis_names, vary_alike
from jaxopt_ext._core.trees import PyTree

AxisName = str | Sequence[str] | None


def splitting_axes(batch: PyTree, replicated: PyTree, axis_name: AxisName) -> tuple[str, ...]:
    """Returns `axis_name`, or else the mesh axes over which `batch` varies but not `replicated`."""
    if axis_name is not None:
        return axis_names(axis_name)

    def varying(tree: PyTree) -> set[str]:
        return {axis for x in jax.tree.leaves(tree) for axis in jax.typeof(x).mat.varying}

    axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    if axes and not varying(lax.axis_index(axes)):
        raise ValueError(
            "Under pmap or check_vma=False, types do not tell how the batch is split. Pass "
            "axis_name: the axes over which the model is replicated and the batch is split, or () "
            "if there are none."
        )
    return tuple(axis for axis in axes if axis in varying(batch) - varying(replicated))


def gathered(part: Array, axes: tuple[str, ...]) -> Array:
    """Concatenates the parts of all devices. It uses a sum, which JAX types as replicated."""
    if not axes:
        return part
    index, part = vary_alike((lax.axis_index(axes), part))
    is_own = jnp.arange(lax.axis_size(axes)).reshape(-1, *[1] * part.ndim) == index
    parts = lax.psum(jnp.where(is_own, part, jnp.zeros_like(part)), axes)
    return parts.astype(part.dtype).reshape(len(parts) * len(part), *part.shape[1:])


def own_part(whole: Array, axes: tuple[str, ...]) -> Array:
    """Returns this device's part of a result of `gathered`."""
    if not axes:
        return whole
    size = len(whole) // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(whole, lax.axis_index(axes) * size, size)
