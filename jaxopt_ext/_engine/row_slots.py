"""Slots of one number a row, in a table that is split by columns.

Flax and Optax give every slot the sharding of its parameter, but `[rows, 1]` has no columns to
split. Such a slot keeps only the sharding of the rows.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_ext._core.trees import PyTree, PyTreeDef, is_nnx_variable

T = TypeVar("T", bound=tuple)

_DESCRIPTIONS = PartitionSpec, NamedSharding, jax.ShapeDtypeStruct
_NNX_KEYS = "out_sharding", "optimizer_sharding"


def by_rows(sharding: Any) -> Any:
    """A sharding, a spec, or a tuple of axis names, with every axis but the first left whole."""
    if isinstance(sharding, jax.ShapeDtypeStruct):
        own = by_rows(sharding.sharding)
        return sharding if own is sharding.sharding else sharding.update(sharding=own)
    if isinstance(sharding, NamedSharding):
        own = by_rows(sharding.spec)
        return sharding if own is sharding.spec else sharding.update(spec=own)
    if not isinstance(sharding, PartitionSpec | tuple | list) or not any(sharding[1:]):
        return sharding
    names = sharding[0], *[None] * (len(sharding) - 1)
    return PartitionSpec(*names) if isinstance(sharding, PartitionSpec) else names


def fitted(state: T, *fields: str) -> T:
    """For the `__new__` of a state with such slots, so that a tree of shardings will fit them.

    `optax.tree.map_params` and Flax describe a state by building one, and have no other hook.
    """
    described = [name for name in fields if _describes(getattr(state, name))]
    trimmed = {name: jax.tree.map(by_rows, getattr(state, name)) for name in described}
    return state._replace(**trimmed)  # type: ignore[attr-defined]


def _describes(tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and isinstance(leaves[0], _DESCRIPTIONS)


def annotated_by_rows(slots: Any) -> Any:
    """For slots in the variables of Flax NNX, which shards them by what those say."""

    def annotated(x: Any) -> Any:
        given = x.get_metadata() if is_nnx_variable(x) else {}
        changed = {key: by_rows(given[key]) for key in _NNX_KEYS if key in given}
        return x if all(given[key] is changed[key] for key in changed) else x.replace(**changed)

    return jax.tree.map(annotated, slots, is_leaf=is_nnx_variable)


def restructured(slots: Any, like: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """`slots` in the structure of `like`, if the two differ only in such annotations."""
    structure: PyTreeDef
    entries, structure = jax.tree.flatten_with_path(like, is_leaf)
    own = dict(jax.tree.leaves_with_path(slots))
    is_alike = list(own) == [path for path, _ in entries]
    return structure.unflatten(own.values()) if is_alike else slots
