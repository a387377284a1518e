"""Takes a lagging table through the operations that leave most of its rows alone."""

from dataclasses import replace

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._engine import lag
from jaxopt_ext._sparsify.analysis import aliases
from jaxopt_ext._sparsify.analysis.lag import changes_mesh, passes_on, writes_rows
from jaxopt_ext._sparsify.analysis.survey.lookups import index_operands
from jaxopt_ext._sparsify.interpret.rows import Results
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.layout import Layout


def pass_on(scope: Scope, node: Node) -> Results | None:
    """Applies an operation that changes no value, such as a sharding constraint, to a member."""
    member = scope.member(node.inputs[0])
    if member is None or not passes_on(node):
        return None
    if len(node.inputs) > 1 or changes_mesh(node):
        return [member]
    return [member.with_stored(*node.bind([member.stored]))]


def write_rows(scope: Scope, node: Node) -> Results | None:
    """Writes to rows of a member, after bringing those rows of all its siblings up to date."""
    array, *others = node.inputs
    member, describe = scope.member(array), known(node).picks
    if not (member and describe and writes_rows(node) and node.outputs[0] in scope.plan.kept):
        return None
    picks, table = describe(node), member.table
    rows = Layout.of(array.shape, range(row_axes(table.seen_at.shape)))
    if set(picks.indexed).isdisjoint(rows.axes):
        return None

    indices = index_operands(node)
    written = picks, [aliases.storage(x) for x in indices]
    if written != member.version.written_rows:  # Else a sibling's write has caught them up.
        starts = picks.starts(replicate([scope.array(x, node) for x in indices]))
        ids = scope.for_write(array, picks.ids(rows, *starts), node)
        table = lag.settled(table, member.history, ids)
    (new,) = node.bind([table.members[member.name], *(scope.whole(x, node) for x in others)])

    version = replace(member.version, branch=scope.branch, written_rows=written)
    result = replace(member, table=table.with_member(member.name, new), version=version)
    for sibling in result.siblings():
        if sibling.name != member.name:
            scope.successors[member.version, sibling.name] = sibling
    return [result]
