"""A report of what a sparsified function costs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxopt_ext._sparsify import implementations
from jaxopt_ext._sparsify.findings import Findings, has_users_line, is_library, users_line
from jaxopt_ext._sparsify.row_wise import IDENTITIES
from jaxopt_ext._sparsify.tracing import Traced, call_with_state
from jaxopt_ext._sparsify.transform import explaining, sparsify, without_dead_code
from jaxopt_ext._sparsify.values import ONLY_AFTER_NAN

# These touch only a few rows of their first operand, in place.
_INDEXED = ("gather", "scatter", "scatter-add", "dynamic_slice", "dynamic_update_slice")


@dataclass(eq=False)
class _Collector:
    findings: list[Findings] = field(default_factory=list)


class _Stop(Exception):
    """Ends the call once it is traced, before anything runs or is mutated."""


def explain(fn: Callable[..., Any]) -> Callable[..., str]:
    """`explain(fn)(*args)` reports what `fn` costs under `sparsify`, without running it.

    The report has each table, sparse or dense and why; the implementation that updates it, and
    why; every table-sized operation that is left, with its line; and the tables that are not
    donated. Pass the jitted step, so that it can see the donation.
    """

    def report(*args: Any, **kwargs: Any) -> str:
        def stop(traced: Traced) -> Any:
            raise _Stop(traced)

        collector = _Collector()
        try:
            with explaining(collector):
                call_with_state(stop, sparsify(fn), args, kwargs, rows_look_dense=False)
        except _Stop as stopped:
            (traced,) = stopped.args
        return "\n".join(_lines(traced, collector.findings))

    return report


def _lines(traced: Traced, findings: list[Findings]) -> Iterator[str]:
    causes = {name: cause for f in findings for name, cause in f.dense.items()}
    shapes = {name: shape for f in findings for name, shape in f.shapes.items()}
    trained = set(causes).union(*(f.sparse for f in findings))
    # The gradient that `jx.chain` is given is that of a table which is listed already.
    looked_up = {shapes.get(name) for name in trained if not name.startswith("grads")}
    trained -= {
        name
        for name in shapes
        if name.startswith("grads") and shapes[name] in looked_up and name not in causes
    }
    tables = {name: shape for name, shape in shapes.items() if name in trained or not trained}
    if not tables:
        yield "No table is looked up."
        return
    yield "Tables:"
    for name, shape in tables.items():
        verdict = "sparse" if trained else "no gradient"
        yield f"  {name} {list(shape)}: {causes.get(name, verdict)}"
    yield from implementations.lines(traced, findings, tables)

    def is_big(var: Any) -> bool:
        shape = getattr(var.aval, "shape", ())
        size = math.prod(shape)
        return any(n[0] in shape[:2] and size >= math.prod(n) for n in tables.values())

    jaxpr = without_dead_code(traced.jaxpr).jaxpr
    by_line: dict[str, dict[str, None]] = {}
    for operation, line in _table_sized(jaxpr, is_big, None, False):
        by_line.setdefault(line, {})[operation] = None
    yield "Table-sized operations:" + ("" if by_line else " none")
    yield from (f"  {', '.join(operations)} at {line}" for line, operations in by_line.items())
    yield from _donation(traced, is_big)


def _table_sized(
    jaxpr: Any, is_big: Callable[[Any], bool], caller: JaxprEqn | None, in_library: bool
) -> Iterator[tuple[str, str]]:
    for eqn in jaxpr.eqns:
        name, variables = eqn.primitive.name, [*eqn.invars, *eqn.outvars]
        located = caller if in_library or not has_users_line(eqn) else eqn
        bodies = [] if name in _INDEXED else list(jaxprs_in_params(eqn.params))
        if ONLY_AFTER_NAN in str(eqn.source_info.name_stack) or name in IDENTITIES:
            continue
        if name in _INDEXED:
            variables = eqn.invars[1:]
        elif name == "optimizer_step":
            call = eqn.params["call"]
            scalars, leaves = call.tree.unflatten(eqn.invars)
            whole = [leaf for leaf in leaves if not call.job.skips_rows(scalars, leaf)]
            variables = jax.tree.leaves(whole)
        for body in bodies:
            frozen = in_library or (
                name == "jit" and is_library(body.debug_info.func_filename or "")
            )
            yield from _table_sized(body, is_big, located, frozen)
        if not bodies and any(map(is_big, variables)):
            yield name, users_line(located)


def _donation(traced: Traced, is_big: Callable[[Any], bool]) -> Iterator[str]:
    jaxpr = traced.jaxpr.jaxpr
    eqns = [eqn for eqn in jaxpr.eqns if any(map(is_big, eqn.outvars))]
    donated = [
        var
        for eqn in eqns
        for var, flag in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if flag
    ]
    results = {var.aval.shape for eqn in eqns for var in eqn.outvars if var in jaxpr.outvars}
    missing = [
        name
        for name, var in zip(traced.names, jaxpr.invars, strict=True)
        if is_big(var) and var.aval.shape in results and not any(var is x for x in donated)
    ]
    if not missing:
        yield "Donation: complete"
        return
    yield "Not donated, and so copied on every call (pass donate_argnums to jax.jit):"
    yield from (f"  {name}" for name in missing)
