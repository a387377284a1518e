"""The kernels' machine code against XLA, and against other frameworks' recordings.

Usage: `python -m tests.kernels.ptx.checks CHECK ...`, in `cards.environment`. It prints the name
of each check that passes.
"""

import itertools
import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxopt_ext as jx
from examples.wordnet import __main__ as demo
from examples.wordnet import data as wordnet_data
from examples.wordnet import model as wordnet_model
from tests import reference
from tests.compare import assert_allclose
from tests.kernels import cards, edges, formulas
from tests.kernels.models import models
from tests.kernels.programs import operations
from tests.kernels.ptx.gpu import emulated
from tests.kernels.ptx.parser import parse
from tests.training import MODES, run_lagging


def on_the_card(work, edit=lambda ptx: ptx):
    """Its result, and its launches."""
    with emulated(edit) as launches:
        return jax.block_until_ready(work()), launches


def soundly(work):
    result, launches = on_the_card(work)
    assert launches and not any(launch.fault for launch in launches), launches
    return result, launches


def edge_cases():
    for edge in edges.EDGES.values():
        found, _ = soundly(lambda edge=edge: edges.train(edge, "mosaic"))
        edges.assert_agree(found, edges.train(edge, "xla"))


def programs_of_several_rounds():
    edge = edges.LONG._replace(mode="update")
    with edges.in_rounds():
        found, _ = soundly(lambda: edges.train(edge, "mosaic"))
    edges.assert_agree(found, edges.train(edge, "xla"))


def the_recorded_trajectories():
    """Runs each family's last and richest case, or all if `cards.FULL`, in each mode in turn."""
    last = {(x.framework, x.recording["optimizer"], x.sparse): x for x in reference.CASES}
    for case, mode in zip(reference.CASES if cards.FULL else last.values(), itertools.cycle(MODES)):
        soundly(lambda case=case, mode=mode: reference.check_case(case, "mosaic", mode))


def clipping_bags_and_shared_launches():
    for name, model in models(tiny=True).items():
        found, launches = soundly(lambda model=model: model.trained(None, steps=2))
        edges.assert_agree(found, model.trained("xla", steps=2))
        names = [launch.name for launch in launches]
        assert names.count("rows_step") == 2, names  # For all the tables.
        assert ("squared_norm" in names) == (name == "the README's step")


def one_step(tx, table, ids, values):
    grad = jx.RowSparse(ids, values, len(table))
    return run_lagging(partial(jx.step, tx), grad, tx.init(table), table)


def repeats_are_merged_for_a_chain():
    table, values = edges.make_leaf(np.random.default_rng(0), (4000, 10), edges.SKEWED)

    def step(implementation):
        tx = jx.chain(optax.clip(2.0), jx.sgd(0.5, implementation=implementation))
        return one_step(tx, table, edges.SKEWED, values)

    edges.assert_agree(soundly(lambda: step(None))[0], step("xla"))


def nan_passes_through_every_maximum():
    table, grad = np.ones((4, 4), np.float32), np.float32([[np.nan, 3, 0, -3]])
    for make in (
        lambda **x: jx.sgd(0.1, 0.9, clip_gradient=1.0, **x),
        lambda **x: jx.ftrl(0.1, l1=0.5, **x),
        lambda **x: jx.adam(0.1, state_dtype="float16", **x),
    ):
        found, _ = soundly(lambda make=make: one_step(make(), table, [1], grad))
        expected = one_step(make(implementation="xla"), table, [1], grad)
        assert np.isnan(found[0][1, 0])
        for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert_allclose(*pair, rtol=1e-3, equal_nan=True)


def zipf_ids_make_a_short_chain_of_loads():
    rng, rows = np.random.default_rng(0), 20_000
    popularity = 1 / np.arange(1, rows + 1)
    ids = rng.choice(rng.permutation(rows), 8192, p=popularity / popularity.sum())
    table, values = edges.make_leaf(rng, (rows, 16), ids)
    found, launches = soundly(lambda: one_step(jx.adam(0.1), table, ids, values))
    edges.assert_agree(found, one_step(jx.adam(0.1, implementation="xla"), table, ids, values))
    chain = sum(launch.chain for launch in launches)
    print(chain, "dependent loads", file=sys.stderr)
    assert 10 < chain <= 40, launches


def batches_of_tables_and_of_ragged_leaves():
    def run(implementation):
        return jax.jit(edges.batched, static_argnums=0)(implementation)

    found, launches = soundly(lambda: run("mosaic"))
    edges.assert_agree(found, run("xla"))
    assert sorted(launch.name for launch in launches) == ["dense_step", "rows_step"]


def shards_of_rows_and_columns():
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    rng = np.random.default_rng(0)
    leaves = [((8, 2, 12), edges.FEW), ((16, 2, 12), edges.FEW * 2 + 1), ((4, 2, 12), None)]
    tables, values = zip(*(edges.make_leaf(rng, *x, jnp.bfloat16) for x in leaves), strict=True)

    def step(implementation, tables):
        tx = jx.sgd(2**-7, stochastic_rounding=True, implementation=implementation)
        grads = tuple(map(edges.as_gradient, tables, [ids for _, ids in leaves], values))
        return jax.jit(lambda x: jx.step(tx, grads, tx.init(x), x)[0])(tables)

    sharded = jax.device_put(tables, NamedSharding(mesh, PartitionSpec("x", None, "y")))
    edges.assert_agree(soundly(lambda: step("mosaic", sharded))[0], step("xla", tables))


def float64_and_float32_beside_it():
    rng = np.random.default_rng(0)
    jax.config.update("jax_enable_x64", True)  # For all threads: XLA's own run the emulator.
    try:
        for dtype, tolerance in (np.float64, 1e-12), (np.float32, 1e-5):
            table, values = edges.make_leaf(rng, (9, 12), edges.SKEWED[:70], dtype)

            def step(implementation, table=table, values=values):
                tx = jx.rowwise_adam(0.1, implementation=implementation)
                return one_step(tx, table, edges.SKEWED[:70], values)[0]

            assert_allclose(soundly(lambda: step("mosaic"))[0], step("xla"), tolerance)
    finally:
        jax.config.update("jax_enable_x64", False)


def the_demo_on_real_batches():
    """The kernel that runs here is, instruction for instruction, that of the whole step."""
    graph = wordnet_data.load()
    batches = wordnet_data.batches(graph, demo.BATCH, epochs=0.01, seed=0)
    batches = list(zip(*batches, strict=True))[:3]
    params = wordnet_model.init(graph, seed=0)

    def trained(implementation):
        tx, step = demo.sparse_training(len(batches), implementation)
        carry = jax.tree.map(jnp.copy, params), tx.init(params)
        for batch in batches:
            carry = step(*carry, batch)[:2]
        return carry

    tx, step = demo.sparse_training(len(batches))
    given = params, tx.init(params), batches[0]
    compiled, texts = cards.with_ptx(lambda: cards.lower(step, *given).compile())
    table = "f32[{},{}]".format(*params["concepts"].shape)
    assert any(table in x for x in operations(compiled.as_text()) if "mosaic_gpu" in x)

    found, launches = soundly(lambda: trained(None))
    in_whole_step = [_without_names(parse(x)) for x in texts if ".entry rows_step" in x]
    on_rows = [_without_names(x.kernel) for x in launches if x.name == "rows_step"]
    assert len(on_rows) == len(batches)
    assert all(kernel in in_whole_step for kernel in on_rows)
    expected = trained("xla")
    edges.assert_agree(found[1], expected[1])
    # Where repeats nearly cancel, Adam magnifies the order of their sum.
    for name, start in params.items():
        error, moved = found[0][name] - expected[0][name], expected[0][name] - start
        assert np.linalg.norm(error) < 1e-5 * np.linalg.norm(moved), name
        assert np.abs(error).max() < 1e-3 * np.abs(moved).max(), name


def reductions_and_integer_row_slots():
    rule = formulas.Reducing()
    for shape, listed, lazy in [
        ((8, 5), True, True),
        ((8, 3, 211), True, False),
        ((8, 300), False, True),
        ((8,), True, True),
    ]:
        leaf = formulas.leaf_for(rule, shape, listed)
        step = jax.jit(formulas.step(rule, "mosaic", lazy))
        found, _ = soundly(partial(step, formulas.Numbers(), leaf))
        formulas.assert_agree(found, formulas.in_numpy(leaf, lazy))


def every_operation_that_a_rule_may_use():
    for dtype in np.float32, np.float64:
        rule = formulas.for_mosaic(dtype)
        leaf = formulas.table_for(rule, dtype)
        with jax.enable_x64(dtype == np.float64):
            found, _ = soundly(partial(formulas.step(rule, "mosaic"), None, leaf))
            formulas.assert_same_table(found, formulas.step(rule, "xla")(None, leaf))


def _without_names(kernel):
    return str(kernel.instructions).replace("emulated_", "")


def faults(work, pattern, replacement):
    """A control: the faults of its launches, once their PTX is edited."""

    def edit(ptx):
        assert re.search(pattern, ptx)
        return re.sub(pattern, replacement, ptx)

    return [launch.fault for launch in on_the_card(work, edit)[1]]


def a_missing_barrier_is_seen_as_a_race():
    """Every lane of a row reads its clock, and one of them overwrites it."""
    table, values = edges.make_leaf(np.random.default_rng(0), (8, 64), [3])
    step = lambda: one_step(jx.sgd(0.1, 0.9), table, [3], values)
    found = faults(step, r"bar\.warp\.sync[^;]*;", "")
    assert found == ["a race between lanes"], found


def programs_that_do_the_same_work_are_seen_as_a_race():
    table, tx = np.ones(4096, np.float32), jx.sgd(0.1)
    step = lambda: jax.jit(lambda table: jx.step(tx, table, tx.init(table), table))(table)
    assert faults(step, r"%ctaid\.x", "0") == ["a race between warps"]


def accesses_without_their_masks_are_seen_to_stray():
    table, values = edges.make_leaf(np.random.default_rng(0), (8, 12), edges.FEW)
    step = lambda: one_step(jx.sgd(0.1), table, edges.FEW, values)
    for access in "ld", "st":
        found = faults(step, rf"@%p\d+ ({access}\.global)", r"\1")
        assert found == ["an address outside every buffer"], found


def a_maximum_that_drops_nan_gives_another_result():
    table, grad = np.ones((4, 4), np.float32), np.full((1, 4), np.nan, np.float32)
    step = lambda: one_step(jx.sgd(0.1, clip_gradient=1.0), table, [1], grad)[0]
    assert np.isnan(soundly(step)[0][1]).all()
    assert np.isfinite(on_the_card(step, lambda ptx: ptx.replace(".NaN.", "."))[0]).all()


CHECKS = [
    edge_cases,
    programs_of_several_rounds,
    the_recorded_trajectories,
    clipping_bags_and_shared_launches,
    repeats_are_merged_for_a_chain,
    nan_passes_through_every_maximum,
    zipf_ids_make_a_short_chain_of_loads,
    batches_of_tables_and_of_ragged_leaves,
    shards_of_rows_and_columns,
    float64_and_float32_beside_it,
    the_demo_on_real_batches,
    reductions_and_integer_row_slots,
    every_operation_that_a_rule_may_use,
    a_missing_barrier_is_seen_as_a_race,
    programs_that_do_the_same_work_are_seen_as_a_race,
    accesses_without_their_masks_are_seen_to_stray,
    a_maximum_that_drops_nan_gives_another_result,
]

if __name__ == "__main__":
    cards.run_checks(CHECKS)
