"""Steps that also read a table or a moment, as for a metric."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.catch_up.common import STRICT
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


def step_with(metric, tx, of_update=False):
    def step(table, state, ids):
        grad = jax.grad(lambda table: jnp.sin(table[..., ids, :]).sum())(table)
        updates, state = tx.update(grad, state, table)
        new = optax.apply_updates(table, updates)
        return new, state, metric(updates, new, ids) if of_update else metric(table, new, state)

    return step


def logged(metric, tx, jit, shape, of_update=False):
    step, table = jit(step_with(metric, tx, of_update)), normal(*shape) / 10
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


def test_the_norm_of_a_table_with_nan_in_its_unused_rows_is_nan():
    tx = optax.chain(optax.clip_by_global_norm(1.0), jx.adamw(0.1))
    table = normal(ROWS, WIDTH)
    table[BATCHES[0, 0]] = np.nan
    both = lambda update, new, ids: (optax.tree.norm(update), optax.tree.norm(new))
    with pytest.warns(match="reads all of the table"):
        *_, norms = jx.jit(step_with(both, tx, True))(table, tx.init(table), BATCHES[0])
    assert np.isnan(norms).all()


def in_some_steps(update, new, ids):
    norms = lambda: jnp.stack([optax.tree.norm(update), optax.tree.norm(new)])
    return jax.lax.cond(ids[0] % 2 == 0, norms, lambda: jnp.zeros(2))


def decayed_sgd(module):
    if module is jx:
        return jx.sgd(0.1, 0.9, weight_decay=0.3)
    return optax.chain(optax.add_decayed_weights(0.3), optax.sgd(0.1, 0.9))


WITH_UPDATES = {
    "adamw": lambda x: x.adamw(0.05, weight_decay=0.3),
    "clipped and scaled": lambda x: optax.chain(
        optax.clip_by_global_norm(1.0), x.adam(1.0, nesterov=True), optax.scale(0.05)
    ),
    "decayed sgd": decayed_sgd,
}


@pytest.mark.sweep(4)
@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (2, ROWS, WIDTH), (ROWS, 3)])
@pytest.mark.parametrize("name", WITH_UPDATES)
def test_the_norm_of_the_update_is_that_of_optax_and_warns_even_if_strict(name, shape):
    metric, make = lambda update, new, ids: optax.tree.norm(update), WITH_UPDATES[name]
    with pytest.warns(match=r"slowed by .*test_metrics.*reads all of the table"):
        found = logged(metric, make(jx), STRICT, shape, of_update=True)
    assert_close(found, logged(metric, make(optax), jax.jit, shape, of_update=True), 1e-4, 1e-5)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", WITH_UPDATES)
def test_norms_that_are_logged_in_some_steps_are_right_and_cost_the_others_nothing(name):
    tx, table = WITH_UPDATES[name](jx), jax.ShapeDtypeStruct((ROWS, 64), jnp.float32)

    def kernels_in_every_step(metric):
        step = STRICT(step_with(metric, tx, True), donate_argnums=(0, 1))
        compiled = step.lower(table, jax.eval_shape(tx.init, table), BATCHES[0]).compile()
        assert temporary_bytes(compiled) < table.size
        return compiled.as_text().partition("ENTRY")[2].count('custom_call_target="jaxopt_ext')

    assert kernels_in_every_step(in_some_steps) == kernels_in_every_step(lambda *_: 0)

    found = logged(in_some_steps, tx, STRICT, (ROWS, WIDTH), True)
    expected = logged(in_some_steps, WITH_UPDATES[name](optax), jax.jit, (ROWS, WIDTH), True)
    assert 0 < np.count_nonzero(expected) < np.size(expected)
    assert_close(found, expected, 1e-4, 1e-5)


@pytest.mark.filterwarnings("ignore:The gradient of")
def test_the_norm_of_the_update_is_right_for_a_stack_whose_gradient_is_dense():
    def norm(library, jit):
        tx, stack = library.adam(0.1), normal(2, ROWS, 4)

        def step(stack, state):
            grad = jax.grad(lambda x: jnp.sin(x[:, BATCHES[0]]).sum() + (x**2).sum())(stack)
            update, state = tx.update(grad, state, stack)
            return optax.apply_updates(stack, update), state, optax.tree.norm(update)

        return jit(step)(stack, tx.init(stack))[2]

    assert_close(norm(jx, jx.jit), norm(optax, jax.jit), 1e-4)


@pytest.mark.filterwarnings("ignore:The (step|gradient) of")
@pytest.mark.parametrize("in_cond", [False, True])
def test_the_norm_of_the_update_is_right_on_each_device_of_a_shard_map(in_cond):
    def norms(library, jit):
        tx, table = library.adam(0.1), normal(ROWS, WIDTH)

        def step(table, state, ids):
            grad = jax.grad(lambda x: jax.lax.pmean(jnp.sin(x[ids]).sum(), "data"))(table)
            update, state = tx.update(grad, state, table)
            norm, is_first = partial(optax.tree.norm, update), jax.lax.axis_index("data") == 0
            logged = jax.lax.cond(is_first, norm, lambda: 0.0) if in_cond else norm()
            return optax.apply_updates(table, update), state, logged[None]

        specs = jax.P(), jax.P(), jax.P("data")
        mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
        mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs)
        return jit(mapped)(table, tx.init(table), BATCHES[0])[2]

    assert_close(norms(jx, jx.jit), norms(optax, jax.jit), 1e-4)


def test_each_of_several_steps_in_one_call_may_log_its_update():
    tx, table = jx.adam(0.1), jax.ShapeDtypeStruct((ROWS, 64), jnp.float32)

    def twice(table, state, ids):
        step = step_with(in_some_steps, tx, True)
        *carry, first = step(table, state, ids)
        return *step(*carry, ids + 1), first

    report = jx.explain(twice)(table, jax.eval_shape(tx.init, table), BATCHES[0])
    assert "[3000, 64]: sparse" in report


@pytest.mark.parametrize("name", ["adam", "adagrad"])
def test_a_target_network_costs_only_the_steps_that_copy_the_table_to_it(name):
    def last_target(library, jit):
        tx, table = getattr(library, name)(0.1), jnp.asarray(normal(2**14, 16))

        def step(table, state, target, ids):
            table, state, _ = step_with(lambda *_: 0, tx)(table, state, ids)
            return table, state, jax.lax.cond(ids[0] % 2, lambda: table, lambda: target)

        step, carry = jit(step, donate_argnums=(0, 1, 2)), (table, tx.init(table), table * 0)
        for ids in BATCHES:
            carry = step(*carry, ids)
        return carry[2]

    assert_close(last_target(jx, STRICT), last_target(optax, jax.jit), 1e-4, 1e-4)


def compiled_for_a_large_table(metric, tx):
    table = jax.ShapeDtypeStruct((2**16, 16), jnp.float32)
    step = STRICT(step_with(metric, tx), donate_argnums=(0, 1))
    return step.lower(table, jax.eval_shape(tx.init, table), BATCHES[0]).compile()


@pytest.mark.parametrize(
    "read", [lambda new, state: new.max(), lambda new, state: state.sum_of_squares.mean()]
)
def test_a_whole_read_is_reported_for_a_table_that_does_not_lag_unless_it_is_in_a_cond(read):
    with pytest.warns(match=r"table \[65536, 16\] is slowed .*test_metrics.*reads all of"):
        compiled_for_a_large_table(lambda old, new, state: read(new, state), jx.adagrad(0.1))

    def rarely(old, new, state):
        return jax.lax.cond(state.count == 9, lambda: read(new, state), lambda: 0.0)

    compiled_for_a_large_table(rarely, jx.adagrad(0.1))


@pytest.mark.parametrize("tx", [jx.adamw(0.1), jx.adagrad(0.1), optax.sgd(0.1)])
def test_a_whole_read_of_the_old_table_in_a_cond_copies_nothing(tx):
    def rarely(old, new, state):
        return jax.lax.cond(old[1, 1] > 9, old.max, lambda: 0.0)

    lines = compiled_for_a_large_table(rarely, tx).as_text().splitlines()
    assert not any(" copy(" in line for line in lines if "= f32[65536,16]" in line)


def test_a_whole_read_is_reported_under_an_optimizer_of_optax_too():
    with pytest.warns(match="reads all of the table"):
        compiled_for_a_large_table(lambda old, new, state: new.max(), optax.sgd(0.1))


def test_a_difference_of_the_old_table_and_the_new_one_takes_a_dense_step_and_says_why():
    with pytest.raises(ValueError, match=r"needs the old table after the step.*norm of the update"):
        compiled_for_a_large_table(lambda old, new, state: (new - old).max(), jx.adamw(0.1))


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
