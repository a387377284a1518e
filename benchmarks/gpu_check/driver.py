"""Starts the jobs, and gathers what they report. This process leaves the card alone."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import gpu_check
from benchmarks.gpu_check import speed
from benchmarks.gpu_check.jobs import Job
from tests.kernels import cards

SECONDS = 480
PARTS = 4  # Of the small checks.
AT_ONCE = os.cpu_count() or 1  # Checks are mostly compilation, which keeps one core busy.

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


def side_by_side(rehearse: bool) -> list[Job]:
    """The checks that can share the card."""
    counts = {"whole": 1 if rehearse else 2, "small": 1 if rehearse else PARTS}
    return [Job(kind, rehearse, i, parts) for kind, parts in counts.items() for i in range(parts)]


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
        if not self.results["rehearsal"]:
            self.results["ranking"] = self._ranking()
        self.save()

    def _ranking(self) -> dict[str, list[str]]:
        """After a failure only XLA is in it. Running out of time shows nothing wrong."""
        ranking = speed.ranking(self.results["seconds"])
        checks = (x for name, x in self.results["checks"].items() if not name.startswith("timing"))
        has_failed = any(outcome.startswith("failed") for outcome in checks)
        return {work: ["xla"] for work in ranking} if has_failed else ranking

    def verdict(self) -> bool:
        """Prints how all has gone so far."""
        tally = Counter(outcome.split(":")[0] for outcome in self.results["checks"].values())
        print(", ".join(f"{count} {outcome}" for outcome, count in tally.items()), flush=True)
        return set(tally) == {"passed"}

    def save(self) -> None:
        self.output.write_text(json.dumps(self.results, indent=1))


def check(run: Run, rehearse: bool) -> int:
    run.do(side_by_side(rehearse), AT_ONCE)
    run.do([Job("large", rehearse)])
    is_right = run.verdict()
    print(f"The kernels {'are right' if is_right else 'are NOT shown to be right'}.", flush=True)
    if is_right:
        run.do([Job("ours", rehearse), Job("peers", rehearse)])
        speed.report(run.results["seconds"])
    print(f"Wrote {run.output}.", "A rehearsal's times mean nothing." * rehearse)
    return 0 if is_right and run.verdict() else 1


def count_compile_time() -> int:
    """Its jobs run as they would on a card, but only compile."""

    def failures(job: Job) -> list[str]:
        lines, ending = in_a_process("compile_only", job, cards.environment(), 3600)
        outcomes = [line["outcome"] for line in lines if "outcome" in line]
        return outcomes if {"done": True} in lines else [*outcomes, ending]

    start = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        found = list(threads.map(failures, side_by_side(rehearse=False)))
    found.append(failures(Job("large", False)))
    print(f"{time.monotonic() - start:.0f} s until the verdict, on {AT_ONCE} cores.", flush=True)
    found += [failures(Job(kind, False)) for kind in ("ours", "peers")]
    print(f"{time.monotonic() - start:.0f} s with all that is timed.")
    for failure in itertools.chain(*found):
        print(failure)
    return 1 if any(found) else 0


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
        return count_compile_time()
    lines, ending = in_a_process("device", None, _MEMORY | os.environ, SECONDS)
    platform, device = lines[0] if lines else parser.error(f"JAX {ending}")
    if platform != "gpu" and not options.rehearse:
        parser.error("JAX sees no GPU. Install jax[cuda13], or pass --rehearse.")
    if not speed.has_torch(options.rehearse):
        print("PyTorch for CUDA is not installed, so nothing is timed against it.")
    run = Run(options.output, options.rehearse, device, options.seconds)
    return check(run, options.rehearse)
