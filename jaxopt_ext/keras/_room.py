"""Finds how many ids a batch looks up, so that accumulators have room before it is trained on."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from keras.src.trainers.data_adapters import data_adapter_utils

from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._sparsify.pipeline import RewriteOptions, rewrite
from jaxopt_ext.keras._accumulator import Room
from jaxopt_ext.keras._optimizer import Optimizer

State = tuple[Any, ...]  # As `train_step` takes it.
Needs = dict[int, Room]  # By the `id` of a weight.

# The type of the last batches of an epoch, if they are too few for one execution.
PartialBatches: Any = getattr(data_adapter_utils, "PartialBatchList", None)


class TrainFunction:
    """In the place of a model's `train_function`. It acts outside `jit`, where shapes may change.

    Args:
        model: One whose `train_function` has just been made.
        optimizers: Those of its optimizers that accumulate.
        remake: Sets the model's `train_function` to a new one of Keras's.
        measure: From the state and a batch, the room that it needs.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizers: Sequence[Optimizer],
        remake: Callable[[], None],
        measure: Callable[[State, Any], Needs],
    ) -> None:
        self._model, self._optimizers = model, optimizers
        self._remake, self._measure = remake, measure
        self._plain, self._made_for = model.train_function, self._rooms()
        self._needs: dict[Any, Needs] = {}

    def __call__(self, state: State, iterator: Iterator[Any]) -> Any:
        taken = take_batches(iterator, self._model.steps_per_execution)
        needs = self._needs_of(state, _shapes_of(taken, self._model.steps_per_execution))
        has_room = all(optimizer._has_room(needs) for optimizer in self._optimizers)
        if not has_room or self._rooms() != self._made_for:
            state = self._with_room(state, needs)
        return self._plain(state, itertools.chain(taken, iterator))

    def _rooms(self) -> list[list[Room] | None]:
        return [optimizer._rooms() for optimizer in self._optimizers]

    def _needs_of(self, state: State, batches: list[Any]) -> Needs:
        leaves, structure = jax.tree.flatten(batches)
        key = structure, *leaves
        if key not in self._needs:
            each = [self._measure(state, batch) for batch in batches]
            self._needs[key] = {weight: _most([x[weight] for x in each]) for weight in each[0]}
        return self._needs[key]

    def _with_room(self, state: State, needs: Needs) -> State:
        model = self._model
        # Within an epoch, Keras keeps the values apart from their variables.
        groups = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        for variable, value in zip(itertools.chain(*groups), itertools.chain(*state), strict=True):
            variable.assign(value)
        for optimizer in self._optimizers:
            optimizer._make_room(needs)
        self._remake()  # Keras's function holds the sharding of each variable.
        self._plain, self._made_for = model.train_function, self._rooms()
        model.train_function = self
        return *state[:2], [variable.value for variable in model.optimizer.variables], state[3]


def measure(
    model: keras.Model,
    train_step: Callable[[State, Any], Any],
    names: Sequence[str],
    tables: Callable[[str], bool] | None,
    state: State,
    batch: Any,
) -> Needs:
    """Traces the plain `train_step` with an optimizer that returns its gradients as the weights."""

    def gradients(state: State, batch: Any) -> Any:
        return train_step(state, batch)[1][0]

    def passing_on(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        return grads, optimizer_variables

    model.optimizer.stateless_apply = passing_on
    try:
        jaxpr = jax.make_jaxpr(gradients)(state, batch)
    finally:
        del model.optimizer.stateless_apply
    inputs = jax.tree.leaves((state, batch))
    all_names = [*(f"weights[{name!r}]" for name in names), *["state"] * (len(inputs) - len(names))]
    options = RewriteOptions("train_step", returns_rows=True, accepts=tables)
    rewritten = rewrite(jaxpr, all_names, inputs, options)
    grads, _ = rewritten.structure.unflatten(rewritten.jaxpr.out_avals)
    pairs = zip(model.trainable_variables, grads, strict=True)
    return {id(weight): _room_for(weight, grad) for weight, grad in pairs}


def _room_for(weight: keras.Variable, grad: Any) -> Room:
    if not is_row_sparse(grad):
        return None
    return max(1, grad.values.size // math.prod(weight.shape[1:]))


def _most(rooms: list[Room]) -> Room:
    return None if None in rooms else max(filter(None, rooms))


def take_batches(iterator: Iterator[Any], steps: int) -> list[Any]:
    """What one execution takes from the iterator. An older Keras takes the batches one by one."""
    return [next(iterator), *itertools.islice(iterator, 0 if PartialBatches else steps - 1)]


def _shapes_of(taken: list[Any], steps: int) -> list[Any]:
    """Those of the batches in what was taken."""
    if steps == 1 or PartialBatches is None:
        return _shapes(taken)
    if isinstance(taken[0], PartialBatches):
        return _shapes(list(taken[0]))
    return _shapes(taken, first_axis=1)


def _shapes(batches: list[Any], first_axis: int = 0) -> list[Any]:
    def shape(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[first_axis:], jax.dtypes.canonicalize_dtype(x.dtype))

    return jax.tree.map(shape, batches)
