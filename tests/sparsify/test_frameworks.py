import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import jaxopt_ext as jx
from examples import numpyro as example
from jaxopt_ext._sparsify.deferred.arrays import DeferredArray
from tests.sparsify.common import (
    IDS,
    ROWS,
    WIDTH,
    assert_close,
    assert_sparse_and_equal,
    normal,
)

TX = optax.chain(optax.clip_by_global_norm(1.0), jx.adagrad(optax.linear_schedule(0.1, 0, 9)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_linen_train_state(dtype):
    model = nn.Sequential([nn.Embed(ROWS, WIDTH, dtype=dtype), nn.Dense(1)])
    params = jax.jit(model.init)(jax.random.key(0), IDS)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=TX).replace(step=np.int32(0))

    def step(state, _, ids):
        grads = jax.grad(lambda p: jnp.sin(state.apply_fn(p, ids)).sum())(state.params)
        return state.apply_gradients(grads=grads), ()

    assert_sparse_and_equal(step, state, (), IDS, tolerance=1e-5 if dtype == jnp.float32 else 1e-3)


def test_an_equinox_model_stays_sparse_under_its_filters():
    embedding = eqx.nn.Embedding(weight=jnp.asarray(normal(ROWS, WIDTH)))
    model = embedding, eqx.nn.Lambda(jax.nn.gelu), jnp.ones(WIDTH)

    def step(model, state, ids, label):
        loss = lambda m: (m[1](jax.vmap(m[0])(ids)) @ m[2]).sum()
        updates, state = TX.update(eqx.filter_grad(loss)(model), state, model)
        return eqx.apply_updates(model, updates), state, label

    args = model, TX.init(eqx.filter(model, eqx.is_array)), IDS[0], "kept"
    sparse = eqx.filter_jit(jx.sparsify(step, strict=True))
    result = sparse(*args)
    assert result[2] == "kept" and result[0][1].fn is jax.nn.gelu
    assert_close(*(eqx.filter(r, eqx.is_array) for r in (result, eqx.filter_jit(step)(*args))))
    assert "Table-sized operations: none" in jx.explain(sparse)(*args)


class Tower(nnx.Module):
    def __init__(self, embed, rngs):
        self.embed = embed
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, ids):
        return self.dropout(self.norm(self.embed(ids)))


class TwoTowers(nnx.Module):
    def __init__(self, rngs):
        embed = nnx.Embed(ROWS, WIDTH, rngs=rngs)
        self.left, self.right = Tower(embed, rngs), Tower(embed, rngs)


def nnx_step(model, optimizer, metrics, ids):
    loss = lambda m: jnp.sin(m.left(ids[0]) * m.right(ids[1])).sum()
    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    metrics.update(values=value)
    return value


def nnx_objects():
    model = TwoTowers(nnx.Rngs(0))
    return model, nnx.Optimizer(model, TX, wrt=nnx.Param), nnx.metrics.Average()


def variables_after_three_steps(step):
    objects = nnx_objects()
    losses = [step(*objects, IDS + n % 2 * (IDS < 9)) for n in range(3)]
    assert objects[0].left.embed is objects[0].right.embed
    plain = lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x
    return jax.tree.map(plain, (losses, jax.tree.leaves(nnx.state(objects))))


@pytest.fixture(scope="module")
def undecorated():
    return variables_after_three_steps(nnx.jit(nnx_step))


@pytest.mark.parametrize("order", ["inside", "outside", "jx.jit"])
def test_nnx_variables_end_as_without_the_decorator(order, undecorated):
    if order == "inside":
        step = nnx.jit(jx.sparsify(nnx_step, strict=True), donate_argnums=(0, 1))
    elif order == "outside":
        step = jx.sparsify(nnx.jit(nnx_step, donate_argnums=(0, 1)), strict=True)
    else:
        step = jx.jit(nnx_step, donate_argnums=(0, 1), strict=True)
    assert_close(variables_after_three_steps(step), undecorated, tolerance=1e-4)


def test_an_nnx_model_that_is_called_between_steps_gives_the_rows_of_optax():
    def rows_after_training(library, jit):
        model = nnx.Embed(3000, WIDTH, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, library.adamw(0.1, weight_decay=0.1), wrt=nnx.Param)

        @jit(donate_argnums=(0, 1))
        def step(model, optimizer, ids):
            optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(ids)).sum())(model))

        for ids in np.arange(12).reshape(6, 2):
            step(model, optimizer, ids)
        is_deferred = isinstance(model.embedding.get_value(), DeferredArray)
        return is_deferred, model(np.arange(20))

    is_deferred, found = rows_after_training(jx, jx.jit)
    assert is_deferred
    assert_close(found, rows_after_training(optax, nnx.jit)[1], tolerance=1e-4)


def test_an_nnx_state_is_a_value_as_under_jax_jit():
    definition, first = nnx.split(nnx_objects())

    def step(state, ids):
        objects = nnx.merge(definition, state)
        nnx_step(*objects, ids)
        return nnx.state(objects)

    second = jx.jit(step, strict=True)(first, IDS)
    assert first[1]["step"][...] == 0 and second[1]["step"][...] == 1


def test_explaining_an_nnx_step_changes_nothing():
    objects = nnx_objects()
    step = nnx.jit(jx.sparsify(nnx_step), donate_argnums=(0, 1))
    report = jx.explain(step)(*objects, IDS)
    assert "embedding" in report and "operations: none" in report and "complete" in report
    assert objects[1].step[...] == 0


def test_nnx_attributes_and_new_objects_are_carried():
    def change(model):
        model.eval()
        model.extra = nnx.Param(jnp.ones(2))
        return model.left, nnx.Param(jnp.zeros(1))

    model = TwoTowers(nnx.Rngs(0))
    left, new = jx.sparsify(change)(model)
    assert left is model.left and left.dropout.deterministic
    assert model.extra[...].tolist() == [1, 1] and new[...].tolist() == [0]


def test_an_nnx_argument_that_is_only_read_may_come_from_an_outer_trace():
    teacher = nnx.Embed(8, 2, rngs=nnx.Rngs(0))
    read = jx.sparsify(lambda model, ids: model(ids))
    assert_close(jax.jit(lambda ids: read(teacher, ids))(IDS % 8), teacher(IDS % 8))


def test_a_mutation_that_cannot_be_carried_raises():
    counter = nnx.Variable(jnp.zeros(()))

    def count(x):
        counter[...] += x

    with pytest.raises(Exception, match="trace level"):
        jx.sparsify(count)(jnp.ones(()))


def test_static_and_donated_arguments_work_by_name():
    @jx.jit(static_argnames=("mode", "repeats"), donate_argnames="table")
    def step(table, ids, repeats, *, mode):
        for _ in range(repeats):
            table -= jax.grad(lambda t: getattr(t[ids], mode)())(table)
        return table

    table = jnp.ones(4)
    assert step(table, ids=np.array([1, 2]), repeats=2, mode="mean").tolist() == [1, 0, 0, 1]
    assert table.is_deleted()


def test_leaves_that_are_not_arrays_pass_through():
    marker = object()
    fn = jx.sparsify(lambda x, *rest, **named: (x + 1, rest, named))
    result = fn(jnp.zeros(()), "text", None, 3, key={"deep": marker})
    assert result == (1, ("text", None, 3), {"key": {"deep": marker}})
    assert type(result[1][2]) is int


def test_a_row_sparse_argument_looks_dense_and_stays_sparse():
    grad = jx.RowSparse([1, 1, -1], np.ones((3, 2)), 4)
    fn = jx.sparsify(lambda g, t: (g.shape, g * g, t + g), strict=True)
    shape, squared, table = fn(grad, np.ones((4, 2)))
    assert shape == (4, 2) and isinstance(squared, jx.RowSparse)
    assert squared.todense()[:, 0].tolist() == [0, 4, 0, 0] and table[:, 0].tolist() == [1, 3, 1, 1]


def test_a_warning_from_inside_numpyro_names_the_users_leaf_and_line():
    guide = AutoNormal(example.model, create_plates=example.subsample)
    svi = SVI(example.model, guide, optax.adam(0.1), Trace_ELBO())
    data = jnp.zeros(50), jnp.arange(5)
    state = jax.eval_shape(svi.init, jax.random.key(0), *data)
    message = rf"svi_state.*truth_auto_\w+'\] \[50\] is made dense by add at {__file__}:\d+"
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jx.sparsify(svi.update, strict=True), state, *data)


def test_nnx_objects_may_come_after_a_call_without_any():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))

    @jx.jit(out_shardings=jax.NamedSharding(mesh, jax.P()))
    def count(counter):
        if counter is not None:
            counter[...] += 1
        return jnp.ones(())

    counter = nnx.Variable(jnp.zeros(()))
    assert count(None) == count(counter) == count(counter) == 1 and counter[...] == 2
