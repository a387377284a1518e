"""Making sure that all workers are about to exchange the same buffers. If not, MPI would hang."""

import hashlib
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from jaxopt_ext._aggregate.link import Link
from jaxopt_ext._row_sparse import is_row_sparse

_CURE = (
    "Every worker must pass the same structure, shapes, dtypes and options; only the number of "
    "ids in a RowSparse may differ. A worker with no samples passes any values and num_samples=0."
)


class Description(NamedTuple):
    """What workers must agree on, in words and in order, and a digest that travels in its place."""

    facts: dict[str, str]
    digest: bytes


def describe(leaves: dict[str, Any], **options: Any) -> Description:
    facts = {name: str(value) for name, value in options.items()}
    for name, leaf in leaves.items():
        kind = "a RowSparse of " if is_row_sparse(leaf) else ""
        facts[name] = f"{kind}{leaf.dtype}{list(leaf.shape)}"
    return Description(facts, hashlib.blake2b(repr(facts).encode(), digest_size=16).digest())


def agree(link: Link, own: Description | Exception) -> None:
    """Returns on all workers or raises on all. One whose input was refused passes that error."""
    digest = bytes(16) if isinstance(own, Exception) else own.digest
    digests = link.roll_call(np.frombuffer(digest, np.uint8))
    if isinstance(own, Exception):
        link.comm.allgather(f"{type(own).__name__}: {own}")
        raise own
    if (digests != digests[0]).any():
        raise ValueError(_disagreement(link.comm.allgather(own.facts)))


def _disagreement(reports: list[Any]) -> str:
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            return f"Worker {rank} could not take part in the exchange. {report}"
    first = reports[0]
    rank, other = next((i, x) for i, x in enumerate(reports) if [*x.items()] != [*first.items()])
    for name in first | other:
        here, there = first.get(name, "absent"), other.get(name, "absent")
        if here != there:
            return f"{name} is {here} on worker 0, but {there} on worker {rank}. {_CURE}"
    here, there = next((a, b) for a, b in zip_longest(first, other) if a != b)
    return f"{here} on worker 0 stands in the place of {there} on worker {rank}. {_CURE}"
