"""The thread of a delayed exchange, and what becomes of the job when this process ends."""

import atexit
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 60.0  # Seconds for which a process that ends waits for its pending exchanges.

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def start(work: Callable[[], T]) -> Future[T]:
    """In a daemon thread, since Python waits for any other, and for ever if a peer is stuck."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="HostAggregator", daemon=True)
    thread.start()
    _threads.add(thread)
    return future


@functools.cache
def prepare_for_exit(has_peers: bool) -> None:
    atexit.register(_end_the_job_if_this_worker_failed if has_peers else _join_threads)


def _join_threads() -> bool:
    """Whether they ended in time. One that is still freeing arrays would crash Python's exit."""
    threads, deadline = list(_threads), time.monotonic() + PATIENCE
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return not any(thread.is_alive() for thread in threads)


def _end_the_job_if_this_worker_failed() -> None:
    """The others would wait for it in their next exchange, and it for them in `MPI_Finalize`."""
    from mpi4py import MPI

    has_raised = hasattr(sys, "last_value")  # Python sets it for an error that nothing caught.
    if not has_raised and _join_threads():
        return
    if not has_raised:
        print(
            "HostAggregator: this worker ended in an exchange that no other took.", file=sys.stderr
        )
    sys.stdout.flush()
    sys.stderr.flush()
    if not MPI.Is_finalized():
        MPI.COMM_WORLD.Abort(1)
