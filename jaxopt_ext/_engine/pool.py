"""The primitive that lets a backend take sums of weighted rows without storing the rows.

Its meaning is its first operand, the result as the user's own operations give it. That serves
derivatives, `vmap`, and wherever a backend has nothing better. Elsewhere it is dead code.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._engine import backends, lowering
from jaxopt_ext._engine.bags import Bags

pool_p = Primitive("pool")
pool_p.def_impl(lambda plain, *operands, **params: plain)
pool_p.def_abstract_eval(lambda plain, *operands, **params: plain)


def pool(plain: Array, bags: Bags, axis: int) -> Array:
    """`plain`, which holds the sums of `bags` along `axis`, in the order of its other axes."""
    operands, tree = jax.tree.flatten(bags)
    return pool_p.bind(plain, *operands, tree=tree, axis=axis)


def _lower(
    platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, tree: Any, axis: int
) -> Any:
    target = lowering.target_of(platform, ctx)

    def run(plain: Array, *operands: Array) -> list[Array]:
        result = backends.pool(target, tree.unflatten(operands), plain.dtype)
        if result is None:
            return [plain]
        return [jnp.moveaxis(result.reshape(jnp.moveaxis(plain, axis, -1).shape), -1, axis)]

    return lowering.lower(run, ctx, operands, target.card)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Any]:
    return primals[0], tangents[0]


def _transpose(cotangent: Any, plain: Any, *operands: Any, **params: Any) -> list[Any]:
    return [cotangent, *(None for _ in operands)]


def _batch(operands: Sequence[Array], dims: Sequence[Any], **params: Any) -> tuple[Array, Any]:
    return operands[0], dims[0]


mlir.register_lowering(pool_p, lambda ctx, plain, *operands, **params: [plain])
mlir.register_lowering(pool_p, partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(pool_p, partial(_lower, "cuda"), platform="cuda")
ad.primitive_jvps[pool_p] = _jvp
ad.primitive_transposes[pool_p] = _transpose
batching.primitive_batchers[pool_p] = _batch
