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
from jax import Array
from keras.optimizers.schedules import LearningRateSchedule
from keras.src.utils.naming import auto_name

import jaxopt_ext as jx
from jaxopt_ext._core.trees import Path
from jaxopt_ext._engine.optimizer import with_decoupled_decay
from jaxopt_ext._engine.options import require_numbers
from jaxopt_ext._engine.state import FORMAT
from jaxopt_ext._sparsify.deferred.arrays import as_plain
from jaxopt_ext._sparsify.rewriter import is_sparsifying
from jaxopt_ext.keras import _saved
from jaxopt_ext.keras._accumulator import Accumulator, Room, rooms_of
from jaxopt_ext.keras._average import Average, as_weights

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
_NOT_MIGRATED = (
    "This optimizer was made from the configuration of an earlier release, but its state has not "
    "been converted as jx.migrate would. For an Orbax checkpoint, call "
    "jaxopt_ext.keras.sparsify(model).load_weights(folder) after load_model. To start afresh, "
    "compile the model with a new Optimizer."
)
_NEVER_SPARSE = (
    "This optimizer gets a dense gradient for {}, so a step costs the whole table. Call "
    "jaxopt_ext.keras.sparsify(model) before fit."
)

# While a step is traced only to find its keys.
is_dry_run: ContextVar[bool] = ContextVar("is_dry_run", default=False)


@keras.saving.register_keras_serializable("jaxopt_ext")
class Optimizer(keras.optimizers.Optimizer):
    """One of our optimizers, by name, for `model.compile`. See also `sparsify`.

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
        super().__init__(rate, decay, name=options.pop("scope", auto_name(name)), **theirs)
        self._options = {key: _plain(key, value) for key, value in options.items()}
        self._kind, self._has_been_sparse = name, False
        self._saved_decays: list[bool] | None = None
        self._keeps_decay = decay is not None  # The state depends on it, so `build` fixes it.
        self._saved_rooms: list[Room] | None = None
        self._accumulator: Accumulator | None = None
        self._transformation(learning_rate)  # It checks the options now, and not in `fit`.
        self._awaits_migration = False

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
        if self._awaits_migration:
            raise ValueError(_NOT_MIGRATED)
        self._check_takes_a_step(self._trainable_variables, trainable_variables)
        if any(self._rooms() or ()) and not is_sparsifying.get():
            raise ValueError(_HOLDS_ROWS)
        self._warn_unless_sparse(trainable_variables)
        given: list[Array | None] = [None] * len(self._trainable_variables)
        for grad, variable in zip(grads, trainable_variables, strict=True):
            given[self._get_variable_index(variable)] = keras.ops.convert_to_tensor(grad)
        (params, state), calls = self._values(), self._iterations.value
        rate = keras.ops.convert_to_tensor(self.learning_rate)
        plain, average = self._transformation(rate), self._average(calls)
        tx = self._averaged(plain, calls)
        if self._accumulator:
            params, state = self._accumulator.step(self._clipping(tx), given, state, params, calls)
        else:
            params, state = jx.step(tx, self._clip_gradients(given), state, params)
        if average and self._accumulator:
            params, state = average.between_steps(plain, (params, state))
        if average and self.ema_overwrite_frequency:
            params, state = average.overwritten_if_due(
                self.ema_overwrite_frequency, (params, state)
            )
        self._assign(params, state)

    def _clipping(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        """Keras clips the mean of the accumulated gradients, and not each of them."""

        def update(grads: Any, state: Any, params: Any = None) -> Any:
            return tx.update(self._clip_gradients(grads), state, params)

        return optax.GradientTransformation(tx.init, update)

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
        """Pays now the pass over each table that its next reader would, as `jx.settle` does.

        Args:
            var_list: The variables to settle. By default, all that the optimizer trains.
        """
        for variable in self._trainable_variables if var_list is None else var_list:
            as_plain(variable._value)  # Within an epoch, Keras may hold the values elsewhere.

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """With `use_ema`, sets the weights to their average. `fit` ends with this."""
        # If the first step failed, `fit` has dropped all values. Let its error show.
        if self.use_ema and self.built and self._iterations._value is not None:
            chosen = set(map(id, var_list))
            for weight, value in zip(
                self._trainable_variables, as_weights(self._values()), strict=True
            ):
                if id(weight) in chosen:
                    weight.assign(value)

    def _average(self, calls: Any) -> Average | None:
        if not self.use_ema:
            return None
        return Average(float(self.ema_momentum), self.gradient_accumulation_steps or 1, calls)

    def _averaged(
        self, tx: optax.GradientTransformation, calls: Any
    ) -> optax.GradientTransformation:
        average = self._average(calls)
        return average.around(tx) if average else tx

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
        held = len(self._accumulator.variables) if self._accumulator else 0
        first, end = (
            len(self.variables) - len(getattr(self, "_slots", ())) - held,
            len(saved) - held,
        )
        old = _saved.state_from(saved[first:end], *self._values()) if self.built else None
        if old is None:
            return super().load_own_variables(store)  # It says what does not fit.
        return self._load(saved[:first], old, saved[end:])

    def _load_by_name(self, saved: dict[str, Any]) -> None:
        """From the variables of an Orbax checkpoint."""
        saved, state = dict(saved), self._values()[1]
        held = self._accumulator.variables if self._accumulator else []
        theirs = self.variables[: -len(self._slots) - len(held)]
        values = [[saved.pop(x.name) for x in group] for group in (theirs, held)]
        self._load(values[0], _saved.state_from_names(saved, state), values[1])

    def _load(self, theirs: Sequence[Any], state: Any, held: Sequence[Any]) -> None:
        """The values of Keras's own variables, our state in any format, and the accumulator's."""
        for variable, value in zip(self.variables, theirs, strict=False):
            variable.assign(value)
        if self._accumulator:
            self._accumulator.clear(rooms_of(held))
            for variable, value in zip(self._accumulator.variables, held, strict=True):
                variable.assign(value)
        calls, schedule = self._iterations.value, self._learning_rate
        skipped = self.iterations - state.get("inner_state", state)["count"]
        is_schedule = isinstance(schedule, LearningRateSchedule)
        rate = (lambda count: schedule(count + skipped)) if is_schedule else schedule.value
        plain, average = self._transformation(rate), self._average(calls)
        params, new = jx.migrate(
            jx.averaged(plain, 0) if average else plain, state, self._values()[0]
        )
        if average and "pending" in state:
            new = new._replace(average=_saved.average_of_format_3(average, params, new.average))  # type: ignore
        self._assign(params, new)
        self._awaits_migration = False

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
        # An Orbax checkpoint finds the variables by their paths, which begin with the scope.
        return config | {"name": self._kind, "scope": self.name, "format": FORMAT}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Optimizer":
        options = keras.saving.deserialize_keras_object(dict(config), custom_objects)
        saved_format = options.pop("format", None)
        if saved_format is None:
            options = _saved.with_earlier_defaults(options)
        has_been_sparse, decays = options.pop("has_been_sparse"), options.pop("decays")
        rooms = options.pop("max_ids", None)
        optimizer = cls(**options)
        optimizer._saved_rooms = rooms
        has_lagged = optimizer.use_ema or optimizer._transformation(1.0).update.catches_up  # type: ignore
        optimizer._awaits_migration = saved_format != FORMAT and has_lagged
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
