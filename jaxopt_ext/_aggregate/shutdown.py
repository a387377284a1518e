"""Makes sure that no worker waits for ever for one that has ended.

MPI does not report that a process has exited, so its peers would hang in their next collective.
Here a worker that exits sends each peer a notice. A peer that is waiting for it sees the notice and
raises, and a worker that exits with an uncaught error aborts the whole job.
"""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:  # MPI is optional, and importing it starts it.
    from mpi4py.MPI import Intracomm, Request

T = TypeVar("T")

# How long an exiting worker waits for: its own exchanges in the background; its peers' notices,
# which MPI expects to be received; and its peers to save their work, before it aborts the job.
EXCHANGE_SECONDS = 60.0
_NOTICE_SECONDS = 2.0
_SAVING_SECONDS = 600.0

# A short exchange ends sooner than a sleep does, so poll for a while first.
_SPIN_SECONDS = 3e-4
_SLEEP_SECONDS = 1e-4

_channels: list[_Channel] = []
_stranded: list[Request] = []  # They can never complete, but MPI may still write to their buffers.
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class _Channel:
    """Carries the notices among one set of workers, for as long as the process lasts."""

    def __init__(self, comm: Intracomm) -> None:
        self.notices = comm.Dup()
        self.peers = [rank for rank in range(comm.Get_size()) if rank != comm.Get_rank()]


def register(comm: Intracomm) -> None:
    """Makes each worker of `comm` tell the others when it ends. All of them must call it."""
    from mpi4py import MPI

    _prepare_for_exit()
    wait_for_peers(comm, comm.Ibarrier())
    if not any(channel.notices.Compare(comm) == MPI.CONGRUENT for channel in _channels):
        _channels.append(_Channel(comm))


def wait_for_peers(comm: Intracomm, request: Request) -> None:
    """Waits for a collective of `comm`, and raises if a worker ends without joining it.

    Another collective must follow this one. Otherwise a fast worker could finish this one and end,
    and a peer that is still waiting would take its notice to mean that it had never joined.
    """
    if not wait_until(request.Test, give_up=lambda: bool(_ended_workers(comm))):
        _stranded.append(request)
        raise RuntimeError(
            f"Worker {min(_ended_workers(comm))} has ended, and this one was waiting for it. Every "
            "worker must make the same calls on a HostAggregator: one that runs out of data "
            "goes on with num_samples=0."
        )


def _ended_workers(comm: Intracomm) -> list[int]:
    """Returns the ranks in `comm` of the workers that have sent a notice, through any channel."""
    from mpi4py import MPI

    ranks = []
    for channel in _channels:
        if channel.notices.Iprobe():
            ended = [peer for peer in channel.peers if channel.notices.Iprobe(peer)]
            theirs, ours = channel.notices.Get_group(), comm.Get_group()
            ranks += theirs.Translate_ranks(ended, ours)
            theirs.Free()
            ours.Free()
    return [rank for rank in ranks if rank != MPI.UNDEFINED]


def wait_until(is_done: Callable[[], bool], give_up: Callable[[], bool] = lambda: False) -> bool:
    """Returns False if it gave up. MPI's own `Wait` would spin on a core that the step needs."""
    sleep_from = time.perf_counter() + _SPIN_SECONDS
    while not is_done():
        if time.perf_counter() > sleep_from:
            if give_up():
                return False
            time.sleep(_SLEEP_SECONDS)
    return True


def start_thread(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a daemon thread.

    At exit Python waits for every thread that is not a daemon, so a stuck peer would hang it.
    """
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


def _join_threads(seconds: float) -> bool:
    """Returns whether all ended in time. A thread that still frees arrays would crash the exit."""
    threads, deadline = list(_threads), time.monotonic() + seconds
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return not any(thread.is_alive() for thread in threads)


@functools.cache
def _prepare_for_exit() -> None:
    """A worker ends when Python exits, or before that if it calls `MPI.Finalize` itself."""
    from mpi4py import MPI

    @atexit.register
    def on_exit() -> None:
        if not MPI.Is_finalized():
            _end(has_raised=hasattr(sys, "last_value"))  # Set for an error that nothing caught.

    on_finalize = MPI.Comm.Create_keyval(delete_fn=lambda *_: _end(has_raised=False))
    MPI.COMM_SELF.Set_attr(on_finalize, None)


def _end(has_raised: bool) -> None:
    """Runs when this worker ends. It notifies the peers, or aborts the job if that cannot help."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_size() == 1:
        _join_threads(EXCHANGE_SECONDS)
    elif has_raised:
        _end_the_job("raised an error")
    elif not _join_threads(EXCHANGE_SECONDS):
        _end_the_job("ended in an exchange that no other took")
    elif _stranded:
        _exchange_notices(_SAVING_SECONDS)
        _end_the_job("was left waiting for one that had ended")
    else:
        # Wait only briefly. If this worker exits with a nonzero status, `python -m mpi4py` aborts
        # the job after this returns, and a long wait would delay that.
        _exchange_notices(_NOTICE_SECONDS)


def _exchange_notices(seconds: float) -> None:
    """Tells the peers that this worker ends, and waits up to `seconds` for their notices."""
    from mpi4py import MPI

    peers = [(channel.notices, peer) for channel in _channels for peer in channel.peers]
    sent = [notices.Isend(b"", peer) for notices, peer in peers]
    awaited = [notices.Irecv(bytearray(), peer) for notices, peer in peers]
    deadline = time.monotonic() + seconds
    wait_until(lambda: MPI.Request.Testall(sent + awaited), lambda: time.monotonic() > deadline)
    for request in filter(None, awaited):
        request.Cancel()
    for request in filter(None, sent + awaited):
        request.Free()


def _end_the_job(cause: str) -> None:
    from mpi4py import MPI

    print(f"HostAggregator: ending the job, since this worker {cause}.", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    MPI.COMM_WORLD.Abort(1)
