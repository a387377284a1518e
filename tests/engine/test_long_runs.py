"""Saving and restoring, and counts and tables beyond 2**31."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxopt_ext as jx
from tests.compare import assert_close, assert_same_bits
from tests.saved_states import (
    FILE,
    SAVED,
    WITH_HISTORIES,
    WITH_LEDGERS,
    after,
    as_dicts,
    carry_on,
    from_json,
    rows_of,
    start,
    to_json,
)
from tests.training import OPTIMIZERS, run, scattered, train


@pytest.mark.slow
def test_a_run_restored_by_orbax_reaches_the_same_bits(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "3", after(3))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "3", start())
    assert_same_bits(carry_on(jax.device_get(restored), range(3, 6)), after(6))


@functools.cache
def saved():
    return json.loads(FILE.read_text())


@pytest.mark.parametrize("name", SAVED)
def test_the_layout_is_that_of_the_saved_state(name):
    def layout(x):
        leaves = {path: (dtype, np.shape(values)) for path, (dtype, values) in x["leaves"].items()}
        return x["type"], x["fields"], leaves

    assert layout(to_json(start()[name])) == layout(saved()[name][0])


def test_saved_states_carry_on_as_they_did():
    load = lambda i: {name: from_json(saved()[name][i], like) for name, like in start().items()}
    assert_close(carry_on(load(0), range(3, 6)), load(1), atol=1e-5)


@pytest.mark.parametrize("name", WITH_HISTORIES)
def test_a_saved_history_migrates_to_the_dense_run(name):
    params, old = as_dicts(saved()[name][0])
    found = run(lambda: jx.migrate(WITH_HISTORIES[name], old, params))
    assert_close(found, after(3)[name.replace("history", "format_4")], atol=1e-5)


@pytest.mark.parametrize("name", WITH_LEDGERS)
def test_a_saved_ledger_migrates_to_the_dense_run(name):
    """Format 2 was not exact for a decay beside a tail: see tests/upkeep/test_migrate.py."""
    twins = {"adam_catch_up": optax.nadam(0.1), "part_paid": optax.sgd(0.1, 0.75)}
    tx, (params, old) = WITH_LEDGERS[name], as_dicts(saved()[name][0])
    params, state = run(lambda: jx.migrate(tx, old, params))
    assert state.count == 3 and jax.tree.structure(state) == jax.tree.structure(tx.init(params))
    if name in twins:
        grads = {"table": scattered(*map(np.stack, zip(*map(rows_of, range(3)), strict=True)), 4)}
        assert_close(
            params, run(lambda: train(twins[name], start()["adam"][0], grads)[0]), atol=1e-5
        )


def test_counts_stop_instead_of_wrapping():
    def late(runs, count):
        at = lambda state: optax.tree.set(state, count=np.int32(count))
        return {name: (params, at(state)) for name, (params, state) in runs.items()}

    found = carry_on(late(after(3), 2**31 - 2), range(3, 6))
    assert all(count == 2**31 - 1 for _, count in optax.tree.get_all_with_path(found, "count"))
    # The bias corrections have long been 1, and noise does not come from the count.
    assert_close(late(found, 0), late(carry_on(late(after(3), 10**6), range(3, 6)), 0))


@pytest.mark.slow  # It takes 4.5 GB, and 13 GB on jax 0.10.
@pytest.mark.parametrize("listed", [2, 1000], ids=["at once", "in blocks"])
def test_the_last_row_of_a_table_of_more_than_2_to_the_31_elements_updates(listed):
    num_rows, width = 2**24 + 1, 128
    tx = OPTIMIZERS["rowwise_adagrad"](stochastic_rounding=True)
    table = jax.jit(lambda: jnp.ones((num_rows, width), jnp.bfloat16))()
    grad = jx.RowSparse(np.full(listed, num_rows - 1), np.ones((listed, width)), num_rows)
    step = jax.jit(lambda table, state: jx.step(tx, grad, state, table), donate_argnums=(0, 1))
    table, state = step(table, jax.jit(tx.init)(table))
    table, squares = np.asarray(table), np.asarray(state.sum_of_squares)
    assert_close(table[-1], np.full(width, 0.9), atol=2**-8)
    assert (table[[0, 1, -2]] == 1).all()
    assert np.flatnonzero(squares).tolist() == [num_rows - 1]
