"""Steps under JAX's transformations, on meshes and in Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_ext as jx
from tests.compare import assert_close
from tests.training import EVERY, MODES, advance, normal, random_rows, run, scattered, train

TABLE = normal(0, 8, 4)
IDS, VALUES = random_rows(1, 3, 8, TABLE.shape)
DENSE = scattered(IDS, VALUES, 8)


def rows(ids=IDS, values=VALUES):
    return jx.RowSparse(ids, values, 8)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("mode", MODES)
def test_vmap_over_rates_and_gradients_equals_a_loop(mode):
    def trained(rate, ids):
        return train(jx.adamw(rate, catch_up=True), [TABLE] * 2, [rows(ids), DENSE], mode)

    rates, ids = np.float32([0.1, 0.01]), np.stack([IDS, IDS[::-1]])
    found = run(jax.vmap(jax.vmap(trained, (0, None)), (None, 0)), rates, ids)
    one = jax.jit(trained)
    for i, j in np.ndindex(2, 2):
        assert_close(jax.tree.map(lambda x, i=i, j=j: x[i, j], found), one(rates[j], ids[i]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lazy", [True, False])
def test_derivatives_through_training_are_those_of_optax(mode, lazy):
    def loss(make, grads, rate, table, values):
        return jnp.sum(train(make(rate), table, grads(values), mode)[0] ** 2)

    derive = jax.grad(loss, (2, 3, 4))
    if lazy:  # Adagrad leaves unlisted rows alone anyway.
        ours, theirs = jx.adagrad, optax.adagrad
    else:
        ours = lambda rate: jx.adam(rate, 0.8, 0.9, eps_root=0.01, lazy=False)
        theirs = lambda rate: optax.adam(rate, 0.8, 0.9, eps_root=0.01)
    one_hot = np.float32(IDS[:, None] == np.arange(8)[:, None])
    found = run(lambda *x: derive(ours, lambda v: rows(IDS, v), *x), 0.1, TABLE, VALUES)
    expected = run(lambda *x: derive(theirs, lambda v: one_hot @ v, *x), 0.1, TABLE, VALUES)
    assert_close(found, expected, 1e-4, 1e-5)


@pytest.mark.slow
def test_the_derivative_by_the_rate_is_finite_for_every_optimizer():
    def loss(rate, make):
        return train(make.func(rate, *make.args[1:], **make.keywords), TABLE, rows())[0].sum()

    slopes = run(
        lambda: [jax.jvp(lambda r, m=m: loss(r, m), (0.1,), (1.0,))[1] for m in EVERY.values()]
    )
    assert np.isfinite(slopes).all() and np.all(slopes)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.apply_if_finite(make(0.1), 3),
        lambda make: optax.apply_if_finite(optax.inject_hyperparams(make)(0.1), 3),
        lambda make: optax.masked(optax.apply_if_finite(make(0.1), 3), [True]),
    ],
    ids=["cond", "inject_hyperparams", "masked"],
)
def test_rows_pass_through_the_wrappers_of_optax(wrap):
    values = VALUES.copy()
    values[1] = values[IDS < 0] = np.nan
    found, _ = run(lambda: train(wrap(jx.adagrad), [TABLE], [rows(IDS, values)], "update"))
    assert_close(found, [run(lambda: train(optax.adagrad(0.1), TABLE, DENSE[::2]))[0]])


def test_new_ids_and_the_returned_state_do_not_recompile():
    tx = jx.adamw(optax.linear_schedule(0.1, 0, 9), catch_up=True, stochastic_rounding=True)
    step = jax.jit(lambda *args: advance(tx, "update", *args), donate_argnums=(0, 1))
    table = jnp.asarray(TABLE)
    state = tx.init(table)
    for ids, values in zip(IDS, VALUES, strict=True):
        table, state = step(table, state, rows(ids, values))
    assert step._cache_size() == 1


@pytest.mark.parametrize("disable_jit", [False, True])
def test_it_runs_without_jit(disable_jit):
    tx = jx.adagrad(0.1)
    with jax.disable_jit(disable_jit):
        table, _ = advance(tx, "update", TABLE, tx.init(TABLE), rows(IDS[0], VALUES[0]))
    assert_close(table, TABLE - 0.1 * DENSE[0] / np.sqrt(0.1 + DENSE[0] ** 2))


def test_x64_keeps_each_dtype_and_the_precision_of_float64():
    with jax.enable_x64():
        params = [TABLE.astype(float), TABLE]
        grads = [scattered(IDS, VALUES.astype(float), 8), DENSE]
        sparse = lambda ids: [rows(ids, VALUES.astype(float)), rows(ids)]
        tx = jx.adam(0.1, lazy=False)
        found, state = run(lambda ids: train(tx, params, sparse(ids)), IDS.astype(np.int64))
        assert_close(found[0], run(lambda: train(optax.adam(0.1), params, grads))[0][0], 1e-12, 0)
        assert [x.dtype for x in found + state.nu] == ["float64", "float32"] * 2
        assert run(lambda ids: rows(ids, VALUES[0, :1]).ids, np.int64([2**32 + 1])) == -1


@pytest.mark.parametrize("dense", [False, True])
def test_x64_does_not_change_a_float32_step_in_blocks(dense):
    table, (ids, values) = normal(0, 3000, 100), random_rows(1, 2, 400, (3000, 100))
    tx = jx.adamw(
        optax.linear_schedule(0.1, 0, 9), 0.5, 0.75, catch_up=True, stochastic_rounding=True
    )
    grads = lambda *x: scattered(ids, values, 3000) if dense else jx.RowSparse(*x, 3000)
    expected = run(lambda *x: train(tx, table, grads(*x)), ids, values)
    with jax.enable_x64():
        assert_close(run(lambda *x: train(tx, table, grads(*x)), ids, values), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_init_shards_the_state_like_the_parameters(axis_type, wrap):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    table = jax.device_put(TABLE, NamedSharding(mesh, P("x", "y")))
    state = wrap(jx.rowwise_adam(0.1).init)(table)
    assert state.mu.sharding.is_equivalent_to(table.sharding, 2)
    assert state.nu.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 2)


@pytest.mark.slow
def test_a_state_moves_between_implementations_and_shardings():
    def place(tree, axis_type):
        mesh = jax.make_mesh((4,), ("x",), (axis_type,))
        spec = lambda x: NamedSharding(mesh, P("x") if x.ndim == 2 else P())
        return jax.device_put(tree, jax.tree.map(spec, tree))

    def step(implementation):
        tx = EVERY["adamw_catch_up"](implementation=implementation, state_dtype="bfloat16")
        return jax.jit(lambda carry, *given: advance(tx, "step", *carry, rows(*given)))

    start = run(lambda: (TABLE, EVERY["adamw_catch_up"](state_dtype="bfloat16").init(TABLE)))
    moved, expected, plain = start, start, step("xla")
    moves = [("mosaic", None), (None, AxisType.Auto), (None, AxisType.Explicit)]
    for (implementation, axis_type), *given in zip(moves, IDS, VALUES, strict=True):
        placed = moved if axis_type is None else place(moved, axis_type)
        moved = jax.device_get(step(implementation)(placed, *given))
        expected = plain(expected, *given)
        assert_close(moved, expected, atol=1e-5)


def test_nnx_keeps_the_state_over_several_steps():
    def trained(tx):
        model = nnx.Embed(8, 4, embedding_init=lambda *_: jnp.asarray(TABLE), rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, ids):
            optimizer.update(model, nnx.grad(lambda m: jnp.sum(m(ids) ** 2))(model))

        for ids in abs(IDS):
            step(model, optimizer, ids)
        return model.embedding[...]

    ours = jx.adamw(0.1, catch_up=True, stochastic_rounding=True)
    assert_close(trained(ours), trained(optax.adamw(0.1)))
