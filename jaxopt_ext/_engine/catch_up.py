"""What `catch_up` kept in the states of earlier formats. Their pickles name this module.

Only `migrate` reads these.
"""

from typing import NamedTuple

import optax
from jax import Array


class History(NamedTuple):
    """The field `ledger` in format 3."""

    clock: Array  # The steps taken, modulo 2**32.
    entries: Array  # What has happened since each of the last steps.
    undecayed_entries: Array | None  # For the leaves that a decay mask leaves out.
    seen_at: optax.Params  # For each row, the clock when it was last visited.
    paid: optax.Params | None  # For each row, the share of its tail that it took in advance.


class Ledger(NamedTuple):
    """The field `ledger` in formats 1 and 2."""

    clock: Array
    log_decay: Array  # The log of all weight decay so far, as a sum of two floats.
    seen_at: optax.Params
    account: optax.Params  # How much of its tail a row has paid.
    decay_high: optax.Params | None  # `log_decay` when the row was last updated.
    decay_low: optax.Params | None
