"""Under `jx.jit` a program sees the dense optimizer's tables, so its gradients are the same."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxopt_ext as jx
from tests.catch_up.common import (
    CLOSE,
    IDS,
    RATE,
    ROWS,
    STRICT,
    TABLE,
    WIDTH,
    adamw,
    distance,
    distance_from_optax,
    in_scan,
    lags,
    pair_loss,
    plain_step,
    trained,
)
from tests.compare import assert_array_equal
from tests.sparsify.common import temporary_bytes
from tests.training import normal


def with_loss(loss):
    return partial(plain_step, loss=loss)


def of_rows(rows):
    return jnp.sum((rows.reshape(len(rows), -1).sum(1) - 1) ** 2)


def through_a_scan(table, ids):
    return jax.lax.scan(lambda total, own: (total + of_rows(table[own]), None), 0.0, ids)[0]


LOSSES = {
    "pairs": pair_loss,
    "bags": lambda table, ids: of_rows(jnp.tanh(table[ids].sum(1))),
    "a cast and a scale first": lambda table, ids: of_rows((2 * table.astype("f").T).T[ids]),
    "a slice and a lookup": lambda table, ids: of_rows(table[ids] * table[3]),
    "single elements": lambda table, ids: of_rows(table[ids, ids % WIDTH]),
    "a checkpoint": jax.checkpoint(pair_loss),
    "a scan": through_a_scan,
    "a branch": lambda t, ids: jax.lax.cond(ids[0, 0] < 50, pair_loss, through_a_scan, t, ids),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", LOSSES)
def test_every_read_sees_the_position(name):
    assert_lags_and_trains_as_optax(adamw, with_loss(LOSSES[name]))


def assert_lags_and_trains_as_optax(make, step=plain_step, params=TABLE, batches=IDS):
    found = trained(make(jx), step, params, batches, STRICT)
    assert any(map(lags, jax.tree.leaves(found)))
    assert distance(found, trained(make(optax), step, params, batches, jax.jit), params) < CLOSE


def test_the_stored_table_would_not_do():
    """So that the other tests can fail."""
    stored = trained(adamw(jx)).stored
    assert distance(stored, trained(adamw(optax), jit=jax.jit)) > 50 * CLOSE


def test_a_read_of_the_whole_table_is_right_and_warns_even_if_strict():
    step = with_loss(lambda t, ids: pair_loss(t, ids) * jax.lax.stop_gradient(t).std())
    with pytest.warns(UserWarning, match=r"params \[2000, 4\] is slowed by .*reads all of the"):
        assert distance_from_optax(adamw, step, jit=STRICT) < CLOSE


def by_hand(tx, table, state, ids):
    return jx.step(tx, jx.grad(pair_loss)(table, ids), state, table)


def test_rows_by_hand_may_go_through_update_with_an_optimizer_whose_idle_rows_rest():
    def step(tx, table, state, ids):
        grad = (jx.grad if hasattr(state, "ledger") else jax.grad)(pair_loss)(table, ids)
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    assert distance_from_optax(lambda x: x.adadelta(1.0, eps=0.01), step, jit=STRICT) < CLOSE


def test_a_short_table_beside_a_long_one_may_be_read_whole_in_silence():
    def loss(params, ids):
        scale = jax.lax.stop_gradient(params["short"]).std()
        return pair_loss(params["long"], ids) + scale * pair_loss(params["short"], ids % 6)

    assert_lags_and_trains_as_optax(adamw, with_loss(loss), {"long": TABLE, "short": TABLE[:6]})


def test_rows_by_hand_lag_under_jx_jit_and_are_right_under_jax_jit():
    expected, lagging = trained(adamw(optax), jit=jax.jit), trained(adamw(jx), by_hand, jit=STRICT)
    assert lags(lagging) and distance(lagging, expected) < CLOSE
    with pytest.warns(UserWarning, match="jx.jit is not around this step") as told:
        assert distance(trained(adamw(jx), by_hand, jit=jax.jit), expected) < CLOSE
    assert len(told) == 1


@pytest.mark.parametrize("step", [plain_step, in_scan(plain_step)], ids=["a step", "a loop"])
def test_sparsify_inside_jax_jit_is_right_and_says_once_how_to_be_fast(step):
    batches = IDS if step is plain_step else IDS.reshape(6, -1, *IDS.shape[1:])
    with pytest.warns(UserWarning, match=r"params \[2000, 4\].*put jx.jit in the place") as told:
        found = trained(
            adamw(jx), step, TABLE, batches, lambda f: jax.jit(jx.sparsify(f, strict=True))
        )
    assert len(told) == 1 and not lags(found)
    assert distance(found, trained(adamw(optax), jit=jax.jit)) < CLOSE


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_bags_stay_pooled_and_store_no_row_for_each_id(dtype):
    table, ids = (
        normal(0, 4000, 32, dtype=dtype) / 8,
        np.random.default_rng(0).integers(0, 4000, (12, 32, 32), np.int32),
    )
    loss = lambda table, ids: jnp.sum(jnp.tanh(table[ids].astype("f").sum(1) - 1) ** 2)
    step, tx = with_loss(loss), adamw(jx, 0.02)
    jitted = STRICT(partial(step, tx), donate_argnums=(0, 1))
    compiled = jitted.lower(table, tx.init(table), ids[0]).compile()
    assert temporary_bytes(compiled) < ids[0].size * 32 * 4 / 2
    expected = trained(adamw(optax, 0.02), step, np.float32(table), ids, jax.jit)
    close = CLOSE if dtype == jnp.float32 else 0.1
    assert distance(trained(tx, step, table, ids), expected, table) < close


def guarded(tx, params, state, ids):
    new = plain_step(tx, params, state, ids)
    return jax.tree.map(partial(jnp.where, ids[0, 0] % 4 != 0), new, (params, state))


def in_a_branch(tx, params, state, ids):
    step = partial(plain_step, tx, ids=ids)
    return jax.lax.cond(ids[0, 0] % 4 != 0, step, lambda *x: x, params, state)


def twice(tx, params, state, ids):
    return plain_step(tx, *plain_step(tx, params, state, ids), ids[::-1] // 2)


def in_a_loop(tx, params, state, ids):
    """The weights before the loop, and after it, decide the step that follows."""
    before = params[ids].mean()
    params, state = jax.lax.fori_loop(
        0, 2, lambda i, carry: plain_step(tx, *carry, ids // (i + 1)), (params, state)
    )
    weight = 1 + 10 * abs(params[ids + 1].mean() - before)
    return plain_step(tx, params, state, ids, lambda t, ids: weight * pair_loss(t, ids))


def without_params(tx, params, state, ids):
    updates, state = tx.update(jax.grad(pair_loss)(params, ids), state)
    return optax.apply_updates(params, updates), state


def within(rows):
    return rows * jnp.minimum(1, 0.9 / jnp.linalg.norm(rows, axis=-1, keepdims=True))


def projected(step, tx, params, state, ids):
    params, state = step(tx, params, state, ids)
    return params.at[ids].set(within(params[ids])), state


def sparsified_inside(tx, params, state, ids):
    is_ours = hasattr(state, "ledger")
    step = partial(plain_step, tx)
    return (jx.sparsify(step) if is_ours else step)(params, state, ids)


def written_around(tx, params, state, ids):
    """Rows that the step does not list, before it and after it."""
    params, state = plain_step(tx, params.at[ids[0] + 1].mul(0.5), state, ids)
    return params.at[7].set(0.1).at[ids[1] + 2].add(0.1), state


def written_in_a_branch(tx, params, state, ids):
    params, state = plain_step(tx, params, state, ids)
    halve = lambda table: table.at[ids[0] + 1].mul(0.5)
    return jax.lax.cond(ids[0, 0] % 4 == 0, halve, lambda table: table, params), state


def constrained_now_and_then(tx, params, state, ids):
    params, state = plain_step(tx, params, state, ids)
    return jax.lax.cond(ids[0, 0] % 4 == 0, within, lambda table: table, params), state


def restarted_now_and_then(tx, params, state, ids):
    state = jax.lax.cond(ids[0, 0] % 7 == 0, optax.tree.zeros_like, lambda state: state, state)
    return plain_step(tx, params, state, ids)


def replaced_now_and_then(tx, table, state, ids):
    table, state = plain_step(tx, table, state, ids)
    return jax.lax.cond(ids[0, 0] % 7 == 0, lambda: (0.9 * table, state), lambda: (table, state))


def with_old_rows_read_late(tx, table, state, ids):
    updates, state = tx.update(jax.grad(pair_loss)(table, ids), state, table)
    old = table[ids[0] + 1]
    return (table + updates).at[ids[1]].add(0.01 * old), state


STEPS = {
    "a guard": guarded,
    "a branch": in_a_branch,
    "two steps": twice,
    "a loop": in_a_loop,
    "rows projected after": partial(projected, plain_step),
    "rows projected after a guard": partial(projected, guarded),
    "rows projected after a sparsified step": partial(projected, sparsified_inside),
    "rows written before and after": written_around,
    "rows written in a branch": written_in_a_branch,
    "a constraint now and then": constrained_now_and_then,
    "a restart now and then": restarted_now_and_then,
    "a new table now and then": replaced_now_and_then,
    "old rows read after the update": with_old_rows_read_late,
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", STEPS)
def test_a_step_may_stand_anywhere_and_rows_may_be_written(name):
    assert_lags_and_trains_as_optax(adamw, STEPS[name])


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", STEPS)
def test_so_it_may_inside_a_scan(name):
    batches = IDS.reshape(6, -1, *IDS.shape[1:])
    assert_lags_and_trains_as_optax(adamw, in_scan(STEPS[name]), batches=batches)


def test_an_optimizer_that_is_given_no_params_is_read_through_too():
    assert distance_from_optax(lambda x: x.adam(RATE), without_params, jit=STRICT) < CLOSE


def test_a_written_row_keeps_the_trace_that_decay_gave_it():
    ours = jx.sgd(0.02, 0.9, weight_decay=0.5)
    theirs = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.02, 0.9))
    assert distance_from_optax(lambda x: ours if x is jx else theirs, written_around) < CLOSE


def test_rows_may_be_given_to_new_items_inside_the_step():
    def step(tx, params, state, ids):
        new = ids[0] + 1
        params = params.at[new].set(0.3)
        if hasattr(state, "ledger"):
            state = jx.reset_rows(tx, state, params, new)
        else:
            state = jax.tree.map(lambda x: x.at[new].set(0) if x.ndim else x, state)
        return plain_step(tx, params, state, ids)

    assert_lags_and_trains_as_optax(adamw, step)


WRAPPERS = {
    "apply_if_finite": lambda x: optax.apply_if_finite(adamw(x), 3),
    "a scale inside apply_if_finite": lambda x: optax.apply_if_finite(
        optax.chain(adamw(x, 1.0), optax.scale_by_schedule(RATE), optax.scale(0.5)), 3
    ),
    "multi_steps": lambda x: (
        jx.multi_steps(adamw(jx), 2, 8) if x is jx else optax.MultiSteps(adamw(optax), 2)
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_that_skip_steps_are_seen_through(name):
    assert_lags_and_trains_as_optax(WRAPPERS[name])


def changed_after(change):
    def step(tx, params, state, ids):
        params, state = plain_step(tx, params, state, ids)
        return change(params, ids), state

    return step


def after(*others):
    return lambda x: optax.chain(adamw(x), *others)


def skipping(choose):
    """`choose(where, table, update, old_state, new_state)` gives what goes on."""

    def step(tx, table, state, ids):
        update, new = tx.update(jax.grad(pair_loss)(table, ids), state, table)
        where = partial(jax.tree.map, partial(jnp.where, ids[0, 0] % 4 != 0))
        return choose(where, table, update, state, new)

    return step


def test_an_update_and_the_state_may_be_skipped_together():
    step = skipping(lambda where, w, u, old, new: (w + where(u, 0.0), where(new, old)))
    assert distance_from_optax(adamw, step, jit=STRICT) < CLOSE


NO_CLOSED_FORM = {
    "frozen at first": (
        after(optax.conditionally_transform(optax.set_to_zero(), lambda step: step < 20)),
        plain_step,
    ),
    "the update skipped": (adamw, skipping(lambda where, w, u, _, new: (w + where(u, 0.0), new))),
    "the table skipped": (adamw, skipping(lambda where, w, u, _, new: (where(w + u, w), new))),
    "the state skipped": (adamw, skipping(lambda where, w, u, old, new: (w + u, where(new, old)))),
    "added to a shrunk table": (adamw, skipping(lambda _, w, u, old, new: (0.99 * w + u, new))),
    "applied every other step": (after(optax.apply_every(2)), plain_step),
    "clipping after": (after(optax.clip(0.02)), plain_step),
    "norm clipping after": (after(optax.clip_by_global_norm(0.3)), plain_step),
    "a constraint": (adamw, changed_after(lambda table, _: jnp.clip(table, -0.8, 0.8))),
    "a column set": (adamw, changed_after(lambda table, _: table.at[:, 0].set(0.5))),
    "a constraint before": (adamw, lambda tx, p, *rest: plain_step(tx, within(p), *rest)),
    "adadelta with decay": (lambda x: x.adadelta(1.0, eps=0.01, weight_decay=0.1), plain_step),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", NO_CLOSED_FORM)
def test_what_has_no_closed_form_takes_a_dense_step_and_says_so(name):
    with pytest.warns(UserWarning, match="passes over the whole table.*catch_up=False"):
        assert distance_from_optax(*NO_CLOSED_FORM[name]) < CLOSE


def after_a_while_loop(change, takes_the_state):
    def step(tx, table, state, ids):
        def body(i, carry):
            table, state = carry
            if state is not None:  # So that it is carried.
                state = jax.tree.map(lambda x: x.at[:0].set(0) if x.ndim == 2 else x, state)
            return change(table, ids[i, 0] + 1), state

        carry = table, state if takes_the_state else None
        table, carried = jax.lax.fori_loop(0, ids[0, 0] % 3, body, carry)
        return plain_step(tx, table, carried or state, ids)

    return step


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The gradient of")
@pytest.mark.parametrize("takes_the_state", [False, True])
@pytest.mark.parametrize(
    "change", [lambda table, row: table.at[row].multiply(0.5), lambda table, row: 0.99 * table]
)
def test_a_while_loop_before_the_step_changes_the_position(change, takes_the_state):
    assert distance_from_optax(adamw, after_a_while_loop(change, takes_the_state)) < CLOSE


@pytest.mark.filterwarnings("ignore:The gradient of")
def test_a_table_that_is_frozen_after_its_optimizer_keeps_its_bits():
    tx = optax.chain(adamw(jx), optax.set_to_zero())
    assert_array_equal(trained(tx), TABLE)


def by_where(table, copy, flag):
    return jnp.where(flag, table, copy)


def by_cond(table, copy, flag):
    return jax.lax.cond(flag, lambda: table, lambda: copy)


@pytest.mark.filterwarnings("ignore:The gradient of.*go on together")
@pytest.mark.parametrize("choose", [by_where, by_cond])
def test_a_copy_that_goes_on_without_the_state_is_taken_at_the_position(choose):
    """A target network, and the trajectory, of a run that returns no state."""

    def run(tx, table):
        def step(carry, ids):
            table, state, copy = carry
            loss = lambda t, ids: pair_loss(t, ids) + jnp.sum((t[ids] - copy[ids]) ** 2)
            table, state = plain_step(tx, table, state, ids, loss)
            return (table, state, choose(table, copy, ids[0, 0] % 7 == 0)), table

        (table, _, copy), trajectory = jax.lax.scan(step, (table, tx.init(table), table), IDS)
        return table, copy, trajectory

    expected = jax.jit(partial(run, adamw(optax)))(TABLE)
    found = jx.jit(partial(run, adamw(jx)))(TABLE)
    assert max(map(distance, found, expected)) < CLOSE


@pytest.mark.filterwarnings("ignore:The (gradient|step) of.*returning it|.*go on together")
@pytest.mark.parametrize("is_new", [False, True], ids=["old", "new"])
def test_a_table_that_is_returned_beside_the_parameters_is_that_of_optax(is_new):
    def step(tx, table, state, ids):
        new, state = plain_step(tx, table, state, ids)
        return new, state, new if is_new else table

    def last(tx, jit):
        jitted, carry = jit(partial(step, tx)), (TABLE, tx.init(TABLE))
        for ids in IDS[:20]:
            *carry, extra = jitted(*carry, ids)
        return extra

    assert distance(last(adamw(jx), jx.jit), last(adamw(optax), jax.jit)) < CLOSE


def test_two_tables_with_states_of_their_own_may_take_turns_in_one_function():
    def run(library, wrap):
        txs = adamw(library), library.sgd(0.01, 0.9)
        loss = lambda one, other, ids: of_rows(one[ids] * other[ids])

        def step(carry, ids):
            (a, a_state), (b, b_state) = carry
            a, a_state = plain_step(txs[0], a, a_state, ids, lambda a, ids: loss(a, b, ids))
            b, b_state = plain_step(txs[1], b, b_state, ids // 2, lambda b, ids: loss(a, b, ids))
            return ((a, a_state), (b, b_state)), None

        start = tuple((x, tx.init(x)) for x, tx in zip((TABLE, TABLE[::-1]), txs, strict=True))
        ends, _ = wrap(partial(jax.lax.scan, step))(start, IDS)
        return [table for table, _ in ends]

    assert distance(run(jx, STRICT), run(optax, jax.jit), [TABLE, TABLE[::-1]]) < CLOSE


def test_two_optimizers_on_one_table_take_dense_steps():
    def both(library):
        txs = adamw(library), library.sgd(0.01, 0.9)
        init = lambda table: tuple(tx.init(table) for tx in txs)
        return optax.GradientTransformation(init, txs)

    def step(txs, table, states, ids):
        table, first = plain_step(txs[0], table, states[0], ids)
        table, second = plain_step(txs[1], table, states[1], ids // 2)
        return table, (first, second)

    def run(library, wrap):
        init, txs = both(library)
        own = partial(step, txs)
        scan = partial(jax.lax.scan, lambda carry, ids: (own(*carry, ids), None))
        return wrap(scan)((TABLE, init(TABLE)), IDS)[0][0]

    with pytest.warns(UserWarning, match="do not go on together"):
        assert distance(run(jx, jx.jit), run(optax, jax.jit)) < CLOSE


def test_a_table_that_is_scaled_otherwise_than_another_lags_by_a_history_of_its_own():
    params = {"large": TABLE, "small": TABLE[:500]}
    loss = lambda params, ids: pair_loss(params["large"], ids) + pair_loss(params["small"], ids)
    make = after(optax.masked(optax.scale(0.5), {"large": True, "small": False}))
    assert_lags_and_trains_as_optax(make, with_loss(loss), params)


@pytest.mark.parametrize("look_up", [lambda x, ids: x[np.arange(2), ids], lambda x, ids: x[1][ids]])
def test_a_stack_of_tables_stays_sparse(look_up):
    stack = np.stack([TABLE, TABLE[::-1]])
    step = with_loss(lambda stack, ids: of_rows(look_up(stack, ids)))
    assert_lags_and_trains_as_optax(adamw, step, stack)


def two_tasks(params, ids):
    """Each leaves a table and a head idle, and the second reads a row of the first's table."""
    first = lambda p: of_rows(p["a"][ids] @ p["head_a"])
    second = lambda p: of_rows(p["b"][ids] @ p["head_b"]) * jax.lax.stop_gradient(p["a"])[ids].std()
    return first, second


TASKS = {"a": TABLE, "b": TABLE[::-1], "head_a": TABLE[:WIDTH], "head_b": TABLE[-WIDTH:]}


def test_steps_for_different_tasks_may_take_turns_and_no_table_is_settled():
    def run(tx, jit):
        losses = [lambda p, ids, task=task: two_tasks(p, ids)[task](p) for task in (0, 1)]
        steps = [jit(partial(with_loss(loss), tx)) for loss in losses]
        params, state = TASKS, tx.init(TASKS)
        for turn, ids in enumerate(IDS):
            params, state = steps[turn % 2](params, state, ids)
        return params

    found = run(adamw(jx), STRICT)
    assert all(found[name].table.group.history.clock == len(IDS) for name in "ab")
    assert distance(found, run(adamw(optax), jax.jit), TASKS) < CLOSE


@pytest.mark.parametrize("catch_up", [True, False])
def test_a_table_that_is_not_looked_up_costs_no_pass(catch_up):
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw(jx, catch_up=catch_up))
    step = with_loss(lambda p, ids: two_tasks(p, ids)[0](p))
    idle = trained(tx, step, TASKS, IDS[:2], STRICT)["b"]
    assert_array_equal(idle.stored if catch_up else idle, TASKS["b"])


@pytest.mark.sweep(5)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("split", [jax.P("x"), jax.P()], ids=["by rows", "replicated"])
def test_a_table_is_read_through_its_position_inside_a_shard_map(split, axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))

    @partial(jax.shard_map, in_specs=(split, jax.P()), out_specs=jax.P())
    def look_up(own, ids):
        places = ids - jax.lax.axis_index("x") * (ROWS // 4)
        places = jnp.where((places < 0) | (places >= ROWS // 4), ROWS, places)
        rows = own.at[places if len(own) < ROWS else jnp.where(places < ROWS, ids, ROWS)]
        return jax.lax.psum(rows.get(mode="fill", fill_value=0), "x")

    ids = IDS * 17
    expected = trained(adamw(optax), with_loss(lambda t, i: of_rows(t[i])), TABLE, ids, jax.jit)
    with jax.set_mesh(mesh):
        table = jax.device_put(TABLE, split)
        step = with_loss(lambda table, ids: of_rows(look_up(table, ids)))
        assert distance(trained(adamw(jx), step, table, ids, STRICT), expected) < CLOSE
        tx = adamw(jx)
        report = jx.explain(STRICT(partial(step, tx)))(table, tx.init(table), ids[0])
    assert "Table-sized operations: none" in report


@pytest.mark.sweep(3)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("split", [jax.P("x"), jax.P(None, "x")], ids=["rows", "columns"])
def test_a_sharded_table_trains_as_a_whole_one(split, axis_type):
    def loss(table, ids):
        explicit = {"out_sharding": jax.P()} if axis_type == AxisType.Explicit else {}
        return of_rows(table.at[ids].get(**explicit))

    ids = IDS * 17
    expected = trained(adamw(optax), with_loss(lambda t, i: of_rows(t[i])), TABLE, ids, jax.jit)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,))):
        found = trained(adamw(jx), with_loss(loss), jax.device_put(TABLE, split), ids, STRICT)
    assert lags(found) and distance(found, expected) < CLOSE
    assert found.sharding.is_equivalent_to(jax.NamedSharding(found.sharding.mesh, split), 2)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_whole_step_may_stand_inside_a_shard_map(axis_type, check_vma):
    def step(tx, table, state, ids):
        def on_device(table, state, ids):
            own = jax.lax.pcast(table, "x", to="varying") if check_vma else table
            grad = jax.lax.psum(jax.grad(pair_loss)(own, ids), "x")
            return jx.step(tx, grad, state, table)

        specs = {"in_specs": (jax.P(), jax.P(), jax.P("x")), "out_specs": jax.P()}
        return jax.shard_map(on_device, **specs, check_vma=check_vma)(table, state, ids)

    expected = trained(adamw(optax), jit=jax.jit)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,))):
        batches = [jax.device_put(ids, jax.P("x")) for ids in IDS]
        found = trained(adamw(jx), step, jax.device_put(TABLE, jax.P()), batches, STRICT)
    assert lags(found) and distance(found, expected) < CLOSE


@pytest.mark.filterwarnings("ignore:The gradient of.*(go on together|differ between)")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("has_own_rate", [False, True])
def test_devices_may_step_on_rows_of_their_own(has_own_rate, check_vma):
    def step(library, table, state, ids):
        def on_device(table, state, ids):
            rate = 0.01 * (1 + jax.lax.axis_index("x")) if has_own_rate else 0.01
            return plain_step(library.sgd(rate, 0.9), table, state, ids)

        split = jax.tree.map(lambda x: jax.P("x") if x.ndim else jax.P(), (table, state))
        mapped = jax.shard_map(
            on_device, in_specs=(*split, jax.P()), out_specs=split, check_vma=check_vma
        )
        return mapped(table, state, ids)

    def run(library, jit):
        table = jax.device_put(TABLE, jax.P("x"))
        state, compiled = library.sgd(1.0, 0.9).init(table), jit(partial(step, library))
        for ids in IDS[:20]:
            table, state = compiled(table, state, ids)
        return table

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Auto,))):
        found = run(jx, jx.jit)
        assert lags(found) == (check_vma and not has_own_rate)
        assert distance(found, run(optax, jax.jit)) < CLOSE


def test_flax_linen_and_equinox_look_up_positions():
    linen = nn.Embed(ROWS, WIDTH)
    models = {
        "linen": ({"embedding": TABLE}, lambda p, ids: linen.apply({"params": p}, ids)),
        "equinox": (eqx.nn.Embedding(weight=TABLE), lambda m, ids: jax.vmap(m)(ids.ravel())),
    }
    for params, look_up in models.values():
        step = with_loss(lambda params, ids, look_up=look_up: of_rows(look_up(params, ids)))
        assert_lags_and_trains_as_optax(adamw, step, params)


@pytest.mark.parametrize(
    "jit",
    [
        partial(STRICT, donate_argnums=(0, 1)),
        lambda step: jx.sparsify(nnx.jit(step, donate_argnums=(0, 1)), strict=True),
    ],
    ids=["jx.jit", "sparsify outside nnx.jit"],
)
def test_an_nnx_model_lags_and_may_be_settled_on_the_way(jit):
    def fitted(tx, jit):
        model = nnx.Embed(ROWS, WIDTH, embedding_init=lambda *_: jnp.array(TABLE), rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @jit
        def step(model, optimizer, ids):
            optimizer.update(model, nnx.grad(lambda model: of_rows(model(ids)))(model))

        for number, ids in enumerate(IDS[:30]):
            step(model, optimizer, ids)
            if number == 15:
                params, state = jx.settle(tx, optimizer.opt_state, nnx.state(model, nnx.Param))
                nnx.update(model, params)
                optimizer.opt_state = state
        return model.embedding.get_value()

    found = fitted(adamw(jx), jit)
    assert lags(found) and distance(found, fitted(adamw(optax), nnx.jit)) < CLOSE
