"""Seeded random chains, schedules and patterns of ids, in a closed loop against Optax."""

import random
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.catch_up.common import STEPS, TABLE, distance_from_optax, plain_step


def schedule(rng, peak):
    return rng.choice(
        [
            optax.constant_schedule(peak),
            optax.warmup_cosine_decay_schedule(0.0, peak, rng.randint(1, 20), STEPS),
            optax.piecewise_constant_schedule(peak, {rng.randint(5, 30): 0.0, 40: 5.0}),
            lambda count: peak * jnp.where(count % 5 < 2, 1.0, 0.1),
        ]
    )


def optimizer(rng):
    """Its name, its largest sensible rate, and its other arguments."""
    adam = {
        "b1": rng.choice([0.5, 0.9, 0.99]),
        "b2": rng.choice([0.9, 0.99, 0.999]),
        "nesterov": rng.random() < 0.3,
    }
    return rng.choice(
        [
            ("adam", 0.02, adam),
            ("adamw", 0.02, adam | {"weight_decay": rng.choice([-0.2, 0.01, 1.0])}),
            ("sgd", 0.01, {"momentum": rng.choice([0.5, 0.9]), "nesterov": rng.random() < 0.5}),
            ("adadelta", 1.0, {"eps": 1e-3}),
            ("adagrad", 0.1, {}),
        ]
    )


def chain(seed, library):
    rng = random.Random(seed)
    name, peak, options = optimizer(rng)
    make, rate = getattr(library, name), schedule(rng, peak)
    members = rng.choice(
        [
            lambda: [make(rate, **options)],
            lambda: [optax.inject_hyperparams(make)(rate, **options)],
            lambda: [make(1.0, **options), optax.scale_by_schedule(rate)],
            lambda: [make(rate, **options), optax.scale(2.0), optax.scale(0.25)],
            lambda: [make(rate, **options), optax.clip(0.01)],
        ]
    )()
    before = rng.choice([[], [optax.clip_by_global_norm(1.0)], [optax.clip(0.5)]])
    tx = optax.chain(*before, *members)
    return optax.apply_if_finite(tx, 5) if rng.random() < 0.3 else tx


def batches(seed):
    rng, shape = np.random.default_rng(seed), (STEPS, 3 + seed % 5, 2)
    patterns = [
        rng.integers(0, 60, shape),
        np.minimum(rng.zipf(1.3, shape), len(TABLE) - 1),
        rng.integers(0, 8, shape) + np.arange(STEPS)[:, None, None] // 10 % 3 * 8,  # In bursts.
    ]
    return np.int32(patterns[seed % 3])


def loss(params, ids):
    return jnp.sum((jnp.tanh(params["table"][ids].sum(1)) @ params["head"] - 0.5) ** 2)


@pytest.mark.parametrize(
    "seed", [pytest.param(i, marks=[pytest.mark.slow] * (i >= 4)) for i in range(16)]
)
def test_it_trains_as_optax_does(seed):
    params, step = {"table": TABLE, "head": TABLE[0]}, partial(plain_step, loss=loss)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*passes over the whole table")
        assert distance_from_optax(partial(chain, seed), step, params, batches(seed)) < 1e-3
