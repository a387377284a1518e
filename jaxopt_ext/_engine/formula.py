"""A rule with all that surrounds it: casts, rescaling, clipping, applying and rounding."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._engine import rounding
from jaxopt_ext._engine.rule import Hyperparameters, Rule, Slots
from jaxopt_ext._rows import at_least_float32

Scalars = dict[str, Array]


class Block(NamedTuple):
    """Any part of a leaf that holds whole groups. Kernels may pad it with zeros.

    `row_start + offset` is each element's flat index in the whole leaf, modulo 2**32, so that
    rounding draws the same noise on every path. `row_start` is shaped like a row slot.
    """

    grad: Array
    param: Array | None
    slots: Slots
    row_start: Array | int
    offset: Array | int
    group_sum: Callable[[Array], Array]


@dataclass(frozen=True)
class Formula:
    """All the arithmetic of a step. Every implementation calls it, and only moves the data."""

    rule: Rule
    applies: bool  # Gives the new parameter, not the update.
    rounds_param: bool = False  # Stochastically, as for the next field.
    rounded_slots: tuple[str, ...] = ()

    def output_dtype(self, grad: DTypeLike, param: DTypeLike | None) -> jnp.dtype:
        if param is None:
            return jnp.dtype(grad)
        if self.applies:
            return jnp.dtype(param)
        return at_least_float32(grad, param) if self.rounds_param else jnp.result_type(grad, param)

    def reads_param(self, options: Collection[str]) -> bool:
        return self.applies or self.rounds_param or self.rule.reads_param(options)

    def is_linear(self, options: Collection[str]) -> bool:
        exact = not self.rounds_param and "clip_gradient" not in options
        return exact and self.rule.is_linear(options)

    def __call__(
        self,
        scalars: Scalars,
        block: Block,
        *,
        shape: tuple[int, ...],
        lazy: bool,
        dtype: DTypeLike,
    ) -> tuple[Array, Slots]:
        """The output in `dtype` and the new slots, for a block of a leaf of `shape`."""
        given = [x.dtype for x in (block.grad, block.param) if x is not None]
        wide = at_least_float32(*given)
        widen = lambda x: x.astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else x
        h = Hyperparameters(
            **{name: widen(x) for name, x in scalars.items()},
            group_sum=block.group_sum,
            group_size=math.prod(shape[axis] for axis in self.rule.group_axes(len(shape))),
            lazy=lazy,
        )
        grad = widen(block.grad)
        param = jnp.zeros_like(grad) if block.param is None else widen(block.param)
        if "rescale_grad" in h:
            grad = grad * h.rescale_grad
        if "clip_gradient" in h:
            grad = jnp.minimum(jnp.maximum(grad, -h.clip_gradient), h.clip_gradient)

        out, changed = self.rule(h, grad, param, {k: widen(x) for k, x in block.slots.items()})

        def round_to(dtype: DTypeLike, x: Array, stream: int, per_row: bool = False) -> Array:
            index = block.row_start if per_row else block.row_start + block.offset
            key = rounding.scramble(rounding.advance(h.noise_key, stream))
            return rounding.round_stochastically(x, dtype, rounding.scramble(index ^ key))

        if self.rounds_param and block.param is not None and rounding.is_16_bit(block.param.dtype):
            rounded = round_to(block.param.dtype, param + out, 0)
            out = rounded if self.applies else rounded - param
        elif self.applies:
            out = param + out

        slots = dict(block.slots)
        for stream, (name, x) in enumerate(sorted(changed.items()), 1):
            stored = slots[name].dtype
            if stored == jnp.float16 and name in self.rule.square_slots:
                x = rounding.keep_in_float16_range(x)
            if name in self.rounded_slots and rounding.is_16_bit(stored):
                x = round_to(stored, x, stream, name in self.rule.row_slots)
            slots[name] = jnp.broadcast_to(x.astype(stored), slots[name].shape)
        return out.astype(dtype), slots
