"""Rules with all that one traced from Optax may do, and steps of them on any backend."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Rule, Slot
from tests.compare import assert_allclose, assert_array_equal

MOST = np.iinfo(np.int32).max


class Numbers(NamedTuple):
    eps: np.float32 = np.float32(0.5)
    stride: np.int32 = np.int32(-3)
    flips: np.bool_ = np.bool_(True)


def reduced(xp, h, grad, slots, total, greatest):
    """Reductions in three stages, of terms that padding would spoil. `xp` is NumPy or JAX's."""
    count = xp.where(slots["count"] < MOST, slots["count"] + 1, MOST)
    least = -greatest(-xp.abs(grad) - 1)
    squares = total((grad + h.eps) ** 2 / least)
    peak = greatest(grad - squares) + total(slots["peak"]) + greatest(-least) + total(h.eps)
    # All the bits of the row's integer reach the elements.
    is_odd = (xp.where(grad > 0, count, count * h.stride) & 1) == 1
    new = {"count": count, "peak": peak, "average": slots["average"] / 2 + grad / squares}
    if "flag" in slots:
        new["flag"] = slots["flag"] ^ h.flips
        is_odd ^= slots["flag"]
    return xp.where(is_odd & h.flips, grad, -grad) / least, new


@dataclass(frozen=True)
class Reducing(Rule[Numbers]):
    has_flag: bool = False

    @property
    def slots(self):
        count = Slot(per_row=True, dtype=jnp.dtype(jnp.int32))
        flag = {"flag": Slot(per_row=True, dtype=jnp.dtype(bool))} if self.has_flag else {}
        return {"average": Slot(), "count": count, "peak": Slot(per_row=True)} | flag

    def group_axes(self, ndim):
        return tuple(range(1, ndim))

    def __call__(self, h, grad, param, slots, setting):
        return reduced(jnp, h, grad, slots, setting.group_sum, setting.group_max)


def step(rule, implementation, lazy=True):
    """Of the rule's scalars and a leaf."""
    job = Job(Formula(rule, applies=True), lazy, implementation)
    return lambda h, leaf: primitive.step(job, Scalars(h), [leaf])[0]


def leaf_for(rule, shape, listed=True):
    """Of NumPy arrays. `peak` keeps the axes of a row, and the other row slots do not."""
    rng = np.random.default_rng(0)
    ids = np.array([5, 0, -1, 5, 2, shape[0] - 1], np.int32)
    grad = rng.standard_normal((ids.size if listed else shape[0], *shape[1:]), np.float32)
    grad.reshape(len(grad), -1)[4, -1] = np.nan
    count = rng.integers(2**30, MOST, shape[0], np.int32)
    count[[0, 5]] = MOST, -1
    slots = {
        "average": rng.standard_normal(shape, np.float32),
        "count": count,
        "peak": rng.standard_normal((shape[0], *[1] * len(shape[1:])), np.float32),
    }
    if rule.has_flag:
        slots["flag"] = rng.random(shape[0]) < 0.5
    given = WeightedRows(ids, grad) if listed else grad
    return Leaf(given, rng.standard_normal(shape, np.float32), slots, None, shape)


def in_numpy(leaf, lazy=True):
    """The step of `Reducing`."""
    grad, visited = leaf.grad, np.arange(leaf.shape[0])
    if leaf.ids is not None:
        grad, is_real = np.zeros(leaf.shape, np.float32), leaf.ids >= 0
        np.add.at(grad, leaf.ids[is_real], leaf.stored_grad[is_real])
        visited = np.unique(leaf.ids[is_real]) if lazy else visited
    grad = grad.reshape(len(grad), -1)

    def over_rows(reduce):
        return lambda x: reduce(np.broadcast_to(x, grad.shape), axis=1, keepdims=True)

    def changed(old, new):
        result = old.copy()
        result[visited] = new.reshape(old.shape)[visited]
        return result

    slots = {name: x.reshape(len(x), -1) for name, x in leaf.slots.items()}
    update, new = reduced(np, Numbers(), grad, slots, over_rows(np.sum), over_rows(np.max))
    param = changed(leaf.param, leaf.param + update.reshape(leaf.shape))
    return Result(param, None, jax.tree.map(changed, leaf.slots, new))


def assert_agree(found, expected):
    def check(x, y):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if jnp.issubdtype(y.dtype, jnp.floating):
            assert_allclose(x, y, rtol=1e-4, atol=1e-4, equal_nan=True)  # `leaf_for` holds a NaN.
        else:
            assert_array_equal(x, y)

    jax.tree.map(check, found, expected)


def _bits(x):
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)


# Of two floats of an element.
ON_FLOATS = {
    **{
        name: lambda x, y, name=name: getattr(lax, name)(x)
        for name in (
            *("abs", "neg", "sign", "square", "sqrt", "rsqrt", "floor", "ceil", "stop_gradient"),
            *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos"),
            *("sinh", "cosh", "acosh", "atanh", "is_finite"),
        )
    },
    **{
        name: getattr(lax, name)
        for name in ("add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{f"x**{n}": lambda x, y, n=n: lax.integer_pow_p.bind(x, y=n) for n in (-3, -1, 0, 1, 2, 7)},
    "pow": lax.pow,
    "2**x": lambda x, y: 2.0**x,
    "scalars": lambda x, y: x * lax.pow(lax.log1p(lax.sign(np.float32(3))), np.float32(-2)),
    "bits": lambda x, y: lax.bitcast_convert_type(_bits(x) & np.uint32(2**31 - 1), jnp.float32),
    "copy": lambda x, y: jnp.copy(x),
    "relu": lambda x, y: jnp.maximum(x, 0),
    "clamp": lambda x, y: lax.clamp(y, x, jnp.full_like(x, 2)),
    "select": lambda x, y: jnp.where(((x < y) | ~(x > 0)) ^ ((y > 1) & (x < 3)), x, y),
    "flags": lambda x, y: jnp.where(x > y, x > 1, (x < 0) == (y < 0)) != (y > 2),
    "to bool": lambda x, y: x.astype(bool),
    "to float16": lambda x, y: x.astype(jnp.float16),
    "to bfloat16": lambda x, y: lax.min(x, y).astype(jnp.bfloat16),
}
# Of two integers of a row.
ON_INTEGERS = {
    **{f"int {name}": ON_FLOATS[name] for name in ("add", "sub", "mul", "max", "min", "clamp")},
    **{f"int {name}": ON_FLOATS[name] for name in ("abs", "neg", "sign", "square", "to bool")},
    **{f"int {name}": ON_FLOATS[name] for name in ("eq", "ne", "lt", "le", "gt", "ge", "select")},
    "int x**7": ON_FLOATS["x**7"],
    "int bits": lambda i, j: (i & j) ^ (i | 5) ^ ~j,
    "int decay": lambda i, j: lax.pow(np.float32(-0.9), i.astype(jnp.float32)) < -0.5,
    "int from bool": lambda i, j: (i > 0).astype(i.dtype) - (j > 0).astype(i.dtype),
    "int to float": lambda i, j: i.astype(jnp.float32) > j.astype(jnp.uint32).astype(jnp.float32),
    "int shift": lambda i, j: i.astype(jnp.uint32) >> j.astype(jnp.uint32),
    "int increment": lambda i, j: jnp.where(i < MOST, i + 1, MOST),
}
ON_INTEGERS |= {
    f"u{name}": lambda i, j, name=name: ON_INTEGERS[name](jnp.uint32(i), jnp.uint32(j))
    for name in ON_INTEGERS
    if name not in ("int abs", "int neg", "int sign")
}
# For these even the sign of a zero must agree.
EXACT = ("abs", "neg", "sign", "floor", "ceil", "max", "min", "relu", "clamp", "tanh", "logistic")


@dataclass(frozen=True)
class Tabulating(Rule[None]):
    """Each operation has a slot for its results."""

    names: tuple[str, ...] = (*ON_FLOATS, *ON_INTEGERS)

    @property
    def slots(self):
        whole = Slot(per_row=True, dtype=jnp.dtype(jnp.int32))
        return {x: Slot() if x in ON_FLOATS else whole for x in (*self.names, "i", "j")}

    def __call__(self, h, grad, param, slots, setting):
        def result(name):
            if name in ON_FLOATS:
                return ON_FLOATS[name](grad, param)
            return ON_INTEGERS[name](slots["i"], slots["j"])

        return grad, {name: result(name) for name in self.names}


def for_mosaic(dtype):
    lacking = ("sin", "cos", "pow", "2**x") if dtype == np.float64 else ()
    return Tabulating(tuple(name for name in Tabulating().names if name not in lacking))


def table_for(rule, dtype=np.float32):
    """A leaf with each pair of some awkward numbers, and many ordinary ones."""
    rng = np.random.default_rng(0)
    sizes = np.array([0, 1e-10, 1e-4, 0.5, 1, 2, 3, 20, 200, np.inf])
    floats = np.concatenate([sizes, -sizes, [np.nan], 3 * rng.standard_normal(43)]).astype(dtype)
    grad, param = np.meshgrid(floats, floats)
    i, j = np.meshgrid(*[np.int32([0, 1, -1, 7, -50_000, 2**24 + 1, MOST, -MOST - 1])] * 2)
    slots = {
        name: np.zeros(i.size, np.int32) if slot.per_row else np.zeros_like(grad)
        for name, slot in rule.slots.items()
    }
    return Leaf(grad, param, slots | {"i": i.ravel(), "j": j.ravel()}, None, grad.shape)


def assert_same_table(found, expected):
    for name, y in expected.slots.items():
        x, y = np.asarray(found.slots[name]), np.asarray(y)
        if name not in ON_FLOATS:
            assert_array_equal(x, y, name)
            continue
        limits = np.finfo(y.dtype)
        # XLA's sinh and cosh go through the exponential of a rounded sum.
        ulps = 32 if name in ("sinh", "cosh", "exp2") else 6
        assert_allclose(x, y, ulps * limits.eps, limits.tiny, equal_nan=True, err_msg=name)
        if name in EXACT:
            assert_array_equal(np.signbit(x[y == 0]), np.signbit(y[y == 0]), name)
