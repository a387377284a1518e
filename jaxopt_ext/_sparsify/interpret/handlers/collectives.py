"""Handlers for `shard_map`, `psum`, and this package's own functions that exchange gradients.

Since repeated ids stand for their sum, a gradient is summed over devices by gathering every
device's ids and rows. Rows pass into and out of a `shard_map` if they are the same on all devices.
They also pass out of one that splits their table by rows, and then stay on their own device.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.row_aware import row_aware_function
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import axis_names, replicate, shortened, typed_like, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows, offset_by_device
from jaxopt_ext._engine.lag import Group, Grouping, Stored
from jaxopt_ext._rules.history import History
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.members import Member, TrackedGroup
from jaxopt_ext._sparsify.interpret.rows import (
    Parts,
    Results,
    Rows,
    Value,
    add_fill,
    is_sparse,
    nan_unless_zero,
    sum_of_stack,
    totals,
)
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Trait, has
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero

_Shared = list[tuple[History, list[Array | None]]]  # Each group's history, and its noise keys.


def psum(scope: Scope, node: Node) -> Results | None:
    rows = scope.rows(node.inputs[0])
    if len(node.inputs) > 1 or not (is_sparse(rows) and rows.is_float):
        return None
    axes, aval = node.params["axes"], node.outputs[0].aval
    if not exceeds(lax.axis_size(axes) * rows.size, rows.layout.count):
        to = "invarying" if has(node, Trait.INVARIANT) else "varying"
        stack = jax.tree.map(lambda x: lax.all_gather(x, axes, to=to), rows.parts)
        return [sum_of_stack(rows, aval, stack)]
    # The rows of all devices would outnumber the table's, so it is cheaper to sum the table.
    sums, listed = totals([rows])
    sums = add_fill(sums, replace(rows, layout=Layout(sums.shape, (0,))))
    own = sums, listed.astype(jnp.int32), rows.fill
    sums, listings, fill = (node.bind([typed_like(x, rows.aval, rows=True)])[0] for x in own)
    total = Rows.from_totals(aval, rows.layout, sums, listings > 0)
    return [replace(total, fill=fill, zero=rows.zero)]


def row_aware(scope: Scope, node: Node) -> Results | None:
    """Calls a function such as `jx.all_mean` again, with a `RowSparse` for each gradient."""
    sparse = {i: x for i, x in scope.row_operands(node).items() if is_sparse(x)}
    function = row_aware_function(node.params)
    if not (sparse and function):
        return None
    leaves = [
        sparse[i].to_row_sparse() if i in sparse else scope.whole(x, node)
        for i, x in enumerate(node.inputs)
    ]
    # A `RowSparse` has no fill, so one that may be NaN goes along as an extra scalar.
    unsure = [i for i, x in sparse.items() if x.zero != Zero.EXACT]
    outputs = function(*leaves, *(nan_unless_zero(sparse[i].parts.fill).sum() for i in unsure))
    results = list(outputs[: len(leaves)])
    for i, rows in sparse.items():
        results[i] = Rows.from_row_sparse(node.outputs[i].aval, rows.layout, outputs[i])
    for i, nan in zip(unsure, outputs[len(leaves) :], strict=True):
        x, nan = results[i].merge(), nan.astype(results[i].aval.dtype)
        results[i] = replace(x, values=x.values + nan, fill=x.fill + nan, zero=Zero.EXPECTED)
    return results


class _OwnRows(NamedTuple):
    """One device's rows of a split table, with ids that count through the whole table."""

    ids: Array
    values: Array
    weighted: WeightedRows


def shard_map(scope: Scope, node: Node) -> Results:
    params, (body,), inner = node.params, node.bodies, scope.nested()
    groups = _Groups(scope, node)

    def run(*inputs: Array | Parts | Member) -> tuple[tuple[Any, ...], _Shared]:
        for packed, source, own in zip(inputs, node.inputs, body.inputs, strict=True):
            inner[own] = _unpack(packed, scope.rows(source), own)
        inner.run(body)
        split, shared = groups.pack(inner)
        for i, (variable, spec) in enumerate(zip(body.outputs, params["out_specs"], strict=True)):
            if i not in split:
                split[i] = _own_rows(inner, variable, spec) or _pack(inner, node, variable, spec)
        return tuple(split[i] for i in range(len(body.outputs))), shared

    operands, in_specs = [], []
    for variable, spec in zip(node.inputs, params["in_specs"], strict=True):
        member = scope.member(variable)
        operands.append(member or _pack(scope, node, variable, spec))
        in_specs.append(member.specs(spec) if member else spec)
    outputs, shared = jax.shard_map(
        run,
        mesh=params["mesh"],
        in_specs=tuple(in_specs),
        out_specs=(tuple(map(shortened, params["out_specs"])), PartitionSpec()),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*operands)
    lagging = groups.unpack(outputs, shared)
    wires = enumerate(zip(outputs, body.outputs, node.outputs, strict=True))
    return [lagging.get(i) or _unpack(x, inner.rows(source), own) for i, (x, source, own) in wires]


def _pack(scope: Scope, node: Node, variable: Variable, spec: PartitionSpec) -> Array | Parts:
    rows = scope.rows(variable)
    return rows.parts if is_sparse(rows) and not any(spec) else scope.settled(variable, node)


def _own_rows(inner: Scope, variable: Variable, spec: PartitionSpec) -> _OwnRows | None:
    """Packs a result that is a gradient, if it is split by its rows alone."""
    rows = inner.rows(variable)
    is_split_by_rows = bool(spec) and bool(spec[0]) and not any(spec[1:])
    if not (rows and is_split_by_rows and rows.layout.axes == (0,)):
        return None
    if not rows.is_float or rows.zero != Zero.EXACT:
        return None
    axes, count = axis_names(spec[0]), rows.layout.count
    weighted = rows.as_weighted().as_part(axes)
    weighted = replace(weighted, ids=offset_by_device(weighted.ids, count, axes))
    return vary_alike(_OwnRows(offset_by_device(rows.ids, count, axes), rows.values, weighted))


def _unpack(packed: Array | Parts | Member | _OwnRows, like: Rows | None, own: Variable) -> Value:
    """Returns the value of `own`. `like` is what was packed, on the other side of the boundary."""
    if not isinstance(packed, Parts | _OwnRows):
        return packed
    assert like
    if isinstance(packed, Parts):
        return like.with_parts(packed, own.aval)
    # Gathering the rows is dead code if everything reads their weighted form.
    ids, values = replicate((packed.ids, packed.values))
    rows = Rows.of(own.aval, Layout.of(own.shape, [0]), ids, values)
    return rows.with_weighted(packed.weighted, like.drift)


class _Groups:
    """Takes groups of lagging tables out of a `shard_map`.

    Each member's stored array is returned at its own position among the results. A table's
    `seen_at`, the step at which each row was last up to date, is split as its rows are, and so is
    returned with its first member. The rest of a group is the same on all devices.
    """

    def __init__(self, scope: Scope, node: Node) -> None:
        self._scope, self._node = scope, node
        self._given = {x.version.history_id for x in map(scope.member, node.inputs) if x}
        self._leaving: dict[Grouping, TrackedGroup] = {}

    def pack(self, inner: Scope) -> tuple[dict[int, object], _Shared]:
        held = [self._member_that_can_leave(inner, i) for i in range(len(self._node.outputs))]
        split: dict[int, object] = {}
        shared: _Shared = []
        for grouping in members.groupings_among(held):
            self._leaving[grouping] = members.as_stored(grouping, held)
            group = self._leaving[grouping].group
            shared.append((group.history, [table.noise_key for table in group.tables]))
            for places, table in zip(grouping.tables, group.tables, strict=True):
                for number, (name, position) in enumerate(places):
                    split[position] = table.members[name], None if number else table.seen_at
        return split, shared

    def _member_that_can_leave(self, inner: Scope, position: int) -> Member | None:
        params = self._node.params
        member = inner.member(self._node.bodies[0].outputs[position])
        spec = params["out_specs"][position]
        if member is None or any(spec[1:]) or jax.typeof(member.history.entries).mat.varying:
            return None
        # All devices must have the same history. If each has stepped on its own part of a split
        # table, only the types that `check_vma` tracks can show that they do.
        has_stepped = member.version.history_id not in self._given
        return None if has_stepped and any(spec) and not params["check_vma"] else member

    def unpack(self, split: Sequence[Any], shared: _Shared) -> dict[int, Member]:
        found: dict[int, Member] = {}
        for (grouping, leaving), (history, keys) in zip(self._leaving.items(), shared, strict=True):
            tables = []
            for places, noise_key in zip(grouping.tables, keys, strict=True):
                arrays = {name: split[position][0] for name, position in places}
                _, seen_at = split[places[0][1]]
                tables.append(Stored(arrays, seen_at, noise_key, grouping.job))
            tracked = leaving._replace(group=Group(history, tables))
            found |= tracked.members(grouping, self._scope.branch)
        return found
