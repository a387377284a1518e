"""The mean over workers between two jitted functions, with MPI."""

import operator
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._aggregate import checks, exchange, shutdown
from jaxopt_ext._aggregate.exchange import Packed, Stats
from jaxopt_ext._aggregate.link import Link
from jaxopt_ext._core.trees import PyTree


class HostAggregator:
    """`all_mean` over MPI, for devices that cannot talk to each other directly.

    Every worker builds one and makes the same calls on it, outside `jit`. If their trees differ,
    or the input of one is refused, all of them raise.

    Args:
        comm: An mpi4py communicator.
        delay: With 1, each exchange runs in the background while the caller computes the next
            step, and `aggregate` returns the mean of the call before.
        bucket_bytes: Leaves of up to this size share one buffer, and so one collective.
        wire_dtype: A narrower float dtype to send floats in. Scalars are always sent in full.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> from mpi4py import MPI
        >>> workers = jx.HostAggregator(MPI.COMM_WORLD, delay=1)
        >>> workers.aggregate({"loss": jnp.float32(2)}, num_samples=8) is None
        True
        >>> float(workers.flush()["loss"])
        2.0
    """

    def __init__(
        self,
        comm: Any,
        *,
        delay: int = 0,
        bucket_bytes: int = checks.BUCKET_BYTES,
        wire_dtype: DTypeLike | None = None,
    ) -> None:
        if delay not in (0, 1):
            raise ValueError(f"delay is {delay!r}. Pass 0 to wait for each mean, or 1 to overlap.")
        self._delay = int(delay)
        self._options = checks.checked_options(bucket_bytes, wire_dtype)
        _check_mpi(comm, threaded=bool(delay))
        self._link = Link(comm)
        self._pending: Future[tuple[PyTree, Stats]] | None = None
        self._stats = Stats()

    @property
    def stats(self) -> Stats:
        """Totals over the means returned since the last `reset`: `exchanges`, `bytes_sent`,
        `to_host_seconds`, `mpi_seconds` and `to_device_seconds`."""
        return self._stats

    def aggregate(self, tree: PyTree, *, num_samples: ArrayLike | None = None) -> PyTree:
        """Returns the mean of `tree` over workers, weighted by `num_samples`, as `all_mean` does.

        With `delay=1` it is the mean of the previous call, or `None` if there is none. That call's
        errors are raised here too, and `tree` is then not sent. Either way `tree` has been copied
        on return, and may be donated or overwritten.
        """
        packed: Packed | Exception
        try:
            packed = self._pack(tree, num_samples)
        except Exception as error:  # Raised by the exchange, once the other workers know of it.
            packed = error
        if not self._delay:
            return self._record(*exchange.exchange(self._link, packed))
        previous = self.flush()
        self._pending = shutdown.start_thread(partial(exchange.exchange, self._link, packed))
        return previous

    def flush(self) -> PyTree:
        """Waits for the mean that `aggregate` has not yet returned; `None` if there is none."""
        pending, self._pending = self._pending, None
        return None if pending is None else self._record(*pending.result())

    def reset(self) -> None:
        """Drops the pending mean, as after loading a checkpoint, and zeroes `stats`."""
        self.flush()
        self._stats = Stats()

    def _pack(self, tree: PyTree, num_samples: ArrayLike | None) -> Packed:
        checks.check_count(num_samples)
        static = {"rank": self._link.rank, "workers": self._link.workers, "delay": self._delay}
        try:
            packed = exchange.pack(tree, num_samples, options=self._options, **static)
        except TypeError:
            checks.named_leaves(tree)  # If `jit` refused a leaf, this says why.
            raise
        if isinstance(packed.chunks[0][0], jax.core.Tracer):
            raise TypeError(
                "HostAggregator.aggregate was called inside jit or another transformation. Call "
                "it between the function that takes gradients and the one that applies them."
            )
        return jax.block_until_ready(packed)

    def _record(self, mean: PyTree, stats: Stats) -> PyTree:
        self._stats = Stats(*map(operator.add, self._stats, stats))
        return mean


def _check_mpi(comm: object, threaded: bool) -> None:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "HostAggregator needs mpi4py and an MPI library. Install 'jaxopt_ext[mpi]', and "
            "'mpich' if the system has no MPI."
        ) from error
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm is {comm!r}. Pass an mpi4py communicator, such as MPI.COMM_WORLD.")
    if threaded and MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RuntimeError(
            "delay=1 calls MPI from a second thread, but MPI was started without THREAD_MULTIPLE. "
            "Leave mpi4py.rc.thread_level at 'multiple', or pass delay=0."
        )
