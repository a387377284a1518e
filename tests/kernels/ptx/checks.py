"""The kernels' machine code against XLA, and against other frameworks' recordings.

Usage: `python -m tests.kernels.ptx.checks DUMP_FOLDER [CHECK ...]`, in `cards.environment` of that
folder. It prints the name of each check that passes.
"""

import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxopt_ext as jx
from tests import reference
from tests.kernels import cards, edges
from tests.kernels.models import models
from tests.kernels.ptx.gpu import emulated


def on_the_card(work, edit=lambda ptx: ptx):
    """Its result, and its launches."""
    with emulated(Path(sys.argv[1]), edit) as launches:
        return jax.block_until_ready(work()), launches


def soundly(work):
    result, launches = on_the_card(work)
    assert launches and not any(launch.fault for launch in launches), launches
    return result, launches


def edge_cases():
    for edge in edges.EDGES.values():
        found, _ = soundly(lambda edge=edge: edges.train(edge, "triton"))
        edges.assert_agree(found, edges.train(edge, "xla"))


def a_trajectory_of_each_family():
    families = {}
    for case in sorted(reference.CASES, key=lambda case: case.sparse):
        state = jax.eval_shape(reference.optimizer_for(case).init, np.ones((1, 1), np.float32))
        families[type(state)] = case
    assert len(families) >= 9
    for case in families.values():
        soundly(lambda case=case: reference.check_case(case, "triton", "step"))


def clipping_bags_and_shared_launches():
    for name, model in models(tiny=True).items():
        found, launches = soundly(lambda model=model: model.trained(None, steps=2))
        edges.assert_agree(found, model.trained("xla", steps=2))
        names = [launch.name for launch in launches]
        assert names.count("rows_step") == 2, names  # However many tables there are.
        assert ("squared_norm" in names) == (name == "the README's step")


def one_step(tx, table, ids, values):
    grad = jx.RowSparse(ids, values, len(table))
    return jax.jit(lambda table, grad: jx.step(tx, grad, tx.init(table), table))(table, grad)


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
        lambda **x: jx.ftrl(0.1, l1=0.5, warm_start=True, **x),
        lambda **x: jx.adam(0.1, state_dtype="float16", catch_up=True, **x),
    ):
        found, _ = soundly(lambda make=make: one_step(make(), table, [1], grad))
        expected = one_step(make(implementation="xla"), table, [1], grad)
        assert np.isnan(found[0][1, 0])
        for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-3)


def zipf_ids_make_a_short_chain_of_loads():
    rng, rows = np.random.default_rng(0), 20_000
    popularity = 1 / np.arange(1, rows + 1)
    ids = rng.choice(rng.permutation(rows), 8192, p=popularity / popularity.sum())
    table, values = edges.make_leaf(rng, (rows, 16), ids)
    found, launches = soundly(lambda: one_step(jx.adam(0.1), table, ids, values))
    edges.assert_agree(found, one_step(jx.adam(0.1, implementation="xla"), table, ids, values))
    assert 10 < sum(launch.chain for launch in launches) <= 40, launches


def a_missing_barrier_is_seen_as_a_race():
    """The control. Every warp of a row reads its clock, and one of them overwrites it."""
    table, values = edges.make_leaf(np.random.default_rng(0), (8, 1024), [3])

    def without_barriers(ptx):
        return re.sub(r"bar\.sync\s+0;", "", ptx)

    step = lambda: one_step(jx.sgd(0.1, 0.9, catch_up=True), table, [3], values)
    assert [x.fault for x in on_the_card(step, without_barriers)[1]] == ["a race between warps"]


def stray_programs_are_seen():
    """More controls: every program does the work of the first, or of one that is not there."""
    table = np.ones(4096, np.float32)
    tx = jx.sgd(0.1)

    def step():
        return jax.jit(lambda table: jx.step(tx, table, tx.init(table), table))(table)

    for number, fault in ("0", "a race between programs"), ("9", "an address outside every buffer"):
        _, launches = on_the_card(step, lambda ptx, n=number: ptx.replace("%ctaid.x", n))
        assert [x.fault for x in launches] == [fault], launches


CHECKS = [
    edge_cases,
    a_trajectory_of_each_family,
    clipping_bags_and_shared_launches,
    repeats_are_merged_for_a_chain,
    nan_passes_through_every_maximum,
    zipf_ids_make_a_short_chain_of_loads,
    a_missing_barrier_is_seen_as_a_race,
    stray_programs_are_seen,
]

if __name__ == "__main__":
    cards.run_checks(CHECKS)
