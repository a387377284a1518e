"""The work of one process. A kernel that crashes its process then takes no other with it.

Compiling takes most of the time, so jobs run side by side. Each is started with a shared lock on
its standard input, and makes that lock exclusive when it needs the machine to itself.
"""

import fcntl
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from benchmarks.gpu_check import checks, speed
from benchmarks.gpu_check.contestants import Step
from benchmarks.gpu_check.races import OURS, races
from tests.exchange import common as exchange
from tests.host.common import assert_trains_alike
from tests.kernels import cards
from tests.sparsify.common import training_step

Line = dict[str, Any]


def wait_until_alone() -> None:
    fcntl.flock(sys.stdin, fcntl.LOCK_EX)


class Checking(NamedTuple):
    kind: str  # "whole", "small" or "large"
    rehearse: bool
    part: int = 0
    parts: int = 1

    @property
    def platforms(self) -> dict[str, str]:
        return {}

    @property
    def implementation(self) -> str | None:
        return None if self.kind == "whole" else "mosaic"

    def batches(self) -> list[checks.Batch]:
        batches = {"whole": checks.whole_steps, "small": checks.small, "large": checks.large}
        return batches[self.kind](self.rehearse)[self.part :: self.parts]

    def names(self) -> list[str]:
        """The names of the checks whose outcomes it has to report."""
        return [check.name for batch in self.batches() for check in batch]

    def run(self) -> Iterator[Line]:
        once_compiled = wait_until_alone if self.kind == "large" else lambda: None
        for batch in self.batches():
            outcomes = checks.outcomes(batch, self.implementation, not self.rehearse, once_compiled)
            for name, outcome in outcomes.items():
                yield {"name": name, "outcome": outcome}

    def lowerings(self) -> Iterator[Callable[[], Any]]:
        for batch in self.batches():
            for fn in checks.programs(batch, self.implementation):
                anchor = jax.ShapeDtypeStruct((), "float32")  # An argument, which names the card.
                yield lambda fn=fn, x=anchor: cards.lower(lambda *x: (x, fn()), x, x)


class OnHost(NamedTuple):
    """A table on the host is made outside `jit`, so it cannot be one of the batches of checks."""

    @property
    def platforms(self) -> dict[str, str]:
        return {}

    def names(self) -> list[str]:
        return ["a table on the host"]

    def run(self) -> Iterator[Line]:
        tx = exchange.clipped(exchange.adam())
        try:
            for encode in exchange.rows, exchange.bags:
                step = training_step(exchange.loss_of(encode), tx)
                assert_trains_alike(step, tx, by_python=True, tolerance=1e-4)
            yield {"name": self.names()[0], "outcome": "passed"}
        except Exception as error:
            yield {"name": self.names()[0], "outcome": checks.described(error)}

    def lowerings(self) -> Iterator[Callable[[], Any]]:
        return iter(())  # `make test-kernels` compiles it.


class Timing(NamedTuple):
    race: str
    rehearse: bool
    with_torch: bool = False
    profile: bool = False

    @property
    def platforms(self) -> dict[str, str]:
        return {"JAX_PLATFORMS": "cpu"} if races(self.rehearse)[self.race].is_on_cpu else {}

    def names(self) -> list[str]:
        return [f"timing {self.race}"]

    def run(self) -> Iterator[Line]:
        race = races(self.rehearse)[self.race]
        if not self.with_torch:
            race.contestants.pop("torch", None)
        speed.compile_all(race)
        wait_until_alone()
        clocks = speed.start_all(race)
        rounds = 1 if self.rehearse else 3 if race.is_on_cpu else 7
        yield {"seconds": {race.name: speed.seconds_of(clocks, rounds)}}
        if self.profile and not race.is_on_cpu:
            yield {"kernels": {race.name: speed.kernels_of(clocks[OURS])}}
        yield {"name": self.names()[0], "outcome": "passed"}

    def lowerings(self) -> Iterator[Callable[[], Any]]:
        race = races(self.rehearse)[self.race]
        batch = jax.eval_shape(race.batches)[0]
        for step in race.contestants.values():
            if isinstance(step, Step) and not race.is_on_cpu:
                yield lambda x=step: cards.lower(x.fn, *jax.eval_shape(x.initial), batch, jit=x.jit)


Job = Checking | OnHost | Timing


def compile_only(job: Job) -> Iterator[Line]:
    for lower in job.lowerings():
        try:
            lower().compile()
        except Exception as error:
            yield {"name": str(job), "outcome": checks.described(error)}


def main(action: str, kind: str, fields: str) -> None:
    """Prints a line of JSON for each result, at once."""
    if action == "device":
        device = jax.devices()[0]
        print(json.dumps([device.platform, device.device_kind]))
        return
    warnings.filterwarnings("error", "jaxopt_ext does without")  # Or a trial would fail unseen.
    job = {"Checking": Checking, "OnHost": OnHost, "Timing": Timing}[kind](*json.loads(fields))
    for line in job.run() if action == "run" else compile_only(job):
        print(json.dumps(line), flush=True)
    print(json.dumps({"done": True}))


if __name__ == "__main__":
    main(*sys.argv[1:])
