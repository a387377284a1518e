"""Bad input raises while constructing or tracing, and says where and what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx

W = np.ones((6, 2), np.float32)
PARAMS = {"items": W}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jx.adam(0.1, eps=-0.1), "eps is -0.1, but must be 0 or more"),
        (lambda: jx.adagrad(np.nan), "learning_rate is nan"),
        (lambda: jx.adam(0.1, b1=1), "b1 is 1,"),
        (lambda: jx.rowwise_adam(0.1, b2=jnp.bfloat16(0.999)), "b2 is 1.*hyperparam_dtype"),
        (lambda: jx.adadelta(1.0, rho=-0.5), "rho is -0.5"),
        (lambda: jx.sgd(None), "learning_rate is required"),
        (lambda: jx.adamw(0.1, weight_decay=np.nan), "weight_decay is nan"),
        (lambda: jx.ftrl(0.1, l1=-1), "l1 is -1"),
        (lambda: jx.ftrl(0.1, l1=lambda count: 1), "l1 must be a real number"),
        (lambda: jx.adam([1, 2]), "learning_rate must be a real number or a schedule"),
        (lambda: jx.adam("0.1"), "learning_rate must be a real number"),
        (lambda: jx.sgd(0.1, clip_gradient=-1), "clip_gradient is -1"),
        (lambda: jx.sgd(0.1, lazy="no"), "lazy must be True or False"),
        (lambda: jx.sgd(0.1, implementation="cuda"), "implementation is 'cuda'"),
        (lambda: jx.sgd(0.1, seed=0.5), "seed must be an integer"),
        (lambda: jx.adam(0.1, state_dtype=jnp.int8), "state_dtype must be one of"),
        (lambda: jx.adagrad(0.1, catch_up=1), "catch_up must be True or False"),
        (lambda: jx.group_ftrl(0.1, axis=1.0), "axis must be a Python integer"),
        (lambda: jx.adam(0.1).init({"z": W * 1j}), r"params\['z'\] has dtype complex64"),
        (lambda: jx.adam(0.1).init([np.int32(1)]), r"params\[0\] has dtype int32.*optax.masked"),
        (lambda: jx.step(jx.sgd(0.1), W, None, None), "params is None"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def trace(tx, grads, params=PARAMS, state=None):
    state = jax.eval_shape(tx.init, PARAMS) if state is None else state
    return jax.eval_shape(lambda state: tx.update(grads(), state, params), state)


def sparse(num_rows=6, width=2):
    return lambda: {"items": jx.RowSparse([0], np.ones((1, width)), num_rows)}


@pytest.mark.parametrize(
    ("tx", "grads", "message"),
    [
        (jx.sgd(0.1), sparse(5), r"grads\['items'\] is a RowSparse of 5 rows.*num_rows=6"),
        (jx.sgd(0.1), sparse(width=1), r"grads\['items'\] has shape \(6, 1\)"),
        (jx.sgd(0.1), lambda: {"items": W[0]}, r"params\['items'\] has shape \(6, 2\)"),
        (jx.sgd(0.1), lambda: {"users": W}, "grads and params differ in structure"),
        (jx.sgd(0.1), lambda: {"items": W.astype(int)}, r"grads\['items'\] has dtype int"),
        (jx.sgd(lambda count: W[:, 0]), sparse(), r"learning_rate has shape \(6,\).*broadcast"),
        (jx.rowwise_adagrad(W[0]), sparse(), "learning_rate has shape.*one number"),
        (jx.adamw(0.1, mask={"users": True}), sparse(), "mask must be a prefix"),
        (jx.group_ftrl(0.1, axis=0), sparse(), "groups run across rows.*lazy=False"),
        (jx.group_ftrl(0.1, axis=2), sparse(), r"axis is out of range for grads\['items'\]"),
    ],
)
def test_gradients_that_do_not_fit_are_refused(tx, grads, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(tx, grads)


@pytest.mark.parametrize(
    "tx",
    [
        jx.adamw(0.1),
        jx.ftrl(0.1),
        jx.sgd(0.1, weight_decay=0.1),
        jx.sgd(0.1, stochastic_rounding=True),
        jx.rowwise_adam(0.1, 0, lazy=False),
    ],
)
def test_missing_params_are_refused_where_they_are_read(tx):
    with pytest.raises(ValueError, match=r"params is None. Call update\(grads, state, params\)"):
        trace(tx, sparse(), None)


@pytest.mark.parametrize("lazy", [True, False])
def test_params_are_optional_elsewhere(lazy):
    for make in (jx.sgd, jx.adam, jx.adadelta, jx.adagrad, jx.rowwise_adagrad, jx.rowwise_adam):
        assert trace(make(0.1, lazy=lazy), sparse(), None)[0]["items"].shape == W.shape


@pytest.mark.parametrize(
    ("tx", "maker", "message"),
    [
        (jx.adam(0.1), optax.scale_by_adam(), "adam needs its own AdamState.*ScaleByAdamState"),
        (jx.adam(0.1), jx.adamw(0.1), "state is a AdamWState"),
        (jx.adagrad(0.1), jx.rowwise_adagrad(0.1), "state is a RowwiseAdagradState"),
        (jx.group_ftrl(0.1), jx.ftrl(0.1), "group_ftrl needs its own GroupFtrlState"),
        (jx.sgd(0.1, 0.9), jx.sgd(0.1), "state.trace is missing"),
        (jx.adam(0.1, 0), jx.adam(0.1), "state.mu is present"),
        (jx.adam(0.1, catch_up=False), jx.adam(0.1), "state.ledger is present.*jx.migrate"),
        (jx.adam(0.1, stochastic_rounding=True), jx.adam(0.1), "state.noise_key is missing"),
        (jx.adam(0.1), jx.adam(0.1, mu_dtype="bfloat16"), r"mu\['items'\] has dtype bfloat16"),
    ],
)
def test_the_state_of_another_optimizer_is_refused(tx, maker, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(tx, sparse(), state=jax.eval_shape(maker.init, PARAMS))


@pytest.mark.parametrize("make", [jx.adam, jx.rowwise_adagrad])
@pytest.mark.parametrize("params", [PARAMS, None])
def test_the_state_of_another_table_is_refused(make, params):
    tx = make(0.1)
    with pytest.raises(ValueError, match=r"state\.\w+\['items'\] has shape \(5, "):
        trace(tx, sparse(), params, jax.eval_shape(tx.init, {"items": W[:5]}))
    with pytest.raises(ValueError, match=r"grads and state\.\w+ differ in structure"):
        trace(tx, sparse(), params, jax.eval_shape(tx.init, {"users": W}))


def test_an_injected_dtype_or_axis_names_the_cure():
    for make, option in [(jx.adam, {"state_dtype": jnp.bfloat16}), (jx.group_ftrl, {"axis": 0})]:
        with pytest.raises(TypeError, match="static_args"):
            trace(optax.inject_hyperparams(make)(0.1, **option), lambda: PARAMS)
