"""From a call with any arguments to a jaxpr over its arrays, and back."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxopt_ext._core.trees import Path, PyTreeDef
from jaxopt_ext._row_sparse import RowSparse, is_row_sparse


@dataclass
class Traced:
    jaxpr: Any  # In which each `RowSparse` argument is its dense array.
    names: list[str]
    inputs: list[Any]
    rebuild: Callable[[list[Any]], Any]  # The function's result, from the jaxpr's.


def call_with_state(
    run: Callable[[Traced], list[Any]],
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    rows_look_dense: bool = True,
) -> Any:
    """`fn(*args, **kwargs)`, with `run` evaluating its jaxpr."""
    names = _positional_names(fn, len(args), kwargs)
    arguments = dict(zip(names, args, strict=True)) | kwargs
    by_name = lambda given: fn(*(given[n] for n in names), **{k: given[k] for k in kwargs})

    def call(pure: Callable[[Any], Any], arguments: dict[str, Any]) -> Any:
        traced = _trace(pure, arguments, rows_look_dense)
        return traced.rebuild(run(traced))

    if "flax.nnx" not in sys.modules:
        return call(by_name, arguments)
    from jaxopt_ext._sparsify import nnx  # Flax is optional.

    return nnx.carry_mutation(call, by_name, arguments)


def _positional_names(fn: Callable[..., Any], count: int, kwargs: Any) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    if any(p.kind == p.POSITIONAL_ONLY for p in parameters) or set(names[:count]) & set(kwargs):
        names = []
    return names[:count] + [f"args[{i}]" for i in range(len(names), count)]


def _is_traced(x: Any) -> bool:
    numeric = isinstance(x, np.ndarray) and x.dtype.kind not in "OSU"
    return numeric or isinstance(x, jax.Array | jax.ShapeDtypeStruct | RowSparse)


def _trace(fn: Callable[[Any], Any], arguments: dict[str, Any], rows_look_dense: bool) -> Traced:
    # As a list, because flattening a dict would sort the arguments.
    tree: PyTreeDef
    is_leaf = is_row_sparse if rows_look_dense else None
    entries, tree = jax.tree.flatten_with_path(list(arguments.values()), is_leaf)
    keys = list(arguments)

    def name(path: Path) -> str:
        argument = keys[path[0].idx]
        if argument:
            return argument + jax.tree_util.keystr(path[1:])
        # The state of NNX arguments, whose paths begin with their own names.
        return jax.tree_util.keystr(path[1:], simple=True, separator=".").removesuffix(".value")

    leaves = [leaf for _, leaf in entries]
    chosen = [i for i, leaf in enumerate(leaves) if _is_traced(leaf)]
    result: dict[str, Any] = {}

    def on_arrays(*arrays: Any) -> list[Any]:
        given = tree.unflatten(_replaced(leaves, chosen, arrays))
        outputs, result["tree"] = jax.tree.flatten(fn(dict(zip(keys, given, strict=True))))
        result["chosen"] = [i for i, leaf in enumerate(outputs) if isinstance(leaf, jax.Array)]
        result["leaves"] = [None if isinstance(leaf, jax.Array) else leaf for leaf in outputs]
        return [outputs[i] for i in result["chosen"]]

    def rebuild(arrays: list[Any]) -> Any:
        return result["tree"].unflatten(_replaced(result["leaves"], result["chosen"], arrays))

    inputs = [leaves[i] for i in chosen]
    jaxpr = jax.make_jaxpr(on_arrays)(*(_as_dense(x) if is_row_sparse(x) else x for x in inputs))
    return Traced(jaxpr, [name(entries[i][0]) for i in chosen], inputs, rebuild)


def _as_dense(x: RowSparse) -> Any:
    like = jax.typeof(x.values)
    sharding = like.sharding.update(spec=jax.P())
    return jax.ShapeDtypeStruct(
        x.shape,
        x.dtype,
        sharding=None if sharding.mesh.empty else sharding,
        manual_axis_type=like.mat,
    )


def _replaced(leaves: list[Any], positions: list[int], new: Any) -> list[Any]:
    at = dict(zip(positions, new, strict=True))
    return [at.get(i, leaf) for i, leaf in enumerate(leaves)]
