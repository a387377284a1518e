"""Turns `tx.update` and the sum that applies it into the step that writes the parameter itself."""

from dataclasses import replace

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._kernels.leaf import Leaf
from jaxopt_ext._sparsify.passes import editing
from jaxopt_ext._sparsify.passes.applications import Uses
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step, step_on


def fuse(body: Body) -> None:
    """Fuses each update that is only added to its parameter."""
    uses, absorbed, nodes, too_early = Uses(body), set[Node](), [], []
    for node in body.nodes:
        for inner in node.bodies:
            fuse(inner)
        call = node.params["call"] if role(node) == Role.OPTIMIZER else None
        if call is None or call.job.formula.applies or call.batched:
            nodes.append(node)
            continue
        scalars, leaves, results = Step.of(node)
        applying, updating, is_read_later = [], [], False
        for leaf, result in zip(leaves, results, strict=True):
            found = uses.application(result.out) if result.ids is None else None
            if found and _may_write(found.param, leaf, node, uses):
                absorbed |= found.nodes
                is_read_later |= bool(uses.later_readers(found, node))
                applying.append((replace(leaf, param=found.param), result._replace(out=found.new)))
            else:
                updating.append((leaf, result))
        fused = replace(call.job, formula=replace(call.job.formula, applies=True))
        nodes += step_on(node, call.job, scalars, updating)
        nodes += step_on(node, fused, scalars, applying)
        too_early += nodes[-1:] if is_read_later else []
    body.nodes = [node for node in nodes if node not in absorbed]
    for node in too_early:
        editing.postpone(body, node)


def _may_write(param: Variable, leaf: Leaf, step: Node, uses: Uses) -> bool:
    """An optimizer that was given no parameter does not read it, so any stored array will do."""
    if leaf.param is None:
        return uses.is_stored_before(param, step)
    return leaf.param is param
