"""The gradients that `jx.multi_steps` holds, as variables of a Keras optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import keras
import numpy as np
import optax
from jax import Array

import jaxopt_ext as jx
from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._multi_steps import MultiStepsState

Room = int | None  # A weight's `max_ids`: the most ids of one call, or None for a dense sum.


class Accumulator:
    """Each weight has two variables, its ids and its sums. A dense sum has no ids in the first.

    So the number of variables is fixed, and their shapes tell the room of a saved state.
    """

    def __init__(
        self,
        every_k: int,
        weights: Sequence[keras.Variable],
        rooms: Sequence[Room],
        add_variable: Callable[[str, Array], keras.Variable],
        remove_variable: Callable[[keras.Variable], None],
    ) -> None:
        self.every_k, self._weights = every_k, list(weights)
        self._add_variable, self._remove_variable = add_variable, remove_variable
        self.variables: list[keras.Variable] = []
        self.clear(rooms)

    @property
    def rooms(self) -> list[Room]:
        return rooms_of(self.variables)

    def step(
        self, tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, calls: Array
    ) -> tuple[Any, Any]:
        """As `jx.step`, on every `every_k`th call and with the mean of the gradients."""
        return self.around(lambda tx, state: jx.step(tx, grads, state, params), tx, state, calls)

    def around(
        self,
        change: Callable[[optax.GradientTransformation, Any], tuple[Any, Any]],
        tx: optax.GradientTransformation,
        state: Any,
        calls: Array,
    ) -> tuple[Any, Any]:
        """`change(tx, state)` gives new `(params, state)`. Here it acts on what is held too."""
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

    def clear(self, rooms: Sequence[Room]) -> None:
        self._replace([self._empty(*pair) for pair in zip(self._weights, rooms, strict=True)])

    def fits(self, needed: Sequence[Room]) -> bool:
        return all(map(_fits, needed, self.rooms))

    def make_room(self, needed: Sequence[Room], calls: int) -> None:
        """It keeps the gradients of the calls since the last step."""
        held, turns = self._held(), calls % self.every_k
        for i, (need, room) in enumerate(zip(needed, self.rooms, strict=True)):
            if not _fits(need, room):
                held[i] = self._holding(self._weights[i], need, turns, *_rows(*held[i], turns))
        self._replace(held)

    def _holding(
        self, weight: keras.Variable, room: Room, turns: int, ids: Array, rows: Array
    ) -> tuple[Array, Array]:
        if room is None:
            no_ids, zeros = self._empty(weight, None)
            return no_ids, indexing.add_in_bounds(zeros, ids, rows)
        # Only the sum of the turns counts, so any of those that are past may hold a row.
        room = max(room, -(-len(ids) // max(turns, 1)))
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
        """A variable cannot change its shape. All are made anew, so that they keep their order."""
        for variable in self.variables:
            self._remove_variable(variable)
        self.variables = []
        for i, (ids, sums) in enumerate(held):
            self.variables.append(self._add_variable(f"accumulated_ids_{i}", ids))
            self.variables.append(self._add_variable(f"accumulated_{i}", sums))


def rooms_of(held: Sequence[Any]) -> list[Room]:
    """From an accumulator's variables, or from what was saved of them."""
    return [ids.shape[1] or None for ids in held[::2]]


def _fits(need: Room, room: Room) -> bool:
    if need is None or room is None:
        return need == room
    return need <= room


def _rows(ids: Array, sums: Array, turns: int) -> tuple[Array, Array]:
    """The ids and the rows that the first `turns` calls have left."""
    if ids.size or not turns:
        past = ids[:turns].reshape(-1)
        return past, sums[: len(past)]
    used = np.flatnonzero(sums.reshape(len(sums), -1).any(axis=1))
    return jnp.asarray(used, jnp.int32), sums[used]
