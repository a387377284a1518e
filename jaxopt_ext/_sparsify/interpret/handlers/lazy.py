"""Rules for the markers of `jx.lazy`."""

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.flow import Edge, axes_of, reach
from jaxopt_ext._sparsify.interpret import recipes
from jaxopt_ext._sparsify.interpret.findings import Obstacle
from jaxopt_ext._sparsify.interpret.flat import Flat
from jaxopt_ext._sparsify.interpret.rows import Rows, Value, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, role
from jaxopt_ext._sparsify.primitives.layout import Refinement


def on_listed_rows(scope: Scope, node: Node) -> list[Value] | None:
    """Computes only the listed rows of the update and of the new state."""
    gradient = _gradient(scope, node)
    if gradient is None:
        return None
    scope.findings.received.add((node, node.inputs[0]))
    layout, ids, flat = gradient.layout, gradient.merge().ids, Flat(gradient.layout.leading)

    def read(variable: Variable) -> Array:
        return recipes.read(recipes.Request(scope, variable, layout, ids, node))

    pairs = list(zip(*_state(node), strict=True))
    # The old rows first, so that no later sum with the old state is written to it.
    before = {old: read(old) for new, old in pairs if scope.written.get(new) is not old}
    update = read(node.inputs[1])
    after = {new: read(new) for new, old in pairs if scope.written.get(new) is not old}
    results: list[Value] = [Rows.of(node.outputs[0].aval, layout, ids, update, gradient.order)]
    cuts = Refinement(layout, flat.layout)
    for new, old in pairs:
        if new not in after:  # Rows have been added to it in place, as by Adagrad.
            results.append(scope[new])
            continue
        table = flat.flattened(jnp.asarray(scope.whole(old, node)))
        targets = cuts.ids(scope.after_reads(old, ids))
        first_row = cuts.cut(before[old])[:1]  # Needed if all is padding, which reads row 0.
        written = indexing.put_in_bounds(table, targets, cuts.cut(after[new]), first_row)
        results.append(flat.restored(written))
    return results


def is_listed(scope: Scope, node: Node) -> list[Value]:
    (result,) = node.outputs
    gradient = _gradient(scope, node)
    if gradient is None:
        return [jnp.ones(result.shape, bool)]
    flags = jnp.ones(gradient.merge().values.shape, bool)
    return [Rows.of(result.aval, gradient.layout, gradient.ids, flags, gradient.order)]


def _state(node: Node) -> tuple[list[Variable], list[Variable]]:
    state = node.inputs[2:]
    return state[: len(state) // 2], state[len(state) // 2 :]


def _gradient(scope: Scope, node: Node) -> Rows | None:
    gradient = node.inputs[0]
    rows = scope[gradient]
    if not is_sparse(rows):
        return None
    if Flat.of(rows) is None:
        scope.findings.obstacles[node, gradient] = Obstacle.NOT_FLAT
    elif any(_is_switched(scope, *pair) for pair in zip(*_state(node), strict=True)):
        scope.findings.obstacles[node, gradient] = Obstacle.ACCUMULATOR
    else:
        return rows
    return None


def _is_switched(scope: Scope, new: Variable, old: Variable) -> bool:
    """Whether it is emptied or kept on some steps only. An unlisted row would miss those."""

    def updates_state(edge: Edge) -> bool:
        made = edge.target.variable
        is_given = made is old or made in scope.findings.sparse or edge.node.site.differentiated
        return not is_given and role(edge.node) != Role.LISTED_ROWS

    edges = list(scope.survey.flow.upstream(axes_of(new), updates_state))
    carriers = reach([old], lambda x: (y.target.variable for y in edges if y.source.variable is x))
    nodes = [x.maker for x in carriers if x is not old and x.maker and not x.maker.bodies]
    scalars = filter(None, (facts.scalar_behind(x) for node in nodes for x in node.inputs))
    return any(x.aval.dtype == jnp.bool_ for x in reach(scalars, _scalars_behind))


def _scalars_behind(scalar: Variable) -> list[Variable]:
    node = scalar.maker
    if node is None or role(node) not in POINTWISE:
        return []
    return node.inputs[1:] if node.name == "select_n" else node.inputs  # A schedule may choose.
