"""Runs a race, and reports what was measured."""

import tempfile
from collections import Counter
from pathlib import Path

import jax

from benchmarks import timing
from benchmarks.gpu_check.contestants import BURST, Clock
from benchmarks.gpu_check.races import ADAM_PASSES, OURS, Race, races

Seconds = dict[str, dict[str, float]]  # For each race, of each contestant.

# How many times as long as the default a peer should take.
_TARGETS = {
    ("dense", "copy"): 0.9,  # For each array that it moves.
    ("dense", "optax"): 1,
    ("dense", "torch"): 1,
    ("small leaves", "optax"): 2,
    ("uniform ids", "xla"): 2,
    ("uniform ids", "torch"): 4,
    ("Zipf ids", "xla"): 2,
    ("Zipf ids", "torch"): 4,
}
_TORCHREC_MILLISECONDS = 1.35  # NVIDIA's figure for both passes of Adam on an H100.


def compile_all(race: Race) -> None:
    batch = jax.eval_shape(race.batches)[0]
    for contestant in race.contestants.values():
        contestant.compile(batch)


def start_all(race: Race) -> dict[str, Clock]:
    batches = jax.block_until_ready(race.batches())
    return {name: contestant.start(batches) for name, contestant in race.contestants.items()}


def seconds_of(clocks: dict[str, Clock], rounds: int) -> dict[str, float]:
    return timing.race(clocks, rounds, seconds=0)  # A turn is one burst.


def kernels_of(clock: Clock) -> dict[str, tuple[float, float]]:
    """For each kernel, how often a step launches it, and the microseconds of those launches."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            clock()
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    lines = [line for plane in planes if "GPU" in plane.name for line in plane.lines]
    launches, nanoseconds = Counter[str](), Counter[str]()
    for event in (x for line in lines if line.name.startswith("Stream") for x in line.events):
        launches[event.name] += 1
        nanoseconds[event.name] += event.duration_ns
    return {x: (launches[x] / BURST, total / BURST / 1e3) for x, total in nanoseconds.most_common()}


def ranking(seconds: Seconds) -> dict[str, list[str]]:
    """For each kind of work that was timed, the backends with the fastest first."""
    backends = {OURS: "mosaic", "xla": "xla"}
    timed = {x.ranks: seconds.get(x.name) for x in races(rehearse=False).values() if x.ranks}
    return {
        work: [backends[name] for name in sorted(backends, key=own.get)] if own else []
        for work, own in timed.items()
    }


def report(seconds: Seconds) -> None:
    """Prints each ratio that was measured beside its target."""
    print("| work | ratio | target | theirs / ours |\n|---|---|---|---|")
    for work, own in seconds.items():
        for peer in (name for name in own if name != OURS):
            ratio = own[peer] / own[OURS] * (ADAM_PASSES / 2 if peer == "copy" else 1)
            detail = timing.milliseconds(own[peer], own[OURS])
            timing.report(f"{work}: against {peer}", ratio, detail, _TARGETS.get((work, peer)))
        if work.startswith("both passes") and "uniform" not in work:
            work += ": milliseconds"
            timing.report(work, own[OURS] * 1e3, "", at_most=_TORCHREC_MILLISECONDS)
    if {"equal ids", "uniform ids"} <= seconds.keys():
        pair = seconds["equal ids"][OURS], seconds["uniform ids"][OURS]
        timing.compare("time on equal ids over uniform", *pair, at_most=2)
