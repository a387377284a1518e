"""Under donation a step is in place, and its temporaries do not grow with the table."""

import math

import jax
import jax.numpy as jnp
import pytest

import jaxopt_ext as jx
from tests.training import EVERY, MODES, advance

IDS, WIDTH = 8192, 64
ROW_BYTES = IDS * WIDTH * 4
on_both = pytest.mark.parametrize("implementation", [None, "xla"])


def size(tree):
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def temporaries(tx, mode, num_rows, dtype=jnp.float32, dense=False):
    """Their bytes, in a step that must reuse the memory of its table and its state."""
    table = jax.ShapeDtypeStruct((num_rows, WIDTH), dtype)
    state = jax.eval_shape(tx.init, table)
    rows = lambda: jx.RowSparse(jnp.zeros(IDS, int), jnp.zeros((IDS, WIDTH), dtype), num_rows)
    step = jx.jit(lambda *args: advance(tx, mode, *args), donate_argnums=(0, 1))
    grad = table if dense else jax.eval_shape(rows)
    memory = step.lower(table, state, grad).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= size((table, state))
    return memory.temp_size_in_bytes


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", EVERY)
def test_a_lazy_step_needs_a_few_times_the_rows(name, mode):
    # Even one number for each row of this table would take 19 times the gradient.
    assert temporaries(EVERY[name](), mode, 10_000_000) < 4 * ROW_BYTES


@pytest.mark.sweep(5)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", EVERY)
def test_on_xla_it_holds_the_listed_rows_of_each_array_at_once(name, mode):
    assert temporaries(EVERY[name](implementation="xla"), mode, 10_000_000) < 9 * ROW_BYTES


@on_both
def test_temporaries_are_the_same_for_a_table_of_another_size(implementation):
    tx = EVERY["adamw"](implementation=implementation)
    assert temporaries(tx, "step", 100_000) == temporaries(tx, "step", 100_000_000)


def test_catching_up_stores_no_rows():
    tx = EVERY["adamw_catch_up"]()
    assert temporaries(tx, "step", 100_000_000) < ROW_BYTES / 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["momentum", "adam", "adagrad"])
@on_both
def test_lazy_false_builds_no_dense_gradient(name, mode, implementation):
    table = 1_000_000 * WIDTH * 4
    assert (
        temporaries(EVERY[name](lazy=False, implementation=implementation), mode, 1_000_000)
        < table / 16
    )


@pytest.mark.parametrize("name", EVERY)
@on_both
def test_a_dense_step_needs_no_temporary_like_the_leaf(name, implementation):
    tx = EVERY[name](implementation=implementation)
    assert temporaries(tx, "step", 250_000, dense=True) < 250_000 * WIDTH * 4 / 16


@pytest.mark.parametrize("mode", MODES)
def test_a_bfloat16_table_with_row_wise_adagrad_takes_about_two_bytes_a_parameter(mode):
    tx = jx.rowwise_adagrad(0.1, stochastic_rounding=True)
    table = jax.ShapeDtypeStruct((10_000_000, WIDTH), jnp.bfloat16)
    total = size((table, jax.eval_shape(tx.init, table)))
    total += temporaries(tx, mode, len(table), jnp.bfloat16)
    assert total / table.size < 2.1
