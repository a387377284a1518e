"""A rule, traced on one element and then applied to those of all threads.

Each value keeps the smallest shape that it can. What depends only on scalars and row slots is then
computed once for a thread, and not for each of its elements.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Primitive

_sum_p = Primitive("group_sum")
_sum_p.def_abstract_eval(lambda x: x)
_max_p = Primitive("group_max")
_max_p.def_abstract_eval(lambda x: x)
_look_up_p = Primitive("look_up")
_look_up_p.def_abstract_eval(lambda index, dtype: index.update(dtype=dtype))


class Arguments(NamedTuple):
    values: tuple[Any, ...]
    look_up: Callable[[Array], Array]


class Reduction(NamedTuple):
    """A sum or a maximum over a group."""

    is_max: bool
    dtype: jnp.dtype


Reduce = Callable[[Reduction, Array], Array]


class Elementwise:
    def __init__(self, fn: Callable[..., Any], values: tuple[Any, ...], table: Any) -> None:
        """`fn` takes `values`, a group's sum and maximum, and a lookup in `table`.

        Only dtypes matter.
        """

        def look_up(index: Array) -> Array:
            return _look_up_p.bind(index, dtype=table.dtype)

        def on_one_element(*given: Any) -> Any:
            return fn(*given, _sum_p.bind, _max_p.bind, look_up)

        scalars = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), values)
        with jax.disable_jit():  # `jnp` would hide operations in calls.
            traced, results = jax.make_jaxpr(on_one_element, return_shape=True)(*scalars)
        self._jaxpr: Any = traced.jaxpr
        self._consts = traced.consts
        self._structure = jax.tree.structure(results)
        self._reducing = [
            i for i, eqn in enumerate(self._jaxpr.eqns) if eqn.primitive in (_sum_p, _max_p)
        ]

    @property
    def reductions(self) -> list[Reduction]:
        eqns = (self._jaxpr.eqns[i] for i in self._reducing)
        return [Reduction(x.primitive is _max_p, x.outvars[0].aval.dtype) for x in eqns]

    def __call__(self, arguments: Arguments, reduce: Reduce) -> Any:
        results = self._evaluate(self._jaxpr.eqns, self._jaxpr.outvars, arguments, reduce)
        return jax.tree.unflatten(self._structure, results)

    def terms(self, index: int, arguments: Arguments, reduce: Reduce) -> Array:
        """Of the reduction of that number. `reduce` is asked only for those before it."""
        eqns, end = self._jaxpr.eqns, self._reducing[index]
        return self._evaluate(eqns[:end], eqns[end].invars, arguments, reduce)[0]

    def _evaluate(
        self,
        eqns: Sequence[JaxprEqn],
        wanted: Sequence[Any],
        arguments: Arguments,
        reduce: Reduce,
    ) -> list[Array]:
        values = dict(zip(self._jaxpr.constvars, self._consts, strict=True))
        values.update(zip(self._jaxpr.invars, jax.tree.leaves(arguments.values), strict=True))
        replacements: dict[Primitive, Callable[..., Array]] = _REPLACEMENTS | {
            _sum_p: lambda x: reduce(Reduction(False, x.dtype), x),
            _max_p: lambda x: reduce(Reduction(True, x.dtype), x),
            _look_up_p: lambda index, dtype: arguments.look_up(index),
        }

        def read(var: Any) -> Array:
            dtype = var.aval.dtype
            return jnp.asarray(var.val, dtype) if isinstance(var, Literal) else values[var]

        for eqn in eqns:
            operation = replacements.get(eqn.primitive, eqn.primitive.bind)
            operands = _alike([read(var) for var in eqn.invars])
            (result,) = eqn.outvars
            values[result] = operation(*operands, **eqn.params)
        return [read(var) for var in wanted]


def _alike(operands: list[Array]) -> list[Array]:
    """In the largest of their shapes. Scalars stay."""
    shape = max((jnp.shape(x) for x in operands), key=len)
    return [jnp.broadcast_to(x, shape) if jnp.ndim(x) else x for x in operands]


def _select(*operands: Array) -> Array:
    shape = max((jnp.shape(x) for x in operands), key=len)
    return lax.select_n(*(jnp.broadcast_to(x, shape) for x in operands))


def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    if x.dtype == jnp.bool_:
        return _select(x, jnp.zeros((), new_dtype), jnp.ones((), new_dtype))
    return lax.convert_element_type(x, new_dtype)


# What Mosaic GPU lacks or has wrong, and what a trace on scalars has tied to their shape.
_REPLACEMENTS: dict[Primitive, Callable[..., Array]] = {
    lax.broadcast_in_dim_p: lambda x, **_: x,
    lax.convert_element_type_p: _convert,
    lax.not_p: lambda x: x ^ jnp.array(-1).astype(x.dtype),
    lax.select_n_p: _select,
    lax.stop_gradient_p: lambda x: x,
}
