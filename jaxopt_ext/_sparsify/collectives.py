"""Rules across devices, where a sum of rows is a gather of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jaxopt_ext._mesh import typed_like
from jaxopt_ext._row_aware import ROW_AWARE
from jaxopt_ext._sparsify.boundary import entering, leaving
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import Dense, Rows, Value, Zero, is_sparse, sum_of_parts, whole


def psum(scope: Scope, *args: Any) -> list[Value] | None:
    eqn, (x, *others) = scope.eqn, args
    axes = eqn.params["axes"]
    plain = not eqn.params.get("axis_index_groups") and not any(isinstance(a, int) for a in axes)
    if others or not plain or not is_sparse(x):
        return None
    to = "invarying" if eqn.primitive.name == "psum_invariant" else "varying"
    gather = lambda part: lax.all_gather(typed_like(part, x.aval, rows=True), axes, to=to)
    parts = jax.tree.map(gather, (x.ids, x.values, x.fill))
    return [sum_of_parts(eqn.outvars[0].aval, x.table, *parts)]


def row_aware(scope: Scope, args: Sequence[Any]) -> list[Value]:
    eqn = scope.eqn
    if not any(map(is_sparse, args)):
        return scope.bind(args)
    leaves = [x.to_row_sparse() if is_sparse(x) else scope.dense(x) for x in args]
    unsure = [i for i, x in enumerate(args) if is_sparse(x) and x.fill is not None]
    fills = [typed_like(args[i].fill.sum(), args[i].aval, rows=True) for i in unsure]
    outputs = ROW_AWARE[eqn.params["name"]](*leaves, *fills)
    results: list[Any] = [
        Rows.of(out, var.aval, x.table) if is_sparse(x) else Dense(out)
        for x, out, var in zip(args, outputs, eqn.outvars, strict=False)
    ]
    for i, fill in zip(unsure, outputs[len(args) :], strict=True):
        x, fill = results[i].merge(), fill.astype(results[i].aval.dtype)
        results[i] = replace(x, values=x.values + fill, zero=Zero.OR_NAN, fill=x.fill_row() + fill)
    return results


def shard_map(scope: Scope, *args: Any) -> list[Value]:
    """Rows pass in and out where they are the same on every device."""
    params = scope.eqn.params
    body = params["jaxpr"]
    found: list[Any] = []

    def packed(x: Any, spec: Any) -> Any:
        if is_sparse(x) and not any(spec):
            return x.ids, x.values, x.fill
        return whole(x)

    def unpacked(parts: Any, like: Rows, aval: Any) -> Rows:
        return replace(like, aval=aval, ids=parts[0], values=parts[1], fill=parts[2])

    def run(*inputs: Any) -> tuple[Any, ...]:
        inside = [
            unpacked(x, outer, var.aval)
            if isinstance(x, tuple)
            else replace(entering(x, outer), cause=scope.blame(outer))
            for x, outer, var in zip(inputs, args, body.invars, strict=True)
        ]
        found[:] = scope.nested().run(body, inside)
        return tuple(map(packed, found, params["out_specs"]))

    outputs = jax.shard_map(
        run,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*map(packed, args, params["in_specs"]))
    return [
        unpacked(out, x, var.aval) if isinstance(out, tuple) else leaving(scope, out, [x])
        for out, x, var in zip(outputs, found, scope.eqn.outvars, strict=True)
    ]
