"""What the functions of this package share in the trees that they take and give."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.trees import Path, PyTree, is_nnx_variable, names_of
from jaxopt_ext._row_sparse import checked_ids


def plain(tree: PyTree) -> Any:
    """With the array in the place of each variable of Flax NNX."""

    def unwrapped(x: Any) -> Any:
        return x.get_value() if is_nnx_variable(x) else x

    return jax.tree.map(unwrapped, tree, is_leaf=is_nnx_variable)


def as_given(result: Any, given: Any) -> Any:
    """Undoes `plain`. No array is one of those given, or donating either would delete both."""
    own = set(map(id, jax.tree.leaves(given)))

    def unshared(x: Any) -> Any:
        return jnp.copy(x) if id(x) in own and _is_on_a_device(x) else x

    result = jax.tree.map(unshared, result)
    has_variables = any(map(is_nnx_variable, jax.tree.leaves(given, is_nnx_variable)))
    if not has_variables:
        return result
    return jax.tree.unflatten(jax.tree.structure(given), jax.tree.leaves(result))


def _is_on_a_device(x: Any) -> bool:
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer)


def ids_by_table(ids: Any, params: optax.Params) -> dict[Path, Array]:
    """From a prefix tree, in which dicts may stand for other containers, the flat ids of each."""
    tables = dict(jax.tree.leaves_with_path(params))
    chosen, covered = dict[Path, Array](), set[Path]()
    for prefix, own in jax.tree.leaves_with_path(plain(ids), lambda x: x is None):
        below = paths_below(prefix, tables)
        if own is not None and not below:
            raise ValueError(_not_a_prefix(f"params has no {jax.tree_util.keystr(prefix)}"))
        covered.update(below)
        if own is not None:
            _check_are_alike(prefix, {path: tables[path] for path in below})
            flat = replicate(checked_ids(own, len(tables[below[0]]))).reshape(-1)
            chosen |= dict.fromkeys(below, flat)
    missing = [path for path in tables if path not in covered]
    if missing:
        raise ValueError(_not_a_prefix(f"it has no {jax.tree_util.keystr(missing[0])}"))
    return chosen


def paths_below(prefix: Path, paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if names_of(path[: len(prefix)]) == names_of(prefix)]


def _not_a_prefix(fact: str) -> str:
    return f"ids must be a prefix of params, but {fact}. Give each table an array, and not a list."


def check_params(params: optax.Params) -> None:
    if params is None:
        raise ValueError("params is None. Pass the parameters that tx trains.")
    if callable(params) and any(map(is_nnx_variable, jax.tree.leaves(params, is_nnx_variable))):
        raise TypeError("params is an NNX module. Pass nnx.state(model, nnx.Param).")


def _check_are_alike(prefix: Path, tables: dict[Path, Any]) -> None:
    """Ids can only be meant for leaves that have the same rows."""
    for path, table in tables.items():
        if np.ndim(table) == 0:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is a scalar, and has no rows. Give it None "
                "in ids."
            )
    if len({len(table) for table in tables.values()}) > 1:
        lengths = ", ".join(f"{jax.tree_util.keystr(k)} has {len(x)}" for k, x in tables.items())
        raise ValueError(
            f"ids{jax.tree_util.keystr(prefix)} stands for leaves with different numbers of rows: "
            f"{lengths}. Pass a tree with ids for the table, and None for the other leaves."
        )
