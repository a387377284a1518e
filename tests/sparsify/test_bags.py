"""Pooled lookups give the plain step's results, and store no row for each id."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_ext as jx
from jaxopt_ext._core import jaxprs
from jaxopt_ext._kernels import xla
from jaxopt_ext._kernels.primitive import step_p
from tests.compare import assert_array_equal
from tests.native.bags import expected_sums, random_bags
from tests.native.common import native_calls
from tests.sparsify.bags import POOLINGS, Batch, random_pooling
from tests.sparsify.common import assert_close, fresh, normal, training_step

ROWS, WIDTH, BAGS, LENGTH = 2000, 48, 8, 64
TABLE, BATCH = normal(ROWS, WIDTH) / 8, Batch.draw(0, ROWS, BAGS, LENGTH)
ROW_FOR_EACH_ID = BAGS * LENGTH * WIDTH * 4
POOLED = 4 * (BAGS * WIDTH * 4) + 32 * BAGS * LENGTH
TARGET = normal(BAGS, WIDTH, seed=1)


def loss_of(pooling):
    return lambda table, batch: (jnp.sin(pooling(table, batch)) * TARGET).sum()


def check(step, *args, temporaries=POOLED, tolerance=2e-5):
    compiled = jx.jit(step, strict=True, donate_argnums=(0, 1)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < temporaries
    assert_close(compiled(*fresh(args)), jax.jit(step)(*args), tolerance)


def check_training(loss, tx, params=TABLE, batch=BATCH, **options):
    check(training_step(loss, tx), params, tx.init(params), batch, **options)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", POOLINGS)
def test_each_spelling_stays_pooled(name):
    lookups = 2 if name == "two lookups" else 1
    tolerance = 2e-2 if name in ("flax, bfloat16", "cast after") else 2e-5
    sort_by_bag = 16 * BAGS * LENGTH if name.startswith("jagged") else 0
    options = {"temporaries": lookups * POOLED + sort_by_bag, "tolerance": tolerance}
    check_training(loss_of(POOLINGS[name]), jx.sgd(0.1), **options)


@pytest.mark.sweep(5)
@pytest.mark.parametrize("rows", [ROWS, 20])
@pytest.mark.parametrize("implementation", ["native", "mosaic", "xla"])
@pytest.mark.parametrize("lazy", [True, False])
def test_each_backend_sums_them_as_it_would_the_rows(implementation, lazy, rows):
    pooling, table, batch = POOLINGS["where"], TABLE[:rows], BATCH._replace(ids=BATCH.ids % rows)
    make = partial(jx.rowwise_adam, 0.1, eps=0.1, lazy=lazy)
    tx, reference = make(implementation=implementation), make(implementation="xla")
    step = jx.sparsify(training_step(loss_of(pooling), tx), strict=True)
    pull_back = jax.grad(loss_of(lambda rows, batch: pooling(rows, batch._replace(ids=...))))
    rows_grad = jx.RowSparse(batch.ids, pull_back(table[batch.ids], batch), rows)
    expected = jx.step(reference, rows_grad, tx.init(table), table)
    assert_close(jax.jit(step)(table, tx.init(table), batch)[:2], expected)


def _branching(table, batch):
    def other(table):
        return table[batch.ids[:, :2]].sum(1)

    return jax.lax.cond(batch.mask[0, 0], partial(POOLINGS["where"], b=batch), other, table)


@pytest.mark.parametrize("flag", [True, False])
def test_it_stays_pooled_through_a_cond(flag):
    batch = BATCH._replace(mask=BATCH.mask.copy())
    batch.mask[0, 0] = flag
    allowed = POOLED + ROW_FOR_EACH_ID // 4  # JAX hands the mask on as a byte for each element.
    check_training(loss_of(_branching), jx.sgd(0.1), batch=batch, temporaries=allowed)


def test_a_branch_may_have_more_terms_than_rows():
    def step(table, scale):
        grad = jax.grad(loss_of(POOLINGS["sum"]))(table, BATCH)
        return table - jax.lax.cond(scale > 1, lambda: grad + grad, lambda: grad * scale)

    sparse = jx.jit(step, strict=True)
    for scale in (0.5, 2.0):
        assert_close(sparse(TABLE, scale), jax.jit(step)(TABLE, scale))


AFTERWARDS = {
    "scaled": lambda grad, s: -grad * s / 3,
    "or zeros": lambda grad, s: jnp.where(s > 1, grad, 0),
    "or zeros, not taken": lambda grad, s: jnp.where(s < 1, grad, 0),
    "added": lambda grad, s: grad + grad,
    "skipped": lambda grad, s: jax.lax.cond(s < 1, lambda: grad, lambda: jnp.zeros_like(grad)),
}


@pytest.mark.parametrize("name", AFTERWARDS)
def test_it_stays_pooled_after_the_backward_pass(name):
    def step(table, scale, batch):
        return table - AFTERWARDS[name](jax.grad(loss_of(POOLINGS["sum"]))(table, batch), scale)

    check(lambda *args: (step(*args), args[1]), TABLE, np.float32(2), BATCH, temporaries=2 * POOLED)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_table_stays_pooled(dtype):
    def pooling(table, batch):
        return (table[batch.ids] * batch.mask[..., None]).mean(1).astype(jnp.float32)

    check_training(loss_of(pooling), jx.sgd(1.0), TABLE.astype(dtype), tolerance=1e-2)


@pytest.mark.parametrize("rows", [ROWS, 20])
def test_clipping_stores_no_rows(rows):
    tx = optax.chain(optax.clip_by_global_norm(1.0), jx.adagrad(0.1))
    batch = BATCH._replace(ids=BATCH.ids % rows)
    check_training(loss_of(POOLINGS["mean"]), tx, TABLE[:rows], batch)


def test_a_guarded_and_clipped_step_stays_pooled():
    tx = optax.chain(optax.clip_by_global_norm(1.0), jx.adagrad(0.1))

    def step(table, state, batch):
        grad = jax.grad(loss_of(POOLINGS["two lookups"]))(table, batch)
        updates, new_state = tx.update(grad / 4, state, table)
        new, is_finite = (optax.apply_updates(table, updates), new_state), jnp.isfinite(grad).all()
        return jax.tree.map(partial(jnp.where, is_finite), new, (table, state))

    args, sparse = (TABLE, tx.init(TABLE), BATCH), jx.jit(step, strict=True)
    equations = jaxprs.equations(sparse.trace(*args).jaxpr)
    steps = [x for x in equations if x.primitive is step_p and x.params["call"].job.formula.applies]
    ((_, (leaf,)),) = [x.params["call"].tree.unflatten(x.invars) for x in steps]
    assert leaf.grad.source.aval.shape == (2 * BAGS, WIDTH)
    assert_close(sparse(*args), jax.jit(step)(*args))


SHRUNK = {
    "by a constant": lambda grad, s: grad / 1024,
    "by a traced scale": lambda grad, s: grad / s,
    "and added": lambda grad, s: grad / s + grad / 1024,
    "in a branch": lambda grad, s: jax.lax.cond(s > 1, lambda: grad / 2.0**100, lambda: grad),
}


@pytest.mark.parametrize("name", SHRUNK)
def test_checks_see_an_overflow_that_scaling_each_term_would_hide(name):
    def checks(table, slope, scale):
        grad = jax.grad(lambda table: (POOLINGS["sum"](table, BATCH) * slope).sum())(table)
        grad = SHRUNK[name](grad, scale)
        return jnp.isfinite(grad).all(), jnp.isfinite(optax.tree.norm(grad)), jnp.abs(grad).max()

    sparse = jx.jit(checks, strict=True)
    assert sparse(TABLE, 2e38, 2.0**100) == (False, False, np.inf)  # Id 7 is in three bags.
    assert_close(sparse(TABLE, 1.0, 2.0), jax.jit(checks)(TABLE, 1.0, 2.0))


def test_weights_may_be_learned():
    def pooling(params, batch):
        rows = params["rows"][batch.ids]
        attention = jax.nn.softmax(rows @ params["query"])
        weighted = params["other"][batch.ids] * params["weights"][batch.ids][..., None]
        return jnp.einsum("bl,bld->bd", attention, rows) + weighted.mean(1)

    params = {"rows": TABLE, "other": -TABLE, "weights": normal(ROWS), "query": normal(WIDTH)}
    check_training(loss_of(pooling), jx.sgd(0.1), params, temporaries=6 * ROW_FOR_EACH_ID)


def sums_and_gradient(pooling, table, batch, cotangent):
    sums, pull_back = jax.vjp(lambda table: pooling(table, batch), table)
    return sums, table + pull_back(cotangent)[0]


def assert_as_plain(pooling, *args, equal_nan=False):
    fn = partial(sums_and_gradient, pooling)
    sparse = jx.jit(fn, strict=True)
    assert len(native_calls(sparse.lower(*args))) == 2
    assert_close(sparse(*args), jax.jit(fn)(*args), equal_nan=equal_nan)


@pytest.mark.parametrize("name", ["where", "mask product", "einsum", "jagged, weights", "padding"])
def test_nan_and_infinity_spread_as_in_the_plain_step(name):
    table, cotangent, weights, mask = (x.copy() for x in (TABLE, TARGET, BATCH.weights, BATCH.mask))
    mask[0] = False
    table[BATCH.ids[0, 1], :3] = table[BATCH.ids[1, 1], 3:6] = np.nan, np.inf, -np.inf
    cotangent[0, 6:8] = cotangent[2, 8:10] = np.nan, np.inf
    weights[4, 0], weights[5, 1], weights[2, :2], weights[1, 1] = np.inf, np.nan, 0, 0
    batch = BATCH._replace(weights=weights, mask=mask)
    assert_as_plain(POOLINGS[name], table, batch, cotangent, equal_nan=True)


@pytest.mark.parametrize("masks", [jnp.multiply, lambda mask, rows: jnp.where(mask, rows, 0)])
def test_an_empty_bag_is_divided_by_zero_as_in_the_plain_step(masks):
    def pooling(table, batch):
        return (
            masks(batch.mask[..., None], table[batch.ids]) / batch.mask.sum(1)[:, None, None]
        ).sum(1)

    batch = BATCH._replace(mask=BATCH.mask & (np.arange(BAGS) > 0)[:, None])
    assert_as_plain(pooling, TABLE, batch, TARGET, equal_nan=True)


OUTSIDE = BATCH._replace(ids=BATCH.ids.copy(), owners=BATCH.owners.copy())
OUTSIDE.ids[:5, 1] = -1, -ROWS - 1, ROWS, 2**31 - 1, -(2**31)
OUTSIDE.owners[:3] = -1, BAGS, 2**31 - 1


@pytest.mark.parametrize(
    "mode", [{}, {"mode": "clip"}, {"mode": "fill"}, {"mode": "fill", "fill_value": 0}]
)
def test_each_mode_keeps_its_meaning_for_ids_out_of_range(mode):
    def pooling(table, batch):
        return batch.segment_sum(table.at[batch.ids.ravel()].get(**mode))

    assert_as_plain(pooling, TABLE, OUTSIDE, TARGET, equal_nan=mode == {"mode": "fill"})


NOT_BAGS = {
    "a maximum": lambda t, b: t[b.ids].max(1),
    "a weight for each column": lambda t, b: (t[b.ids] * TARGET[:, None]).sum(1),
    "a mask for each column": lambda t, b: jnp.where(TARGET[:, None] > 0, t[b.ids], 0).sum(1),
    "ones at the mask": lambda t, b: jnp.where(b.mask[..., None], t[b.ids], 1).sum(1),
    "a fill of ones": lambda t, b: t.at[b.ids].get(mode="fill", fill_value=1).sum(1),
    "a reciprocal": lambda t, b: (1 / (t[b.ids] + 2)).sum(1),
    "a product along the width": lambda t, b: jnp.einsum("bld,ld->bd", t[b.ids], TABLE[:LENGTH]),
    "several heads": lambda t, b: jnp.einsum("bld,lh->bhd", t[b.ids], TABLE[:LENGTH, :2])[:, 1],
    "added to ones": lambda t, b: jnp.ones((BAGS, WIDTH)).at[b.owners].add(t[b.ids.ravel()]),
    "a part of each row": lambda t, b: jnp.tile(t[b.ids, : WIDTH // 2].sum(1), 2),
    "an activation first": lambda t, b: jnp.tanh(t)[b.ids].sum(1),
}


@pytest.mark.parametrize("name", NOT_BAGS)
def test_what_only_looks_like_a_bag_is_right(name):
    fn = partial(sums_and_gradient, NOT_BAGS[name])
    args = TABLE, OUTSIDE, TARGET
    assert_close(jx.jit(fn, strict=True)(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("seed", range(12))
def test_random_stages_between_lookup_and_sum_give_the_plain_results(seed):
    rng = np.random.default_rng(seed)
    rows, width, bags, length = rng.choice([2, 4, 6, 40], 4)  # Often equal, to mix up axes.
    batch = Batch.draw(seed, rows, bags, length)
    args = normal(rows, width, seed=seed), batch, normal(bags, width, seed=seed + 1)
    fn = partial(sums_and_gradient, random_pooling(rng))
    assert_close(jx.jit(fn, strict=True)(*args), jax.jit(fn)(*args), 1e-4)


def test_the_form_for_a_gpu_sums_as_numpy_does():
    bags = random_bags(np.random.default_rng(0), 5, 3, 40, jagged=False, dtype=jnp.bfloat16)
    ids, weights = bags.rows.factors()
    padded = np.where((ids < 0) | (ids >= len(bags.rows.source)), -1, ids)
    bags = replace(bags, rows=bags.rows.with_factors(padded, weights))
    found = jax.jit(xla.long_bag_sums, static_argnums=1)(bags, jnp.float32)
    assert_array_equal(found, expected_sums(bags))


def test_an_overflow_of_float16_is_not_hidden():
    def fn(table, batch):
        return (table[batch.ids] * jnp.float16(batch.weights[..., None] * 6e4)).sum(1, jnp.float32)

    table = np.full((ROWS, WIDTH), 2, np.float16)
    assert not np.isfinite(jx.jit(fn)(table, BATCH)).any()


def test_a_large_plain_lookup_is_native_and_keeps_its_bits():
    table, ids = normal(2**15, 32), np.arange(-8, 2**15 + 8, 8, dtype=np.int32)
    table[0, :3] = -0.0, 1e-42, np.inf
    look_up = jx.jit(lambda table, ids: jnp.take(table, ids, axis=0))
    assert native_calls(look_up.lower(table, ids))
    found = np.asarray(look_up(table, ids))
    assert found[:-1].tobytes() == table[ids[:-1]].tobytes() and np.isnan(found[-1]).all()


def test_transformations_go_through_a_pooled_step():
    def step(table, weights):
        grad = jax.grad(loss_of(POOLINGS["einsum"]))(table, BATCH._replace(weights=weights))
        return table - 0.1 * grad

    def results(step):
        slopes = jax.grad(lambda *args: jnp.sin(step(*args)).sum(), (0, 1))(TABLE, BATCH.weights)
        return slopes, jax.vmap(step, (None, 0))(TABLE, np.stack([BATCH.weights, BATCH.mask]))

    found, expected = (jax.jit(partial(results, f))() for f in (jx.sparsify(step), step))
    assert_close(found, expected, 1e-4)
    twice = jx.jit(jx.sparsify(step))
    exported = jax.export.export(jax.jit(twice))(TABLE, BATCH.weights)
    assert len(native_calls(twice.lower(TABLE, BATCH.weights))) == 2
    assert_close(exported.call(TABLE, BATCH.weights), twice(TABLE, BATCH.weights))


def test_a_pooled_lookup_can_be_transposed():
    pooling = partial(POOLINGS["einsum"], b=BATCH)
    found, expected = (jax.linear_transpose(f, TABLE) for f in (jx.sparsify(pooling), pooling))
    assert_close(found(TARGET), expected(TARGET))


def test_strict_promotion_holds_only_for_the_users_own_code():
    def step(table):
        return table - jax.grad(lambda table: jnp.sin(table[BATCH.ids].mean(1)).sum())(table)

    table = TABLE.astype(jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        assert_close(jx.jit(step)(table), jax.jit(step)(table), 1e-2)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_a_sharded_table_takes_pooled_bags(axes, spec):
    mesh, tx = jax.make_mesh((4,), ("x",), (axes,)), jx.adagrad(0.1)
    place = {"out_sharding": P(None, None, *spec[1:])} if axes == AxisType.Explicit else {}

    def pooling(table, batch, **place):
        return jnp.where(batch.mask[..., None], table.at[batch.ids].get(**place), 0).sum(1)

    expected = jax.jit(training_step(loss_of(pooling), tx))(TABLE, tx.init(TABLE), BATCH)
    with jax.set_mesh(mesh):
        table = jax.device_put(TABLE, NamedSharding(mesh, spec))
        step = jx.sparsify(training_step(loss_of(partial(pooling, **place)), tx), strict=True)
        assert_close(jax.jit(step)(table, jax.jit(tx.init)(table), BATCH), expected)


@pytest.mark.parametrize("automatic", ["lookup", "mask", "sum"])
def test_bags_may_be_pooled_partly_under_automatic_axes(automatic):
    mesh, tx = jax.make_mesh((4,), ("x",), (AxisType.Explicit,)), jx.adagrad(0.1)
    plain = {
        "lookup": lambda table, batch: table[batch.ids],
        "mask": lambda rows, batch: jnp.where(batch.mask[..., None], rows, 0),
        "sum": lambda rows, batch: rows.sum(1),
    }
    mixed = plain | {automatic: jax.sharding.auto_axes(plain[automatic], out_sharding=P())}

    def step_through(parts):
        def pooling(x, batch):
            for part in parts.values():
                x = part(x, batch)
            return x

        return training_step(loss_of(pooling), tx)

    args = TABLE, tx.init(TABLE), BATCH
    expected = jax.jit(step_through(plain))(*args)
    with jax.set_mesh(mesh):
        step = jx.jit(step_through(mixed), strict=True)
        assert_close(step(*jax.device_put(args, NamedSharding(mesh, P()))), expected)


def test_each_device_pools_its_own_bags_inside_shard_map():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))

    def step(table, batch, wrap=lambda fn: fn):
        sums = wrap(POOLINGS["where"])
        return table - jax.grad(loss_of(sums))(table, batch)

    by_bags = partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    sharded = jx.jit(partial(step, wrap=by_bags), strict=True)
    assert_close(sharded(TABLE, BATCH), jax.jit(step)(TABLE, BATCH))


@pytest.mark.parametrize("implementation", ["native", "mosaic"])
def test_tables_of_one_width_share_a_call(implementation):
    """Short and long. Natively, the pooled tables have one call, and the others another."""
    params = [TABLE, TABLE[:20], -TABLE, TABLE[:5], TABLE[:900]]
    poolings = [POOLINGS["where"], POOLINGS["einsum"], *[lambda t, b: t[b.ids[:, 1]]] * 3]

    def pooling(params, batch):
        pairs = zip(poolings, params, strict=True)
        return sum(f(t, batch._replace(ids=batch.ids % len(t))) for f, t in pairs)

    make = partial(jx.adagrad, 0.1)
    step = training_step(loss_of(pooling), make(implementation=implementation))
    args = params, make().init(params), BATCH
    sparse = jx.jit(step, strict=True)
    text = sparse.lower(*args).as_text()
    assert text.count("stablehlo.sort") == (implementation == "mosaic")
    assert text.count("geometries") == 2 * (implementation == "native")
    assert_close(sparse(*args), jax.jit(training_step(loss_of(pooling), make()))(*args))
