"""Optimizers, gradients and training loops that the tests of the core share."""

import warnings
from functools import partial
from unittest import mock

import jax
import numpy as np
import optax

import jaxopt_ext as jx
from jaxopt_ext._sparsify.analysis.lag import LagPlan

MODES = ("update", "step")

# Every rule, with rates and penalties large enough to show in a few steps. Each leaves the rows
# that are not listed as they are.
OPTIMIZERS = {
    "sgd": partial(jx.sgd, 0.1),
    "momentum": partial(jx.sgd, 0.1, 0.9, weight_decay=0.1, catch_up=False),
    "adam": partial(jx.adam, 0.1, catch_up=False),
    "adamw": partial(jx.adamw, 0.1, weight_decay=0.1, catch_up=False),
    "adadelta": partial(jx.adadelta, 1.0, eps=0.01, catch_up=False),
    "adagrad": partial(jx.adagrad, 0.1),
    "ftrl": partial(jx.ftrl, 0.5, l1=0.2, l2=0.1, warm_start=False),
    "group_ftrl": partial(jx.group_ftrl, 0.5, l1=0.2),
    "rowwise_adagrad": partial(jx.rowwise_adagrad, 0.1),
    "rowwise_adam": partial(jx.rowwise_adam, 0.1, catch_up=False),
}
CATCHING_UP = {
    f"{name}_catch_up": partial(OPTIMIZERS[name], catch_up=True) for name in ("momentum", "adamw")
}
EVERY = OPTIMIZERS | CATCHING_UP


def advance(tx, mode, params, state, grads):
    if mode == "step":
        return jx.step(tx, grads, state, params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, params, grads, mode="step", state=None):
    """The last `(params, state)`. Every leaf of `grads` has a leading axis of steps."""
    start = params, tx.init(params) if state is None else state
    return jax.lax.scan(lambda carry, g: (advance(tx, mode, *carry, g), None), start, grads)[0]


def run(fn, *args):
    """`fn(*args)` as one compiled program, which is far cheaper than its eager operations."""
    return jax.device_get(jax.jit(fn)(*args))


def run_lagging(fn, *args):
    """`fn(*args)`, under which every table that is given rows lags, however short it is."""
    has_rows = lambda plan, step, leaf: plan._has_rows(leaf)
    with mock.patch.object(LagPlan, "_is_long_table", has_rows), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The (step|gradient) of")
        return jx.jit(fn)(*args)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def random_rows(seed, steps, count, shape):
    """Ids with repeats and padding, and their values, for each step."""
    ids = np.random.default_rng(seed).integers(-1, shape[0], (steps, count), np.int32)
    return ids, normal(seed + 1, steps, count, *shape[1:])


def scattered(ids, values, num_rows):
    """The dense gradient of each step."""
    dense = np.zeros((len(ids), num_rows, *values.shape[2:]), values.dtype)
    step, slot = np.nonzero(ids >= 0)
    np.add.at(dense, (step, ids[step, slot]), values[step, slot])
    return dense
