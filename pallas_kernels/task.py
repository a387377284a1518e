"""What a kernel is asked to do, in terms that every backend shares."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.runs import Runs

Slots = dict[str, Array]


class Tile(NamedTuple):
    """The part of a leaf that a rule is given at once. It holds whole groups."""

    grad: Array
    param: Array | None
    slots: Slots
    indices: Sequence[Array]  # For each axis, where the elements lie; broadcasts against `grad`.
    group_sum: Callable[[Array], Array]


class Plan(NamedTuple):
    """What is static about a task."""

    # "rows" visits the listed rows; "standard" visits all, with zeros for the unlisted.
    kind: Literal["dense", "rows", "standard"]
    shape: tuple[int, ...]
    group_axis: int | None
    row_slots: tuple[str, ...]  # The slots shaped [rows, 1, ...].
    dtypes: frozenset[jnp.dtype]


class Task(NamedTuple):
    """A step on one leaf. Its result is `(out, slots)`; slots are updated in place."""

    plan: Plan
    rule: Callable[[Any, Tile], tuple[Array, Slots]]  # Of the launch's scalars, and a tile.
    grad: Array  # The whole gradient, or the rows that `runs` sums.
    runs: Runs | None  # The tasks of a launch may share these, and then share `grad`.
    window: range  # Those of the runs that are its own.
    param: Array | None
    slots: Slots
    # None writes `out` over `param`. Otherwise `out` is new, and for the kind "rows" it has one
    # row for each of its runs, with zeros at the padding.
    out_dtype: jnp.dtype | None

    @property
    def extent(self) -> tuple[int, ...]:
        """The shape of what is visited."""
        if self.plan.kind == "rows":
            return len(self.window), *self.plan.shape[1:]
        return self.plan.shape

    @property
    def out(self) -> Any:
        if self.out_dtype is None:
            return self.param
        return jax.ShapeDtypeStruct(self.extent, self.out_dtype)


def pack_scalars(tree: Any) -> tuple[list[Array], Callable[[Sequence[Any]], Any]]:
    """One vector for each dtype, so that XLA makes them in one go, and how to read them back."""
    leaves, structure = jax.tree.flatten(tree)
    dtypes = list(dict.fromkeys(x.dtype for x in leaves))
    vectors: list[list[Array]] = [[] for _ in dtypes]
    places = []
    for x in leaves:
        which = dtypes.index(x.dtype)
        places.append((which, len(vectors[which])))
        vectors[which].append(x)
    unpack = lambda refs: jax.tree.unflatten(structure, [refs[which][i] for which, i in places])
    return [jnp.stack(vector) for vector in vectors], unpack


def output_like(x: Any) -> jax.ShapeDtypeStruct:
    """Inside `shard_map`, Pallas must be told what an output varies over; its caller knows."""
    invariant = jax.sharding.ManualAxisType()
    return jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=invariant)
