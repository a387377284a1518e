"""`jx.jit` takes what `jax.jit` takes."""

import contextlib
import copy
import logging
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests.catch_up.common import IDS, TABLE, lags, pair_loss, plain_step
from tests.jit.common import JITS, OPTIMIZERS, assert_as_optax, assert_near, start, step_of, trained

STEP = step_of(jx)


@contextlib.contextmanager
def compilations(name, caplog):
    """Gives a function that counts those of the functions with that name."""
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield lambda: sum(f"Compiling jit({name})" in x.getMessage() for x in caplog.records)


def split_by_rows(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    return jax.tree.map(
        lambda x: NamedSharding(mesh, jax.P("x") if x.ndim == 2 else jax.P()), start()
    )


PLACES = {
    "anywhere": lambda carry: carry,
    "committed": lambda carry: jax.device_put(carry, jax.devices()[1]),
    "split": lambda carry: jax.device_put(carry, split_by_rows(AxisType.Auto)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_step_is_traced_and_compiled_once_whatever_is_read_between_calls(place, caplog):
    traces = []

    @jx.jit(donate_argnums=(0, 1))
    def train_step(*args):
        traces.append(None)
        return STEP(*args)

    with compilations("train_step", caplog) as count:
        carry = trained(jx, IDS[:4], PLACES[place](start()), train_step)
        np.asarray(carry[0]["table"])
        carry = trained(jx, IDS[4:8], carry, train_step)
        carry = trained(jx, IDS[8:12], jx.settle(OPTIMIZERS[jx], *carry[::-1]), train_step)
    assert (len(traces), count()) == (1, 1)
    assert_as_optax(carry[0])


def test_what_is_compiled_ahead_defers_too():
    shapes = jax.eval_shape(start)
    compiled = jx.jit(STEP, donate_argnums=(0, 1)).lower(*shapes, IDS[0]).compile()
    params, state = trained(jx, step=compiled)
    assert lags(params["table"]) and compiled.memory_analysis().alias_size_in_bytes > TABLE.nbytes
    assert_as_optax(params)
    with pytest.raises(TypeError, match="differ in structure"):
        compiled(params["table"], state, IDS[0])


def test_its_stages_show_the_arguments_and_the_results_of_the_function():
    args, ours, theirs = (*start(), IDS[0]), jx.jit(STEP), jax.jit(STEP)
    shapes = partial(jax.tree.map, lambda x: (x.shape, x.dtype))
    assert shapes(ours.eval_shape(*args)) == shapes(theirs.eval_shape(*args))
    assert shapes(ours.lower(*args).args_info) == shapes(theirs.lower(*args).args_info)
    assert "optimizer_step" in str(ours.trace(*args).jaxpr)


def test_shardings_may_be_given_for_arguments_and_results():
    shardings = split_by_rows(AxisType.Auto)
    options = {"in_shardings": (*shardings, None), "out_shardings": shardings}
    params, state = trained(jx, carry=jax.device_get(start()), step=jx.jit(STEP, **options))
    assert lags(params["table"])
    assert params["table"].sharding == state.nu["table"].sharding == shardings[0]["table"]
    compiled = jx.jit(STEP, **options).lower(params, state, IDS[0]).compile()
    assert compiled.input_shardings[0][0] == compiled.output_shardings[0] == shardings[0]
    assert_as_optax(params)


def test_static_arguments_choose_a_program_also_ahead_of_time():
    @jx.jit(static_argnums=2, donate_argnums=(0, 1))
    def steps(params, state, count, batches):
        for ids in batches[:count]:
            params, state = STEP(params, state, ids)
        return params, state

    carry = steps(*steps(*start(), 1, IDS[:2]), count=2, batches=IDS[1:3])
    carry = steps.lower(*carry, 2, IDS[3:5]).compile()(*carry, IDS[3:5])
    assert_as_optax(carry[0], IDS[:5])
    with pytest.raises(ValueError, match="hashable"):
        steps(*carry, [1], IDS[:2])


def test_python_numbers_are_traced_and_returned_as_by_jax_jit():
    traces = []

    def scaled(x, factor):
        traces.append(None)
        return x * factor, 2

    jitted = jx.jit(scaled)
    results = [jitted(jnp.ones((), jnp.bfloat16), factor) for factor in (1.0, 3.0)]
    assert len(traces) == 1 and results[1][0].dtype == jnp.bfloat16 and results[1] == (3, 2)


def test_it_may_decorate_a_method():
    class Trainer:
        @jx.jit(static_argnums=0, donate_argnums=(1, 2))
        def step(self, params, state, ids):
            return STEP(params, state, ids)

    assert_as_optax(trained(jx, step=Trainer().step)[0])


def test_a_wrong_option_is_refused_as_by_jax():
    with pytest.raises(TypeError, match="donate_args"):
        jx.jit(STEP, donate_args=0)


def test_it_is_exported_inside_jax_jit_and_says_so():
    look_up, args = jx.jit(lambda params, ids: params["table"][ids]), (trained()[0], IDS[0])
    with pytest.raises(TypeError, match=r"jax.export.export\(jax.jit\(fn\)\)"):
        jax.export.export(look_up)(*args)
    assert_near(jax.export.export(jax.jit(look_up))(*args).call(*args), look_up(*args))


def in_a_scan(step):
    return lambda *carry: jax.lax.scan(lambda x, ids: (step(*x, ids), None), carry, IDS[:12])[0]


def in_a_vmap(step):
    def run(*carry):
        both = jax.tree.map(lambda x: jnp.stack([x, x]), carry)
        both = trained(jx, carry=both, step=jax.vmap(step, (0, 0, None)))
        return jax.tree.map(lambda x: x[1], both)

    return run


@pytest.mark.parametrize("around", [in_a_scan, in_a_vmap])
def test_inside_another_transformation_it_is_right_and_says_how_to_be_fast(around):
    with pytest.warns(UserWarning, match="outside any other jit, scan, vmap or pmap"):
        params, _ = around(jx.jit(STEP, strict=True))(*start())
    assert_as_optax(params)


@pytest.mark.filterwarnings("error:jx.jit is not around")
def test_inside_itself_it_costs_the_rows():
    params, _ = jx.jit(in_a_scan(jx.jit(STEP)), strict=True)(*start())
    assert lags(params["table"])
    assert_as_optax(params)


def test_with_jit_disabled_the_values_are_the_same():
    step = jx.jit(STEP)
    carry = trained(jx, IDS[:2], step=step)
    with jax.disable_jit():
        carry = step(*carry, IDS[2])
    assert_as_optax(trained(jx, IDS[3:5], carry, step)[0], IDS[:5])


def test_its_derivative_is_that_of_the_function_also_for_ids_out_of_range():
    def loss_after_a_step(table, ids):
        loss = lambda table: (table[ids] ** 3).sum()
        return loss(table - 0.1 * jax.grad(loss)(table))

    args = jnp.asarray(TABLE[:50]), jnp.array([3, 49, 70])
    assert_near(jax.grad(jx.jit(loss_after_a_step))(*args), jax.grad(loss_after_a_step)(*args))


def test_partitions_draw_rounding_noise_of_their_own():
    tx = optax.partition({name: jx.sgd(1e-3) for name in "ab"}, {name: name for name in "ab"})
    params = dict.fromkeys("ab", jnp.ones(4000, jnp.bfloat16))
    new, _ = jx.jit(partial(jx.step, tx))(params, tx.init(params), params)
    moved = [np.asarray(x != 1) for x in new.values()]
    assert min(map(np.mean, moved)) > 0.1 and abs(np.corrcoef(*moved)[0, 1]) < 0.1


def test_it_can_be_copied_after_a_call():
    step = jx.jit(STEP, donate_argnums=np.int64(0))
    trained(step=step)
    assert_as_optax(trained(step=copy.deepcopy(step))[0])


def test_an_argument_that_is_neither_traced_nor_hashable_is_refused():
    with pytest.raises(TypeError, match=r"must be hashable.*set"):
        jx.jit(lambda x: x)({1})


def test_a_table_that_is_read_stays_on_its_device():
    with jax.default_device(jax.devices()[1]):
        params, state = trained()
    assert lags(params["table"])
    np.asarray(params["table"])
    assert {x.device for x in jax.tree.leaves((params, state))} == {jax.devices()[1]}


@pytest.mark.filterwarnings("ignore:A table or")
def test_a_host_callback_may_read_the_table_that_the_step_was_given():
    def logged(library, jit):
        carry, seen = start(library), []

        @jit
        def step(params, state, ids):
            jax.debug.callback(lambda: seen.append(np.array(carry[0]["table"])))
            return step_of(library)(params, state, ids)

        for ids in IDS[:4]:
            following = step(*carry, ids)
            jax.effects_barrier()
            carry = following
        return seen

    assert_near(logged(jx, jx.jit), logged(optax, jax.jit))


def test_a_step_may_close_over_the_table_that_it_is_given():
    def run(library):
        params, state = trained(library)
        step = lambda new, state, ids: (step_of(library)(new, state, ids), params["table"] + 1)
        return JITS[library](step)(params, state, IDS[12])

    (found, _), read = run(jx)
    (expected, _), expected_read = run(optax)
    assert_near((found, read), (expected, expected_read))


def test_a_table_that_is_left_out_of_a_call_keeps_its_history():
    def run(library):
        tx, params = OPTIMIZERS[library], {name: jnp.array(TABLE) for name in "ab"}
        loss = lambda params, ids: sum(pair_loss(x, ids) for x in params.values())
        step = JITS[library](partial(plain_step, tx, loss=loss), donate_argnums=(0, 1))
        both = trained(batches=IDS[:6], carry=(params, tx.init(params)), step=step)
        only_a = jax.tree.map(
            lambda x: {"a": x["a"]} if isinstance(x, dict) else x,
            both,
            is_leaf=lambda x: isinstance(x, dict),
        )
        return trained(batches=IDS[6:9], carry=only_a, step=step)[0]["a"], both[0]["b"]

    assert_near(run(jx), run(optax))
