"""The copies of a table that XLA adds, which only the compiled program shows."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from jaxopt_ext._sparsify.report.hlo import CompiledText
from tests.catch_up.common import STRICT, in_scan, plain_step

SHAPE, IDS = (2**15, 8), np.arange(8).reshape(4, 2)
TX = jx.adam(0.1)
STEP = partial(plain_step, TX)


def fresh(tx=TX):
    table = jnp.ones(SHAPE)
    return table, tx.init(table), IDS


def in_another_order(params, state, ids):
    return STEP(params, state, ids)[::-1]


def test_under_strict_every_call_is_refused_before_it_takes_what_was_donated():
    step, (table, state, ids) = STRICT(in_another_order, donate_argnums=(0, 1)), fresh()
    step.eval_shape(table, state, ids)  # It traces, but does not compile.
    for _ in range(2):
        with pytest.raises(ValueError, match=r"params \[32768, 8\].*tests/.*order in which you"):
            step(table, state, ids)
    assert table.min() == 1 and state.mu.max() == 0
    with pytest.raises(ValueError, match="XLA copies it"):
        step.lower(table, state, ids).compile()


def test_explain_lists_them_and_the_cure_removes_them():
    explained = jx.explain(jx.jit(in_another_order, donate_argnums=(0, 1)))(*fresh())
    assert "Donated, but copied:\n  params [32768, 8]: slowed by the optimizer" in explained
    assert "copied" not in jx.explain(jx.jit(STEP, donate_argnums=(0, 1)))(*fresh())


@pytest.mark.parametrize("tx", [TX, optax.adagrad(0.1)])
def test_a_state_that_is_not_donated_is_named_in_one_warning(tx):
    step = jx.jit(partial(plain_step, tx), donate_argnums=0)
    with pytest.warns() as told:
        step(*step(*fresh(tx)), IDS)
    (message,) = (str(x.message) for x in told)
    assert "state" in message and "[32768, 8]" in message and "donate_argnums" in message


def test_the_audit_compiles_nothing_more():
    compiled = []

    def listen(event, duration, fun_name=None, **details):
        compiled.extend([event] * (event.endswith("compile_duration") and "audited" in fun_name))

    def audited(params, state, ids):
        return STEP(params, state, ids)

    step, given = STRICT(audited, donate_argnums=(0, 1)), fresh()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        step(*step(*given), IDS)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiled) == 1


def test_later_calls_take_the_fast_path_of_jax():
    step, (table, state, ids) = STRICT(STEP, donate_argnums=(0, 1)), fresh()
    for own in ids, ids[:2]:
        misses = []
        for _ in range(3):
            called = []
            sys.setprofile(lambda frame, *_, called=called: called.append(frame.f_code.co_name))
            try:
                table, state = step(table, state, own)
            finally:
                sys.setprofile(None)
            misses.append("cache_miss" in called)
        assert misses[0] and not misses[-1]


def test_the_copied_argument_is_told_from_those_that_are_dropped_or_have_its_shape():
    def step(unused, tables, states, ids):
        first, second = (STEP(*pair, ids) for pair in zip(tables, states, strict=True))
        return [first[0], second[0]], [first[1], second[1]]

    def only_the_first_is_donated(unused, table, state, other, other_state, ids):
        jax.debug.callback(lambda: None, ordered=True)  # Its token is one more argument.
        tables, states = step(unused, [table, other], [state, other_state], ids)
        return tables[0], states[0], tables[1], states[1]

    step_once = STRICT(only_the_first_is_donated, donate_argnums=(1, 2))
    with pytest.raises(ValueError, match=r"^The step of other \[") as caught:
        step_once(jnp.ones(SHAPE), *fresh()[:2], *fresh())
    assert "table [" not in str(caught.value)


def test_a_table_that_has_grown_is_checked_before_its_first_step():
    step, small = STRICT(in_another_order, donate_argnums=(0, 1)), jnp.ones((999, 8))
    step(small, TX.init(small), IDS)
    table, state, ids = fresh()
    with pytest.raises(ValueError, match="XLA copies it"):
        step(table, state, ids)
    assert table.min() == 1


def test_a_reference_that_the_step_closes_over_is_no_table():
    calls = jax.new_ref(0)

    def counting(unused, table, state, ids):
        calls[...] += 1
        return STEP(table, state, ids)

    step = STRICT(counting, donate_argnums=(1, 2))
    step.lower(IDS, *fresh()).compile()
    step(IDS, *fresh())
    assert calls[...] == 1


def test_a_loop_of_steps_copies_nothing():
    epoch = STRICT(partial(in_scan(plain_step), TX), donate_argnums=(0, 1))
    table, state, ids = fresh()
    assert epoch(table, state, np.stack([ids, ids]))[1].count == 2


def test_one_copy_for_a_whole_loop_of_steps_only_warns():
    table, state, ids = fresh()
    with pytest.warns(match="not donated"):
        STRICT(partial(in_scan(plain_step), TX))(table, state, np.stack([ids, ids]))


def test_a_copy_is_found_inside_a_loop_and_a_branch():
    """The plain program reads the old table after a write, so it must copy it."""

    def round(i, carry):
        def swap(other, table):
            new = table.at[i].add(1.0)
            return other + table[new[0].argmax()], new

        return jax.lax.cond(i % 2 == 0, swap, lambda *x: x, *carry)

    loop = jax.jit(lambda x, y, n: jax.lax.fori_loop(0, n, round, (x, y)), donate_argnums=(0, 1))
    text = loop.lower(jnp.ones(8), jnp.ones(SHAPE), 3).compile().as_text()
    assert CompiledText(text).copied([1]) == {1}
