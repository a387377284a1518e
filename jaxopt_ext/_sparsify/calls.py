"""Rules for calls, whose bodies are interpreted in place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._mesh import typed_like
from jaxopt_ext._row_aware import ROW_AWARE
from jaxopt_ext._sparsify import collectives
from jaxopt_ext._sparsify.boundary import leaving
from jaxopt_ext._sparsify.findings import is_library
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import (
    Dense,
    Value,
    Zero,
    is_sparse,
    isolated,
    whole,
)


def call(scope: Scope, *args: Value) -> list[Value]:
    params = scope.eqn.params
    return scope.run(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], args)


def jit(scope: Scope, *args: Value) -> list[Value]:
    params = scope.eqn.params
    if params["name"] in ROW_AWARE:
        return collectives.row_aware(scope, args)
    # A library function was traced once, so the lines inside it are those of its first caller.
    in_library = is_library(params["jaxpr"].jaxpr.debug_info.func_filename or "")
    results = call(replace(scope, in_library=in_library), *args)
    if params["name"] == "clip" and in_library and _clips_around_zero(args):
        clipped: Any = results[0]
        fill = jnp.where(clipped.fill_row() == 0, clipped.fill_row(), jnp.nan)
        return [
            replace(clipped, zero=Zero.OR_NAN, fill=fill, cause=None) if clipped.zero else clipped
        ]
    placed = zip(results, params["out_shardings"], strict=True)
    return [_constrained(x, sharding) for x, sharding in placed]


def _clips_around_zero(args: Sequence[Any]) -> bool:
    """`clip(x, -limit, limit)`, which keeps zeros even if the limit is traced."""
    is_limit = len(args) == 3 and args[2].aval.ndim == 0
    return is_limit and is_sparse(args[0]) and getattr(args[1], "negates", None) is args[2]


def _constrained(x: Value, sharding: Any) -> Value:
    if not isinstance(x, Dense) or not isinstance(sharding, jax.NamedSharding):
        return x
    place = jax.sharding.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    return replace(x, array=place(x.array, sharding))


def checkpoint(scope: Scope, *args: Value) -> list[Value]:
    params = scope.eqn.params
    if not params["differentiated"]:  # It must stay a checkpoint, for a gradient taken later.
        found: list[Value] = []

        def body() -> list[Array]:
            found[:] = call(scope.nested(), *map(isolated, args))
            return [whole(x) for x in found]

        arrays = jax.checkpoint(
            body, prevent_cse=bool(params["prevent_cse"]), policy=params["policy"]
        )()
        return [leaving(scope, array, [x]) for array, x in zip(arrays, found, strict=True)]
    if params["prevent_cse"]:  # As JAX does, or XLA would keep the forward pass after all.
        held = [x for x in args if isinstance(x, Dense) and not (x.table or x.op or x.cause)]
        held = [x for x in held if x.aval.shape]
        arrays = lax.optimization_barrier([x.array for x in held])
        behind = {x: Dense(typed_like(a, x.aval)) for x, a in zip(held, arrays, strict=True)}
        args = tuple(behind.get(x, x) for x in args)  # type: ignore[arg-type]
    return call(scope, *args)
