"""The part of `explain` that lists the operations whose cost grows with a table."""

from collections import defaultdict
from collections.abc import Iterator

import jax

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, known, role
from jaxopt_ext._sparsify.primitives.steps import Step, applies
from jaxopt_ext._sparsify.report.extent import Extent


def lines(extent: Extent) -> Iterator[str]:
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
    """Each operation that always runs, with the arrays that it reads or writes whole."""
    writers: dict[Variable, Node] = {}
    for node in body.nodes:
        if any(x.note is Note.RARE_BRANCH for inner in node.bodies for x in inner.nodes):
            continue
        for inner in node.bodies:
            yield from _costs(inner, extent)
            yield from _copies(inner.outputs, writers)
        if not (node.bodies or _adds_zeros(node, extent) or _is_looked_up_fill(node, extent)):
            name = "a read of every row" if node.site.operation == "position" else node.name
            yield node, name, _touched_whole(node)
        writers |= dict.fromkeys(map(facts.storage, _written_in_place(node)), node)
    yield from _copies(body.outputs, writers)


def _copies(
    results: list[Variable], writers: dict[Variable, Node]
) -> Iterator[tuple[Node, str, list[Variable]]]:
    """A table that is updated, and then still needed as it was."""
    for table in map(facts.storage, results):
        if table in writers:
            yield writers[table], "copy", [table]


def _written_in_place(node: Node) -> list[Variable]:
    if role(node) != Role.OPTIMIZER:
        return node.inputs[:1] if role(node) == Role.SCATTER else []
    leaves = [leaf for leaf in Step.of(node).leaves if leaf.ids is not None]
    params = [leaf.param for leaf in leaves] if applies(node) else []
    return params + [slot for leaf in leaves for slot in leaf.slots.values()]


def _adds_zeros(node: Node, extent: Extent) -> bool:
    """Or makes them for that, as for a frozen leaf. XLA drops both."""
    makes_zeros = len(node.outputs) == 1 and facts.is_zero(node.outputs[0])
    users = extent.flow.users[node.outputs[0]] if makes_zeros else [node]
    return bool(users) and all(x.name == "add" and any(map(facts.is_zero, x.inputs)) for x in users)


def _is_looked_up_fill(node: Node, extent: Extent) -> bool:
    """Whether it makes an array of one number, of which only rows are read. XLA stores none."""
    if not _makes_fill(node) or node.outputs[0] in extent.flow.program.outputs:
        return False
    users = extent.flow.users[node.outputs[0]]
    if node.note is Note.BOOKKEEPING:  # A real call is given it.
        return True
    return all(role(user) == Role.GATHER or _is_looked_up_fill(user, extent) for user in users)


def _makes_fill(node: Node | None, depth: int = 4) -> bool:
    if not (node and depth and (node.name == "broadcast_in_dim" or role(node) in POINTWISE)):
        return False
    return all(not x.shape or _makes_fill(x.maker, depth - 1) for x in node.inputs)


def _touched_whole(node: Node) -> list[Variable]:
    if facts.is_free(node) or node.name == "optimization_barrier":
        return []
    if role(node) == Role.OPTIMIZER:
        job, step = node.params["call"].job, Step.of(node)
        return jax.tree.leaves([x for x in step.leaves if not job.skips_rows(step.scalars, x)])
    if role(node) in (Role.SCATTER, Role.JOIN) and known(node).picks:  # It writes in place.
        return node.inputs[1:]
    if role(node) in (Role.GATHER, Role.CUT):
        return [*node.inputs[1:], *node.outputs]
    return [*node.inputs, *node.outputs]
