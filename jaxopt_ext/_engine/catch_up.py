"""The part of a state by which rows catch up. Pickled states name these classes by this module."""

from typing import Any, NamedTuple, Self

import optax
from jax import Array

from jaxopt_ext._engine import row_slots

ROW_FIELDS = "seen_at", "paid"
ENTRIES_FIELD = {True: "entries", False: "undecayed_entries"}  # By whether a leaf decays.


class _HistoryFields(NamedTuple):
    clock: Array  # The steps taken, modulo 2**32: unlike `count` it never stops.
    entries: Array  # What has happened since each of the last steps.
    undecayed_entries: Array | None  # For the leaves that a decay mask leaves out.
    seen_at: optax.Params  # For each row, the clock when it was last visited.
    paid: optax.Params | None  # For each row, the share of its tail that it took in advance.


class History(_HistoryFields):
    """What `catch_up` adds to a state, in its field `ledger`."""

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return row_slots.fitted(super().__new__(cls, *args, **kwargs), *ROW_FIELDS)


class Ledger(NamedTuple):
    """What stood in the place of `History` in state formats 1 and 2. Only `migrate` reads it."""

    clock: Array
    log_decay: Array  # The log of all weight decay so far, as a sum of two floats.
    seen_at: optax.Params
    account: optax.Params  # How much of its tail a row has paid.
    decay_high: optax.Params | None  # `log_decay` when the row was last updated.
    decay_low: optax.Params | None
