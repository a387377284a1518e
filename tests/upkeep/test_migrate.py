"""`migrate`, on states that earlier releases and Optax really wrote."""

import gzip
import io
import pickle
import tarfile
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding

import jaxopt_ext as jx
from tests import released_states
from tests.compare import assert_close, assert_same_bits
from tests.released_states import MASK, RATE, STEPS, gradients, start
from tests.training import run, train

FOLDER = Path(__file__).parents[1] / "data" / "states"
FORMAT_3 = released_states.optimizers() | released_states.optimizers_of_format_3()
TWINS = {
    "momentum, catch_up": optax.sgd(0.02, 0.8),
    "decay, catch_up": optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.02)),
    "adam, catch_up": optax.adam(0.02),
    "adamw, catch_up": optax.chain(
        optax.clip(10.0), optax.adamw(RATE, weight_decay=0.1, mask=MASK)
    ),
    "scaled, catch_up": optax.chain(optax.adam(1.0), optax.scale(0.02)),
}


def stacked(steps, dense=False):
    grads = [gradients(step) for step in steps]
    if dense:
        grads = [x | {"table": x["table"].todense()} for x in grads]
    return jax.tree.map(lambda *x: jax.numpy.stack(x), *grads)


def carried_on(tx, params, state, steps):
    return run(lambda *x: train(tx, x[0], x[2], state=x[1])[0], params, state, stacked(steps))


def dense_run(twin, steps):
    return run(lambda grads: train(twin, start(), grads), stacked(range(steps), dense=True))


@pytest.fixture(scope="module", params=[1, 2, 3], ids=lambda number: f"format {number}")
def released(request, tmp_path_factory):
    """Its runs as they are unpickled, and as Orbax restores them with no target."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(FOLDER / f"format_{request.param}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(folder / "orbax")
    return pickle.loads((folder / "runs.pickle").read_bytes()), restored


def migrated(tx, *runs):
    return run(lambda runs: [jx.migrate(tx, state, params) for params, state in runs], runs)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", TWINS)
def test_a_released_ledger_is_settled_and_training_goes_on_as_with_optax(released, name):
    tx = released_states.optimizers()[name]
    unpickled, restored = migrated(tx, *(runs[name] for runs in released))
    assert_same_bits(restored, unpickled)
    expected, _ = dense_run(TWINS[name], STEPS + 10)
    # The old format was not exact for a decay beside a tail.
    atol = 2e-3 if "adamw" in name and "settled moments" not in released[0] else 1e-5
    assert_close(carried_on(tx, *unpickled, range(STEPS, STEPS + 10)), expected, atol=atol)


@pytest.mark.parametrize("name", ["momentum and decay, catch_up", "adamw, catch_up"])
@pytest.mark.parametrize("released", [2], indirect=True)
def test_a_ledger_that_was_not_exact_is_settled_as_its_own_release_did(released, name):
    runs, _ = released
    ((params, _),) = migrated(released_states.optimizers()[name], runs[name])
    assert_close(params, runs["settled"][name])


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", FORMAT_3)
@pytest.mark.parametrize("released", [3], indirect=True)
def test_a_history_is_brought_up_to_date_as_its_own_release_did(released, name):
    (runs, restored), tx = released, FORMAT_3[name]
    (params, state), from_dicts = migrated(tx, runs[name], restored[name])
    assert_same_bits(from_dicts, (params, state))
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
    if name == "eps_root":  # That release was less exact for it.
        exact = dense_run(optax.adam(0.02, eps_root=0.01), STEPS)[0]["table"]
        errors = [abs(x["table"] - exact).mean() for x in (params, runs["settled"][name])]
        assert errors[0] <= errors[1] < 1e-3
    else:
        assert_close(params, runs["settled"][name])
    assert_close(released_states.moments_of(state), runs["settled moments"][name])
    counts = {int(count) for _, count in optax.tree.get_all_with_path(state, "count")}
    assert counts == {STEPS // 4 if name == "accumulated" else STEPS}


@pytest.mark.parametrize("released", [3], indirect=True)
@pytest.mark.parametrize("name", ["adam, catch_up", "averaged momentum", "adadelta, catch_up"])
def test_a_history_never_passes_for_a_new_state(released, name):
    tx, (params, old) = FORMAT_3[name], released[0][name]
    like = tx.init(start())
    eqx.tree_serialise_leaves(file := io.BytesIO(), old)
    file.seek(0)
    with pytest.raises(RuntimeError, match=r"changed (dtype|shape)"):
        eqx.tree_deserialise_leaves(file, like)
    by_position = jax.tree.unflatten(
        jax.tree.structure(like), jax.tree.leaves(old)[: len(jax.tree.leaves(like))]
    )
    for state in (old, by_position):
        with pytest.raises((TypeError, ValueError), match=r"jx\.migrate"):
            jx.jit(partial(jx.step, tx)).trace(gradients(0), state, params)
    with pytest.raises(ValueError, match=r"no target|has shape"):
        jx.migrate(tx, by_position, params)


@pytest.mark.parametrize("name", ["adam", "adadelta", "ftrl"])
@pytest.mark.parametrize("released", [1, 2], indirect=True)
def test_a_released_lazy_state_opens_whole_with_either_catch_up(released, name):
    params, old = released[0][name]
    lazy, default = (released_states.optimizers(**x)[name] for x in ({"catch_up": False}, {}))
    assert_same_bits(migrated(lazy, released[1][name])[0], (params, old))
    jax.eval_shape(lazy.update, gradients(0), old, params)
    new_params, new = migrated(default, released[1][name])[0]
    fields = [field for field in old._fields if field != "ledger"]
    assert_same_bits(
        (new_params, [getattr(new, x) for x in fields]), (params, [getattr(old, x) for x in fields])
    )


def test_a_step_that_is_given_such_a_state_names_migrate(released):
    optimizers, (unpickled, restored) = released_states.optimizers(), released
    given = [(optimizers[name], unpickled[name]) for name in optimizers if name != "ftrl"]
    given += [
        (jx.adam(0.1), restored["adam"]),
        (jx.adam(0.1), (start(), optax.adam(0.1).init(start()))),
    ]
    given += [(jx.adam(0.1, catch_up=False), (start(), jx.adam(0.1).init(start())))]
    for tx, (params, state) in given:
        with pytest.raises((TypeError, ValueError), match=r"jx\.migrate"):
            jax.eval_shape(tx.update, gradients(0), state, params)
    params, state = unpickled["adam, catch_up"]
    with pytest.raises(ValueError, match=r"jx\.migrate"):
        jx.settle(jx.adam(0.1), state, params)


def scaled_adam(learning_rate=1.0, scale=0.02):
    return optax.chain(jx.adam(learning_rate), optax.scale(scale))


def after_aggregate(old):
    return optax.chain(jx.aggregate("workers"), scaled_adam()), ((), old)


def injected_in_a_branch(old):
    tx = optax.apply_if_finite(optax.inject_hyperparams(scaled_adam)(), 1)
    state = tx.init(start())
    return tx, state._replace(inner_state=state.inner_state._replace(inner_state=old))


def without_keywords(old, change=lambda params: params):
    tx = scaled_adam()
    update = lambda grads, state, params: tx.update(grads, state, change(params))
    return optax.GradientTransformation(tx.init, update), old


@pytest.mark.parametrize("released", [2, 3], indirect=True)
@pytest.mark.parametrize("wrap", [after_aggregate, injected_in_a_branch, without_keywords])
def test_the_optimizer_that_kept_a_ledger_is_found_inside_wrappers(released, wrap):
    params, old = released[0]["scaled, catch_up"]
    expected, _ = dense_run(TWINS["scaled, catch_up"], STEPS)
    assert_close(jx.migrate(*wrap(old), params)[0], expected, atol=1e-5)


@pytest.mark.parametrize("released", [2, 3], indirect=True)
def test_a_wrapper_that_changes_the_parameters_is_refused(released):
    params, old = released[0]["scaled, catch_up"]
    with pytest.raises(ValueError, match="inside that wrapper"):
        jx.migrate(*without_keywords(old, partial(optax.tree.scale, 2.0)), params)


@pytest.mark.parametrize("released", [3], indirect=True)
def test_so_is_one_around_an_average_that_kept_its_own_ledger(released):
    params, old = released[0]["averaged adagrad"]
    tx = jx.averaged(jx.adagrad(0.1), 0.9)

    def update(grads, state, params):
        return tx.update(grads, state, optax.tree.scale(2.0, params))

    with pytest.raises(ValueError, match="inside that wrapper"):
        jx.migrate(optax.GradientTransformation(tx.init, update), old, params)


@pytest.mark.slow
@pytest.mark.parametrize("released", [2, 3], indirect=True)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_table_is_converted_where_it_lies(released, axis_type):
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,))

    def sharding(x):
        return NamedSharding(mesh, jax.P("rows") if x.ndim == 2 else jax.P())

    params, old = jax.tree.map(
        lambda x: jax.device_put(x, sharding(x)), released[0]["adam, catch_up"]
    )
    found = jx.migrate(jx.adam(0.02), old, params)
    assert_close(found[0], dense_run(TWINS["adam, catch_up"], STEPS)[0], atol=1e-5)
    for x in (found[0]["table"], found[1].mu["table"]):
        assert x.sharding.is_equivalent_to(sharding(x), 2)


OPTAX_CHAINS = {
    "adamw": lambda x: optax.chain(optax.clip(1.0), x.adamw(RATE, weight_decay=0.1, mask=MASK)),
    "adam without mu": lambda x: x.adam(0.02, 0),
    "injected": lambda x: optax.inject_hyperparams(x.sgd)(RATE, 0.9),
    "partitioned": lambda x: optax.partition(
        {True: x.adadelta(1.0, eps=0.01), False: x.adagrad(RATE)}, MASK
    ),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", OPTAX_CHAINS)
def test_training_goes_on_from_the_same_chain_in_optax(name):
    make = OPTAX_CHAINS[name]
    params, old = dense_run(make(optax), 5)
    as_dicts = serialization.msgpack_restore(serialization.to_bytes(old))
    tx = jx.chain(make(jx))
    direct, from_dicts = migrated(make(jx), (params, old), (params, as_dicts))
    assert_same_bits(from_dicts, direct)
    found = carried_on(tx, direct[0], (direct[1],), range(5, 15))
    assert_close(found, dense_run(make(optax), 15)[0], atol=1e-5)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", [name for name in OPTAX_CHAINS if name != "adam without mu"])
def test_training_goes_on_with_optax_from_the_same_chain_of_ours(name):
    ours, theirs = (OPTAX_CHAINS[name](library) for library in (jx, optax))
    params, state = jx.migrate(theirs, *dense_run(ours, 5)[::-1])
    found, _ = run(lambda: train(theirs, params, stacked(range(5, 15), dense=True), state=state))
    assert_close(found, dense_run(theirs, 15)[0], atol=1e-5)


@pytest.mark.parametrize("released", [3], indirect=True)
def test_a_history_needs_the_optimizer_that_kept_it(released):
    params, old = released[0]["adam, catch_up"]
    with pytest.raises(ValueError, match="to this package's optimizer first"):
        jx.migrate(optax.adam(0.02), old, params)
    params, old = released[0]["adamw, catch_up"]
    with pytest.raises(ValueError, match="with its decay mask"):
        jx.migrate(jx.chain(optax.clip(1.0), jx.adamw(0.1)), old, params)


def test_a_current_state_is_kept_as_it_is_with_either_catch_up():
    make = lambda **options: jx.adamw(RATE, weight_decay=0.1, mask=MASK, **options)
    params, state = run(lambda grads: train(make(), start(), grads), stacked(range(10)))
    lazy = jx.migrate(make(catch_up=False), state, params)
    assert_same_bits(lazy, (params, state._replace(ledger=None)))
    kept = jx.migrate(make(), serialization.to_state_dict(state), params)
    assert_same_bits(kept, (params, state))


@pytest.mark.parametrize(
    ("tx", "maker", "message"),
    [
        (jx.adam(0.1), optax.adagrad(0.1), r"old_state has no \['mu'\]"),
        (jx.adagrad(0.1), jx.ftrl(0.1), r"no place for old_state\['linear'\]"),
        (jx.adam(0.1), optax.chain(optax.adam(0.1), optax.ema(0.9)), "no place for"),
        (jx.adam(0.1), jx.rowwise_adam(0.1), r"\['nu'\]\['table'\] has shape \(24, 1\)"),
        (optax.sgd(0.1), jx.adam(0.1), "no place for"),
    ],
)
def test_the_state_of_another_chain_is_refused(tx, maker, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda params: jx.migrate(tx, maker.init(params), params), start())


def test_gradients_that_format_3_held_for_a_stack_by_its_first_axis_are_kept():
    """It was saved after the first three of these batches, and so holds the third."""
    batches = np.int32([[0, 0], [2, 0], [1, 2], [1, 1]])

    def step(tx, stack, state, ids):
        grad = jax.grad(lambda stack: jax.numpy.sin(stack[ids]).sum())(stack)
        return jx.step(tx, grad, state, stack)

    tx, twin = jx.multi_steps(jx.adam(0.1), 2, max_ids=4), optax.MultiSteps(optax.adam(0.1), 2)
    stack, state = pickle.loads(gzip.decompress((FOLDER / "format_3_stack.pickle.gz").read_bytes()))
    found, _ = jx.jit(partial(step, tx))(*jx.migrate(tx, state, stack), batches[3])
    ones = np.ones_like(stack)
    carry = ones, twin.init(ones)
    for ids in batches:
        carry = jax.jit(partial(step, twin))(*carry, ids)
    assert_close(found, carry[0], 1e-4, 1e-4)
