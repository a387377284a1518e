import json
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_ext as jx
from tests.aggregate import common
from tests.aggregate.common import PARAMS, assert_close, listed, to_numpy
from tests.compare import assert_array_equal

mean = partial(jx.all_mean, axis_name="i")
floats = lambda *x: np.array(x, "f")


def sharded(fn, *args, kind=AxisType.Explicit, **options):
    """`fn` jitted, with worker i reading entry i of each argument; and those arguments."""
    workers = len(args[0])
    mesh = jax.make_mesh((workers,), ("i",), (kind,), devices=jax.devices()[:workers])
    each = lambda *args: fn(*(x[0] for x in args))
    mapped = jax.shard_map(each, mesh=mesh, in_specs=P("i"), out_specs=P(), **options)
    return jax.jit(mapped), jax.device_put(args, NamedSharding(mesh, P("i")))


def run(fn, *args, **options):
    jitted, args = sharded(fn, *args, **options)
    return jitted(*args)


def collectives(fn, *args):
    """The name and result type of each collective that is asked of XLA."""
    jitted, args = sharded(fn, *args)
    text = jitted.lower(*args).as_text("hlo")
    found = re.findall(r"= \(?(\w+\[[\d,]*\]).* (all-reduce|all-gather|all-to-all)\(", text)
    return sorted((name, result) for result, name in found)


def model_mean(ids, targets, axes="i", **options):
    tree, count = common.local(lax.pcast(PARAMS, axes, to="varying"), ids, targets)
    return jx.all_mean(tree, axes, num_samples=count, **options)


@pytest.mark.parametrize(
    ("mapping", "options", "tolerance"),
    [
        ({}, {}, 1e-5),
        ({"kind": AxisType.Auto}, {"bucket_bytes": 0}, 1e-5),
        ({"check_vma": False}, {"wire_dtype": jnp.float16}, 3e-3),
    ],
)
def test_equals_the_joined_batch(mapping, options, tolerance):
    found = run(partial(model_mean, **options), *common.batch(4), **mapping)
    assert_close(found, common.joined(4), tolerance)
    for leaf in found[0], found[1]["weight"], found[1]["table"].values:
        assert len({np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}) == 1


def test_the_mean_under_pmap_is_that_of_the_whole_batch():
    def step(params, ids, targets):
        tree, count = common.local(params, ids, targets)
        loss, grads = mean(tree, num_samples=count)
        return loss, grads | {"table": grads["table"].todense()}

    found = to_numpy(jax.pmap(step, "i", in_axes=(None, 0, 0))(PARAMS, *common.batch(4)))
    for worker in range(4):
        assert_close(jax.tree.map(lambda x, i=worker: x[i], found), common.joined(4))


def test_a_tuple_of_axes_in_another_order_than_the_mesh():
    mesh, spec = jax.make_mesh((2, 2), ("a", "b")), P(("a", "b"))
    step = lambda ids, y: model_mean(ids[0], y[0], ("b", "a"), wire_dtype=jnp.float16)
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=P()))
    found = mapped(*jax.device_put(common.batch(4), NamedSharding(mesh, spec)))
    assert_close(found, common.joined(4), 3e-3)


@pytest.mark.parametrize("manual", [{"i", "model"}, {"i"}])
def test_leaves_may_be_split_over_another_axis(manual):
    mesh, x = jax.make_mesh((2, 2), ("i", "model")), floats([1, 2], [3, 6])
    args = [jax.device_put(x, NamedSharding(mesh, spec)) for spec in (P("i", "model"), P("i"))]
    model = "model" if "model" in manual else None
    specs = {"in_specs": (P("i", model), P("i")), "out_specs": (P(None, model), P())}
    with jax.set_mesh(mesh):
        found = jax.jit(jax.shard_map(lambda *x: mean(x), axis_names=manual, **specs))(*args)
    assert_close(found, (floats([2, 4]), floats([2, 4])))
    assert [x.sharding.shard_shape(x.shape) for x in found] == [(1, 1), (1, 2)]


@pytest.mark.parametrize("wire_dtype", [None, jnp.bfloat16])
def test_workers_without_samples_add_nothing(wire_dtype):
    def step(x, ids, n):
        tree = x, x[None], jx.RowSparse(ids[None], x[None], 8)
        return mean(tree, num_samples=n, wire_dtype=wire_dtype)

    jitted, (x, ids, counts) = sharded(step, floats(1, 5, np.nan), np.arange(3), floats(3, 1, 0))
    found = jitted(x, ids, counts)
    assert_close(found, (2, floats(2), floats(0.75, 1.25, *[0] * 6)))
    assert listed(found[2]) == [0, 1]
    nothing = jitted(x, ids, counts * 0)
    assert_close(nothing, (0, floats(0), np.zeros(8)), 0)
    assert listed(nothing[2]) == []
    assert np.isnan(jitted(x, ids, -counts)[0])


@pytest.mark.parametrize("wire_dtype", [None, jnp.float16])
def test_float16_neither_overflows_nor_underflows(wire_dtype):
    def step(x):
        rows = jx.RowSparse(jnp.arange(2), x, 2)
        return mean((x, rows), num_samples=100, wire_dtype=wire_dtype)

    x = np.array([30_000, 2**-24], np.float16)
    for found in to_numpy(run(step, np.tile(x, (4, 1)))):
        assert_array_equal(found, x, strict=True)


def test_16_bit_rows_are_merged_in_float32():
    step = lambda rows: mean(jx.RowSparse(jnp.zeros(1024, int), rows, 8))
    found = run(step, np.ones((2, 1024), jnp.bfloat16))
    assert found.dtype == jnp.bfloat16
    assert to_numpy(found).tolist() == [1024, *[0] * 7]


def test_metrics_none_and_empty_leaves_and_scalars_are_not_compressed():
    def step(n):
        tree = {"hits": n[None], "flag": n > 1001, "loss": n / 1, "rate": 0.1, "none": None}
        return mean(tree | {"empty": jnp.zeros((0, 2))}, wire_dtype=jnp.bfloat16)

    found = run(step, np.array([1001, 1002]))
    expected = {"hits": floats(1001.5), "flag": 0.5, "loss": 1001.5, "rate": 0.1, "none": None}
    assert_close(found, expected | {"empty": np.zeros((0, 2))}, 1e-7)
    assert {x.dtype for x in jax.tree.leaves(found)} == {np.dtype("f")}


def test_float64_keeps_its_precision():
    x, counts = np.array([1 + 1e-12, 1 + 5e-12]), np.array([2**24 + 1, 2**24 + 2])
    step = lambda x, n: mean((x, jx.RowSparse([0], x[None], 1), x.astype("f")), num_samples=n)
    with jax.enable_x64():
        found = to_numpy(run(step, x, counts))
    assert_close(found[:2], (np.average(x, weights=counts),) * 2, 1e-15)
    assert found[2].dtype == np.float32


def test_small_leaves_share_one_collective_with_the_count():
    step = lambda x, **options: mean([x] * 500, num_samples=3, **options)
    assert collectives(step, np.ones((2, 8192), "f")) == [("all-reduce", f"f32[{500 * 8192 + 2}]")]
    apart = collectives(lambda x: mean([x, x], bucket_bytes=15), np.ones((2, 4), "f"))
    assert apart == [("all-reduce", "f32[2]"), ("all-reduce", "f32[4]"), ("all-reduce", "f32[4]")]


def test_what_is_on_the_wire():
    step = lambda x: mean(jx.RowSparse(jnp.arange(5), x, 10**6))
    gathered = [("all-gather", "f32[2,5,3]"), ("all-gather", "s32[2,5]"), ("all-reduce", "f32[2]")]
    assert collectives(step, np.ones((2, 5, 3), "f")) == gathered
    narrow = collectives(partial(mean, wire_dtype=jnp.bfloat16), np.ones((2, 5), "f"))
    assert [result[:3] for _, result in narrow] == ["bf1", "f32", "bf1"]


def test_padding_and_a_table_that_is_never_read():
    tx, params = optax.chain(jx.aggregate("i"), jx.sgd(1.0, 0.9)), [np.ones(8, "f")] * 2

    def step(ids, rows):
        grads = [jx.RowSparse(ids, rows, 8), jx.RowSparse(ids[:0], rows[:0], 8)]
        return jx.step(tx, grads, tx.init(params), params)[0]

    found = run(step, np.array([[-1], [3]]), floats([np.nan], [2]))
    assert_close(found, [floats(1, 1, 1, 0, 1, 1, 1, 1), params[1]], 0)


def test_adagrad_sees_the_mean_of_shared_rows():
    tx = optax.chain(jx.aggregate("i"), jx.adagrad(0.1, initial_accumulator_value=0.0))

    def step(ids, n):
        grad = jx.RowSparse(ids, jnp.ones(2), 8)
        return tx.update(grad, tx.init(jnp.ones(8)), num_samples=n, other=1)[1][1].sum_of_squares

    jitted, (ids, counts) = sharded(step, np.array([[0, 1], [0, 2]]), floats(1, 3))
    assert_close(jitted(ids, counts**0), floats(1, 0.25, 0.25, *[0] * 5), 0)
    assert_close(jitted(ids, counts), floats(1, 1 / 16, 9 / 16, *[0] * 5), 0)


def test_a_sparsified_step_sends_rows():
    tx = jx.adagrad(0.1)

    @partial(jx.sparsify, strict=True)
    def step(ids, targets):
        params = jax.tree.map(jnp.asarray, PARAMS)
        loss = lambda p: common.loss_of_rows(p["table"][ids], p["weight"], targets)
        grads = jax.grad(loss)(lax.pcast(params, "i", to="varying"))
        grads = mean(grads, num_samples=(~jnp.isnan(targets)).sum())
        return jx.step(tx, grads, tx.init(params), params)[0]

    stepped = lambda w, g: w - 0.1 * g / np.sqrt(0.1 + g**2 + 1e-7)
    assert_close(run(step, *common.batch(4)), jax.tree.map(stepped, PARAMS, common.joined(4)[1]))
    sent = [result for _, result in collectives(step, *common.batch(4))]
    assert "f32[4,4,3]" in sent
    assert max(np.prod(json.loads(result[3:])) for result in sent) < common.ROWS


def test_a_gradient_that_autodiff_has_summed_is_refused_and_the_cure_works():
    step = lambda x, cure: mean({"w": jax.grad(lambda w: w * x)(cure(jnp.float32(1)))})
    with pytest.raises(ValueError, match=r"tree\['w'\].*already summed.*pcast"):
        run(partial(step, cure=lambda w: w), floats(1, 3))
    assert (
        run(partial(step, cure=lambda w: lax.pcast(w, "i", to="varying")), floats(1, 3))["w"] == 2
    )
    assert run(partial(step, cure=lambda w: w), floats(1, 3), check_vma=False)["w"] == 2


@pytest.mark.parametrize(
    ("error", "message", "tree", "options"),
    [
        (TypeError, r"tree\['z'\] has dtype complex64", {"z": np.ones(1, "F")}, {}),
        (TypeError, r"tree\[0\] has type str", ["name"], {}),
        (ValueError, "num_samples is -1", 1.0, {"num_samples": -1}),
        (ValueError, r"num_samples has shape \(2,\)", 1.0, {"num_samples": np.ones(2)}),
        (ValueError, "bucket_bytes", 1.0, {"bucket_bytes": -1}),
        (TypeError, "wire_dtype", 1.0, {"wire_dtype": jnp.int8}),
        (NameError, "no shard_map or pmap", 1.0, {}),
    ],
)
def test_bad_leaves_and_options_are_refused(error, message, tree, options):
    with pytest.raises(error, match=message):
        mean(tree, **options)
