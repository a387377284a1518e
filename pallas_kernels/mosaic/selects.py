"""Mosaic cannot select between vectors on a scalar condition, which rules are free to write."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal


def call_with_full_selects(fn: Callable[[], Any]) -> Any:
    """`fn()`, with the condition of each select broadcast to the shape of its result."""
    with jax.disable_jit():  # `jnp.where` would hide its select in a call.
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    jaxpr = traced.jaxpr
    values: dict[Any, Any] = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    read = lambda var: var.val if isinstance(var, Literal) else values[var]
    for eqn in jaxpr.eqns:
        args = [read(var) for var in eqn.invars]
        if eqn.primitive is lax.select_n_p:
            args = list(jnp.broadcast_arrays(*args))
        out = eqn.primitive.bind(*args, **eqn.params)
        outs = out if eqn.primitive.multiple_results else [out]
        values.update(zip(eqn.outvars, outs, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))
