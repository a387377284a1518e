"""Loads the variables of a Keras `Optimizer`, through `jx.migrate` since they may be older.

They come in three groups: Keras's own (the count of calls, and the rate), the leaves of our state,
and the accumulator's. The size of the second group depends on `catch_up`, and on the *format* of
the state, which has changed between releases: see `_upkeep/old_formats/`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import optax
from jax import Array
from keras.optimizers.schedules import LearningRateSchedule

import jaxopt_ext as jx
from jaxopt_ext._upkeep.migrate import state_from_keras
from jaxopt_ext.keras._average import Average

if TYPE_CHECKING:
    from jaxopt_ext.keras._optimizer import Optimizer


def with_earlier_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Adds the defaults of formats 1 and 2, so that such a model trains as it did before."""
    options = {"catch_up": False, "stochastic_rounding": False} | options
    if options["name"].endswith("ftrl"):
        options.setdefault("warm_start", False)
    if options["name"] != "adamw" and "weight_decay" in options:
        options["coupled_weight_decay"] = options.pop("weight_decay")
    return options


def load_by_position(optimizer: Optimizer, saved: Sequence[np.ndarray]) -> bool:
    """Loads the contents of a `.keras` or `.h5` file. Returns False if they do not fit."""
    theirs, held = _other_variables(optimizer)
    start, end = len(theirs), len(saved) - len(held)
    params, like = optimizer._values()
    state = state_from_keras(saved[start:end], like, len(params))
    if state is not None:
        _load(optimizer, saved[:start], state, saved[end:])
    return state is not None


def set_state_tree(
    set_plain: Callable[[dict], None], optimizers: Sequence[Optimizer], state_tree: dict
) -> None:
    """Loads an Orbax checkpoint, in which Keras would skip the variables of another format."""
    saved = dict(state_tree.get("optimizer_variables", {}))
    built = [x for x in optimizers if x.built]
    scopes = []
    if len(built) == 1:  # Each optimizer of a kind but the first has a number in its name.
        scopes = [x for x in saved if re.fullmatch(rf"{built[0]._recipe.kind}(_\d+)?", x)]
    if len(scopes) != 1 or not saved[scopes[0]]:
        return set_plain(state_tree)
    own = saved.pop(scopes[0])
    set_plain(state_tree | {"optimizer_variables": saved})
    _load_by_name(built[0], own)


def _load_by_name(optimizer: Optimizer, variables: Mapping[str, np.ndarray]) -> None:
    saved = dict(variables)
    theirs, held = ([saved.pop(x.name) for x in group] for group in _other_variables(optimizer))
    params, like = optimizer._values()
    _load(optimizer, theirs, state_from_keras(saved, like, len(params)), held)


def _other_variables(optimizer: Optimizer) -> tuple[list, list]:
    """Returns Keras's own variables, and the accumulator's."""
    held = optimizer._accumulator.variables if optimizer._accumulator else []
    return optimizer.variables[: -len(optimizer._slots) - len(held)], held


def _load(
    optimizer: Optimizer,
    theirs: Sequence[np.ndarray],
    state: optax.OptState,
    held: Sequence[np.ndarray],
) -> None:
    for variable, value in zip(optimizer.variables, theirs, strict=False):
        variable.assign(value)
    if optimizer._accumulator:
        optimizer._accumulator.load(held)
    # Keras reads a schedule at its own count, which may be ahead of the one in our state.
    ahead = optimizer.iterations - state.get("inner_state", state)["count"]
    rate = optimizer._learning_rate
    is_schedule = isinstance(rate, LearningRateSchedule)
    tx = optimizer._transformation((lambda n: rate(n + ahead)) if is_schedule else rate.value)
    average = optimizer._average()
    params, new = jx.migrate(jx.averaged(tx, 0) if average else tx, state, optimizer._values()[0])
    if average and "pending" in state:
        new = new._replace(average=_average_of_format_3(average, params, new.average))
    optimizer._assign(params, new)
    optimizer._awaits_migration = False


def _average_of_format_3(average: Average, params: list[Array], saved: list[Array]) -> list[Array]:
    """Returns the average as of the last call.

    With accumulation, format 3 saved the average as it would be just before the next step.
    """
    calls, per_step = int(average.calls), average.calls_per_step
    left = 0 if calls < per_step else average.momentum ** (per_step - 1 - calls % per_step)
    pairs = zip(params, saved, strict=True)
    return [(w + (x - w) / left if left else w).astype(x.dtype).copy() for w, x in pairs]
