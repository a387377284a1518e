"""Before a training step, gives its new keys rows, and renews those rows.

A layer cannot do so as it is called: it has no optimizer, and is inside the gradient by then.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax import Array
from jax.extend.core import jaxpr_as_fun
from keras.src.backend.common.stateless_scope import StatelessScope

import jaxopt_ext as jx
from jaxopt_ext._core.jaxprs import without_dead_code
from jaxopt_ext.keras._embedding import Lookup, VocabularyEmbedding, sparse_step
from jaxopt_ext.keras._optimizer import Optimizer, is_dry_run
from jaxopt_ext.keras._room import State

_OUT_OF_REACH = (
    "The keys of {} cannot be found before the step. Call the layer in each training step, and "
    "outside any jit, scan, cond or remat of your own; or set its trainable to False."
)


def with_rows_assigned(
    model: keras.Model,
    optimizers: Sequence[Optimizer],
    train_step: Callable[[State, Any], Any],
    state: State,
    data: Any,
) -> State:
    """The state from which `train_step` need only look its keys up."""
    layers = _trained_layers(model)
    if not layers:
        return state
    trainers = [_optimizer_of(layer, optimizers) for layer in layers]
    all_keys = _keys_in_step(layers, train_step, state, data)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    pairs = zip(itertools.chain(*groups), itertools.chain(*state[:3]), strict=True)
    with StatelessScope(list(pairs)):
        for layer, optimizer, (keys, is_given) in zip(layers, trainers, all_keys, strict=True):
            fresh, key = layer._assign(keys, is_given)
            _renew(layer, optimizer, fresh, key)
        return *([variable.value for variable in group] for group in groups), *state[3:]


def _trained_layers(model: keras.Model) -> list[VocabularyEmbedding]:
    trained = {id(variable) for variable in model.trainable_variables}
    layers = [x for x in model._flatten_layers() if isinstance(x, VocabularyEmbedding)]
    return [layer for layer in layers if layer.built and id(layer.embeddings) in trained]


def _optimizer_of(layer: VocabularyEmbedding, optimizers: Sequence[Optimizer]) -> Optimizer:
    for optimizer in optimizers:
        if any(x is layer.embeddings for x in optimizer._trainable_variables):
            return optimizer
    raise ValueError(
        f"{layer.name} needs an optimizer that can reset the state of a row for a new key. "
        "Compile the model with a new jaxopt_ext.keras.Optimizer, or set the layer's trainable to "
        "False."
    )


def _keys_in_step(
    layers: Sequence[VocabularyEmbedding],
    train_step: Callable[[State, Any], Any],
    state: State,
    data: Any,
) -> list[tuple[Array, Array]]:
    """Traces the whole step, since a loss may look keys up too. All but the keys is dropped."""

    def dry_run(state: State, data: Any) -> list[tuple[Array, Array]]:
        with sparse_step() as lookups:
            train_step(state, data)
        return [_keys_of(layer, lookups) for layer in layers]

    token = is_dry_run.set(True)
    try:
        jaxpr, shapes = jax.make_jaxpr(dry_run, return_shape=True)(state, data)
    finally:
        is_dry_run.reset(token)
    # Keys that have escaped from an inner transformation show up as constants.
    if any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts):
        raise ValueError(_OUT_OF_REACH.format(" or ".join(layer.name for layer in layers)))
    found = jaxpr_as_fun(without_dead_code(jaxpr))(*jax.tree.leaves((state, data)))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def _keys_of(layer: VocabularyEmbedding, lookups: Sequence[Lookup]) -> tuple[Array, Array]:
    """Those of all its calls at once, so that the keys of one do not evict those of another."""
    own = [lookup for lookup in lookups if lookup.layer is layer]
    if not own:
        raise ValueError(_OUT_OF_REACH.format(layer.name))
    return jnp.concatenate([x.keys for x in own]), jnp.concatenate([x.is_given for x in own])


def _renew(layer: VocabularyEmbedding, optimizer: Optimizer, fresh: Array, key: Array) -> None:
    ids = [fresh if x is layer.embeddings else None for x in optimizer._trainable_variables]
    (params, state), calls = optimizer._values(), optimizer._iterations.value
    tx = optimizer._averaged(optimizer._transformation(1.0), calls)

    def renew(tx: Any, state: Any) -> tuple[Any, Any]:
        return jx.renew_rows(tx, state, params, ids, layer._draw, key)

    if optimizer._accumulator:
        optimizer._assign(*optimizer._accumulator.around(renew, tx, state, calls))
    else:
        optimizer._assign(*renew(tx, state))
