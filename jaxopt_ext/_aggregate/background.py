"""The thread of a delayed exchange."""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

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


def join(seconds: float) -> bool:
    """Whether all ended in time. One that is still freeing arrays would crash Python's exit."""
    threads, deadline = list(_threads), time.monotonic() + seconds
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return not any(thread.is_alive() for thread in threads)
