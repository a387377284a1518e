"""`resize` and `reset_rows`: a fresh row trains as one that had no gradient so far."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.catch_up.common import lags
from tests.compare import assert_allclose, assert_close, assert_same_bits
from tests.training import EVERY, normal, random_rows, run, train

TABLE_ONLY = {"table": True, "head": False}
OPTIMIZERS = {name: make() for name, make in EVERY.items()} | {
    "16-bit state": jx.adagrad(0.1, 0.5, state_dtype="bfloat16"),
    "chain": optax.chain(optax.clip(1.0), jx.adam(0.1, catch_up=True), optax.ema(0.5)),
    "partition": optax.partition({True: jx.ftrl(0.1, 1, 0, 0, 2), False: jx.adam(0.1)}, TABLE_ONLY),
    "injected": optax.inject_hyperparams(jx.adamw)(0.1, catch_up=True),
    "jx.lazy": jx.lazy(optax.rmsprop(0.1, initial_scale=1.0)),
}
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def params_of(num_rows):
    return {"table": normal(0, 12, 4)[:num_rows], "head": normal(1, 8)}


def trained(tx, num_rows=8):
    """After dense steps, so that no slot is fresh. The head is as long as the table."""
    grads = {"table": normal(2, 3, num_rows, 4), "head": normal(3, 3, 8)}
    return train(tx, params_of(num_rows), grads)


def assert_rows(tx, found, old, params, is_fresh):
    """Fresh rows have `init`'s slots. All else is as it was."""
    trees = (jax.tree.leaves(x) for x in (old, run(tx.init, params)))
    for (path, x), before, fresh in zip(jax.tree.leaves_with_path(found), *trees, strict=True):
        if path[-1] != jax.tree_util.DictKey("table"):
            assert_same_bits(x, before)
            continue
        kept = np.flatnonzero(~is_fresh)
        assert_same_bits(x[kept], before[kept])
        assert_same_bits(x[is_fresh], fresh[is_fresh])


@pytest.mark.sweep(3)
@every_optimizer
def test_only_new_and_reset_rows_are_fresh(name):
    tx, ids = OPTIMIZERS[name], {"table": np.int32([[5, -1], [2, 5]]), "head": None}

    def changed():
        params, state = trained(tx)
        resized = [jx.resize(tx, state, params_of(n)) for n in (12, 5)]
        return state, *resized, jx.reset_rows(tx, state, params, ids)

    old, grown, shrunk, reset = run(changed)
    assert_rows(tx, grown, old, params_of(12), np.arange(12) >= 8)
    assert_rows(tx, shrunk, old, params_of(5), np.zeros(5, bool))
    assert_rows(tx, reset, old, params_of(8), np.isin(np.arange(8), [2, 5]))


@pytest.mark.parametrize("jit", [lambda fn: fn, jx.jit], ids=["eager", "jx.jit"])
def test_a_reset_row_keeps_its_weights_and_a_new_one_owes_no_decay(jit):
    tx, ones = jx.adamw(0.01, weight_decay=0.1), np.ones((3, 4), np.float32)
    step = jx.jit(lambda x, state, rows: jx.step(tx, jx.RowSparse([0], rows, len(x)), state, x))
    table, state = ones[:2], tx.init(ones[:2])
    for _ in range(10):
        table, state = step(table, state, ones[:1])
    table, state = jit(lambda x, state: (x, jx.reset_rows(tx, state, x, np.array([0]))))(
        table, state
    )
    table = jnp.concatenate([table, ones[:1]])
    table, _ = step(table, jx.resize(tx, state, table), 0 * ones[:1])
    trained_row = 0.999**11 - 0.01 * sum(0.999**k for k in range(1, 11))
    assert table[:, 0] == pytest.approx([trained_row, 0.999**11, 0.999], rel=1e-5)


def test_under_jx_jit_a_reset_of_a_table_that_lags_costs_only_its_rows():
    tx, table, ids = jx.averaged(jx.adamw(0.1), 0.9), jnp.ones((100_000, 8)), jnp.arange(16)
    step = jx.jit(lambda table, state, rows: jx.step(tx, rows, state, table), donate_argnums=(0, 1))
    table, state = step(table, tx.init(table), jx.RowSparse(ids, table[ids], len(table)))

    @jx.jit(donate_argnums=(0, 1))
    def reuse(table, state, ids):
        table = table.at[ids].set(2.0)
        return table, jx.reset_rows(tx, state, table, ids)

    memory = reuse.lower(table, state, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < table.nbytes / 10
    table, state = reuse(table, state, ids + 8)
    assert lags(table) and table[8][0] == state.average[8][0] == 2
    assert state.inner_state.mu[7].all() and not state.inner_state.mu[8].any()


def test_a_reset_inside_a_step_leaves_the_other_rows_lagging():
    tx, ids = jx.adamw(0.1, weight_decay=0.1), np.int32([3, 7])

    def step(table, state, ids):
        state = jx.reset_rows(tx, state, table, ids[:1])
        return jx.step(tx, jax.grad(lambda t: jnp.sin(t[ids]).sum())(table), state, table)

    def two_steps(step):
        table = normal(0, 1000, 4)
        return step(*step(table, tx.init(table), ids), ids[::-1])

    table, state = two_steps(jx.jit(step, strict=True))
    assert lags(table) and lags(state.mu)
    assert_close((table, state), two_steps(jax.jit(step)), atol=1e-5)


def test_a_table_that_grows_trains_as_one_that_was_large_all_along():
    tx, (ids, values) = jx.adam(0.1, catch_up=True), random_rows(0, 20, 3, (8, 4))
    small, large = params_of(8)["table"], params_of(12)["table"]
    later = jx.RowSparse(*random_rows(1, 20, 3, (12, 4)), 12)

    def ending(table, state):
        return train(tx, table, later, state=state)[0]

    def both():
        table, state = train(tx, small, jx.RowSparse(ids, values, 8))
        table = jnp.concatenate([table, large[8:]])
        grown = ending(table, jx.resize(tx, state, table))
        return grown, ending(*train(tx, large, jx.RowSparse(ids, values, 12)))

    assert_close(*run(both), atol=1e-5)


@pytest.mark.parametrize("name", ["adamw_catch_up", "rowwise_adam", "partition", "jx.lazy"])
def test_a_reset_costs_only_its_rows(name):
    tx, params = OPTIMIZERS[name], {"table": jax.ShapeDtypeStruct((10**6, 8), "f"), "head": 1.0}
    reset = jax.jit(partial(jx.reset_rows, tx), donate_argnums=0)
    ids = {"table": np.arange(16), "head": None}
    compiled = reset.lower(jax.eval_shape(tx.init, params), params, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**4
    assert " copy(" not in "".join(x for x in compiled.as_text().splitlines() if "[1000000" in x)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.slow
def test_a_sharded_state_stays_sharded(axis_type, wrap):
    tx, mesh = OPTIMIZERS["adamw_catch_up"], jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)

    def place(x):
        spec = jax.P() if x.ndim < 2 else jax.P("x", "y" if x.shape[1] > 1 else None)
        return jax.device_put(x, NamedSharding(mesh, spec))

    def changed(state, params):
        state = jx.resize(tx, state, params)
        return state, jx.reset_rows(tx, state, params, {"table": jnp.array([1, 7]), "head": None})

    given = run(lambda: trained(tx)[1]), params_of(12)
    found = wrap(changed)(*jax.tree.map(place, given))
    assert_same_bits(found, run(changed, *given))
    for x in jax.tree.leaves(found):
        assert x.ndim < 2 or x.sharding.is_equivalent_to(place(x).sharding, 2)


def test_rows_that_wait_for_their_step_go_with_their_row():
    tx = jx.multi_steps(jx.sgd(1.0), 2, max_ids=lambda table: len(table))
    table = np.zeros(4, np.float32)
    _, state = tx.update(jx.RowSparse([0, 1, 3], np.ones(3), 4), tx.init(table))
    state = jx.resize(tx, jx.reset_rows(tx, state, table, np.array([1])), table[:3])
    table = np.zeros(5, np.float32)
    grad = jx.RowSparse([4] * 5, np.ones(5), 5)
    assert jx.step(tx, grad, jx.resize(tx, state, table), table)[0].tolist() == [
        -0.5,
        0,
        0,
        0,
        -2.5,
    ]


def test_bad_arguments_name_their_cause():
    tx, params = jx.adam(0.1), params_of(8) | {"gain": 1.0}
    state = tx.init(params)
    only = lambda name, ids: dict.fromkeys(params) | {name: np.array(ids)}
    for message, call in {
        "first axis": lambda: jx.resize(tx, state, params | {"table": np.ones((8, 5))}),
        "differs in structure": lambda: jx.resize(jx.adagrad(0.1), state, params),
        "jx.resize first": lambda: jx.reset_rows(tx, state, params | params_of(9), None),
        "prefix of params": lambda: jx.reset_rows(tx, state, params, {"table": np.array([1])}),
        "holds 8": lambda: jx.reset_rows(tx, state, params, only("table", [8])),
        "must be integers": lambda: jx.reset_rows(tx, state, params, only("table", [1.0])),
        "is a scalar": lambda: jx.reset_rows(tx, state, params, only("gain", [0])),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    checked = checkify.checkify(jax.jit(partial(jx.reset_rows, tx)))
    assert "beyond the table" in checked(state, params, only("table", [8]))[0].get()


def test_a_wrapper_that_hides_the_rows_is_refused():
    flat, params = optax.flatten(jx.adam(0.1)), params_of(8)
    with pytest.raises(ValueError, match="not those of any parameter"):
        jx.resize(flat, flat.init(params), params_of(9))
    for own in params, params["table"]:
        with pytest.raises(ValueError, match="not those of any parameter"):
            jx.reset_rows(flat, flat.init(own), own, np.array([1]))


def test_the_rows_of_lookahead_are_found_under_its_fast_weights():
    tx, both = optax.lookahead(jx.adam(0.1), 2, 0.5), optax.LookaheadParams.init_synced(jnp.ones(3))
    _, state = tx.update(jnp.ones(3), tx.init(both), both)
    state = jx.reset_rows(tx, state, both, np.array([1]))
    assert state.fast_state.mu == pytest.approx([0.1, 0, 0.1])


def test_held_ids_that_belong_to_no_parameter_are_refused():
    vocab, tx = jx.vocabulary(4), optax.flatten(jx.multi_steps(jx.sgd(1.0), 2, max_ids=2))
    params = {"table": jnp.zeros((vocab.num_rows, 2))}
    state = tx.init(params)
    for call in (
        lambda: jx.resize(tx, state, params),
        lambda: jx.reset_rows(tx, state, params, np.array([1])),
        lambda: vocab.grow(16, tx, state, params),
    ):
        with pytest.raises(ValueError, match="not those of any parameter"):
            call()


def test_held_ids_under_lookahead_go_with_the_fast_weights():
    vocab, (row,), _ = jx.vocabulary(4).assign(jx.split_keys([77]))
    inner = jx.multi_steps(jx.sgd(1.0), 2, {"table": 1, "head": None})
    tx, params = optax.lookahead(inner, 2, 0.5), params_of(vocab.num_rows)
    both = optax.LookaheadParams.init_synced(params)
    grads = {"table": jx.RowSparse([row], np.ones((1, 4)), vocab.num_rows), "head": np.ones(8)}
    state = tx.init(both)._replace(fast_state=inner.update(grads, inner.init(params))[1])

    def held(state):
        return state.fast_state.ids[1][0, 0]

    for name, expected in ("table", -1), ("head", row):
        ids = dict.fromkeys(params) | {name: row[None]}
        assert held(jx.reset_rows(tx, state, both, optax.LookaheadParams(ids, ids))) == expected
    grow = partial(vocab.grow, 64, tx, params=both, tables=optax.LookaheadParams(*[TABLE_ONLY] * 2))
    assert held(grow(state)[2]) == row
    grads["table"] = jx.RowSparse([vocab.capacity], np.ones((1, 4)), vocab.num_rows)
    state = state._replace(fast_state=inner.update(grads, inner.init(params))[1])
    assert held(grow(state)[2]) == 64  # The shared row has moved.


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(optax.identity(), tx),
        lambda tx: optax.masked(tx, TABLE_ONLY),
        lambda tx: optax.partition({True: tx, False: jx.adam(0.1)}, TABLE_ONLY),
        lambda tx: jx.averaged(tx, 0.9),
    ],
    ids=["chain", "masked", "partition", "averaged"],
)
def test_held_ids_are_found_inside_a_wrapper(wrap):
    tx, params = wrap(jx.multi_steps(jx.sgd(1.0), 2, {"table": 3, "head": None})), params_of(8)
    held = np.int32([[1, 2, 7], [-1] * 3])
    state = jax.tree.map(lambda x: held if x.shape == held.shape else x, tx.init(params))
    state = jx.reset_rows(tx, state, params, {"table": np.array([1]), "head": None})
    (ids,) = jax.tree.leaves(optax.tree.get(jx.resize(tx, state, params_of(5)), "ids"))
    assert ids[0].tolist() == [-1, 2, -1]


def test_an_equinox_embedding_grows():
    tx, small, large = jx.adam(0.1), *(eqx.nn.Embedding(weight=jnp.ones((n, 1))) for n in (2, 3))
    state = jx.resize(tx, tx.update(small, tx.init(small))[1], large)
    assert tx.update(large, state)[1].mu.weight[:, 0] == pytest.approx([0.19, 0.19, 0.1])


def test_rows_that_are_dropped_from_the_middle_leave_the_others_on_the_dense_path():
    def trained(tx):
        def step(carry, ids):
            table, state = carry
            return jx.step(tx, jax.grad(lambda t: jnp.sin(t[ids]).sum())(table), state, table), None

        ids, kept = np.random.default_rng(0).integers(200, size=(40, 4)), np.arange(1, 600, 3)
        table = jnp.linspace(-1, 1, 1200).reshape(600, 2)
        epoch = jx.jit(partial(jax.lax.scan, step))
        (table, state), _ = epoch((table, tx.init(table)), kept[ids])
        table, state = table[kept], optax.tree.map_params(tx, lambda x: x[kept], state)
        return epoch((table, state), ids)[0][0]

    ours, dense = (jx.adamw(0.01, weight_decay=0.1, lazy=lazy) for lazy in (True, False))
    assert_allclose(trained(ours), trained(dense), atol=1e-4)
