"""Ids that no transformation can compute on.

A key dtype refuses all arithmetic and prints its tag when it does. So a transformation that maps
over the leaves of a `RowSparse` fails with the cure, instead of scaling or counting the ids.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

_TAG = "ids of a RowSparse: use jx.chain in place of optax.chain, or jx.jit on the step"


def _refuse(*args: Any) -> NoReturn:
    raise TypeError(f"Cannot compute on the {_TAG}.")


_IMPL: Any = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="row_sparse_ids",
    tag=_TAG,
)


def guard(ids: Array) -> Array:
    # Shifted by one, so that `zeros_like` is all padding.
    return jax.random.wrap_key_data((ids + 1).astype(jnp.uint32)[..., None], impl=_IMPL)


def unguard(guarded: Array) -> Array:
    return jax.random.key_data(guarded)[..., 0].astype(jnp.int32) - 1


def is_guarded(x: Any) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
