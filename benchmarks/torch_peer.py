"""PyTorch and FBGEMM as contestants. They run in another process, which may have its own Python."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

# Otherwise glibc unmaps the peer's large temporaries in some runs, which triples its time.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@contextlib.contextmanager
def torch_peer(*work: str) -> Iterator[dict[str, Callable[[], float]]]:
    """One contestant for each thread count; none unless TORCH_PYTHON names a Python."""
    if not (python := os.environ.get("TORCH_PYTHON")):
        print(f"Skipping {work[0]}: TORCH_PYTHON is not set.", file=sys.stderr)
        yield {}
        return
    command = [python, "-W", "ignore", "-m", "benchmarks.torch_steps", *work]
    with subprocess.Popen(
        command,
        env=os.environ | KEEP_MEMORY,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as peer:

        def step(threads: int) -> float:
            print(threads, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        cores = os.cpu_count() or 1
        yield {f"torch {n}": partial(step, n) for n in sorted({1, min(4, cores), cores})}


def fastest_torch(seconds: dict[str, float]) -> float | None:
    return min((s for name, s in seconds.items() if name.startswith("torch")), default=None)
