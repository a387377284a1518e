"""A row-sparse gradient read as a dense one, without building it: for `lazy=False`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jaxopt_ext._core import indexing

_ELEMENTWISE = ("convert_element_type", "integer_pow", "max", "min", "mul")


class Packed(NamedTuple):
    """The dense array `rows[slot_of_row]`. Unlisted rows share the last slot."""

    rows: Array
    slot_of_row: Array

    def unpack(self) -> Array:
        return indexing.take(self.rows, self.slot_of_row)


def pack(ids: Array, rows: Array, num_rows: int) -> Packed:
    """From merged ids and their rows."""
    spare = ids.size
    rows = jnp.concatenate([rows, jnp.zeros((1, *rows.shape[1:]), rows.dtype)])
    slots = jnp.arange(spare, dtype=jnp.int32)
    return Packed(rows, indexing.put(jnp.full(num_rows, spare, jnp.int32), ids, slots))


def call_on_packed(fn: Callable[[Array], Any], grad: Packed) -> Any:
    """`fn(grad.unpack())`, with what depends only on the gradient computed before unpacking.

    XLA stores a gather that has two users, as Adam's two moments would be. This gives each its
    own gather, of `g` and of `g**2`, and XLA fuses both.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(jax.eval_shape(grad.unpack))
    jaxpr = traced.jaxpr
    env: dict[Any, Any] = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    env[jaxpr.invars[0]] = grad
    read = lambda var: var.val if isinstance(var, Literal) else env[var]
    dense = lambda x: x.unpack() if isinstance(x, Packed) else x
    for eqn in jaxpr.eqns:
        args = [read(var) for var in eqn.invars]
        arrays = [
            x for x, var in zip(args, eqn.invars, strict=True) if getattr(var.aval, "ndim", 0)
        ]
        if (
            eqn.primitive.name in _ELEMENTWISE
            and arrays
            and all(isinstance(x, Packed) for x in arrays)
        ):
            rows = [x.rows if isinstance(x, Packed) else x for x in args]
            out = grad._replace(rows=eqn.primitive.bind(*rows, **eqn.params))
        else:
            out = eqn.primitive.bind(*map(dense, args), **eqn.params)
        env.update(zip(eqn.outvars, out if eqn.primitive.multiple_results else [out], strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), [dense(read(v)) for v in jaxpr.outvars])
