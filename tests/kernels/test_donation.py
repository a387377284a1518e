"""A large table that a step must copy because it is not donated is reported, once."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_ext as jx
from tests.sparsify.common import training_step

LARGE, SMALL = (jax.ShapeDtypeStruct((rows, 64), jnp.float32) for rows in (100_000, 4_000))
IDS = np.arange(8)


def loss(params, ids):
    return sum(jnp.sin(table[ids]).sum() for table in jax.tree.leaves(params))


def around_sparsify(fn, **options):
    return jax.jit(jx.sparsify(fn), **options)


def warned(fn, *args, donated=(), jit=jx.jit):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jit(fn, donate_argnums=donated).lower(*args).compile()
    return [str(x.message) for x in caught if "not donated" in str(x.message)]


def warned_of_step(tx, params, donated, wrap=lambda fn: fn, jit=jx.jit):
    step = wrap(training_step(loss, tx))
    return warned(step, params, jax.eval_shape(tx.init, params), IDS, donated=donated, jit=jit)


@pytest.mark.parametrize(
    "tx", [jx.sgd(0.1), jx.adamw(0.1), optax.sgd(0.1), jx.lazy(optax.lion(0.1))]
)
def test_several_tables_warn_once_and_the_advice_cures_it(tx):
    params = [LARGE, LARGE, LARGE.update(shape=(200_000, 32))]
    (message,) = warned_of_step(tx, params, donated=())
    assert "donate_argnums" in message
    assert warned_of_step(tx, params, donated=(0, 1)) == []


@pytest.mark.parametrize(("donated", "copied"), [((), "77 MB"), (0, "51 MB"), (1, "26 MB")])
def test_the_warning_counts_what_is_copied(donated, copied):
    (message,) = warned_of_step(jx.adam(0.1, catch_up=False), LARGE, donated, jit=around_sparsify)
    assert "[100000, 64]" in message and copied in message


@pytest.mark.parametrize("donated", [0, 1])
def test_a_table_that_catches_up_is_copied_unless_its_moments_are_donated_with_it(donated):
    (message,) = warned_of_step(jx.adam(0.1), LARGE, donated)
    assert all(f"{name} [100000, 64]" in message for name in ("params", "state.mu", "state.nu"))


def test_a_small_table_does_not_warn():
    assert warned_of_step(jx.adam(0.1), SMALL, donated=()) == []


def test_a_dense_step_does_not_warn():
    tx = jx.adam(0.1)
    assert warned(partial(jx.step, tx), LARGE, jax.eval_shape(tx.init, LARGE), LARGE) == []


def test_a_frozen_table_of_the_same_shape_need_not_be_donated():
    def step(table, frozen):
        return table - jax.grad(lambda t: (t[IDS] * frozen[IDS]).sum())(table)

    assert warned(step, LARGE, LARGE, donated=0) == []
    assert len(warned(step, LARGE, LARGE)) == 1


def test_donation_to_an_inner_jit_does_not_count():
    inner = lambda fn: jax.jit(fn, donate_argnums=(0, 1))
    assert len(warned_of_step(jx.adam(0.1), LARGE, donated=(), wrap=inner)) == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_table_warns_unless_it_is_donated(axis_type):
    mesh, tx = jax.make_mesh((4,), ("rows",), (axis_type,)), jx.sgd(0.1)
    table = LARGE.update(sharding=NamedSharding(mesh, P("rows")))
    rows = jx.RowSparse(IDS, np.ones((8, 64), np.float32), len(LARGE))
    step = lambda table, rows: jx.step(tx, rows, tx.init(table), table)[0]
    with jax.set_mesh(mesh):
        assert len(warned(step, table, rows)) == 1
        assert warned(step, table, rows, donated=0) == []


def test_explain_and_export_do_not_warn():
    tx = jx.adam(0.1)
    step = jx.jit(training_step(loss, tx))
    args = LARGE, jax.eval_shape(tx.init, LARGE), IDS
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not donated")
        assert "Not donated" in jx.explain(step)(*args)
        jax.export.export(jax.jit(step))(*args)
