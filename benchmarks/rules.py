"""Optax's optimizers on rows, and an average of the weights: whole steps, beside our Adam's."""

from typing import Any

import optax

import jaxopt_ext as jx
from benchmarks.catch_up import RATE, looked_up, ours
from benchmarks.ids import IDS, draw_ids
from benchmarks.timing import compare, race
from benchmarks.workloads import megabytes

DECAY = 0.999


def against(kind: str, name: str, plain: Any, others: dict[str, Any], target: float) -> None:
    ids = draw_ids(kind)
    for own, tx in others.items():
        runs = {own: ours(tx, looked_up, ids), name: ours(plain, looked_up, ids)}
        title, note = f"{IDS:,} {kind} ids: {own} / {name}", megabytes(runs[own])
        compare(title, *race(runs, rounds=15).values(), note, at_most=target)


def main() -> None:
    def wrapped(wrapper: Any, *optimizers: Any) -> dict[str, Any]:
        return {f"`{wrapper.__name__}({x.__name__})`": wrapper(x(RATE)) for x in optimizers}

    lazy = wrapped(jx.lazy, optax.adam, optax.yogi, optax.rmsprop, optax.lion)
    per_row = wrapped(jx.per_row, optax.lamb, optax.lars)
    averaged = {"`averaged(adam)`": jx.averaged(jx.adam(RATE), DECAY)}
    for kind in ("uniform", "Zipf"):
        against(kind, "our lazy Adam", jx.adam(RATE, catch_up=False), lazy, 1.2)
        against(kind, "our lazy Adam", jx.adam(RATE, catch_up=False), per_row, 1.5)
        against(kind, "`adam`", jx.adam(RATE), averaged, 1.5)
