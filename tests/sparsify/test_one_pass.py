"""`tx.update` and `apply_updates` become the step that writes the parameter."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_ext as jx
from jaxopt_ext._core.jaxprs import equations
from tests.native.common import native_sorts
from tests.sparsify.common import IDS, ROWS, WIDTH, assert_close, normal

PARAMS = {"table": normal(ROWS, WIDTH), "head": normal(WIDTH, seed=1)}


def loss(params):
    return jnp.sin(params["table"][IDS].astype(jnp.float32) @ params["head"]).sum()


def applied(fn, *args):
    """For each leaf that one of our optimizers steps, whether it writes the parameter."""
    found = {}
    for eqn in equations(jax.make_jaxpr(jx.sparsify(fn, strict=True))(*args).jaxpr):
        if eqn.primitive.name == "optimizer_step" and eqn.params["call"].job.formula.rule.slots:
            call = eqn.params["call"]
            for leaf in call.tree.unflatten(eqn.invars)[1]:
                found["table" if len(leaf.shape) == 2 else "head"] = call.job.formula.applies
    return found


def step_with(tx, finish, pass_params=True):
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params if pass_params else None)
        return finish(params, updates), state

    return step


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [("native", "float32"), ("native", "bfloat16"), ("xla", "bfloat16"), ("mosaic", "float32")],
)
def test_it_gives_the_bits_of_jx_step_on_every_backend(implementation, dtype):
    tx = jx.adam(0.1, implementation=implementation, stochastic_rounding=True)
    params = PARAMS | {"table": PARAMS["table"].astype(jnp.dtype(dtype))}
    step, args = step_with(tx, optax.apply_updates), (params, tx.init(params))
    assert applied(step, *args) == {"table": True, "head": True}
    by_hand = lambda params, state: jx.step(tx, jax.grad(loss)(params), state, params)
    assert_close(*(jx.jit(fn)(*args) for fn in (step, by_hand)), tolerance=0)


def with_norm(params, updates):
    return optax.apply_updates(params, updates), optax.tree.norm(updates["table"])


def onto_another_table(params, updates):
    return optax.apply_updates(params | {"head": 2 * params["head"]}, updates)


def halved(params, updates):
    return optax.apply_updates(params, optax.tree.scale(0.5, updates))


def with_a_read_in_between(params, updates):
    old = params["table"][IDS]
    return optax.apply_updates(params, updates), old


def subtracted(params, updates):
    return jax.tree.map(jnp.subtract, params, updates)


@pytest.mark.parametrize(
    ("finish", "table", "head"),
    [
        (with_norm, False, True),
        (onto_another_table, True, False),
        (halved, False, False),
        (with_a_read_in_between, True, True),
        (subtracted, False, False),
    ],
)
def test_only_an_update_that_is_just_added_to_its_parameter_is_fused(finish, table, head):
    tx = jx.adagrad(0.1)  # Unlisted rows rest, so the plain step is the reference.
    step, args = step_with(tx, finish), (PARAMS, tx.init(PARAMS))
    assert applied(step, *args) == {"table": table, "head": head}
    assert_close(jx.jit(step)(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1.0), jx.adagrad(0.1)),
        optax.inject_hyperparams(jx.adagrad)(0.1),
        optax.partition({0: jx.adagrad(0.1), 1: jx.adam(0.1)}, {"table": 0, "head": 1}),
    ],
    ids=["chain", "inject_hyperparams", "partition"],
)
def test_it_sees_through_wrappers_and_loops(tx):
    step = step_with(tx, optax.apply_updates)
    loop = lambda *carry: jax.lax.scan(lambda carry, _: (step(*carry), None), carry, length=2)[0]
    args = PARAMS, tx.init(PARAMS)
    assert applied(loop, *args) == {"table": True, "head": True}
    assert_close(jx.jit(loop)(*args), jax.jit(loop)(*args))


def test_the_optimizer_need_not_be_given_the_parameters():
    tx = jx.adagrad(0.1)
    step, args = step_with(tx, optax.apply_updates, pass_params=False), (PARAMS, tx.init(PARAMS))
    assert applied(step, *args) == {"table": True, "head": True}
    assert_close(jx.jit(step)(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    ("stored", "gradient"), [(jnp.bfloat16, jnp.float32), (jnp.float32, jnp.bfloat16)]
)
def test_the_casts_of_mixed_precision_are_fused_too(stored, gradient):
    def step(params, state):
        updates, state = tx.update(optax.tree.cast(jax.grad(loss)(params), gradient), state)
        return optax.apply_updates(params, updates), state

    tx, params = jx.adagrad(0.1), optax.tree.cast(PARAMS, stored)
    args = params, tx.init(params)
    assert applied(step, *args) == {"table": True, "head": True}
    assert_close(jx.jit(step)(*args), jax.jit(step)(*args), 2e-2)


def test_a_step_with_clipping_sums_repeats_natively_and_sorts_nothing_in_xla():
    tx = optax.chain(optax.clip_by_global_norm(1.0), jx.adam(0.1, catch_up=False))
    lowered = jx.jit(step_with(tx, optax.apply_updates)).lower(PARAMS, tx.init(PARAMS))
    calls = lowered.compile().as_text().count('custom_call_target="jaxopt_ext_')
    assert calls == 4  # The table's sort, its norm and its step, and the head's step.
    assert native_sorts(lowered) == 1
    assert "stablehlo.sort" not in lowered.as_text()


@pytest.mark.parametrize("pass_params", [True, False])
def test_fusing_does_not_change_what_a_frozen_table_does(pass_params):
    tx = jx.sgd(0.1, 0.9, catch_up=False)
    moving = tx.init(PARAMS)._replace(trace=PARAMS)
    frozen = lambda params: loss(params | {"table": jax.lax.stop_gradient(params["table"])})

    def step(params, state, finish):
        updates, _ = tx.update(jax.grad(frozen)(params), state, params if pass_params else None)
        return finish(params, updates)

    fused, (apart, _) = (
        jx.sparsify(step)(PARAMS, moving, finish) for finish in (optax.apply_updates, with_norm)
    )
    assert_close(fused, apart)
