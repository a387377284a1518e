"""Our optimizers under Optax's wrappers, in each dtype, against their twins under the same."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from tests.compare import assert_close, assert_same_bits
from tests.optimizers.twins import PAIRS, in_float32
from tests.training import normal, run

RATE = 0.125
ONLY_W = {"w": True, "b": False}


def is_even(step):
    return step % 2 == 0


def accumulating(tx):
    return optax.MultiSteps(tx, 2, should_skip_update_fn=optax.skip_not_finite)


def on_a_plateau(tx):
    tx = optax.chain(tx, contrib.reduce_on_plateau(0.5, patience=1))
    return tx._replace(update=partial(tx.update, value=1.0))


# From a function of the rate that builds an optimizer.
WRAPPERS = {
    "chain": lambda f: optax.chain(optax.clip_by_global_norm(1), f(RATE), optax.ema(0.5)),
    "named_chain": lambda f: optax.named_chain(("clip", optax.clip(1)), ("step", f(RATE))),
    "masked": lambda f: optax.masked(f(RATE), ONLY_W),
    "partition": lambda f: optax.partition({0: f(RATE), 1: f(RATE / 2)}, {"w": 0, "b": 1}),
    "selective_transform": lambda f: optax.selective_transform(f(RATE), freeze_mask=ONLY_W),
    "flatten": lambda f: optax.flatten(f(RATE)),
    "inject_hyperparams": lambda f: optax.inject_hyperparams(lambda rate: f(rate))(RATE),
    "apply_if_finite": lambda f: optax.apply_if_finite(f(RATE), 3),
    "MultiSteps": lambda f: accumulating(f(RATE)).gradient_transformation(),
    "apply_every": lambda f: optax.chain(f(RATE), optax.apply_every(2)),
    "conditionally_mask": lambda f: optax.conditionally_mask(f(RATE), is_even),
    "conditionally_transform": lambda f: optax.conditionally_transform(f(RATE), is_even),
    "lookahead": lambda f: optax.lookahead(f(RATE), 2, 0.5),
    "reduce_on_plateau": lambda f: on_a_plateau(f(RATE)),
    "schedule_free": lambda f: contrib.schedule_free(f(RATE), RATE),
    "mechanize": lambda f: contrib.mechanize(f(RATE), eps=1e-3, s_init=1.0),
    "sam": lambda f: contrib.sam(f(RATE), f(RATE / 2)),
    "split_real_and_imaginary": lambda f: contrib.split_real_and_imaginary(f(RATE)),
}
# A few roundings of weights of about 1.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2**-4, "float16": 2**-7}


def trained(tx, params, state, grads):
    """In a `while`, which also holds the state to its types. Its first step is taken outside."""

    def step(i, carry):
        params, state = carry
        own = jax.tree.map(lambda x: x[i], grads)
        updates, state = tx.update(own, state, params)
        return optax.apply_updates(params, updates), state

    types = jax.eval_shape(step, 0, (params, state))
    return jax.lax.fori_loop(0, 4, step, optax.tree.cast_like((params, state), types))[0]


def cases():
    """Each wrapper and each optimizer occurs in every dtype, and meets half of the others."""
    for i, wrapper in enumerate(WRAPPERS):
        for k, dtype in enumerate(TOLERANCES):
            names = [*PAIRS][(i + 2 * k) % 6 :: 6]
            yield pytest.param(wrapper, dtype, names, id=f"{wrapper}-{dtype}")


@pytest.mark.sweep(22)
@pytest.mark.parametrize(("wrapper", "dtype", "names"), [*cases()])
def test_it_gives_what_its_twin_does(wrapper, dtype, names):
    params = {"w": jnp.asarray(normal(0, 4, 3), dtype), "b": jnp.asarray(normal(1, 3), dtype)}
    grads = {"w": normal(2, 4, 4, 3), "b": normal(3, 4, 3)}
    grads["w"][:, 0] = 0  # As for a row that is never looked up.
    grads = optax.tree.cast(grads, jnp.dtype(dtype))
    if wrapper == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    wrap = WRAPPERS[wrapper]
    ours = {name: wrap(PAIRS[name][0]) for name in names}
    twins = {name: wrap(lambda r, f=PAIRS[name][1]: in_float32(f(r))) for name in names}

    def states(optimizers):
        return {name: tx.init(params) for name, tx in optimizers.items()}

    def results(optimizers, states, grads):
        return {name: trained(tx, params, states[name], grads) for name, tx in optimizers.items()}

    eager = states(ours)
    assert_same_bits(run(lambda: states(ours)), eager)
    found = run(lambda *given: results(ours, *given), eager, grads)
    expected = run(lambda grads: results(twins, states(twins), grads), grads)
    for name in names:
        tolerance = max(TOLERANCES[dtype], 2**-7 if name == "16-bit state" else 0)
        assert_close({name: found[name]}, {name: expected[name]}, tolerance, tolerance)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(found[name]))
