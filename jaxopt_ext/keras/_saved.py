"""What other releases, or other options, have saved of an optimizer."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_ext._engine.catch_up import History, Ledger

FORMAT = 3  # That of the state. Earlier configurations name none.


def with_earlier_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """A model of format 1 or 2 goes on with the optimizer that it was trained with."""
    options = {"catch_up": False, "stochastic_rounding": False} | options
    if options["name"].endswith("ftrl"):
        options.setdefault("warm_start", False)
    if options["name"] != "adamw" and "weight_decay" in options:
        options["coupled_weight_decay"] = options.pop("weight_decay")
    return options


def state_from(saved: Sequence[np.ndarray], state: Any, num_variables: int) -> Any | None:
    """From its leaves in order, a state with the fields of `state` but any ledger, if it is one."""
    fields = {name: x for name, x in state._asdict().items() if name != "ledger"}
    leaves, structure = jax.tree.flatten(list(fields.values()))
    own, rest = saved[: len(leaves)], list(saved[len(leaves) :])
    if [np.shape(x) for x in own] != [np.shape(x) for x in leaves] or len(rest) in (1, 2):
        return None
    fields = dict(zip(fields, jax.tree.unflatten(structure, own), strict=True))
    return fields | {"ledger": _ledger(rest, num_variables) if rest else None}


def _ledger(saved: list[np.ndarray], num_variables: int) -> History | Ledger:
    clock, second, *rows = saved
    undecayed = rows.pop(0) if np.issubdtype(rows[0].dtype, np.floating) else None
    trees: list[Any] = [rows[i : i + num_variables] for i in range(0, len(rows), num_variables)]
    trees += [None] * 3
    values: list[Any] = [clock, second]
    if np.shape(second) == (2,):
        return Ledger(*values, *trees[:4])
    return History(*values, undecayed, *trees[:2])  # type: ignore[call-arg,arg-type]
