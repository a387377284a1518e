"""What each device computes and receives, against the plain Optax step on the same mesh."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from benchmarks.collectives import collectives
from benchmarks.traffic import bags_by_hand as pooled_by_owners
from tests.sparsify.common import assert_close, fresh, normal, temporary_bytes, training_step

pytestmark = pytest.mark.slow

ROWS, WIDTH, BATCH, LENGTH = 4096, 16, 64, 6
BY_DEVICE = P("devices")

on_both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def collective_bytes(compiled):
    return sum(x.result_bytes for x in collectives(compiled) if x.is_usual)


def looked_up(table, ids):
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return table.at[ids].get(out_sharding=BY_DEVICE if is_explicit else None)


# From a table and `[batch, length]` ids to `[batch, width]`.
ENCODERS = {
    "rows": lambda table, ids: jnp.tanh(looked_up(table, ids)).sum(1),
    "bags": lambda table, ids: looked_up(table, ids).sum(1),
    "scaled": lambda table, ids: jnp.tanh(looked_up(1 * table, ids)).sum(1),
    "a view": lambda table, ids: jnp.tanh(looked_up(jnp.sin(table), ids)).sum(1),
}


def loss_of(encode):
    def loss(params, ids):
        hidden = jnp.tanh(encode(params["table"], ids) @ params["layer"])
        return jnp.mean(hidden**2)

    return loss


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(0.01), tx)


def arguments(tx, rows=ROWS, hidden=2):
    params = {"table": normal(rows, WIDTH), "layer": normal(WIDTH, hidden, seed=1) / 8}
    ids = np.random.default_rng(0).integers(0, rows, (BATCH, LENGTH), np.int32)
    ids[:, 0] = rows - 1
    return params, jax.device_get(jax.jit(tx.init)(params)), ids


def on_mesh(kind, spec, jit, step, params, state, ids):
    """The compiled step, and its results."""
    mesh, rows = jax.make_mesh((4,), ("devices",), (kind,)), len(params["table"])

    def place(x):
        own = spec if x.ndim == 2 and len(x) == rows else P()
        return jax.device_put(x, NamedSharding(mesh, own))

    given = (
        *jax.tree.map(place, (params, state)),
        jax.device_put(ids, NamedSharding(mesh, BY_DEVICE)),
    )
    with jax.set_mesh(mesh):
        compiled = jit(step, donate_argnums=(0, 1)).lower(*given).compile()
        return compiled, compiled(*given)


def both(kind, spec, encode, tx, alone=None, **sizes):
    """Our compiled step, which is checked against one device, and Optax's."""
    sparse = partial(jx.jit, strict=True)
    given, stock = arguments(tx, **sizes), clipped(optax.adam(0.1))
    ours, found = on_mesh(kind, spec, sparse, training_step(loss_of(encode), tx), *given)
    on_one_device = sparse(training_step(loss_of(alone or encode), tx), donate_argnums=(0, 1))
    expected = on_one_device(*fresh(given))
    assert_close(found[::2], expected[::2], tolerance=1e-4)
    plain = training_step(loss_of(encode), stock)
    return ours, on_mesh(kind, spec, jax.jit, plain, *arguments(stock, **sizes))[0]


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("spec", [P(), BY_DEVICE], ids=["replicated", "sharded"])
def test_on_automatic_axes_each_device_computes_its_share_of_the_batch(spec, encoder):
    tx, hidden = jx.adam(0.1, eps=1e-3), 4096
    ours, _ = both(AxisType.Auto, spec, ENCODERS[encoder], tx, hidden=hidden, rows=2000)
    share = 3 * 2 * (BATCH // 4) * WIDTH * hidden  # The layer, forwards and backwards.
    layer_step = 20 * WIDTH * hidden
    assert share < ours.cost_analysis()["flops"] < 1.5 * share + layer_step


@pytest.mark.parametrize(
    ("kind", "encoder", "implementation"),
    [
        (AxisType.Auto, "rows", None),
        (AxisType.Auto, "bags", "xla"),
        (AxisType.Auto, "a view", None),
        (AxisType.Explicit, "rows", "xla"),
        (AxisType.Explicit, "bags", None),
        (AxisType.Explicit, "scaled", None),
    ],
)
def test_a_sharded_table_sends_no_more_than_with_optax(kind, encoder, implementation):
    tx = clipped(jx.adamw(0.1, eps=1e-3, catch_up=True, implementation=implementation))
    ours, plain = both(kind, BY_DEVICE, ENCODERS[encoder], tx)
    # A bag's gradient travels pooled, so only the lookup moves a row for each id.
    # The slope of what comes before a lookup needs the rows a second time.
    most = {"bags": 0.7, "a view": 1.6}.get(encoder, 1.1)
    assert collective_bytes(ours) <= most * collective_bytes(plain)


@pytest.mark.parametrize(
    ("kind", "encoder"), [(AxisType.Auto, "bags"), (AxisType.Explicit, "rows")]
)
def test_a_short_replicated_table_is_summed_as_with_optax(kind, encoder):
    ours, plain = both(kind, P(), ENCODERS[encoder], clipped(jx.adam(0.1, eps=1e-3)), rows=200)
    assert collective_bytes(ours) <= 1.1 * collective_bytes(plain)


def twice(table, ids):
    return pooled_by_owners(table, ids) * pooled_by_owners(table, ids[:, :2])


@on_both_kinds
@pytest.mark.parametrize(
    ("encode", "alone", "tx"),
    [
        (pooled_by_owners, ENCODERS["bags"], clipped(jx.adam(0.1, eps=1e-3, catch_up=True))),
        (
            pooled_by_owners,
            ENCODERS["bags"],
            optax.partition(
                {0: jx.rowwise_adagrad(0.1, implementation="mosaic"), 1: jx.sgd(0.1)},
                {"table": 0, "layer": 1},
            ),
        ),
        (pooled_by_owners, ENCODERS["bags"], optax.sgd(0.1)),
        (
            twice,
            lambda t, i: t[i].sum(1) * t[i[:, :2]].sum(1),
            jx.adagrad(0.1, implementation="xla"),
        ),
    ],
    ids=["clipped", "mosaic", "stock", "two lookups"],
)
def test_ids_that_their_owners_pool_stay_sparse_and_on_their_shards(kind, encode, alone, tx):
    ours, plain = both(kind, BY_DEVICE, encode, tx, alone, rows=2**16)
    assert collective_bytes(ours) <= collective_bytes(plain) + 16
    assert temporary_bytes(ours) < 2**16 * WIDTH * 4 / 4 / 4


@pytest.mark.parametrize(
    "tx",
    [
        optax.apply_if_finite(jx.adagrad(0.1), 1),
        optax.chain(optax.clip(0.001), jx.adagrad(0.1), optax.scale(2)),
        jx.multi_steps(jx.adagrad(0.1), 1, {"table": 4 * BATCH * LENGTH, "layer": None}),
    ],
    ids=["guarded", "by element", "multi_steps"],
)
def test_rows_that_must_leave_their_shard_give_the_same_result(tx):
    both(AxisType.Explicit, BY_DEVICE, pooled_by_owners, tx, ENCODERS["bags"])


def test_ordering_a_write_after_its_lookup_adds_no_collective():
    tx = jx.adagrad(0.1)

    def step(table, state, ids):
        loss, grad = jax.value_and_grad(lambda table: jnp.sin(table[ids]).sum())(table)
        return *jx.step(tx, grad, state, table), loss

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Auto,))):
        table, ids = jnp.ones((ROWS, WIDTH)), jax.device_put(jnp.arange(BATCH), P("x"))
        lowered = jx.jit(step, donate_argnums=(0, 1)).lower(table, tx.init(table), ids)
    assert lowered.compile().as_text().count(" all-reduce(") == 1
