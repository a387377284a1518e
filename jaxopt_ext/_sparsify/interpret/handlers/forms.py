"""Tracing a body once, before it is known in which form its results will be needed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.graph import Body, Node
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._sparsify.interpret.rows import Parts, Rows, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope


class Forms(NamedTuple):
    """One result of a body. The forms that are not used are dead code."""

    dense: Any
    rows: Parts | None = None
    merged: Parts | None = None
    weighted: WeightedRows | None = None


class TracedBody(NamedTuple):
    scope: Scope
    sparse: list[Rows | None]  # For the layout and the size of each result. Its tracers are stale.
    call: Callable[..., list[Forms]]


def trace(
    scope: Scope, node: Node, body: Body, enter: Callable[..., Any] | None = None, *avals: Any
) -> TracedBody:
    """`enter(inner_scope, *arrays)` gives the body its inputs, from arrays of `avals`."""
    inner, sparse = scope.nested(), []

    def run(*arrays: Any) -> Sequence[Forms]:
        if enter:
            enter(inner, *arrays)
        forms = []
        for variable, value in zip(body.outputs, inner.run(body), strict=True):
            dense = inner.dense(value, variable, node)
            if is_sparse(value):
                merged = value.copy().merge().parts
                weighted = value.as_weighted().typed_like(value.aval) if value.is_float else None
                forms.append(Forms(dense, value.parts, merged, weighted))
            else:
                forms.append(Forms(dense))
            sparse.append(value if is_sparse(value) else None)
        return forms

    call = jaxprs.pruned(run, *avals)
    return TracedBody(inner, sparse, call)
