"""Chooses a backend for each leaf, and runs it. docs/backends.md tabulates the choices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from jaxopt_ext._kernels import cpu, gpu, shards, xla
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Summary, group_by
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._rules.formula import Scalars


class Backend(NamedTuple):
    name: str  # The value of `implementation=` that asks for it.
    platform: str | None  # Where it is tried by default. None stands for everywhere.
    # Returns for each leaf why the backend will not run it, or None if it will. Unless the job asks
    # for it by name, it also refuses leaves on which it would be slow. It may read only the shapes,
    # dtypes and shardings of the arrays.
    refusals: Callable[[Job, Target, Scalars, list[Leaf]], list[str | None]]
    # Takes the step on leaves that it has not refused.
    run: Callable[[Job, Target, Scalars, list[Leaf]], list[Result]]


XLA = Backend("xla", None, xla.refusals, xla.run)
BACKENDS = (  # They are tried in this order.
    Backend("native", "cpu", cpu.refusals, cpu.run),
    Backend("mosaic", "cuda", gpu.refusals, gpu.run),
    XLA,
)
NAMES = tuple(backend.name for backend in BACKENDS)
DEFINITION = XLA.name  # It serves every leaf on every platform, and has derivatives.


class Choice(NamedTuple):
    backend: Backend
    reason: str


@dataclass(eq=False)  # It is hashed by identity, so that it can be a primitive's parameter.
class Record:
    """Collects the backends that are chosen while a program is lowered."""

    choices: dict[Summary, list[Choice]] = field(default_factory=dict)


def choose(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Choice]:
    """Gives each leaf the first backend that accepts it. Raises if one that was named refuses."""
    choices = {
        i: Choice(XLA, "there is nothing to update")
        for i, leaf in enumerate(leaves)
        if 0 in (leaf.grad.shape if job.skips_rows(scalars, leaf) else leaf.shape)
    }
    objections: list[list[str]] = [[] for _ in leaves]
    usual = "the default on this device" if job.implementation is None else job.why_named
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


def run(
    job: Job, target: Target, record: Record | None, scalars: Scalars, leaves: list[Leaf]
) -> list[Result]:
    """Takes the step.

    Kernels need to know how a table is sharded, which automatic mesh axes hide. So the tables for
    which `target.placement` has a guess are stepped apart, with those axes made explicit.
    """
    specs = [shards.guessed_specs(job, target, scalars, leaf) for leaf in leaves]
    known = [i for i, spec in enumerate(specs) if spec is not None]
    others = [i for i, spec in enumerate(specs) if spec is None]
    step = partial(_run, job, target, record)
    results = dict(zip(others, step(scalars, [leaves[i] for i in others]), strict=True))
    if known and target.placement:
        given = scalars, [leaves[i] for i in known]
        wanted = shards.replicated_specs(scalars), [specs[i] for i in known]
        results.update(zip(known, target.placement.explicitly(step, wanted, *given), strict=True))
    return [results[i] for i in range(len(leaves))]


def _run(
    job: Job, target: Target, record: Record | None, scalars: Scalars, leaves: list[Leaf]
) -> list[Result]:
    """Hands each backend all of its leaves at once, so that they can share calls."""
    choices = choose(job, target, scalars, leaves)
    if record is not None:
        for leaf, choice in zip(leaves, choices, strict=True):
            record.choices.setdefault(job.summary(leaf), []).append(choice)
    results: dict[int, Result] = {}
    for group in group_by(lambda i: choices[i].backend, range(len(leaves))):
        found = choices[group[0]].backend.run(job, target, scalars, [leaves[i] for i in group])
        results.update(zip(group, found, strict=True))
    return [results[i] for i in range(len(leaves))]
