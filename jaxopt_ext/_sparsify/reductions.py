"""The rule for a reduction across rows."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext import _rows
from jaxopt_ext._mesh import typed_like, vary_alike
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import Dense, Rows, Value, Zero


def reduce(scope: Scope, x: Value) -> list[Value] | None:
    """A reduction across rows: of the listed rows, and of the fill if any row holds it."""
    eqn = scope.eqn
    if not isinstance(x, Rows) or 0 not in eqn.params["axes"]:
        return None
    name, dtype = eqn.primitive.name, x.aval.dtype
    if name in ("reduce_max", "reduce_min") and not jnp.issubdtype(dtype, jnp.floating):
        return None
    neutral = {"reduce_max": -np.inf, "reduce_min": np.inf, "reduce_and": True}.get(name, 0)
    params = {key: None if key.endswith("sharding") else p for key, p in eqn.params.items()}

    def total(keep: Array, rows: Array) -> Array:
        kept = jnp.where(_rows.along_rows(keep, rows), rows, jnp.asarray(neutral, rows.dtype))
        return eqn.primitive.bind(kept, **params)

    listed = x.merge().ids >= 0
    result = total(listed, x.values)
    if not (name == "reduce_sum" and x.zero == Zero.EXACT):
        others = x.aval.shape[0] - listed.sum(keepdims=True)
        rest = total(others > 0, x.fill_row())
        if name == "reduce_sum" and x.zero == Zero.NO:
            rest = (rest * others[0].astype(jnp.promote_types(dtype, jnp.int32))).astype(dtype)
        result = eqn.primitive.bind(
            jnp.stack(vary_alike((result, rest))), **params | {"axes": (0,)}
        )
    return [Dense(typed_like(result, eqn.outvars[0].aval))]
