"""The workers of a communicator, and what becomes of the others when one of them ends.

A worker that ends sends each peer a notice. A peer that is waiting for it then raises, and a peer
that raises ends the job.
"""

import atexit
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from jaxopt_ext._aggregate import background

PATIENCE = 60.0  # Seconds for which a worker that ends waits for its own exchanges.
_FAREWELL_SECONDS = 2.0  # And for its peers' notices, which MPI would rather see received.
_SAVING_SECONDS = 600.0  # Or, if it must end the job, for them to save their work.

# A short exchange ends sooner than a sleep does, so poll for a while first.
_SPIN_SECONDS = 3e-4
_SLEEP_SECONDS = 1e-4

_teams: list["Team"] = []
_stranded: list[Any] = []  # Requests that can never end. MPI may still write to their buffers.


class Team:
    """Aggregators of the same workers share one, which lasts as long as the process."""

    def __init__(self, comm: Any) -> None:
        self.notices = comm.Dup()
        self.peers = [rank for rank in range(comm.Get_size()) if rank != comm.Get_rank()]


def join(comm: Any) -> None:
    """A collective. From then on, each worker of `comm` tells the others when it ends."""
    from mpi4py import MPI

    _prepare_for_exit()
    meet(comm, comm.Ibarrier())
    if not any(team.notices.Compare(comm) == MPI.CONGRUENT for team in _teams):
        _teams.append(Team(comm))


def meet(comm: Any, request: Any) -> None:
    """Waits for a collective of `comm`, and raises if a worker ends without joining it.

    Another collective must follow it: otherwise a worker could finish this one, and end, while
    others still wait for it to arrive.
    """
    if not wait_until(request.Test, give_up=lambda: bool(_ended_workers(comm))):
        _stranded.append(request)
        raise RuntimeError(
            f"Worker {min(_ended_workers(comm))} has ended, and this one was waiting for it. Every "
            "worker must make the same calls on a HostAggregator: one that runs out of data "
            "goes on with num_samples=0."
        )


def _ended_workers(comm: Any) -> list[int]:
    """Their ranks in `comm`. A notice may have come through any team."""
    from mpi4py import MPI

    ranks = []
    for team in _teams:
        if team.notices.Iprobe():
            ended = [peer for peer in team.peers if team.notices.Iprobe(peer)]
            theirs, ours = team.notices.Get_group(), comm.Get_group()
            ranks += theirs.Translate_ranks(ended, ours)
            theirs.Free()
            ours.Free()
    return [rank for rank in ranks if rank != MPI.UNDEFINED]


def wait_until(is_done: Callable[[], bool], give_up: Callable[[], bool] = lambda: False) -> bool:
    """Whether it was done. MPI's own `Wait` would spin on a core that the next step needs."""
    sleep_from = time.perf_counter() + _SPIN_SECONDS
    while not is_done():
        if time.perf_counter() > sleep_from:
            if give_up():
                return False
            time.sleep(_SLEEP_SECONDS)
    return True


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
    """The others would wait for it in their next exchange, and it for them in `MPI_Finalize`."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_size() == 1:
        background.join(PATIENCE)
    elif has_raised:
        _end_the_job("raised an error")
    elif not background.join(PATIENCE):
        _end_the_job("ended in an exchange that no other took")
    elif _stranded:
        _exchange_notices(_SAVING_SECONDS)
        _end_the_job("was left waiting for one that had ended")
    else:
        _exchange_notices(_FAREWELL_SECONDS)  # Briefly: `-m mpi4py` may be about to end the job.


def _exchange_notices(seconds: float) -> None:
    """Tells the peers that this worker ends, and waits so long for them to end too."""
    from mpi4py import MPI

    peers = [(team.notices, peer) for team in _teams for peer in team.peers]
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
