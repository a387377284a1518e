"""The kernels of `pallas_kernels`, on an NVIDIA GPU or in the interpreter on a CPU."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxopt_ext._engine.backends import shards
from jaxopt_ext._engine.backends.pallas import cards, sorting, tasks, trials
from jaxopt_ext._engine.bags import Bags
from jaxopt_ext._engine.formula import Formula, Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result, Target
from jaxopt_ext._engine.rule import Sum
from jaxopt_ext._mesh import mesh_of
from jaxopt_ext._pooled import Pooled
from pallas_kernels.runs import MOST_KEYS

SMALL_LEAF = 2**18  # Elements up to which a launch takes longer than the work in it.
LEAVES_PER_LAUNCH = 16  # Compile time grows faster than their number.


@dataclass(frozen=True)
class Pallas:
    name: str
    jax_versions: str
    oldest_card: int  # By compute capability.
    shares_launches: bool  # Among small leaves, which it does not pad, and among tables.
    reads_pooled: bool
    platform: str = "cuda"

    def refusal(self, job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
        if job.implementation is not None:
            return self._obstacle(job, target, scalars, leaf)
        checks = self._drawback, self._obstacle, self._failure
        return next(filter(None, (check(job, target, scalars, leaf) for check in checks)), None)

    def run(self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
        kernel = tasks.Kernel(self.name, target.platform == "cpu", self.reads_pooled)
        results: dict[int, Result] = {}
        for group in self._launches(job, scalars, leaves):
            outputs = _launch(job, kernel, scalars, [leaves[i] for i in group])
            results.update(zip(group, outputs, strict=True))
        return [results[i] for i in range(len(leaves))]

    def squared_norm(self, target: Target, bags: Bags, dtype: DTypeLike) -> Array | None:
        """Of the sums of `bags`, which name their owners. None if this cannot take it."""
        rows = Pooled(bags.table.reshape(-1, bags.width), bags.ids, bags.weights)
        leaf = Leaf(rows, bags.owners, None, {}, None, (bags.count, bags.width))
        # It runs where merging the same rows would.
        job, scalars = Job(Formula(Sum(), False), lazy=True, implementation=None), Scalars(None)

        def on_every_device(leaf: Leaf) -> Array | None:
            if self.refusal(job, target, scalars, leaf):
                return None
            if self._failure(job, target, scalars, leaf, self._norm):
                return None
            norm = partial(self._norm, job, target, scalars)
            return shards.on_every_device(norm, [leaf]).astype(dtype)

        if target.placement:
            return target.placement.explicitly(on_every_device, (shards.everywhere(leaf),), leaf)
        return on_every_device(leaf)

    def _norm(self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> Array:
        """With the arguments of `run`, so that it can be tried alike."""
        (leaf,) = leaves
        given = sorting.Given(
            leaf.grad,
            leaf.ids,
            num_rows=leaf.shape[0],
            is_merged=False,
            keeps_size=False,
            shares_a_sort=False,
        )
        ((grad, runs, _),) = sorting.gradients([given])
        kernels: Any = pallas_kernels.backend(self.name)
        return kernels.squared_norm(grad, runs, target.platform == "cpu")

    def _failure(
        self, job: Job, target: Target, scalars: Scalars, leaf: Leaf, run: trials.Run | None = None
    ) -> str | None:
        """What only the card itself can tell."""
        device = cards.real_device(leaf)
        if not isinstance(device, jax.Device):
            return None
        if failure := trials.failure_of_tiny_step(self, device):
            return failure
        shape = shards.shard_shape(job, leaf)
        return trials.failure_to_compile(run or self.run, device, job, scalars, leaf, shape)

    def _obstacle(self, job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
        kernels = pallas_kernels.backend(self.name)
        if kernels is None:
            return (
                f"jax {jax.__version__} does not have what that backend needs "
                f"(install 'jax{self.jax_versions}')"
            )
        if target.platform == "other":
            return "kernels need an NVIDIA GPU, or a CPU for their interpreter"
        if target.platform == "cuda":
            card = cards.card_of(leaf)
            if card.capability < self.oldest_card:
                return (
                    f"it needs compute capability {self.oldest_card}, which the {card.kind} lacks"
                )
            with jax.sharding.use_abstract_mesh(mesh_of(leaf)):
                if not kernels.knows_card():
                    return f"jax {jax.__version__} does not know the {card.kind}"
        if reason := shards.refusal(job, target, leaf):
            return reason
        return kernels.refusal(tasks.plan(job, scalars, leaf, shards.shard_shape(job, leaf)))

    def _drawback(self, job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
        """Why it is not the default for a leaf that it may be able to serve."""
        is_sum = isinstance(job.formula.rule, Sum)
        if is_sum and leaf.merged:
            return "there are no repeats to sum"
        if target.exported:
            return "jax.export refuses its calls"
        if not job.formula.applies and not job.skips_rows(scalars, leaf):
            return "a kernel would store the dense update, which XLA fuses into apply_updates"
        if not self.shares_launches and math.prod(leaf.shape) <= SMALL_LEAF:
            return "it may have to pad so small a leaf, which copies it"
        plan = tasks.plan(job, scalars, leaf, leaf.shape)
        kernels = pallas_kernels.backend(self.name)
        if kernels and (reason := kernels.drawback(plan)):
            return reason
        order = cards.measured_order(cards.card_of(leaf), "small" if _is_small(leaf) else plan.kind)
        if not order:
            return None
        if self.name not in order:
            return "it has no measurement on this card"
        if is_sum:  # XLA's sums differ from run to run, however fast they are.
            return None
        for name in order[: order.index(self.name)]:
            rival = {TRITON.name: TRITON, MOSAIC.name: MOSAIC}.get(name)
            if rival is None or rival.refusal(job, target, scalars, leaf) is None:
                return f"{name} was measured to be faster on this card"
        return None

    def _launches(self, job: Job, scalars: Scalars, leaves: list[Leaf]) -> list[list[int]]:
        """The leaves in the groups that run together."""
        groups: list[list[int]] = []
        kinds: dict[Hashable, list[int]] = {}
        for i, leaf in enumerate(leaves):
            kind = _kind_that_shares(job, scalars, leaf) if self.shares_launches else None
            if kind is None:
                groups.append([i])
            else:
                kinds.setdefault(kind, []).append(i)
        for alike in kinds.values():
            # Sorted, so that a deep model's groups come out alike, and are compiled once.
            alike.sort(key=lambda i: (leaves[i].shape, leaves[i].grad.dtype.name))
            starts = range(0, len(alike), LEAVES_PER_LAUNCH)
            groups += [alike[start : start + LEAVES_PER_LAUNCH] for start in starts]
        return groups


TRITON = Pallas("triton", "<0.12.2", oldest_card=8, shares_launches=True, reads_pooled=True)
MOSAIC = Pallas("mosaic", ">=0.11", oldest_card=9, shares_launches=False, reads_pooled=False)


def _is_small(leaf: Leaf) -> bool:
    return leaf.ids is None and math.prod(leaf.shape) <= SMALL_LEAF


def _kind_that_shares(job: Job, scalars: Scalars, leaf: Leaf) -> Hashable:
    """What the leaves of a launch have in common; None for one that runs alone."""
    if _is_small(leaf):
        return "small"
    if not job.skips_rows(scalars, leaf):
        return None
    has_room = max(leaf.shape[0], leaf.grad.shape[0]) < MOST_KEYS // (2 * LEAVES_PER_LAUNCH)
    return (leaf.shape[1:], leaf.grad.dtype) if has_room else None


@partial(jax.jit, static_argnums=(0, 1))
def _launch(job: Job, kernel: tasks.Kernel, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    return shards.step(job, partial(tasks.step, job, kernel), scalars, leaves)
