"""What a rule may do, on every backend. `ptx/checks.py` does the same in the GPU's machine code."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxopt_ext._kernels.leaf import Leaf
from jaxopt_ext._rules.rule import Rule
from pallas_kernels.operations import TESTED
from tests.compare import assert_allclose, assert_array_equal
from tests.kernels import formulas
from tests.kernels.formulas import Numbers, Reducing, Tabulating, assert_agree, in_numpy, step
from tests.kernels.programs import largest_collective, reasons_for_no_kernel
from tests.kernels.test_lowering import needs_mosaic_gpu

KERNELS = ["native", "mosaic"]
BACKENDS = [*KERNELS, "xla"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def reducing_for(implementation):
    return Reducing(has_flag=implementation != "mosaic")


@pytest.mark.parametrize("implementation", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "listed", "lazy"),
    [
        ((8, 5), True, True),
        ((8, 3, 211), True, False),  # Longer than a tile, and than a warp's chunk.
        slow((8,), True, True),
        slow((8,), False, True),
        slow((70, 32), True, True),
        slow((1001, 300), False, True),  # XLA loops over blocks.
        slow((1001, 300), True, False),
    ],
)
def test_reductions_and_row_slots_match_numpy(implementation, shape, listed, lazy):
    rule = reducing_for(implementation)
    leaf = formulas.leaf_for(rule, shape, listed)
    assert_agree(jax.jit(step(rule, implementation, lazy))(Numbers(), leaf), in_numpy(leaf, lazy))


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_row_slots_of_either_shape_are_updated_in_place(implementation):
    rule, rows = reducing_for(implementation), 2**17
    leaf = formulas.leaf_for(rule, (rows, 2))

    def donating(param, slots):
        return step(rule, implementation)(Numbers(), replace(leaf, param=param, slots=slots))

    compiled = jax.jit(donating, donate_argnums=(0, 1)).lower(leaf.param, leaf.slots).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < rows // 2


@pytest.mark.sweep(5)
@pytest.mark.parametrize("implementation", BACKENDS)
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("lazy", [True, False])
def test_row_slots_stay_on_their_shards(implementation, axis_type, lazy):
    rule = reducing_for(implementation)
    leaf = formulas.leaf_for(rule, (256, 5))
    by_rows = NamedSharding(jax.make_mesh((4,), ("x",), (axis_type,)), PartitionSpec("x"))
    held = jax.device_put((leaf.param, leaf.slots), by_rows)

    def sharded(param, slots, grad):
        own = replace(leaf, grad=grad, param=param, slots=slots)
        return step(rule, implementation, lazy)(Numbers(), own)

    compiled = jax.jit(sharded, donate_argnums=(0, 1)).lower(*held, leaf.grad).compile()
    found = compiled(*held, leaf.grad)
    assert_agree(found, in_numpy(leaf, lazy))
    assert largest_collective(compiled.as_text()) <= leaf.stored_grad.size
    assert all(x.sharding.is_equivalent_to(by_rows, x.ndim) for x in jax.tree.leaves(found))


@dataclass(frozen=True)
class Peak(Rule[None]):
    axis: int

    def group_axes(self, ndim):
        return (self.axis,)

    def __call__(self, h, grad, param, slots, setting):
        return jnp.broadcast_to(setting.group_max(grad), grad.shape), {}


@pytest.mark.sweep(7)
@pytest.mark.parametrize("implementation", BACKENDS)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_maximum_along_any_axis_keeps_nan(implementation, axis):
    grad = -np.random.default_rng(0).random((37, 41, 70), np.float32)
    grad[3, 5, 7], grad[36, 40, 69], grad[:, 1] = np.nan, np.nan, -np.inf
    leaf = Leaf(grad, np.zeros_like(grad), {}, None, grad.shape)
    expected = np.broadcast_to(grad.max(axis, keepdims=True), grad.shape)
    assert_array_equal(step(Peak(axis), implementation)(None, leaf).out, expected, equal_nan=True)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
def test_every_operation_agrees_with_xla(implementation, dtype):
    rule = formulas.for_mosaic(dtype) if implementation == "mosaic" else Tabulating()
    leaf = formulas.table_for(rule, dtype)
    with jax.enable_x64(dtype == np.float64):
        found, expected = (step(rule, x)(None, leaf) for x in (implementation, "xla"))
    formulas.assert_same_table(found, expected)


def test_the_gpu_takes_no_operation_that_the_table_lacks():
    def on_one_element(x, i):
        floats = [operation(x, x) for operation in formulas.ON_FLOATS.values()]
        return floats, [operation(i, i) for operation in formulas.ON_INTEGERS.values()]

    with jax.disable_jit():
        eqns = jax.make_jaxpr(on_one_element)(np.float32(0), np.int32(0)).eqns
    elsewhere = {"group_sum", "group_max", "look_up", "broadcast_in_dim"}
    assert set(TESTED) - elsewhere <= {eqn.primitive.name for eqn in eqns}


@dataclass(frozen=True)
class Function(Rule[None]):
    function: Callable

    def group_axes(self, ndim):
        return (1,)

    def __call__(self, h, grad, param, slots, setting):
        return self.function(grad, setting), {}


ONES = Leaf(np.ones((4, 4), np.float32), np.ones((4, 4), np.float32), {}, None, (4, 4))
REFUSED = {
    "erf": lambda x, _: lax.erf(x),
    "convert_element_type": lambda x, _: x.astype(jnp.int32).astype(x.dtype),
    "add": lambda x, _: x.astype(jnp.bfloat16) + 1,
    "select_n": lambda x, _: lax.select_n((x > 0).astype(jnp.int32), x, -x, x),
    "group_max": lambda x, setting: x * setting.group_max((x > 0).astype(jnp.int32)),
}


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("name", REFUSED)
def test_a_kernel_refuses_an_operation_by_its_name(implementation, name):
    with pytest.raises(ValueError, match=f'"{implementation}".*its formula has {name} on'):
        step(Function(REFUSED[name]), implementation)(None, ONES)


@needs_mosaic_gpu
def test_on_a_gpu_xla_runs_a_formula_that_is_refused():
    reason = reasons_for_no_kernel(step(Function(REFUSED["erf"]), None), None, ONES)
    assert "not mosaic, since its formula has erf" in reason


@pytest.mark.parametrize("implementation", KERNELS)
def test_a_function_with_a_derivative_of_its_own_is_inlined(implementation):
    rule = Function(lambda x, _: jax.nn.relu(x) + jax.nn.relu(-x))
    assert_array_equal(step(rule, implementation)(None, ONES).out, 2 * ONES.param)


def test_the_native_tanh_is_within_a_few_ulp():
    x = np.geomspace(1e-30, 12, 2**16, dtype=np.float32).reshape(64, -1)
    x = np.concatenate([x, np.linspace(-12, 12, x.size, dtype=np.float32).reshape(x.shape)], 1)
    rule = Tabulating(("tanh",))
    slots = formulas.table_for(rule).slots | {"tanh": x}
    found = step(rule, "native")(None, Leaf(x, x, slots, None, x.shape)).slots["tanh"]
    assert_allclose(found, np.tanh(x.astype(float)), rtol=3 * 2**-23)
