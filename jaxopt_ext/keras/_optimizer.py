"""One of our optimizers behind the interface of Keras's.

Each leaf of the Optax state is a Keras variable. A step reads them all, calls `jx.step`, and
assigns the results. Saved models name this module, so the class has to stay here.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import keras
import numpy as np
import optax
from jax import Array
from keras.src.utils.naming import auto_name

import jaxopt_ext as jx
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._engine.state import FORMAT
from jaxopt_ext._sparsify.deferred.arrays import as_plain
from jaxopt_ext._sparsify.rewriter import is_sparsifying
from jaxopt_ext._upkeep.fresh_rows import FreshRows
from jaxopt_ext.keras import _options, _saved
from jaxopt_ext.keras._accumulation import Accumulator, Room, Values
from jaxopt_ext.keras._average import Average, as_weights, check_can_replace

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


@keras.saving.register_keras_serializable("jaxopt_ext")
class Optimizer(keras.optimizers.Optimizer):
    """One of our optimizers, by name, for `model.compile`. See also `sparsify`.

    Args:
        name: The name of one of our optimizers, such as "adam" or "rowwise_adagrad".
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
        weight_decay: optax.ScalarOrSchedule | None = None,
        **options: object,
    ) -> None:
        scope = options.pop("scope", None)
        recipe, theirs = _options.split_arguments(name, learning_rate, weight_decay, options)
        default_scope = auto_name(name)
        super().__init__(name=scope or default_scope, **theirs)
        self._recipe = recipe
        self._accumulator: Accumulator | None = None
        # `from_config` sets these four.
        self._saved_decays: list[bool] = []
        self._saved_rooms: list[Room] = []
        self._has_been_sparse = self._awaits_migration = False
        self._transformation(learning_rate)  # It checks the options now, and not in `fit`.

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        self._built_with = self.use_ema, self.gradient_accumulation_steps
        self._check_takes_a_step(variables, variables)
        # Keras would make a dense average and a dense sum of its own for each variable.
        self.use_ema, self.gradient_accumulation_steps = False, None
        super().build(variables)
        self.use_ema, self.gradient_accumulation_steps = self._built_with
        self._recipe.has_decay |= self.weight_decay is not None
        state = self._averaged(self._transformation(1.0)).init([x.value for x in variables])
        self._structure: PyTreeDef
        entries, self._structure = jax.tree.flatten_with_path(state)
        # Saved models hold these by their order, which is that of the state's leaves.
        self._slots = [
            self._add_slot(jax.tree_util.keystr(path, simple=True, separator="_"), value)
            for path, value in entries
        ]
        if self.use_ema:
            averages = self._structure.unflatten(self._slots).average
            check_can_replace(averages, list(variables))
            self._model_variables_moving_average = averages  # For `SwapEMAWeights`.
        if every_k := self.gradient_accumulation_steps:
            saved = list(self._saved_rooms)
            rooms = saved if len(saved) == len(variables) else [None] * len(variables)
            self._accumulator = Accumulator(
                every_k, self._iterations, variables, rooms, self._add_slot, self._untrack_variable
            )

    def _add_slot(self, name: str, value: Array) -> keras.Variable:
        return self.add_variable(
            value.shape,
            lambda *args, **kwargs: value,
            value.dtype.name,
            layout=value.sharding if isinstance(value.sharding, jax.NamedSharding) else None,
            name=name,
        )

    def exclude_from_weight_decay(
        self, var_list: list | None = None, var_names: list | None = None
    ) -> None:
        if "coupled_weight_decay" in self._recipe.options and self._recipe.kind != "adadelta":
            raise ValueError("coupled_weight_decay acts on all weights. Use weight_decay.")
        super().exclude_from_weight_decay(var_list, var_names)
        self._saved_decays = []

    def _backend_apply_gradients(
        self, grads: Sequence[Array], trainable_variables: Sequence[keras.Variable]
    ) -> None:
        """Takes the step. Keras unscales the gradients before, and applies constraints after."""
        if self._awaits_migration:
            raise ValueError(_NOT_MIGRATED)
        self._check_takes_a_step(self._trainable_variables, trainable_variables)
        if self._accumulator and any(self._accumulator.rooms) and not is_sparsifying.get():
            raise ValueError(_HOLDS_ROWS)
        self._warn_unless_sparse(trainable_variables)
        given: list[Array | None] = [None] * len(self._trainable_variables)
        for grad, variable in zip(grads, trainable_variables, strict=True):
            given[self._get_variable_index(variable)] = keras.ops.convert_to_tensor(grad)
        params, state = self._values()
        plain = self._transformation(keras.ops.convert_to_tensor(self.learning_rate))
        tx, average = self._averaged(plain), self._average()
        if self._accumulator:
            values = self._accumulator.run(
                lambda tx, state: jx.step(tx, given, state, params), self._clipping(tx), state
            )
            if average:
                values = average.between_steps(plain, values)
        else:
            values = jx.step(tx, self._clip_gradients(given), state, params)
        if average and self.ema_overwrite_frequency:
            values = average.overwritten_if_due(self.ema_overwrite_frequency, values)
        self._assign(*values)

    def _renew_rows(
        self, table: keras.Variable, ids: FreshRows, init: Callable, key: Array
    ) -> None:
        """Calls `jx.renew_rows` on one table, its state, its average and its held gradients."""
        by_weight = [ids if x is table else None for x in self._trainable_variables]
        params, state = self._values()
        tx = self._averaged(self._transformation(1.0))

        def renew(tx: optax.GradientTransformation, state: optax.OptState) -> Values:
            return jx.renew_rows(tx, state, params, by_weight, init, key)

        accumulator = self._accumulator
        self._assign(*(accumulator.run(renew, tx, state) if accumulator else renew(tx, state)))

    def _clipping(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        """Keras clips the mean of the accumulated gradients, and not each of them."""

        def update(grads: list[Array], state: optax.OptState, params: list[Array]) -> Values:
            return tx.update(self._clip_gradients(grads), state, params)

        return optax.GradientTransformation(tx.init, update)

    def _check_takes_a_step(
        self, variables: Sequence[keras.Variable], stepped: Sequence[keras.Variable]
    ) -> None:
        """Raises if a variable is not `stepped`, though averaging or accumulation needs all."""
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
        """Brings each table up to date now, and not when it is next read, as `jx.settle` does.

        Args:
            var_list: The variables to settle. By default, all that the optimizer trains.
        """
        for variable in self._trainable_variables if var_list is None else var_list:
            # Within an epoch Keras may keep the value apart from its variable. `_value` is then
            # None, which `as_plain` leaves alone.
            as_plain(variable._value)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """With `use_ema`, sets the weights to their average. `fit` ends with this."""
        # If the first step failed, `fit` has dropped all values. Let its error show.
        if self.use_ema and self.built and self._iterations._value is not None:
            chosen = set(map(id, var_list))
            averages = as_weights(self._values())
            for weight, value in zip(self._trainable_variables, averages, strict=True):
                if id(weight) in chosen:
                    weight.assign(value)

    def _transformation(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        decays = self._decays() if self.built else []
        return self._recipe.transformation(rate, self.weight_decay, decays)

    def _average(self) -> Average | None:
        if not self.use_ema:
            return None
        calls_per_step = self.gradient_accumulation_steps or 1
        return Average(float(self.ema_momentum), calls_per_step, self._iterations.value)

    def _averaged(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        average = self._average()
        return average.around(tx) if average else tx

    def _decays(self) -> list[bool]:
        """Tells which variables decay. Keras itself forgets the exclusions in a saved model."""
        own = [self._use_weight_decay(variable) for variable in self._trainable_variables]
        saved = list(self._saved_decays)
        return saved if len(saved) == len(own) else own

    def _values(self) -> Values:
        params = [variable.value for variable in self._trainable_variables]
        return params, self._structure.unflatten([slot.value for slot in self._slots])

    def _assign(self, params: list[Array], state: optax.OptState) -> None:
        variables = [*self._trainable_variables, *self._slots]
        for variable, value in zip(variables, jax.tree.leaves((params, state)), strict=True):
            variable.assign(value)

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        saved = [np.asarray(store[str(i)]) for i in range(len(store.keys()))]
        if not (self.built and _saved.load_by_position(self, saved)):
            super().load_own_variables(store)  # It says what does not fit.

    def get_config(self) -> dict[str, object]:
        theirs = super().get_config()
        config = {key: theirs[key] for key in ("learning_rate", *_options.CLIPPING_AND_SCALING)}
        if self.use_ema:
            config |= {key: theirs[key] for key in _options.AVERAGING}
        if self.gradient_accumulation_steps:
            config["gradient_accumulation_steps"] = self.gradient_accumulation_steps
            config["max_ids"] = self._accumulator.rooms if self._accumulator else None
        decay = (self.weight_decay or 0.0) if self._recipe.has_decay else self.weight_decay
        config |= keras.saving.serialize_keras_object(
            self._recipe.options | {"weight_decay": decay}
        )
        config["decays"] = self._decays() if self.built else None
        config["has_been_sparse"] = self._has_been_sparse
        # An Orbax checkpoint finds the variables by their paths, which begin with the scope.
        return config | {"name": self._recipe.kind, "scope": self.name, "format": FORMAT}

    @classmethod
    def from_config(cls, config: dict, custom_objects: dict | None = None) -> "Optimizer":
        options = keras.saving.deserialize_keras_object(dict(config), custom_objects)
        saved_format = options.pop("format", None)
        if saved_format is None:
            options = _saved.with_earlier_defaults(options)
        has_been_sparse, decays = options.pop("has_been_sparse"), options.pop("decays")
        rooms = options.pop("max_ids", None)
        optimizer = cls(**options)
        optimizer._saved_decays, optimizer._saved_rooms = decays or [], rooms or []
        optimizer._has_been_sparse = has_been_sparse
        has_lagged = optimizer.use_ema or optimizer._transformation(1.0).update.catches_up
        optimizer._awaits_migration = saved_format != FORMAT and has_lagged
        return optimizer
