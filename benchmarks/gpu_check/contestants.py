"""The kinds of contestant. Each is compiled first, and gets its arrays only when it is timed."""

import itertools
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import jax

from benchmarks import timing
from jaxopt_ext._sparsify.deferred.arrays import as_plain

# A training loop does not wait for each step, so this many are queued before the clock is read.
BURST = 20

Clock = Callable[[], float]  # Takes some steps, and returns the seconds of one.


class Contestant(Protocol):
    def compile(self, batch: Any) -> None:
        """Does what it can with the shapes of a batch."""

    def start(self, batches: Sequence[Any]) -> Clock: ...


def bursts(step: Callable[[Any], None], wait: Callable[[], Any], batches: Sequence[Any]) -> Clock:
    """The batches take turns, so that no step finds its rows in the cache."""
    turns = itertools.cycle(batches)

    def clock() -> float:
        start = time.perf_counter()
        for batch in itertools.islice(turns, BURST):
            step(batch)
        wait()
        return (time.perf_counter() - start) / BURST

    return clock


class Step:
    """`fn(params, state, batch)`, whose first two results replace its donated arguments."""

    def __init__(
        self, fn: Callable[..., Any], initial: Callable[[], Any], jit: Any = timing.OURS
    ) -> None:
        self.fn, self.initial, self.jit = fn, jax.jit(initial), jit

    @cached_property
    def jitted(self) -> Any:
        return self.jit(self.fn, donate_argnums=(0, 1))

    def compile(self, batch: Any) -> None:
        self.initial.lower().compile()
        self.jitted.lower(*jax.eval_shape(self.initial), batch).compile()

    def start(self, batches: Sequence[Any]) -> Clock:
        self.results = self.initial()
        return bursts(self.step, self.wait, batches)

    def step(self, batch: Any) -> None:
        self.results = self.jitted(*self.results[:2], batch)

    def wait(self) -> None:
        jax.block_until_ready(self.results)


class Settling(Step):
    """Times bringing the tables up to date after some steps, and not those steps."""

    def start(self, batches: Sequence[Any]) -> Clock:
        train = super().start(batches)

        def clock() -> float:
            train()
            start = time.perf_counter()
            self.results = jax.block_until_ready(jax.tree.map(as_plain, self.results))
            return time.perf_counter() - start

        return clock
