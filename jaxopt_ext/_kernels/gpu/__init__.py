"""The GPU backend, which runs a step in the kernels of `pallas_kernels`.

That package moves the data: it sums repeated ids without atomics, reads each row once, and writes
it in place. It knows nothing of optimizers. This one decides what is launched, in three steps:

1. This file refuses the leaves that the kernels cannot serve, or on which XLA is faster. It groups
   the others into launches, since a launch takes longer than the work on a small table. The leaves
   of a launch share one sort and all their code, so they may differ only in their number of rows.
2. `trials.py` checks a tiny step against XLA and compiles each launch once, unless the user has
   asked for the kernels by name. Leaves that fail go to XLA, and their program still runs.
3. `tasks.py` describes the leaves of a launch to the kernels, and gives them the formula.

With `implementation="mosaic"` on a CPU the same kernels run in an interpreter, as in most tests.
"""

import json
import math
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
from jax import Array

import pallas_kernels
from jaxopt_ext._core.jax_internals import JAX_VERSION
from jaxopt_ext._kernels import shards
from jaxopt_ext._kernels.gpu import tasks, trials
from jaxopt_ext._kernels.leaf import Bags, Job, Leaf, Result, group_by, run_in_groups
from jaxopt_ext._kernels.lowering import Card, Target
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Sum
from pallas_kernels.runs import MOST_KEYS

OLDEST_CARD = 8.0  # The compute capability of the A100.
MOST_CARDS = 8  # On a card with a higher number, Mosaic aborts the process.
SMALL_LEAF = 2**18  # Up to this many elements, a launch takes longer than the work in it.
LEAVES_PER_LAUNCH = 32  # Their addresses must fit in the 4 KiB of a kernel's parameters.
RESULTS_VARIABLE = "JAXOPT_EXT_GPU_RESULTS"  # Users may set it to a file from `make gpu-check`.


def refusals(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[str | None]:
    if job.implementation is not None:
        return [_why_unable(job, target, scalars, leaf) for leaf in leaves]
    if not job.formula.rule.has_update:
        return ["it only reads, which XLA does in one pass"] * len(leaves)
    return _refusals_by_default(tasks.step, job, target, scalars, leaves)


def run(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    step = partial(tasks.step, job, target.platform == "cpu")
    groups = _launches(job, scalars, leaves, among=range(len(leaves)))
    return list(run_in_groups(partial(shards.step, job, step, scalars), leaves, groups).values())


def squared_norms(target: Target, all_bags: Sequence[Bags]) -> list[Array | None]:
    """Returns the squared norm of each array of bags, or None where XLA has to compute it."""
    # Each array is described as a sparse gradient whose ids are the numbers of the bags. Its norm
    # gets a kernel by the same checks as a step that only sums that gradient's repeated ids.
    job, scalars = Job(Formula(Sum(), False), lazy=True, implementation=None), Scalars(None)

    def as_gradient(bags: Bags) -> Leaf:
        rows = replace(bags.rows, source=bags.rows.source.reshape(-1, bags.width))
        return Leaf(rows, None, {}, None, (bags.count, bags.width))

    def norms(leaves: list[Leaf]) -> list[Array | None]:
        filled = [i for i, leaf in enumerate(leaves) if 0 not in (*leaf.grad.shape, *leaf.shape)]
        tried = [leaves[i] for i in filled]
        refusals = _refusals_by_default(_norms_on_trial, job, target, scalars, tried)
        served = [i for i, refusal in zip(filled, refusals, strict=True) if refusal is None]
        launch = partial(shards.on_every_device, partial(tasks.squared_norms, False))
        found = run_in_groups(launch, leaves, _launches(job, scalars, leaves, among=served))
        return [found.get(i) for i in range(len(leaves))]

    leaves = list(map(as_gradient, all_bags))
    if target.placement:
        return target.placement.explicitly(norms, (shards.replicated_specs(leaves),), leaves)
    return norms(leaves)


def _norms_on_trial(
    job: Job, interpret: bool, scalars: Scalars, leaves: list[Leaf], _: list[shards.Shard]
) -> Array:
    return tasks.squared_norms(interpret, leaves)


def _refusals_by_default(
    launch: trials.Launch, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]
) -> list[str | None]:
    """Judges each leaf alone, and then tries those that pass in the launches that they form."""
    reasons = [
        _why_slower(job, target, scalars, leaf) or _why_unable(job, target, scalars, leaf)
        for leaf in leaves
    ]
    passed = [i for i, reason in enumerate(reasons) if reason is None]
    for group in _launches(job, scalars, leaves, among=passed):
        failure = trials.failure(launch, job, target, scalars, [leaves[i] for i in group])
        for i in group:
            reasons[i] = failure
    return reasons


def _why_unable(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    if target.platform == "other":
        return "kernels need an NVIDIA GPU, or a CPU for their interpreter"
    if target.platform == "cuda" and JAX_VERSION < (0, 11):
        return f"its kernels need jax 0.11 or later, and this is jax {jax.__version__}"
    if target.cards and (reason := _why_not_on(target.cards)):
        return reason
    if reason := shards.refusal(job, target, scalars, leaf):
        return reason
    plan = tasks.plan(job, scalars, leaf, shards.shard_shape(job, leaf))
    id_count = 0 if leaf.ids is None else leaf.ids.size
    return pallas_kernels.refusal(plan, id_count) or tasks.formula_refusal(job, scalars, leaf)


def _why_not_on(cards: Sequence[Card]) -> str | None:
    first, cure = cards[0], "Choose among them with CUDA_VISIBLE_DEVICES"
    # Mosaic compiles for only one kind of card in a process.
    if len(kinds := sorted({card.compute_capability for card in cards})) > 1:
        return f"its kernels need cards of one compute capability, but they have {kinds}. {cure}"
    if any((card.local_hardware_id or 0) >= MOST_CARDS for card in cards):
        return f"its kernels run only on the first {MOST_CARDS} cards of a process. {cure}"
    if float(first.compute_capability) < OLDEST_CARD:
        return (
            f"its kernels need compute capability {OLDEST_CARD}, and the "
            f"{first.device_kind} has {first.compute_capability}"
        )
    return None


def _why_slower(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    """Returns why XLA is the better default for a leaf, even if the kernels can serve it."""
    is_sum = isinstance(job.formula.rule, Sum)
    if is_sum and leaf.is_merged:
        return "there are no repeats to sum"
    if target.exported:
        return "jax.export refuses its calls"
    if job.returns_dense_update(scalars, leaf):
        return "a kernel would store the dense update, which XLA fuses into apply_updates"
    plan = tasks.plan(job, scalars, leaf, leaf.shape)
    if reason := pallas_kernels.drawback(plan):
        return reason
    ranking = _measured_ranking(target.card, "small" if _is_small(leaf) else plan.kind)
    if not ranking:
        return None
    if "mosaic" not in ranking:
        return "make gpu-check did not find it right on this card"
    # A sum keeps its kernel even if XLA is faster, because XLA's sums differ from run to run.
    if not is_sum and "xla" in ranking[: ranking.index("mosaic")]:
        return "xla was measured to be faster on this card"
    return None


def _measured_ranking(card: Card | None, work: str) -> list[str] | None:
    """Returns the backends, fastest first, if the user has timed them on this kind of card."""
    path = os.environ.get(RESULTS_VARIABLE)
    if not path or card is None:
        return None
    try:
        results = json.loads(Path(path).read_text())
        return results["ranking"].get(work) if results["device"] == card.device_kind else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{RESULTS_VARIABLE} is {path!r}, which is not a results file of `make gpu-check` "
            f"({error!r}). Correct it or unset it."
        ) from error


def _is_small(leaf: Leaf) -> bool:
    return leaf.ids is None and math.prod(leaf.shape) <= SMALL_LEAF


def _launches(
    job: Job, scalars: Scalars, leaves: list[Leaf], among: Iterable[int]
) -> Iterator[list[int]]:
    """Yields the indices of the leaves of each launch, for the indices `among`."""
    # A leaf with no key is grouped by its own index, and so stays alone.
    for alike in group_by(lambda i: _launch_key(job, scalars, leaves[i]) or i, among):
        group: list[int] = []
        # The leaves of a group share one sort, so each needs its own range of 32-bit sort keys.
        keys = 0  # The total length of those ranges.
        # Taking the leaves in order of shape puts the equal layers of a deep model together. Many
        # launches then have the same shapes, and share one compiled kernel.
        for i in sorted(alike, key=lambda i: leaves[i].shape):
            ids = leaves[i].ids
            own_keys = 0 if ids is None else max(leaves[i].shape[0], ids.size) + 1
            if group and (len(group) == LEAVES_PER_LAUNCH or keys + own_keys >= MOST_KEYS):
                yield group
                group, keys = [], 0
            group.append(i)
            keys += own_keys
        yield group


def _launch_key(job: Job, scalars: Scalars, leaf: Leaf) -> Hashable:
    """Returns what the leaves of a launch must have in common, or None if `leaf` runs alone."""
    shape = shards.shard_shape(job, leaf)
    plan = tasks.plan(job, scalars, leaf, shape)
    if not (plan.kind == "rows" or _is_small(leaf)) or 0 in plan.group_axes:
        return None
    arrays, structure = jax.tree.flatten((leaf.stored_grad, leaf.param, leaf.slots, leaf.salt))
    return (
        plan._replace(shape=plan.shape[1:]),
        # Stochastic rounding hashes each element's index in the unsharded leaf. A launch computes
        # that index with the row shape of its first leaf, so the others must have the same. Leaves
        # that `tasks.plan` flattens need no row shape.
        leaf.shape[1:] if len(plan.shape) > 1 else None,
        plan.kind == "rows" and shape[0] != leaf.shape[0],
        leaf.is_merged,
        # If the ids are already distinct, rows are multiplied by their weights before the launch.
        # The kernel then gets them in the dtype of the weights, which may be wider than their own.
        leaf.is_merged and leaf.is_weighted,
        structure,
        tuple(x.dtype for x in arrays),
    )
