"""Dense training at the lazy price: each listed row pays in advance for the steps it will miss.

outlook    what each step knows of the steps to come
account    what a row has paid, in one number
rule       the step of a row, and its settlement

Pickled states name `Ledger` by this module.
"""

from typing import NamedTuple

import optax
from jax import Array

from jaxopt_ext._engine import row_slots


@row_slots.in_fields("seen_at", "account", "decay_high", "decay_low")
class Ledger(NamedTuple):
    """What `catch_up` adds to a state. All but the first two fields have one number a row."""

    clock: Array  # The steps taken, modulo 2**32: unlike `count` it never stops.
    log_decay: Array  # The log of all weight decay so far, as a sum of two floats.
    seen_at: optax.Params  # The clock when the row was last updated.
    account: optax.Params  # How much of its tail it has paid.
    decay_high: optax.Params | None  # `log_decay` when the row was last updated.
    decay_low: optax.Params | None


ROW_FIELDS = Ledger._fields[2:]
