"""The thread of a delayed exchange, and what becomes of the job when this process ends."""

import atexit
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

PATIENCE = 60.0  # Seconds for which a process that ends waits for its pending exchanges.

_running: set[Future[Any]] = set()


def start(work: Callable[[], T]) -> Future[T]:
    """In a daemon thread, since Python waits for any other, and for ever if a peer is stuck."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    _running.add(future)
    future.add_done_callback(_running.discard)
    threading.Thread(target=run, name="HostAggregator", daemon=True).start()
    return future


@functools.cache
def end_the_job_if_this_worker_fails() -> None:
    """The others would wait for it in their next exchange, and it for them in `MPI_Finalize`."""
    atexit.register(_at_exit)


def _at_exit() -> None:
    from mpi4py import MPI

    has_raised = hasattr(sys, "last_value")  # Python sets it for an error that nothing caught.
    if not has_raised and not wait(_running.copy(), PATIENCE).not_done:
        return
    if not has_raised:
        print(
            "HostAggregator: this worker ended in an exchange that no other took.", file=sys.stderr
        )
    sys.stdout.flush()
    sys.stderr.flush()
    if not MPI.Is_finalized():
        MPI.COMM_WORLD.Abort(1)
