"""The part of `explain` that tells which backend updates each table, and why."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxopt_ext._engine import backends
from jaxopt_ext._engine.leaf import Target
from jaxopt_ext._mesh import mesh_of
from jaxopt_ext._sparsify.findings import TableStep
from jaxopt_ext._sparsify.tracing import Traced


def lines(traced: Traced, steps: dict[str, TableStep]) -> Iterator[str]:
    if steps:
        yield "Implementations:"
    placements = _placements(traced)
    for table, step in steps.items():
        choice = backends.choose(step.job, _target(placements, step), step.scalars, step.leaf)
        yield f"  {table}: {choice.backend.name} ({choice.reason})"


def _placements(traced: Traced) -> list[Any]:
    """The shardings of the arguments, and those that were given to `jit`."""
    concrete = [x for x in jax.tree.leaves(traced.inputs) if not isinstance(x, jax.core.Tracer)]
    shardings = [getattr(x, "sharding", None) for x in concrete]
    for eqn in traced.jaxpr.eqns:
        shardings += [*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ())]
    return [x for x in shardings if isinstance(x, jax.sharding.Sharding)]


def _target(placements: list[Any], step: TableStep) -> Target:
    """What lowering will find."""
    mesh = mesh_of(step.leaf)
    if mesh.empty:
        partitioned = any(x.num_devices > 1 for x in placements)
    else:
        partitioned = any(n > 1 for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
    abstract = jax.sharding.AbstractMesh
    placed = [x for x in placements if not isinstance(getattr(x, "mesh", None), abstract)]
    device = next((device for x in placed for device in x.device_set), jax.devices()[0])
    is_nvidia = "cuda" in device.client.platform_version.lower()
    platform = "cpu" if device.platform == "cpu" else "cuda" if is_nvidia else "other"
    return Target(platform, partitioned, step.batched)
