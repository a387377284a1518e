"""Dense training at the cost of the rows.

A row with no gradient moves in a way that depends only on its state and on the step at which it
was last visited. So the state keeps a history with one entry for each recent step, from which any
row's position, the value that the dense optimizer has for it now, follows in closed form.

history    the entries, and how a step adds to them
rule       a row's step, and its settling
reading    its position
owners     the same in a sharded table
sweep      the rows that each step visits in turn, so that none outlives the history

Pickled states name the classes below by this module.
"""

from typing import NamedTuple

import optax
from jax import Array

from jaxopt_ext._engine import row_slots

ROW_FIELDS = "seen_at", "paid"
ENTRIES_FIELD = {True: "entries", False: "undecayed_entries"}  # By whether a leaf decays.


@row_slots.in_fields(*ROW_FIELDS)
class History(NamedTuple):
    """What `catch_up` adds to a state."""

    clock: Array  # The steps taken, modulo 2**32: unlike `count` it never stops.
    entries: Array  # What has happened since each of the last steps.
    undecayed_entries: Array | None  # For the leaves that a decay mask leaves out.
    seen_at: optax.Params  # For each row, the clock when it was last visited.
    paid: optax.Params | None  # For each row, the share of its tail that it took in advance.


class Ledger(NamedTuple):
    """What stood in the place of `History` in state formats 1 and 2. Only `migrate` reads it."""

    clock: Array
    log_decay: Array  # The log of all weight decay so far, as a sum of two floats.
    seen_at: optax.Params
    account: optax.Params  # How much of its tail a row has paid.
    decay_high: optax.Params | None  # `log_decay` when the row was last updated.
    decay_low: optax.Params | None
