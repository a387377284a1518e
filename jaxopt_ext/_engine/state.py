"""An optimizer's state: making one, and checking one that is passed in.

A state is a `NamedTuple` with `count`, one tree like the parameters for each slot of the rule,
`noise_key` and perhaps `ledger`. A field that the options do not need is None. Saved states depend
on this layout, so it must not change.

`ledger` is where formats 1 to 3 kept how far each row lagged. It now holds only the number of the
format, so that an old checkpoint, whose rows are out of date, cannot pass for a new one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxopt_ext._core.dtypes import at_least_float32, is_16_bit
from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._core.trees import PyTreeDef, is_nnx_variable
from jaxopt_ext._engine import checks
from jaxopt_ext._engine.options import Options, float_dtype
from jaxopt_ext._rules import rounding
from jaxopt_ext._rules.formula import has_16_bits
from jaxopt_ext._rules.rule import Rule, Slot

FORMAT = 4

# Inside `with sampled():`, `init` gives constant slots, for `reset_rows` to read a few rows of.
# The usual slots are computed from the table, to get its sharding. `jx.jit` would take that for a
# read of the whole table, and bring all its rows up to date in every step. This flag cannot be an
# argument, because Optax's wrappers pass `init` only the parameters.
_is_sampled = jax.make_user_context(False)
sampled = partial(_is_sampled, True)

State = TypeVar("State", bound=tuple)


@dataclass(frozen=True, eq=False)
class StateFields:
    """The fields of `state_type` that an optimizer with this rule and these options keeps."""

    state_type: Any
    rule: Rule
    options: Options
    initial_value: ArrayLike
    has_format: bool  # Whether `ledger` holds `FORMAT`.

    @property
    def rounded_slots(self) -> tuple[str, ...]:
        """The slots to round stochastically. By default `mu_dtype` rounds to nearest, as Optax."""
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
        """Returns the key for the next step's rounding.

        16-bit parameters are rounded by default, but a state's fields must not depend on the
        parameters' dtype. So a state that has no key of its own derives one from its count.
        """
        if self.has_noise_key:
            return jnp.asarray(state.noise_key)
        return rounding.advance(_first_key(self.options.seed), jnp.uint32(state.count))

    def init(self, params: optax.Params) -> optax.OptState:
        for path, param in jax.tree.leaves_with_path(params):
            checks.check_real(f"params{jax.tree_util.keystr(path)}", param)
        fields: dict[str, chex.ArrayTree] = dict.fromkeys(self.state_type._fields)
        fields["count"] = jnp.zeros((), jnp.int32)
        for name, slot in self.rule.slots.items():
            value = self.initial_value if slot.has_initial_value else 0.0
            fields[name] = _new_slot(params, value, self._dtype(slot), slot)
        if self.has_noise_key:
            fields["noise_key"] = _first_key(self.options.seed)
        if self.has_format:
            fields["ledger"] = jnp.array(FORMAT, jnp.uint8)
        return self.state_type(**fields)

    def check(self, optimizer: str, state: optax.OptState) -> None:
        """Refuses the state of another optimizer, of other options, or of an earlier format."""
        checks.check_state_type(optimizer, state, self.state_type)
        kept = dict.fromkeys(["count", *self.rule.slots], True)
        kept |= {"noise_key": self.has_noise_key, "ledger": self.has_format}
        for name, value in state._asdict().items():
            if kept.get(name, False) == (value is None):
                raise ValueError(
                    f"state.{name} is {'missing' if value is None else 'present'}: the state was "
                    f"made by {optimizer} with other options. {checks.MIGRATE}"
                )
        if self.has_format:
            # A loader that matches leaves by position puts an old format's uint32 clock here.
            if getattr(state.ledger, "shape", None) != () or state.ledger.dtype == jnp.uint32:
                raise ValueError(
                    f"state.ledger shows that this state of {optimizer} is of an earlier format. "
                    f"{checks.MIGRATE}"
                )
            _check_integer("count", state.count)
        if self.has_noise_key:
            _check_integer("noise_key", state.noise_key)
        for name, slot in self.rule.slots.items():
            if self._dtype(slot) is None and name not in self.rounded_slots:
                _check_not_16_bit(name, getattr(state, name))

    def _dtype(self, slot: Slot) -> jnp.dtype | None:
        if slot.dtype is not None:
            return slot.dtype
        return float_dtype("state_dtype", self.options.state_dtype)


def _check_integer(name: str, field: chex.ArrayTree) -> None:
    for x in jax.tree.leaves(field):
        if hasattr(x, "dtype") and not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(
                f"state.{name} has dtype {x.dtype}, but must stay an integer. Cast only the "
                "floats of a state; optax.tree.cast and optax.tree.map_params also reach this."
            )


def _check_not_16_bit(name: str, field: chex.ArrayTree) -> None:
    """A slow average that is rounded to the nearest 16-bit value would never move."""
    for path, x in jax.tree.leaves_with_path(field):
        if has_16_bits(x):
            raise TypeError(
                f"state.{name}{jax.tree_util.keystr(path)} has dtype {x.dtype}, which this "
                "optimizer was not asked for. Cast it to float32, or pass state_dtype."
            )


def _first_key(seed: ArrayLike | None) -> Array:
    if seed is None or isinstance(seed, int):
        seed = np.uint32((seed or 0) % 2**32)
    return rounding.scramble(jnp.asarray(seed).astype(jnp.uint32))


def _new_slot(
    params: optax.Params, value: ArrayLike, dtype: jnp.dtype | None, slot: Slot
) -> chex.ArrayTree:
    def fill(param: Array) -> Array:
        own = at_least_float32(jnp.result_type(param)) if dtype is None else dtype
        shape = slot.shape(np.shape(param))
        if isinstance(param, jax.ShapeDtypeStruct):
            sharding = _rows_only(param.sharding) if slot.per_row else param.sharding
            return jnp.full_like(jax.ShapeDtypeStruct(shape, own, sharding=sharding), value)
        if _is_sampled.value and isinstance(param, jax.core.Tracer):
            return jnp.full(shape, value, own)
        return _full_like(param, value, own, row_axes(shape) if slot.per_row else None)

    slots = jax.tree.map(fill, params)
    return jax.tree.map(_fit_metadata, slots, is_leaf=is_nnx_variable) if slot.per_row else slots


@jax.jit(static_argnums=(2, 3), inline=True)
def _full_like(param: Array, value: ArrayLike, dtype: jnp.dtype, kept_axes: int | None) -> Array:
    if kept_axes is not None:
        param = param.max(tuple(range(kept_axes, param.ndim)), keepdims=True, initial=0)
    # Unlike `jnp.full_like`, a select keeps the sharding of the parameter under `jit`.
    return jnp.where(True, jnp.asarray(value).astype(dtype), param.astype(dtype))


# The rest is for row slots of a table that is sharded by columns. Flax and Optax give every slot
# the sharding of its parameter, but `[rows, 1]` has no columns to split.


def _rows_only(sharding: Any) -> Any:
    """Unshards all axes but the first, in a sharding, a spec or a tuple of axis names.

    Returns the same object if there is nothing to change.
    """
    if isinstance(sharding, jax.ShapeDtypeStruct):
        own = _rows_only(sharding.sharding)
        return sharding if own is sharding.sharding else sharding.update(sharding=own)
    if isinstance(sharding, NamedSharding):
        own = _rows_only(sharding.spec)
        return sharding if own is sharding.spec else sharding.update(spec=own)
    if not isinstance(sharding, PartitionSpec | tuple | list) or not any(sharding[1:]):
        return sharding
    names = sharding[0], *[None] * (len(sharding) - 1)
    return PartitionSpec(*names) if isinstance(sharding, PartitionSpec) else names


def fit_shardings(state: State, row_slot: str) -> State:
    """If the field `row_slot` holds shardings and not arrays, makes them fit `[rows, 1]`.

    Call it in the state's `__new__`. That is the only hook there is, because Flax and
    `optax.tree.map_params` describe a state's shardings by building a state out of them.
    """
    field = getattr(state, row_slot)
    first = next(iter(jax.tree.leaves(field)), None)
    if not isinstance(first, PartitionSpec | NamedSharding | jax.ShapeDtypeStruct):
        return state
    return state._replace(**{row_slot: jax.tree.map(_rows_only, field)})  # type: ignore[attr-defined]


def _fit_metadata(x: Any) -> Any:
    """Makes the sharding in a Flax NNX variable's metadata fit `[rows, 1]`."""
    given = x.get_metadata() if is_nnx_variable(x) else {}
    keys = [key for key in ("out_sharding", "optimizer_sharding") if key in given]
    fitted = {key: _rows_only(given[key]) for key in keys}
    return x if all(given[key] is fitted[key] for key in keys) else x.replace(**fitted)


def restructured(
    slots: chex.ArrayTree, like: chex.ArrayTree, is_leaf: Callable[[object], bool] | None = None
) -> chex.ArrayTree:
    """Returns `slots` in the structure of `like` if their paths agree, and otherwise unchanged.

    NNX metadata is part of a tree's structure, so `_fit_metadata` makes a row slot's differ.
    """
    structure: PyTreeDef
    entries, structure = jax.tree.flatten_with_path(like, is_leaf)
    own = dict(jax.tree.leaves_with_path(slots))
    is_alike = list(own) == [path for path, _ in entries]
    return structure.unflatten(own.values()) if is_alike else slots
