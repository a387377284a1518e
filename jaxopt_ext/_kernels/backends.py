"""Which backend runs each leaf. docs/backends.md has the same as a table."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, Protocol

from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._kernels import shards, stacks
from jaxopt_ext._kernels.bags import Bags
from jaxopt_ext._kernels.cpu import NATIVE
from jaxopt_ext._kernels.gpu import MOSAIC
from jaxopt_ext._kernels.groups import alike, run_in_groups
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Summary, Target
from jaxopt_ext._kernels.xla import XLA
from jaxopt_ext._kernels.xla import pool as xla_pool
from jaxopt_ext._rules.formula import Scalars


class Backend(Hashable, Protocol):
    @property
    def name(self) -> str:
        """As given to `implementation=`."""

    @property
    def platform(self) -> str | None:
        """Where it is tried without being asked for; None is everywhere."""

    def refusals(
        self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]
    ) -> list[str | None]:
        """For each, why it cannot serve it, or, unless `job` names it, why it had better not.

        Only the types of the arrays may be read.
        """

    def run(self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
        """The step on leaves that it has not refused."""


# In the order in which they are tried.
BACKENDS: tuple[Backend, ...] = (NATIVE, MOSAIC, XLA)

NAMES = tuple(backend.name for backend in BACKENDS)
DEFINITION = XLA.name  # It serves every leaf on every platform, and has derivatives.


class Choice(NamedTuple):
    backend: Backend
    reason: str


Record = dict[Summary, list[Choice]]
_record: ContextVar[Record | None] = ContextVar("record", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    """Collects the choices of the programs that are lowered inside it."""
    record: Record = {}
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


def is_recording() -> bool:
    return _record.get() is not None


def choose(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Choice]:
    """For each, the first backend that does not refuse. One asked for by name serves or raises."""
    choices = {
        i: Choice(XLA, "there is nothing to update")
        for i, leaf in enumerate(leaves)
        if 0 in (leaf.grad.shape if job.skips_rows(scalars, leaf) else leaf.shape)
    }
    objections: list[list[str]] = [[] for _ in leaves]
    usual = "the default on this device" if job.implementation is None else "asked for by name"
    for backend in _candidates(job, target):
        left = [i for i in range(len(leaves)) if i not in choices]
        refusals = backend.refusals(job, target, scalars, [leaves[i] for i in left])
        for i, refusal in zip(left, refusals, strict=True):
            if refusal is None:
                choices[i] = Choice(backend, "; ".join(objections[i]) or usual)
            elif job.implementation is None:
                objections[i].append(f"not {backend.name}, since {refusal}")
            else:
                raise ValueError(
                    f'implementation="{backend.name}" cannot update a leaf of shape '
                    f"{leaves[i].shape}: {refusal}. Pass implementation=None, or give that leaf "
                    "its own optimizer with optax.partition."
                )
    return [choices[i] for i in range(len(leaves))]


def _candidates(job: Job, target: Target) -> list[Backend]:
    if job.implementation is not None:
        return [backend for backend in BACKENDS if backend.name == job.implementation]
    return [backend for backend in BACKENDS if backend.platform in (None, target.platform)]


def run(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    """Tables whose place on automatic axes is known run as on explicit ones."""
    specs = [shards.placed(job, target, scalars, leaf) for leaf in leaves]
    known = [i for i, spec in enumerate(specs) if spec is not None]
    others = [i for i, spec in enumerate(specs) if spec is None]
    step = partial(_run, job, target)
    results = dict(zip(others, step(scalars, [leaves[i] for i in others]), strict=True))
    if known and target.placement:
        given = scalars, [leaves[i] for i in known]
        wanted = shards.everywhere(scalars), [specs[i] for i in known]
        results.update(zip(known, target.placement.explicitly(step, wanted, *given), strict=True))
    return [results[i] for i in range(len(leaves))]


def _run(job: Job, target: Target, scalars: Scalars, given: list[Leaf]) -> list[Result]:
    """Hands each backend all of its leaves at once."""
    leaves = [stacks.flattened(job, target, scalars, leaf) for leaf in given]
    choices = choose(job, target, scalars, leaves)
    record = _record.get()
    if record is not None:
        for leaf, choice in zip(given, choices, strict=True):
            record.setdefault(job.summary(leaf), []).append(choice)

    def run_on_backend(group: list[tuple[Leaf, Choice]]) -> list[Result]:
        backend = group[0][1].backend
        return backend.run(job, target, scalars, [leaf for leaf, _ in group])

    groups = alike(choice.backend for choice in choices)
    results = run_in_groups(run_on_backend, list(zip(leaves, choices, strict=True)), groups)
    return list(map(stacks.restored, results.values(), leaves, given))


def pool(target: Target, bags: Bags, dtype: DTypeLike, squared: bool = False) -> Array | None:
    """The sums of `bags`, or the sum of their squares. None leaves it to the user's operations."""
    if target.partitioned or target.exported:
        return None
    if target.platform == NATIVE.platform:
        return NATIVE.pool(bags, dtype, squared)
    return xla_pool.sums(bags, dtype)


def squared_norms(
    target: Target, bags: Sequence[Bags], dtypes: Sequence[DTypeLike]
) -> list[Array | None]:
    """For each, the sum of the squares of its sums. None leaves it to the user's operations."""
    if target.platform != MOSAIC.platform:
        return list(map(partial(pool, target, squared=True), bags, dtypes))
    norms = MOSAIC.squared_norms(target, bags)
    return [x if x is None else x.astype(dtype) for x, dtype in zip(norms, dtypes, strict=True)]
