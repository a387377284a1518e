"""Steps that also read a whole lagging table or moment, as for a metric."""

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
