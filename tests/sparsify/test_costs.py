"""Two rules hold for every kind of program that the other tests generate, on a large table.

1. Whatever costs a table is reported.
2. A step that is reported needs no more memory than it does with Optax.

The programs are only compiled. The suite `dense_causes` of the benchmarks times the second rule.
"""

import random
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.catch_up import test_random_chains as chains
from tests.catch_up.common import plain_step
from tests.jit import test_random_uses as uses
from tests.sparsify import test_random_programs as programs
from tests.sparsify import test_random_steps as steps
from tests.sparsify.common import temporary_bytes
from tests.sparsify.operations import OPERATIONS

ROWS = 2**19
IDS = np.arange(8, dtype=np.int32).reshape(4, 2)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


# Each of these takes a seed and `jx` or `optax`. It gives an optimizer, a step, and its arguments.


def operation_before_lookup(seed, library):
    case, tx = steps.random_case(seed, [(ROWS, 8, 6)], only_shapes=True), library.sgd(0.01, 0.5)
    return tx, case.run(tx, lambda loss: None), case.table, case.batches


def operation_on_gradients(seed, library):
    chance, tx = random.Random(seed), library.adam(0.1)
    before, look_up = chance.choice(programs.BEFORE_LOOKUP), chance.choice(programs.LOOKUPS)

    def step(table, state, ids):
        scalar = jnp.float32(ids[0, 0])
        grad = jax.grad(lambda table, ids: jnp.sin(look_up(before(table, scalar), ids)).sum())
        total = programs.ON_GRADIENTS[seed](grad(table, ids[0]), grad(table, ids[1]), scalar, table)
        return jx.step(tx, total, state, table)

    return tx, step, floats(ROWS, programs.WIDTH), IDS.T


def chain(seed, library):
    tx = chains.chain(seed, library)
    step = partial(plain_step, tx, loss=chains.loss)
    return tx, step, {"table": floats(ROWS, 4), "head": floats(4)}, IDS


def edit_in_step(seed, library):
    name, edit = list(uses.OPTIMIZERS)[seed % len(uses.OPTIMIZERS)], list(uses.INSIDE)[seed]
    edits = ("nothing", edit) if seed % 2 else (edit, "nothing")
    step = uses.step_of(library, name, lambda step: step, *edits)
    return uses.OPTIMIZERS[name](library), step, dict.fromkeys("ab", floats(ROWS, 4)), IDS


COUNTS = {
    operation_before_lookup: len(OPERATIONS),
    operation_on_gradients: len(programs.ON_GRADIENTS),
    chain: 16,
    edit_in_step: len(uses.INSIDE),
}
# The known exceptions to the second rule, where XLA happens to share fewer buffers. On jax 0.10
# they need two more tables.
ONE_MORE_TABLE = [f"{x}, axis 0" for x in ("dynamic_slice", "fft", "reduce_window_max", "sort")]


def jitted(generate, seed, library):
    tx, step, params, ids = generate(seed, library)
    jit = jx.jit if library is jx else jax.jit
    return jit(step, donate_argnums=(0, 1)), (params, jax.eval_shape(tx.init, params), ids)


@pytest.mark.sweep(40)
@pytest.mark.parametrize(
    ("generate", "seed"), [(x, seed) for x, count in COUNTS.items() for seed in range(count)]
)
def test_a_step_costs_its_rows_or_else_is_reported_and_needs_no_more_than_optax(generate, seed):
    step, args = jitted(generate, seed, jx)
    table_bytes = 4 * max(x.size for x in jax.tree.leaves(args[0]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = temporary_bytes(step.lower(*args).compile())
    reports = [str(x.message) for x in caught if " of " in str(x.message)]

    if reports and all("XLA copies it" in report for report in reports):
        assert generate is edit_in_step  # Some of those swap or duplicate tables.
    elif reports:
        assert all("tests/" in report for report in reports)  # Each has the user's line.
        step, args = jitted(generate, seed, optax)
        # A dense step on listed rows has an index of four bytes for each row.
        allowed = table_bytes // 3
        if generate is operation_before_lookup and list(OPERATIONS)[seed] in ONE_MORE_TABLE:
            allowed += table_bytes * (1 if jax.__version_info__ >= (0, 11) else 2)
        assert ours <= temporary_bytes(step.lower(*args).compile()) + allowed, reports
    else:
        assert ours < table_bytes / 4
        assert "Table-sized operations: none" in jx.explain(step)(*args)
