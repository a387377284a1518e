"""Turns the update of a table under `jx.lazy` or `jx.per_row` into a step with a traced rule.

What no rule can hold stays a marker, whose handler computes the listed rows in XLA.
"""

import jax
import jax.numpy as jnp

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._sparsify.analysis import laziness
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.passes import editing
from jaxopt_ext._sparsify.passes.row_rules.translation import NoRule, Translation
from jaxopt_ext._sparsify.primitives.listed import Operands, on_listed_rows_p, per_row_p
from jaxopt_ext._sparsify.primitives.steps import new_step


def has_markers(program: Body) -> bool:
    return any(node.primitive is on_listed_rows_p for node in program.walk())


def make_steps(program: Body, survey: Survey) -> dict[Node, str]:
    """Returns the markers of tables that are left, each with the reason."""
    markers = [
        (body, node)
        for body in editing.bodies(program)
        for node in body.nodes
        if node.primitive is on_listed_rows_p and survey.tables_of(node.inputs[0])
    ]
    objections = {node: _objection(survey, node) for _, node in markers}
    left = {}
    for body, marker in markers:
        computed = marker.inputs[1:]
        reason = objections[marker] or _replace_by_step(body, marker)
        if reason:
            left[marker] = reason
            _leave_to_row_step(marker)
        _remove_if_unused(body, computed)
    return left


def _objection(survey: Survey, marker: Node) -> str | None:
    if marker.site.differentiated:
        return "it is differentiated"
    listing = marker.params["listing"]
    if listing.is_schedule_free or listing.hides_rows or laziness.accumulates(survey.flow, marker):
        return "it cannot skip rows"
    return "it mixes rows" if laziness.mixer_of_rows(survey, marker) else None


def _replace_by_step(body: Body, marker: Node) -> str | None:
    """Or else says why not."""
    given, (update, *new) = Operands.of(marker), marker.outputs
    try:
        rule, scalars, param = Translation(body, given).run()
    except NoRule as reason:
        return str(reason)
    gradient, formula = given.gradient, Formula(rule, applies=False)
    param_dtype = param.aval.dtype if param else None
    if formula.output_dtype(gradient.aval.dtype, param_dtype) != update.aval.dtype:
        gradient = editing.insert(
            body, marker, lambda x: jnp.astype(x, update.aval.dtype), gradient
        )
    old = dict(zip(rule.slots, given.old, strict=True))
    leaf = Leaf(gradient, param, old, None, gradient.shape)  # type: ignore[arg-type]
    result = Result(update, None, dict(zip(rule.slots, new, strict=True)))
    job = Job(formula, lazy=True, implementation=None)
    step = new_step(marker.site, job, Scalars(tuple(scalars)), [(leaf, result)])
    body.nodes[body.nodes.index(marker)] = step
    return None


def _leave_to_row_step(marker: Node) -> None:
    """If it has one, the operations on whole arrays are not needed, whatever they are."""
    if marker.params["listing"].row_step and not marker.site.differentiated:
        given = Operands.of(marker)
        marker.primitive = per_row_p
        marker.inputs = jax.tree.leaves(given._replace(update=given.gradient, new=given.old))


def _remove_if_unused(body: Body, results: list[Variable]) -> None:
    """With all that they alone need, or it would be taken for work on the table."""
    candidates = editing.upstream(results)
    used, kept = set(body.outputs), []
    for node in reversed(body.nodes):
        is_plain = not (node.has_effects or node.site.differentiated)
        if not (is_plain and node in candidates and used.isdisjoint(node.outputs)):
            used.update(editing.operands(node))
            kept.append(node)
    body.nodes = kept[::-1]
