"""The layout of an optimizer's state. Saved states depend on it, so it must not change."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._core.dtypes import at_least_float32, is_16_bit
from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._engine import checks, row_slots
from jaxopt_ext._engine.options import Options, float_dtype
from jaxopt_ext._rules import rounding
from jaxopt_ext._rules.rule import Rule, Slot

FORMAT = 4


@dataclass(frozen=True, eq=False)
class StateFields:
    """Which fields of `state_type` an optimizer keeps. The others are None."""

    state_type: Any
    rule: Rule
    options: Options
    initial_value: ArrayLike
    has_format: bool  # In `ledger`, where earlier formats kept how far the rows lagged.

    @property
    def rounded_slots(self) -> tuple[str, ...]:
        """Those rounded stochastically. Optax's own dtype arguments round as Optax does."""
        if self.options.stochastic_rounding:
            return tuple(self.rule.slots)
        state_dtype = self.options.state_dtype
        if state_dtype is None or not is_16_bit(state_dtype):
            return ()
        return tuple(name for name, slot in self.rule.slots.items() if slot.dtype is None)

    @property
    def has_noise_key(self) -> bool:
        return bool(self.options.stochastic_rounding or self.rounded_slots)

    def noise_key(self, state: optax.OptState) -> Array:
        """That of the next step. Whether a state has its own must not depend on the parameters."""
        if self.has_noise_key:
            return jnp.asarray(state.noise_key)
        return rounding.advance(_first_key(self.options.seed), jnp.uint32(state.count))

    def init(self, params: optax.Params) -> Any:
        for path, param in jax.tree.leaves_with_path(params):
            checks.check_real(f"params{jax.tree_util.keystr(path)}", param)
        fields: dict[str, Any] = dict.fromkeys(self.state_type._fields)
        fields["count"] = jnp.zeros((), jnp.int32)
        for name, slot in self.rule.slots.items():
            value = self.initial_value if slot.has_initial_value else 0.0
            fields[name] = _fill(params, value, self._dtype(slot), slot)
        if self.has_noise_key:
            fields["noise_key"] = _first_key(self.options.seed)
        if self.has_format:
            fields["ledger"] = jnp.array(FORMAT, jnp.uint8)
        return self.state_type(**fields)

    def check(self, optimizer: str, state: optax.OptState) -> None:
        """Refuses the state of another optimizer, or of this one with other options."""
        checks.check_state_type(optimizer, state, self.state_type)
        kept = dict.fromkeys(self.rule.slots, True)
        kept |= {"count": True, "noise_key": self.has_noise_key}
        kept["ledger"] = self.has_format
        for name, value in state._asdict().items():
            checks.check_field(optimizer, name, value, kept.get(name, False))
        if self.has_format:
            checks.check_format(optimizer, state.ledger)
            checks.check_integers("count", state.count)
        if self.has_noise_key:
            checks.check_integers("noise_key", state.noise_key)
        for name, slot in self.rule.slots.items():
            if self._dtype(slot) is None and name not in self.rounded_slots:
                checks.check_wide(name, getattr(state, name))

    def _dtype(self, slot: Slot) -> jnp.dtype | None:
        if slot.dtype is not None:
            return slot.dtype
        return float_dtype("state_dtype", self.options.state_dtype)


def _first_key(seed: ArrayLike | None) -> Array:
    if seed is None or isinstance(seed, int):
        seed = np.uint32((seed or 0) % 2**32)
    return rounding.scramble(jnp.asarray(seed).astype(jnp.uint32))


def _fill(
    params: optax.Params, value: ArrayLike, dtype: jnp.dtype | None, slot: Slot
) -> chex.ArrayTree:
    def fill(param: Array) -> Array:
        own = at_least_float32(jnp.result_type(param)) if dtype is None else dtype
        shape = slot.shape(np.shape(param))
        if isinstance(param, jax.ShapeDtypeStruct):
            sharding = row_slots.by_rows(param.sharding) if slot.per_row else param.sharding
            return jnp.full_like(jax.ShapeDtypeStruct(shape, own, sharding=sharding), value)
        if _is_sampled.get() and isinstance(param, jax.core.Tracer):
            return jnp.full(shape, value, own)
        return _filled(param, value, own, row_axes(shape) if slot.per_row else None)

    slots = jax.tree.map(fill, params)
    return row_slots.annotated_by_rows(slots) if slot.per_row else slots


_is_sampled = ContextVar("is_sampled", default=False)


@contextlib.contextmanager
def sampled() -> Iterator[None]:
    """Only some rows will be read of a state made inside it, so its slots need no sharding."""
    token = _is_sampled.set(True)
    try:
        yield
    finally:
        _is_sampled.reset(token)


@jax.jit(static_argnums=(2, 3), inline=True)
def _filled(param: Array, value: ArrayLike, dtype: jnp.dtype, kept_axes: int | None) -> Array:
    if kept_axes is not None:
        param = param.max(tuple(range(kept_axes, param.ndim)), keepdims=True, initial=0)
    # Unlike `full_like`, a select keeps the sharding of the parameter under `jit`.
    return jnp.where(True, jnp.asarray(value).astype(dtype), param.astype(dtype))
