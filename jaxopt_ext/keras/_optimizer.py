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
from keras.src.utils.naming import auto_name

import jaxopt_ext as jx
from jaxopt_ext._core.trees import Path
from jaxopt_ext._engine.catch_up import History
from jaxopt_ext._engine.optimizer import with_decoupled_decay
from jaxopt_ext._engine.options import require_numbers
from jaxopt_ext._sparsify.api import is_sparsifying
from jaxopt_ext.keras import _saved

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
_AVERAGES = "an average of the weights would pass over every table on every step"
_REFUSED = {
    "use_ema": _AVERAGES,
    "ema_momentum": _AVERAGES,
    "ema_overwrite_frequency": _AVERAGES,
    "gradient_accumulation_steps": "Keras would sum dense gradients. Use a larger batch",
    **dict.fromkeys(["mask", "weight_decay_mask"], "call exclude_from_weight_decay instead"),
}
_ADAMW_DECAY = 1e-4  # As in `jx.adamw`.
_LARGE_TABLE = 2**20  # Elements.

_NO_LONGER_SPARSE = (
    "This optimizer was saved from a sparse model, but now gets dense gradients, so a step costs "
    "the whole table. Call jaxopt_ext.keras.sparsify(model) after load_model."
)
_NEVER_SPARSE = (
    "This optimizer gets a dense gradient for {}, so a step costs the whole table. Call "
    "jaxopt_ext.keras.sparsify(model) before fit."
)


@keras.saving.register_keras_serializable("jaxopt_ext")
class Optimizer(keras.optimizers.Optimizer):
    """One of our optimizers, by name, for `model.compile`. See also `sparsify`.

    `finalize_variable_values` settles every row, and a sparse model calls it when that is needed.

    Args:
        name: That of one of our optimizers, such as "adam" or "rowwise_adagrad".
        learning_rate: A number, which callbacks may change, or a Keras schedule.
        weight_decay: As in Keras, each step takes `learning_rate * weight_decay * w` from a weight.
        **options: The other arguments of that optimizer, with `coupled_weight_decay` for the
            decay that it adds to the gradient; and Keras's `clipnorm`, `clipvalue`,
            `global_clipnorm` and `loss_scale_factor`.

    Example:
        >>> import keras
        >>> from jaxopt_ext import keras as jxk
        >>> weight = keras.Variable([1.0, 1.0])
        >>> _ = jxk.Optimizer("sgd", 0.5).apply([keras.ops.array([1.0, 0.0])], [weight])
        >>> weight.numpy().tolist()
        [0.5, 1.0]
    """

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
        theirs = {key: options.pop(key) for key in _LEFT_TO_KERAS if key in options}
        rate, decay = _as_keras_takes_it(learning_rate), _plain("weight_decay", weight_decay)
        super().__init__(rate, decay, name=auto_name(name), **theirs)
        self._options = {key: _plain(key, value) for key, value in options.items()}
        self._kind, self._has_been_sparse = name, False
        self._saved_decays: list[bool] | None = None
        self._keeps_decay = decay is not None  # The state depends on it, so `build` fixes it.
        self._transformation(learning_rate)  # It checks the options now, and not in `fit`.
        self._settled = jax.jit(self._settle, static_argnums=0, donate_argnums=(1, 2))

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._keeps_decay |= self.weight_decay is not None
        state = self._transformation(1.0).init([variable.value for variable in variables])
        self._structure: Any
        entries, self._structure = jax.tree.flatten_with_path(state)
        # Saved models hold these by their order, which is that of the state's leaves.
        self._slots = [self._add_slot(path, value) for path, value in entries]

    def _add_slot(self, path: Path, value: Array) -> keras.Variable:
        return self.add_variable(
            value.shape,
            lambda *args, **kwargs: value,
            value.dtype.name,
            layout=value.sharding if isinstance(value.sharding, jax.NamedSharding) else None,
            name=jax.tree_util.keystr(path, simple=True, separator="_"),
        )

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if "coupled_weight_decay" in self._options and self._kind != "adadelta":
            raise ValueError("coupled_weight_decay acts on all weights. Use weight_decay.")
        super().exclude_from_weight_decay(var_list, var_names)
        self._saved_decays = None

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        """The step takes it, row by row."""

    def _backend_update_step(
        self,
        grads: Sequence[Array],
        trainable_variables: Sequence[Any],
        learning_rate: optax.ScalarOrSchedule,
    ) -> None:
        self._warn_unless_sparse(trainable_variables)
        given: list[Array | None] = [None] * len(self._trainable_variables)
        for grad, variable in zip(grads, trainable_variables, strict=True):
            given[self._get_variable_index(variable)] = keras.ops.convert_to_tensor(grad)
        params, state = self._values()
        tx = self._transformation(keras.ops.convert_to_tensor(learning_rate))
        self._assign(*jx.step(tx, given, state, params))

    def _warn_unless_sparse(self, variables: Sequence[keras.Variable]) -> None:
        was_sparse, self._has_been_sparse = self._has_been_sparse, is_sparsifying.get()
        if self._has_been_sparse:
            return
        tables = [x for x in variables if "embedding" in x.name and x.value.size >= _LARGE_TABLE]
        if was_sparse:
            warnings.warn(_NO_LONGER_SPARSE, stacklevel=2)
        elif tables:
            warnings.warn(_NEVER_SPARSE.format(tables[0].path), stacklevel=2)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        history = getattr(self._values()[1], "ledger", None) if self.built else None
        if history is None or not _lags(history):
            return
        given = {id(variable) for variable in var_list}
        chosen = tuple(id(variable) in given for variable in self._trainable_variables)
        self._assign(*self._settled(chosen, *self._values()))

    def _settle(self, chosen: tuple[bool, ...], params: Any, state: Any) -> Any:
        settled = jx.settle(self._transformation(1.0), state, params)

        def pick(path: Path, old: Array, new: Array) -> Array:
            """What belongs to a variable stands in a list, at that variable's index."""
            return new if chosen[getattr(path[-1], "idx", 0)] else old

        return jax.tree.map_with_path(pick, (params, state), settled)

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
        if not self.built or [x.shape for x in saved] == [x.shape for x in self.variables]:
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
        optimizer = cls(**options)
        optimizer._has_been_sparse, optimizer._saved_decays = has_been_sparse, decays
        return optimizer


@jax.jit
def _lags(history: History) -> Array:
    is_behind = ((x != history.clock).any() for x in history.seen_at)
    return jnp.array([*is_behind, *(x.any() for x in history.paid or ())]).any()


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
