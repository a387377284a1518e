"""One of our optimizers behind the interface of Keras's."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from jax import Array
from keras.optimizers.schedules import LearningRateSchedule

import jaxopt_ext as jx
from jaxopt_ext.keras._fit import is_sparsified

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
_DECAY_MASKS = {"adamw": "mask", "adadelta": "weight_decay_mask"}

_LEFT_TO_KERAS = "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"
_AVERAGES = "an average of the weights would pass over every table on every step"
_REFUSED = {
    "use_ema": _AVERAGES,
    "ema_momentum": _AVERAGES,
    "ema_overwrite_frequency": _AVERAGES,
    "gradient_accumulation_steps": "Keras would sum dense gradients. Use a larger batch",
    **dict.fromkeys(_DECAY_MASKS.values(), "call exclude_from_weight_decay instead"),
}

_NO_LONGER_SPARSE = (
    "This optimizer was saved from a sparse model, but now gets dense gradients: every row moves, "
    "and a step costs the whole table. Call jaxopt_ext.keras.sparsify(model) after load_model."
)


@keras.saving.register_keras_serializable("jaxopt_ext")
class Optimizer(keras.optimizers.Optimizer):
    """One of our optimizers, by name, for `model.compile`. See also `sparsify`.

    With `catch_up`, `finalize_variable_values` settles every row, and a sparse `fit` calls it.

    Args:
        name: That of one of our optimizers, such as "adam" or "rowwise_adagrad".
        learning_rate: A number, which callbacks may change, or a Keras schedule.
        **options: The other arguments of that optimizer, among them its own `weight_decay`; and
            Keras's `clipnorm`, `clipvalue`, `global_clipnorm` and `loss_scale_factor`.
    """

    def __init__(self, name: str, learning_rate: Any, **options: Any) -> None:
        if name not in _CONSTRUCTORS:
            raise ValueError(f"name is {name!r}. Pass one of {', '.join(_CONSTRUCTORS)}.")
        for option, reason in _REFUSED.items():
            if options.pop(option, None):
                raise ValueError(f"{option} cannot be honoured: {reason}.")
        theirs = {key: options.pop(key) for key in _LEFT_TO_KERAS if key in options}
        _CONSTRUCTORS[name](learning_rate, **options)  # It checks them now, and not in `fit`.
        super().__init__(_as_keras_takes_it(learning_rate), name=name, **theirs)
        self._options = {key: _plain(key, value) for key, value in options.items()}
        self._kind, self._has_been_sparse = name, False
        self._saved_decays: list[bool] | None = None
        self._settled = jax.jit(self._settle, static_argnums=0, donate_argnums=(1, 2))

    @property
    def _catches_up(self) -> bool:
        return bool(self._options.get("catch_up"))

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        state = self._transformation(1.0).init([variable.value for variable in variables])
        self._structure: Any
        entries, self._structure = jax.tree.flatten_with_path(state)
        # Saved models hold these by their order, which is that of the state's leaves.
        self._slots = [self._add_slot(path, value) for path, value in entries]

    def _add_slot(self, path: Any, value: Array) -> keras.Variable:
        return self.add_variable(
            value.shape,
            lambda *args, **kwargs: value,
            value.dtype.name,
            layout=value.sharding if isinstance(value.sharding, jax.NamedSharding) else None,
            name=jax.tree_util.keystr(path, simple=True, separator="_"),
        )

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if self._kind not in _DECAY_MASKS:
            raise ValueError(f"{self._kind} decays all weights or none. Use adamw.")
        super().exclude_from_weight_decay(var_list, var_names)
        self._saved_decays = None

    def _backend_update_step(
        self, grads: Sequence[Array], trainable_variables: Sequence[Any], learning_rate: Any
    ) -> None:
        if self._has_been_sparse and not is_sparsified.get():
            warnings.warn(_NO_LONGER_SPARSE, stacklevel=2)
        self._has_been_sparse = is_sparsified.get()
        given: list[Array | None] = [None] * len(self._trainable_variables)
        for grad, variable in zip(grads, trainable_variables, strict=True):
            given[self._get_variable_index(variable)] = keras.ops.convert_to_tensor(grad)
        params, state = self._values()
        tx = self._as_of_now(self._schedule(), state, *self._progress())
        self._assign(*jx.step(tx, given, state, params))

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        if not (self.built and self._catches_up):
            return
        given = {id(variable) for variable in var_list}
        chosen = tuple(id(variable) in given for variable in self._trainable_variables)
        self._assign(*self._settled((self._schedule(), chosen), *self._values(), *self._progress()))
        for variable in var_list:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))

    def _settle(self, static: Any, params: Any, state: Any, rate: Array, iterations: Array) -> Any:
        schedule, chosen = static
        settled = jx.settle(self._as_of_now(schedule, state, rate, iterations), state, params)

        def pick(path: Any, old: Array, new: Array) -> Array:
            """What belongs to a variable stands in a list, at that variable's index."""
            return new if chosen[getattr(path[-1], "idx", 0)] else old

        return jax.tree.map_with_path(pick, (params, state), settled)

    def _schedule(self) -> LearningRateSchedule | None:
        rate = self._learning_rate
        return rate if isinstance(rate, LearningRateSchedule) else None

    def _progress(self) -> tuple[Array, Array]:
        return keras.ops.convert_to_tensor(self.learning_rate), self.iterations.value

    def _as_of_now(self, schedule: Any, state: Any, rate: Array, iterations: Array) -> Any:
        """A schedule is handed over whole, since `catch_up` reads it ahead."""
        if schedule is None:
            return self._transformation(rate)
        return self._transformation(lambda count: schedule(count - state.count + iterations))

    def _transformation(self, learning_rate: Any) -> optax.GradientTransformationExtraArgs:
        options = dict(self._options)
        if self._kind in _DECAY_MASKS:
            options[_DECAY_MASKS[self._kind]] = self._decays()
        return _CONSTRUCTORS[self._kind](learning_rate, **options)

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

    def get_config(self) -> dict[str, Any]:
        theirs = super().get_config()
        config = {key: theirs[key] for key in ("learning_rate", *_LEFT_TO_KERAS)}
        config |= keras.saving.serialize_keras_object(dict(self._options))
        config["decays"] = self._decays() if self.built else None
        return config | {"name": self._kind, "has_been_sparse": self._has_been_sparse}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Optimizer":
        options = keras.saving.deserialize_keras_object(dict(config), custom_objects)
        has_been_sparse, decays = options.pop("has_been_sparse"), options.pop("decays")
        optimizer = cls(**options)
        optimizer._has_been_sparse, optimizer._saved_decays = has_been_sparse, decays
        return optimizer


def _as_keras_takes_it(learning_rate: Any) -> Any:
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
