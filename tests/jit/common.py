"""One short run, by this package and by Optax, for the tests of what is done with its results."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from tests.catch_up.common import IDS, TABLE, adamw, pair_loss, plain_step
from tests.compare import assert_allclose

OPTIMIZERS = {library: adamw(library, 0.05) for library in (jx, optax)}
JITS = {jx: jx.jit, optax: jax.jit}
SOME_ROWS = np.arange(0, 200, 3)


def loss(params, ids):
    return pair_loss(params["table"], ids) * params["scale"].mean()


def start(library=jx):
    params = {"table": jnp.array(TABLE), "scale": jnp.ones(2)}
    return params, OPTIMIZERS[library].init(params)


def step_of(library):
    return partial(plain_step, OPTIMIZERS[library], loss=loss)


@cache
def compiled(library):
    return JITS[library](step_of(library), donate_argnums=(0, 1))


def trained(library=jx, batches=IDS[:12], carry=None, step=None):
    """The last `(params, state)`."""
    carry, step = carry or start(library), step or compiled(library)
    for ids in batches:
        carry = step(*carry, ids)
    return carry


def assert_near(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(x, y, rtol=1e-4, atol=1e-4)


def assert_as_optax(params, batches=IDS[:12]):
    assert_near(params, trained(optax, batches)[0])
