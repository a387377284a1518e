"""The kernels of `pallas_kernels`, on an NVIDIA GPU or in their interpreter on a CPU."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
from jax import Array

import pallas_kernels
from jaxopt_ext._core.jax_internals import JAX_VERSION
from jaxopt_ext._kernels import shards
from jaxopt_ext._kernels.bags import Bags
from jaxopt_ext._kernels.gpu import launches, measurements, tasks, trials
from jaxopt_ext._kernels.groups import run_in_groups
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Target
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Sum

OLDEST_CARD = 8.0  # By compute capability: the A100.


class Mosaic:
    name = "mosaic"
    platform = "cuda"

    def refusals(
        self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]
    ) -> list[str | None]:
        if job.implementation is not None:
            return [_obstacle(job, target, scalars, leaf) for leaf in leaves]
        return _refusals_by_default(tasks.step, job, target, scalars, leaves)

    def run(self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
        step = partial(tasks.step, job, target.platform == "cpu")
        groups = launches.groups(job, scalars, leaves, among=range(len(leaves)))
        launch = partial(shards.step, job, step, scalars)
        return list(run_in_groups(launch, leaves, groups).values())

    def squared_norms(self, target: Target, bags: Sequence[Bags]) -> list[Array | None]:
        """Of the sums of each. None where this cannot take it."""
        leaves = [_as_gradient(x) for x in bags]
        norms = partial(_squared_norms, target)
        if target.placement:
            return target.placement.explicitly(norms, (shards.everywhere(leaves),), leaves)
        return norms(leaves)


MOSAIC = Mosaic()


def _as_gradient(bags: Bags) -> Leaf:
    rows = replace(bags.rows, source=bags.rows.source.reshape(-1, bags.width))
    return Leaf(rows, None, {}, None, (bags.count, bags.width))


def _squared_norms(target: Target, leaves: list[Leaf]) -> list[Array | None]:
    # They run where merging the same rows would.
    job, scalars = Job(Formula(Sum(), False), lazy=True, implementation=None), Scalars(None)
    filled = [i for i, leaf in enumerate(leaves) if 0 not in (*leaf.grad.shape, *leaf.shape)]
    refusals = _refusals_by_default(
        _norms_on_trial, job, target, scalars, [leaves[i] for i in filled]
    )
    served = [i for i, refusal in zip(filled, refusals, strict=True) if refusal is None]
    launch = partial(shards.on_every_device, partial(tasks.squared_norms, False))
    norms = run_in_groups(launch, leaves, launches.groups(job, scalars, leaves, among=served))
    return [norms.get(i) for i in range(len(leaves))]


def _norms_on_trial(
    job: Job, interpret: bool, scalars: Scalars, leaves: list[Leaf], _: list[shards.Shard]
) -> Array:
    return tasks.squared_norms(interpret, leaves)


def _refusals_by_default(
    launch: trials.Launch, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]
) -> list[str | None]:
    """Leaves that pass alone are then tried in the groups in which they would run."""
    reasons = [
        _drawback(job, target, scalars, leaf) or _obstacle(job, target, scalars, leaf)
        for leaf in leaves
    ]
    passed = [i for i, reason in enumerate(reasons) if reason is None]
    for group in launches.groups(job, scalars, leaves, among=passed):
        failure = trials.failure(launch, job, target, scalars, [leaves[i] for i in group])
        for i in group:
            reasons[i] = failure
    return reasons


def _obstacle(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    """Why it cannot serve `leaf`."""
    if target.platform == "other":
        return "kernels need an NVIDIA GPU, or a CPU for their interpreter"
    if target.platform == "cuda" and JAX_VERSION < (0, 11):
        return f"its kernels need jax 0.11 or later, and this is jax {jax.__version__}"
    if target.card is not None and float(target.card.compute_capability) < OLDEST_CARD:
        return (
            f"its kernels need compute capability {OLDEST_CARD}, and the "
            f"{target.card.device_kind} has {target.card.compute_capability}"
        )
    reason = shards.refusal(job, target, scalars, leaf)
    if reason:
        return reason
    plan = tasks.plan(job, scalars, leaf, shards.shard_shape(job, leaf))
    id_count = 0 if leaf.ids is None else leaf.ids.size
    return pallas_kernels.refusal(plan, id_count) or tasks.formula_refusal(job, scalars, leaf)


def _drawback(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    """Why it is not the default for a leaf that it may be able to serve."""
    is_sum = isinstance(job.formula.rule, Sum)
    if is_sum and leaf.is_merged:
        return "there are no repeats to sum"
    if target.exported:
        return "jax.export refuses its calls"
    if not job.formula.applies and not job.skips_rows(scalars, leaf):
        return "a kernel would store the dense update, which XLA fuses into apply_updates"
    plan = tasks.plan(job, scalars, leaf, leaf.shape)
    reason = pallas_kernels.drawback(plan)
    if reason:
        return reason
    order = measurements.order(target.card, "small" if launches.is_small(leaf) else plan.kind)
    if not order:
        return None
    if Mosaic.name not in order:
        return "make gpu-check did not find it right on this card"
    # XLA's sums differ from run to run, however fast they are.
    if not is_sum and "xla" in order[: order.index(Mosaic.name)]:
        return "xla was measured to be faster on this card"
    return None
