import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.native.common import native_calls
from tests.sparsify.common import IDS, ROWS, WIDTH, normal, training_step

PARAMS = {"items": normal(ROWS, WIDTH), "words": normal(ROWS + 1, WIDTH)}
TX = optax.chain(optax.clip_by_global_norm(1.0), jx.adam(0.1))
ARGS = PARAMS, jax.eval_shape(TX.init, PARAMS), IDS
STEP = training_step(lambda p, i: jnp.sin(p["items"][i] * p["words"][i]).sum(), TX)


def test_a_good_step_has_nothing_to_report_even_if_it_was_traced_before():
    step = jx.jit(STEP, donate_argnums=(0, 1))
    step.lower(*ARGS)
    assert jx.explain(step)(*ARGS).splitlines() == [
        "Tables:",
        "  params['items'] [3000, 16]: sparse",
        "  params['words'] [3001, 16]: sparse",
        "Implementations:",
        "  params['items']: native (the default on this device)",
        "  params['words']: native (the default on this device)",
        "Table-sized operations: none",
        "Donation: complete",
    ]


def test_it_shows_a_missing_donation():
    report = jx.explain(jx.jit(STEP, donate_argnums=0))(*ARGS)
    missing = report.split("Not donated")[1]
    assert "state[1].mu['items']" in missing
    assert "params['items']" in missing  # The moments that are kept need the table as it was.


def test_it_shows_each_table_sized_operation_with_its_line():
    def careless(params, state, ids):
        new, state, loss = STEP(params, state, ids)
        guarded = jnp.where(jnp.isfinite(loss), new["items"], params["items"])
        return guarded, optax.tree.norm(new["words"])

    first = inspect.getsourcelines(careless)[1]
    lines = jx.explain(careless)(*ARGS).splitlines()
    assert any("select_n" in x and x.endswith(f"{__file__}:{first + 2}") for x in lines)
    assert any("reduce_sum" in x and x.endswith(f"{__file__}:{first + 3}") for x in lines)


def operations(loss, params, tx=TX, ids=IDS):
    step = jx.jit(training_step(loss, tx), donate_argnums=(0, 1))
    lines = jx.explain(step)(params, jax.eval_shape(tx.init, params), ids).splitlines()
    start = next(i for i, line in enumerate(lines) if line.startswith("Table-sized"))
    return lines[start + 1 : lines.index("Donation: complete")]


def test_a_position_table_and_activations_of_a_tables_length_add_no_line():
    params = {"items": PARAMS["items"], "position": normal(24, WIDTH), "hour": normal(24, WIDTH)}
    loss = lambda p, i: jnp.sin(
        p["items"][i] + p["position"][jnp.arange(24)] + p["hour"][i % 24]
    ).sum()
    assert operations(loss, params, ids=np.zeros((24, 24), np.int32)) == []


def test_a_larger_leaf_that_is_stepped_densely_is_listed_with_its_bytes():
    params = {"items": PARAMS["items"], "whole": normal(2 * ROWS, WIDTH), "small": normal(9, 9)}
    lines = operations(
        lambda p, i: p["items"][i].sum() + p["whole"].sum(), params, jx.adam(0.1, catch_up=False)
    )
    assert all(line.startswith("  params['whole'], 384,000 bytes:") for line in lines)
    assert any("optimizer_step" in line for line in lines)


def test_a_flag_for_each_row_is_listed_but_is_no_dense_gradient():
    changed = lambda t: (jax.grad(lambda t: t[IDS].sum())(t) != 0).any(1)
    report = jx.explain(changed)(PARAMS["items"])
    assert "t [3000, 16]: sparse" in report and "  t, 3,000 bytes:" in report


def test_no_name_hides_a_table():
    def step(grads, items):
        loss = lambda tables: (tables[0][IDS] * tables[1][IDS]).sum()
        tx, tables = jx.chain(optax.clip(1.0), jx.sgd(0.1)), (grads, items)
        return jx.step(tx, jx.grad(loss)(tables), tx.init(tables), tables)[0]

    lines = jx.explain(step)(PARAMS["items"], PARAMS["items"] + 1).splitlines()
    assert lines[:4] == [
        "Tables:",
        "  grads [3000, 16]: sparse",
        "  items [3000, 16]: sparse",
        "Implementations:",
    ]


def test_it_says_why_a_table_is_dense():
    tied = lambda p, i: (p["items"][i] @ p["items"].T).sum() + p["words"][i].sum()
    report = jx.explain(jx.sparsify(training_step(tied, TX), strict=True))(*ARGS)
    assert "params['items'] [3000, 16]: made dense by dot_general" in report
    assert "params['words'] [3001, 16]: sparse" in report and "optimizer_step at" in report


@pytest.mark.parametrize(
    ("axis_type", "spec", "verdict"),
    [
        (AxisType.Explicit, jax.P("x"), "native"),
        (AxisType.Auto, jax.P("x"), "native"),
        (AxisType.Auto, jax.P(), "xla (not native, since automatic mesh axes"),
    ],
)
def test_the_implementation_that_it_names_is_the_one_that_runs(axis_type, spec, verdict):
    mesh, tx = jax.make_mesh((4,), ("x",), (axis_type,)), jx.adam(0.1)
    table = jax.device_put(PARAMS["items"], NamedSharding(mesh, jax.P("x")))
    state = tx.init(jax.device_put(table, NamedSharding(mesh, spec)))  # It may lie elsewhere.
    args = table, state, jx.RowSparse(IDS, normal(*IDS.shape, WIDTH), ROWS)
    step = jax.jit(lambda table, state, grad: jx.step(tx, grad, state, table))
    assert f"  table: {verdict}" in jx.explain(step)(*args)
    assert bool(native_calls(step.lower(*args))) == (verdict == "native")


def test_it_names_the_implementation_under_vmap_and_grad():
    step, (params, _, ids) = jx.sparsify(STEP), ARGS
    trained = lambda params: step(params, TX.init(params), ids)[0]
    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), params)
    assert ": xla (not native, since under vmap" in jx.explain(jax.vmap(trained))(stacked)
    slope = jax.grad(lambda params: trained(params)["items"][ids].sum())
    assert ": xla (the step is differentiated" in jx.explain(slope)(params)


def test_a_function_with_no_lookups():
    assert jx.explain(jnp.sin)(PARAMS["items"]) == "No table is looked up."


@pytest.mark.parametrize("tx", [jx.adamw(0.1), jx.adagrad(0.1), jx.rowwise_adam(0.1)])
def test_rows_that_are_reset_are_not_table_sized(tx):
    @jx.jit(donate_argnums=(0, 1))
    def step(table, state, ids):
        state = jx.reset_rows(tx, state, table, ids)
        return jx.step(tx, jax.grad(lambda t: t[ids].sum())(table), state, table)

    table = jax.ShapeDtypeStruct((200_000, 32), jnp.float32)
    args = table, jax.eval_shape(tx.init, table), np.arange(64)
    assert "Table-sized operations: none" in jx.explain(step)(*args)
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes < table.size


@pytest.mark.parametrize(
    "tx",
    [
        optax.inject_hyperparams(jx.adam)(0.1),
        optax.apply_if_finite(jx.adam(0.1), 3),
        jx.multi_steps(jx.adam(0.1), 2, max_ids=4),
    ],
)
def test_neither_the_history_nor_a_rare_sweep_is_table_sized(tx):
    @jx.jit(donate_argnums=(0, 1))
    def step(table, state, ids):
        return jx.step(tx, jax.grad(lambda t: t[ids].sum())(table), state, table)

    table = jax.ShapeDtypeStruct((2000, 4), jnp.float32)
    report = jx.explain(step)(table, jax.eval_shape(tx.init, table), np.arange(4))
    assert "Table-sized operations: none" in report
