"""Carries the mutation and the sharing of Flax NNX arguments through tracing."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from jaxopt_ext._core.trees import NNX_STATE, PyTree, PyTreeDef

_TAG = "jaxopt_ext"


def is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def is_node_or_state(x: Any) -> bool:
    """As an `is_leaf`, it leaves the variables of a `State` alone: mere values, as to `jax.jit`."""
    return is_node(x) or isinstance(x, nnx.State)


@jax.tree_util.register_pytree_with_keys_class
@dataclass
class _Split:
    """In the place of an NNX object."""

    state: Any
    definition: Any
    is_donated: bool = False

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, bool]]:
        return [(NNX_STATE, self.state)], (self.definition, self.is_donated)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, bool], children: Any) -> "_Split":
        (state,) = children
        return cls(state, *static)


@dataclass(frozen=True)
class _Number:
    """A leaf that stands for one of a list, which so is neither traced nor copied."""

    value: int


def carry_mutation(
    call: Callable[[Any, Any], Any],
    args: Any,
    kwargs: Any,
    is_donated: Callable[[int | str], bool] = lambda argument: False,
    is_leaf: Callable[[Any], bool] = is_node,
) -> Any:
    """`call(args, kwargs)` is given the objects split, and has to run a `pure` function on them."""
    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as splitting:

            def split(name: int | str, argument: PyTree) -> PyTree:
                def split_node(x: Any) -> Any:
                    if not is_node(x):
                        return x
                    definition, state = splitting.split(x)
                    return _Split(state, definition, is_donated(name))

                return jax.tree.map(split_node, argument, is_leaf=is_leaf)

            args = tuple(split(*x) for x in enumerate(args))
            kwargs = {name: split(name, kwargs[name]) for name in sorted(kwargs)}
        result, changed = call(args, kwargs)
        state = _put_back(_kept_arrays((args, kwargs)), changed.state)
        with nnx.merge_context(_TAG, False) as merging:
            _, made = merging.merge(changed.definition, state)
    return _put_back(made, result)


def pure(fn: Callable[..., Any], is_leaf: Callable[[Any], bool] = is_node) -> Callable[..., Any]:
    """It takes split objects, and gives the result of `fn` and the objects that have changed."""

    @functools.wraps(fn, updated=())
    def on_split_objects(*args: Any, **kwargs: Any) -> tuple[Any, _Split]:
        structure: PyTreeDef
        leaves, structure = jax.tree.flatten((args, kwargs), _is_split)
        with nnx.merge_context(_TAG, True) as context:
            given = [context.merge(x.definition, x.state) if _is_split(x) else x for x in leaves]
        nodes = [
            (x, node, _snapshot(node))
            for x, node in zip(leaves, given, strict=True)
            if _is_split(x)
        ]
        own_args, own_kwargs = structure.unflatten(given)
        made: list[Any] = []

        def take(x: Any) -> Any:
            if not is_node(x):
                return x
            made.append(x)
            return _Number(len(made) - 1)

        result = jax.tree.map(take, fn(*own_args, **own_kwargs), is_leaf=is_leaf)
        # One that is only read may belong to an outer trace, where writing back is an error.
        changed = [node for x, node, before in nodes if x.is_donated or _differs(before, node)]
        with nnx.split_context(_TAG) as context:
            definition, state = context.split((changed, made))
        kept = {id(x): _Number(i) for i, x in enumerate(_kept_arrays((args, kwargs)))}
        return result, _Split(jax.tree.map(lambda x: kept.get(id(x), x), state), definition)

    return on_split_objects


def _is_split(x: Any) -> bool:
    return isinstance(x, _Split)


def _kept_arrays(arguments: PyTree) -> list[Any]:
    """Those of the objects that are not donated. The ones that do not change need not return."""
    objects = filter(_is_split, jax.tree.leaves(arguments, _is_split))
    return jax.tree.leaves([x for x in objects if not x.is_donated])


def _put_back(values: list[Any], tree: PyTree) -> PyTree:
    if not values:
        return tree
    return jax.tree.map(lambda x: values[x.value] if isinstance(x, _Number) else x, tree)


def _snapshot(node: Any) -> tuple[Any, list[Any]]:
    definition, state = nnx.split(node)
    leaves, structure = jax.tree.flatten(state)
    return (definition, structure), leaves


def _differs(snapshot: tuple[Any, list[Any]], node: Any) -> bool:
    form, leaves = _snapshot(node)
    return form != snapshot[0] or any(map(operator.is_not, leaves, snapshot[1]))
