"""Steps that also read a table or a moment, as for a metric."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.compare import assert_close
from tests.native.common import native_calls
from tests.sparsify.common import ROWS, WIDTH, normal, temporary_bytes

BATCHES = np.random.default_rng(0).integers(0, 9, (6, 4)) * 333
NORMS = {
    "the new table": lambda old, new, state: optax.tree.norm(new),
    "the old table": lambda old, new, state: jnp.linalg.norm(old.astype(jnp.float32)),
    "a moment": lambda old, new, state: jnp.sum(optax.tree.get(state, "mu") ** 2),
}
OTHERS = {
    "the largest weight": lambda old, new, state: jnp.abs(new).max(),
    "the norm of each row": lambda old, new, state: (new**2).sum(-1),
    "the norm of some columns": lambda old, new, state: optax.tree.norm(new[..., :3]),
}


def step_with(metric, tx):
    def step(table, state, ids):
        grad = jax.grad(lambda table: jnp.sin(table[..., ids, :]).sum())(table)
        updates, state = tx.update(grad, state, table)
        new = optax.apply_updates(table, updates)
        return new, state, metric(table, new, state)

    return step


def logged(metric, tx, jit, shape):
    step, table = jit(step_with(metric, tx)), normal(*shape) / 10
    state, values = tx.init(table), []
    for ids in BATCHES:
        table, state, value = step(table, state, ids)
        values.append(value)
    return values


@pytest.mark.sweep(4)
@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (2, ROWS, 5)])
@pytest.mark.parametrize("name", NORMS | OTHERS)
def test_a_metric_has_the_value_that_it_has_with_optax(name, shape):
    metric, options = (NORMS | OTHERS)[name], {"learning_rate": 0.5, "weight_decay": 0.2}
    with pytest.warns(match="reads all of the table"):
        found = logged(metric, jx.adamw(**options), jx.jit, shape)
    assert_close(found, logged(metric, optax.adamw(**options), jax.jit, shape), 1e-4, 1e-5)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_taken_in_one_kernel_that_stores_no_table(name):
    tx, table = jx.adamw(0.1), jax.ShapeDtypeStruct((ROWS, 64), jnp.float32)
    step = jx.jit(step_with(NORMS[name], tx), donate_argnums=(0, 1))
    with pytest.warns(match="reads all of the table"):
        lowered = step.lower(table, jax.eval_shape(tx.init, table), BATCHES[0])
    assert temporary_bytes(lowered.compile()) < table.size
    assert len(set(native_calls(lowered))) == 2  # The other is the step's.


OPTIMIZERS = {
    "ours": lambda module: module.adamw(0.1),
    "stock SGD": lambda module: optax.sgd(0.1),
    "stock Adagrad": lambda module: optax.adagrad(0.1),
    "apply_if_finite": lambda module: optax.apply_if_finite(module.adamw(0.1), 2),
    "multi_steps": lambda module: (
        jx.multi_steps(jx.adamw(0.1), 2, max_ids=4)
        if module is jx
        else optax.MultiSteps(optax.adamw(0.1), 2)
    ),
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_reading_rows_of_the_old_table_after_the_step_copies_nothing(name):
    def drift(old, new, state):
        return new[BATCHES[1]] - old[BATCHES[1]]

    tx, table = OPTIMIZERS[name](jx), jax.ShapeDtypeStruct((ROWS, 64), jnp.float32)
    step = jx.jit(step_with(drift, tx), donate_argnums=(0, 1))
    compiled = step.lower(table, jax.eval_shape(tx.init, table), BATCHES[0]).compile()
    assert temporary_bytes(compiled) < table.size
    expected = logged(drift, OPTIMIZERS[name](optax), jax.jit, (ROWS, WIDTH))
    assert_close(logged(drift, tx, jx.jit, (ROWS, WIDTH)), expected, 1e-3, 1e-5)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_lookup_in_the_old_table_that_needs_the_new_one_is_reported_as_a_copy(name):
    def late(old, new, state):
        return old[new[BATCHES[1]].argmax(1)]

    tx, table = OPTIMIZERS[name](jx), jax.ShapeDtypeStruct((ROWS, 64), jnp.float32)
    given = table, jax.eval_shape(tx.init, table), BATCHES[0]
    with pytest.raises(ValueError, match=r"table \[3000, 64\] is slowed .*test_metrics.*copies"):
        jx.jit(step_with(late, tx), strict=True).lower(*given)
