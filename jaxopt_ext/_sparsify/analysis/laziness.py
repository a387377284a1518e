"""Whether the transformation inside `jx.lazy` can do without the rows that are not listed."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._core.shapes import longest
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow, axes_of, reach
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, role
from jaxopt_ext._sparsify.primitives.axes import Coupling
from jaxopt_ext._sparsify.primitives.listed import Operands

_MAY_MIX = Role.REDUCTION, Role.PRODUCT, Role.ALONG, Role.CUT


def mixer_of_rows(survey: Survey, marker: Node) -> Node | None:
    """What combines the weights or the state of several rows. Their gradients are all at hand."""
    given, flow = Operands.of(marker), survey.flow
    tables, shape = survey.tables_of(given.gradient), given.gradient.shape
    if marker.params["listing"].row_step or not tables:
        return None
    looked_up = sorted(tables[0].axes) if tables[0].variable.shape == shape else range(len(shape))
    rows, inside = longest(shape, looked_up or [0]), _transformation(given)

    def onward(axis: Axis) -> Iterator[Axis]:
        return (edge.target for edge in flow.out_of(axis) if edge.node in inside)

    held = [x for x in (*given.old, given.param) if x and x.shape[: rows + 1] == shape[: rows + 1]]
    for axis in reach((Axis(x, rows) for x in held if shape[rows] != 1), onward):
        keepers = {edge.node for edge in flow.out_of(axis) if edge.kind == Coupling.FREE}
        for node in flow.users[axis.variable]:
            if node in inside and role(node) in _MAY_MIX and node not in keepers:
                return node
    return None


def _transformation(given: Operands) -> set[Node]:
    """The nodes between its operands and its results."""
    operands = {given.gradient, given.param, *given.old}

    def makers(variables: Sequence[Variable]) -> Iterator[Node]:
        nodes = (x.maker for x in variables if x.maker and x not in operands)
        return (node for node in nodes if not node.site.backward)

    results = [given.update, *given.new, *given.shared]
    outer = list(reach(makers(results), lambda node: makers(node.inputs)))
    return {*outer, *(inner for node in outer for body in node.bodies for inner in body.walk())}


def accumulates(flow: Flow, marker: Node) -> bool:
    """Whether state is emptied or kept on some steps only, which an unlisted row would miss."""
    given = Operands.of(marker)
    has_own_counts = marker.params["listing"].row_step is not None
    pairs = zip(given.new, given.old, strict=True)
    return not has_own_counts and any(_is_switched(flow, given.gradient, *pair) for pair in pairs)


def _is_switched(flow: Flow, gradient: Variable, new: Variable, old: Variable) -> bool:
    def updates_state(edge: Edge) -> bool:
        is_given = edge.target.variable in (old, gradient) or edge.node.site.differentiated
        return not is_given and role(edge.node) != Role.LISTED_ROWS

    edges = list(flow.upstream(axes_of(new), updates_state))
    carriers = reach([old], lambda x: (y.target.variable for y in edges if y.source.variable is x))
    nodes = [x.maker for x in carriers if x is not old and x.maker and not x.maker.bodies]
    scalars = filter(None, (facts.scalar_behind(x) for node in nodes for x in node.inputs))
    flags = (x for x in reach(scalars, _scalars_behind) if x.aval.dtype == jnp.bool_)
    return not all(map(_is_a_setting, flags))


def _scalars_behind(scalar: Variable) -> list[Variable]:
    node = scalar.maker
    if node is None or role(node) not in POINTWISE or node.note is Note.HYPERPARAMETER:
        return []
    return node.inputs[1:] if node.name == "select_n" else node.inputs  # A schedule may choose.


def _is_a_setting(scalar: Variable) -> bool:
    """Whether it follows from constants and our own hyperparameters, as FTRL's pause does."""
    node = scalar.maker
    if node is None:
        return facts.is_constant(scalar)
    if node.note is Note.HYPERPARAMETER:
        return True
    return role(node) in POINTWISE and all(map(_is_a_setting, node.inputs))
