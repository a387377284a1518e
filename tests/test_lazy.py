"""`jx.lazy`, against the stock optimizer with its unlisted rows put back."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from jaxopt_ext._kernels import backends
from tests.compare import assert_allclose

ROWS, WIDTH = 48, 6
RNG = np.random.default_rng(0)
TABLE = 0.2 * RNG.standard_normal((ROWS, WIDTH), np.float32)
BATCHES = RNG.integers(0, 6, (6, 4), np.int32)


def loss(table, ids):
    return jnp.sin(3 * table[ids].astype(jnp.float32) + 1).sum()


def step_of(tx, loss=loss):
    def step(table, state, ids):
        updates, state = tx.update(jax.grad(loss)(table, ids), state, table)
        return optax.apply_updates(table, updates), state

    return step


def trained(step, tx, table=TABLE):
    table = jnp.asarray(table)
    state, step = tx.init(table), jax.jit(step)
    for ids in BATCHES:
        table, state = step(table, state, ids)
    return table, state


def sparse(tx, table=TABLE, strict=True):
    return trained(jx.sparsify(step_of(tx), strict=strict), tx, table)


def put_back(tx, table=TABLE):
    def step(table, state, ids):
        def kept(new, old):
            listed = jnp.zeros(len(table), bool).at[ids].set(True)
            has_rows = new.shape[:1] == listed.shape
            return jnp.where(listed, new.T, old.T).T if has_rows else new

        return jax.tree.map(kept, step_of(tx)(table, state, ids), (table, state))

    return trained(step, tx, table)


def assert_close(found, expected, tolerance=1e-4):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(np.float32(ours), np.float32(theirs), tolerance, tolerance)


def implementation(tx, table=TABLE):
    lines = jx.explain(step_of(tx))(table, tx.init(table), BATCHES[0]).splitlines()
    return lines[lines.index("Implementations:") + 1].split(": ", 1)[1]


def with_numbers_for_each_row(shape, extra=lambda x: x):
    """Row-wise Adam with a count for each row, in slots of that shape."""

    def init(table):
        numbers = jnp.zeros((len(table), *shape))
        return jnp.zeros_like(table), numbers, numbers.astype(jnp.int32)

    def update(grad, state, table):
        mu, nu, count = state
        mu, count = 0.9 * mu + 0.1 * extra(grad), count + 1
        nu = 0.9 * nu + 0.1 * (grad * grad).mean(1).reshape(nu.shape)
        size = jnp.sqrt(nu / (1 - 0.9**count)).reshape(-1, 1)
        return -0.1 * mu / (size + 1e-3), (mu, nu, count)

    return optax.GradientTransformation(init, update)


def into_the_ball(update, table):
    moved = table + update
    return moved / jnp.maximum(1, 2 * jnp.linalg.norm(moved, axis=-1, keepdims=True)) - table


def of_many_operations(grad, table):
    peak = jnp.abs(grad).max(1, keepdims=True) - table.min(1, keepdims=True)
    along = jnp.einsum("ij,ij->i", grad, table)[:, None]
    flags = (grad > 1).any(1, keepdims=True) ^ (table < 0.3).all(1, keepdims=True)
    shaped = jnp.tanh(grad) * jnp.sign(table) + jax.nn.relu(along) + jax.nn.sigmoid(table) ** 3
    return -0.1 * jnp.where(flags, shaped, jnp.clip(grad, -1, 1)) / (1 + peak * peak)


RETRACT = optax.stateless(into_the_ball)
SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 9)
KERNELS = {
    "[rows]": with_numbers_for_each_row(()),
    "many operations": optax.stateless(of_many_operations),
    "[rows, 1]": with_numbers_for_each_row((1,)),
    "clipping": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE)),
    "injected": optax.inject_hyperparams(optax.adam)(SCHEDULE),
    "retraction": optax.chain(optax.adam(0.1), RETRACT),
    "ours": optax.chain(jx.adam(0.1, catch_up=False), RETRACT),
    "ftrl": optax.chain(jx.ftrl(SCHEDULE), RETRACT),
    "rowwise": jx.rowwise_adam(0.1, catch_up=False),
    "mu_dtype": optax.adam(0.1, mu_dtype=jnp.bfloat16),
    **{
        name: getattr(optax, name)(0.1)
        for name in [
            *("adabelief", "adadelta", "adagrad", "adam", "adamax", "adan", "amsgrad", "lion"),
            *("nadamw", "radam", "rmsprop", "rprop", "sign_sgd", "yogi"),
        ]
    },
}


@pytest.mark.sweep(25)
@pytest.mark.parametrize("name", KERNELS)
def test_unlisted_rows_keep_all_their_state_in_one_kernel(name):
    tx = KERNELS[name]
    assert implementation(jx.lazy(tx)).startswith("native")
    assert_close(sparse(jx.lazy(tx)), put_back(tx), 1e-2 if name == "mu_dtype" else 1e-4)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("backend", ["mosaic", "xla"])
@pytest.mark.parametrize("name", ["many operations", "[rows]"])
def test_the_other_backends_run_the_same_rule(name, backend, monkeypatch):
    named = [x for x in backends.BACKENDS if x.name == backend]
    monkeypatch.setattr(
        backends, "choose", lambda *args: [backends.Choice(*named, "")] * len(args[-1])
    )
    assert_close(sparse(jx.lazy(KERNELS[name])), put_back(KERNELS[name]))


@pytest.mark.parametrize("shape", [(), pytest.param((1,), marks=pytest.mark.slow)])
def test_what_no_kernel_has_keeps_its_row_state_too(shape):
    tx = with_numbers_for_each_row(shape, extra=lambda grad: jnp.cumsum(grad, 1))
    assert implementation(jx.lazy(tx)).startswith("xla (no kernel has its cumsum")
    assert_close(sparse(jx.lazy(tx)), put_back(tx))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(ROWS, 1), (ROWS, ROWS)])
def test_row_state_is_found_in_a_column_and_in_a_square_table(shape):
    tx, table = KERNELS["[rows]"], np.resize(TABLE, shape)
    assert_close(sparse(jx.lazy(tx), table), put_back(tx, table))


def test_a_number_for_each_column_of_a_square_table_is_no_row_state():
    def update(grad, squares, table):
        squares = squares + (grad * grad).sum(0)
        return -0.1 * grad / jnp.sqrt(squares), squares

    tx = optax.GradientTransformation(lambda table: jnp.ones(table.shape[1]), update)
    table = np.resize(TABLE, (ROWS, ROWS))
    assert_close(sparse(jx.lazy(tx), table), trained(step_of(tx), tx, table))


@pytest.mark.parametrize("keys", [(0, 1), pytest.param(("a", "b"), marks=pytest.mark.slow)])
def test_a_list_of_tuples_finds_its_tables_though_its_paths_fit_several_or_none(keys):
    own = KERNELS["[rows]"]

    def update(grads, state, params):
        steps = [own.update(grads[key], state[i], params[key]) for i, key in enumerate(keys)]
        return jax.tree.structure(grads).unflatten([x for x, _ in steps]), [x for _, x in steps]

    def both(params, ids):
        return loss(params[keys[0]], ids) + loss(params[keys[1]], ids + 9)

    tx = jx.lazy(optax.GradientTransformation(lambda p: [own.init(p[k]) for k in keys], update))
    step = jx.jit(step_of(tx, both), strict=True)
    params = [TABLE, TABLE] if keys == (0, 1) else dict.fromkeys(keys, TABLE)
    state = tx.init(params)
    for ids in BATCHES:
        params, state = step(params, state, ids)
    assert_close((params[keys[0]], state[0]), put_back(own))
    first_only = jax.tree.structure(params).unflatten([BATCHES, None])
    assert_close(jx.reset_rows(tx, state, params, first_only), [own.init(TABLE), state[1]])


def test_state_that_hides_its_rows_takes_a_dense_step_and_says_so():
    stock = optax.flatten(optax.sgd(0.1, 0.9))
    with pytest.warns(UserWarning, match="training changes.*in another shape"):
        found = sparse(jx.lazy(stock), strict=False)
    assert_close(found, trained(step_of(stock), stock))


def test_a_weakly_typed_table_gets_a_kernel_too():
    assert implementation(jx.lazy(optax.yogi(0.1)), jnp.full(TABLE.shape, 0.5)).startswith("native")


@pytest.mark.slow
def test_a_16_bit_table_keeps_the_state_of_optax():
    tx, table = optax.adam(0.1), TABLE.astype(jnp.bfloat16)
    assert implementation(jx.lazy(tx)).startswith("native")
    assert_close(sparse(jx.lazy(tx), table), put_back(tx, table), 0.1)


@pytest.mark.slow
def test_an_optimizer_of_ours_inside_it_does_not_catch_up():
    assert_close(sparse(jx.lazy(jx.adam(0.1))), sparse(jx.adam(0.1, catch_up=False)))


@pytest.mark.slow
def test_a_state_that_catches_up_is_refused_and_then_migrated():
    table, lagging = sparse(jx.adam(0.1))
    tx = jx.lazy(jx.adam(0.1))
    with pytest.raises(ValueError, match=r"jx\.migrate"):
        tx.update(table, lagging, table)
    assert_close(jx.migrate(tx, lagging, table), (table, lagging._replace(ledger=None)))


IN_PLACE = {
    "row state": jx.lazy(KERNELS["[rows]"]),
    "after ours": optax.chain(jx.adam(0.1, catch_up=False), jx.lazy(RETRACT)),
    "around a chain with ours": jx.lazy(optax.chain(jx.adam(0.1), RETRACT)),
    "around ours": jx.lazy(jx.adam(0.1)),
    "yogi with no kernel": jx.lazy(
        optax.chain(optax.yogi(0.1), optax.stateless(lambda x, _: jnp.cumsum(x, 1)))
    ),
    "twice": jx.lazy(jx.lazy(optax.adam(0.1))),
    "one after another": optax.chain(jx.lazy(optax.adam(0.1)), jx.lazy(RETRACT)),
    "no kernel": jx.lazy(with_numbers_for_each_row((), lambda grad: jnp.cumsum(grad, 1))),
}


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_step_has_no_temporary_that_grows_with_the_table(name):
    tx, table = IN_PLACE[name], jax.ShapeDtypeStruct((10**6, WIDTH), "float32")
    step = jx.jit(step_of(tx), strict=True, donate_argnums=(0, 1))
    compiled = step.lower(table, jax.eval_shape(tx.init, table), BATCHES[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5


@pytest.mark.slow
def test_a_guard_whose_flag_is_computed_for_each_leaf_skips_the_step_in_place():
    tx, table = jx.lazy(optax.yogi(0.1)), jax.ShapeDtypeStruct((10**6, WIDTH), "float32")

    def guarded(table, state, ids):
        new = step_of(tx)(table, state, ids)
        return jax.tree.map(lambda x, old: jnp.where(ids[0] != 5, x, old), new, (table, state))

    step = jx.jit(guarded, strict=True, donate_argnums=(0, 1))
    compiled = step.lower(table, jax.eval_shape(tx.init, table), BATCHES[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5


def with_a_mean_of_row_state():
    def update(grad, squares, table):
        squares = squares + (grad * grad).sum(1)
        return -grad / squares.mean(), squares

    return optax.GradientTransformation(lambda table: jnp.ones(len(table)), update)


MIXERS = {
    "a mean of row state": with_a_mean_of_row_state(),
    "lamb": optax.lamb(0.1),
    "a norm of the weights": optax.chain(optax.scale_by_param_block_norm(), optax.sgd(0.1)),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "sm3": optax.sm3(0.1),
    "prodigy": optax.contrib.prodigy(),
}


@pytest.mark.sweep(6)
@pytest.mark.parametrize("name", MIXERS)
def test_one_that_mixes_rows_is_reported_with_per_row_as_the_cure(name):
    tx = jx.lazy(MIXERS[name])
    with pytest.warns(UserWarning, match=r"mixes rows.*jx\.per_row"):
        jax.eval_shape(jx.sparsify(step_of(tx)), TABLE, tx.init(TABLE), BATCHES[0])


def test_schedule_free_takes_a_dense_step_and_names_per_row():
    stock = optax.contrib.schedule_free_adamw(0.1)
    with pytest.warns(UserWarning, match=r"schedule-free.*jx\.per_row"):
        found = sparse(jx.lazy(stock), strict=False)
    assert_close(found, trained(step_of(stock), stock))


@pytest.mark.slow
@pytest.mark.parametrize("decorator", ["inside", "outside"])
def test_the_derivative_of_a_step_with_row_state_is_lazy(decorator):
    stock, listed = KERNELS["[rows, 1]"], np.isin(np.arange(ROWS), BATCHES[0])[:, None]

    def total(scale, tx, keep=lambda new, old: new):
        mu, nu, count = stock.init(TABLE)
        state = mu + scale, nu + scale, count
        update, new = tx.update(scale * jax.grad(loss)(TABLE, BATCHES[0]), state, TABLE)
        leaves = jax.tree.map(keep, (update, new[:2]), (0 * update, state[:2]))
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(leaves))

    expected = jax.grad(total)(0.5, stock, lambda new, old: jnp.where(listed, new, old))
    lazy = lambda scale: total(scale, jx.lazy(stock))
    slope = jax.grad(jx.sparsify(lazy)) if decorator == "inside" else jx.sparsify(jax.grad(lazy))
    with warnings.catch_warnings(action="ignore"):  # The derivative is dense.
        assert_close(jax.jit(slope)(jnp.float32(0.5)), expected)


def test_a_derivative_that_a_kernel_would_lose_is_refused():
    tx = jx.lazy(optax.stateless(lambda grad, _: jax.nn.relu(grad)))
    step = jx.sparsify(lambda table: step_of(tx)(table, tx.init(table), BATCHES[0])[0].sum())
    with pytest.raises(NotImplementedError, match="Take that derivative inside"):
        jax.eval_shape(jax.grad(step), TABLE)


def test_an_eager_step_compiles_once(caplog):
    tx, table = jx.lazy(optax.lion(0.1)), jnp.asarray(TABLE)
    grad = jx.RowSparse([1], jnp.ones((1, WIDTH)), ROWS)
    table, state = jx.step(tx, grad, tx.init(table), table)
    with jax.log_compiles():
        jx.step(tx, grad, state, table)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
