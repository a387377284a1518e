"""The types of the field `ledger` in old states, which must stay here because pickles name them.

Earlier releases saved a table with its unused rows out of date, and the ledger recorded what each
row had missed. `_upkeep/old_formats/` describes those formats, which only `jx.migrate` reads.
Today's catching up is in `_rules/catch_up.py` and in `lag.py`.
"""

from typing import NamedTuple

import optax
from jax import Array


class History(NamedTuple):
    """The field `ledger` in format 3."""

    clock: Array  # The steps taken, modulo 2**32.
    entries: Array  # For each recent clock, what the steps since then do to an unused row.
    undecayed_entries: Array | None  # The same, for leaves that a decay mask leaves out.
    seen_at: optax.Params  # For each row, the clock when it was last visited.
    paid: optax.Params | None  # For each row, the share of its momentum applied in advance.


class Ledger(NamedTuple):
    """The field `ledger` in formats 1 and 2."""

    clock: Array
    log_decay: Array  # The log of all weight decay so far, as a sum of two floats.
    seen_at: optax.Params
    account: optax.Params  # For each row, how much of its momentum has been applied.
    decay_high: optax.Params | None  # `log_decay` when the row was last updated.
    decay_low: optax.Params | None
