"""From a rule to an Optax transformation: the state, the schedules and the walk over leaves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._engine import catch_up, checks, primitive, rounding
from jaxopt_ext._engine.formula import Formula, Scalars
from jaxopt_ext._engine.leaf import Job, Leaf
from jaxopt_ext._engine.options import Options, float_dtype, is_python_zero
from jaxopt_ext._engine.rule import Rule
from jaxopt_ext._row_sparse import RowSparse, flat_rows, is_row_sparse, shaped_like
from jaxopt_ext._rows import at_least_float32


class Slot(NamedTuple):
    """A field of the state that is a tree like the parameters."""

    initial: Any = 0.0
    dtype: Any = None


class FusedUpdate:
    """An `update` function that can also take the whole step in one pass, for `jx.step`."""

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Optimizer(FusedUpdate):
    name: str
    rule: Rule
    state_type: Any
    slots: dict[str, Slot]
    # Numbers or schedules; None is an option that is off.
    hyperparameters: dict[str, Any]
    options: Options
    # More scalars for the rule, from the count. With `catch_up`, "missed_decay" is the fraction
    # of its weight that a row without a gradient loses in this step.
    derived: Callable[[Array], dict[str, Any]] = field(default=lambda count: {})
    decay_mask: Any = None

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self)

    def init(self, params: optax.Params) -> Any:
        for path, param in jax.tree.leaves_with_path(params):
            checks.check_real(f"params{jax.tree_util.keystr(path)}", param)
        fields = dict.fromkeys(self.state_type._fields) | {"count": jnp.zeros((), jnp.int32)}
        for name, slot in self.slots.items():
            dtype = slot.dtype or float_dtype("state_dtype", self.options.state_dtype)
            fields[name] = _fill(params, slot.initial, dtype, name in self.rule.row_slots)
        if self._draws_noise:
            seed = 0 if self.options.seed is None else self.options.seed
            seed = np.uint32(seed % 2**32) if isinstance(seed, int) else seed
            fields["noise_key"] = rounding.scramble(jnp.asarray(seed).astype(jnp.uint32))
        if self._catches_up:
            per_row = lambda dtype: _fill(params, 0, dtype, per_row=True)
            decays = [per_row(jnp.float32) if self._decays else None for _ in range(2)]
            start = jnp.zeros((), jnp.uint32), jnp.zeros(2, jnp.float32)
            fields["ledger"] = catch_up.Ledger(*start, per_row(jnp.uint32), per_row(None), *decays)
        return self.state_type(**fields)

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        return self._run(updates, state, params, applies=False)

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        return self._run(grads, state, params, applies=True)

    @property
    def _catches_up(self) -> bool:
        return isinstance(self.rule, catch_up.CatchUp)

    @property
    def _decays(self) -> bool:
        decay = self.hyperparameters.get("weight_decay")
        return decay is not None and not is_python_zero(decay)

    @property
    def _rounded_slots(self) -> tuple[str, ...]:
        """Optax's own dtype arguments round as Optax does, unless told otherwise."""
        options = self.options
        narrow = options.state_dtype is not None and rounding.is_16_bit(options.state_dtype)
        rounded = lambda slot: options.stochastic_rounding or (narrow and slot.dtype is None)
        return tuple(name for name, slot in self.slots.items() if rounded(slot))

    @property
    def _draws_noise(self) -> bool:
        return self.options.stochastic_rounding or bool(self._rounded_slots)

    def _check_state(self, state: Any) -> None:
        kept = {name: name in self.slots for name in self.state_type._fields[1:]}
        kept["noise_key"] = self._draws_noise
        if "ledger" in kept:
            kept["ledger"] = self._catches_up
        if self._catches_up:
            kept["ledger.decay_high"] = self._decays
        checks.check_state(self.name, state, self.state_type, kept)

    def _advance(self, state: Any) -> tuple[Any, Scalars]:
        """The state with its own scalars moved on, and this step's scalars for the rule."""
        given = self.hyperparameters | {
            "rescale_grad": self.options.rescale_grad,
            "clip_gradient": self.options.clip_gradient,
        }
        if not self._decays:
            given.pop("weight_decay", None)
        scalars = {name: at(x, state.count) for name, x in given.items() if x is not None}
        scalars |= self.derived(state.count)
        missed_decay = scalars.pop("missed_decay", None)
        for name, value in scalars.items():
            if np.ndim(value) != 0:
                raise ValueError(f"{name} has shape {np.shape(value)}. It must be one number.")
        scalars = {name: as_float(x) for name, x in scalars.items()}
        state = state._replace(count=optax.safe_increment(state.count))
        if self._draws_noise:
            scalars["noise_key"] = jnp.asarray(state.noise_key)
            state = state._replace(noise_key=rounding.advance(scalars["noise_key"]))
        if self._catches_up:
            ledger, readings = catch_up.advance(
                state.ledger, missed_decay if self._decays else None
            )
            state, scalars = state._replace(ledger=ledger), scalars | readings
        return state, scalars

    def _run(self, grads: Any, state: Any, params: Any, applies: bool) -> tuple[Any, Any]:
        if jax.tree.leaves(params) or jax.tree.leaves(grads):
            self._check_state(state)
        else:
            return grads, state._replace(count=optax.safe_increment(state.count))
        state, scalars = self._advance(state)
        options = self.options
        formula = Formula(self.rule, applies, options.stochastic_rounding, self._rounded_slots)
        job = Job(formula, options.lazy, options.implementation)
        if params is None and formula.reads_param(scalars):
            raise ValueError(
                f"{self.name} reads the parameters with these options, but params is None. "
                "Call update(grads, state, params)."
            )

        is_leaf = lambda x: x is None or is_row_sparse(x)
        entries, structure = jax.tree.flatten_with_path(grads, is_leaf)
        absent = [None] * len(entries)
        weights = absent if params is None else checks.leaves_like(structure, params, "params")
        trees = {name: getattr(state, name) for name in self.slots}
        if self._catches_up:
            rows = {name: getattr(state.ledger, name) for name in catch_up.ROW_FIELDS}
            trees |= {name: tree for name, tree in rows.items() if tree is not None}
        slots = {k: checks.leaves_like(structure, tree, f"state.{k}") for k, tree in trees.items()}

        groups: dict[bool, dict[int, Leaf]] = {True: {}, False: {}}
        decayed = self._decayed(structure, params)
        for i, (path, grad) in enumerate(entries):
            if grad is not None:
                own = {name: leaves[i] for name, leaves in slots.items()}
                salt = np.uint32(i) if self._draws_noise else None
                where = jax.tree_util.keystr(path)
                groups[decayed[i]][i] = _leaf(where, job, grad, weights[i], own, salt)

        outputs = list(weights if applies else absent)
        for decays, leaves in groups.items():
            if not leaves:
                continue
            own = {name: x for name, x in scalars.items() if decays or name != "weight_decay"}
            results = primitive.step(job, own, list(leaves.values()))
            for i, (out, ids, new_slots) in zip(leaves, results, strict=True):
                outputs[i] = out if ids is None else shaped_like(entries[i][1], ids, out)
                for name, x in new_slots.items():
                    slots[name][i] = x

        trees = {name: structure.unflatten(leaves) for name, leaves in slots.items()}
        state = state._replace(**{name: trees.pop(name) for name in self.slots})
        if self._catches_up:
            state = state._replace(ledger=state.ledger._replace(**trees))
        return structure.unflatten(outputs), state

    def _decayed(self, structure: Any, params: Any) -> list[bool]:
        """For each leaf, whether weight decay applies to it."""
        mask = self.decay_mask
        if mask is None or not self._decays:
            return [True] * structure.num_leaves
        if callable(mask) and all(map(callable, jax.tree.leaves(mask))):  # Not a model of flags.
            mask = mask(params)
        is_none = lambda x: x is None
        indices = structure.unflatten(range(structure.num_leaves))
        spread = lambda flag, subtree: [bool(flag)] * len(jax.tree.leaves(subtree))
        try:
            return jax.tree.leaves(jax.tree.map(spread, mask, indices, is_leaf=is_none))
        except ValueError as error:
            raise ValueError(f"The decay mask must be a prefix of params. {error}") from error


def at(value: Any, count: Array) -> Any:
    """A number or a schedule, at a step."""
    return value(count) if callable(value) else value


def as_float(x: Any) -> Array:
    x = jnp.asarray(float(x) if isinstance(x, int) else x)
    return x if x.dtype == at_least_float32(x.dtype) else x.astype(jnp.float32)


def _leaf(path: str, job: Job, grad: Any, param: Any, slots: dict[str, Any], salt: Any) -> Leaf:
    sparse, shape = isinstance(grad, RowSparse), np.shape(grad)
    checks.check_leaf(path, job.formula.rule, grad, param, slots)
    checks.check_groups(path, job.formula.rule, shape, sparse and job.lazy)
    ids, grad = flat_rows(grad) if sparse else (None, grad)
    as_array = lambda x: x if isinstance(x, Array) else jnp.asarray(x)
    return jax.tree.map(as_array, Leaf(grad, ids, param, slots, salt, shape))


def _fill(params: Any, value: Any, dtype: Any, per_row: bool) -> Any:
    def fill(param: Array) -> Array:
        return _filled(param, value, dtype or at_least_float32(jnp.result_type(param)), per_row)

    return jax.tree.map(fill, params)


@jax.jit(static_argnums=(2, 3), inline=True)
def _filled(param: Array, value: Any, dtype: Any, per_row: bool) -> Array:
    if per_row:
        param = param.max(tuple(range(1, param.ndim)), keepdims=True, initial=0)
    # Unlike `full_like`, a select keeps the sharding of the parameter under `jit`.
    return jnp.where(True, jnp.asarray(value).astype(dtype), param.astype(dtype))
