"""Keras's `gradient_accumulation_steps`, built on `jx.multi_steps`.

`multi_steps` must be told its *room* for each table, the most ids that one call looks up, but Keras
builds an optimizer without showing it a batch. So before a batch of a new shape is trained on,
`TrainFunction` traces the step to count its ids, and enlarges the `Accumulator` if they do not fit.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from jax import Array
from keras.src.trainers.data_adapters import data_adapter_utils

import jaxopt_ext as jx
from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._multi_steps import MultiStepsState
from jaxopt_ext._sparsify.pipeline import RewriteOptions, rewrite

Room = int | None  # A weight's `max_ids`, which is None for a dense sum.
Needs = dict[int, Room]  # By the `id` of a weight.
Values = tuple[list[Array], optax.OptState]  # The weights, and the optimizer's state.

# The values of the trainable, the non-trainable, the optimizer's and the metrics' variables.
State = tuple[Sequence[Array], ...]
StepResult = tuple[dict[str, Array], State]  # The logs, and the new state.
TrainStep = Callable[..., StepResult]

# An *execution* is one call of `train_function`, on `steps_per_execution` batches. This is the type
# of the last batches of an epoch, if they are too few for one. An older Keras has no such type.
PartialBatches: Any = getattr(data_adapter_utils, "PartialBatchList", None)


class Accumulator:
    """The gradients that `jx.multi_steps` holds, as variables of the optimizer.

    Each weight has two: its ids, which are empty for a dense sum, and its rows or sum. So their
    number is fixed, and their shapes tell the rooms of a saved state.
    """

    def __init__(
        self,
        every_k: int,
        calls: keras.Variable,
        weights: Sequence[keras.Variable],
        rooms: Sequence[Room],
        add_variable: Callable[[str, Array], keras.Variable],
        remove_variable: Callable[[keras.Variable], None],
    ) -> None:
        self.every_k, self._calls, self._weights = every_k, calls, list(weights)
        self._add_variable, self._remove_variable = add_variable, remove_variable
        self.variables: list[keras.Variable] = []
        self._replace(list(map(self._empty, weights, rooms)))

    @property
    def rooms(self) -> list[Room]:
        return _rooms_of(self.variables)

    def run(
        self, change: Callable[..., Values], tx: optax.GradientTransformation, state: optax.OptState
    ) -> Values:
        """Wraps `tx` and `state` in `multi_steps`, and calls `change` on them.

        The gradients that `multi_steps` then holds are stored in `variables`.
        """
        calls = self._calls.value
        ids, sums = zip(*self._held(), strict=True)
        listed = tuple(x if x.size else None for x in ids)
        whole = MultiStepsState(
            calls % self.every_k, calls // self.every_k, state, list(sums), listed
        )
        params, new = change(jx.multi_steps(tx, self.every_k, self.rooms), whole)
        held = (x for pair in zip(new.ids, new.acc_grads, strict=True) for x in pair)
        for variable, value in zip(self.variables, held, strict=True):
            if value is not None:
                variable.assign(value)
        return params, new.inner_opt_state

    def load(self, saved: Sequence[np.ndarray]) -> None:
        self._replace(list(map(self._empty, self._weights, _rooms_of(saved))))
        for variable, value in zip(self.variables, saved, strict=True):
            variable.assign(value)

    def has_room(self, needs: Needs) -> bool:
        return all(map(_fits, (needs[id(x)] for x in self._weights), self.rooms))

    def make_room(self, needs: Needs) -> None:
        """Gives each weight what it needs, and keeps the gradients since the last step."""
        held, calls = self._held(), int(self._calls.value) % self.every_k
        for i, (weight, room) in enumerate(zip(self._weights, self.rooms, strict=True)):
            need = needs[id(weight)]
            if not _fits(need, room):
                held[i] = self._holding(weight, need, calls, *_rows_so_far(*held[i], calls))
        self._replace(held)

    def _holding(
        self, weight: keras.Variable, room: Room, calls: int, ids: Array, rows: Array
    ) -> tuple[Array, Array]:
        """Returns a weight's two arrays, with at least that room and with these rows in them."""
        if room is None:
            no_ids, zeros = self._empty(weight, None)
            return no_ids, indexing.add_in_bounds(zeros, ids, rows)
        # Only the sum over all calls matters, so these rows may go into any of the past calls.
        room = max(room, math.ceil(len(ids) / max(calls, 1)))
        padding, zeros = self._empty(weight, room)
        all_ids = padding.reshape(-1).at[: len(ids)].set(ids)
        return all_ids.reshape(padding.shape), zeros.at[: len(ids)].set(rows)

    def _empty(self, weight: keras.Variable, room: Room) -> tuple[Array, Array]:
        ids = jnp.full((self.every_k, room or 0), indexing.PADDING, jnp.int32)
        dtype = at_least_float32(weight.dtype)
        if room is None:
            return ids, jnp.zeros_like(weight.value, dtype)
        return ids, jnp.zeros((ids.size, *weight.shape[1:]), dtype)

    def _held(self) -> list[tuple[Array, Array]]:
        values = [variable.value for variable in self.variables]
        return list(zip(values[::2], values[1::2], strict=True))

    def _replace(self, held: Sequence[tuple[Array, Array]]) -> None:
        """Makes all the variables anew, since none can change its shape and their order counts."""
        for variable in self.variables:
            self._remove_variable(variable)
        self.variables = []
        for i, (ids, sums) in enumerate(held):
            self.variables.append(self._add_variable(f"accumulated_ids_{i}", ids))
            self.variables.append(self._add_variable(f"accumulated_{i}", sums))


def _rooms_of(held: Sequence[keras.Variable | np.ndarray]) -> list[Room]:
    return [ids.shape[1] or None for ids in held[::2]]


def _fits(need: Room, room: Room) -> bool:
    if need is None or room is None:
        return need == room
    return need <= room


def _rows_so_far(ids: Array, sums: Array, calls: int) -> tuple[Array, Array]:
    """Returns the ids and rows held so far. A dense sum gives its rows that are not zero."""
    if ids.size or not calls:
        past = ids[:calls].reshape(-1)
        return past, sums[: len(past)]
    used = np.flatnonzero(sums.reshape(len(sums), -1).any(axis=1))
    return jnp.asarray(used, jnp.int32), sums[used]


class TrainFunction:
    """Replaces a model's `train_function`, to make room outside `jit`, where shapes may change.

    Args:
        model: A model whose `train_function` has just been made.
        accumulators: Returns those of its optimizers, which have none until they are built.
        remake: Sets the model's `train_function` to a new one of Keras's.
        measure: Returns the room that a batch needs, given the state and the batch.
    """

    def __init__(
        self,
        model: keras.Model,
        accumulators: Callable[[], list[Accumulator]],
        remake: Callable[[], None],
        measure: Callable[[State, PyTree], Needs],
    ) -> None:
        self._model, self._accumulators = model, accumulators
        self._remake, self._measure = remake, measure
        self._plain, self._made_for = model.train_function, self._rooms()
        self._needs: dict[Hashable, Needs] = {}  # By the shapes of the batches.

    def __call__(self, state: State, iterator: Iterator[PyTree]) -> StepResult:
        taken = take_batches(iterator, self._model.steps_per_execution)
        needs = self._needs_of(state, _shapes_of(taken, self._model.steps_per_execution))
        has_room = all(x.has_room(needs) for x in self._accumulators())
        if not has_room or self._rooms() != self._made_for:  # Loading weights changes them too.
            state = self._with_room(state, needs)
        return self._plain(state, itertools.chain(taken, iterator))

    def _rooms(self) -> list[list[Room]]:
        return [x.rooms for x in self._accumulators()]

    def _needs_of(self, state: State, batches: list[PyTree]) -> Needs:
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
        for accumulator in self._accumulators():
            accumulator.make_room(needs)
        self._remake()  # The old `train_function` holds the shardings of the replaced variables.
        self._plain, self._made_for = model.train_function, self._rooms()
        model.train_function = self
        return *state[:2], [variable.value for variable in model.optimizer.variables], state[3]


def measure(
    model: keras.Model,
    gradient_step: TrainStep,
    names: Sequence[str],
    tables: Callable[[str], bool] | None,
    state: State,
    batch: PyTree,
) -> Needs:
    """Returns the room that each weight needs for this batch.

    `gradient_step` returns the gradients in place of the new weights. Rewritten, it gives each
    table's as a `RowSparse`, whose shape tells the number of ids.
    """
    jaxpr = jax.make_jaxpr(lambda *given: gradient_step(*given)[1][0])(state, batch)
    inputs = jax.tree.leaves((state, batch))
    all_names = [*(f"weights[{name!r}]" for name in names), *["state"] * (len(inputs) - len(names))]
    options = RewriteOptions("train_step", returns_rows=True, accepts=tables)
    rewritten = rewrite(jaxpr, all_names, inputs, options)
    grads, _ = rewritten.structure.unflatten(rewritten.jaxpr.out_avals)
    pairs = zip(model.trainable_variables, grads, strict=True)
    return {id(weight): _room_for(weight, grad) for weight, grad in pairs}


def _room_for(weight: keras.Variable, grad: object) -> Room:
    if not isinstance(grad, jx.RowSparse):
        return None
    return max(1, grad.values.size // math.prod(weight.shape[1:]))


def _most(rooms: list[Room]) -> Room:
    return None if None in rooms else max(filter(None, rooms))


def take_batches(iterator: Iterator[PyTree], steps: int) -> list[PyTree]:
    """Takes one execution's input: a stack of batches, or in an older Keras `steps` batches."""
    return [next(iterator), *itertools.islice(iterator, 0 if PartialBatches else steps - 1)]


def _shapes_of(taken: list[PyTree], steps: int) -> list[PyTree]:
    """Returns the shapes of the single batches in what `take_batches` gave."""
    if steps == 1 or PartialBatches is None:
        return _shapes(taken)
    if isinstance(taken[0], PartialBatches):
        return _shapes(list(taken[0]))
    return _shapes(taken, first_axis=1)


def _shapes(batches: list[PyTree], first_axis: int = 0) -> list[PyTree]:
    def shape(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[first_axis:], jax.dtypes.canonicalize_dtype(x.dtype))

    return jax.tree.map(shape, batches)
