"""Carries the mutation and the sharing of Flax NNX arguments through tracing."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxopt_ext._core.trees import Path


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _take_nodes(tree: Any) -> tuple[dict[str, Any], Any]:
    """The NNX objects in `tree` by their paths, and `tree` with a note of the path for each."""
    nodes = {}

    def take(path: Path, x: Any) -> Any:
        if not _is_node(x):
            return x
        name = str(getattr(path[0], "key", "")) + jax.tree_util.keystr(path[1:])
        nodes[name] = x
        return _Place(name)

    return nodes, jax.tree.map_with_path(take, tree, is_leaf=_is_node)


def _put_nodes(nodes: dict[str, Any], tree: Any) -> Any:
    return jax.tree.map(lambda x: nodes[x.name] if isinstance(x, _Place) else x, tree)


class _Place:
    def __init__(self, name: str) -> None:
        self.name = name


def _snapshot(node: Any) -> tuple[Any, list[Any]]:
    definition, state = nnx.split(node)
    leaves, structure = jax.tree.flatten(state)
    return (definition, structure), leaves


def _differs(snapshot: tuple[Any, list[Any]], node: Any) -> bool:
    form, leaves = _snapshot(node)
    return form != snapshot[0] or any(map(operator.is_not, leaves, snapshot[1]))


def carry_mutation(call: Callable[..., Any], fn: Callable[[Any], Any], arguments: Any) -> Any:
    """`call(fn, arguments)`, where `call` hands `fn` copies and so would lose what it mutates."""
    nodes, others = _take_nodes(arguments)
    if not nodes:
        return call(fn, arguments)
    tag = object()

    def pure(given: dict[str, Any]) -> Any:
        with nnx.merge_context(tag, True) as context:
            copies = context.merge(definition, given.pop(""))
        before = {name: _snapshot(node) for name, node in copies.items()}
        made, result = _take_nodes({"result": fn(_put_nodes(copies, given))})
        # One that is only read may belong to an outer trace, where writing back is an error.
        mutated = {name: node for name, node in copies.items() if _differs(before[name], node)}
        with nnx.split_context(tag) as context:
            changed, state = context.split((mutated, made))
        return result, state, _Static(changed)

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            definition, state = context.split(nodes)
        result, state, changed = call(pure, others | {"": state})
        with nnx.merge_context(tag, False) as context:
            _, made = context.merge(changed.value, state)
    return _put_nodes(made, result)["result"]


class _Static:
    def __init__(self, value: Any) -> None:
        self.value = value
