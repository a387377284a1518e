"""Collectives that carry many arrays at once, and the `shard_map` in which they run."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.joint import jointly
from jaxopt_ext._core.owners import MeshAxes, Owners
from jaxopt_ext._core.sharding import mesh_of, placed, size_of
from jaxopt_ext._kernels.leaf import group_by, run_in_groups

T = TypeVar("T")
R = TypeVar("R")


class Route(NamedTuple):
    """How the table and the ids of one lookup are split."""

    owners: Owners
    batch: tuple[MeshAxes, ...]  # The mesh axes that split each axis of the ids.

    @property
    def batch_axes(self) -> MeshAxes:
        return tuple(name for axes in self.batch for name in axes)

    @property
    def sharing(self) -> MeshAxes:
        """The axes that split only the table. Devices along them have the same ids."""
        return tuple(name for name in self.owners.axes if name not in self.batch_axes)

    @property
    def replicas(self) -> MeshAxes:
        """The axes that split only the batch. Devices along them own the same rows."""
        return tuple(name for name in self.batch_axes if name not in self.owners.axes)

    @property
    def ids_spec(self) -> Any:
        return PartitionSpec(*(axes or None for axes in self.batch))

    @property
    def rows_spec(self) -> Any:
        return PartitionSpec(*(axes or None for axes in (*self.batch, *self.owners.columns)))

    def size(self, axes: MeshAxes) -> int:
        return size_of(self.owners.mesh, axes)

    def ids_each(self, total: int) -> int:
        """Returns how many of a lookup's ids each device sends."""
        return math.ceil(total / self.size((*self.batch_axes, *self.sharing)))

    def own_share(self, x: Array, filler: int = PADDING) -> Array:
        """Divides `x` among the devices that have the same ids, so that each is sent only once."""
        if not self.sharing:
            return x
        devices = self.size(self.sharing)
        x = jnp.pad(x, [(0, -len(x) % devices), *[(0, 0)] * (x.ndim - 1)], constant_values=filler)
        length = len(x) // devices
        return lax.dynamic_slice_in_dim(x, lax.axis_index(self.sharing) * length, length)


def on_each_device(
    mesh: AbstractMesh, fn: Callable[[T], R], given: T, in_specs: object, out_specs: object
) -> R:
    """Maps `fn` over all devices. `mesh` is for a program whose types show none."""
    typed = mesh_of(given)
    mesh = mesh if typed.empty else typed
    with jax.sharding.use_abstract_mesh(mesh):
        given = jax.tree.map(lambda x, spec: placed(x, mesh, spec), given, in_specs)
        return jax.shard_map(fn, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(given)


def all_to_all(tree: T, axes: MeshAxes) -> T:
    """Sends `x[i]` to device `i`, for each array. In the result, `x[i]` came from device `i`."""
    return _as_bits(partial(lax.all_to_all, axis_name=axes, split_axis=0, concat_axis=0), tree)


def all_to_all_with_max(tree: T, numbers: Array, axes: MeshAxes) -> tuple[T, Array]:
    """Also returns the greatest of each of `numbers` over the devices, in the same collective."""
    for_each = jnp.broadcast_to(numbers.astype(jnp.int32), (lax.axis_size(axes), *numbers.shape))
    tree, from_each = all_to_all((tree, for_each), axes)
    return tree, from_each.max(0).astype(numbers.dtype)


def all_gather(tree: T, axes: MeshAxes) -> T:
    """Concatenates each array of all devices along its first axis."""
    if not axes:
        return tree
    gather = partial(lax.all_gather, axis_name=axes, tiled=True)
    stacks = _as_bits(gather, jax.tree.map(lambda x: x[None], tree))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), stacks)


def _as_bits(collective: Callable[[Array], Array], tree: T) -> T:
    """Runs a collective that only moves data, once for all arrays whose elements are as large."""

    def to_bits(x: Array) -> Array:
        x = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
        return x.view(f"uint{8 * x.dtype.itemsize}")

    def from_bits(bits: Array, like: Array) -> Array:
        return bits != 0 if like.dtype == jnp.bool_ else bits.view(like.dtype)

    if {x.dtype for x in jax.tree.leaves(tree)} == {jnp.dtype(jnp.float32)}:
        return packed(collective, tree)  # On a CPU, XLA copies an array to view it.
    return jax.tree.map(from_bits, packed(collective, jax.tree.map(to_bits, tree)), tree)


def packed(collective: Callable[[Array], Array], tree: T) -> T:
    """Runs a collective along the first axis, once for all arrays of each dtype, side by side."""
    structure: Any
    arrays, structure = jax.tree.flatten(tree)

    def run(alike: list[Array]) -> list[Array]:
        flat = [x.reshape(len(x), -1) for x in alike]
        ends = np.cumsum([x.shape[1] for x in flat])
        parts = jnp.split(collective(jnp.concatenate(flat, axis=1)), ends[:-1], axis=1)
        return [part.reshape(-1, *x.shape[1:]) for part, x in zip(parts, alike, strict=True)]

    groups = group_by(lambda i: arrays[i].dtype, range(len(arrays)))
    return structure.unflatten(run_in_groups(run, arrays, groups).values())


@jax.tree_util.register_static
class _Split(NamedTuple):
    mesh: AbstractMesh
    axes: MeshAxes


def replicated(x: Array, mesh: AbstractMesh, axes: MeshAxes) -> Array:
    """Gives every device all of `x`, whose first axis is split over `axes`."""
    split = _Split(mesh, axes)
    return jointly(_replicated, split, (split, x))


def _replicated(items: list[tuple[_Split, Array]]) -> list[Array]:
    (mesh, axes), arrays = items[0][0], [x for _, x in items]
    specs = [PartitionSpec(axes)] * len(arrays)
    return on_each_device(mesh, partial(all_gather, axes=axes), arrays, specs, PartitionSpec())
