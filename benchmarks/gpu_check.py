"""Checks every GPU backend against the recorded trajectories and the edge cases, then times them.

    python -m benchmarks.gpu_check               # on a card
    python -m benchmarks.gpu_check --rehearse    # anywhere, at tiny sizes

It needs no network, and writes one results file, after each step so that a crash loses nothing.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs its share.
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")

import jax

import pallas_kernels
from benchmarks import gpu_speed
from tests import reference
from tests.kernels import edges

CHECK_SECONDS = 240  # Each part stops taking new work at its limit, so that the whole ends in time.
TOTAL_SECONDS = 420


def checks(backends: list[str], rehearse: bool) -> Iterator[tuple[str, Callable[[], None]]]:
    """The edge cases first: they are the likeliest to differ from the interpreter."""
    names = ["standard"] if rehearse else edges.EDGES
    for name, backend in itertools.product(names, backends):
        if backend in edges.EDGES[name].backends:
            yield f"{backend} edge {name}", partial(edges.check_edge, name, backend)
    cases = reference.CASES[-1:] if rehearse else reference.CASES
    for mode in ("step",) if rehearse else ("step", "update"):
        for case, backend in itertools.product(cases, backends):
            yield (
                f"{backend} {mode} {case.name}",
                partial(reference.check_case, case, backend, mode),
            )


def outcome(work: Callable[[], Any], deadline: float) -> str:
    if time.monotonic() > deadline:
        return "skipped: out of time"
    try:
        work()
    except Exception as error:
        refused = isinstance(error, ValueError) and "cannot update a leaf" in str(error)
        return f"{'refused' if refused else 'failed'}: {type(error).__name__}: {error}"[:2000]
    return "passed"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes; needs no GPU")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    options = parser.parse_args(arguments)
    start, device = time.monotonic(), jax.devices()[0]
    if device.platform != "gpu" and not options.rehearse:
        parser.error("JAX sees no GPU. Install jax[cuda13], or pass --rehearse.")

    backends = [name for name in pallas_kernels.BACKENDS if pallas_kernels.backend(name)]
    if float(getattr(device, "compute_capability", 9)) < 9:
        backends = [name for name in backends if name != "mosaic"]
    results: dict[str, Any] = {"device": device.device_kind, "jax": jax.__version__}
    results |= {"rehearsal": options.rehearse, "checks": {}, "seconds": {}, "ranking": {}}

    def record(name: str, work: Callable[[], Any], limit: float) -> None:
        results["checks"][name] = found = outcome(work, start + limit)
        options.output.write_text(json.dumps(results, indent=1))
        if found != "passed":
            print(f"{name}: {found}", flush=True)

    for name, check in checks(backends, options.rehearse):
        record(name, check, CHECK_SECONDS)
    failed = [name for name, found in results["checks"].items() if found.startswith("failed")]
    sound = [backend for backend in backends if not any(x.startswith(backend) for x in failed)]

    def measure(work: gpu_speed.Work) -> None:
        seconds = results["seconds"][work.name] = gpu_speed.measure(work, sound, options.rehearse)
        if work.ranks and not options.rehearse:
            results["ranking"][work.ranks] = sorted({"xla", *sound} & {*seconds}, key=seconds.get)

    for work in gpu_speed.works(options.rehearse):
        record(f"timing {work.name}", partial(measure, work), TOTAL_SECONDS)
    gpu_speed.report(results["seconds"], sound)

    tally = Counter(found.split(":")[0] for found in results["checks"].values())
    print(f"{dict(tally)} in {time.monotonic() - start:.0f} s. Wrote {options.output}.")
    if options.rehearse:
        print("This was a rehearsal: its times mean nothing.")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
