"""Rules across devices, where a sum of rows is a gather of them."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.row_aware import row_aware_function
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._sparsify.interpret import fills
from jaxopt_ext._sparsify.interpret.handlers import groups, shards
from jaxopt_ext._sparsify.interpret.rows import Parts, Rows, Value, is_sparse, totals
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


def psum(scope: Scope, node: Node) -> list[Value] | None:
    rows = scope[node.inputs[0]]
    if len(node.inputs) > 1 or not (is_sparse(rows) and rows.is_float):
        return None
    axes, aval = node.params["axes"], node.outputs[0].aval
    if not exceeds(lax.axis_size(axes) * rows.size, rows.layout.count):
        to = "invarying" if node.name == "psum_invariant" else "varying"
        stack = jax.tree.map(lambda x: lax.all_gather(x, axes, to=to), rows.parts)
        return [fills.sum_of_stack(rows, aval, stack)]
    sums, listed = totals([rows])
    sums = fills.spread(sums, replace(rows, layout=Layout(sums.shape, (0,))))
    own = sums, listed.astype(jnp.int32), rows.fill
    sums, listings, fill = (node.bind([typed_like(x, rows.aval, rows=True)])[0] for x in own)
    total = Rows.from_totals(aval, rows.layout, sums, listings > 0)
    return [replace(total, fill=fill, zero=rows.zero)]


def row_aware(scope: Scope, node: Node) -> list[Value] | None:
    """Calls the function again, with a `RowSparse` for each gradient."""
    given = [scope[x] for x in node.inputs]
    if not any(map(is_sparse, given)):
        return None
    pairs = zip(given, node.inputs, strict=True)
    leaves = [x.to_row_sparse() if is_sparse(x) else scope.whole(v, node) for x, v in pairs]
    unsure = [i for i, x in enumerate(given) if is_sparse(x) and x.zero != Zero.EXACT]
    nan_flags = [fills.nan_unless_zero(given[i].parts.fill).sum() for i in unsure]
    function = row_aware_function(node.params)
    assert function
    outputs = function(*leaves, *nan_flags)
    results: list[Any] = [
        Rows.from_row_sparse(variable.aval, x.layout, out) if is_sparse(x) else out
        for x, out, variable in zip(given, outputs, node.outputs, strict=False)
    ]
    for i, fill in zip(unsure, outputs[len(given) :], strict=True):
        x, fill = results[i].merge(), fill.astype(results[i].aval.dtype)
        results[i] = replace(x, values=x.values + fill, fill=x.fill + fill, zero=Zero.EXPECTED)
    return results


def shard_map(scope: Scope, node: Node) -> list[Value]:
    """Rows pass in and out where they are the same on every device, and out of a split table."""
    params, (body,), inner = node.params, node.bodies, scope.nested()
    lagging = groups.Mapped(scope, node)

    def packed(scope: Scope, variable: Variable, spec: PartitionSpec) -> Any:
        rows = scope[variable] if scope.holds_rows([variable]) else None
        return (
            rows.parts
            if rows and is_sparse(rows) and not any(spec)
            else scope.settled(variable, node)
        )

    def unpacked(x: Any, scope: Scope, source: Variable, variable: Variable) -> Value:
        if isinstance(x, shards.LocalRows):
            return shards.arrived(x, variable.aval)
        return scope[source].with_parts(x, variable.aval) if isinstance(x, Parts) else x

    def result(variable: Variable, spec: PartitionSpec) -> Any:
        if inner.holds_rows([variable]) and shards.can_leave(inner[variable], spec):
            return shards.leaving(inner[variable], spec)
        return packed(inner, variable, spec)

    def run(*inputs: Any) -> tuple[tuple[Any, ...], Any]:
        wires = zip(inputs, node.inputs, body.inputs, strict=True)
        inner.run(body, [(own, unpacked(x, scope, source, own)) for x, source, own in wires])
        split, whole = lagging.leave(inner)
        results = enumerate(zip(body.outputs, params["out_specs"], strict=True))
        return tuple(split[i] if i in split else result(*x) for i, x in results), whole

    operands, in_specs = [], []
    for variable, spec in zip(node.inputs, params["in_specs"], strict=True):
        member = scope.member(variable)
        operands.append(member or packed(scope, variable, spec))
        in_specs.append(member.specs(spec) if member else spec)
    outputs, whole = jax.shard_map(
        run,
        mesh=params["mesh"],
        in_specs=tuple(in_specs),
        out_specs=(tuple(map(_without_whole_axes, params["out_specs"])), PartitionSpec()),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*operands)
    members = lagging.arrive(outputs, whole)
    wires = enumerate(zip(outputs, body.outputs, node.outputs, strict=True))
    return [members.get(i) or unpacked(x, inner, source, own) for i, (x, source, own) in wires]


def _without_whole_axes(spec: PartitionSpec) -> Any:
    """The same spec, as short as it can be, so that it also fits the ids of rows."""
    entries = list(spec[axis] for axis in range(len(spec)))
    while entries and entries[-1] is None:
        entries.pop()
    return spec.update(partitions=entries)
