"""A table that is split by rows trains as on one device, and its gradient is never gathered."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxopt_ext as jx
from tests.compare import assert_close, assert_same_bits
from tests.exchange.common import (
    AUTO,
    BATCH,
    EXPLICIT,
    LENGTH,
    ROWS,
    WIDTH,
    Split,
    adam,
    assert_stays_with_owners,
    bags,
    clipped,
    hard_ids,
    loss_of,
    model,
    rows,
    take,
    train,
)
from tests.exchange.random_cases import check_random_case
from tests.sparsify.common import normal, training_step

SPLITS = Split((EXPLICIT,)), Split((AUTO,))
HELD = {"table": BATCH * LENGTH, "head": None}

OPTIMIZERS = {
    "clipped adamw": clipped(adam()),
    "sgd with momentum": jx.sgd(0.1, 0.9, weight_decay=0.01),
    "a step on every row": clipped(jx.sgd(0.1, 0.9, lazy=False)),
    "adadelta": jx.adadelta(1.0, eps=1e-3),
    "adagrad in XLA": clipped(jx.adagrad(0.1, implementation="xla")),
    "row-wise adagrad": jx.rowwise_adagrad(0.1),
    "row-wise adam": jx.rowwise_adam(0.01, eps=1e-2),
    "ftrl": jx.ftrl(0.1, l1=1e-3),
    "group ftrl": jx.group_ftrl(0.1),
    "averaged": jx.averaged(adam(), 0.9),
    "stock sgd": clipped(optax.sgd(0.1)),
    "lazy stock adagrad": jx.lazy(optax.adagrad(0.1)),
}


@pytest.mark.sweep(6)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_on_any_ids(name):
    split, tx = SPLITS[list(OPTIMIZERS).index(name) % 2], OPTIMIZERS[name]
    is_lazy = name in ("ftrl", "group ftrl")
    assert_stays_with_owners(train(split, training_step(loss_of(rows), tx), tx, is_lazy=is_lazy))


def weighted(params, ids):
    return jnp.einsum("bl,blw->bw", jnp.cos(1.0 * ids), take(params["table"], ids))


def masked_mean(params, ids):
    found = take(params["table"], ids, mode="fill", fill_value=0, wrap_negative_indices=False)
    return jnp.where((ids >= 0)[..., None], found, 0).mean(1)


def jagged(params, ids):
    owners = np.sort(np.random.default_rng(0).integers(BATCH, size=ids.size))
    return jax.ops.segment_sum(params["table"][ids.ravel()], owners, BATCH)


def linen(params, ids):
    def embed(table, ids):
        layer = nn.Embed(ROWS, WIDTH)
        return jnp.sin(layer.apply({"params": {"embedding": table}}, ids % ROWS)).sum(1)

    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    embed = jax.sharding.auto_axes(embed, out_sharding=P("x")) if is_explicit else embed
    return embed(params["table"], ids)


def pooled_outside_auto_axes(params, ids):
    look_up = lambda table, ids: table[ids]
    if jax.sharding.get_abstract_mesh().explicit_axes:
        look_up = jax.sharding.auto_axes(look_up, out_sharding=P("x"))
    return look_up(params["table"], ids).mean(1)


def one_by_one(params, ids):
    """As Equinox's `Embedding` is used."""
    return jnp.sin(jax.vmap(jax.vmap(lambda id: params["table"][id]))(ids)).sum(1)


def three_times(params, ids):
    """Its lookups overflow in different steps, and have rows in common."""
    return rows(params, ids) * rows(params, ids[:, :3] // 2) + bags(params, ids)


@pytest.mark.sweep(12)
@pytest.mark.parametrize(
    ("encode", "kind"),
    [
        (three_times, EXPLICIT),
        (weighted, EXPLICIT),
        (masked_mean, EXPLICIT),
        (jagged, AUTO),
        (linen, AUTO),
        (linen, EXPLICIT),
        (one_by_one, AUTO),
        (pooled_outside_auto_axes, EXPLICIT),
        (lambda params, ids: jnp.sin(params["table"][ids.T]).sum(0), AUTO),
    ],
)
def test_lookups_as_models_write_them(encode, kind):
    tx = clipped(adam())
    assert_stays_with_owners(train(Split((kind,)), training_step(loss_of(encode), tx), tx))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "table", "batch", "encode"),
    [
        ((EXPLICIT, EXPLICIT), P("y"), P("x"), rows),
        ((AUTO, AUTO), P("x"), P(("x", "y")), bags),
        ((EXPLICIT, AUTO), P("x", "y"), P("x"), rows),
        ((AUTO, AUTO), P(("y", "x")), P("x", "y"), rows),
    ],
)
def test_a_second_mesh_axis(kinds, table, batch, encode):
    tx = clipped(adam())
    compiled = train(Split(kinds, (2, 2), table, batch), training_step(loss_of(encode), tx), tx)
    assert_stays_with_owners(compiled, most=0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tx"),
    [(jnp.bfloat16, clipped(jx.adagrad(0.1))), (jnp.float16, jx.adagrad(0.1))],
    ids=["bfloat16", "float16"],
)
def test_sixteen_bit_tables(dtype, tx):
    step = training_step(loss_of(rows), tx)
    # Optax's dense gradient adds repeats in 16 bits, and so is far less exact than ours.
    compiled = train(Split(), step, tx, model(dtype), is_lazy=True, tolerance=2**-7)
    assert_stays_with_owners(compiled)


@pytest.mark.slow
def test_a_table_with_fewer_rows_than_ids():
    tx = clipped(adam())
    step = training_step(loss_of(rows), tx)
    assert_stays_with_owners(train(Split(), step, tx, model(rows=240), hard_ids(240)))


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS, ids=["explicit", "auto"])
def test_multi_steps_holds_rows_where_they_are(split):
    tx = jx.multi_steps(clipped(adam()), 2, HELD)

    def step(params, state, ids):
        state = jx.reset_rows(tx, state, params, {"table": jnp.arange(40), "head": None})
        return training_step(loss_of(linen), tx)(params, state, ids)

    compiled = train(split, step, tx, is_lazy=True)
    assert_stays_with_owners(compiled, most=0.9)  # A step sends the rows of two calls.


@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "x")])
@pytest.mark.parametrize("split", SPLITS, ids=["explicit", "auto"])
def test_multi_steps_has_the_same_shapes_if_init_is_traced(split, spec):
    tx, params = jx.multi_steps(jx.sgd(0.1), 2, HELD), split._replace(table=spec).placed(model())
    traced, eager = jax.eval_shape(tx.init, params), tx.init(params)
    assert jax.tree.map(np.shape, traced) == jax.tree.map(np.shape, eager)


def test_a_constraint_may_move_an_axis_from_the_rows_to_the_columns():
    split, table, ids = SPLITS[1], model()["table"], hard_ids()["sorted"]
    by_columns = jax.NamedSharding(split.mesh, P(None, "x"))
    look_up = jx.jit(lambda table, ids: jax.lax.with_sharding_constraint(table, by_columns)[ids])
    assert_same_bits(look_up(split.put(table, P("x")), split.put(ids, P("x"))), table[ids])


@pytest.mark.slow
def test_multi_steps_goes_on_between_one_device_and_four_in_the_middle_of_a_step():
    tx, split, (a, b, c, *_) = (
        jx.multi_steps(jx.adagrad(0.1), 3, HELD),
        Split(),
        hard_ids().values(),
    )
    step = jx.jit(training_step(loss_of(rows), tx), donate_argnums=(0, 1))
    expected = model(), tx.init(model())
    for ids in a, b, c:
        *expected, _ = step(*expected, ids)

    params, state = jax.device_get(step(model(), tx.init(model()), a)[:2])
    with jax.set_mesh(split.mesh):
        params, state = jx.migrate(tx, state, split.placed(params))
        assert state.acc_grads["table"].sharding.spec[0] == "x"
        params, state, _ = step(params, state, split.put(b, P("x")))
        tx = jx.multi_steps(jx.adagrad(0.1), 3, HELD | {"table": 1200})
        params, state = jax.device_get((params, jx.resize(tx, state, params)))
    params, state = jx.migrate(tx, state, params)
    assert_close(step(params, state, c)[0], expected[0])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_step_is_skipped_if_only_the_sum_over_devices_overflows(is_scaled):
    """Each term is 2e36, and each device has at most 120 for a row. Only 170 of them overflow."""

    def loss(params, ids):
        return (take(params["table"], ids) * (1.0 if is_scaled else 2e36)).sum()

    def step(params, state, ids):
        scale = 2e36 + 0 * params["head"][0] if is_scaled else 1.0
        grads = jax.grad(lambda x: loss(x, ids) * scale)(params)
        grads = jax.tree.map(lambda x: x / scale, grads) if is_scaled else grads
        params, state = jx.step(tx, grads, state, params)
        return params, state, state.total_notfinite

    tx = optax.apply_if_finite(jx.sgd(0.01 if is_scaled else 1e-37), 9)
    spread = hard_ids()["distinct, on the last owner"]
    overflowing = np.where(np.arange(LENGTH) < 5, 7, spread)
    batches = {"first": spread, "overflowing": overflowing, "last": spread[::-1]}
    compiled = train(Split(), step, tx, batches=batches, expected_losses=[0, 1, 1])
    assert_stays_with_owners(compiled, most=0.9)  # The sums before and after scaling go together.


@pytest.mark.slow
def test_a_nan_on_one_device_reaches_every_row_through_clipping():
    tx, batches = clipped(adam()), dict(list(hard_ids().items())[:3])
    batches["all equal"][-1, -1] = 10 * ROWS
    step = training_step(
        loss_of(lambda x, ids: jnp.sin(take(x["table"], ids, mode="fill")).sum(1)), tx
    )
    train(Split(), step, tx, batches=batches, equal_nan=True)


@pytest.mark.slow
def test_microbatches_in_a_scan():
    tx = clipped(adam())

    def step(params, state, ids):
        def add(total, part):
            loss, grads = jax.value_and_grad(loss_of(rows))(params, part)
            return jax.tree.map(jnp.add, total, grads), loss

        parts = ids.reshape(BATCH, 2, -1).swapaxes(0, 1)
        grads, losses = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)
        return *jx.step(tx, grads, state, params), losses.sum()

    assert_stays_with_owners(train(Split(), step, tx))


@pytest.mark.slow
def test_a_vocabulary_gives_the_rows():
    tx, vocab = adam(), jx.vocabulary(1500)
    params = {"table": normal(1536, WIDTH), "head": normal(WIDTH)}

    def step(params, state, keys):
        state, vocab = state
        vocab, ids, fresh = vocab.assign(keys)
        params, state = jx.renew_rows(
            tx,
            state,
            params,
            {"table": fresh, "head": None},
            jax.nn.initializers.ones,
            jax.random.key(0),
        )
        params, state, loss = training_step(loss_of(rows), tx)(params, state, ids)
        return params, (state, vocab), loss

    both = optax.GradientTransformation(lambda x: (tx.init(x), jax.tree.map(jnp.copy, vocab)), None)
    batches = {name: jx.split_keys(ids) for name, ids in hard_ids().items()}
    assert_stays_with_owners(train(Split((AUTO,)), step, both, params, batches))


@pytest.mark.slow
def test_what_the_owners_cannot_do_alone_is_still_right():
    tx = jx.multi_steps(optax.chain(optax.clip(1e-3), adam()), 2, HELD)
    doubled = lambda params, ids: rows({"table": 2 * params["table"]}, ids)
    train(Split(), training_step(loss_of(doubled), tx), tx, is_lazy=True)


def test_the_bits_do_not_vary():
    split, tx = Split(), OPTIMIZERS["clipped adamw"]
    step = jx.jit(training_step(loss_of(rows), tx), donate_argnums=(0, 1))

    def run():
        params = split.placed(model())
        carry = params, tx.init(params)
        for ids in hard_ids().values():
            *carry, _ = step(*carry, split.put(ids, P("x")))
        return carry

    with jax.set_mesh(split.mesh):
        assert_same_bits(run(), run())


@pytest.mark.sweep(3)
@pytest.mark.parametrize(("devices", "seed"), [(3, 0), (2, 1), (4, 2)])
def test_random_cases(devices, seed):
    check_random_case(devices, seed)


@pytest.mark.slow
def test_random_cases_on_eight_devices(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    subprocess.run([sys.executable, "-m", "tests.exchange.random_cases", "8", "3", "5"], check=True)
