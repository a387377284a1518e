"""Primitives that offer a backend another way to some results.

The first operands of one are those results as ordinary operations give them. That serves
derivatives, `vmap`, and wherever a backend has nothing better. Elsewhere they are dead code.
The other operands are an offer for each result: a tree, with its structure in `trees`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core.markers import Shortcut
from jaxopt_ext._kernels import lowering
from jaxopt_ext._kernels.leaf import Target

T = TypeVar("T")

# From the target, the plain results and their offers, to each result. None keeps the plain one.
Run = Callable[..., Sequence[Array | None]]


def offer(primitive: Shortcut, plain: Array, tree: Any, **params: Any) -> Array:
    operands, structure = jax.tree.flatten(tree)
    return primitive.bind(plain, *operands, trees=(structure,), **params)[0]


def one_by_one(run: Callable[..., Array | None]) -> Run:
    """From `run(target, plain, offer, **params)`."""

    def run_all(target: Target, plains: list[Array], offers: Any, **params: Any) -> list[Any]:
        return list(map(partial(run, target, **params), plains, offers))

    return run_all


def shortcut(name: str, run: Run) -> Shortcut:
    """`run` is tried on a CPU and on a GPU."""
    primitive = Shortcut(name)
    primitive.multiple_results = True
    primitive.def_impl(_plains)
    primitive.def_abstract_eval(_plains)
    mlir.register_lowering(primitive, lambda ctx, *operands, **params: _plains(*operands, **params))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, partial(_lower, run, platform), platform=platform)
    ad.primitive_jvps[primitive] = _on_pairs
    batching.primitive_batchers[primitive] = _on_pairs
    ad.primitive_transposes[primitive] = _transpose
    return primitive


def _lower(
    run: Run,
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    trees: Sequence[Any],
    **params: Any,
) -> Any:
    target = lowering.target_of(platform, ctx)

    def results(*arrays: Array) -> list[Array]:
        plains = _plains(*arrays, trees=trees)
        offers = jax.tree.unflatten(jax.tree_util.treedef_tuple(trees), arrays[len(trees) :])
        found = run(target, plains, offers, **params)
        return [plain if x is None else x for x, plain in zip(found, plains, strict=True)]

    return lowering.lower(results, ctx, operands, target.card)


def _plains(*operands: T, trees: Sequence[Any], **params: Any) -> list[T]:
    return list(operands[: len(trees)])


def _on_pairs(operands: Sequence[Array], others: Sequence[T], **params: Any) -> Any:
    """`others` are their tangents, or their batch axes."""
    return _plains(*operands, **params), _plains(*others, **params)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    return [*cotangents, *[None] * (len(operands) - len(cotangents))]
