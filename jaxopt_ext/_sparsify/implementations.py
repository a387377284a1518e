"""The part of `explain` that tells which backend updates each table, and why."""

from collections.abc import Collection, Iterator

import jax
from jax.extend.core import jaxpr_as_fun

from jaxopt_ext._engine import backends
from jaxopt_ext._sparsify.findings import Findings
from jaxopt_ext._sparsify.tracing import Traced

_NOT_LOWERED = f"{backends.DEFINITION} (the step is differentiated, or its result is not used)"


def lines(traced: Traced, findings: list[Findings], tables: Collection[str]) -> Iterator[str]:
    # The outermost rewrite ends last. It has seen every step, under the user's own names.
    steps = next((f.steps for f in reversed(findings) if f.steps), {})
    steps = {
        name: own
        for name, own in steps.items()
        if name in tables or any(step.has_ids for step in own)
    }
    # Backends are chosen at lowering, which cannot happen inside another trace.
    if not steps or any(isinstance(x, jax.core.Tracer) for x in traced.inputs):
        return
    with backends.recording() as record:
        jax.jit(jaxpr_as_fun(traced.jaxpr), keep_unused=True).lower(*traced.inputs)
    yield "Implementations:"
    for table, own in steps.items():
        choices = [choice for step in own for choice in record.get(step, ())]
        verdicts = dict.fromkeys(f"{x.backend.name} ({x.reason})" for x in choices)
        yield f"  {table}: {', '.join(verdicts) or _NOT_LOWERED}"
