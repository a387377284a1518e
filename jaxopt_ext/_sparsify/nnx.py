"""Lets a traced function take and mutate objects of Flax NNX, as `nnx.jit` does.

Outside the trace, `carry_mutation` splits each object into its arrays and its definition. Inside,
`pure` rebuilds the objects, calls the function, and returns the ones that changed. `carry_mutation`
then writes those changes to the user's own objects.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax
from flax import nnx

from jaxopt_ext._core.trees import NNX_STATE, PyTree, PyTreeDef

_TAG = "jaxopt_ext"


def is_node(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def is_node_or_state(x: object) -> bool:
    """An `is_leaf` that stops at a `State`, whose variables `jax.jit` treats as plain values."""
    return is_node(x) or isinstance(x, nnx.State)


@jax.tree_util.register_pytree_with_keys_class
@dataclass
class _Split:
    """An NNX object as a pytree, in which its arrays are the leaves."""

    state: PyTree
    definition: nnx.GraphDef
    is_donated: bool = False

    def tree_flatten_with_keys(
        self,
    ) -> tuple[list[tuple[object, PyTree]], tuple[nnx.GraphDef, bool]]:
        return [(NNX_STATE, self.state)], (self.definition, self.is_donated)

    @classmethod
    def tree_unflatten(cls, static: tuple[nnx.GraphDef, bool], children: PyTree) -> "_Split":
        (state,) = children
        return cls(state, *static)


@dataclass(frozen=True)
class _Placeholder:
    """A leaf that gives the index of a value in some list, so that the value is not traced."""

    index: int


def carry_mutation(
    call: Callable[[PyTree, PyTree], PyTree],
    args: PyTree,
    kwargs: PyTree,
    is_donated: Callable[[int | str], bool] = lambda argument: False,
    is_leaf: Callable[[object], bool] = is_node,
) -> PyTree:
    """Calls `call(args, kwargs)` with the objects split. It must run a `pure` function on them."""
    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as splitting:

            def split(name: int | str, argument: PyTree) -> PyTree:
                def split_node(x: object) -> object:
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


def pure(
    fn: Callable[..., PyTree], is_leaf: Callable[[object], bool] = is_node
) -> Callable[..., PyTree]:
    """Wraps `fn` to take split objects, and to return its result and the objects that changed."""

    @functools.wraps(fn, updated=())
    def on_split_objects(*args: object, **kwargs: object) -> tuple[PyTree, _Split]:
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
        made: list[object] = []

        def take(x: object) -> object:
            if not is_node(x):
                return x
            made.append(x)
            return _Placeholder(len(made) - 1)

        result = jax.tree.map(take, fn(*own_args, **own_kwargs), is_leaf=is_leaf)
        # An object that is only read may belong to an outer trace, where writing it is an error.
        changed = [node for x, node, before in nodes if x.is_donated or _differs(before, node)]
        with nnx.split_context(_TAG) as context:
            definition, state = context.split((changed, made))
        kept = {id(x): _Placeholder(i) for i, x in enumerate(_kept_arrays((args, kwargs)))}
        return result, _Split(jax.tree.map(lambda x: kept.get(id(x), x), state), definition)

    return on_split_objects


def _is_split(x: object) -> bool:
    return isinstance(x, _Split)


def _kept_arrays(arguments: PyTree) -> list[object]:
    """Returns the arrays of the objects that are not donated. Unchanged ones need no copy back."""
    objects = filter(_is_split, jax.tree.leaves(arguments, _is_split))
    return jax.tree.leaves([x for x in objects if not x.is_donated])


def _put_back(values: list[object], tree: PyTree) -> PyTree:
    if not values:
        return tree
    return jax.tree.map(lambda x: values[x.index] if isinstance(x, _Placeholder) else x, tree)


def _snapshot(node: object) -> tuple[object, list[object]]:
    definition, state = nnx.split(node)
    leaves, structure = jax.tree.flatten(state)
    return (definition, structure), leaves


def _differs(snapshot: tuple[object, list[object]], node: object) -> bool:
    form, leaves = _snapshot(node)
    return form != snapshot[0] or any(map(operator.is_not, leaves, snapshot[1]))
