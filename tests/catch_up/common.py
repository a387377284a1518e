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


STRICT = partial(jx.jit, strict=True)


def trained(tx, step=plain_step, params=TABLE, batches=IDS, jit=jx.jit):
    """The last parameters. `step(tx, params, state, batch)` gives them and the state anew."""
    compiled, state = jit(partial(step, tx)), tx.init(params)
    for batch in batches:
        # On jax 0.10, virtual devices can deadlock when many steps with collectives are queued.
        params, state = jax.block_until_ready(compiled(params, state, batch))
    return params


def in_scan(step):
    """One call takes the steps of many batches."""

    def epoch(tx, params, state, batches):
        return jax.lax.scan(lambda x, batch: (step(tx, *x, batch), None), (params, state), batches)[
            0
        ]

    return epoch


def lags(array):
    """Whether it is a deferred array that has not been settled."""
    return getattr(array, "table", None) is not None


def distance(found, expected, start=TABLE):
    def between(one, other):
        pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
        return np.sqrt(sum(np.sum((np.float64(x) - np.float64(y)) ** 2) for x, y in pairs))

    return between(found, expected) / between(expected, start)


def distance_from_optax(make, step=plain_step, params=TABLE, batches=IDS, jit=jx.jit):
    """`make` takes `jx` or `optax`, and gives the optimizer."""
    expected = trained(make(optax), step, params, batches, jax.jit)
    return distance(trained(make(jx), step, params, batches, jit), expected, params)


def adamw(library, rate=RATE, **options):
    return library.adamw(rate, weight_decay=0.5, **options)
