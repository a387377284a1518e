from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxopt_ext as jx
from tests.compare import assert_close
from tests.training import normal, random_rows, run, scattered

IDS, VALUES = random_rows(0, 4, 6, (5, 2))
DENSE = scattered(IDS, VALUES, 5)


def rows():
    return jx.RowSparse(IDS[0], VALUES[0], 5)


def test_it_describes_the_table():
    x = jx.RowSparse([[3, -7]], np.float32([[[1, 2], [np.nan, 4]]]), 5)
    assert (x.shape, x.num_rows, x.dtype) == ((5, 2), 5, jnp.float32)
    assert (x.ids.tolist(), x.values.tolist()) == ([[3, -1]], [[[1, 2], [0, 0]]])
    assert "num_rows=5" in repr(x)


def test_ids_of_any_shape_act_as_their_sum():
    def dense():
        given = [(IDS, VALUES), (IDS[:0], VALUES[:0]), (2, VALUES[0, 0]), (IDS, VALUES[..., 0])]
        return [jx.RowSparse(*x, 5).todense() for x in given]

    one_row = np.outer(np.arange(5) == 2, VALUES[0, 0])
    assert_close(run(dense), [DENSE.sum(0), np.zeros((5, 2)), one_row, DENSE.sum(0)[:, 0]])


def test_ids_of_any_integer_dtype_keep_their_value():
    given = [np.array([0, np.iinfo(t).max], t) for t in (np.int8, np.uint8, np.uint16, np.uint32)]
    found = run(lambda ids: [jx.RowSparse(x, np.ones(2), 70_000).ids for x in ids], given)
    assert [x[1] for x in found] == [127, 255, 65_535, -1]


def test_sum_duplicates_gives_rising_ids_and_then_padding():
    @jax.jit
    def merge(ids, values):
        merged = jx.RowSparse(ids, values, 5).sum_duplicates()
        return merged.ids, merged.values

    for ids, values, dense in zip(IDS, VALUES, DENSE, strict=True):
        listed = np.unique(ids[ids >= 0])
        spare = (0, len(ids) - len(listed))
        expected = np.pad(listed, spare, constant_values=-1), np.pad(dense[listed], (spare, (0, 0)))
        assert_close(merge(ids, values), expected)


def test_repeats_are_summed_in_float32():
    def totals():
        x = jx.RowSparse(np.zeros(1024, int), jnp.ones(1024, jnp.bfloat16), 1)
        table, tx = jnp.zeros(1, jnp.bfloat16), jx.sgd(1)
        stepped = jx.step(tx, x, tx.init(table), table)[0]
        return x.todense()[0], x.sum_duplicates().values[0], (table + x)[0], -stepped[0]

    assert [(x, x.dtype) for x in run(totals)] == [(1024, jnp.bfloat16)] * 4


def test_it_adds_to_a_table_and_to_another():
    table = normal(1, 5, 2)

    def sums():
        each = [jx.RowSparse(*x, 5) for x in zip(IDS, VALUES, strict=True)]
        added = table + each[0], each[0] + jnp.asarray(table), optax.apply_updates(table, each[0])
        return *added, sum(each).todense()

    assert_close(run(sums), (*[table + DENSE[0]] * 3, DENSE.sum(0)))


def test_a_table_keeps_its_dtype_when_rows_are_added():
    assert jax.eval_shape(lambda: jnp.ones((5, 2), jnp.bfloat16) + rows()).dtype == jnp.bfloat16


def test_it_passes_through_vmap_scan_and_shard_map():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))

    def each_way(ids, values):
        x = jax.vmap(lambda *rows: jx.RowSparse(*rows, 5))(ids, values)
        _, x = jax.lax.scan(lambda _, rows: (None, rows), None, x)
        x = jax.shard_map(lambda x: x, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(x)
        local = lambda x: x.todense()[None]
        by_device = jax.shard_map(local, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(x)
        return jax.vmap(jx.RowSparse.todense)(x), by_device

    assert_close(run(each_way, IDS, VALUES), (DENSE, DENSE))


def test_zeros_like_is_all_padding():
    assert (run(lambda: jax.tree.map(jnp.zeros_like, rows()).ids) == -1).all()


def test_derivatives_reach_the_values_but_not_those_of_padding():
    weights = normal(1, 5, 2)
    loss = lambda values: jnp.sum(jx.RowSparse(IDS, values, 5).todense() * weights)
    assert_close(run(jax.grad(loss), VALUES), weights[IDS] * (IDS >= 0)[..., None])


def test_sums_of_float16_stay_linear_even_where_they_overflow():
    def sums(values):
        return jx.RowSparse([1, -1, 1], values, 4).sum_duplicates().values

    ones = jnp.ones(3, jnp.float16)
    assert jax.linear_transpose(sums, ones)(ones)[0].tolist() == [1, 0, 1]
    assert jax.vjp(sums, ones * 4e4)[1](ones)[0].tolist() == [1, 0, 1]


def test_checkify_reports_traced_ids_beyond_the_table_but_not_padding():
    checked = jax.jit(checkify.checkify(lambda ids: jx.RowSparse(ids, np.ones(3), 8).todense()))
    assert checked(np.int32([-1, 7, 3]))[0].get() is None
    for beyond in (8, 2**31 - 1):
        error, dense = checked(np.int32([beyond, -1, 3]))
        assert "beyond the table" in error.get()
        assert dense.tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("around", [jx.jit, jax.vmap, lambda fn: partial(jax.lax.map, fn)])
def test_checkify_reports_them_through_transformations_and_only_if_asked(around):
    dense = around(lambda ids: jx.RowSparse(ids, jnp.ones(ids.shape), 8).todense())
    assert checkify.checkify(dense)(np.int32([[0, 7], [3, -1]]))[0].get() is None
    beyond = np.int32([[0, 7], [8, -1]])
    assert "beyond the table" in checkify.checkify(dense)(beyond)[0].get()
    assert checkify.checkify(dense, checkify.div_checks)(beyond)[0].get() is None


def test_building_one_gives_a_program_no_effect_that_would_slow_its_calls():
    assert not jax.make_jaxpr(lambda ids: jx.RowSparse(ids, VALUES[0], 5))(IDS[0]).effects


@pytest.mark.sweep(3)
@pytest.mark.parametrize("options", [{}, {"lazy": False}, {"catch_up": False}])
@pytest.mark.parametrize("implementation", ["native", "xla", "mosaic"])
@pytest.mark.parametrize("rows", [3, 500])
def test_a_step_ignores_the_rows_of_padding_without_zeroing_them(rows, implementation, options):
    tx, table = jx.rowwise_adam(0.1, implementation=implementation, **options), normal(0, rows, 2)
    ids = np.int32([2, -1, 0, rows, 2])

    @jx.jit
    def both_ways(ids, values):
        grad, state = jx.RowSparse(ids, values, rows), tx.init(table)
        updates, new_state = tx.update(grad, state, table)
        return jx.step(tx, grad, state, table), optax.apply_updates(table, updates), new_state

    values, is_listed = normal(1, 5, 2), ((ids >= 0) & (ids < rows))[:, None]
    found = both_ways(ids, np.where(is_listed, values, np.nan))
    assert_close(found, both_ways(ids, values * is_listed), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ids", "values", "num_rows", "error", "message"),
    [
        ([8], [1.0], 8, ValueError, "ids holds 8, but num_rows is 8"),
        (np.int64([2**32 + 1]), [1.0], 8, ValueError, "ids holds 4294967297"),
        ([1.0], [1.0], 8, TypeError, "ids must be integers"),
        ([True], [1.0], 8, TypeError, "ids must be integers"),
        ([1], [1], 8, TypeError, "values must be real floats"),
        ([1], [1j], 8, TypeError, "values must be real floats"),
        ([1, 2], [1.0], 8, ValueError, "one row of values for each id"),
        *[([0], [1.0], n, ValueError, "num_rows must be") for n in (0, 2**31, 8.0, (8, 1), None)],
    ],
)
def test_bad_arguments_are_refused(ids, values, num_rows, error, message):
    with pytest.raises(error, match=message):
        jx.RowSparse(ids, values, num_rows)


def test_a_concrete_jax_id_beyond_the_table_is_refused():
    with pytest.raises(ValueError, match="ids holds 8"):
        jx.RowSparse(jnp.array([8]), [1.0], 8)


def test_it_adds_only_to_a_float_table_of_its_shape():
    with pytest.raises(ValueError, match=r"\(5, 2\) cannot be added to shape \(6, 2\)"):
        np.ones((6, 2)) + rows()
    with pytest.raises(TypeError, match="real floats"):
        np.ones((5, 2), int) + rows()


STOCK = {
    "clip": optax.clip(1.0),
    "clip_by_global_norm": optax.clip_by_global_norm(1.0),
    "clip_by_block_rms": optax.clip_by_block_rms(1.0),
    "scale": optax.scale(2.0),
    "scale_by_schedule": optax.scale_by_schedule(lambda count: 0.5),
    "sgd": optax.sgd(0.1),
}


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_stock_transformations_refuse_it_and_name_the_cure(name, wrap):
    tx, errors, message = STOCK[name], (TypeError, ValueError), r"jx\.chain.*jx\.jit"
    if name.startswith("clip_by") and wrap is not jax.jit:
        errors, message = NotImplementedError, "real|conj"  # JAX refuses before it reads the dtype.
    with pytest.raises(errors, match=message):
        wrap(tx.update)(rows(), tx.init(DENSE[0]))


def test_real_random_keys_are_not_disturbed():
    rows()
    with pytest.raises(NotImplementedError):
        _ = jax.random.key(0).real


@pytest.mark.parametrize("inner", [jx.adam(0.1), jx.lazy(optax.adam(0.1))])
def test_a_chain_outside_jit_compiles_only_on_its_first_calls(inner, caplog):
    tx, table = jx.chain(optax.clip_by_global_norm(1.0), inner), jnp.ones((50, 2))
    grad, state = jx.RowSparse(jnp.array([1, 2]), jnp.ones((2, 2)), 50), tx.init(table)
    compiles = []
    for _ in range(3):
        caplog.clear()
        with jax.log_compiles():
            table, state = jx.step(tx, grad, state, table)
        compiles.append(caplog.text.count("Compiling"))
    assert compiles[0] and not compiles[-1]
