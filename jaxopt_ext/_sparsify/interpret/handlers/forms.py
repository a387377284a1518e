"""Tracing a body once, before it is known in which form its results will be needed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._sparsify.interpret.members import Member
from jaxopt_ext._sparsify.interpret.rows import Parts, Rows, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope


class Forms(NamedTuple):
    """One result of a body. The forms that are not used are dead code."""

    dense: Any
    rows: Parts | None = None
    merged: Parts | None = None
    weighted: WeightedRows | None = None
    member: Member | None = None


class TracedBody(NamedTuple):
    scope: Scope
    sparse: list[Rows | None]  # For the layout and the size of each result. Its tracers are stale.
    members: list[Member | None]  # Likewise.
    call: Callable[..., list[Forms]]


def trace(
    inner: Scope,
    node: Node,
    body: Body,
    enter: Callable[..., Any] | None = None,
    *avals: Any,
    carried_along: Sequence[Member] = (),
) -> TracedBody:
    """`enter(*arrays)` gives the scope `inner` the body's inputs, from arrays of `avals`.

    The members that are `carried_along` follow the results, as they are stored by then.
    """
    sparse: list[Rows | None] = []
    members: list[Member | None] = []

    def run(*arrays: Any) -> Sequence[Forms]:
        if enter:
            enter(*arrays)
        values = inner.run(body)
        forms = [_forms(inner, node, *pair) for pair in zip(body.outputs, values, strict=True)]
        for member in map(inner.latest, carried_along):
            forms.append(Forms(inner.settled_member(member, node), member=member))
        sparse.extend(value if is_sparse(value) else None for value in values)
        members.extend(x.member for x in forms)
        return forms

    call = jaxprs.pruned(run, *avals)
    return TracedBody(inner, sparse, members, call)


def _forms(scope: Scope, node: Node, variable: Variable, value: Any) -> Forms:
    if isinstance(value, Member):
        return Forms(scope.settled(variable, node), member=value)
    dense = scope.dense(value, variable, node)
    if not is_sparse(value):
        return Forms(dense)
    weighted = value.as_weighted().typed_like(value.aval) if value.is_float else None
    return Forms(dense, value.parts, value.copy().merge().parts, weighted)
