"""With dense gradients, the optimizers that Optax also has are Optax's."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.compare import assert_close
from tests.training import MODES, advance, normal, run, train

PARAMS = {"w": normal(0, 4, 3), "b": normal(1, 3)}
GRADS = {"w": normal(2, 6, 4, 3), "b": normal(3, 6, 3)}
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 8)
ONLY_W = {"w": True, "b": False}


def decayed(library, name, *args):
    if library is jx:
        return getattr(jx, name)(*args, weight_decay=0.1)
    return optax.chain(optax.add_decayed_weights(0.1), getattr(optax, name)(*args))


def clipped(library):
    if library is jx:
        return jx.adam(0.1, rescale_grad=0.5, clip_gradient=0.3, weight_decay=0.1)
    return optax.chain(optax.scale(0.5), optax.clip(0.3), decayed(optax, "adam", 0.1))


def catching_up(library, name, *args, **keywords):
    return getattr(library, name)(*args, **keywords, **{"catch_up": True} if library is jx else {})


# Each builds the same optimizer from either library.
TWINS = {
    "sgd": lambda lib: lib.sgd(RATE),
    "nesterov": lambda lib: lib.sgd(RATE, 0.9, True),
    "adam": lambda lib: lib.adam(RATE),
    "nadam": lambda lib: lib.adam(0.1, 0.8, 0.9, 0.01, 0.02, nesterov=True),
    "adam without mu": lambda lib: lib.adam(0.1, 0),
    "adamw": lambda lib: lib.adamw(RATE, weight_decay=0.1, mask=ONLY_W),
    "adamw with a mask function": lambda lib: lib.adamw(
        0.1, weight_decay=RATE, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    ),
    "adadelta": lambda lib: lib.adadelta(RATE, 0.8, 0.01, 0.1, ONLY_W),
    "adagrad": lambda lib: lib.adagrad(RATE),
    "adagrad with decay": lambda lib: decayed(lib, "adagrad", 0.1, 0.0, 0.01),
    "clipping before decay": clipped,
    "sgd catching up": lambda lib: catching_up(lib, "sgd", RATE, 0.9),
    "adamw catching up": lambda lib: catching_up(lib, "adamw", RATE, weight_decay=0.1, mask=ONLY_W),
    "chain": lambda lib: optax.chain(optax.clip_by_global_norm(1), lib.adam(0.1), optax.scale(2)),
    "masked": lambda lib: optax.masked(lib.adam(0.1), ONLY_W),
    "masked entirely": lambda lib: optax.masked(lib.adam(0.1), False),
    "partition": lambda lib: optax.partition(
        {0: lib.adagrad(0.1), 1: lib.adamw(0.1)}, {"w": 0, "b": 1}
    ),
    "inject_hyperparams": lambda lib: optax.inject_hyperparams(lib.adamw)(RATE),
    "MultiSteps": lambda lib: optax.MultiSteps(lib.adam(0.1), 2).gradient_transformation(),
}


@functools.cache
def results():
    def three(make):
        ours = [train(make(jx), PARAMS, GRADS, mode)[0] for mode in MODES]
        return *ours, train(make(optax), PARAMS, GRADS, "update")[0]

    return run(lambda: {name: three(make) for name, make in TWINS.items()})


@pytest.mark.parametrize("name", TWINS)
def test_dense_results_are_those_of_optax(name):
    by_update, by_step, expected = results()[name]
    assert_close(by_update, expected)
    assert_close(by_step, expected)


def test_apply_if_finite_skips_a_step_with_nan():
    grads = GRADS["w"].copy()
    grads[2, 0, 0] = np.nan
    found = run(lambda: train(optax.apply_if_finite(jx.adam(0.1), 3), PARAMS["w"], grads)[0])
    expected = run(lambda: train(optax.adam(0.1), PARAMS["w"], np.delete(grads, 2, 0))[0])
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "adadelta", "adagrad"])
def test_arguments_have_the_order_and_defaults_of_optax(name):
    ours, theirs = (inspect.signature(getattr(lib, name)).parameters for lib in (jx, optax))
    describe = lambda arguments: [(p.name, p.kind, p.default) for p in arguments.values()]
    assert describe(ours)[1 : len(theirs)] == describe(theirs)[1:]
    assert next(iter(ours)) == "learning_rate"


NAMES = ["sgd", "adam", "adamw", "adadelta", "adagrad", "ftrl", "group_ftrl"]
NAMES += ["rowwise_adagrad", "rowwise_adam"]


def test_every_optimizer_takes_injected_hyperparameters():
    options = {name: {} for name in NAMES}
    options["sgd"] = {"momentum": 0.9, "weight_decay": 0.1, "catch_up": True}
    options["adam"] = {"catch_up": True, "stochastic_rounding": True, "seed": 3}
    options["adagrad"] = {"rescale_grad": 2, "clip_gradient": 1, "state_dtype": "bfloat16"}

    def both(name):
        make, w, grads = getattr(jx, name), PARAMS["w"], GRADS["w"]
        injected = optax.inject_hyperparams(make)(1.0, **options[name])
        state = optax.tree.set(injected.init(w), learning_rate=jnp.float32(0.1))
        return train(injected, w, grads, state=state)[0], train(
            make(0.1, **options[name]), w, grads
        )[0]

    for found, expected in run(lambda: [both(name) for name in NAMES]):
        assert_close(found, expected, atol=1e-5)  # 1 - b2 is taken in float32 once b2 is traced.


@pytest.mark.parametrize("name", NAMES)
def test_it_is_a_plain_transformation(name):
    make = getattr(jx, name)
    tx = make(0.1)
    assert type(tx) is optax.GradientTransformationExtraArgs
    state = jax.eval_shape(tx.init, PARAMS)
    assert not set(state._fields) & set(inspect.signature(make).parameters)
    jax.eval_shape(lambda s: tx.update(PARAMS, s, PARAMS, value=1.0, unknown="x"), state)
    jax.eval_shape(lambda s: jx.step(tx, PARAMS, s, PARAMS, value=1.0), state)


def test_tree_map_params_finds_the_fields_that_are_like_the_parameters():
    tx = jx.adamw(0.1, catch_up=True, stochastic_rounding=True)
    state = optax.tree_map_params(tx, lambda x: "leaf", jax.eval_shape(tx.init, PARAMS))
    for tree in (state.mu, state.nu):
        assert tree == {"w": "leaf", "b": "leaf"}
    assert "leaf" not in (state.count, state.noise_key, state.ledger)


def test_step_takes_any_transformation_and_passes_on_extra_arguments():
    tx = optax.polyak_sgd()
    w, g = PARAMS["w"], GRADS["w"][0]
    found, _ = run(lambda: jx.step(tx, g, tx.init(w), w, value=1.0))
    assert_close(found, w - g / np.sum(g**2))
    plain = optax.GradientTransformation(lambda p: (), lambda g, s, p: (g, s))
    assert_close(run(lambda: advance(plain, "step", w, (), g))[0], w + g)
