"""Turns the arguments of the Keras `Optimizer` into one of our Optax transformations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from keras.optimizers.schedules import LearningRateSchedule

import jaxopt_ext as jx
from jaxopt_ext._engine.optimizer import with_decoupled_decay
from jaxopt_ext._engine.options import require_numbers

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

# The options that are passed on to Keras's base class.
CLIPPING_AND_SCALING = "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"
AVERAGING = "use_ema", "ema_momentum", "ema_overwrite_frequency"
_OF_KERAS = *CLIPPING_AND_SCALING, *AVERAGING, "gradient_accumulation_steps"

_ADAMW_DECAY = 1e-4  # As in `jx.adamw`.


@dataclass
class Recipe:
    """The fixed arguments. A transformation is made in each trace, as the rate is a variable."""

    kind: str
    options: dict[str, object]
    has_decay: bool  # The layout of the state depends on it, so it cannot change after `build`.

    def transformation(
        self,
        learning_rate: optax.ScalarOrSchedule,
        weight_decay: optax.ScalarOrSchedule | None,
        decays: list[bool],
    ) -> optax.GradientTransformationExtraArgs:
        options, mask = dict(self.options), None if all(decays) else decays
        if weight_decay and not self.has_decay:
            raise ValueError(
                "weight_decay was set after the optimizer was built without one. Give it a "
                "weight_decay when you make it, which may be 0 until you change it."
            )
        if "coupled_weight_decay" in options:
            if self.has_decay:
                raise ValueError("Pass weight_decay or coupled_weight_decay, but not both.")
            options["weight_decay"] = options.pop("coupled_weight_decay")
            if self.kind == "adadelta":
                options["weight_decay_mask"] = mask
        # Keras's decay is decoupled in every optimizer, so AdamW is only Adam with a default.
        tx = _CONSTRUCTORS["adam" if self.kind == "adamw" else self.kind](learning_rate, **options)
        if not self.has_decay:
            return tx
        return with_decoupled_decay(tx.update, weight_decay, mask).transformation()


def split_arguments(
    name: str,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule | None,
    options: dict[str, object],
) -> tuple[Recipe, dict[str, object]]:
    """Returns the recipe for our optimizer, and the arguments for Keras's base class."""
    if name not in _CONSTRUCTORS:
        raise ValueError(f"name is {name!r}. Pass one of {', '.join(_CONSTRUCTORS)}.")
    ours = dict(options)
    for option in ("mask", "weight_decay_mask"):
        if ours.pop(option, None):
            raise ValueError(
                f"{option} cannot be honoured: call exclude_from_weight_decay instead."
            )
    if weight_decay is None and name == "adamw":
        weight_decay = _ADAMW_DECAY
    require_numbers(weight_decay=weight_decay)
    if not callable(learning_rate):
        learning_rate = float(learning_rate)
    elif not isinstance(learning_rate, LearningRateSchedule):
        raise TypeError(
            f"learning_rate is {learning_rate!r}, which Keras could not save. Pass a number, or a "
            "keras.optimizers.schedules.LearningRateSchedule."
        )
    ours = {key: _savable(key, value) for key, value in ours.items()}
    theirs = {key: ours.pop(key) for key in _OF_KERAS if key in ours}
    theirs["learning_rate"] = learning_rate
    theirs["weight_decay"] = _savable("weight_decay", weight_decay)
    return Recipe(name, ours, has_decay=weight_decay is not None), theirs


def _savable(key: str, value: Any) -> object:
    """Returns an option in a form that JSON can hold."""
    if key.endswith("_dtype") and value is not None:
        return jnp.dtype(value).name
    return value.item() if isinstance(value, np.generic | np.ndarray | Array) else value
