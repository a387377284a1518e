"""Finding one's way in the trees of parameters and states."""

from collections.abc import Callable, Container, Iterable
from typing import Any, Protocol, TypeVar

import jax

T = TypeVar("T")

PyTree = Any  # Containers that JAX can flatten, with any leaves.
Path = tuple[Any, ...]

# In a path, it stands between an object of Flax NNX and the state that was split from it.
NNX_STATE = jax.tree_util.GetAttrKey("<state>")


class PyTreeDef(Protocol):
    """The structure of a tree. Type checkers cannot see into JAX's own class."""

    num_leaves: int

    def unflatten(self, leaves: Iterable[Any]) -> Any: ...

    def flatten_up_to(self, tree: PyTree) -> list[Any]: ...

    def children(self) -> list["PyTreeDef"]: ...


def names_of(path: Path) -> tuple[str, ...]:
    """The same for an attribute, an index and a key, as which a checkpoint restores them all."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def is_nnx_variable(x: Any) -> bool:
    return hasattr(type(x), "get_metadata")  # Flax is optional.


def nodes_of_type(tree: PyTree, kind: type[T]) -> list[T]:
    """Each named tuple of that kind, also inside another."""
    outer: list[Any] = jax.tree.leaves(tree, lambda x: isinstance(x, kind))
    outer = [x for x in outer if isinstance(x, kind)]
    return [x for node in outer for x in (node, *nodes_of_type(tuple(node), kind))]


def map_nodes(fn: Callable[[T, T], T], kind: type[T], tree: PyTree, other: Any) -> Any:
    """`tree` with `fn(node, other's)` for each named tuple of that kind, the inner ones first."""

    def visit(node: Any, others: Any) -> Any:
        if not isinstance(node, kind):
            return node
        fields = map_nodes(fn, kind, tuple(node), tuple(others))  # type: ignore[arg-type]
        return fn(kind(*fields), others)

    return jax.tree.map(visit, tree, other, is_leaf=lambda x: isinstance(x, kind))


def owner(path: Path, parameters: Container[Path]) -> Path | None:
    """The parameter that a leaf of a state is for. It holds trees like theirs: paths end alike."""
    return next((path[i:] for i in range(len(path) + 1) if path[i:] in parameters), None)


def spread(prefix: Any, tree: PyTree, name: str) -> list[Any]:
    """For each leaf of `tree`, the entry of `prefix` that stands above it, which may be None."""
    structure: PyTreeDef
    entries, structure = jax.tree.flatten(prefix, lambda x: x is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{name} must be a prefix of params. {error}") from error
    pairs = zip(entries, subtrees, strict=True)
    return [entry for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]


def called_if_function(given: Any, params: Any) -> Any:
    """A tree, or a function from the parameters to one. A model of flags is callable too."""
    is_function = callable(given) and all(map(callable, jax.tree.leaves(given)))
    return given(params) if is_function else given
