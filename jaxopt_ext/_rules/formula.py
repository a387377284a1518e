"""All the arithmetic of a step: a rule, and the casts, clipping and rounding around it.

Backends only move data. Each loads a `Block`, calls the `Formula` on it, and stores the results.
That is why they agree with each other.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.interpreters import partial_eval
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._core.dtypes import at_least_float32, is_16_bit
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._rules import rounding
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots


class Scalars(NamedTuple):
    """The numbers that all leaves share in one step. An option that is off is None."""

    rule: chex.ArrayTree  # The rule's hyperparameters.
    rescale_grad: Array | None = None
    clip_gradient: Array | None = None
    noise_key: Array | None = None
    history: Array | None = None  # The entries that `Setting.look_up` reads.
    longest_gap: Array | None = None  # Stands in for `Job.longest_gap` if `b1` or `b2` is traced.

    @property
    def has_arrays(self) -> bool:
        """Tells whether a hyperparameter is an array, to be broadcast against each leaf."""
        return any(x.shape for x in jax.tree.leaves(self.rule))


def evaluate(given: chex.ArrayTree, count: Array) -> chex.ArrayTree:
    """Turns a tree of numbers and schedules into arrays of at least float32, at step `count`."""
    return jax.tree.map(lambda x: as_float(value_at(x, count)), given, is_leaf=callable)


def value_at(value: optax.ScalarOrSchedule, count: Array) -> chex.Numeric:
    return value(count) if callable(value) else value


def as_float(x: ArrayLike) -> Array:
    x = jnp.asarray(float(x) if isinstance(x, int) else x)
    return x if x.dtype == at_least_float32(x.dtype) else x.astype(jnp.float32)


def as_fraction(x: chex.Numeric) -> chex.Numeric:
    """Widens a decay such as `b1`. A Python float stays one, so that `1 - x` is rounded once."""
    if x is None or isinstance(x, float):
        return x
    # `optax.inject_hyperparams` casts every number to the parameters' dtype, which in 16 bits may
    # round 0.999 up to 1. So a 1 is taken for a number just below it.
    if has_16_bits(x):
        return jnp.minimum(as_float(x), 1 - float(jnp.finfo(x.dtype).epsneg) / 4)
    return as_float(x)


def has_16_bits(value: object) -> bool:
    return hasattr(value, "dtype") and is_16_bit(value.dtype)


class FlatIndex(NamedTuple):
    """Flat indices in the whole leaf, modulo 2**32, so that every backend draws the same noise."""

    row: Array  # The index of each row's first element, shaped like a row slot.
    element: Array


class Block(NamedTuple):
    """Any part of a leaf that holds whole groups (see `Setting`). Kernels may pad it with zeros."""

    grad: Array
    param: Array | None
    slots: Slots
    position: FlatIndex | None  # Only stochastic rounding needs it.


@dataclass(frozen=True)
class Formula:
    rule: Rule
    applies: bool  # Whether the output is the new parameter, and not the update.
    rounds_param: bool = False  # Whether a 16-bit parameter is rounded stochastically.
    rounded_slots: tuple[
        str, ...
    ] = ()  # The slots that are rounded likewise, if they have 16 bits.

    @property
    def rounds(self) -> bool:
        return self.rounds_param or bool(self.rounded_slots)

    def output_dtype(self, grad: DTypeLike, param: DTypeLike | None) -> jnp.dtype:
        if param is None:
            return jnp.dtype(grad)
        return jnp.dtype(param) if self.applies else jnp.result_type(grad, param)

    def reads_param(self, scalars: Scalars) -> bool:
        return self.applies or self.rounds_param or dependence(self.rule, scalars.rule).reads_param

    def __call__(
        self, scalars: Scalars, block: Block, setting: Setting, dtype: DTypeLike
    ) -> tuple[Array, Slots]:
        """Returns the output in `dtype`, and all the slots in the dtypes that they came in."""
        wide = at_least_float32(*(x.dtype for x in (block.grad, block.param) if x is not None))

        def widen(x: Array) -> Array:
            return x.astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else x

        scalars, grad, slots = jax.tree.map(widen, (scalars, block.grad, block.slots))
        param = jnp.zeros_like(grad) if block.param is None else widen(block.param)
        look_up = setting.look_up
        setting = setting._replace(look_up=lambda index: widen(look_up(index)))
        if scalars.rescale_grad is not None:
            grad = grad * scalars.rescale_grad
        if scalars.clip_gradient is not None:
            grad = jnp.minimum(jnp.maximum(grad, -scalars.clip_gradient), scalars.clip_gradient)

        out, changed = self.rule(scalars.rule, grad, param, slots, setting)

        if self.rounds_param and block.param is not None and is_16_bit(block.param.dtype):
            noise = _noise(scalars, block, stream=0, per_row=False)
            rounded = rounding.round_stochastically(param + out, block.param.dtype, noise)
            # Adding this update to the weight gives `rounded` exactly, even in 16 bits, unless the
            # update is larger than half of the weight.
            out = rounded if self.applies else rounded - param
        elif self.applies:
            out = param + out
        return out.astype(dtype), block.slots | self._as_stored(scalars, block, changed)

    def _as_stored(self, scalars: Scalars, block: Block, changed: Slots) -> Slots:
        stored = {}
        for stream, (name, x) in enumerate(sorted(changed.items()), 1):
            slot, old = self.rule.slots[name], block.slots[name]
            if old.dtype == jnp.float16 and slot.holds_squares:
                x = rounding.keep_in_float16_range(x)
            if name in self.rounded_slots and is_16_bit(old.dtype):
                noise = _noise(scalars, block, stream, slot.per_row)
                x = rounding.round_stochastically(x, old.dtype, noise)
            stored[name] = jnp.broadcast_to(x.astype(old.dtype), old.shape)
        return stored


def _noise(scalars: Scalars, block: Block, stream: int, per_row: bool) -> Array:
    """Returns random bits for each element. The parameter and each slot have their own `stream`."""
    assert scalars.noise_key is not None and block.position is not None
    key = rounding.scramble(rounding.advance(scalars.noise_key, stream))
    index = block.position.row if per_row else block.position.element
    return rounding.scramble(index ^ key)


class Dependence(NamedTuple):
    reads_param: bool
    mixes_slots: bool  # Whether a slot's new value depends on another slot of the table's shape.


def dependence(rule: Rule, h: chex.ArrayTree) -> Dependence:
    """Finds what a rule reads by tracing it, so that no rule can declare that wrongly."""
    scalars, structure = jax.tree.flatten(h)
    return _traced_dependence(rule, structure, tuple(x.dtype for x in scalars))


@functools.cache
def _traced_dependence(
    rule: Rule, structure: PyTreeDef, dtypes: tuple[jnp.dtype, ...]
) -> Dependence:
    h = structure.unflatten([jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])
    number = jax.ShapeDtypeStruct((), jnp.float32)
    names = sorted(rule.slots)
    setting = Setting(jnp.asarray, jnp.asarray, 1, lambda index: index.astype(jnp.float32))

    # Input 0 is the parameter and output 0 the update. Each slot has the same number on both sides.
    def step(param: Array, slots: Slots, grad: Array, h: chex.ArrayTree) -> list[Array]:
        update, changed = rule(h, grad, param, slots, setting)
        return [update, *((slots | changed)[name] for name in names)]

    def one_element(slot: Slot) -> jax.ShapeDtypeStruct:
        is_float = slot.dtype is None or jnp.issubdtype(slot.dtype, jnp.floating)
        return number if is_float else jax.ShapeDtypeStruct((), slot.dtype)

    slots = {name: one_element(rule.slots[name]) for name in names}
    jaxpr = jax.make_jaxpr(step)(number, slots, number, h).jaxpr
    numbers = range(len(jaxpr.outvars))

    def inputs_of(output: int) -> set[int]:
        _, used = partial_eval.dce_jaxpr(jaxpr, [i == output for i in numbers])
        return {i for i in numbers if used[i]}

    inputs = [inputs_of(output) for output in numbers]
    large_slots = {i for i, name in enumerate(names, 1) if name not in rule.row_slots}
    return Dependence(
        reads_param=any(0 in own for own in inputs),
        mixes_slots=any((inputs[i] & large_slots) - {i} for i in numbers[1:]),
    )
