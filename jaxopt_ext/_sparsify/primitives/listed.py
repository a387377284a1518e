"""The markers that `jx.lazy` leaves for `sparsify`. Without it, every row counts as listed.

Both take (gradient, update, *new state, *old state).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core.sharding import vary_alike

# Gives (update, *new state), but where the gradient lists no row, (zeros, *old state).
on_listed_rows_p = Primitive("on_listed_rows")
on_listed_rows_p.multiple_results = True

# Gives, for each element of the gradient, whether its row is listed.
is_listed_p = Primitive("is_listed")


def _results(*operands: Any) -> Sequence[Any]:
    return operands[1 : len(operands) // 2 + 1]


def _everywhere(gradient: Array, *others: Array) -> Array:
    return jnp.ones_like(gradient, bool)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    update, *state = map(ad.instantiate_zeros, tangents[1:])
    new, old = state[: len(state) // 2], state[len(state) // 2 :]
    listed = is_listed_p.bind(*primals)

    def chosen(here: Array, elsewhere: Array) -> Array:
        is_float = jnp.issubdtype(here.dtype, jnp.inexact)
        return lax.select(*vary_alike((listed, here, elsewhere))) if is_float else here

    moved = map(chosen, [update, *new], [jnp.zeros_like(update), *old])
    return on_listed_rows_p.bind(*primals), list(moved)


def _is_listed_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    listed = is_listed_p.bind(*primals)
    return listed, ad.Zero(jax.typeof(listed).to_tangent_aval())


on_listed_rows_p.def_impl(_results)
on_listed_rows_p.def_abstract_eval(_results)
mlir.register_lowering(on_listed_rows_p, lambda ctx, *operands: _results(*operands))
ad.primitive_jvps[on_listed_rows_p] = _jvp

is_listed_p.def_impl(_everywhere)
is_listed_p.def_abstract_eval(lambda x, *others: x.update(dtype=jnp.dtype(bool), weak_type=False))
mlir.register_lowering(is_listed_p, mlir.lower_fun(_everywhere, multiple_results=False))
ad.primitive_jvps[is_listed_p] = _is_listed_jvp


def _batch(primitive: Primitive, axis: Any, operands: Sequence[Array], dims: Sequence[Any]) -> Any:
    """The batch becomes a stack of tables."""
    if all(dim is None for dim in dims):
        results, dim = primitive.bind(*operands), None
    else:
        pairs = zip(operands, dims, strict=True)
        stacks = (batching.bdim_at_front(*x, axis.size, axis.explicit_mesh_axis) for x in pairs)
        results, dim = primitive.bind(*stacks), 0
    return results, [dim] * len(results) if primitive.multiple_results else dim


for _primitive in (on_listed_rows_p, is_listed_p):
    batching.fancy_primitive_batchers[_primitive] = partial(_batch, _primitive)
