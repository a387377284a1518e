"""Small inputs that have broken other libraries, with results worked out on paper."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.compare import assert_allclose, assert_array_equal, assert_close, assert_same_bits
from tests.training import MODES, normal, run, train

ONES = np.ones((8, 1), np.float32)


def steps(tx, ids, values, table=ONES):
    """The table and the state after one step for each list of ids, the same by both routes."""
    values = np.float32(values).reshape(*np.shape(ids), -1)
    both = lambda *rows: [train(tx, table, jx.RowSparse(*rows, len(table)), m) for m in MODES]
    by_update, by_step = run(both, np.int32(ids), values)
    assert_close(by_update, by_step)
    assert_array_equal(by_update[0] == 0, by_step[0] == 0)
    return by_step


def test_repeats_take_one_step_on_their_sum():
    table, state = steps(jx.adagrad(0.1, 0.0), [[2, 2]], [1, 2])
    assert (table[2, 0], state.sum_of_squares[2, 0]) == pytest.approx((0.9, 9))


def test_repeats_are_summed_before_clipping():
    assert steps(jx.sgd(1.0, clip_gradient=4), [[1, 1]], [3, 3])[0][1] == -3


def test_padding_and_ids_beyond_the_table_move_no_row():
    table, _ = steps(jx.sgd(0.1), [[-1, 8, 2**31 - 1, 3]], [np.nan, 1, 1, 1])
    assert table[:, 0] == pytest.approx([1, 1, 1, 0.9, 1, 1, 1, 1])


def test_a_listed_zero_decays_the_moments_and_an_absent_row_does_not():
    _, state = steps(jx.adam(0.1, catch_up=False), [[1, 2], [1, -1]], [1, 1, 0, 0])
    assert state.mu[1:3, 0] == pytest.approx([0.09, 0.1])


def test_decay_reaches_a_row_only_when_listed_unless_it_catches_up():
    ids = [[-1]] * 9 + [[0]]
    for catch_up, expected in [(False, 0.99), (True, 0.904382)]:
        table, _ = steps(jx.sgd(0.1, weight_decay=0.1, catch_up=catch_up), ids, [0] * 10)
        assert table[0, 0] == pytest.approx(expected, abs=1e-6)


def test_an_unused_row_keeps_moving_on_its_momentum():
    """Each idle step moves it half as far as the last."""
    for gap, expected in [(0, 0.9), (2, 0.9 - 0.05 - 0.025), (30, 0.8)]:
        table, _ = steps(jx.sgd(0.1, 0.5, catch_up=True), [[0]] + [[-1]] * gap, [1] + [0] * gap)
        assert table[0, 0] == pytest.approx(expected, abs=3e-7)


def dense(tx, param, grads):
    return train(tx, np.float32(param), np.float32(grads), "update")


@pytest.mark.parametrize("make", [jx.ftrl, jx.group_ftrl])
@pytest.mark.parametrize("warm_start", [False, True])
def test_ftrl_survives_a_rate_of_zero_and_an_empty_accumulator(make, warm_start):
    tx = make(optax.linear_schedule(0, 0.1, 1), beta=0, warm_start=warm_start)
    start = np.float32([0.5, -0.5])
    grads = [[[1, -1]], [[1, -1], [0, 0]], [[1, -1], [0, 0], [1, -1]]]
    paused, flat, learnt = run(lambda: [dense(tx, start, g) for g in grads])
    for param, state in (paused, flat):
        assert_same_bits(param, start)
        assert not state.sum_of_squares.any() and not state.linear.any()
    assert paused[1].count == 1
    assert learnt[0] == pytest.approx([0.4, -0.4])


def test_textbook_ftrl_forgets_the_initial_weight_and_warm_start_keeps_it():
    tx = lambda warm: jx.ftrl(0.1, 0, initial_accumulator_value=0.1, warm_start=warm)
    found = run(lambda: [dense(tx(warm), 1, [0.01])[0] for warm in (False, True)])
    assert found == pytest.approx([-0.002661, 0.996839], abs=1e-6)


def test_warm_start_does_not_scale_the_weights_with_the_rate():
    tx = jx.ftrl(optax.linear_schedule(0.001, 0.1, 9), warm_start=True)
    assert run(lambda: dense(tx, 1, np.zeros(10)))[0] == 1


def test_ftrl_does_not_double_l2():
    assert run(lambda: dense(jx.ftrl(1, 0, l2=1), 0, [1]))[0] == -0.5


@pytest.mark.parametrize(("l1", "expected"), [(0.5**0.5, -0.8), (4, 0)])
def test_group_ftrl_shrinks_a_row_as_a_whole(l1, expected):
    table, state = steps(jx.group_ftrl(1, 0, l1), [[0, 1]], [3, 4, 0, 0], np.zeros((2, 2), "f"))
    assert_allclose(table, [[expected] * 2, [0, 0]], rtol=1e-6)
    assert np.isfinite(state.linear).all()


def test_pruned_weights_are_exact_zeros_after_apply_updates():
    txs = [make(0.1, l1=99, warm_start=True) for make in (jx.ftrl, jx.group_ftrl)]
    table = normal(0, 5, 4)
    assert not np.any(run(lambda: [dense(tx, table, normal(1, 1, 5, 4))[0] for tx in txs]))


@pytest.mark.parametrize("make", [jx.ftrl, jx.group_ftrl])
def test_warm_start_is_the_textbook_form_from_zero_weights(make):
    grads = normal(0, 8, 6, 3)
    tx = lambda warm: make(0.5, 1.0, 3.2, 0.1, warm_start=warm)
    warm, textbook = run(lambda: [dense(tx(w), np.zeros((6, 3)), grads)[0] for w in (True, False)])
    assert 0 < np.count_nonzero(textbook) < textbook.size
    assert_close(warm, textbook)


def test_warm_start_without_penalties_is_adagrad_under_any_schedule():
    rate = lambda count: 0.1 * (1.5 + jnp.sin(count))
    txs = jx.ftrl(rate, 0, warm_start=True), optax.adagrad(rate, 0.0, 0.0)
    assert_close(*run(lambda: [dense(tx, normal(0, 5), normal(1, 8, 5))[0] for tx in txs]))
