"""A gradient never holds more rows than its table has."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_ext as jx
from tests.sparsify.common import assert_close, normal


def loss(table, ids):
    return jnp.tanh(table[ids]).sum()


def accumulated(table, batches):
    add = lambda total, ids: (total + jax.grad(loss)(table, ids) / ids.sum(), None)
    return lax.scan(add, jnp.zeros_like(table), batches)[0]


@jax.grad
def chunked(table, batches):
    add = jax.checkpoint(lambda total, ids: (total + loss(table, ids), None))
    return lax.scan(add, 0.0, batches)[0]


def in_python(table, batches):
    return sum(jax.grad(loss)(table, ids) for ids in batches[:8])


def summed_over_devices(table, batches):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    total = lambda table, ids: lax.psum(loss(table, ids), "data")
    specs = {"in_specs": (jax.P(), jax.P(None, "data")), "out_specs": jax.P()}
    return jax.grad(jax.shard_map(total, mesh=mesh, **specs))(table, batches[:1])


def step_with(gradient, tx):
    def step(table, state, batches):
        update, state = tx.update(gradient(table, batches), state, table)
        return optax.apply_updates(table, update), state

    return step


@pytest.mark.parametrize(
    ("gradient", "table", "batches"),
    [
        (accumulated, (32_000, 1024), (64, 8192)),
        (chunked, (1000, 128), (1000, 4096)),
        (jax.grad(loss), (24, 16), (32_768,)),
    ],
)
def test_the_temporaries_stay_under_twice_the_plain_steps(gradient, table, batches):
    tx, table = jx.adam(0.1), jax.ShapeDtypeStruct(table, np.float32)
    args = table, jax.eval_shape(tx.init, table), jax.ShapeDtypeStruct(batches, np.int32)

    def temporary_bytes(step):
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    step = step_with(gradient, tx)
    assert temporary_bytes(jx.sparsify(step, strict=True)) < 2 * temporary_bytes(step)


@pytest.mark.parametrize(
    "gradient", [accumulated, chunked, in_python, summed_over_devices, jax.grad(loss)]
)
def test_past_that_only_the_listed_rows_still_move(gradient):
    tx, table = jx.sgd(0.1, 0.5, catch_up=False), normal(12, 2)
    batches = np.random.default_rng(0).choice(
        [1, 4, 5, 11], (8, 16 if gradient is summed_over_devices else 4)
    )
    step, args = step_with(gradient, tx), (table, tx.init(table)._replace(trace=table), batches)
    listed = np.isin(np.arange(12), batches)[:, None]
    found, _ = jx.jit(step, strict=True)(*args)
    assert_close(found, np.where(listed, jax.jit(step)(*args)[0], table))


def test_grad_gives_at_most_one_id_for_each_row():
    grad = jx.grad(loss)(jnp.zeros((3, 1)), np.array([2, 0, 2, 2]))
    assert grad.ids.tolist() == [0, -1, 2] and grad.values[:, 0].tolist() == [1, 0, 3]


def test_a_chain_keeps_the_shape_of_a_gradient_with_more_ids_than_rows():
    tx = optax.apply_if_finite(jx.chain(optax.clip(2.5), jx.sgd(1.0)), 1)
    table, grad = jnp.zeros((3, 1)), jx.RowSparse([2, 0, 2, 2], np.ones((4, 1)), 3)
    assert jx.step(tx, grad, tx.init(table), table)[0][:, 0].tolist() == [-1, 0, -2.5]


def test_the_gradient_of_looked_up_rows_takes_their_memory():
    tx, table = jx.rowwise_adagrad(0.1), jax.ShapeDtypeStruct((100_000, 128), jnp.float32)

    def step(table, state, ids):
        return jx.step(tx, jax.grad(lambda x: (x[ids] ** 2).sum())(table), state, table)

    given = table, jax.eval_shape(tx.init, table), np.arange(1024)
    memory = jx.jit(step, donate_argnums=(0, 1)).lower(*given).compile().memory_analysis()
    copies = 1 if jax.__version_info__ >= (0, 11) else 2  # Earlier ones drop a barrier too soon.
    assert memory.temp_size_in_bytes < (copies + 0.5) * 1024 * 128 * 4
