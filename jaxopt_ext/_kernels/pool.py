"""The shortcut that lets a backend take sums of weighted rows without storing the rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._kernels import backends
from jaxopt_ext._kernels.bags import Bags
from jaxopt_ext._kernels.leaf import Target
from jaxopt_ext._kernels.shortcut import shortcut


def pool(plain: Array, bags: Bags, axis: int) -> Array:
    """`plain`, which holds the sums of `bags` along `axis`, in the order of its other axes."""
    operands, tree = jax.tree.flatten(bags)
    return pool_p.bind(plain, *operands, tree=tree, axis=axis)


def _pooled(target: Target, plain: Array, *operands: Array, tree: Any, axis: int) -> Array | None:
    sums = backends.pool(target, tree.unflatten(operands), plain.dtype)
    if sums is None:
        return None
    return jnp.moveaxis(sums.reshape(jnp.moveaxis(plain, axis, -1).shape), -1, axis)


pool_p = shortcut("pool", _pooled)
