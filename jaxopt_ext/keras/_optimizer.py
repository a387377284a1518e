"""One of our optimizers behind the interface of Keras's."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from jax import Array, lax
from keras.optimizers.schedules import LearningRateSchedule

import jaxopt_ext as jx
from jaxopt_ext._core.trees import Path
from jaxopt_ext._engine.optimizer import with_decoupled_decay
from jaxopt_ext._engine.options import require_numbers
from jaxopt_ext._sparsify.api import is_sparsifying
from jaxopt_ext.keras import _saved, _settling
from jaxopt_ext.keras._accumulator import Accumulator, Room, rooms_of
from jaxopt_ext.keras._average import Average

_CONSTRUCTORS: dict[str, Callable[..., optax.GradientTransformationExtraArgs]] = {
    constructor.__name__: constructor
    for constructor in (
        jx.sgd,
        jx.adam,
        jx.adamw,
        jx.adadelta,
        jx.adagrad,
        jx.ftrl,
        jx.group_ftrl,
        jx.rowwise_adagrad,
        jx.rowwise_adam,
    )
}

_LEFT_TO_KERAS = "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"
_OF_THE_AVERAGE = "use_ema", "ema_momentum", "ema_overwrite_frequency"
_KERAS_OPTIONS = *_LEFT_TO_KERAS, *_OF_THE_AVERAGE, "gradient_accumulation_steps"
_REFUSED = dict.fromkeys(["mask", "weight_decay_mask"], "call exclude_from_weight_decay instead")
_ADAMW_DECAY = 1e-4  # As in `jx.adamw`.
_LARGE_TABLE = 2**20  # Elements.

_NO_LONGER_SPARSE = (
    "This optimizer was saved from a sparse model, but now gets dense gradients, so a step costs "
    "the whole table. Call jaxopt_ext.keras.sparsify(model) after load_model."
)
_HOLDS_ROWS = (
    "This optimizer accumulates a table's gradients as rows, but now gets dense ones. Call "
    "jaxopt_ext.keras.sparsify(model) after load_model or load_weights."
)
_SETTLES_EACH_STEP = (
    "With use_ema, each step passes over all of {}, because it has a constraint, or because "
    "ema_overwrite_frequency is used in a train_step of your own."
)
_NEVER_SPARSE = (
    "This optimizer gets a dense gradient for {}, so a step costs the whole table. Call "
    "jaxopt_ext.keras.sparsify(model) before fit."
)

# While a step is traced, the optimizers whose `_overwrite_if_due` will be called after it.
overwrite_later: ContextVar[Sequence["Optimizer"]] = ContextVar("overwrite_later", default=())
# While a step is traced only to find its keys.
is_dry_run: ContextVar[bool] = ContextVar("is_dry_run", default=False)


@keras.saving.register_keras_serializable("jaxopt_ext")
class Optimizer(keras.optimizers.Optimizer):
    """One of our optimizers, by name, for `model.compile`. See also `sparsify`.

    `settle` brings every row up to date, and a sparse model calls it when that is needed.

    Args:
        name: That of one of our optimizers, such as "adam" or "rowwise_adagrad".
        learning_rate: A number, which callbacks may change, or a Keras schedule.
        weight_decay: As in Keras, each step takes `learning_rate * weight_decay * w` from a weight.
        **options: The other arguments of that optimizer, with `coupled_weight_decay` for the
            decay that it adds to the gradient; and Keras's `clipnorm`, `clipvalue`,
            `global_clipnorm`, `loss_scale_factor`, `use_ema`, `ema_momentum`,
            `ema_overwrite_frequency` and `gradient_accumulation_steps`.

    Example:
        >>> import keras
        >>> from jaxopt_ext import keras as jxk
        >>> weight = keras.Variable([1.0, 1.0])
        >>> _ = jxk.Optimizer("sgd", 0.5).apply([keras.ops.array([1.0, 0.0])], [weight])
        >>> weight.numpy().tolist()
        [0.5, 1.0]
    """

    use_ema: bool
    gradient_accumulation_steps: int | None

    def __init__(
        self,
        name: str,
        learning_rate: optax.ScalarOrSchedule,
        weight_decay: Any = None,
        **options: Any,
    ) -> None:
        if name not in _CONSTRUCTORS:
            raise ValueError(f"name is {name!r}. Pass one of {', '.join(_CONSTRUCTORS)}.")
        for option, reason in _REFUSED.items():
            if options.pop(option, None):
                raise ValueError(f"{option} cannot be honoured: {reason}.")
        if weight_decay is None and name == "adamw":
            weight_decay = _ADAMW_DECAY
        require_numbers(weight_decay=weight_decay)
        theirs = {key: _plain(key, options.pop(key)) for key in _KERAS_OPTIONS if key in options}
        rate, decay = _as_keras_takes_it(learning_rate), _plain("weight_decay", weight_decay)
        super().__init__(rate, decay, name=name, **theirs)
        self._options = {key: _plain(key, value) for key, value in options.items()}
        self._kind, self._has_been_sparse = name, False
        self._saved_decays: list[bool] | None = None
        self._keeps_decay = decay is not None  # The state depends on it, so `build` fixes it.
        self._saved_rooms: list[Room] | None = None
        self._accumulator: Accumulator | None = None
        self._transformation(learning_rate)  # It checks the options now, and not in `fit`.
        self._average()
        self._settled = jax.jit(self._settle, static_argnums=(0, 1), donate_argnums=2)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        self._built_with = self.use_ema, self.gradient_accumulation_steps
        self._check_takes_a_step(variables, variables)
        # Keras would make a dense average and a dense sum of its own for each variable.
        self.use_ema, self.gradient_accumulation_steps = False, None
        super().build(variables)
        self.use_ema, self.gradient_accumulation_steps = self._built_with
        self._keeps_decay |= self.weight_decay is not None
        tx = self._averaged(self._transformation(1.0), calls=0)
        state = tx.init([variable.value for variable in variables])
        self._structure: Any
        entries, self._structure = jax.tree.flatten_with_path(state)
        # Saved models hold these by their order, which is that of the state's leaves.
        self._slots = [self._add_slot(_name(path), value) for path, value in entries]
        if self.use_ema:
            self._expose_averages()
        if self.gradient_accumulation_steps:
            saved = list(self._saved_rooms or ())
            rooms = saved if len(saved) == len(variables) else [None] * len(variables)
            every_k = self.gradient_accumulation_steps
            self._accumulator = Accumulator(
                every_k, variables, rooms, self._add_slot, self._untrack_variable
            )

    def _add_slot(self, name: str, value: Array) -> keras.Variable:
        return self.add_variable(
            value.shape,
            lambda *args, **kwargs: value,
            value.dtype.name,
            layout=value.sharding if isinstance(value.sharding, jax.NamedSharding) else None,
            name=name,
        )

    def _expose_averages(self) -> None:
        """Under the name by which `keras.callbacks.SwapEMAWeights` finds them."""
        averages = self._structure.unflatten(self._slots).average
        for average, weight in zip(averages, self._trainable_variables, strict=True):
            if jnp.promote_types(average.dtype, weight.dtype) != average.dtype:
                raise ValueError(
                    f"use_ema cannot be honoured with this state_dtype: the average of "
                    f"{weight.path} would be {average.dtype}, and could not take the place of "
                    f"weights that are {weight.dtype}. Leave state_dtype out."
                )
        self._model_variables_moving_average = averages

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if "coupled_weight_decay" in self._options and self._kind != "adadelta":
            raise ValueError("coupled_weight_decay acts on all weights. Use weight_decay.")
        super().exclude_from_weight_decay(var_list, var_names)
        self._saved_decays = None

    def _backend_apply_gradients(
        self, grads: Sequence[Array], trainable_variables: Sequence[Any]
    ) -> None:
        """Keras has unscaled the gradients. It goes on to apply constraints and count the call."""
        if is_dry_run.get():
            return
        self._check_takes_a_step(self._trainable_variables, trainable_variables)
        if any(self._rooms() or ()) and not is_sparsifying.get():
            raise ValueError(_HOLDS_ROWS)
        self._warn_unless_sparse(trainable_variables)
        given: list[Array | None] = [None] * len(self._trainable_variables)
        for grad, variable in zip(grads, trainable_variables, strict=True):
            given[self._get_variable_index(variable)] = keras.ops.convert_to_tensor(grad)
        (params, state), calls = self._values(), self._iterations.value
        rate = keras.ops.convert_to_tensor(self.learning_rate)
        tx = self._averaged(self._transformation(rate), calls)
        if self._accumulator:
            params, state = self._accumulator.step(self._clipping(tx), given, state, params, calls)
        else:
            params, state = jx.step(tx, self._clip_gradients(given), state, params)
        if self.use_ema:
            params, state = self._after_averaging((params, state), calls)
        self._assign(params, state)

    def _clipping(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        """Keras clips the mean of the accumulated gradients, and not each of them."""

        def update(grads: Any, state: Any, params: Any = None) -> Any:
            return tx.update(self._clip_gradients(grads), state, params)

        return optax.GradientTransformation(tx.init, update)

    def _after_averaging(self, values: tuple[Any, Any], calls: Array) -> tuple[Any, Any]:
        """Settles at once, and overwrites, those variables for which that cannot wait."""
        is_sparse = is_sparsifying.get()  # Otherwise nothing settles the model before it is read.
        can_wait = is_sparse and (not self.ema_overwrite_frequency or self in overwrite_later.get())
        # Keras averages and overwrites a weight before its constraint changes it.
        at_once = tuple(not can_wait or x.constraint is not None for x in self._trainable_variables)
        if not any(at_once):
            return values
        for variable, is_chosen in zip(self._trainable_variables, at_once, strict=True):
            if is_sparse and is_chosen and "embedding" in variable.name:
                warnings.warn(_SETTLES_EACH_STEP.format(variable.path), stacklevel=2)
        values = self._settle(self._average(), at_once, values, calls + 1)
        if not self.ema_overwrite_frequency:
            return values
        return _settling.overwritten(at_once, values, self._overwrites(calls))

    def _overwrite_if_due(self, calls_before: Array) -> None:
        """For after a sparse step, inside which a table cannot be replaced as a whole."""
        calls = self._iterations.value
        waiting = tuple(x.constraint is None for x in self._trainable_variables)

        def overwrite(_: Array, values: tuple[Any, Any]) -> tuple[Any, Any]:
            values = self._settle(self._average(), waiting, values, calls)
            return _settling.overwritten(waiting, values)

        # Loss scaling may have skipped the call.
        is_due = (calls != calls_before) & self._overwrites(calls_before)
        # A loop of one round or none, since XLA would copy the tables for a `cond`.
        self._assign(*lax.fori_loop(0, is_due.astype(jnp.int32), overwrite, self._values()))

    def _overwrites(self, calls: Array) -> Array:
        """Keras does on each of the calls that make up such a step."""
        steps = calls // (self.gradient_accumulation_steps or 1)
        return (steps + 1) % self.ema_overwrite_frequency == 0

    def _check_takes_a_step(self, variables: Sequence[Any], stepped: Sequence[Any]) -> None:
        """An average and an accumulator have one clock for all the variables."""
        if self._built_with != (self.use_ema, self.gradient_accumulation_steps):
            raise ValueError(
                "use_ema or gradient_accumulation_steps was changed after the optimizer was "
                "built. Make a new optimizer."
            )
        given = {id(x) for x in stepped if not self._overwrite_variable_with_gradient(x)}
        left_out = [x.path for x in variables if id(x) not in given]
        if left_out and any(self._built_with):
            raise ValueError(
                "With use_ema or gradient_accumulation_steps, each call needs a gradient for every "
                f"variable, but {left_out[0]} has none, or is overwritten with it as in float8 "
                "training. Give that variable an optimizer of its own."
            )

    def _warn_unless_sparse(self, variables: Sequence[keras.Variable]) -> None:
        was_sparse, self._has_been_sparse = self._has_been_sparse, is_sparsifying.get()
        if self._has_been_sparse:
            return
        tables = [x for x in variables if "embedding" in x.name and x.value.size >= _LARGE_TABLE]
        if was_sparse:
            warnings.warn(_NO_LONGER_SPARSE, stacklevel=2)
        elif tables:
            warnings.warn(_NEVER_SPARSE.format(tables[0].path), stacklevel=2)

    def settle(self, var_list: Sequence[keras.Variable] | None = None) -> None:
        """Brings every row up to date, and its average too, as `jx.settle` does.

        Call this before you read or assign a layer's variables in the middle of training.

        Args:
            var_list: The variables to settle. By default, all that the optimizer trains.
        """
        if not self.built:
            return
        (params, state), calls, average = self._values(), self._iterations.value, self._average()
        if average and average.is_starting(calls):  # No step has been taken, so no row lags.
            copies = [jnp.copy(param) for param in params]
            self._assign(params, state._replace(average=copies))
        elif not _settling.is_settled(average, state, calls):
            self._assign(*self._settled(average, self._chosen(var_list), (params, state), calls))

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """Settles, and with `use_ema` sets the weights to their average. `fit` ends with this."""
        if self._iterations._value is None:
            return  # The first step failed, and `fit` has dropped all values. Let its error show.
        self.settle(var_list)
        if self.use_ema and self.built:
            self._assign(*_settling.overwritten(self._chosen(var_list), self._values()))

    def _chosen(self, var_list: Sequence[keras.Variable] | None) -> _settling.Chosen:
        given = {id(x) for x in (self._trainable_variables if var_list is None else var_list)}
        return tuple(id(variable) in given for variable in self._trainable_variables)

    def _settle(
        self, average: Average | None, chosen: _settling.Chosen, values: Any, calls: Array
    ) -> tuple[Any, Any]:
        return _settling.settled(self._transformation(1.0), average, chosen, values, calls)

    def _average(self) -> Average | None:
        if not self.use_ema:
            return None
        return Average(float(self.ema_momentum), self.gradient_accumulation_steps or 1)

    def _averaged(
        self, tx: optax.GradientTransformation, calls: Any
    ) -> optax.GradientTransformation:
        average = self._average()
        return average.around(tx, calls) if average else tx

    def _rooms(self) -> list[Room] | None:
        return self._accumulator.rooms if self._accumulator else None

    def _has_room(self, needs: Mapping[int, Room]) -> bool:
        needed = [needs[id(variable)] for variable in self._trainable_variables]
        return not self._accumulator or self._accumulator.fits(needed)

    def _make_room(self, needs: Mapping[int, Room]) -> None:
        needed = [needs[id(variable)] for variable in self._trainable_variables]
        if self._accumulator:
            self._accumulator.make_room(needed, int(self._iterations.value))

    def _transformation(
        self, learning_rate: optax.ScalarOrSchedule
    ) -> optax.GradientTransformationExtraArgs:
        options, kind = dict(self._options), self._kind
        decays = self._decays() if self.built else []
        mask = None if all(decays) else decays
        if self.weight_decay and not self._keeps_decay:
            raise ValueError(
                "weight_decay was set after the optimizer was built without one. Give it a "
                "weight_decay when you make it, which may be 0 until you change it."
            )
        if "coupled_weight_decay" in options:
            if self._keeps_decay:
                raise ValueError("Pass weight_decay or coupled_weight_decay, but not both.")
            options["weight_decay"] = options.pop("coupled_weight_decay")
            options |= {"weight_decay_mask": mask} if kind == "adadelta" else {}
        tx: Any = _CONSTRUCTORS["adam" if kind == "adamw" else kind](learning_rate, **options)
        if not self._keeps_decay:
            return tx
        return with_decoupled_decay(tx.update, self.weight_decay, mask).transformation()

    def _decays(self) -> list[bool]:
        """For each variable. Keras itself forgets the exclusions when it saves a model."""
        own = [self._use_weight_decay(variable) for variable in self._trainable_variables]
        saved = list(self._saved_decays or ())
        return saved if len(saved) == len(own) else own

    def _values(self) -> tuple[list[Array], Any]:
        params = [variable.value for variable in self._trainable_variables]
        return params, self._structure.unflatten([slot.value for slot in self._slots])

    def _assign(self, params: Any, state: Any) -> None:
        variables = [*self._trainable_variables, *self._slots]
        for variable, value in zip(variables, jax.tree.leaves((params, state)), strict=True):
            variable.assign(value)

    def load_own_variables(self, store: Any) -> None:
        """A state of an earlier format, or of the other `catch_up`, is migrated."""
        saved = [np.asarray(store[str(i)]) for i in range(len(store.keys()))]
        if self._accumulator and len(saved) == len(self.variables):
            self._accumulator.clear(rooms_of(saved[-len(self._accumulator.variables) :]))
        is_alike = [x.shape for x in saved] == [x.shape for x in self.variables]
        if not self.built or is_alike or any(self._built_with):
            return super().load_own_variables(store)
        (params, state), theirs = self._values(), self.variables[: -len(self._slots)]
        old = _saved.state_from(saved[len(theirs) :], state, len(params))
        if old is None:
            return super().load_own_variables(store)
        for variable, value in zip(theirs, saved, strict=False):
            variable.assign(value)
        schedule, skipped = self._learning_rate, self.iterations.value - old["count"]
        is_schedule = isinstance(schedule, LearningRateSchedule)
        rate = (lambda count: schedule(count + skipped)) if is_schedule else schedule.value
        return self._assign(*jx.migrate(self._transformation(rate), old, params))

    def get_config(self) -> dict[str, Any]:
        theirs = super().get_config()
        config = {key: theirs[key] for key in ("learning_rate", *_LEFT_TO_KERAS)}
        if self.use_ema:
            config |= {key: theirs[key] for key in _OF_THE_AVERAGE}
        if self.gradient_accumulation_steps:
            config["gradient_accumulation_steps"] = self.gradient_accumulation_steps
            config["max_ids"] = self._rooms()
        decay = (self.weight_decay or 0.0) if self._keeps_decay else self.weight_decay
        config |= keras.saving.serialize_keras_object({**self._options, "weight_decay": decay})
        config["decays"] = self._decays() if self.built else None
        config["has_been_sparse"] = self._has_been_sparse
        return config | {"name": self._kind, "format": _saved.FORMAT}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Optimizer":
        options = keras.saving.deserialize_keras_object(dict(config), custom_objects)
        if options.pop("format", None) is None:
            options = _saved.with_earlier_defaults(options)
        has_been_sparse, decays = options.pop("has_been_sparse"), options.pop("decays")
        rooms = options.pop("max_ids", None)
        optimizer = cls(**options)
        optimizer._saved_rooms = rooms
        optimizer._has_been_sparse, optimizer._saved_decays = has_been_sparse, decays
        return optimizer


def _name(path: Path) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="_")


def _as_keras_takes_it(learning_rate: optax.ScalarOrSchedule) -> Any:
    if not callable(learning_rate):
        return float(learning_rate)
    if not isinstance(learning_rate, LearningRateSchedule):
        raise TypeError(
            f"learning_rate is {learning_rate!r}, which Keras could not save. Pass a number, or a "
            "keras.optimizers.schedules.LearningRateSchedule."
        )
    return learning_rate


def _plain(key: str, value: Any) -> Any:
    """An option as a saved model can hold it."""
    if key.endswith("_dtype") and value is not None:
        return jnp.dtype(value).name
    return value.item() if isinstance(value, np.generic | np.ndarray | Array) else value
