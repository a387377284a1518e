"""Runs a rule with those operations replaced that a backend lacks, or has wrong."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import Literal, Primitive


def call_replacing(
    fn: Callable[[], Any], replacements: Mapping[Primitive, Callable[..., Any]]
) -> Any:
    """`fn()`, with each of those primitives done by its function of operands and parameters."""
    with jax.disable_jit():  # `jnp` would hide them in calls.
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    jaxpr = traced.jaxpr
    values: dict[Any, Any] = dict(zip(jaxpr.constvars, traced.consts, strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if eqn.primitive in replacements:
            result = replacements[eqn.primitive](*operands, **eqn.params)
        else:
            result = eqn.primitive.bind(*operands, **eqn.params)
        results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, results, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))
