"""The rule for `cond`. Its branches are traced again, and see outer values by closure."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxopt_ext._mesh import typed_like
from jaxopt_ext._rows import PADDING
from jaxopt_ext._sparsify.boundary import leaving, note_reads
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import (
    Rows,
    Value,
    Zero,
    is_sparse,
    isolated,
)


def cond(scope: Scope, index: Value, *args: Value) -> list[Value]:
    """A result stays rows if each branch gives rows or zeros."""
    branches = scope.eqn.params["branches"]
    if scope.eqn.params.get("branches_platforms"):
        return scope.bind([index, *args])
    found: list[list[Any]] = []

    def every_form(branch: Any) -> list[Any]:
        found.append(scope.nested().run(branch, [isolated(x) for x in args]))
        return [_forms(x) for x in found[-1]]

    traced = [jax.make_jaxpr(lambda b=b: every_form(b), return_shape=True)() for b in branches]
    columns = list(zip(*found, strict=True))
    sparse = [[x for x in column if is_sparse(x)] for column in columns]
    stays = [
        bool(rows) and all(is_sparse(x) or x.known == 0 for x in column)
        for rows, column in zip(sparse, columns, strict=True)
    ]
    exact = [all(x.zero == Zero.EXACT for x in rows) for rows in sparse]

    def agreed(jaxpr: Any, shapes: Any) -> list[Any]:
        forms = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)())
        return [
            _padded(form, sparse[i], exact[i]) if stays[i] else form["dense"]
            for i, form in enumerate(forms)
        ]

    outputs = lax.switch(scope.dense(index), [lambda t=t: agreed(*t) for t in traced])
    results: list[Value] = []
    for i, (output, column) in enumerate(zip(outputs, columns, strict=True)):
        if stays[i]:
            ids, values, fill = output
            zero = Zero.EXACT if exact[i] else Zero.OR_NAN
            merged = not exact[i] or all(x.merged for x in sparse[i])
            aval = scope.eqn.outvars[i].aval
            results.append(Rows(aval, ids, values, sparse[i][0].table, merged, zero, fill))
        else:
            results.append(leaving(scope, output, column))
    note_reads(scope, args, results)
    return results


def _forms(x: Value) -> dict[str, Any]:
    """Every form in which the other branches may need `x`. Those not used are dead code."""
    if not isinstance(x, Rows):
        return {"dense": x.array}
    merged = replace(x).merge()
    rows = {"rows": (x.ids, x.values), "merged": (merged.ids, merged.values), "fill": x.fill_row()}
    return {"dense": x.todense(), **rows}


def _padded(form: dict[str, Any], sparse: list[Rows], exact: bool) -> tuple[Array, Array, Any]:
    aval, size = sparse[0].aval, max(x.ids.shape[0] for x in sparse)
    blank = jnp.zeros((1, *aval.shape[1:]), aval.dtype)
    ids, values = form.get("rows" if exact else "merged", (jnp.zeros(0, jnp.int32), blank[:0]))
    spare = [(0, size - ids.size)]
    ids = jnp.pad(ids, spare, constant_values=PADDING)
    values = jnp.pad(values, spare + [(0, 0)] * (values.ndim - 1))
    fill = None if exact else form.get("fill", blank)
    return jax.tree.map(lambda x: typed_like(x, aval, rows=True), (ids, values, fill))
