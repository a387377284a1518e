"""Draws a table a block at a time, if its initializer treats all rows alike."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jax.typing import DTypeLike

from jaxopt_ext._core import jaxprs
from jaxopt_ext._host.storage import block_length

Initializer = Callable[..., Array]

_SAMPLE_LENGTHS = 10_007, 10_009  # Primes, so that no other axis is as long.
# The primitives, or the starts of their names, that can give a row a value for its position.
_BY_POSITION = "concatenate", "dynamic_update_slice", "iota", "pad", "qr", "scatter"


def drawn(
    init: Initializer, key: Array, shape: tuple[int, ...], dtype: DTypeLike, rows: slice
) -> np.ndarray:
    length = block_length(shape)
    if length == shape[0]:
        return np.asarray(init(key, shape, dtype))
    if rows.start == 0:
        _check_treats_rows_alike(init, key, shape, dtype)
    block = init(jax.random.fold_in(key, rows.start), (length, *shape[1:]), dtype)
    return np.asarray(block)[: rows.stop - rows.start]


def _check_treats_rows_alike(
    init: Initializer, key: Array, shape: tuple[int, ...], dtype: DTypeLike
) -> None:
    try:
        first, second = (_constants(init, key, (n, *shape[1:]), dtype) for n in _SAMPLE_LENGTHS)
        if first != second:
            raise ValueError("Its scale depends on the number of rows, as Glorot's does.")
    except (TypeError, ValueError) as error:
        raise ValueError(
            "A table on the host is drawn a block at a time, so it needs an initializer that "
            "treats all rows alike, such as normal(stddev). For given values, use "
            f"lambda *_: jx.on_host(array). This initializer was refused: {error}"
        ) from error


def _constants(
    init: Initializer, key: Array, shape: tuple[int, ...], dtype: DTypeLike
) -> list[bytes]:
    """Returns the numbers in the initializer's program. Raises if that tells rows apart."""
    jaxpr = jax.make_jaxpr(lambda key: init(key, shape, dtype))(key)
    equations = list(jaxprs.equations(jaxpr))
    operands = [*jaxprs.opened(jaxpr).outvars, *(x for eqn in equations for x in eqn.invars)]
    constants = [*jaxpr.consts, *(x.val for x in operands if isinstance(x, Literal))]
    by_position = [
        x for eqn in equations if eqn.primitive.name.startswith(_BY_POSITION) for x in eqn.outvars
    ]
    shapes = [*map(np.shape, constants), *(getattr(x.aval, "shape", ()) for x in by_position)]
    has_given_rows = any(len(x) == len(shape) and x[0] > 1 for x in map(np.shape, constants))
    if has_given_rows or any(shape[0] in x for x in shapes):
        raise ValueError("It gives some rows values of their own.")
    return [np.asarray(x).tobytes() for x in constants]
