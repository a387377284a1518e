"""Moves `param + update` into a `cond` of which one branch gives an update of zeros.

`jx.multi_steps` and `optax.apply_if_finite` skip steps in that way. The branch that skips then
stores nothing, and the other may write the parameter in one pass.
"""

from dataclasses import replace

from jaxopt_ext._core.graph import Body, Node, Variable, Wire
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.passes import editing
from jaxopt_ext._sparsify.passes.applications import Application, Uses
from jaxopt_ext._sparsify.passes.guards import guard_p
from jaxopt_ext._sparsify.primitives import Role, role


def apply_inside(body: Body) -> None:
    for node in list(body.nodes):
        if role(node) == Role.BRANCHES and not node.site.differentiated:
            _take_in(body, node)
        for inner in node.bodies:
            apply_inside(inner)


def _take_in(body: Body, cond: Node) -> None:
    uses, outputs, absorbed = Uses(body), list(cond.outputs), set[Node]()
    params: list[Variable] = []
    is_read_later = False
    for position, update in enumerate(cond.outputs):
        skips = [facts.is_zero(branch.outputs[position]) for branch in cond.bodies]
        found = uses.application(update) if any(skips) and not all(skips) else None
        if not found or not update.shape or not uses.is_stored_before(found.param, cond):
            continue
        if not absorbed.isdisjoint(found.nodes):
            continue
        nodes = sorted(found.nodes, key=uses.positions.__getitem__)
        for branch, is_skipped in zip(cond.bodies, skips, strict=True):
            if is_skipped:
                branch.outputs[position] = found.param
            else:
                _append(branch, position, update, found, nodes)
        outputs[position] = found.new
        params.append(found.param)
        absorbed |= found.nodes
        is_read_later |= bool(uses.later_readers(found, cond))
    if not params:
        return
    # Its parameters hold the old branches, so it must never be bound again.
    exits = [wire for branch in cond.bodies for wire in map(Wire, branch.outputs, outputs)]
    inputs = [*cond.inputs, *(x for x in params if x not in cond.inputs)]
    guard = replace(cond, primitive=guard_p, params={}, inputs=inputs, outputs=outputs, exits=exits)
    body.nodes = [guard if node is cond else node for node in body.nodes if node not in absorbed]
    if is_read_later:
        editing.postpone(body, guard)


def _append(
    branch: Body, position: int, update: Variable, found: Application, nodes: list[Node]
) -> None:
    """Copies of `nodes`, which apply the update that the branch gives at `position`."""
    own = {update: branch.outputs[position]}
    for node in nodes:
        inputs = [own.get(x, x) for x in node.inputs]
        own |= {x: Variable(x.aval) for x in node.outputs}
        branch.nodes.append(replace(node, inputs=inputs, outputs=[own[x] for x in node.outputs]))
    branch.outputs[position] = own[found.new]
