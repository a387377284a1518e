"""Trains with a table on the host, and compares that with the same table on the device."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_ext as jx
from jaxopt_ext._host.calls import by_callback
from tests.compare import assert_close
from tests.exchange.common import hard_ids, model


def placed(params, on_host, folder=None):
    table = jx.on_host(params["table"], folder) if on_host else jnp.array(params["table"])
    return jax.tree.map(jnp.array, params) | {"table": table}


def trained(step, carry, batches):
    losses = []
    for ids in batches:
        *carry, loss = step(*carry, ids)
        losses.append(loss)
    return carry, losses


def assert_trains_alike(
    step,
    tx,
    params=None,
    batches=None,
    folder=None,
    by_python=False,
    equal_nan=False,
    tolerance=1e-5,
):
    params, batches = params or model(), batches or [*hard_ids().values()]
    step, results = jx.jit(step, donate_argnums=(0, 1)), []
    for on_host in True, False:
        start = placed(params, on_host, folder)
        with by_callback(by_python):
            carry, losses = trained(step, (start, tx.init(start)), batches)
            some_rows = carry[0]["table"][np.arange(5, 50)]
            large = [x for x in jax.tree.leaves(carry) if x.shape[:1] == params["table"].shape[:1]]
            assert all(("on the host" in repr(x)) == on_host for x in large)
            results.append((losses, some_rows, jax.tree.map(np.asarray, carry)))
    assert_close(*results, tolerance, tolerance, equal_nan=equal_nan, same_types=True)
