import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.sparsify.common import (
    ROWS,
    TABLE_BYTES,
    WIDTH,
    assert_close,
    normal,
    temporary_bytes,
    training_step,
)

P = jax.P
PARAMS = {"table": normal(ROWS, WIDTH), "head": normal(WIDTH)}
IDS = np.array([[1, 7], [7, 0], [2999, 1], [5, 5]], np.int32)
TX = optax.chain(optax.clip_by_global_norm(1.0), jx.adam(0.1))


def loss(params, ids):
    return (jnp.tanh(params["table"][ids]) @ params["head"]).mean()


@pytest.fixture(scope="module")
def state():
    return jax.device_get(jax.jit(lambda p: TX.update(p, TX.init(p))[1])(PARAMS))


@pytest.fixture(scope="module")
def joined(state):
    return jx.jit(training_step(loss, TX), strict=True)(PARAMS, state, IDS)


def mesh_of(kind):
    return jax.make_mesh((4,), ("data",), axis_types=(kind,))


def assert_row_sized(step, args, expected, **options):
    compiled = jax.jit(step, donate_argnums=(0, 1), **options).lower(*args).compile()
    results = re.findall(
        r"= (.*?) (?:all-\w+|reduce-scatter|collective-permute)\(", compiled.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", "".join(results))
    assert 0 < max(math.prod(map(int, shape.split(","))) for shape in shapes) < ROWS / 4
    assert temporary_bytes(compiled) < TABLE_BYTES / 8
    assert_close(compiled(*args), expected)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("table_spec", [P(), P("data")], ids=["replicated", "sharded"])
def test_plain_jit_with_a_sharded_batch(kind, table_spec, state, joined):
    mesh = mesh_of(kind)
    place = lambda x: jax.device_put(x, NamedSharding(mesh, table_spec if x.ndim == 2 else P()))
    ids = jax.device_put(IDS, NamedSharding(mesh, P("data")))
    out = NamedSharding(mesh, P("data")) if kind == AxisType.Explicit else None
    explicit = lambda p, i: (
        jnp.tanh((1 * p["table"]).at[i].get(out_sharding=out)) @ p["head"]
    ).mean()
    with jax.set_mesh(mesh):
        step = jx.sparsify(training_step(explicit, TX), strict=True)
        assert_row_sized(step, (*jax.tree.map(place, (PARAMS, state)), ids), joined)


def test_an_explicit_mesh_that_is_never_set(state, joined):
    mesh = mesh_of(AxisType.Explicit)
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    explicit = lambda p, i: (jnp.tanh(p["table"].at[i].get(out_sharding=split)) @ p["head"]).mean()
    args = *jax.device_put((PARAMS, state), whole), jax.device_put(IDS, split)
    assert_row_sized(jx.sparsify(training_step(explicit, TX), strict=True), args, joined)


def test_shardings_given_only_to_jit():
    mesh, tx = mesh_of(AxisType.Auto), jx.sgd(0.1)
    step, args = training_step(loss, tx), (PARAMS, jax.device_get(tx.init(PARAMS)), IDS)
    shardings = tuple(NamedSharding(mesh, spec) for spec in (P(), P(), P("data")))
    assert_row_sized(
        jx.sparsify(step, strict=True), args, jax.jit(step)(*args), in_shardings=shardings
    )


def summed_by_autodiff(params, state, ids):
    return training_step(lambda p, i: jax.lax.pmean(loss(p, i), "data"), TX)(params, state, ids)


def averaged_by_all_mean(params, state, ids):
    local = jax.lax.pcast(params, "data", to="varying")
    value, grads = jx.all_mean(jax.value_and_grad(loss)(local, ids), "data", num_samples=len(ids))
    return *jx.step(TX, grads, state, params), value


def averaged_in_the_chain(params, state, ids):
    value, grads = jax.value_and_grad(loss)(jax.lax.pcast(params, "data", to="varying"), ids)
    mean = jx.aggregate("data")
    params, (_, state) = jx.step(optax.chain(mean, TX), grads, (mean.init(params), state), params)
    return params, state, jax.lax.pmean(value, "data")


@pytest.mark.sweep(5)
@pytest.mark.parametrize("step", [summed_by_autodiff, averaged_by_all_mean, averaged_in_the_chain])
@pytest.mark.parametrize("decorator", ["inside", "outside"])
def test_a_step_under_shard_map_equals_that_on_one_device(step, decorator, state, joined):
    mesh = mesh_of(AxisType.Explicit)
    mapped = jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    sparsify = lambda fn: jx.sparsify(fn, strict=True)
    step = mapped(sparsify(step)) if decorator == "inside" else sparsify(mapped(step))
    place = lambda x, *spec: jax.device_put(x, NamedSharding(mesh, P(*spec)))
    assert_row_sized(step, (place(PARAMS), place(state), place(IDS, "data")), joined)


def test_the_gradient_of_a_shard_map(state, joined):
    mesh = mesh_of(AxisType.Auto)
    mean = lambda p, i: jax.lax.pmean(loss(p, i), "data")
    mapped = jax.shard_map(mean, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    args = jax.device_put((PARAMS, state, IDS), NamedSharding(mesh, P()))
    assert_row_sized(jx.sparsify(training_step(mapped, TX), strict=True), args, joined)


def test_a_step_under_pmap_equals_that_on_one_device(state, joined):
    def step(params, state, ids):
        value, grads = jx.all_mean(jax.value_and_grad(loss)(params, ids), "data")
        return *jx.step(TX, grads, state, params), value

    results = jax.pmap(jx.sparsify(step, strict=True), "data", in_axes=(None, None, 0))(
        PARAMS, state, IDS
    )
    assert_close(jax.tree.map(lambda x: np.asarray(x)[3], results), joined)
