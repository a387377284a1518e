"""Timing contestants side by side, and printing ratios beside their targets."""

import contextlib
import itertools
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import jax

import jaxopt_ext as jx

OURS = partial(jx.jit, strict=True)


class Jitted:
    """Runs `carry = fn(*carry, batch)` on each batch in turn, compiled, with `carry` donated."""

    def __init__(
        self,
        fn: Callable[..., Any],
        carry: Sequence[Any],
        batches: Sequence[Any],
        jit: Callable[..., Any] = OURS,
    ) -> None:
        start = time.perf_counter()
        self.jitted = jit(fn, donate_argnums=tuple(range(len(carry))))
        compiled = self.jitted.lower(*carry, batches[0]).compile()
        self.compile_seconds = time.perf_counter() - start
        self.temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        self.carry, self.batches = carry, itertools.cycle(batches)

    def __call__(self) -> None:
        self.carry = jax.block_until_ready(self.jitted(*self.carry, next(self.batches)))


@contextlib.contextmanager
def nothing_cached() -> Iterator[None]:
    """As on a first run: a new compiler command makes each native kernel compile again."""
    jax.clear_caches()
    compiler = f"{os.environ.get('CC', 'cc')} -DRUN_{uuid.uuid4().hex}"
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CC=compiler, XDG_CACHE_HOME=folder),
    ):
        yield


def race(
    contestants: Mapping[str, Callable[[], Any]], rounds: int = 7, seconds: float = 0.08
) -> dict[str, float]:
    """The median seconds of a call. All take turns of about `seconds`, so that noise is shared.

    A contestant that returns a float has timed itself, as one in another process must.
    """

    def once(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        own = run()
        return own if isinstance(own, float) else time.perf_counter() - start

    warm = {name: min(once(run) for _ in range(3)) for name, run in contestants.items()}
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            times[name] += [once(run) for _ in range(max(1, min(50, int(seconds / warm[name]))))]
    return {name: statistics.median(samples) for name, samples in times.items()}


def report(
    work: str,
    value: float,
    detail: str,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Prints a ratio as a row of a Markdown table, with its target and whether it is met."""
    target = ""
    if at_least is not None:
        target = f"≥ {at_least:g}: {'met' if value >= at_least else 'missed'}"
    if at_most is not None:
        target = f"≤ {at_most:g}: {'met' if value <= at_most else 'missed'}"
    print(f"| {work} | {value:.2f} | {target} | {detail} |", flush=True)


def milliseconds(*seconds: float) -> str:
    return " / ".join(f"{s * 1e3:.3g}" if s < 1 else f"{s * 1e3:.0f}" for s in seconds) + " ms"


def compare(work: str, first: float | None, second: float, note: str = "", **target: float) -> None:
    """Reports the ratio of two times, unless the first was not measured."""
    if first is not None:
        report(
            work,
            first / second,
            "; ".join(filter(None, [milliseconds(first, second), note])),
            **target,
        )
