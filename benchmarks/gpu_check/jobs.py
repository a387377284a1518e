"""The work of one process. A kernel that crashes its process then takes no other with it."""

import json
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from benchmarks.gpu_check import checks, speed
from tests.kernels import cards


class Job(NamedTuple):
    kind: str  # "whole", "small" and "large" check; "ours" and "peers" time.
    rehearse: bool
    part: int = 0
    parts: int = 1

    @property
    def is_timing(self) -> bool:
        return self.kind in ("ours", "peers")

    @property
    def implementation(self) -> str | None:
        return None if self.kind == "whole" else "mosaic"

    def batches(self) -> list[checks.Batch]:
        batches = {"whole": checks.whole_steps, "small": checks.small, "large": checks.large}
        return batches[self.kind](self.rehearse)[self.part :: self.parts]

    def contestants(self) -> list[speed.Contestant]:
        return (speed.ours if self.kind == "ours" else speed.peers)(self.rehearse)

    def names(self) -> list[str]:
        """Of all that it should report."""
        if self.is_timing:
            return [f"timing {x.work}: {x.name}" for x in self.contestants()]
        return [check.name for batch in self.batches() for check in batch]

    def run(self) -> Iterator[dict[str, Any]]:
        if not self.is_timing:
            for batch in self.batches():
                outcomes = checks.outcomes(batch, self.implementation, not self.rehearse)
                for name, outcome in outcomes.items():
                    yield {"name": name, "outcome": outcome}
            return
        for name, contestant in zip(self.names(), self.contestants(), strict=True):
            try:
                seconds = contestant.seconds(self.rehearse)
                yield {"name": name, "outcome": "passed", "timed": [*contestant[:2], seconds]}
            except Exception as error:
                yield {"name": name, "outcome": checks.described(error)}

    def compile_only(self) -> Iterator[dict[str, Any]]:
        for lower in self._lowerings():
            try:
                lower().compile()
            except Exception as error:
                yield {"name": str(self), "outcome": checks.described(error)}

    def _lowerings(self) -> Iterator[Callable[[], Any]]:
        if self.is_timing:
            for step in (x.step for x in self.contestants() if x.step):
                yield lambda step=step: cards.lower(step.fn, *jax.eval_shape(step.arguments))
            return
        for batch in self.batches():
            for fn in checks.programs(batch, self.implementation):
                anchor = jax.ShapeDtypeStruct((), "float32")  # An argument, which names the card.
                yield lambda fn=fn, x=anchor: cards.lower(lambda *x: (x, fn()), x, x)


def main(action: str, job: str) -> None:
    """Prints a line of JSON for each result, at once."""
    if action == "device":
        device = jax.devices()[0]
        print(json.dumps([device.platform, device.device_kind]))
        return
    warnings.filterwarnings("error", "jaxopt_ext does without")  # Or a trial would fail unseen.
    for line in getattr(Job(*json.loads(job)), action)():
        print(json.dumps(line), flush=True)
    print(json.dumps({"done": True}))


if __name__ == "__main__":
    main(*sys.argv[1:])
