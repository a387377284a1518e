"""Traces a call with any arguments to a jaxpr over its arrays alone.

Arguments and results may hold other leaves, such as the functions in an Equinox module. Those stay
behind in a `Skeleton`, which puts the tree together again.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._core.trees import NNX_STATE, Path, PyTree, PyTreeDef
from jaxopt_ext._row_sparse import RowSparse, is_row_sparse

# Takes a tree and its leaves, and returns the positions of the leaves to trace.
Chooser = Callable[[PyTree, list[object]], list[int]]
Args = Sequence[object]
Kwargs = Mapping[str, object]
IsLeaf = Callable[[object], bool] | None


@dataclass(frozen=True)
class Skeleton:
    """A tree without the leaves that are traced."""

    structure: PyTreeDef
    leaves: list[object]
    chosen: list[int]  # The positions of the traced leaves, at which `leaves` has None.

    @classmethod
    def of(cls, structure: PyTreeDef, leaves: Sequence[object], chosen: list[int]) -> "Skeleton":
        return cls(structure, _replaced(leaves, chosen, [None] * len(chosen)), chosen)

    def filled(self, traced: Sequence[object]) -> PyTree:
        is_all = len(self.chosen) == len(self.leaves)
        return self.structure.unflatten(
            traced if is_all else _replaced(self.leaves, self.chosen, traced)
        )

    def with_only(self, traced: Sequence[object]) -> PyTree:
        """Returns the tree with `traced` in their places, and None for every other leaf."""
        return self.structure.unflatten(_replaced([None] * len(self.leaves), self.chosen, traced))


@dataclass
class Traced:
    jaxpr: AnyJaxpr  # It takes a dense array for each `RowSparse` among the inputs.
    names: list[str]
    inputs: list[Any]
    result: Skeleton


def arrays_in(tree: PyTree, leaves: list[object]) -> list[int]:
    def is_array(x: object) -> bool:
        is_numeric = isinstance(x, np.ndarray) and x.dtype.kind not in "OSU"
        return is_numeric or isinstance(x, jax.Array | jax.ShapeDtypeStruct | RowSparse)

    return [i for i, leaf in enumerate(leaves) if is_array(leaf)]


def _results_in(tree: PyTree, leaves: list[object]) -> list[int]:
    return [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]


def call_with_state(
    call: Callable[..., PyTree], fn: Callable[..., PyTree], args: Args, kwargs: Kwargs
) -> PyTree:
    """Returns `call(fn, args, kwargs)`, and copies what `fn` does to NNX objects back to them."""
    if not has_nnx_objects((args, kwargs)):
        return call(fn, args, kwargs)
    from jaxopt_ext._sparsify import nnx

    return nnx.carry_mutation(lambda *given: call(nnx.pure(fn), *given), args, kwargs)


def has_nnx_objects(tree: PyTree, within_states: bool = True) -> bool:
    if "flax.nnx" not in sys.modules:  # Flax is optional.
        return False
    from jaxopt_ext._sparsify import nnx

    is_leaf = nnx.is_node if within_states else nnx.is_node_or_state
    return any(map(nnx.is_node, jax.tree.leaves(tree, is_leaf)))


def trace_call(
    fn: Callable[..., PyTree], args: Args, kwargs: Kwargs, rows_look_dense: bool = True
) -> Traced:
    is_leaf = is_row_sparse if rows_look_dense else None
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf)
    arguments = Skeleton.of(structure, leaves, arrays_in(None, leaves))
    names = leaf_names(fn, args, kwargs, is_leaf)
    chosen_names, inputs = ([x[i] for i in arguments.chosen] for x in (names, leaves))
    return trace(fn, arguments, chosen_names, inputs)


def trace(
    fn: Callable[..., PyTree],
    arguments: Skeleton,
    names: list[str],
    inputs: Sequence[object],
    choose_results: Chooser = _results_in,
) -> Traced:
    """Traces `fn`. `arguments` is the skeleton of `(args, kwargs)`, and `inputs` fill it."""
    results = []

    def on_arrays(*arrays: jax.Array) -> list[object]:
        args, kwargs = arguments.filled(arrays)
        result = fn(*args, **kwargs)
        leaves, structure = jax.tree.flatten(result)
        results.append(Skeleton.of(structure, leaves, choose_results(result, leaves)))
        return [leaves[i] for i in results[0].chosen]

    on_arrays.__name__ = getattr(fn, "__name__", "step")
    jaxpr = jax.make_jaxpr(on_arrays)(*map(_as_dense, inputs))
    return Traced(jaxpr, names, list(inputs), results[0])


def leaf_names(fn: Callable[..., PyTree], args: Args, kwargs: Kwargs, is_leaf: IsLeaf) -> list[str]:
    """Returns the name of each leaf as reports show it, such as `params['items']`."""
    positional = _positional_names(fn, len(args), kwargs)

    def name(path: Path) -> str:
        kind, argument, *rest = path
        start = argument.key if kind.idx else positional[argument.idx]
        if NNX_STATE not in rest:
            return start + jax.tree_util.keystr(tuple(rest))
        place = rest.index(NNX_STATE)
        attributes = (jax.tree_util.keystr((key,), simple=True) for key in rest[place + 1 :])
        node = start + jax.tree_util.keystr(tuple(rest[:place]))
        return ".".join([node, *attributes]).removesuffix(".value")

    return [name(path) for path, _ in jax.tree.leaves_with_path((args, kwargs), is_leaf)]


def _positional_names(fn: Callable[..., PyTree], count: int, kwargs: Kwargs) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    if any(p.kind == p.POSITIONAL_ONLY for p in parameters) or set(names[:count]) & set(kwargs):
        names = []
    return names[:count] + [f"args[{i}]" for i in range(len(names), count)]


def _as_dense(x: object) -> object:
    if not isinstance(x, RowSparse):
        return x
    like = jax.typeof(x.values)
    sharding = like.sharding.update(spec=jax.P())
    return jax.ShapeDtypeStruct(
        x.shape,
        x.dtype,
        sharding=None if sharding.mesh.empty else sharding,
        manual_axis_type=like.mat,
    )


def _replaced(
    leaves: Sequence[object], positions: list[int], new: Sequence[object]
) -> list[object]:
    leaves = list(leaves)
    for position, leaf in zip(positions, new, strict=True):
        leaves[position] = leaf
    return leaves
