"""Primitives that offer a backend another way to a result.

The meaning of one is its first operand, the result as ordinary operations give it. That serves
derivatives, `vmap`, and wherever a backend has nothing better. Elsewhere it is dead code.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core.markers import Shortcut
from jaxopt_ext._kernels import lowering


def shortcut(name: str, run: Callable[..., Array | None]) -> Primitive:
    """`run(target, *operands, **params)` gives the result on a CPU or a GPU, or else None."""

    def lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        target = lowering.target_of(platform, ctx)

        def result(plain: Array, *others: Array) -> list[Array]:
            found = run(target, plain, *others, **params)
            return [plain if found is None else found]

        return lowering.lower(result, ctx, operands, target.card)

    primitive = Shortcut(name)
    primitive.def_impl(_plain)
    primitive.def_abstract_eval(_plain)
    mlir.register_lowering(primitive, lambda ctx, plain, *others, **params: [plain])
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, partial(lower, platform), platform=platform)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
    return primitive


def _plain(plain: Any, *others: Any, **params: Any) -> Any:
    return plain


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Any]:
    return primals[0], tangents[0]


def _transpose(cotangent: Any, plain: Any, *others: Any, **params: Any) -> list[Any]:
    return [cotangent, *(None for _ in others)]


def _batch(operands: Sequence[Array], dims: Sequence[Any], **params: Any) -> tuple[Array, Any]:
    return operands[0], dims[0]
