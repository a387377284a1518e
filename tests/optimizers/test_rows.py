"""What a row-sparse gradient means, for every optimizer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.compare import assert_close, assert_same_bits
from tests.training import MODES, OPTIMIZERS, advance, normal, random_rows, run, scattered, train

ROWS, WIDTH, IDS = 9, 3, 12
TABLE = normal(0, ROWS, WIDTH)
SEEDS = range(8)
CONTESTANTS = OPTIMIZERS | {
    f"{name} on xla": functools.partial(make, implementation="xla")
    for name, make in OPTIMIZERS.items()
}
every_optimizer = pytest.mark.parametrize("name", CONTESTANTS)


@functools.cache
def compiled():
    """One step of every optimizer by each route, compiled once for all seeds."""

    def one(make, params, state, ids, values, dense):
        rows = jx.RowSparse(ids, values, ROWS)
        out = {"dense": advance(make(), "step", params, state, dense)}
        for mode in MODES:
            out[mode] = advance(make(), mode, params, state, rows)
            out[f"standard {mode}"] = advance(make(lazy=False), mode, params, state, rows)
        return out

    return jax.jit(
        lambda starts, *grad: {k: one(x, *starts[k], *grad) for k, x in CONTESTANTS.items()}
    )


def routes(starts, ids, values):
    return jax.device_get(
        compiled()(starts, ids, values, scattered(ids[None], values[None], ROWS)[0])
    )


@functools.cache
def trained():
    """Parameters and states in mid-training, from which a gradient of zero would move a row."""
    starts = run(lambda: {name: (TABLE, make().init(TABLE)) for name, make in CONTESTANTS.items()})
    for ids, values in zip(*random_rows(100, 3, IDS, TABLE.shape), strict=True):
        starts = {name: out["step"] for name, out in routes(starts, ids, values).items()}
    return starts


def gradient(seed):
    ids, values = random_rows(seed, 1, IDS, TABLE.shape)
    return ids[0], values[0]


def rows_of(tree, rows):
    return [x[rows] for x in jax.tree.leaves(tree) if x.shape[:1] == (ROWS,)]


@pytest.mark.slow
@every_optimizer
def test_lazy_false_equals_the_dense_gradient(name):
    for seed in SEEDS:
        out = routes(trained(), *gradient(seed))[name]
        for mode in MODES:
            assert_close(out[f"standard {mode}"], out["dense"])


@every_optimizer
def test_step_equals_update_and_apply_updates(name):
    for seed in SEEDS:
        out = routes(trained(), *gradient(seed))[name]
        assert_close(out["step"], out["update"])


@every_optimizer
def test_listed_rows_take_the_dense_step_even_with_a_gradient_of_zero(name):
    for seed in SEEDS:
        ids, values = gradient(seed)
        values[ids == ids.max()] = 0
        out, listed = routes(trained(), ids, values)[name], ids[ids >= 0]
        assert_close(rows_of(out["step"], listed), rows_of(out["dense"], listed))


@every_optimizer
def test_unlisted_rows_keep_their_bits(name):
    for seed in SEEDS:
        ids, values = gradient(seed)
        out, unlisted = routes(trained(), ids, values)[name], np.setdiff1d(range(ROWS), ids)
        for mode in MODES:
            assert_same_bits(rows_of(out[mode], unlisted), rows_of(trained()[name], unlisted))


@pytest.mark.sweep(3)
@every_optimizer
def test_order_splitting_and_padding_of_ids_change_nothing(name):
    for seed in SEEDS:
        ids, values = gradient(seed)
        half, rng = IDS // 2, np.random.default_rng(seed)
        padded = np.r_[ids[:half], -rng.integers(1, 99, half, np.int32)]
        poisoned = np.r_[values[:half], np.full_like(values[half:], np.nan)]
        order = rng.permutation(IDS)
        split = np.r_[values[:half] - values[half:], values[half:]]
        found = routes(trained(), np.tile(ids[:half], 2)[order], split[order])[name]
        assert_close(found, routes(trained(), padded, poisoned)[name], atol=1e-5)


@functools.cache
def after_no_ids():
    rows = lambda: jx.RowSparse(np.zeros(0, int), np.zeros((0, WIDTH), np.float32), ROWS)
    both = lambda name, start: {m: advance(CONTESTANTS[name](), m, *start, rows()) for m in MODES}
    return run(lambda starts: {k: both(k, start) for k, start in starts.items()}, trained())


@every_optimizer
def test_a_step_without_rows_changes_only_the_count(name):
    padding = np.full(IDS, -1, np.int32), np.full((IDS, WIDTH), np.nan, np.float32)
    for out in (routes(trained(), *padding)[name], after_no_ids()[name]):
        for mode in MODES:
            assert_same_bits(rows_of(out[mode], ...), rows_of(trained()[name], ...))
            assert out[mode][1].count == 4


def test_lazy_false_without_ids_is_a_step_on_zeros():
    tx, start = OPTIMIZERS["adam"](lazy=False), trained()["adam"]
    none = lambda: jx.RowSparse([], np.zeros((0, WIDTH), np.float32), ROWS)
    assert_close(*run(lambda: [advance(tx, "step", *start, g) for g in (none(), 0 * TABLE)]))


def test_each_leaf_of_a_mixed_tree_steps_as_if_alone():
    params = [TABLE, normal(1, 5, 2, 2), normal(2, 3, dtype=jnp.bfloat16), np.float32(2), None]
    first, second = (random_rows(3, 3, 4, x.shape) for x in params[:2])
    dense = [normal(4, 3, 3, dtype=jnp.bfloat16), normal(5, 3), None]
    tx = jx.rowwise_adam(0.1, stochastic_rounding=False)  # Noise depends on a leaf's place.

    def all_ways():
        grads = [jx.RowSparse(*first, ROWS), jx.RowSparse(*second, 5), *dense]
        alone = [train(tx, p, g)[0] for p, g in zip(params[:-1], grads, strict=False)]
        return [*alone, None], train(tx, params, grads)[0], train(tx, params[::-1], grads[::-1])[0]

    alone, forwards, backwards = run(all_ways)
    assert_close(forwards, alone)
    assert_close(backwards[::-1], alone)


def test_a_leaf_without_a_gradient_is_left_alone():
    tx, params = jx.adamw(0.1), {"frozen": TABLE, "w": TABLE}
    found, state = run(lambda: jx.step(tx, {"frozen": None, "w": TABLE}, tx.init(params), params))
    assert_same_bits(found["frozen"], TABLE)
    assert not state.nu["frozen"].any() and state.nu["w"].all()


@pytest.mark.parametrize(
    ("tx", "sparse"),
    [
        (jx.adam(0.1, catch_up=False), True),
        (jx.adam(0.1, lazy=False), False),
        (jx.sgd(0.1, lazy=False), True),
        (jx.sgd(0.1, lazy=False, weight_decay=0.1), False),
        (jx.adagrad(0.1, lazy=False), True),
        (jx.rowwise_adagrad(0.1, lazy=False), True),
    ],
)
def test_an_update_has_the_shapes_of_the_gradient_where_other_rows_stay_put(tx, sparse):
    grad = jax.eval_shape(
        lambda: jx.RowSparse(np.zeros((2, 4), int), jnp.ones((2, 4, WIDTH)), ROWS)
    )
    update, _ = jax.eval_shape(lambda g: tx.update(g, tx.init(TABLE), TABLE), grad)
    expected = grad if sparse else TABLE
    describe = lambda tree: [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]
    assert describe(update) == describe(expected)


@pytest.mark.parametrize(
    ("grad", "param", "rounds", "expected"),
    [
        ("bfloat16", "bfloat16", False, "bfloat16"),
        ("bfloat16", "float32", False, "float32"),
        ("float32", "float16", False, "float32"),
        ("bfloat16", "bfloat16", True, "bfloat16"),
    ],
)
def test_an_update_has_the_wider_dtype(grad, param, rounds, expected):
    tx = jx.adam(0.1, stochastic_rounding=rounds)
    grad, param = (jax.ShapeDtypeStruct((3,), jnp.dtype(x)) for x in (grad, param))
    update, state = jax.eval_shape(lambda g, p: tx.update(g, tx.init(p), p), grad, param)
    assert (update.dtype, state.nu.dtype) == (expected, "float32")


def test_row_wise_tables_train_beside_adamw():
    params = {"table": TABLE, "w": normal(1, 3)}
    (ids, values), dense = random_rows(2, 3, IDS, TABLE.shape), normal(3, 3, 3)
    both = {"table": jx.rowwise_adagrad(0.1), "w": optax.adamw(0.1)}
    tx = optax.partition(both, {"table": "table", "w": "w"})
    found = run(
        lambda: train(tx, params, {"table": jx.RowSparse(ids, values, ROWS), "w": dense})[0]
    )
    table, squares = TABLE, 0
    for grad in scattered(ids, values, ROWS):
        squares += np.mean(grad**2, 1, keepdims=True)
        table = table - 0.1 * grad / (np.sqrt(squares) + 1e-8)
    assert_close(found, {"table": table, "w": run(lambda: train(both["w"], params["w"], dense)[0])})
