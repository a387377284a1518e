"""The forms of arguments and parameters that Optax accepts, and its utilities for trees."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.compare import assert_close, assert_same_bits
from tests.optimizers.twins import PAIRS
from tests.training import EVERY, advance, normal, run, train

DTYPES = ["float32", "bfloat16", "float16"]
W, GRADS = normal(0, 4, 3), normal(1, 3, 4, 3)
GRADS[:, 0] = 0  # As for a row that is never looked up.

NUMBERS = {
    "a NumPy float32": np.float32,
    "a NumPy float64": np.float64,
    "a NumPy array": np.array,
    "a JAX array": jnp.asarray,
    "a bfloat16": jnp.bfloat16,
    "a float16": jnp.float16,
}


def with_numbers(form):
    """Each optimizer, with every number in that form. All are exact in 16 bits."""
    rate, most, little = form(0.125), form(0.875), form(2.0**-6)
    shared = {"rescale_grad": most, "clip_gradient": most}
    return [
        jx.sgd(rate, most, weight_decay=little, catch_up=True, **shared),
        jx.adamw(rate, most, most, little, little, weight_decay=little, catch_up=True),
        jx.rowwise_adam(rate, most, most, little, little, weight_decay=little),
        jx.adadelta(rate, most, little, little),
        jx.adagrad(rate, most, little, weight_decay=little),
        jx.rowwise_adagrad(rate, little, weight_decay=little),
        jx.group_ftrl(rate, most, little, little, little),
    ]


@pytest.mark.slow
def test_a_number_may_have_any_form():
    def results(optimizers):
        return run(lambda: [train(tx, W, GRADS)[0] for tx in optimizers])

    expected = results(with_numbers(float))
    for form in NUMBERS.values():
        assert_close(results(with_numbers(form)), expected)


def test_a_rate_may_be_an_integer_or_a_schedule_of_any_dtype():
    rates = [1, np.int32(1), lambda _: 1, lambda _: jnp.bfloat16(1), optax.constant_schedule(1)]
    found = run(lambda: [train(jx.adam(rate, catch_up=True), W, GRADS)[0] for rate in rates])
    assert_close(found, [run(lambda: train(optax.adam(1.0), W, GRADS)[0])] * len(rates), atol=1e-5)


def test_parameters_may_be_numbers_and_have_gaps():
    params = {"number": 1.5, "numpy": np.float32(2), "none": None, "empty": {}, "no rows": W[:0]}

    def stepped(tx):
        grads = jax.tree.map(jnp.asarray, params)
        return advance(tx, "update", params, tx.init(params), grads)[0]

    pairs = [PAIRS[name] for name in ("adamw", "adagrad", "rowwise_adam")]
    for found, expected in run(lambda: [[stepped(make(0.1)) for make in pair] for pair in pairs]):
        assert_close(found, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_init_takes_shapes_for_parameters(dtype):
    params = {"w": jnp.asarray(W, dtype), "scalar": jnp.zeros((), dtype)}
    shapes = jax.eval_shape(lambda: params)
    for make in [*EVERY.values(), lambda: jx.multi_steps(jx.sgd(0.1), 2, {"w": 3, "scalar": None})]:
        assert_same_bits(make().init(shapes), make().init(params))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ["adam", "adamw", "rowwise_adam"])
def test_injected_numbers_that_16_bits_cannot_hold_give_no_nan(name, dtype):
    """Under `jit` no check sees that `b2` has become 1, or `eps` 0."""
    w, grads, make = W.astype(jnp.dtype(dtype)), GRADS.astype(jnp.dtype(dtype)), getattr(jx, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = run(lambda: train(optax.inject_hyperparams(make)(0.125), w, grads)[0])
    assert_close(found, run(lambda: train(make(0.125), w, grads)[0]), atol=2**-6)
    assert any("hyperparam_dtype" in str(x.message) for x in caught) == (dtype == "bfloat16")


def test_an_injected_momentum_that_is_rounded_to_1_gives_no_nan():
    w, grads = W.astype(jnp.bfloat16), GRADS.astype(jnp.bfloat16)
    make = partial(jx.sgd, catch_up=True)
    found = run(lambda: train(optax.inject_hyperparams(make)(0.125, 0.999), w, grads)[0])
    assert_close(found, run(lambda: train(make(0.125, 0.999), w, grads)[0]), atol=2**-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PAIRS)
def test_the_tree_utilities_work_on_the_state(name, dtype):
    params = {"w": jnp.asarray(W, dtype)}
    tx = optax.chain(optax.clip(1), PAIRS[name][0](0.1))
    state = tx.init(params)

    assert optax.tree.get(optax.tree.set(state, count=7), "count") == 7
    marked = optax.tree.map_params(tx, lambda x, mark: mark, state, {"w": "like w"})
    for leaf, mark in zip(jax.tree.leaves(state), jax.tree.leaves(marked), strict=True):
        assert isinstance(mark, str) == (leaf.ndim == 2)
    for copy in (optax.tree.cast_like(state, state), optax.tree.where(True, state, state)):
        assert_same_bits(copy, state)
    jax.eval_shape(tx.update, params, optax.tree.zeros_like(state), params)


def test_a_state_whose_counters_were_cast_to_floats_is_refused():
    """`optax.tree.cast` casts every leaf, and a counter in floats would lose count."""
    for tx in (jx.adam(0.1, catch_up=True), jx.sgd(0.1, stochastic_rounding=True)):
        state = optax.tree.cast(tx.init(W), jnp.float32)
        with pytest.raises(TypeError, match="must stay an integer"):
            jax.eval_shape(tx.update, W, state, W)
