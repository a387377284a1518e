"""The markers that `jx.lazy` and `jx.per_row` leave on the results for each parameter.

A row is *listed* if the gradient, held as rows, has its id. Only the rewrite knows which rows those
are. Without it the gradient is dense, every row is listed, and a marker passes its results through.
Each marker takes its `Operands`, flattened, and a `Listing` as its parameter.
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
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._rules.traced import is_on_listed_rows

# Gives (update, *new state) in the listed rows, and (zeros, *old state) in all others.
on_listed_rows_p = Primitive("on_listed_rows")
on_listed_rows_p.multiple_results = True

# Gives, for each element of the gradient, whether its row is listed. Derivatives need it.
is_listed_p = Primitive("is_listed")

# Like `on_listed_rows_p`, but it is not given the results, and its handler calls `row_step` for
# them. Only the rewrite makes such a node, and it is never bound.
per_row_p = Primitive("per_row")


class Operands(NamedTuple):
    """A marker's operands: arrays while tracing, and variables in a graph."""

    gradient: Any
    update: Any
    new: Sequence[Any]  # The slots: the arrays of the state that have an entry for each row.
    old: Sequence[Any]
    param: Any = None
    # Under `jx.lazy`, the rest of the new state. Under `jx.per_row`, what `row_step` closes over.
    shared: Sequence[Any] = ()

    @classmethod
    def of(cls, node: Node) -> "Operands":
        return node.params["listing"].structure.unflatten(node.inputs)


@dataclass(frozen=True)
class Listing:
    structure: PyTreeDef  # That of the `Operands`.
    # How many leading axes number the rows of the slots. None if all are shaped like the gradient.
    row_axes: int | None = None
    # Takes `shared` and one row each of (gradient, old, param) to that row of (update, *new).
    row_step: Callable[..., Sequence[Array]] | None = None
    is_schedule_free: bool = False
    hides_rows: bool = False  # The state holds the rows in another shape, as in `optax.flatten`.


def on_listed_rows(operands: Operands, **facts: Any) -> Sequence[Array]:
    if is_on_listed_rows.value:  # In nested wrappers, the outermost leaves the marker.
        return [operands.update, *operands.new]
    flat, structure = jax.tree.flatten(operands)
    return on_listed_rows_p.bind(*flat, listing=Listing(structure, **facts))


def _results(*operands: Any, listing: Listing) -> Sequence[Any]:
    given = listing.structure.unflatten(operands)
    return [given.update, *given.new]


def _everywhere(gradient: Array, *others: Array, listing: Listing) -> Array:
    return jnp.ones_like(gradient, bool)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], listing: Listing) -> tuple:
    """Chooses between the new and the old tangents in the same rows as for the values."""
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


def _is_listed_jvp(primals: Sequence[Array], tangents: Sequence[Array], listing: Listing) -> tuple:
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
    primitive: Primitive,
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    listing: Listing,
) -> tuple:
    """Treats the batch as a stack of tables, whose first axis also numbers rows."""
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
