from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxopt_ext as jx
from tests.compare import assert_array_equal
from tests.kernels.edges import as_gradient, assert_agree, make_leaf
from tests.kernels.programs import OPTIMIZERS, largest_collective

BACKENDS = ["native", "mosaic"]
IDS = np.int32([255, -1, 0, 255, 128, 127, 64, 3])


def compare(optimizer, implementation, spec, axis_type=AxisType.Explicit, ids=IDS, mode="step"):
    """Checks a step on a sharded table against one device, and that the table stays put."""
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    dtype = jnp.bfloat16 if optimizer.keywords.get("stochastic_rounding") else jnp.float32
    table, values = make_leaf(np.random.default_rng(0), (256, 16), ids, dtype)

    def step(tx, table, state, ids, values):
        grad = as_gradient(table, ids, values)
        if mode == "step":
            return jx.step(tx, grad, state, table)
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    tx = optimizer(implementation="xla")
    expected = jax.jit(lambda x: step(tx, x, tx.init(x), ids, values))(table)

    tx = optimizer(implementation=implementation)
    put = lambda x, *spec: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))
    grad = (None, put(values, *spec)) if ids is None else (put(ids, "x"), put(values, "x"))
    args = (table := put(table, *spec)), jax.jit(tx.init)(table), *grad
    compiled = jax.jit(partial(step, tx), donate_argnums=(0, 1)).lower(*args).compile()
    assert largest_collective(compiled.as_text()) <= (0 if ids is None else values.size)
    held = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(args[:2]) if x.ndim)
    assert compiled.memory_analysis().alias_size_in_bytes >= held
    found = compiled(*args)
    assert found[0].sharding.is_equivalent_to(table.sharding, 2)
    assert_agree(found, expected)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_xla_updates_row_shards_in_place(name):
    axis_type = (AxisType.Explicit, AxisType.Auto)[list(OPTIMIZERS).index(name) % 2]
    compare(OPTIMIZERS[name], "xla", [("x", "y")], axis_type)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("optimizer", "spec", "options"),
    [
        (partial(jx.rowwise_adagrad, 0.1), [("x", "y")], {"mode": "update"}),
        (partial(jx.sgd, 0.1, 0.9, lazy=False), ["y"], {}),
        (partial(jx.sgd, 2**-7, stochastic_rounding=True), ["x", "y"], {}),
        (partial(jx.sgd, 2**-7, stochastic_rounding=True), ["x", "y"], {"ids": None}),
    ],
    ids=["update", "standard", "rounded_rows", "rounded_dense"],
)
def test_kernels_update_shards_in_place(backend, optimizer, spec, options):
    if backend == "native" and len(spec) > 1:
        with pytest.raises(ValueError, match="its columns are split over devices"):
            compare(optimizer, backend, spec, **options)
        compare(optimizer, None, spec, **options)
        spec = [tuple(spec)]
    compare(optimizer, backend, spec, **options)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("backend", [*BACKENDS, "xla"])
def test_a_table_on_automatic_axes_is_updated_where_it_lies(backend):
    compare(partial(jx.sgd, 2**-7, 0.5, stochastic_rounding=True), backend, ["y"], AxisType.Auto)


@pytest.mark.parametrize("mode", ["step", "update"])
def test_xla_draws_the_same_noise_on_shards_of_rows_and_columns(mode):
    compare(partial(jx.sgd, 2**-7, stochastic_rounding=True), "xla", ["x", "y"], mode=mode)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_kernel_runs_inside_shard_map(backend):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    tx, rows = jx.sgd(0.5, implementation=backend), PartitionSpec("x")
    step = lambda x: jx.step(tx, x, tx.init(x), x)[0]
    x = np.arange(8, dtype=np.float32)
    assert_agree(jax.jit(jax.shard_map(step, mesh=mesh, in_specs=rows, out_specs=rows))(x), x / 2)


def test_a_kernel_refuses_shardings_that_it_would_have_to_gather():
    with pytest.raises(ValueError, match="automatic mesh axes"):
        compare(partial(jx.sgd, 0.1), "mosaic", ["x"], AxisType.Auto, ids=None)
    with pytest.raises(ValueError, match="groups are split over devices"):
        compare(partial(jx.group_ftrl, 0.1), "mosaic", [None, "x"])


@pytest.mark.sweep(3)
@pytest.mark.parametrize("spec", [("x", "y"), ("x",), (None, "y")])
def test_sharded_tables_under_vmap(spec):
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    pairs = [make_leaf(np.random.default_rng(seed), (256, 16), IDS) for seed in range(2)]
    tables, values = map(np.stack, zip(*pairs, strict=True))

    def stepped(implementation, *given):
        tx = jx.adam(0.1, implementation=implementation)
        step = lambda x, rows: jx.step(tx, as_gradient(x, IDS, rows), tx.init(x), x)[0]
        return jax.jit(jax.vmap(step))(*given)

    expected = stepped("xla", tables, values)
    with jax.set_mesh(mesh):
        given = jax.device_put((tables, values), (PartitionSpec(*spec), PartitionSpec(spec[0])))
        assert_agree(stepped(None, *given), expected)
        if spec[0]:
            with pytest.raises(ValueError, match="vmap runs over a mesh axis"):
                stepped("mosaic", *given)


def test_the_gpu_draws_the_same_noise_on_a_leaf_that_is_split_along_its_third_axis():
    whole = jnp.ones((4, 3, 16), jnp.bfloat16)
    mesh = jax.make_mesh((2,), ("x",))
    split = jax.device_put(whole, NamedSharding(mesh, PartitionSpec(None, None, "x")))

    def stepped(implementation, x):
        tx = jx.sgd(0.013, implementation=implementation)
        return jax.jit(lambda x: jx.step(tx, x, tx.init(x), x)[0])(x)

    expected = stepped("xla", whole)
    assert expected.min() < expected.max()
    assert_array_equal(stepped("mosaic", split), expected)
