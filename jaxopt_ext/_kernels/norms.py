"""The primitive that lets a backend take the norms of gradients without storing their rows.

It is a `shortcut` with several results: its first operands are its meaning.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core.markers import Shortcut
from jaxopt_ext._kernels import backends, lowering
from jaxopt_ext._kernels.bags import Bags

norms_p = Shortcut("squared_norms")  # Its parameter `trees` has the structure of each one's bags.
norms_p.multiple_results = True


def squared_norm(plain: Array, bags: Bags) -> Array:
    """`plain`, which is the sum of the squares of all that `bags` hold."""
    operands, tree = jax.tree.flatten(bags)
    return norms_p.bind(plain, *operands, trees=(tree,))[0]


def joined(eqns: Sequence[JaxprEqn]) -> JaxprEqn:
    """One equation for several that do not depend on each other."""
    plains = [x for eqn in eqns for x in eqn.invars[: len(eqn.outvars)]]
    operands = [x for eqn in eqns for x in eqn.invars[len(eqn.outvars) :]]
    trees = tuple(tree for eqn in eqns for tree in eqn.params["trees"])
    results = [x for eqn in eqns for x in eqn.outvars]
    return eqns[0].replace(invars=plains + operands, outvars=results, params={"trees": trees})


def _plains(*operands: Any, trees: Sequence[Any]) -> list[Any]:
    return list(operands[: len(trees)])


def _lower(
    platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, trees: Sequence[Any]
) -> Any:
    target = lowering.target_of(platform, ctx)

    def run(*operands: Array) -> list[Array]:
        plains = _plains(*operands, trees=trees)
        bags = jax.tree.unflatten(jax.tree_util.treedef_tuple(trees), operands[len(trees) :])
        norms = backends.squared_norms(target, bags, [x.dtype for x in plains])
        return [plain if x is None else x for x, plain in zip(norms, plains, strict=True)]

    return lowering.lower(run, ctx, operands, target.card)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, trees: Sequence[Any]) -> Any:
    return _plains(*primals, trees=trees), _plains(*tangents, trees=trees)


def _batch(operands: Sequence[Array], dims: Sequence[Any], *, trees: Sequence[Any]) -> Any:
    return _plains(*operands, trees=trees), _plains(*dims, trees=trees)


norms_p.def_impl(_plains)
norms_p.def_abstract_eval(_plains)
mlir.register_lowering(norms_p, lambda ctx, *operands, trees: _plains(*operands, trees=trees))
mlir.register_lowering(norms_p, partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(norms_p, partial(_lower, "cuda"), platform="cuda")
ad.primitive_jvps[norms_p] = _jvp
batching.primitive_batchers[norms_p] = _batch
