"""Random training steps keep the three promises: right, loud, and never worse.

`RANDOM_STEPS=2000 pytest tests/sparsify/test_random_steps.py` draws more of them.
"""

import os
import re
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_ext as jx
from tests.sparsify.common import assert_close, fresh
from tests.sparsify.operations import OPERATIONS, differentiable

STACK = 3


class Storage(NamedTuple):
    shape: Any  # From (rows, width).
    look_up: Any  # From (table, operation, ids).
    by_rows: Any = lambda table: table.reshape(-1, table.shape[-1])


def rows_of(table, ids):
    return table[ids % len(table)]


def by_two_indices(tables, op, ids):
    tables = jax.vmap(op)(tables)
    return tables[ids % STACK, ids % tables.shape[1]]


def by_reshape(tables, op, ids):
    tables = jax.vmap(op)(tables)
    return rows_of(tables.reshape(-1, *tables.shape[2:]), ids)


def by_last_axis(table, op, ids):
    table = op(table.T).T
    return table[..., ids % table.shape[-1]]


def flat(look_up):
    return Storage(lambda rows, width: (rows, width), look_up)


def stacked(look_up):
    return Storage(lambda rows, width: (STACK, rows, width), look_up)


STORAGES = [
    flat(lambda t, op, i: rows_of(op(t), i)),
    flat(lambda t, op, i: jnp.take(op(t), i - 3, axis=0, mode="fill", fill_value=0)),
    flat(lambda t, op, i: rows_of(op(t), i[::2]) * op(t)[-1]),
    flat(lambda t, op, i: lax.map(lambda i: rows_of(op(t), i), i.reshape(2, -1))),
    flat(lambda t, op, i: jax.checkpoint(lambda t: jnp.cos(rows_of(op(t), i)))(t)),
    stacked(by_two_indices),
    stacked(by_reshape),
    stacked(lambda t, op, i: jax.vmap(lambda t, k: rows_of(op(t), i + k))(t, jnp.arange(STACK))),
    stacked(lambda t, op, i: sum(rows_of(op(t[k]), i + k) for k in range(STACK))),
    Storage(lambda rows, width: (width, rows), by_last_axis, np.transpose),
]


def directly(step, carry, batches, log):
    return step(*carry, batches[0])


def guarded(step, carry, batches, log):
    *new, loss = step(*carry, batches[0])
    return *jax.tree.map(lambda a, b: jnp.where(loss != 0, a, b), tuple(new), carry), loss


def logged(step, carry, batches, log):
    *carry, loss = jax.jit(step)(*carry, batches[0])
    lax.cond(batches[0, 0] >= 0, lambda: jax.debug.callback(log, loss), lambda: None)
    return *carry, loss


def in_refs(run):
    def in_place(step, carry, batches, log):
        refs = jax.tree.map(jax.new_ref, carry)

        def advance(ids):
            *new, loss = step(*jax.tree.map(lambda ref: ref[...], refs), ids)
            jax.tree.map(lambda ref, x: ref.__setitem__(..., x), refs, tuple(new))
            jax.debug.callback(log, loss)

        run(advance, batches)
        return *jax.tree.map(jax.freeze, refs), 0.0

    return in_place


RUNS = [
    directly,
    guarded,
    logged,
    in_refs(lambda advance, batches: jax.jit(advance)(batches[0])),
    in_refs(lambda advance, batches: lax.map(advance, batches)),
    in_refs(
        lambda advance, batches: lax.cond(batches[0, 0] >= 0, advance, lambda _: None, batches[0])
    ),
]

# (rows, width, ids). In the second the sizes collide, and in the third ids outnumber rows.
SIZES = [(1024, 8, 6), (1024, 8, 6), (32, 32, 32), (64, 8, 2048)]


class Case(NamedTuple):
    run: Any  # From (optimizer, log) to a function of (table, state, batches).
    table: np.ndarray
    batches: np.ndarray
    by_rows: Any
    rows_per_id: int  # The most rows of a table that one row of the operation's result comes from.


def random_case(seed, sizes=SIZES, only_shapes=False):
    rng = np.random.default_rng(seed)
    pick = lambda options: options[rng.integers(len(options))]
    # Consecutive seeds go through every operation, so that none depends on luck.
    name = list(OPERATIONS)[seed % len(OPERATIONS)]
    operation = differentiable(OPERATIONS[name])
    storage, run, (rows, width, count) = pick(STORAGES), pick(RUNS), pick(sizes)

    def with_optimizer(tx, log):
        def step(table, state, ids):
            loss = lambda t: jnp.sin(storage.look_up(t, operation, ids)).mean() * count
            value, grad = jax.value_and_grad(loss)(table)
            update, state = tx.update(grad, state, table)
            return optax.apply_updates(table, update), state, value

        return lambda table, state, batches: run(step, (table, state), batches, log)

    table = jax.ShapeDtypeStruct(storage.shape(rows, width), np.float32)
    if not only_shapes:
        table = rng.uniform(0.1, 0.9, table.shape).astype(np.float32)
    batches = rng.integers(0, rows, (1, count)).astype(np.int32)
    batches[0, 0] = 1  # The row that some operations single out.
    rows_per_id = width if name == "reshape with dimensions" else 2
    return Case(with_optimizer, table, batches, storage.by_rows, rows_per_id)


class Outcome(NamedTuple):
    results: Any
    logged: list
    temporary_bytes: int
    reports: list


def outcome(case, tx, decorator):
    # With momentum in every row, a step that is dense moves them all.
    state, log = tx.init(case.table)._replace(trace=np.full_like(case.table, 100)), []
    args = case.table, state, case.batches
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = jax.jit(decorator(case.run(tx, log.append)), donate_argnums=(0, 1))
        compiled = step.lower(*args).compile()
    results = jax.device_get(compiled(*fresh(args)))
    jax.effects_barrier()
    reports = [str(x.message) for x in caught if "made dense" in str(x.message)]
    # A native sort takes 16 bytes for each id, however narrow the rows are.
    sorts = re.findall(r"= s32\[(\d+)\]\S* custom-call.*jaxopt_ext_", compiled.as_text())
    besides_sort = compiled.memory_analysis().temp_size_in_bytes - 4 * max(map(int, [0, *sorts]))
    return Outcome(results, log, besides_sort, reports)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_STEPS", len(OPERATIONS)))))
def test_a_random_step_keeps_the_promises(seed):
    case, is_lazy = random_case(seed), seed % 3 > 0
    tx = jx.sgd(0.01, 0.5, catch_up=False, lazy=is_lazy)
    plain, ours = outcome(case, tx, lambda step: step), outcome(case, tx, jx.sparsify)

    assert_close((ours.results[2], ours.logged), (plain.results[2], plain.logged), 1e-3)
    # XLA may fuse a gradient away, but a kernel must be handed its rows.
    rows = case.by_rows(case.table)[: case.batches.size]
    assert ours.temporary_bytes < 2 * max(plain.temporary_bytes, rows.nbytes) + 1024
    if not is_lazy or any("training changes" in report for report in ours.reports):
        assert_close(ours.results, plain.results, 1e-3)
        return

    # Each element has taken the plain step, or has no gradient and is at rest.
    before, (after, state, _), (expected, plain_state, _) = case.table, ours.results, plain.results
    at_rest = (after == before) & (state.trace == 100)
    assert_close(np.where(at_rest, expected, after), expected, 1e-3)
    assert_close(np.where(at_rest, 50, state.trace), plain_state.trace, 1e-3)
    moved_rows = (~case.by_rows(at_rest)).any(1).sum()
    assert moved_rows <= case.rows_per_id * STACK * (case.batches.size + 1)
