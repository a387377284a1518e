"""The shortcuts that let a backend sum weighted rows, or take their norm, without storing them."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._kernels import backends
from jaxopt_ext._kernels.bags import Bags
from jaxopt_ext._kernels.leaf import Target
from jaxopt_ext._kernels.shortcut import offer, one_by_one, shortcut


def pool(plain: Array, bags: Bags, axis: int) -> Array:
    """`plain`, which holds the sums of `bags` along `axis`, in the order of its other axes."""
    return offer(_pool_p, plain, bags, axis=axis)


def squared_norm(plain: Array, bags: Bags) -> Array:
    """`plain`, which is the sum of the squares of all that `bags` hold."""
    return offer(norms_p, plain, bags)


def _pooled(target: Target, plain: Array, bags: Bags, axis: int) -> Array | None:
    sums = backends.pool(target, bags, plain.dtype)
    if sums is None:
        return None
    return jnp.moveaxis(sums.reshape(jnp.moveaxis(plain, axis, -1).shape), -1, axis)


def _norms(target: Target, plains: Sequence[Array], bags: Sequence[Bags]) -> list[Array | None]:
    return backends.squared_norms(target, bags, [x.dtype for x in plains])


_pool_p = shortcut("pool", one_by_one(_pooled))
norms_p = shortcut("squared_norms", _norms)
