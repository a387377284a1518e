"""The markers that `jx.lazy` and `jx.per_row` leave for `sparsify`.

Without it, every row counts as listed. Each takes `Operands`, flat, and a `Listing`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.indexing import along_rows
from jaxopt_ext._core.markers import is_on_listed_rows
from jaxopt_ext._core.sharding import vary_alike

# Gives (update, *new state), but where the gradient lists no row, (zeros, *old state).
on_listed_rows_p = Primitive("on_listed_rows")
on_listed_rows_p.multiple_results = True

# Gives, for each element of the gradient, whether its row is listed.
is_listed_p = Primitive("is_listed")

# As the first, but its handler has to call `row_step`. It is never bound.
per_row_p = Primitive("per_row")


class Operands(NamedTuple):
    """Arrays or variables, for one parameter."""

    gradient: Any
    update: Any
    new: Sequence[Any]
    old: Sequence[Any]
    param: Any = None
    # Under `jx.lazy`, the new state that has no rows. Otherwise what `row_step` takes whole.
    shared: Sequence[Any] = ()

    @classmethod
    def of(cls, node: Node) -> "Operands":
        return node.params["listing"].structure.unflatten(node.inputs)


@dataclass(frozen=True)
class Listing:
    structure: Any  # Of the `Operands`.
    # So many axes number the rows of its state. None if all of that is shaped like the gradient.
    row_axes: int | None = None
    # From `shared` and one row each of (gradient, *old, param), to those of (update, *new).
    row_step: Callable[..., Sequence[Array]] | None = None
    is_schedule_free: bool = False
    hides_rows: bool = False  # In state of another shape, as `optax.flatten` does.


def on_listed_rows(operands: Operands, **facts: Any) -> Sequence[Array]:
    if is_on_listed_rows.value:  # The marker around this one does its work.
        return [operands.update, *operands.new]
    flat, structure = jax.tree.flatten(operands)
    return on_listed_rows_p.bind(*flat, listing=Listing(structure, **facts))


def _results(*operands: Any, listing: Listing) -> Sequence[Any]:
    given = listing.structure.unflatten(operands)
    return [given.update, *given.new]


def _everywhere(gradient: Array, *others: Array, listing: Listing) -> Array:
    return jnp.ones_like(gradient, bool)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], listing: Listing) -> Any:
    moving = listing.structure.unflatten(map(ad.instantiate_zeros, tangents))
    listed = is_listed_p.bind(*primals, listing=listing)

    def chosen(here: Array, elsewhere: Array) -> Array:
        if not jnp.issubdtype(here.dtype, jnp.inexact):
            return here
        own = listed
        if listing.row_axes is not None:
            own = along_rows(listed.any(tuple(range(listing.row_axes, listed.ndim))), here)
        return lax.select(*vary_alike((jnp.broadcast_to(own, here.shape), here, elsewhere)))

    moved = map(chosen, [moving.update, *moving.new], [jnp.zeros_like(moving.update), *moving.old])
    return on_listed_rows_p.bind(*primals, listing=listing), list(moved)


def _is_listed_jvp(primals: Sequence[Array], tangents: Sequence[Any], listing: Listing) -> Any:
    listed = is_listed_p.bind(*primals, listing=listing)
    return listed, ad.Zero(jax.typeof(listed).to_tangent_aval())


on_listed_rows_p.def_impl(_results)
on_listed_rows_p.def_abstract_eval(_results)
mlir.register_lowering(on_listed_rows_p, lambda ctx, *args, **params: _results(*args, **params))
ad.primitive_jvps[on_listed_rows_p] = _jvp

is_listed_p.def_impl(_everywhere)
is_listed_p.def_abstract_eval(
    lambda x, *others, listing: x.update(dtype=jnp.dtype(bool), weak_type=False)
)
mlir.register_lowering(is_listed_p, mlir.lower_fun(_everywhere, multiple_results=False))
ad.primitive_jvps[is_listed_p] = _is_listed_jvp


def _batch(
    primitive: Primitive, axis: Any, operands: Sequence[Array], dims: Any, listing: Listing
) -> Any:
    """The batch becomes a stack of tables."""
    dim = None
    if any(own is not None for own in dims):
        pairs = zip(operands, dims, strict=True)
        operands = [batching.bdim_at_front(*x, axis.size, axis.explicit_mesh_axis) for x in pairs]
        row_axes = listing.row_axes and listing.row_axes + 1
        listing, dim = replace(listing, row_axes=row_axes, row_step=None), 0
    results = primitive.bind(*operands, listing=listing)
    return results, [dim] * len(results) if primitive.multiple_results else dim


for _primitive in (on_listed_rows_p, is_listed_p):
    batching.fancy_primitive_batchers[_primitive] = partial(_batch, _primitive)
