"""A rule, traced on one element and then applied to those of all threads.

Each value keeps the smallest shape that it can. What depends only on scalars and row slots is then
computed once for a thread, and not for each of its elements.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Primitive

from pallas_kernels import operations

_sum_p = Primitive("group_sum")
_sum_p.def_abstract_eval(lambda x: x)
_max_p = Primitive("group_max")
_max_p.def_abstract_eval(lambda x: x)
_look_up_p = Primitive("look_up")
_look_up_p.def_abstract_eval(lambda index, dtype: index.update(dtype=dtype))


class Arguments(NamedTuple):
    values: tuple[Any, ...]
    look_up: Callable[[Array], Array]
    math: Callable[..., Array]  # `Threads.math`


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
    def refusal(self) -> str | None:
        """Why no kernel can be trusted with it, if none can."""
        for var in self._jaxpr.invars:
            if var.aval.dtype.name not in operations.DTYPES:
                return f"it does not take {var.aval.dtype.name}"
        for eqn in self._jaxpr.eqns:
            if not operations.is_tested(eqn):
                given = ", ".join(x.aval.str_short(short_dtypes=True) for x in eqn.invars)
                return f"its formula has {eqn.primitive.name} on ({given})"
        return None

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
        replacements: dict[str, Callable[..., Array]] = operations.REPLACEMENTS | {
            _sum_p.name: lambda x: reduce(Reduction(False, x.dtype), x),
            _max_p.name: lambda x: reduce(Reduction(True, x.dtype), x),
            _look_up_p.name: lambda index, dtype: arguments.look_up(index),
        }

        def read(var: Any) -> Array:
            dtype = var.aval.dtype
            return jnp.asarray(var.val, dtype) if isinstance(var, Literal) else values[var]

        for eqn in eqns:
            name = eqn.primitive.name
            operands = _alike([read(var) for var in eqn.invars])
            (result,) = eqn.outvars
            if name in operations.FROM_LIBRARY:
                values[result] = arguments.math(name, *operations.in_one_shape(*operands))
            else:
                values[result] = replacements.get(name, eqn.primitive.bind)(*operands, **eqn.params)
        return [read(var) for var in wanted]


def _alike(operands: list[Array]) -> list[Array]:
    """In the largest of their shapes. Scalars stay."""
    shape = max((jnp.shape(x) for x in operands), key=len)
    return [jnp.broadcast_to(x, shape) if jnp.ndim(x) else x for x in operands]
