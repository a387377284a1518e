"""`jx.settle` for some of an optimizer's variables, and for Keras's average of them."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxopt_ext as jx
from jaxopt_ext._core.trees import Path, nodes_of_type
from jaxopt_ext._engine.catch_up import History
from jaxopt_ext.keras._average import Average

Chosen = tuple[bool, ...]  # For each variable that the optimizer trains.


def settled(
    tx: optax.GradientTransformation,
    average: Average | None,
    chosen: Chosen,
    values: tuple[Any, Any],
    calls: Array,
) -> tuple[Any, Any]:
    """`values` are the weights and the state of `tx`, which is given without its average."""
    params, state = values
    params, state = jx.settle(average.around(tx, calls) if average else tx, state, params)
    if average:
        state = average.as_keras_has_it(params, state, calls)

    def pick(path: Path, old: Array, new: Array) -> Array:
        """What belongs to a variable stands in a list, at that variable's index."""
        return new if chosen[getattr(path[-1], "idx", 0)] else old

    return jax.tree.map_with_path(pick, values, (params, state))


def overwritten(chosen: Chosen, values: tuple[Any, Any], is_due: Any = True) -> tuple[Any, Any]:
    """With the average in the place of each chosen weight, which must be settled."""
    params, state = values
    weights = [
        jnp.where(is_due, average.astype(param.dtype), param) if is_chosen else param
        for is_chosen, param, average in zip(chosen, params, state.average, strict=True)
    ]
    return weights, state


@jax.jit(static_argnums=0)
def is_settled(average: Average | None, state: Any, calls: Array) -> Array:
    lags = jnp.array([_lags(history) for history in nodes_of_type(state, History)], bool).any()
    return ~lags & average.is_as_keras_has_it(state, calls) if average else ~lags


def _lags(history: History) -> Array:
    is_behind = ((x != history.clock).any() for x in history.seen_at)
    return jnp.array([*is_behind, *(x.any() for x in history.paid or ())]).any()
