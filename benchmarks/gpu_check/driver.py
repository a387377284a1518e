"""Starts the jobs, and gathers what they report. This process leaves the card alone."""

import argparse
import fcntl
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import gpu_check
from benchmarks.gpu_check import speed, torch_peers
from benchmarks.gpu_check.jobs import Checking, Job, Line, OnHost, Timing
from benchmarks.gpu_check.races import races
from jaxopt_ext._kernels.gpu import RESULTS_VARIABLE
from tests.kernels import cards

SECONDS = 480
AT_ONCE = min(os.cpu_count() or 1, 16)  # Each process takes some of the card's memory.

# Several processes share the card, and PyTorch needs its share.
_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}


class Processes:
    """Runs jobs until a deadline. `jobs.py` explains the lock that they share."""

    def __init__(self, environment: Mapping[str, str], seconds: float) -> None:
        # The findings of an earlier run must not decide what the default is in this one.
        self.environment = {name: x for name, x in environment.items() if name != RESULTS_VARIABLE}
        self.deadline = time.monotonic() + seconds
        self.folder = tempfile.TemporaryDirectory()

    def run(self, action: str, job: Job | None = None) -> tuple[list[Any], str]:
        """What the process has printed, and how it ended."""
        arguments = [action, type(job).__name__, json.dumps(job)]
        with Path(self.folder.name, "lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            try:
                done = subprocess.run(
                    [sys.executable, "-m", "benchmarks.gpu_check.jobs", *arguments],
                    stdin=lock,
                    capture_output=True,
                    cwd=Path(__file__).parents[2],
                    env={**self.environment, **(job.platforms if job else {})},
                    timeout=max(self.deadline - time.monotonic(), 0),
                )
                output, ending = done.stdout, f"failed: its process ended: {done.stderr[-1500:]!r}"
            except subprocess.TimeoutExpired as expired:
                output, ending = expired.stdout or b"", "skipped: out of time"
        return [json.loads(x) for x in output.splitlines() if x.startswith((b'{"', b'["'))], ending


def checking(rehearse: bool) -> list[Checking]:
    counts = {"whole": 3, "small": 6, "large": 1}
    if rehearse:
        counts = dict.fromkeys(counts, 1)
    return [Checking(kind, rehearse, i, n) for kind, n in counts.items() for i in range(n)]


class Results:
    """What has been found so far, which is also in the file `output`."""

    def __init__(self, output: Path, device: str, is_whole: bool) -> None:
        self.output, self.is_whole = output, is_whole
        self.found: dict[str, Any] = {"device": device, "jax": jax.__version__}
        self.found |= {"checks": {}, "seconds": {}, "kernels": {}, "ranking": {}}

    def record(self, job: Job, lines: list[Line], ending: str) -> None:
        outcomes = dict.fromkeys(job.names(), ending)
        outcomes |= {line["name"]: line["outcome"] for line in lines if "name" in line}
        for name, outcome in outcomes.items():
            if outcome != "passed":
                print(f"{name}: {outcome}", flush=True)
        self.found["checks"] |= outcomes
        for line, key in itertools.product(lines, ["seconds", "kernels"]):
            self.found[key] |= line.get(key, {})
        if self.is_whole:
            self.found["ranking"] = self._ranking()
        self.output.write_text(json.dumps(self.found, indent=1))

    def _ranking(self) -> dict[str, list[str]]:
        """After a failure only XLA is in it. Running out of time shows nothing wrong."""
        ranking = speed.ranking(self.found["seconds"])
        checks = (x for name, x in self.found["checks"].items() if not name.startswith("timing"))
        has_failed = any(outcome.startswith("failed") for outcome in checks)
        return {work: ["xla"] for work in ranking} if has_failed else ranking

    def verdict(self) -> bool:
        """Prints how all has gone so far."""
        tally = Counter(outcome.split(":")[0] for outcome in self.found["checks"].values())
        print(", ".join(f"{count} {outcome}" for outcome, count in tally.items()), flush=True)
        return set(tally) == {"passed"}


def check(checks: list[Job], timings: list[Job], processes: Processes, results: Results) -> int:
    """Times even after a wrong result, since a card may not be at hand a second time."""
    with ThreadPoolExecutor(AT_ONCE) as threads:
        reports = threads.map(lambda job: processes.run("run", job), [*checks, *timings])
        for job in checks:
            results.record(job, *next(reports))
        if checks:
            verdict = "are right" if results.verdict() else "are NOT shown to be right"
            print(f"The kernels {verdict}.", flush=True)
        for job in timings:
            results.record(job, *next(reports))
    speed.report(results.found["seconds"])
    print(f"Wrote {results.output}.")
    return 0 if results.verdict() else 1


def count_compile_time(jobs: list[Job]) -> int:
    """The jobs run as they would on a card, but only compile."""
    processes, start = Processes(cards.environment(), seconds=3600), time.monotonic()

    def failures(job: Job) -> list[str]:
        lines, ending = processes.run("compile_only", job)
        outcomes = [line["outcome"] for line in lines if "outcome" in line]
        print(f"{time.monotonic() - start:.0f} s: {job}", *outcomes, sep="\n", flush=True)
        return outcomes if {"done": True} in lines else [*outcomes, ending]

    with ThreadPoolExecutor(AT_ONCE) as threads:
        found = list(itertools.chain(*threads.map(failures, jobs)))
    print(*found, f"{len(found)} failed to compile, on {AT_ONCE} cores.", sep="\n")
    return 1 if found else 0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=gpu_check.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes; needs no GPU")
    parser.add_argument("--compile-only", action="store_true", help="needs CUDA's compiler alone")
    parser.add_argument("--only", default="", help="a regular expression for the jobs to run")
    parser.add_argument("--profile", action="store_true", help="records the time of each kernel")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="after which it gives up")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    options = parser.parse_args(arguments)

    def wanted(jobs: list[Any]) -> list[Job]:
        return [job for job in jobs if any(re.search(options.only, x) for x in job.names())]

    rehearse, with_torch = options.rehearse, torch_peers.is_installed(options.rehearse)
    checks = wanted([*checking(rehearse), OnHost()])
    timings = wanted([Timing(x, rehearse, with_torch, options.profile) for x in races(rehearse)])
    if options.compile_only:
        return count_compile_time([*checks, *timings])

    lines, ending = Processes(_MEMORY | os.environ, SECONDS).run("device")
    platform, device = lines[0] if lines else parser.error(f"JAX {ending}")
    if platform != "gpu" and not rehearse:
        parser.error("JAX sees no GPU. Install jax[cuda13], or pass --rehearse.")
    if rehearse:
        print("A rehearsal's times mean nothing.")
    if not with_torch:
        print("PyTorch for CUDA is not installed, so nothing is timed against it.")
    results = Results(options.output, device, is_whole=not (rehearse or options.only))
    return check(checks, timings, Processes(_MEMORY | os.environ, options.seconds), results)
