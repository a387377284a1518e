"""The part of `explain` that tells which backend updates each table, and why."""

from collections.abc import Iterator, Mapping, Sequence

import jax
from jax.extend.core import jaxpr_as_fun

from jaxopt_ext._kernels import backends
from jaxopt_ext._kernels.leaf import Summary
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step
from jaxopt_ext._sparsify.report.extent import Extent
from jaxopt_ext._sparsify.tracing import Traced

_NOT_LOWERED = f"{backends.DEFINITION} (the step is differentiated, or its result is not used)"


def lines(
    traced: Traced, extent: Extent, stepped: Sequence[Table], without_kernel: Mapping[Table, str]
) -> list[str]:
    found = list(_of_steps(traced, extent, stepped))
    for table, reason in without_kernel.items():
        found.append(f"  {extent.names[table]}: {backends.DEFINITION} ({reason})")
    return ["Implementations:", *dict.fromkeys(found)] if found else []


def _of_steps(traced: Traced, extent: Extent, stepped: Sequence[Table]) -> Iterator[str]:
    steps = _steps(extent)
    if not steps:
        steps = {extent.names[table]: [] for table in stepped}
    # Backends are chosen at lowering, which cannot happen inside another trace.
    if not steps or any(isinstance(x, jax.core.Tracer) for x in traced.inputs):
        return
    with backends.recording() as record:
        jax.jit(jaxpr_as_fun(traced.jaxpr), keep_unused=True).lower(*traced.inputs)
    for table, own in steps.items():
        choices = [choice for step in own for choice in record.get(step, ())]
        verdicts = dict.fromkeys(f"{x.backend.name} ({x.reason})" for x in choices)
        yield f"  {table}: {', '.join(verdicts) or _NOT_LOWERED}"


def _steps(extent: Extent) -> dict[str, list[Summary]]:
    steps: dict[str, list[Summary]] = {}
    for node in extent.flow.nodes:
        job = node.params["call"].job if role(node) == Role.OPTIMIZER else None
        if job is None or not job.formula.rule.is_optimizer:
            continue
        for leaf in Step.of(node).leaves:
            arrays = [*job.tables(leaf), *leaf.slots.values(), leaf.stored_grad]
            name = next((extent.owners[x] for x in arrays if x in extent.owners), None)
            if name:
                steps.setdefault(name, []).append(job.summary(jax.tree.map(lambda x: x.aval, leaf)))
    return steps
