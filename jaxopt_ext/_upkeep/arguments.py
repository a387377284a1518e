"""Reads the trees that users pass to the functions of this folder, and shapes their results."""

from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.trees import Path, PyTree, is_nnx_variable, names_of
from jaxopt_ext._host.filling import handle_of
from jaxopt_ext._row_sparse import checked_ids
from jaxopt_ext._upkeep.fresh_rows import is_fresh_rows

T = TypeVar("T")

Names = tuple[str, ...]  # The keys of a leaf's path as strings, which is all that checkpoints keep.
Saved = dict[Names, ArrayLike]  # Leaves of a saved state.

SAME_CHAIN = "Pass the tx that corresponds to the one that made it, and the same parameters."


def check_params(params: optax.Params) -> None:
    if params is None:
        raise ValueError("params is None. Pass the parameters that tx trains.")
    if callable(params) and _has_nnx_variables(params):
        raise TypeError("params is an NNX module. Pass nnx.state(model, nnx.Param).")


def plain(tree: PyTree) -> PyTree:
    """Replaces each variable of Flax NNX by its array."""
    return jax.tree.map(
        lambda x: x.get_value() if is_nnx_variable(x) else x, tree, is_leaf=is_nnx_variable
    )


def as_given(result: PyTree, given: T) -> T:
    """Returns `result` inside the NNX variables that `plain` took off `given`.

    An array that is in both trees is copied, so that donating one tree does not delete the other.
    """
    given_arrays = {id(x) for x in jax.tree.leaves(given) if _is_on_a_device(x)}
    result = jax.tree.map(lambda x: jnp.copy(x) if id(x) in given_arrays else x, result)
    if not _has_nnx_variables(given):
        return result
    return jax.tree.unflatten(jax.tree.structure(given), jax.tree.leaves(result))


def _has_nnx_variables(tree: PyTree) -> bool:
    return any(map(is_nnx_variable, jax.tree.leaves(tree, is_nnx_variable)))


def _is_on_a_device(x: object) -> bool:
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer) and not handle_of(x)


def ids_by_table(ids: PyTree, params: optax.Params) -> dict[Path, Array]:
    """Returns the flat ids for the path of each table that has any.

    `ids` is a prefix of `params`. Keys are compared by name, so a dict matches a named tuple too.
    """
    tables = dict(jax.tree.leaves_with_path(params))
    chosen, covered = dict[Path, Array](), set[Path]()
    for prefix, own in jax.tree.leaves_with_path(
        plain(ids), lambda x: x is None or is_fresh_rows(x)
    ):
        below = _paths_below(prefix, tables)
        if own is not None and not below:
            raise ValueError(_not_a_prefix(f"params has no {jax.tree_util.keystr(prefix)}"))
        covered.update(below)
        if is_fresh_rows(own):
            _check_are_long_enough({path: tables[path] for path in below}, own.num_rows)
            own = own.ids
        if own is not None:
            _check_have_same_rows(prefix, {path: tables[path] for path in below})
            flat = replicate(checked_ids(own, len(tables[below[0]]))).reshape(-1)
            chosen |= dict.fromkeys(below, flat)
    missing = [path for path in tables if path not in covered]
    if missing:
        raise ValueError(_not_a_prefix(f"it has no {jax.tree_util.keystr(missing[0])}"))
    return chosen


def _paths_below(prefix: Path, paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if names_of(path[: len(prefix)]) == names_of(prefix)]


def _not_a_prefix(fact: str) -> str:
    return f"ids must be a prefix of params, but {fact}. Give each table an array, and not a list."


def _check_are_long_enough(tables: dict[Path, Array], num_rows: int) -> None:
    for path, table in tables.items():
        if np.shape(table)[:1] < (num_rows,):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has shape {np.shape(table)}, but its "
                f"vocabulary needs at least vocab.num_rows = {num_rows} rows. Make the table so "
                "long, or give this leaf None in ids."
            )


def _check_have_same_rows(prefix: Path, tables: dict[Path, Array]) -> None:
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


def saved_names(path: Path) -> Names:
    """Returns the names of a leaf, without the last key that Flax NNX adds to a variable's."""
    names = names_of(path)
    return names[:-1] if names[-1:] == ("value",) else names


def take_below(saved: Saved, prefix: Names) -> Saved:
    """Removes the leaves under `prefix`, and returns them by the rest of their names."""
    below = [names for names in saved if names[: len(prefix)] == prefix]
    return {names[len(prefix) :]: saved.pop(names) for names in below}


def spelled(names: Names) -> str:
    return "".join(f"[{name!r}]" for name in names)


def missing(names: Names) -> ValueError:
    return ValueError(f"old_state has no {spelled(names)}. {SAME_CHAIN}")
