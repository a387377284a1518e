"""A closed loop, in which gradients come from the weights being trained."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from tests.training import normal

ROWS, WIDTH, STEPS = 2000, 4, 60
TABLE = normal(0, ROWS, WIDTH) / 2
# Of the first 100 rows, so that each is listed again after about a dozen steps.
IDS = np.random.default_rng(1).integers(0, 100, (STEPS, 4, 2), np.int32)
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.05, 10, STEPS, 0.01)
CLOSE = 2e-4  # As a share of the distance moved.


def pair_loss(table, ids):
    rows = table[ids]
    return jnp.sum(((rows[:, 0] * rows[:, 1]).sum(-1) - 1) ** 2)


def plain_step(tx, params, state, ids, loss=pair_loss):
    updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
    return optax.apply_updates(params, updates), state


def trained(tx, step=plain_step, params=TABLE, batches=IDS, wrap=jx.sparsify, state=None):
    """The last parameters, settled. `step(tx, params, state, batch)` gives both anew."""

    def run(params, state, batches):
        own = wrap(partial(step, tx))
        params, state = jax.lax.scan(lambda x, b: (own(*x, b), None), (params, state), batches)[0]
        return jx.settle(tx, state, params)[0]

    return jax.jit(run)(params, tx.init(params) if state is None else state, batches)


def distance(found, expected, start=TABLE):
    def between(one, other):
        pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
        return np.sqrt(sum(np.sum((np.float64(x) - np.float64(y)) ** 2) for x, y in pairs))

    return between(found, expected) / between(expected, start)


def distance_from_optax(make, step=plain_step, params=TABLE, batches=IDS, wrap=jx.sparsify):
    """`make` takes `jx` or `optax`, and gives the optimizer."""
    expected = trained(make(optax), step, params, batches, wrap=lambda step: step)
    return distance(trained(make(jx), step, params, batches, wrap), expected, params)


def adamw(library, rate=RATE, **options):
    return library.adamw(rate, weight_decay=0.5, **options)
