"""Starts the jobs, and gathers what they report. This process leaves the card alone."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import gpu_check
from benchmarks.gpu_check import speed
from benchmarks.gpu_check.jobs import DEFAULT, PEERS, Job
from tests.kernels import cards

SECONDS = 480
PARTS = 4  # Of each backend's small checks, which are mostly compilation, and run side by side.

# Several processes share the card, and PyTorch needs its share.
_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}


def in_a_process(
    action: str, job: Job | None, environment: Any, seconds: float
) -> tuple[list, str]:
    """What it has printed, and how it ended."""
    command = [sys.executable, "-m", "benchmarks.gpu_check.jobs", action, json.dumps(job)]
    options = {"cwd": Path(__file__).parents[2], "env": environment, "timeout": max(seconds, 0)}
    try:
        done = subprocess.run(command, capture_output=True, **options)
        output, ending = done.stdout, f"failed: its process ended: {done.stderr[-1500:]!r}"
    except subprocess.TimeoutExpired as expired:
        output, ending = expired.stdout or b"", "skipped: out of time"
    lines = [json.loads(x) for x in output.splitlines() if x.startswith((b'{"', b'["'))]
    return lines, ending


def small_jobs(backends: list[str], rehearse: bool) -> list[Job]:
    parts = 1 if rehearse else PARTS
    jobs = (Job("small", x, rehearse, i, parts) for x in (DEFAULT, *backends) for i in range(parts))
    return [job for job in jobs if job.names()]


def large_jobs(backends: list[str], rehearse: bool) -> list[Job]:
    return [Job("large", x, rehearse) for x in backends]


def timing_jobs(sound: list[str], rehearse: bool) -> list[Job]:
    return [Job("timing", x, rehearse) for x in (PEERS, *sound)]


class Run:
    def __init__(self, output: Path, rehearse: bool, device: str, seconds: float) -> None:
        self.output, self.deadline = output, time.monotonic() + seconds
        self.results: dict[str, Any] = {"device": device, "jax": jax.__version__}
        self.results |= {"rehearsal": rehearse, "checks": {}, "seconds": {}, "ranking": {}}

    def do(self, jobs: list[Job], at_once: int = 1) -> None:
        def run(job: Job) -> tuple[list, str]:
            return in_a_process("run", job, _MEMORY | os.environ, self.deadline - time.monotonic())

        with ThreadPoolExecutor(at_once) as threads:
            for job, report in zip(jobs, threads.map(run, jobs), strict=True):
                self._record(job, *report)

    def _record(self, job: Job, lines: list[dict[str, Any]], ending: str) -> None:
        outcomes = dict.fromkeys(job.names(), ending)
        outcomes |= {line["name"]: line["outcome"] for line in lines if "name" in line}
        for work, name, seconds in (line["timed"] for line in lines if "timed" in line):
            self.results["seconds"].setdefault(work, {})[name] = seconds
        for name, outcome in outcomes.items():
            if outcome != "passed":
                print(f"{name}: {outcome}", flush=True)
        self.results["checks"] |= outcomes
        self.save()

    def is_sound(self, backend: str) -> bool:
        own = (x for name, x in self.results["checks"].items() if name.startswith(backend))
        return all(outcome == "passed" for outcome in own)

    def save(self) -> None:
        self.output.write_text(json.dumps(self.results, indent=1))


def check(run: Run, backends: list[str], rehearse: bool) -> int:
    run.do(small_jobs(backends, rehearse), at_once=max(1, (os.cpu_count() or 1) // 2))
    run.do(large_jobs(backends, rehearse), at_once=1)
    sound = list(filter(run.is_sound, [*backends, DEFAULT]))
    run.do(timing_jobs(sound, rehearse), at_once=1)
    if not rehearse:
        run.results["ranking"] = speed.ranking(run.results["seconds"], ["xla", *backends])
        run.save()
    speed.report(run.results["seconds"], sound)
    tally = Counter(outcome.split(":")[0] for outcome in run.results["checks"].values())
    print(f"{dict(tally)}. Wrote {run.output}.")
    if rehearse:
        print("This was a rehearsal: its times mean nothing.")
    return 1 if tally["failed"] or tally["skipped"] else 0


def count_compile_time(backends: list[str]) -> int:
    failures = 0
    small, others = small_jobs(backends, False), large_jobs(backends, False)
    others += timing_jobs([*backends, DEFAULT], False)
    seconds = {}
    for job in small + others:
        with tempfile.TemporaryDirectory() as dump:
            lines, ending = in_a_process("compile_only", job, cards.environment(dump), 3600)
        *problems, last = lines or [{}]
        seconds[job] = last.get("took", float("nan"))
        outcomes = [line["outcome"] for line in problems] + ([] if "took" in last else [ending])
        failures += len(outcomes)
        print(f"{job.kind} {job.backend} {job.part}: {seconds[job]:.0f} s", *outcomes, flush=True)
    in_turn = max(seconds[job] for job in small) + sum(seconds[job] for job in others)
    print(f"{sum(seconds.values()):.0f} s in all; {in_turn:.0f} s with small checks side by side.")
    return 1 if failures else 0


def backends_for(capability: float) -> list[str]:
    """Those that ought to work. One that cannot even be imported then fails its checks."""
    if capability >= 9 and jax.__version_info__ >= (0, 11):
        return ["triton", "mosaic"]
    print("Mosaic GPU is not checked: it needs jax 0.11 and compute capability 9.")
    return ["triton"]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=gpu_check.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes; needs no GPU")
    parser.add_argument("--compile-only", action="store_true", help="needs CUDA's compiler alone")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="after which it gives up")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    options = parser.parse_args(arguments)
    if options.compile_only:
        return count_compile_time(backends_for(capability=9))
    lines, ending = in_a_process("device", None, _MEMORY | os.environ, SECONDS)
    platform, device, capability = lines[0] if lines else parser.error(f"JAX {ending}")
    if platform != "gpu" and not options.rehearse:
        parser.error("JAX sees no GPU. Install jax[cuda13], or pass --rehearse.")
    if not speed.has_torch(options.rehearse):
        print("PyTorch for CUDA is not installed, so nothing is timed against it.")
    run = Run(options.output, options.rehearse, device, options.seconds)
    return check(run, backends_for(capability), options.rehearse)
