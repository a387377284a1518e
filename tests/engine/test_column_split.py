"""Slots of one number a row, for a table whose columns lie on several devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.compare import assert_close
from tests.training import EVERY, normal, run, train

TABLE, GRADS = normal(0, 8, 4), normal(1, 2, 8, 4)
SPEC = jax.P("rows", "columns")

with_row_slots = pytest.mark.parametrize(
    "tx",
    [EVERY[name]() for name in ("rowwise_adagrad", "rowwise_adam", "adamw_catch_up")],
    ids=["rowwise_adagrad", "rowwise_adam", "catch_up"],
)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("rows", "columns"), (request.param,) * 2)


def expected(tx):
    return run(lambda: train(tx, TABLE, GRADS)[0])


def assert_split(state):
    """Every slot by rows, and those that have columns by them too."""
    for x in jax.tree.leaves(state):
        if x.ndim == 2:
            assert x.sharding.shard_shape(x.shape) == (4, max(1, x.shape[1] // 2))


def placed(mesh):
    table = jax.device_put(TABLE, NamedSharding(mesh, SPEC))
    return table, jax.device_put(GRADS, NamedSharding(mesh, jax.P(None, *SPEC)))


@with_row_slots
def test_map_params_gives_shardings_that_fit(tx, mesh):
    table, grads = placed(mesh)
    shardings = optax.tree.map_params(
        tx,
        lambda _, sharding: sharding,
        jax.eval_shape(tx.init, TABLE),
        table.sharding,
        transform_non_params=lambda _: NamedSharding(mesh, jax.P()),
    )
    state = jax.device_put(tx.init(TABLE), shardings)
    assert_split(state)
    assert_close(
        run(lambda *x: train(tx, *x[:2], state=x[2])[0], table, grads, state), expected(tx)
    )


@with_row_slots
def test_init_follows_the_sharding_of_a_shape(tx, mesh):
    assert_split(tx.init(jax.ShapeDtypeStruct((8, 4), "f", sharding=NamedSharding(mesh, SPEC))))


@with_row_slots
def test_linen_finds_shardings_that_fit(tx, mesh):
    table, grads = (nn.Partitioned(x, tuple(SPEC)) for x in placed(mesh))
    shardings = nn.get_sharding(jax.eval_shape(tx.init, table), mesh)
    state = jax.jit(tx.init, out_shardings=shardings)(table)
    assert_split(state)
    found = run(lambda *x: train(tx, *x[:2], state=x[2])[0], table, grads, state)
    assert_close(found.value, expected(tx))


class Model(nnx.Module):
    def __init__(self):
        self.table = nnx.Param(jnp.asarray(TABLE), out_sharding=tuple(SPEC))


def gradient(model, values):
    return nnx.grad(lambda model: (model.table[...] * values).sum())(model)


@with_row_slots
def test_an_nnx_optimizer_shards_its_state(tx, mesh):
    @nnx.jit
    def step(model, optimizer, values):
        optimizer.update(model, gradient(model, values))

    with jax.set_mesh(mesh):
        model = Model()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        assert_split(nnx.state(optimizer))
        for values in GRADS:
            step(model, optimizer, values)
    assert_close(np.asarray(model.table[...]), expected(tx))


@with_row_slots
def test_a_state_of_nnx_variables_keeps_its_structure(tx, mesh):
    with jax.set_mesh(mesh):
        params, grads = nnx.state(Model()), gradient(Model(), GRADS[0])
        state = tx.init(params)
        _, new = jax.eval_shape(lambda *x: jx.step(tx, *x), grads, state, params)
    assert jax.tree.structure(new) == jax.tree.structure(state)
