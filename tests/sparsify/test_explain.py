import inspect

import jax
import jax.numpy as jnp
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
    step = jax.jit(jx.sparsify(STEP), donate_argnums=(0, 1))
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
    report = jx.explain(jax.jit(jx.sparsify(STEP), donate_argnums=0))(*ARGS)
    missing = report.split("Not donated")[1]
    assert "state[1].mu['items']" in missing and "params" not in missing


def test_it_shows_each_table_sized_operation_with_its_line():
    def careless(params, state, ids):
        new, state, loss = STEP(params, state, ids)
        guarded = jnp.where(jnp.isfinite(loss), new["items"], params["items"])
        return guarded, optax.tree.norm(new["words"])

    first = inspect.getsourcelines(careless)[1]
    lines = jx.explain(careless)(*ARGS).splitlines()
    assert any("select_n" in x and x.endswith(f"{__file__}:{first + 2}") for x in lines)
    assert any("reduce_sum" in x and x.endswith(f"{__file__}:{first + 3}") for x in lines)


def test_it_says_why_a_table_is_dense():
    tied = lambda p, i: (p["items"][i] @ p["items"].T).sum() + p["words"][i].sum()
    report = jx.explain(jx.sparsify(training_step(tied, TX), strict=True))(*ARGS)
    assert "params['items'] [3000, 16]: made dense by dot_general" in report
    assert "params['words'] [3001, 16]: sparse" in report and "optimizer_step at" in report


@pytest.mark.parametrize(
    ("axis_type", "verdict"),
    [(AxisType.Explicit, "native"), (AxisType.Auto, "xla (not native, since automatic mesh axes")],
)
def test_the_implementation_that_it_names_is_the_one_that_runs(axis_type, verdict):
    mesh, tx = jax.make_mesh((4,), ("x",), (axis_type,)), jx.adam(0.1)
    table = jax.device_put(PARAMS["items"], NamedSharding(mesh, jax.P("x")))
    args = table, tx.init(table), jx.RowSparse(IDS, normal(*IDS.shape, WIDTH), ROWS)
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
