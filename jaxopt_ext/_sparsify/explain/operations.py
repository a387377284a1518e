"""The sections of `explain` on the backend of each table, and on table-sized operations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxopt_ext._core.graph import Body, Node, Variable, reachable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._kernels import backends, primitive
from jaxopt_ext._kernels.leaf import Summary
from jaxopt_ext._sparsify.analysis import aliases, ranges
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.explain.extent import Extent
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, Trait, has, known, role
from jaxopt_ext._sparsify.primitives.steps import Step, applies
from jaxopt_ext._sparsify.tracing import Traced

_NOT_LOWERED = f"{backends.DEFINITION} (the step is differentiated, or its result is not used)"


def implementations(
    traced: Traced, extent: Extent, stepped: Sequence[Table], without_kernel: Mapping[Table, str]
) -> list[str]:
    """Returns the lines that say which backend updates each table, and why."""
    found = list(_chosen_backends(traced, extent, stepped))
    for table, reason in without_kernel.items():
        found.append(f"  {extent.names[table]}: {backends.DEFINITION} ({reason})")
    return ["Implementations:", *dict.fromkeys(found)] if found else []


def _chosen_backends(traced: Traced, extent: Extent, stepped: Sequence[Table]) -> Iterator[str]:
    steps = _steps(extent)
    if not steps:
        steps = {extent.names[table]: [] for table in stepped}
    # Backends are chosen at lowering, which cannot happen inside another trace.
    if not steps or any(isinstance(x, jax.core.Tracer) for x in traced.inputs):
        return
    record = backends.Record()
    recording = jaxpr_as_fun(primitive.as_audited(traced.jaxpr, record))
    jax.jit(recording, keep_unused=True).lower(*traced.inputs)
    for table, own in steps.items():
        choices = [choice for step in own for choice in record.choices.get(step, ())]
        verdicts = dict.fromkeys(f"{x.backend.name} ({x.reason})" for x in choices)
        yield f"  {table}: {', '.join(verdicts) or _NOT_LOWERED}"


def _steps(extent: Extent) -> dict[str, list[Summary]]:
    """Returns the optimizer steps of each table, as the keys under which backends are recorded."""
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


def table_sized(extent: Extent) -> Iterator[str]:
    """Yields the lines that list the operations whose cost grows with a table."""
    operations: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for node, name, variables in _costs(extent.flow.program, extent):
        for variable in variables:
            leaf = extent.owners.get(variable)
            if leaf is not None and leaf not in extent.short:
                place = leaf, node.site.line
                operations[place][name] = None
                sizes[place] = max(sizes[place], variable.size * variable.aval.dtype.itemsize)
    yield "Table-sized operations:" + ("" if operations else " none")
    for (leaf, line), names in operations.items():
        yield f"  {leaf}, {sizes[leaf, line]:,} bytes: {', '.join(names)} at {line}"


def _costs(body: Body, extent: Extent) -> Iterator[tuple[Node, str, list[Variable]]]:
    """Yields each operation of an ordinary step, with the arrays that it reads or writes whole."""
    writers: dict[Variable, Node] = {}
    for node in body.nodes:
        if any(x.note is Note.RARE_BRANCH for inner in node.bodies for x in inner.nodes):
            continue
        for inner in node.bodies:
            yield from _costs(inner, extent)
            yield from _copies(inner.outputs, writers)
        if not (node.bodies or _adds_zeros(node, extent) or _is_gathered_constant(node, extent)):
            name = "a read of every row" if node.site.operation == "position" else node.name
            yield node, name, _touched_whole(node)
        writers |= dict.fromkeys(map(aliases.storage, _written_in_place(node)), node)
    yield from _copies(body.outputs, writers)


def _copies(
    results: list[Variable], writers: dict[Variable, Node]
) -> Iterator[tuple[Node, str, list[Variable]]]:
    """Yields a copy for each table that is updated in place, but is also returned unchanged."""
    for table in map(aliases.storage, results):
        if table in writers:
            yield writers[table], "copy", [table]


def _written_in_place(node: Node) -> list[Variable]:
    if role(node) != Role.OPTIMIZER:
        return node.inputs[:1] if role(node) == Role.SCATTER else []
    leaves = [leaf for leaf in Step.of(node).leaves if leaf.ids is not None]
    params = [leaf.param for leaf in leaves] if applies(node) else []
    return params + [slot for leaf in leaves for slot in leaf.slots.values()]


def _adds_zeros(node: Node, extent: Extent) -> bool:
    """Whether it adds zeros, as for a frozen leaf, or makes zeros only for that. XLA drops both."""
    makes_zeros = len(node.outputs) == 1 and ranges.is_zero(node.outputs[0])
    users = extent.flow.program.users(node.outputs[0]) if makes_zeros else [node]
    return bool(users) and all(
        x.primitive is lax.add_p and any(map(ranges.is_zero, x.inputs)) for x in users
    )


def _is_gathered_constant(node: Node, extent: Extent) -> bool:
    """Whether it makes a constant array that is only gathered from, which XLA never stores."""
    program = extent.flow.program

    def users(node: Node) -> list[Node]:
        # `explain` makes up the bookkeeping, which a real call gets as an operand.
        ends_here = node.note is Note.BOOKKEEPING or not _makes_constant(node)
        found = [] if ends_here else program.users(node.outputs[0])
        return [user for user in found if role(user) != Role.GATHER]

    unstored = reachable([node], users)
    return all(_makes_constant(x) and x.outputs[0] not in program.outputs for x in unstored)


def _makes_constant(node: Node | None) -> bool:
    """Whether `node` makes its result from scalars alone, by broadcasts and elementwise steps."""

    def arrays_used_by(node: Node | None) -> list[Node | None]:
        return [x.maker for x in node.inputs if x.shape] if node else []

    makers = reachable([node], arrays_used_by)
    return all(has(x, Trait.BROADCAST) or role(x) in POINTWISE for x in makers)


def _touched_whole(node: Node) -> list[Variable]:
    if aliases.is_free(node) or node.primitive is lax.optimization_barrier_p:
        return []
    if role(node) == Role.OPTIMIZER:
        job, step = node.params["call"].job, Step.of(node)
        return jax.tree.leaves([x for x in step.leaves if not job.skips_rows(step.scalars, x)])
    if role(node) in (Role.SCATTER, Role.JOIN) and known(node).picks:  # It writes in place.
        return node.inputs[1:]
    if role(node) in (Role.GATHER, Role.CUT):
        return [*node.inputs[1:], *node.outputs]
    return [*node.inputs, *node.outputs]
