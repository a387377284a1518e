"""Draws a table a block at a time, if its initializer treats all rows alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, jaxprs_in_params
from jax.typing import DTypeLike

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._host.storage import block_length

Initializer = Callable[..., Array]

_MARKED_LENGTH = 10_007  # An axis that is at least as long is taken for the rows.
# The primitives, or the starts of their names, that can give a row a value for its position.
_BY_POSITION = "concatenate", "dynamic_update_slice", "iota", "pad", "scatter"


def drawn(
    init: Initializer, key: Array, shape: tuple[int, ...], dtype: DTypeLike, rows: slice
) -> np.ndarray:
    length = block_length(shape)
    if length == shape[0]:
        return np.asarray(init(key, shape, dtype))
    if rows.start == 0:
        _check_treats_rows_alike(init, shape[1:], dtype)
    block = init(jax.random.fold_in(key, rows.start), (length, *shape[1:]), dtype)
    return np.asarray(block)[: rows.stop - rows.start]


def _check_treats_rows_alike(init: Initializer, row: tuple[int, ...], dtype: DTypeLike) -> None:
    key = jax.random.key(0, impl="threefry2x32")

    def draw(length: int) -> Array:
        return jnp.asarray(init(key, (length, *row), dtype))

    try:
        if _can_tell_rows_apart(jax.make_jaxpr(lambda: draw(_MARKED_LENGTH))()):
            raise ValueError("It indexes or joins arrays of rows, or makes them outside JAX.")
        with jax.threefry_partitionable(True):  # A longer draw then begins with a shorter one.
            short, long = np.asarray(draw(4), float), np.asarray(draw(256), float)
        if not np.allclose(short, long[:4], rtol=1e-3, atol=0, equal_nan=True):
            raise ValueError("Its values depend on the number of rows, as Glorot's do.")
    except (TypeError, ValueError) as error:
        raise ValueError(
            "A table on the host is drawn a block at a time, so it needs an initializer that "
            "treats all rows alike, such as normal(stddev). For given values, use "
            f"lambda *_: jx.on_host(array). This initializer was refused: {error}"
        ) from error


def _can_tell_rows_apart(jaxpr: AnyJaxpr) -> bool:
    """Looks for an array of rows that is a constant, or that comes from positions."""
    suspects: list[Any] = []
    bodies = [jaxprs.opened(jaxpr)]
    for eqn in jaxprs.equations(jaxpr):
        bodies += map(jaxprs.opened, jaxprs_in_params(eqn.params))
        suspects += (x for x in eqn.invars if isinstance(x, Literal))
        if eqn.primitive.name.startswith(_BY_POSITION):
            suspects += eqn.outvars
    for body in bodies:
        suspects += *body.constvars, *(x for x in body.outvars if isinstance(x, Literal))
    return any(max(x.aval.shape, default=0) >= _MARKED_LENGTH for x in suspects)
