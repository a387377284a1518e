"""Programs that are easy to get wrong in silence."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify

import jaxopt_ext as jx
from jaxopt_ext._core import jax_internals
from jaxopt_ext._sparsify import primitives
from tests.sparsify.common import assert_close, normal, training_step, warnings_of

TABLE, IDS = normal(8, 3), np.array([1, 5, 1])


def gradient(table, ids=IDS):
    return jax.grad(lambda t: t[ids].sum())(table)


def in_scan(step, batches):
    lax.scan(lambda _, ids: (step(ids), None), None, batches)


def in_python(wrap):
    return lambda step, batches: [wrap(step)(ids) for ids in batches]


def in_cond(step):
    return lambda ids: lax.cond(ids[0] > 0, step, lambda _: None, ids)


@pytest.mark.parametrize("loop", [in_scan, in_python(jax.jit), in_python(in_cond)])
def test_a_body_with_no_results_runs_once(loop):
    def epoch(ref, batches):
        def step(ids):
            ref[...] -= gradient(ref[...], ids)

        loop(step, batches)

    ref = jax.new_ref(jnp.zeros((4, 1)))
    jx.jit(epoch, strict=True)(ref, np.array([[1], [2]]))
    assert ref[...].ravel().tolist() == [0, -1, -1, 0]


@jax.custom_vjp
def with_gram(table, matrix):
    return table


with_gram.defvjp(lambda t, m: (t, None), lambda _, g: (g, jnp.einsum("ij,ik->jk", g, g)))


CORNERS = {
    "apply before a lookup": lambda t, s: t.at[1].apply(jnp.negative)[IDS],
    "apply to a gradient": lambda t, s: t - gradient(t).at[0].apply(jnp.cos).at[1].apply(jnp.tanh),
    "a negative limit": lambda t, s: t + jnp.clip(gradient(t), -s, s),
    "squares added to what is no accumulator": lambda t, s: (
        t - jnp.minimum(gradient(t), t + (t * s) ** 2)
    ),
    "a gradient times itself in the backward pass": lambda t, s: jax.grad(
        lambda t, m: with_gram(t, m)[IDS].sum(), (0, 1)
    )(t, jnp.eye(3))[1],
    "the largest 8-bit float": lambda t, s: gradient(t).astype(jnp.float8_e4m3fn).max(),
    "bits in common": lambda t, s: lax.reduce_and(gradient(t).astype(int) * 8 + 6, (0, 1)),
    "a minimum when every row is listed": lambda t, s: gradient(t, np.arange(8)).min(0),
    "a minimum when ids repeat": lambda t, s: gradient(t, np.arange(9) % 8).min(0),
    "a sum when every row is listed": lambda t, s: (1 / gradient(t, np.arange(8))).sum(),
    "the sign of zero": lambda t, s: (1 / -jnp.abs(gradient(t))).max(),
    "large integers": lambda t, s: (
        (gradient(t) * 2**24).astype(int) + gradient(t, IDS[:1]).astype(int)
    ).max(),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_gives_the_plain_result(name):
    fn = CORNERS[name]
    assert_close(warnings_of(fn, TABLE, -1.0)[0], jax.jit(fn)(TABLE, -1.0), 1e-9)


def test_a_parameter_that_no_rule_was_written_for_stops_the_rules(monkeypatch):
    unaware = primitives.Known(primitives.Role.ELEMENTWISE, "", primitives.axes.elementwise)
    monkeypatch.setitem(primitives.TABLE, "integer_pow", unaware)
    result, (message,) = warnings_of(lambda t: t - gradient(t) ** 3, TABLE)
    assert "integer_pow" in message
    assert_close(result, TABLE - gradient(TABLE) ** 3)


def test_a_jax_that_hides_the_backward_pass_is_refused(monkeypatch):
    monkeypatch.setattr(jax_internals, "_read_name_stack", lambda names: (False, False))
    jax_internals._check_name_stacks.cache_clear()
    with pytest.raises(RuntimeError, match="cannot recognise the backward pass"):
        jx.sparsify(gradient)(TABLE)


@pytest.mark.parametrize("stock", [optax.sgd(1.0, 0.9), optax.rmsprop(1.0)])
@pytest.mark.parametrize("decorator", ["inside", "outside"])
def test_the_derivative_of_a_lazy_step_is_lazy(stock, decorator):
    listed = np.isin(np.arange(8), IDS)[:, None]

    def total(scale, tx, keep):
        state = jax.tree.map(lambda x: scale * jnp.ones_like(x), tx.init(TABLE))
        update, new = tx.update(scale * gradient(TABLE), state, TABLE)
        leaves = jax.tree.leaves(jax.tree.map(keep, (update, new), (0 * update, state)))
        return sum(jnp.sin(x).sum() for x in leaves)

    lazy = lambda scale: total(scale, jx.lazy(stock), lambda new, old: new)
    by_hand = lambda scale: total(scale, stock, lambda new, old: jnp.where(listed, new, old))
    slope = jax.value_and_grad(jx.sparsify(lazy) if decorator == "inside" else lazy)
    found, _ = warnings_of(slope, jnp.float32(0.5))
    assert_close(found, jax.jit(jax.value_and_grad(by_hand))(jnp.float32(0.5)))


@pytest.mark.parametrize(
    "stock",
    [
        optax.chain(optax.apply_every(2), optax.sgd(0.1)),
        optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(),
    ],
    ids=["apply_every", "MultiSteps"],
)
def test_lazy_around_an_accumulator_loses_nothing_and_says_so(stock):
    def run(tx, as_given):
        table = jnp.zeros((4, 1))
        state = tx.init(table)
        for row in (0, 1):
            grad = as_given(jx.RowSparse([row], np.ones((1, 1)), 4))
            table, state = jx.step(tx, grad, state, table)
        return table

    with pytest.warns(UserWarning, match="around an accumulator"):
        lazy = jax.jit(lambda: run(jx.lazy(stock), lambda grad: grad))()
    assert_close(lazy, jax.jit(lambda: run(stock, jx.RowSparse.todense))())


@pytest.mark.parametrize("make", [optax.adan, partial(optax.rmsprop, momentum=0.5)])
def test_clipping_a_joined_schedule_or_a_special_first_step_is_no_accumulator(make):
    rate = optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)
    tx = jx.lazy(optax.chain(optax.clip_by_global_norm(1.0), make(rate)))
    step = training_step(lambda t, i: t[i].sum(), tx)
    assert not warnings_of(step, TABLE, tx.init(TABLE), IDS)[1]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("tx", [optax.adagrad(0.1), jx.lazy(optax.lion(0.1)), jx.adam(0.1)])
@pytest.mark.parametrize("ids", [IDS, np.tile(IDS, 4)], ids=["few ids", "more ids than rows"])
def test_index_checks_pass_on_valid_ids_only(tx, ids):
    tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    step = training_step(lambda t, i: jnp.sin(t[i] * t[-1]).sum() + t[i + 1].sum(), tx)
    checked = jax.jit(checkify.checkify(jx.sparsify(step, strict=True), checkify.index_checks))
    assert checked(TABLE, tx.init(TABLE), ids)[0].get() is None
    assert "out-of-bounds" in checked(TABLE, tx.init(TABLE), ids + 8)[0].get()


def test_decorating_twice_changes_nothing():
    tx = jx.adam(0.1)
    step = training_step(
        lambda t, i: jnp.sin(t[i][::-1][i % 3]).sum() + t[jnp.tile(i, 4)].sum(), tx
    )
    once, args = jx.sparsify(step, strict=True), (TABLE, tx.update(TABLE, tx.init(TABLE))[1], IDS)
    assert_close(jx.jit(once, strict=True)(*args), jax.jit(once)(*args))


@pytest.mark.parametrize(
    "setting", [partial(jax.enable_x64, True), partial(jax.numpy_rank_promotion, "raise")]
)
def test_a_padded_table_under_other_settings(setting):
    tx, table = jx.adagrad(0.1), normal(100, 3)
    padded = lambda t: jnp.pad(t, ((1, 0), (2, 0)))
    step = training_step(lambda t, i: jnp.sin(padded(t)[i]).sum(), tx)
    with setting():
        args = table, tx.init(table), np.array([1, 5, 1], np.int32)
        assert_close(jx.jit(step, strict=True)(*args), jax.jit(step)(*args))


def test_outside_jit_a_cond_gives_arrays_of_its_own():
    def step(table, other, flag):
        kept = lax.cond(flag, lambda: (other, other, 1.0), lambda: (-other, 2 * other, 0.0))
        return table - gradient(table), kept

    other = jnp.ones(3)
    _, kept = jx.sparsify(step)(TABLE, other, np.True_)
    assert all(isinstance(x, jax.Array) for x in kept)
    assert len({x.unsafe_buffer_pointer() for x in (other, *kept)}) == 4
