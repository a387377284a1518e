"""Runs `find` and `insert` of `slots.py` in C where that is possible, and as written elsewhere.

Where a program will run is known only when it is lowered, so each of the two is a primitive.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._kernels import cpu, lowering
from jaxopt_ext._vocabulary import slots
from jaxopt_ext._vocabulary.slots import Placed, Query, Slots

_SOURCE = '#include "vocabulary.h"\n'
_SLOTS, _QUERY = len(Slots._fields), len(Query._fields)  # Their arrays are the first operands.


def find(held: Slots, query: Query) -> Array:
    return _find_p.bind(*vary_alike([*held, *query]))[0]


def insert(held: Slots, query: Query, rows: Array, is_new: Array, now: Array) -> Placed:
    results = _insert_p.bind(*vary_alike([*held, *query, rows, is_new, now]))
    return Placed(Slots(*results[:_SLOTS]), *results[_SLOTS:])


def _grouped(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the slots, the query, and then any other operands."""
    end = _SLOTS + _QUERY
    return Slots(*operands[:_SLOTS]), Query(*operands[_SLOTS:end]), *operands[end:]


def _type_of_rows(held: Slots, query: Any) -> ShapedArray:
    return query.tags.update(dtype=np.dtype(jnp.int32))


def _type_of_placed(held: Slots, query: Query, rows: Any, is_new: Any, now: Any) -> Placed:
    return Placed(held, rows, rows, now)


def _primitive(definition: Callable[..., Any], type_of: Callable[..., Any]) -> Primitive:
    def flat(function: Callable[..., Any], *operands: Any) -> list[Any]:
        return jax.tree.leaves(function(*_grouped(operands)))

    as_written, types = partial(flat, definition), partial(flat, type_of)

    def in_c(target_name: str, *operands: Array) -> list[Array]:
        held, query, *others = _grouped(operands)
        results = [
            jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types(*map(jax.typeof, operands))
        ]
        aliases = {i: i for i in range(_SLOTS)} if others else {}
        sizes = np.array([len(held.keys), len(query.keys)], np.int64)
        call = jax.ffi.ffi_call(target_name, results, input_output_aliases=aliases)
        return list(call(*operands, sizes=sizes))

    def lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: object) -> Any:
        target = lowering.target_of("cpu", ctx)
        name = None if target.partitioned or target.exported else cpu.target_name(_SOURCE)
        return lowering.lower(partial(in_c, name) if name else as_written, ctx, operands)

    def batched(operands: list[Array], axes: Sequence[int | None]) -> tuple[list[Array], list[int]]:
        results = jax.vmap(as_written, tuple(axes))(*operands)
        return results, [0] * len(results)

    primitive = Primitive(f"vocabulary_{definition.__name__}")
    primitive.multiple_results = True
    primitive.def_impl(as_written)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, lambda ctx, *xs: lowering.lower(as_written, ctx, xs))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    batching.primitive_batchers[primitive] = batched
    return primitive


_find_p = _primitive(slots.find, _type_of_rows)
_insert_p = _primitive(slots.insert, _type_of_placed)
