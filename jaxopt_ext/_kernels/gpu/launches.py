"""Which leaves share a launch. They share all its code, so they must be alike but for length."""

import math
from collections.abc import Hashable, Iterable, Iterator

import jax

from jaxopt_ext._kernels import shards
from jaxopt_ext._kernels.gpu import tasks
from jaxopt_ext._kernels.leaf import Job, Leaf
from jaxopt_ext._rules.formula import Scalars
from pallas_kernels.runs import MOST_KEYS

SMALL_LEAF = 2**18  # Elements up to which a launch takes longer than the work in it.
LEAVES_PER_LAUNCH = 32  # Their addresses must fit in the 4 KiB of a kernel's parameters.


def groups(job: Job, scalars: Scalars, leaves: list[Leaf], among: Iterable[int]) -> list[list[int]]:
    """The positions of the leaves of each launch, `among` those given."""
    kinds: dict[Hashable, list[int]] = {}
    for i in among:
        kinds.setdefault(_kind(job, scalars, leaves[i]) or i, []).append(i)
    return [group for alike in kinds.values() for group in _filled(alike, leaves)]


def is_small(leaf: Leaf) -> bool:
    return leaf.ids is None and math.prod(leaf.shape) <= SMALL_LEAF


def _kind(job: Job, scalars: Scalars, leaf: Leaf) -> Hashable:
    """What the leaves of a launch have in common; None for one that runs alone."""
    shape = shards.shard_shape(job, leaf)
    plan = tasks.plan(job, scalars, leaf, shape)
    if not (plan.kind == "rows" or is_small(leaf)) or 0 in plan.group_axes:
        return None
    arrays, structure = jax.tree.flatten((leaf.stored_grad, leaf.param, leaf.slots, leaf.salt))
    return (
        plan._replace(shape=plan.shape[1:]),
        leaf.shape[1:] if len(plan.shape) > 1 else None,  # Noise is drawn by place in the whole.
        plan.kind == "rows" and shape[0] != leaf.shape[0],
        leaf.is_merged,
        leaf.is_merged and leaf.is_weighted,  # It is expanded, in a wider dtype.
        structure,
        tuple(x.dtype for x in arrays),
    )


def _filled(alike: list[int], leaves: list[Leaf]) -> Iterator[list[int]]:
    """As many in each group as a launch, and its one sort, have room for."""
    group: list[int] = []
    keys = 0
    # Sorted, so that a deep model's groups come out alike, and are compiled once.
    for i in sorted(alike, key=lambda i: leaves[i].shape):
        ids = leaves[i].ids
        own_keys = 0 if ids is None else max(leaves[i].shape[0], ids.size) + 1
        if group and (len(group) == LEAVES_PER_LAUNCH or keys + own_keys >= MOST_KEYS):
            yield group
            group, keys = [], 0
        group.append(i)
        keys += own_keys
    yield group
