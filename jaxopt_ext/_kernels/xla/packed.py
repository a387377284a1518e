"""A row-sparse gradient read as a dense one, without building it: for `lazy=False`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxopt_ext._core import indexing, jaxprs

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
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(jax.eval_shape(grad.unpack))
    inputs: list[Array | Packed] = [grad]
    results = jaxprs.evaluate(jaxpr, inputs, _apply)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_unpacked, results))


def _apply(eqn: JaxprEqn, operands: list[Array | Packed]) -> list[Array | Packed]:
    packed = [x for x in operands if isinstance(x, Packed)]
    has_other_arrays = any(jnp.ndim(x) for x in operands if not isinstance(x, Packed))
    if eqn.primitive.name not in _ELEMENTWISE or not packed or has_other_arrays:
        return jaxprs.bind(eqn.primitive, list(map(_unpacked, operands)), eqn.params)
    rows = [x.rows if isinstance(x, Packed) else x for x in operands]
    return [packed[0]._replace(rows=x) for x in jaxprs.bind(eqn.primitive, rows, eqn.params)]


def _unpacked(x: Array | Packed) -> Array:
    return x.unpack() if isinstance(x, Packed) else x
