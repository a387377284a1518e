import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_ext as jx
from tests.compare import assert_array_equal
from tests.sparsify.common import (
    IDS,
    ROWS,
    WIDTH,
    assert_close,
    assert_sparse_and_equal,
    normal,
    training_step,
    warnings_of,
)


@jax.custom_vjp
def doubled_lookup(table, ids):
    return table[ids]


doubled_lookup.defvjp(
    lambda table, ids: (table[ids], ids),
    lambda ids, g: (jax.ops.segment_sum(2 * g.reshape(-1, WIDTH), ids.ravel(), ROWS), None),
)


def scanned(fn, xs):
    return lax.scan(lambda total, x: (total + jnp.sin(fn(x)).sum(), None), 0.0, xs)[0]


def unit(table):
    return table / jnp.linalg.norm(table, axis=-1, keepdims=True)


NOT_PADDING = (np.arange(ROWS) != 0)[:, None]
LOOKUPS = {
    "indexing": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "scalar id": lambda t, i: t[i[0, 1]],
    "equinox": lambda t, i: jax.vmap(jax.vmap(eqx.nn.Embedding(weight=t)))(i),
    "the same in each round of a loop": lambda t, i: lax.map(lambda x: x * t[i], jnp.arange(3.0)),
    "twice": lambda t, i: t[i[0]] * t[i[1]],
    "some columns": lambda t, i: t[i, 2:5].sum() + t[i, 7].sum(),
    "bag": lambda t, i: (t[i] * (i > 0)[..., None] * jnp.arange(3.0)[:, None]).sum(1),
    "segment sum": lambda t, i: jax.ops.segment_sum(t[i.ravel()], i.ravel() % 2, 2),
    "scaled": lambda t, i: (t * 3 / i.sum() * np.arange(WIDTH))[i],
    "sliced": lambda t, i: t[:, 4:9][i].sum() + t[:, 0][i].sum(),
    "split": lambda t, i: jnp.split(t, 2, axis=1)[1][i],
    "normalised": lambda t, i: unit(t)[i],
    "padding row set": lambda t, i: t.at[0].set(0)[i],
    "padding slice set": lambda t, i: t.at[:1].set(0)[i],
    "padding row masked": lambda t, i: (t * NOT_PADDING)[i],
    "padding row chosen": lambda t, i: jnp.where(jnp.arange(ROWS)[:, None] == 0, 0, t * i.size)[i],
    "vmap": lambda t, i: jax.vmap(lambda i: t[i])(i),
    "jit": lambda t, i: jax.jit(lambda t: t[i] ** 2)(t),
    "checkpoint": lambda t, i: jax.checkpoint(lambda t: jnp.sin(unit(t)[i]))(t),
    "custom_vjp": doubled_lookup,
    "scan": lambda t, i: scanned(lambda i: t[i], i),
    "scans": lambda t, i: scanned(lambda i: scanned(lambda i: (2 * t)[i], i), i) + t[i].sum(),
    "cond": lambda t, i: lax.cond(i[0, 0] > 0, lambda: t[i].sum(), lambda: 1.0),
    "unused by the gradient": lambda t, i: t[i].sum() + lax.stop_gradient(t)[i + 1].sum() * 0,
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_lookup_stays_sparse(lookup):
    tx, table = optax.sgd(0.1), normal(ROWS, WIDTH)
    step = training_step(lambda t, i: jnp.sin(LOOKUPS[lookup](t, i)).sum(), tx)
    in_place = lookup != "scalar id" or jax.__version_info__ >= (0, 11)  # A limit in the docs.
    assert_sparse_and_equal(step, table, tx.init(table), IDS, in_place=in_place)


def test_a_lookup_in_a_window_of_each_stacked_table_is_right_and_is_reported():
    look_up = jax.vmap(lambda t, i: lax.dynamic_slice_in_dim(t, i[0] * 5, ROWS - 9)[i % 10])
    tx, tables = jx.adagrad(0.1), normal(2, ROWS, WIDTH)
    step = training_step(lambda t, i: jnp.sin(look_up(t, i)).sum(), tx)
    found, (message,) = warnings_of(step, tables, tx.init(tables), IDS)
    assert "scatter-add" in message
    assert_close(found, jax.jit(step)(tables, tx.init(tables), IDS))


def test_a_loss_that_is_linear_in_the_table_does_not_copy_it():
    tx, table = optax.sgd(0.1), normal(ROWS, WIDTH)
    step = training_step(lambda t, i: t[i].sum(), tx)
    assert_sparse_and_equal(step, table, tx.init(table), IDS)


def test_logging_one_element_of_the_table_does_not_copy_it():
    tx, table = jx.adagrad(0.1), normal(ROWS, WIDTH)
    step = training_step(lambda t, i: jnp.sin(t[i]).sum(), tx)
    logged = lambda table, state, ids: (*step(table, state, ids), table[3, 1])
    in_place = jax.__version_info__ >= (0, 11)  # A limit in the docs.
    assert_sparse_and_equal(logged, table, tx.init(table), IDS, in_place=in_place)


def test_a_cast_moves_past_the_lookup():
    tx, table = optax.sgd(0.1), normal(ROWS, WIDTH)
    step = training_step(lambda t, i: t.astype(jnp.bfloat16)[i].astype(float).sum(), tx)
    assert_sparse_and_equal(step, table, tx.init(table), IDS)


@pytest.mark.parametrize("gradient_dtype", [jnp.bfloat16, jnp.float32])
def test_a_bfloat16_table_is_updated_in_place(gradient_dtype):
    def step(table, state, ids):
        grad = jax.grad(lambda t: t[ids].astype(float).sum())(table).astype(gradient_dtype)
        return optax.apply_updates(table, -0.25 * grad), state

    table, in_place = normal(ROWS, WIDTH, dtype=jnp.bfloat16), jax.__version_info__ >= (0, 11)
    assert_sparse_and_equal(step, table, (), IDS, in_place=in_place, tolerance=1e-2)
    assert "Table-sized operations: none" in jx.explain(step)(table, (), IDS)


def test_tables_of_every_rank_stay_sparse():
    params = {"bias": normal(ROWS), "cube": normal(ROWS, 4, 4), "dense": normal(4)}
    loss = lambda p, i: jnp.sin(p["cube"][i] @ p["dense"] + p["bias"][i][..., None]).sum()
    tx = optax.sgd(0.1)
    assert_sparse_and_equal(training_step(loss, tx), params, tx.init(params), IDS)


def test_each_of_26_tables_of_one_shape_keeps_its_name():
    tables = {f"t{n:02}": normal(50, 4, seed=n) for n in range(26)}
    loss = lambda p: sum(t[IDS % 50].sum() for t in p.values()) + (p["t07"] ** 2).sum()
    with pytest.warns(UserWarning, match=r"p\['t07'\]") as caught:
        grads = jax.jit(jx.grad(loss))(tables)
    assert len(caught) == 1
    assert [name for name, g in grads.items() if not isinstance(g, jx.RowSparse)] == ["t07"]


@pytest.mark.parametrize(
    "lookup",
    [
        lambda t, i: t[i],
        lambda t, i: jnp.take(t, i, axis=0),
        lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
        lambda t, i: jnp.take(2 * t, i, axis=0, mode="fill", fill_value=3),
        lambda t, i: (2 * t)[i],
        lambda t, i: jax.vmap(eqx.nn.Embedding(weight=t))(i),
        lambda t, i: (2 * t)[i[1]] + t[i[0]],
    ],
)
def test_ids_outside_the_table_land_where_plain_jax_puts_them(lookup):
    table, ids = normal(8, 2), np.array([-1, 8, 3, -9], np.int32)
    loss = lambda t, i: (lookup(t, i) * jnp.arange(1.0, 5)[:, None]).sum()
    value, grad = jax.jit(jx.value_and_grad(loss))(table, ids)
    expected_value, expected_grad = jax.jit(jax.value_and_grad(loss))(table, ids)
    assert_close(value, expected_value, equal_nan=True)  # `jnp.take` fills with NaN.
    assert_close(grad.todense(), expected_grad)


def test_gathers_of_activations_neither_warn_nor_change():
    def loss(w, x, labels):
        hidden = x + jnp.tanh(x @ w)
        hidden = hidden + hidden[labels] + x[labels]
        picked = jnp.take_along_axis(hidden, labels[:, None], axis=1)
        return picked.sum() + jax.nn.log_softmax(hidden @ w)[jnp.arange(6), labels].sum()

    args = normal(6, 6), normal(6, 6, seed=1), np.array([0, 1, 1, 3, 5, 2])
    grad, warned = warnings_of(jax.grad(loss), *args)
    assert not warned
    assert_close(grad, jax.jit(jax.grad(loss))(*args))


def vmapped_layer(p, x, labels):
    logits = jax.vmap(lambda x: p["weight"] @ x + p["bias"])(x)
    return jnp.take_along_axis(logits, labels[:, None], 1).sum()


def one_example(p, x, labels):
    return jax.nn.log_softmax(p["weight"] @ x[0] + p["bias"])[labels[0]]


def batch_of_one(p, x, labels):
    return (x[:1] @ p["weight"].T + p["bias"])[jnp.arange(1), labels[:1]].sum()


def last_positions(p, x, labels):
    return jnp.tanh(x[:1, None] + p["weight"][None])[:, labels].sum()


def diagonal(p, x, labels):
    return jnp.diag(p["weight"][:4]).sum() + jnp.square(p["weight"]).sum()


@pytest.mark.parametrize(
    "loss", [vmapped_layer, one_example, batch_of_one, last_positions, diagonal]
)
def test_picking_from_a_layers_output_makes_no_table_of_its_weights(loss):
    tx, params = jx.sgd(0.1, 0.9), {"weight": normal(30, 4), "bias": normal(30)}
    step = training_step(lambda p, batch: loss(p, *batch), tx)
    args = params, tx.init(params)._replace(trace=params), (normal(3, 4), np.array([1, 7, 7]))
    assert_close(jx.jit(step, strict=True)(*args), jax.jit(step)(*args))


def test_a_model_with_no_lookups_lowers_to_the_same_program():
    def loss(w, batch):
        logits = jnp.where(batch[0][:, :3] > -1, jax.checkpoint(jnp.tanh)(batch[0] @ w), -9)
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
        return entropy.sum() + logits[jnp.arange(5), batch[1]].sum()

    tx, w = optax.chain(optax.clip_by_global_norm(1), jx.adam(0.1)), normal(4, 3)
    step, args = training_step(loss, tx), (w, tx.init(w), (normal(5, 4), np.arange(5) % 3))
    ours, theirs = (jit(step).lower(*args).as_text() for jit in (jx.jit, jax.jit))
    names_of_results = re.compile('"result.*?"')
    assert names_of_results.sub("", ours) == names_of_results.sub("", theirs)


def test_a_loop_under_vmap_may_draw_the_ids():
    draw = jax.vmap(lambda i: lax.while_loop(lambda i: i < 5, lambda i: i + 3, i))
    tx, table = optax.sgd(0.1), normal(8, 2)
    step = training_step(lambda t, i: jnp.sin(t[draw(i)]).sum(), tx)
    assert_sparse_and_equal(step, table, tx.init(table), np.arange(8) // 2)


def test_grad_follows_jax_in_argnums_and_aux():
    loss = lambda scale, table, ids: ((scale * table[ids]).sum(), {"note": "kept", "n": ids.sum()})
    (by_scale, by_table), aux = jx.grad(loss, (0, 1), has_aux=True)(2.0, np.ones((8, 1)), IDS % 8)
    assert (by_scale, aux["note"], aux["n"]) == (6, "kept", 23)
    assert_array_equal(by_table.todense()[:, 0], [2, 4, 0, 0, 0, 0, 0, 6])
