"""Restores the field names of a state that Keras saved, in any format, as nested dicts.

A `.keras` file has only the leaves, in order. Each tree has one leaf for each weight:

    an optimizer          count, its slots, noise_key if it has one, and then any of
        format 4          the number of the format, as uint8
        format 3          clock, entries, undecayed_entries if it has a mask, seen_at, paid
        formats 1 and 2   clock, log_decay, seen_at, account, decay_high, decay_low
    with an average
        format 4          average, count, noise_key if it has one, the optimizer
        format 3          average, pending, the optimizer, and if that has no ledger, a count and
                          a ledger for the average
"""

import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import optax

from jaxopt_ext._averaged import AveragedState, AverageState
from jaxopt_ext._engine.catch_up import History, Ledger

Fields = dict[str, optax.OptState]


def by_position(saved: Sequence[np.ndarray], like: optax.OptState, count: int) -> Fields | None:
    """Reads the leaves of a `.keras` file, or returns None if they are another optimizer's.

    `like` is today's state of the optimizer, and `count` is the number of its weights.
    """
    if not isinstance(like, AverageState):
        return _optimizer(saved, like, count)
    average, rest = saved[:count], saved[count:]
    if not rest or [x.shape for x in average] != [x.shape for x in like.average]:
        return None
    fields: Fields
    if np.issubdtype(rest[0].dtype, np.integer):
        scalars = ["count"] if like.noise_key is None else ["count", "noise_key"]
        fields, rest = dict(zip(scalars, rest, strict=False)), rest[len(scalars) :]
    else:
        fields, rest = {"pending": rest[:count]}, rest[count:]
        if getattr(like.inner_state, "ledger", None) is None:
            length = 3 + count  # The average's count, and then clock, entries and seen_at.
            rest, clock = rest[:-length], rest[-length:]
            fields["clock"] = {"count": clock[0], "ledger": _ledger(clock[1:], count)}
    inner = _optimizer(rest, like.inner_state, count)
    return None if inner is None else fields | {"average": average, "inner_state": inner}


def _optimizer(saved: Sequence[np.ndarray], like: optax.OptState, count: int) -> Fields | None:
    fields = {name: x for name, x in like._asdict().items() if name != "ledger"}
    leaves, structure = jax.tree.flatten(list(fields.values()))
    own, rest = saved[: len(leaves)], saved[len(leaves) :]
    if [np.shape(x) for x in own] != [np.shape(x) for x in leaves]:
        return None
    fields = dict(zip(fields, jax.tree.unflatten(structure, own), strict=True))
    types = [(x.shape, x.dtype) for x in rest]
    if types in ([], [((), np.uint8)]):
        return fields
    if len(rest) > 2 and types[0] == ((), np.uint32):
        return fields | {"ledger": _ledger(rest, count)}
    return None


def _ledger(saved: Sequence[np.ndarray], count: int) -> Fields:
    clock, second, *rows = saved
    undecayed = rows.pop(0) if np.issubdtype(rows[0].dtype, np.floating) else None
    trees = [rows[i : i + count] for i in range(0, len(rows), count)]
    if np.shape(second) == (2,):
        return dict(zip(Ledger._fields, [clock, second, *trees], strict=False))
    return dict(zip(History._fields, [clock, second, undecayed, *trees], strict=False))


def by_name(saved: Mapping[str, np.ndarray], like: optax.OptState) -> Fields:
    """Reads an Orbax checkpoint, whose names join a leaf's path, as in `ledger_seen_at_0`."""
    own = like.inner_state if isinstance(like, AverageState) else like
    fields = {*own._fields, *AveragedState._fields, *History._fields, "ledger"}
    field_or_index = "|".join([*sorted(fields, key=len, reverse=True), r"\d+"])
    state: Fields = {}
    for name, value in saved.items():
        *path, last = re.findall(field_or_index, name)
        inner = state
        for key in path:
            inner = inner.setdefault(key, {})
        inner[last] = value
    return state
