"""Tables that are not a plain `[rows, width]`, and what may come before their lookup."""

import contextlib
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxopt_ext as jx
from tests.catch_up.common import CLOSE, adamw, distance_from_optax, plain_step
from tests.sparsify.common import (
    IDS,
    ROWS,
    WIDTH,
    assert_close,
    assert_sparse_and_equal,
    normal,
    training_step,
    warnings_of,
)

FLAT, STACKED, BY_LAST_AXIS = (ROWS, WIDTH), (2, ROWS, WIDTH), (WIDTH, ROWS)
IS_NEW_JAX = jax.__version_info__ >= (0, 11)  # The docs list what jax 0.10 copies.
LEVELS = np.arange(2)[:, None]


def float8(table):
    return table.astype(jnp.float8_e4m3fn).astype(jnp.float32)


def through_layers(stack, ids, look_up=lambda t, i: t[i], around=lambda fn: fn, **options):
    def layer(x, own):
        return jnp.tanh(x + look_up(*own).sum(0)), None

    return lax.scan(around(layer), jnp.ones(WIDTH), (stack, ids), **options)[0]


# Each has its shape, its lookup, and the rows that it lists.
READS = {
    "softplus": (FLAT, lambda t, i: jax.nn.softplus(t)[i], IDS),
    "relu": (FLAT, lambda t, i: jax.nn.relu(t)[i], IDS),
    "silu": (FLAT, lambda t, i: jax.nn.silu(t)[i], IDS),
    "softmax": (FLAT, lambda t, i: jax.nn.softmax(t)[i], IDS),
    "sorted": (FLAT, lambda t, i: jnp.sort(t, 1)[i] * np.arange(WIDTH), IDS),
    "tiled": (FLAT, lambda t, i: jnp.tile(t, (1, 2))[i], IDS),
    "projected": (FLAT, lambda t, i: (t @ normal(WIDTH, 3))[i], IDS),
    "checkpoint_name": (FLAT, lambda t, i: checkpoint_name(t, "table")[i], IDS),
    "chosen columns": (FLAT, lambda t, i: t[:, i[0] % WIDTH][i], IDS),
    "float8": (FLAT, lambda t, i: float8(t)[i], IDS),
    "cond": (FLAT, lambda t, i: lax.cond(i[0, 0] > 0, jnp.sin, jnp.exp, t)[i], IDS),
    "elements": (FLAT, lambda t, i: jax.nn.relu(t)[i, i % 3], IDS),
    "window": (FLAT, lambda t, i: lax.dynamic_slice_in_dim(t, i[0, 1], 2), [7, 8]),
    "zero row": (FLAT, lambda t, i: jnp.concatenate([jnp.zeros((1, WIDTH)), t])[i], [0, 6, 2998]),
    "slice of rows": (FLAT, lambda t, i: t[10:][i[0]] * t[:10][i[0]], [1, 7, 11, 17]),
    "rolled": (FLAT, lambda t, i: jnp.roll(t, i[0, 0], 0)[i[0]], [0, 6]),
    "overwritten": (
        FLAT,
        lambda t, i: lax.dynamic_update_slice(t, jnp.ones((2, WIDTH)), (i[0, 0], 0))[i[1]],
        [0, 1, 2999],
    ),
    "batched cond": (
        FLAT,
        lambda t, i: jax.vmap(lambda i: lax.cond(i > 3, lambda: t[i], lambda: -t[i]))(i[0]),
        IDS[0],
    ),
    "constant row": (FLAT, lambda t, i: t[i[0]] * t[-1] + t[4], [1, 4, 7, 2999]),
    "vmap": (STACKED, jax.vmap(lambda t, i: t[i]), (LEVELS, IDS)),
    "vmap, same ids": (STACKED, lambda t, i: jax.vmap(lambda t: t[i[0]])(t), (LEVELS, IDS[0])),
    "two indices": (STACKED, lambda t, i: t[LEVELS, i], (LEVELS, IDS)),
    "reshape": (STACKED, lambda t, i: t.reshape(-1, WIDTH)[LEVELS * ROWS + i], (LEVELS, IDS)),
    "loop": (STACKED, lambda t, i: t[0][i[0]] * t[1][i[1]], (LEVELS, IDS)),
    "unpacked": (STACKED, lambda t, i: sum(x[k] for x, k in zip(t, i, strict=True)), (LEVELS, IDS)),
    "map": (STACKED, lambda t, i: lax.map(lambda x: x[0][x[1]], (t, i)), (LEVELS, IDS)),
    "layers": (STACKED, through_layers, (LEVELS, IDS)),
    "layers, in reverse": (STACKED, partial(through_layers, reverse=True), (LEVELS, IDS)),
    "layers, recomputed": (STACKED, partial(through_layers, around=jax.checkpoint), (LEVELS, IDS)),
    "layers of a cast stack": (STACKED, lambda t, i: through_layers(float8(t), i), (LEVELS, IDS)),
    "layers of bags": (
        STACKED,
        partial(through_layers, look_up=lambda t, i: t[i[None]].sum(1)),
        (LEVELS, IDS),
    ),
    "blocks of layers": (
        STACKED,
        lambda t, i: lax.map(lambda x: through_layers(*x), (t[:, None], i[:, None])),
        (LEVELS, IDS),
    ),
    "chosen table": (STACKED, lambda t, i: t[i[0, 0]][i[1]], (1, IDS[1])),
    "last axis": (BY_LAST_AXIS, lambda t, i: t[:, i], (..., IDS)),
    "transposed": (BY_LAST_AXIS, lambda t, i: t.T[i], (..., IDS)),
    "each feature": (BY_LAST_AXIS, lambda t, i: jax.vmap(lambda x: x[i])(t), (..., IDS)),
}
# These only compute on rows that have been read, so a lagging table meets nothing new in them.
LIKE_SOFTPLUS = "relu", "silu", "softmax", "sorted", "tiled", "checkpoint_name", "float8"


def only_on(listed, step):
    """The dense step, kept where `listed` says."""

    def reference(params, state, ids):
        *new, loss = step(params, state, ids)
        keep = lambda new, old: jnp.where(listed, new, old) if new.ndim else new
        return *jax.tree.map(keep, tuple(new), (params, state)), loss

    return reference


def assert_lazy(shape, look_up, rows, tx, **options):
    table, listed = normal(*shape), np.zeros(shape, bool)
    listed[rows] = True
    state = jax.jit(lambda table: tx.update(table, tx.init(table), table)[1])(table)
    step = training_step(lambda t, i: jnp.sin(look_up(t, i)).sum(), tx)
    assert_sparse_and_equal(step, table, state, IDS, reference=only_on(listed, step), **options)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", READS)
def test_only_the_rows_that_are_read_take_a_step(name):
    in_place = name not in ("window", "constant row") or IS_NEW_JAX
    assert_lazy(*READS[name], jx.adam(0.1, catch_up=False), in_place=in_place)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in READS if x not in LIKE_SOFTPLUS])
def test_by_default_every_way_to_read_trains_as_optax_does(name):
    shape, look_up, _ = READS[name]
    step = partial(plain_step, loss=lambda t, i: jnp.sin(3 * look_up(t, i)).sum())
    batches = np.stack([IDS, IDS // 2, IDS // 2, IDS] * 2)
    is_dense = shape == BY_LAST_AXIS
    with pytest.warns(match="catch_up=False") if is_dense else contextlib.nullcontext():
        assert distance_from_optax(lambda x: adamw(x, 0.1), step, normal(*shape), batches) < CLOSE


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ["vmap", "last axis"])
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
        optax.chain(optax.clip_by_global_norm(1.0), jx.adagrad(0.1, lazy=False)),
        jx.lazy(optax.rmsprop(0.1, momentum=0.5)),
        jx.adam(0.1, catch_up=False, implementation="xla"),
    ],
    ids=["stock", "not lazy", "jx.lazy", "xla"],
)
def test_other_optimizers_take_such_rows(name, tx):
    assert_lazy(*READS[name], tx)


def test_groups_within_the_rows_of_a_stacked_table():
    assert_lazy(*READS["vmap"], jx.group_ftrl(0.1, l1=0.01, axis=-1))


@pytest.mark.parametrize("tx", [jx.rowwise_adam(0.1), jx.rowwise_adagrad(0.1)])
def test_state_of_one_number_a_row_asks_for_a_flat_table(tx):
    step, table = training_step(lambda t, i: t[LEVELS, i].sum(), tx), normal(*STACKED)
    _, (message,) = warnings_of(step, table, tx.init(table), IDS)
    assert "Store the table as [rows, width]" in message


def test_a_vmap_of_flax_embeddings():
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model, tx = nn.vmap(nn.Embed, **axes)(ROWS, WIDTH), jx.adagrad(0.1)
    params = jax.jit(model.init)(jax.random.key(0), IDS)
    step = training_step(lambda p, i: jnp.sin(model.apply(p, i)).sum(), tx)
    assert_sparse_and_equal(step, params, tx.init(params), IDS)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("around", [nn.remat, lambda module: module], ids=["remat", "plain"])
def test_a_scan_over_flax_layers_that_each_have_an_embedding_copies_no_table(around):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, ids):
            return jnp.tanh(x + nn.Embed(ROWS, WIDTH, dtype=jnp.bfloat16)(ids)), None

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model = nn.scan(around(Layer), in_axes=nn.broadcast, length=3, **axes)()
    start, tx = jnp.ones((*IDS.shape, WIDTH)), jx.adamw(0.1)
    params = jax.jit(model.init)(jax.random.key(0), start, IDS)
    step = training_step(lambda p, i: model.apply(p, start, i)[0].sum(), tx)
    assert_sparse_and_equal(step, params, tx.init(params), IDS, tolerance=1e-3)


def test_a_layer_that_also_needs_its_whole_table_gets_it():
    def step(stack, ids):
        return through_layers(stack, ids, look_up=lambda t, i: t[i] * t.mean())

    stack = normal(*STACKED)
    assert_close(jx.jit(step)(stack, IDS), jax.jit(step)(stack, IDS))


def test_a_scan_may_have_no_layers():
    stack, ids = np.zeros((0, *FLAT), np.float32), np.zeros((0, 3), np.int32)
    assert jx.jit(through_layers)(stack, ids).tolist() == [1] * WIDTH


def test_a_low_rank_change_to_a_frozen_table():
    params = {"base": normal(*FLAT), "a": normal(ROWS, 2), "b": normal(2, WIDTH)}
    loss = lambda p, i: jnp.sin((lax.stop_gradient(p["base"]) + p["a"] @ p["b"])[i]).sum()
    tx = jx.adagrad(0.1)
    assert_sparse_and_equal(training_step(loss, tx), params, tx.init(params), IDS)


def test_the_gradients_of_single_examples_may_be_clipped_and_summed():
    def step(table, state, ids):
        grads = jax.vmap(jax.grad(lambda t, i: jnp.sin(t[i]).sum()), (None, 0))(table, ids)
        return table - jnp.clip(grads, -0.5, 0.5).sum(0), state

    assert_sparse_and_equal(step, normal(*FLAT), (), IDS)


def test_a_weakly_typed_table():
    tx, table = jx.adagrad(0.1), jnp.full(FLAT, 0.01)
    step = training_step(lambda t, i: jnp.sin(t[i]).sum(), tx)
    lowered = jx.jit(step, strict=True, donate_argnums=(0, 1)).lower(table, tx.init(table), IDS)
    assert table.weak_type and lowered.compile().memory_analysis().temp_size_in_bytes < ROWS


def test_a_table_under_pmap_is_not_copied():
    tx = jx.adam(0.1, catch_up=False, implementation=None if IS_NEW_JAX else "xla")
    table = normal(*FLAT)
    step = jx.sparsify(training_step(lambda t, i: jnp.sin(t[i]).sum(), tx), strict=True)
    step = jax.pmap(step, donate_argnums=(0, 1))
    args = jax.tree.map(lambda x: x[None], (table, tx.init(table), IDS))
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes < ROWS
    assert "Table-sized operations: none" in jx.explain(step)(*args)


def test_a_custom_derivative_still_holds_for_a_gradient_taken_outside():
    doubled_slope = jax.custom_jvp(lambda x: x)
    doubled_slope.defjvp(lambda x, t: (x[0], 2 * t[0]))
    loss = jx.sparsify(lambda t: doubled_slope(t)[jnp.array([1])].sum())
    assert jax.grad(loss)(jnp.ones((4, 1)))[:, 0].tolist() == [0, 2, 0, 0]
