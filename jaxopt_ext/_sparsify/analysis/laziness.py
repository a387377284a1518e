"""Judges whether the transformation inside `jx.lazy` can do without the rows that are not listed.

The *listed* rows are those that the gradient has ids for, and a *marker* is the node that `jx.lazy`
leaves on the transformation's results (`primitives/listed.py`). Two kinds of transformation need
the other rows too, and are found from their operations:

- One that *mixes rows*, as LAMB does with the norm of the table. The listed rows still get their
  results, but each step reads the whole table. Mixing gradients is fine, since the listed rows hold
  all of the gradient.
- One that *accumulates*, as `optax.MultiSteps` does. It applies and empties its state in some steps
  only, and a row that such a step does not list would miss that. It takes the dense step.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxopt_ext._core.graph import Node, Variable, reachable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._core.shapes import longest
from jaxopt_ext._sparsify.analysis import aliases, ranges
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow, axes_of
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, role
from jaxopt_ext._sparsify.primitives.axes import Coupling
from jaxopt_ext._sparsify.primitives.listed import Operands

_MAY_MIX = Role.REDUCTION, Role.PRODUCT, Role.ALONG, Role.CUT


class Verdict(NamedTuple):
    """Why a marker does not become a kernel. With only a `reason`, XLA computes the listed rows."""

    reason: str  # For `jx.explain`.
    # The name of an `Obstacle`, if the transformation has to take its dense step.
    obstacle: Literal["SCHEDULE_FREE", "HIDDEN_ROWS", "ACCUMULATOR"] | None = None
    mixer: Node | None = None  # An operation that combines the weights or state of several rows.


def judge(survey: Survey, marker: Node) -> Verdict | None:
    """Returns None if nothing speaks against translating the marker into a rule."""
    listing, mixer = marker.params["listing"], _mixer_of_rows(survey, marker)
    if listing.is_schedule_free:
        return Verdict("it cannot skip rows", "SCHEDULE_FREE", mixer)
    if listing.hides_rows:
        return Verdict("it cannot skip rows", "HIDDEN_ROWS", mixer)
    # Under `jx.per_row` each row counts its own steps, and so misses none.
    if not listing.row_step and _accumulates(survey.flow, Operands.of(marker)):
        return Verdict("it cannot skip rows", "ACCUMULATOR", mixer)
    if marker.site.differentiated or role(marker) == Role.LISTED_MASK:
        return Verdict("it is differentiated", mixer=mixer)
    return Verdict("it mixes rows", mixer=mixer) if mixer else None


def _mixer_of_rows(survey: Survey, marker: Node) -> Node | None:
    """Follows the row axis of the weights and the state, and returns an operation that ends it."""
    given, flow = Operands.of(marker), survey.flow
    tables, shape = survey.tables_of(given.gradient), given.gradient.shape
    if marker.params["listing"].row_step or not tables:
        return None
    looked_up = sorted(tables[0].axes) if tables[0].variable.shape == shape else range(len(shape))
    row_axis = longest(shape, looked_up or [0])
    if shape[row_axis] == 1:
        return None
    inside, leading = _nodes_of_transformation(given), shape[: row_axis + 1]

    def onward(axis: Axis) -> Iterator[Axis]:
        return (edge.target for edge in flow.out_of(axis) if edge.node in inside)

    arrays = [x for x in (*given.old, given.param) if x and x.shape[: row_axis + 1] == leading]
    for axis in reachable((Axis(x, row_axis) for x in arrays), onward):
        keep_rows_apart = {edge.node for edge in flow.out_of(axis) if edge.kind == Coupling.FREE}
        for node in flow.program.users(axis.variable):
            if node in inside and role(node) in _MAY_MIX and node not in keep_rows_apart:
                return node
    return None


def _nodes_of_transformation(given: Operands) -> set[Node]:
    """Returns the nodes between the gradient, the parameter and the old state, and the results."""
    operands = {given.gradient, given.param, *given.old}

    def makers(variables: Iterable[Variable]) -> Iterator[Node]:
        nodes = (x.maker for x in variables if x.maker and x not in operands)
        return (node for node in nodes if not node.site.backward)

    results = [given.update, *given.new, *given.shared]
    outer = list(reachable(makers(results), lambda node: makers(node.inputs)))
    return {*outer, *(inner for node in outer for body in node.bodies for inner in body.walk())}


def _accumulates(flow: Flow, given: Operands) -> bool:
    """Tells whether a slot's new value depends on a scalar flag that changes between steps."""
    for old, new in zip(given.old, given.new, strict=True):
        operands = (x for node in _nodes_between(flow, given, old, new) for x in node.inputs)
        scalars = filter(None, map(aliases.scalar_behind, operands))
        flags = (x for x in reachable(scalars, _scalar_operands) if x.aval.dtype == jnp.bool_)
        if not all(map(_is_a_setting, flags)):
            return True
    return False


def _nodes_between(flow: Flow, given: Operands, old: Variable, new: Variable) -> list[Node]:
    """Returns the operations by which the old value of a slot reaches the new one."""

    def is_inside(edge: Edge) -> bool:
        is_operand = edge.target.variable in (old, given.gradient) or edge.node.site.differentiated
        return not is_operand and role(edge.node) != Role.LISTED_ROWS

    edges = list(flow.upstream(axes_of(new), is_inside))

    def results_of(variable: Variable) -> Iterator[Variable]:
        return (edge.target.variable for edge in edges if edge.source.variable is variable)

    between = (x.maker for x in reachable([old], results_of) if x is not old)
    return [node for node in between if node and not node.bodies]


def _scalar_operands(scalar: Variable) -> list[Variable]:
    node = scalar.maker
    if node is None or role(node) not in POINTWISE or node.note is Note.HYPERPARAMETER:
        return []
    # The flag of a piecewise schedule only chooses a rate, and so is not followed.
    return node.inputs[1:] if node.primitive is lax.select_n_p else node.inputs


def _is_a_setting(flag: Variable) -> bool:
    """Tells whether it depends only on constants and our hyperparameters, as `rate == 0` does."""
    node = flag.maker
    if node is None:
        return ranges.is_constant(flag)
    if node.note is Note.HYPERPARAMETER:
        return True
    return role(node) in POINTWISE and all(map(_is_a_setting, node.inputs))
