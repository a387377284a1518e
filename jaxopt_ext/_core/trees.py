"""Helpers for the pytrees of parameters and optimizer states."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey

T = TypeVar("T")

PyTree = Any  # Containers that JAX can flatten, with any leaves.
Path = tuple[Any, ...]  # The keys that lead to a leaf, as in `jax.tree.leaves_with_path`.

# The key in a path that leads from an object of Flax NNX to the state that was split from it.
NNX_STATE = GetAttrKey("<state>")


class PyTreeDef(Protocol):
    """The structure of a tree. Type checkers cannot see into JAX's own class."""

    num_leaves: int

    def unflatten(self, leaves: Iterable[object]) -> Any: ...

    def flatten_up_to(self, tree: PyTree) -> list[Any]: ...

    def children(self) -> list["PyTreeDef"]: ...


def names_of(path: Path) -> tuple[str, ...]:
    """Returns the keys as strings, since a checkpoint turns attributes and indices into those."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def is_nnx_variable(x: object) -> bool:
    return hasattr(type(x), "get_metadata")  # Flax is optional, so it is not imported.


def nodes_of_type(tree: PyTree, kind: type[T]) -> list[T]:
    """Lists the named tuples of that type in `tree`, including those nested in one another."""
    outer: list[Any] = jax.tree.leaves(tree, lambda x: isinstance(x, kind))
    outer = [x for x in outer if isinstance(x, kind)]
    return [x for node in outer for x in (node, *nodes_of_type(tuple(node), kind))]


def spread(prefix: PyTree, tree: PyTree, name: str) -> list[Any]:
    """Broadcasts a prefix tree: returns its entry, which may be None, for each leaf of `tree`."""
    structure: PyTreeDef
    entries, structure = jax.tree.flatten(prefix, lambda x: x is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{name} must be a prefix of params. {error}") from error
    pairs = zip(entries, subtrees, strict=True)
    return [entry for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]


def called_if_function(given: Any, params: optax.Params) -> PyTree:
    """Returns `given(params)` if `given` is a function, and `given` itself if it is a tree."""
    # An Equinox model whose leaves are flags is callable too, but is meant as a tree.
    is_function = callable(given) and all(map(callable, jax.tree.leaves(given)))
    return given(params) if is_function else given


class RowState:
    """Tells which parameter each leaf of an optimizer's state belongs to.

    Optax does not record this, but a state mostly holds trees like the parameters, so the path of
    a leaf contains that of its parameter: `state[0].mu["items"]` belongs to `params["items"]`.

    The path does not always settle whether the leaf has an entry for each row. The state may have
    another structure, and a vector of 8 beside a table of 8 x 8 may be for its rows or its columns.
    Then `init` is traced with every parameter lengthened to a number of rows that is unique, and
    the leaf belongs to the table whose new length it takes.
    """

    def __init__(self, init: optax.TransformInitFn, params: optax.Params) -> None:
        self._init, self._params = init, params
        self._shapes = {path: np.shape(x) for path, x in jax.tree.leaves_with_path(params)}
        self._lengths = {shape[0] for shape in self._shapes.values() if shape}

    def table_of(self, path: Path, shape: tuple[int, ...]) -> Path | None:
        """Returns the parameter whose rows the first axis of this leaf follows, if there is one."""
        if not shape or shape[0] not in self._lengths:
            return None
        parts = {path[start:end] for end in range(len(path) + 1) for start in range(end + 1)}
        named = [part for part in parts if self._shapes.get(part, ())[:1] == shape[:1]]
        if len(named) == 1:
            table = self._shapes[named[0]]
            may_be_columns = shape != table and table[0] in table[1:]
            if not may_be_columns:
                return named[0]
        found = self._tables_by_lengthening.get(path)
        return found if found is not None and self._shapes[found][0] == shape[0] else None

    def parameter_of(self, path: Path, shape: tuple[int, ...] = ()) -> Path | None:
        """Returns the parameter that this leaf is kept for, whether or not it follows its rows."""
        table = self.table_of(path, shape)
        if table is not None:
            return table
        # The optimizer inside `optax.lookahead` sees only the fast weights.
        root = (GetAttrKey("fast"),) if isinstance(self._params, optax.LookaheadParams) else ()
        endings = (root + path[start:] for start in range(len(path) + 1))  # The longest is first.
        return next((ending for ending in endings if ending in self._shapes), None)

    @cached_property
    def _tables_by_lengthening(self) -> dict[Path, Path | None]:
        taken = {length for shape in self._shapes.values() for length in shape}
        tables: dict[int, Path] = {}

        def lengthened(path: Path, x: jax.Array) -> jax.ShapeDtypeStruct:
            shape = np.shape(x)
            if shape:
                length = next(n for n in itertools.count(shape[0]) if n not in taken)
                taken.add(length)
                tables[length], shape = path, (length, *shape[1:])
            return jax.ShapeDtypeStruct(shape, jnp.result_type(x))

        state = jax.eval_shape(self._init, jax.tree.map_with_path(lengthened, self._params))
        return {path: tables.get(len(x)) for path, x in jax.tree.leaves_with_path(state) if x.ndim}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StateProbe:
    """Takes the place of the state of one of our optimizers, to find that optimizer in a chain.

    Optax's wrappers hide what they hold, but they hand each member its state. An optimizer that is
    handed a probe takes no step, and returns `visit(optimizer, grads, state, params)` as updates.
    """

    state: optax.OptState
    visit: Callable[..., optax.Updates] = field(metadata={"static": True})
