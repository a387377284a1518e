"""What is still known of a dense array after it enters or leaves a loop or a branch."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import Dense, Rows, Value


def entering(array: Array, outside: Value) -> Dense:
    return Dense(
        array, outside.table, isinstance(outside, Dense) and outside.stored, lost=outside.lost
    )


def leaving(scope: Scope, array: Array, sources: Sequence[Value]) -> Dense:
    """`array`, which holds one of `sources`."""
    cause = next(filter(None, map(scope.blame, sources)), None)
    if cause:
        return Dense(array, cause=cause)
    stored = [x for x in sources if isinstance(x, Dense) and x.stored]
    return entering(array, stored[0]) if stored else scope.describe(array, ())


def note_reads(scope: Scope, args: Sequence[Value], results: Sequence[Value]) -> None:
    """A body may have read any table that it was given, and has done so once it gives a result."""
    arrays = (x.values if isinstance(x, Rows) else x.array for x in results)
    small = [x for x in arrays if not x.shape or x.shape[0] not in scope.lengths]
    small = [x for x in small if jnp.issubdtype(x.dtype, jnp.floating)]
    for table in args if small else ():
        scope.read(table, small[0])
