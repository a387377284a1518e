"""Values that are known before the program runs. Zeros matter most."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxopt_ext._sparsify.row_wise import IDENTITIES, is_finite, zero_rows
from jaxopt_ext._sparsify.values import Rows, Value, Zero


def with_known_values(eqn: JaxprEqn, args: Sequence[Value], results: list[Any]) -> list[Value]:
    """Follows constants through the operations that lie between a literal and its use."""
    name = eqn.primitive.name
    if len(results) != 1 or not args or isinstance(args[0], Rows):
        return results
    result, known = results[0], args[0].known
    if name == "neg":
        result.negates, result.known = args[0], None if known is None else -known
    elif known is None:
        return results
    elif name == "convert_element_type" and jnp.issubdtype(result.aval.dtype, jnp.floating):
        result.known = as_stored(known, result.aval.dtype)
    elif name in IDENTITIES or name in ("broadcast_in_dim", "reshape", "squeeze", "slice"):
        result.known = known
    elif result.uniform and zero_rows(eqn, args, is_finite) == Zero.EXACT:
        result.known = 0
    return results


def as_stored(number: Any, dtype: Any) -> float | None:
    """The value that `number` has in `dtype`; None if that is not a real number, or not sure."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return float(number) if np.dtype(dtype).kind in "biu" else None
    with np.errstate(over="ignore"):
        stored = float(np.asarray(number).astype(dtype))
    return None if 0 < abs(stored) < jnp.finfo(dtype).tiny else stored  # It may be flushed to 0.
