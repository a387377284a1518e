"""A rule with all that surrounds it: casts, rescaling, clipping, applying and rounding."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._core.dtypes import at_least_float32, is_16_bit
from jaxopt_ext._rules import rounding
from jaxopt_ext._rules.dependence import dependence
from jaxopt_ext._rules.rule import Rule, Setting, Slots


class Scalars(NamedTuple):
    """The numbers of one step. An option that is off is None."""

    rule: Any  # The rule's own tuple.
    rescale_grad: Array | None = None
    clip_gradient: Array | None = None
    noise_key: Array | None = None
    history: Array | None = None  # The entries that the rule looks up: the only array for kernels.
    longest_gap: Array | None = None  # As in `Job`, if it is traced. Backends are not given it.

    @property
    def has_arrays(self) -> bool:
        """Whether a hyperparameter is an array, to be broadcast against each leaf."""
        return any(x.shape for x in jax.tree.leaves(self.rule))


class FlatIndex(NamedTuple):
    """Flat indices in the whole leaf, modulo 2**32, so that every backend draws the same noise."""

    row: Array  # Of each row's first element, shaped like a row slot.
    element: Array


class Block(NamedTuple):
    """Any part of a leaf that holds whole groups. Kernels may pad it with zeros."""

    grad: Array
    param: Array | None
    slots: Slots
    position: FlatIndex | None  # Only stochastic rounding needs it.


@dataclass(frozen=True)
class Formula:
    """All the arithmetic of a step. Every backend calls it, and only moves the data."""

    rule: Rule
    applies: bool  # Gives the new parameter, not the update.
    rounds_param: bool = False  # Stochastically, as for the next field.
    rounded_slots: tuple[str, ...] = ()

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
        """The output in `dtype`, and the new slots."""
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
            # The difference is exact in 16 bits too, unless it is over half of the weight.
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
    assert scalars.noise_key is not None and block.position is not None
    key = rounding.scramble(rounding.advance(scalars.noise_key, stream))
    index = block.position.row if per_row else block.position.element
    return rounding.scramble(index ^ key)
