"""What other releases, or other options, have saved of an optimizer."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxopt_ext._averaged import AveragedState, AverageState
from jaxopt_ext._engine.catch_up import History, Ledger
from jaxopt_ext.keras._average import Average


def with_earlier_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """A model of format 1 or 2 goes on with the optimizer that it was trained with."""
    options = {"catch_up": False, "stochastic_rounding": False} | options
    if options["name"].endswith("ftrl"):
        options.setdefault("warm_start", False)
    if options["name"] != "adamw" and "weight_decay" in options:
        options["coupled_weight_decay"] = options.pop("weight_decay")
    return options


def state_from(saved: Sequence[np.ndarray], params: Sequence[Array], like: Any) -> Any | None:
    """From its leaves in order, a state with the fields of `like` in any format, if it is one."""
    count, saved = len(params), list(saved)
    if not isinstance(like, AverageState):
        return _own_state(saved, like, count)
    average, rest = saved[:count], saved[count:]
    if not rest or [x.shape for x in average] != [x.shape for x in params]:
        return None
    state: dict[str, Any]
    if np.issubdtype(rest[0].dtype, np.integer):
        scalars = ["count"] + ["noise_key"] * (like.noise_key is not None)
        state, rest = dict(zip(scalars, rest, strict=False)), rest[len(scalars) :]
    else:  # Format 3. Beside an optimizer with no ledger, the average had its own.
        state, rest = {"pending": rest[:count]}, rest[count:]
        if getattr(like.inner_state, "ledger", None) is None:
            rest, clock = rest[: -count - 3], rest[-count - 3 :]
            state["clock"] = {"count": clock[0], "ledger": _ledger(clock[1:], count)}
    inner = _own_state(rest, like.inner_state, count)
    return inner and state | {"average": average, "inner_state": inner}


def _own_state(saved: list[np.ndarray], like: Any, num_variables: int) -> dict[str, Any] | None:
    fields = {name: x for name, x in like._asdict().items() if name != "ledger"}
    leaves, structure = jax.tree.flatten(list(fields.values()))
    own, rest = saved[: len(leaves)], saved[len(leaves) :]
    has_marker = [(x.shape, x.dtype) for x in rest] == [((), np.uint8)]
    has_ledger = len(rest) > 2 and (rest[0].shape, rest[0].dtype) == ((), np.uint32)
    if [np.shape(x) for x in own] != [np.shape(x) for x in leaves]:
        return None
    if rest and not (has_marker or has_ledger):
        return None
    fields = dict(zip(fields, jax.tree.unflatten(structure, own), strict=True))
    return fields | {"ledger": _ledger(rest, num_variables) if has_ledger else None}


def state_from_names(saved: dict[str, Any], like: Any) -> dict[str, Any]:
    """As nested dicts, from variables with names such as `ledger_seen_at_0`."""
    own = like.inner_state if isinstance(like, AverageState) else like
    fields = {*own._fields, *AveragedState._fields, *History._fields, "ledger"}
    field_or_index = "|".join([*sorted(fields, key=len, reverse=True), r"\d+"])
    state: dict[str, Any] = {}
    for name, value in saved.items():
        *path, last = re.findall(field_or_index, name)
        functools.reduce(lambda tree, key: tree.setdefault(key, {}), path, state)[last] = value
    return state


def average_of_format_3(average: Average, params: Any, saved: Any) -> list[Array]:
    """It had already taken the calls that were to come before the next step."""
    calls, per_step = int(average.calls), average.calls_per_step
    left = 0 if calls < per_step else average.momentum ** (per_step - 1 - calls % per_step)
    pairs = zip(params, saved, strict=True)
    return [(w + (x - w) / left if left else w).astype(x.dtype).copy() for w, x in pairs]


def _ledger(saved: list[np.ndarray], num_variables: int) -> History | Ledger:
    clock, second, *rows = saved
    undecayed = rows.pop(0) if np.issubdtype(rows[0].dtype, np.floating) else None
    trees: list[Any] = [rows[i : i + num_variables] for i in range(0, len(rows), num_variables)]
    trees += [None] * 3
    values: list[Any] = [clock, second]
    if np.shape(second) == (2,):
        return Ledger(*values, *trees[:4])
    return History(*values, undecayed, *trees[:2])  # type: ignore[call-arg,arg-type]
