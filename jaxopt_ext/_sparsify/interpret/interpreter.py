"""Walks a graph, and hands each operation to the handlers for its role."""

from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.sharding import mesh_of, typed_like
from jaxopt_ext._sparsify.interpret import weighting
from jaxopt_ext._sparsify.interpret.handlers import HANDLERS
from jaxopt_ext._sparsify.interpret.members import Member
from jaxopt_ext._sparsify.interpret.rows import Rows, Value
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.layout import Layout


def evaluate(scope: Scope, node: Node) -> None:
    # What the handlers trace is no longer part of a derivative, to a `sparsify` around this one.
    with node.site.restored(with_names=False):
        results = _by_handler(scope, node)
        operands = [scope.whole(x, node) for x in node.inputs] if results is None else []
    if results is None:
        with node.site.restored():
            results = node.bind(operands)
    for variable, value in zip(node.outputs, results, strict=True):
        if variable in scope.survey.empty:
            value = Rows.empty(variable.aval, Layout.of(variable.shape, [0]))
        table = scope.survey.gradients.get(variable)
        scope[variable] = (
            scope.dense(value, variable, node) if table and table.is_rejected else value
        )


def _by_handler(scope: Scope, node: Node) -> list[Value] | None:
    """`known` has checked every parameter, so a handler meets only what it was written for."""
    if node.bodies and not scope.concerns(node):
        return None
    for handler in HANDLERS.get(known(node).role, ()):
        results = handler(scope, node)
        if results is not None:
            return [_conformed(scope, node, *x) for x in zip(results, node.outputs, strict=True)]
    return None


def _conformed(scope: Scope, node: Node, value: Any, variable: Variable) -> Value:
    """With the type of `variable`, and with no more ids than rows."""
    aval = variable.aval
    if isinstance(value, Rows):
        found = value.weighted or weighting.carry(scope, node, value)
        if value.aval != aval or found is not value.weighted:
            value = replace(value, aval=aval).with_weighted(found)
        rows = value.capped()
        return rows if rows is value else rows.with_weighted(found)
    if isinstance(value, Member) or not isinstance(aval, jax.core.ShapedArray):
        return value
    if jax.typeof(value).weak_type != aval.weak_type:
        cast = lax.convert_element_type_p
        with jax.sharding.use_abstract_mesh(mesh_of(value)):  # It may be leaving `auto_axes`.
            value = cast.bind(value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)
    return typed_like(value, aval)
