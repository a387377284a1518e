"""The native backend against XLA, and its own arithmetic against NumPy."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._engine.options import Options
from jaxopt_ext._kernels.cpu import layout
from jaxopt_ext._rules.rule import Rule
from tests.compare import assert_allclose, assert_array_equal, assert_same_bits
from tests.kernels import edges
from tests.native import bags, cases
from tests.native.cases import ROW_SHAPES, check, random_leaves, two_steps
from tests.native.common import native_sorts
from tests.native.sorts import check_sort
from tests.training import EVERY, MODES, run


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", edges.EDGES)
def test_the_kernel_agrees_with_xla_on_edge_cases(name):
    edges.assert_agree(*(edges.train(edges.EDGES[name], x) for x in ("native", "xla")))


@pytest.mark.sweep(5)
@pytest.mark.parametrize(("seed", "name"), [*enumerate(EVERY)])
def test_every_optimizer_at_half_of_the_widths_with_nan_and_infinity(seed, name):
    make = partial(EVERY[name], lazy=seed % 3 > 0, clip_gradient=0.75 if seed % 4 == 0 else None)
    # The one group of a vector runs across its rows.
    rows = ROW_SHAPES[1 if name == "group_ftrl" else seed // 2 % 2 :: 2]
    check(make, random_leaves(seed, special=True, row_shapes=rows), MODES[seed % 2], equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_groups_along_any_axis(axis):
    rows = [(3, 5), (2, 16), (40, 33), (600, 3), (3, 272), (1, 1)]
    make = partial(jx.group_ftrl, 0.5, l1=0.2, axis=axis, lazy=axis > 0)
    check(make, random_leaves(axis, row_shapes=rows))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "mode"), [(jnp.bfloat16, "update"), (jnp.float16, "step")])
def test_16_bits_are_rounded_with_the_noise_of_xla(dtype, mode):
    # Exact arithmetic, so that any difference is one of noise.
    make = partial(jx.sgd, 2**-9, 0.5, stochastic_rounding=True, state_dtype=dtype, seed=5)
    check(
        make, random_leaves(0, dtype, True, ROW_SHAPES[::2]), mode, rtol=0, atol=0, equal_nan=True
    )


def test_a_16_bit_row_slot_is_rounded_with_the_noise_of_xla():
    make = partial(jx.rowwise_adagrad, 0.0, state_dtype=jnp.bfloat16)
    check(make, random_leaves(0, row_shapes=[(), (16,), (2, 16), (1024,)]), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw_catch_up", "group_ftrl"])
def test_float64_keeps_its_precision(name):
    with jax.enable_x64():
        leaves = random_leaves(0, np.float64, row_shapes=ROW_SHAPES[::3])
        check(EVERY[name], leaves, rtol=1e-11, atol=1e-12)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("name", "mode", "rows"),
    [
        ("rowwise_adagrad", "step", [(1,), (100,), (2050,)]),
        ("adamw_catch_up", "step", [(3,), (2, 16), (64,)]),
        ("group_ftrl", "update", [(3, 5), (17,), (2, 16)]),
    ],
)
def test_a_width_that_is_compiled_in_changes_no_bit(name, mode, rows, monkeypatch):
    leaves = random_leaves(1, row_shapes=rows)
    leaves = [(param / 3, ids, values / 7) for param, ids, values in leaves]  # Sums now round.

    def trained(threshold):
        monkeypatch.setattr(layout, "_ROWS_WORTH_COMPILING", threshold)
        monkeypatch.setattr(layout, "_ELEMENTS_WORTH_COMPILING", threshold)
        return two_steps(EVERY[name](implementation="native"), leaves, mode)

    assert_same_bits(trained(0), trained(2**31))


@pytest.mark.parametrize(
    ("count", "num_rows"),
    [(1, 1), (17, 2), (300, 2**31 - 1), (5000, 2048), (140_000, 3), (270_001, 10**6)],
)
@pytest.mark.parametrize("in_order", [False, True])
def test_ids_are_sorted_as_in_numpy(count, num_rows, in_order):
    check_sort(count, num_rows, in_order)


@pytest.mark.parametrize("pool", [lambda x: x, lambda x: x.sum(1)], ids=["ids", "bags"])
def test_the_norm_of_a_gradient_and_the_step_share_one_sort(pool):
    tx = optax.chain(optax.clip_by_global_norm(1.0), jx.rowwise_adagrad(0.1))
    table = jax.ShapeDtypeStruct((100_000, 16), jnp.float32)

    def step(table, state, ids):
        grad = jax.grad(lambda table: jnp.sin(pool(table[ids])).sum())(table)
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    step = jx.jit(step, donate_argnums=(0, 1))
    lowered = step.lower(table, jax.eval_shape(tx.init, table), np.zeros((64, 8), np.int32))
    assert native_sorts(lowered) == 1


def test_work_for_many_threads():
    cases.check_many_chunks()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_bags_are_summed_as_in_numpy_whatever_their_ids_hold(dtype):
    bags.check_bags(dtype)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_16_bit_value_is_read_and_every_boundary_is_rounded_as_in_numpy(dtype):
    tx = jx.sgd(1.0, stochastic_rounding=False, implementation="native")
    add = lambda param, x: run(lambda p, x: jx.step(tx, -x, tx.init(p), p)[0], param, x)
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        halfway = exact[:-1] / 2 + exact[1:] / 2
        near = [exact, halfway, np.nextafter(halfway, 0), np.nextafter(halfway, np.inf * halfway)]
        wide = np.concatenate([*near, np.float32([65519.99, 65520, 1e5, 3.4e38])])
        wide = wide[~(abs(wide) < np.finfo(np.float32).tiny)]  # XLA flushes these to zero.
        rounded = wide.astype(dtype).astype(np.float32)
        normal = ~(abs(exact) < np.finfo(np.float32).tiny)
    found = add(np.zeros(wide.size, dtype), wide).astype(np.float32)
    assert_array_equal(found, rounded, equal_nan=True)
    unchanged = add(every[normal], np.zeros(normal.sum(), np.float32))
    assert_array_equal(unchanged.astype(np.float32), exact[normal], equal_nan=True)


class State(NamedTuple):
    count: jax.Array


@dataclass(frozen=True)
class Function(Rule):
    """A new rule, which states nothing but its update."""

    of_grad_and_param: object

    def __call__(self, h, grad, param, slots, setting):
        return self.of_grad_and_param(grad, param), {}


def update_by(function, implementation, grad, param=None):
    options = Options(implementation=implementation)
    tx = Optimizer("new", Function(function), State, lambda count: (), options).transformation()
    return run(lambda grad, param: tx.update(grad, tx.init(grad), param)[0], grad, param)


def test_the_exponential_is_within_two_units_in_the_last_place():
    x = np.linspace(-87, 88.7, 200_001, dtype=np.float32)
    exp = partial(update_by, lambda grad, param: jnp.exp(grad), "native")
    assert_allclose(exp(x), np.exp(x.astype(float)), rtol=2 * 2**-23)
    special = np.float32([0, -200, -1e30, -np.inf, 89, 1e30, np.inf, np.nan])
    assert_array_equal(exp(special), [1, 0, 0, 0, np.inf, np.inf, np.inf, np.nan], equal_nan=True)


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_a_rule_that_reads_the_parameter_gets_it_without_saying_so(implementation):
    grad, param = np.float32([1, 2]), np.float32([3, 5])
    assert_same_bits(update_by(jnp.multiply, implementation, grad, param), grad * param)
    with pytest.raises(ValueError, match="params is None"):
        update_by(jnp.multiply, implementation, grad)


def test_a_formula_that_cannot_be_printed_runs_on_xla():
    squash, grad = lambda grad, param: jnp.arctan(grad), jx.RowSparse([1], [0.5], 3)
    options = Options()
    tx = Optimizer("new", Function(squash), State, lambda count: (), options).transformation()
    table = np.zeros(3, np.float32)
    assert_allclose(jx.step(tx, grad, tx.init(table), table)[0], [0, np.arctan(0.5), 0], 1e-6)
    with pytest.raises(ValueError, match=r'implementation="native".*its formula has atan'):
        update_by(squash, "native", table)
