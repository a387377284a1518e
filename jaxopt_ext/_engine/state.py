"""The layout of an optimizer's state. Saved states depend on it, so it must not change."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._engine import catch_up, checks, rounding
from jaxopt_ext._engine.options import Options, float_dtype
from jaxopt_ext._engine.rule import Rule
from jaxopt_ext._rows import at_least_float32


class Slot(NamedTuple):
    """A field of the state that is a tree like the parameters."""

    initial: Any = 0.0
    dtype: Any = None  # Overrules `state_dtype`.


@dataclass(frozen=True, eq=False)
class Layout:
    """Which fields of `state_type` an optimizer keeps. The others are None."""

    state_type: Any
    slots: dict[str, Slot]
    rule: Rule
    options: Options
    decays: bool

    @property
    def rounded_slots(self) -> tuple[str, ...]:
        """Those rounded stochastically. Optax's own dtype arguments round as Optax does."""
        options = self.options
        narrow = options.state_dtype is not None and rounding.is_16_bit(options.state_dtype)
        rounded = lambda slot: options.stochastic_rounding or (narrow and slot.dtype is None)
        return tuple(name for name, slot in self.slots.items() if rounded(slot))

    @property
    def has_noise_key(self) -> bool:
        return self.options.stochastic_rounding or bool(self.rounded_slots)

    @property
    def has_ledger(self) -> bool:
        return isinstance(self.rule, catch_up.CatchUp)

    def init(self, params: optax.Params) -> Any:
        for path, param in jax.tree.leaves_with_path(params):
            checks.check_real(f"params{jax.tree_util.keystr(path)}", param)
        fields: dict[str, Any] = dict.fromkeys(self.state_type._fields)
        fields["count"] = jnp.zeros((), jnp.int32)
        for name, slot in self.slots.items():
            per_row = name in self.rule.row_slots
            fields[name] = _fill(params, slot.initial, self._dtype(name), per_row)
        if self.has_noise_key:
            fields["noise_key"] = _first_key(self.options.seed)
        if self.has_ledger:
            zeros = lambda dtype: _fill(params, 0, dtype, per_row=True)
            fields["ledger"] = catch_up.Ledger(
                clock=jnp.zeros((), jnp.uint32),
                log_decay=jnp.zeros(2, jnp.float32),
                seen_at=zeros(jnp.uint32),
                account=zeros(None),
                decay_high=zeros(jnp.float32) if self.decays else None,
                decay_low=zeros(jnp.float32) if self.decays else None,
            )
        return self.state_type(**fields)

    def check(self, optimizer: str, state: Any) -> None:
        """Refuses the state of another optimizer, or of this one with other options."""
        checks.check_state_type(optimizer, state, self.state_type)
        kept = dict.fromkeys(self.slots, True)
        kept |= {"count": True, "noise_key": self.has_noise_key, "ledger": self.has_ledger}
        for name, value in state._asdict().items():
            checks.check_field(optimizer, name, value, kept.get(name, False))
        if self.has_ledger:
            checks.check_field(optimizer, "ledger.decay_high", state.ledger.decay_high, self.decays)
        for name in self.slots:
            if self._dtype(name) is None and name not in self.rounded_slots:
                checks.check_wide(name, getattr(state, name))

    def trees(self, state: Any) -> dict[str, Any]:
        """The fields that are trees like the parameters, by the names that the rule knows."""
        trees = {name: getattr(state, name) for name in self.slots}
        return trees | {name: getattr(state.ledger, name) for name in self._ledger_trees}

    def with_trees(self, state: Any, trees: dict[str, Any]) -> Any:
        if self.has_ledger:
            ledger = state.ledger._replace(**{name: trees[name] for name in self._ledger_trees})
            state = state._replace(ledger=ledger)
        return state._replace(**{name: trees[name] for name in self.slots})

    @property
    def _ledger_trees(self) -> tuple[str, ...]:
        if not self.has_ledger:
            return ()
        return catch_up.ROW_FIELDS if self.decays else ("seen_at", "account")

    def _dtype(self, name: str) -> Any:
        asked = self.slots[name].dtype
        return float_dtype("state_dtype", self.options.state_dtype) if asked is None else asked


def _first_key(seed: Any) -> Array:
    if seed is None or isinstance(seed, int):
        seed = np.uint32((seed or 0) % 2**32)
    return rounding.scramble(jnp.asarray(seed).astype(jnp.uint32))


def _fill(params: Any, value: Any, dtype: Any, per_row: bool) -> Any:
    def fill(param: Array) -> Array:
        own = at_least_float32(jnp.result_type(param)) if dtype is None else dtype
        return _filled(param, value, own, per_row)

    return jax.tree.map(fill, params)


@jax.jit(static_argnums=(2, 3), inline=True)
def _filled(param: Array, value: Any, dtype: Any, per_row: bool) -> Array:
    if per_row:
        param = param.max(tuple(range(1, param.ndim)), keepdims=True, initial=0)
    # Unlike `full_like`, a select keeps the sharding of the parameter under `jit`.
    return jnp.where(True, jnp.asarray(value).astype(dtype), param.astype(dtype))
