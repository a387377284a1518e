"""Handlers for `cond` and `jax.checkpoint`, and the tracing of a body that loops use too.

All branches of a `cond` must return the same types, but which form suits a result is known only
when every branch has been interpreted. So each body is interpreted once, into a function that
returns each result in all of its `Forms`. The handler then chooses one, and the rest is dead code.

A result stays rows if each branch gives rows or zeros, and is padded to the longest of them. A
table goes on lagging if it lags in any branch.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping
from jaxopt_ext._rules import history as histories
from jaxopt_ext._rules.history import History
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.members import Member, TrackedGroup
from jaxopt_ext._sparsify.interpret.rows import (
    Drift,
    Order,
    Parts,
    Results,
    Rows,
    Value,
    common_layout,
    is_sparse,
)
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


class Forms(NamedTuple):
    """One result of a body, in each form that it has."""

    dense: Array
    rows: Parts | None = None
    merged: Parts | None = None
    weighted: WeightedRows | None = None
    in_transit: WeightedRows | None = None
    member: Member | None = None


class TracedBody(NamedTuple):
    """A body as a function, `call`.

    `sparse` and `members` tell how each result is held. Their arrays belong to a finished trace, so
    only their shapes may be used.
    """

    scope: Scope
    sparse: list[Rows | None]
    members: list[Member | None]
    call: Callable[..., list[Forms]]


def trace_body(
    inner: Scope,
    node: Node,
    body: Body,
    enter: Callable[..., None] | None = None,
    *avals: object,
    extra_results: Sequence[Member] = (),
) -> TracedBody:
    """Interprets `body` in `inner`, where `enter` first binds its inputs to arrays of `avals`."""
    sparse: list[Rows | None] = []
    held: list[Member | None] = []

    def run(*arrays: object) -> list[Forms]:
        if enter:
            enter(*arrays)
        values = inner.run(body)
        for i, variable in enumerate(body.outputs):
            if isinstance(values[i], Member) and _is_also_returned(inner, node, variable):
                values[i] = inner.whole(variable, node)  # It is a copy, as for a target network.
        forms = [_forms(inner, node, *pair) for pair in zip(body.outputs, values, strict=True)]
        for member in map(inner.latest, extra_results):
            forms.append(Forms(inner.settled_member(member, node), member=member))
        sparse.extend(value if is_sparse(value) else None for value in values)
        held.extend(x.member for x in forms)
        return forms

    return TracedBody(inner, sparse, held, jaxprs.pruned(run, *avals))


def _is_also_returned(scope: Scope, node: Node, variable: Variable) -> bool:
    """Returns whether a variable from outside `node` is also a result of the body around it."""
    program = scope.survey.program
    around = program.body_of(node) if variable in node.inputs else None
    return around is not None and variable in around.outputs


def _forms(scope: Scope, node: Node, variable: Variable, value: Value) -> Forms:
    if isinstance(value, Member):
        return Forms(scope.settled(variable, node), member=value)
    dense = scope.dense(value, variable, node)
    if not is_sparse(value):
        return Forms(dense)
    weighted = value.as_weighted().typed_like(value.aval) if value.is_float else None
    return Forms(dense, value.parts, value.copy().merge().parts, weighted, value.in_transit)


def group_among(
    results: Sequence[Forms],
    grouping: Grouping,
    fits: Callable[[Member], bool],
    spare: tuple[History, object],
) -> TrackedGroup:
    """Calls `members.assemble` on the results of a body."""
    held = [x.member for x in results]
    return members.assemble(grouping, held, lambda i: jnp.asarray(results[i].dense), fits, spare)


def have_same_type(one: History, other: History) -> bool:
    return (one.entries.shape, one.entries.dtype) == (other.entries.shape, other.entries.dtype)


def cond(scope: Scope, node: Node) -> Results:
    groups = _Groups(scope, node)
    branches = [
        trace_body(replace(scope.nested(), branch=body), node, body, extra_results=groups.given)
        for body in node.bodies
    ]
    paddings = [_Padding.of(scope, node, branches, i) for i in range(len(node.outputs))]
    groups.choose(branches)

    def run(branch: TracedBody) -> tuple[dict[int, object], list[Group]]:
        results, outputs = branch.call(), dict[int, object]()
        for i, padding in enumerate(paddings):
            if padding:
                outputs[i] = padding.pad(results[i], branch.sparse[i])
            elif i not in groups.positions:
                outputs[i] = results[i].dense
        return outputs, groups.pack(results)

    index = jnp.asarray(scope.whole(node.inputs[0], node), jnp.int32)
    if not node.site.differentiated:  # A branch may write to a table that was read before it.
        for table in dict.fromkeys(node.inputs):
            index = scope.after_reads(table, index)
    if len(branches) == 2 and not node.bodies[1].nodes:
        # Under jax 0.10 a table is copied unless the branch that leaves it alone comes first.
        index, branches = (index < 1).astype(jnp.int32), branches[::-1]
    outputs, packed = lax.switch(index, [partial(run, branch) for branch in branches])
    outputs |= groups.unpack(packed)
    results = [x.unpack(*outputs[i]) if x else outputs[i] for i, x in enumerate(paddings)]
    scope.record_reads_inside(node, [branch.scope for branch in branches], results)
    return results


class _Padding(NamedTuple):
    """The layout and the sizes to which each branch pads a result that stays rows."""

    blank: Rows  # It lists no rows, and has the result's layout, `zero` and `order`.
    size: int
    weighted_sizes: tuple[int, int] | None  # The numbers of ids and of source rows.
    drift: Drift

    @classmethod
    def of(
        cls, scope: Scope, node: Node, branches: list[TracedBody], position: int
    ) -> "_Padding | None":
        for branch, body in zip(branches, node.bodies, strict=True):
            if not (branch.sparse[position] or scope.is_zero(body.outputs[position])):
                return None
        sparse = [rows for branch in branches if (rows := branch.sparse[position])]
        layout = common_layout(sparse) if sparse else None
        if layout is None:
            return None
        is_merged = all(x.order == Order.MERGED and x.layout == layout for x in sparse)
        blank = replace(
            Rows.empty(node.outputs[position].aval, layout),
            zero=max(x.zero for x in sparse),
            order=Order.MERGED if is_merged else Order.ANY,
        )
        size = _longest([x.size * (layout.count // x.layout.count) for x in sparse])
        return cls(blank, size, _weighted_sizes(sparse, layout), max(x.drift for x in sparse))

    def pad(self, result: Forms, own: Rows | None) -> tuple[Parts, WeightedRows | None]:
        rows = blank = self.blank
        # Ids may repeat only if the fill is exactly zero in every branch.
        parts = result.rows if blank.zero == Zero.EXACT else result.merged
        if own and parts:
            rows = own.with_parts(parts, blank.aval).refined(blank.layout)
        ids, values = _grown(rows.ids, self.size, PADDING), _grown(rows.values, self.size)
        parts = replace(rows, ids=ids, values=values).parts
        if self.weighted_sizes is None:
            return parts, None
        (num_ids, num_sources), form = self.weighted_sizes, result.weighted or blank.as_weighted()
        ids, source = _grown(form.ids, num_ids, PADDING), _grown(form.source, num_sources)
        source_ids, weights = (_grown(x, num_ids) for x in form.factors())
        return parts, WeightedRows(ids, source, source_ids, weights).typed_like(blank.aval)

    def unpack(self, parts: Parts, weighted: WeightedRows | None) -> Rows:
        return self.blank.with_parts(parts, self.blank.aval).with_weighted(weighted, self.drift)


def _weighted_sizes(sparse: list[Rows], layout: Layout) -> tuple[int, int] | None:
    if any(x.layout != layout for x in sparse) or not any(x.weighted for x in sparse):
        return None
    forms = [x.as_weighted() for x in sparse]
    return _longest([x.ids.shape[0] for x in forms]), _longest([x.source.shape[0] for x in forms])


def _longest(lengths: list[int]) -> int:
    return reduce(jax.core.max_dim, lengths)  # They may be symbolic.


def _grown(x: Array, length: int, fill: int = 0) -> Array:
    spare = [(0, length - x.shape[0])] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, spare, constant_values=fill)


class _Groups:
    """Takes groups of lagging tables out of the branches of a `cond`.

    A branch may write to one member and not return the others, although that changes how they are
    stored. So all members of the `given` tables are appended to the results of each branch.
    """

    def __init__(self, scope: Scope, node: Node) -> None:
        self._scope, self._count = scope, len(node.outputs)
        tables = {x.version: x for x in map(scope.member, node.inputs) if x}
        self.given = [sibling for member in tables.values() for sibling in member.siblings()]
        self.positions: set[int] = set()
        self._chosen: dict[Grouping, TrackedGroup] = {}
        self._history_ids: dict[Grouping, set[object]] = {}

    def choose(self, branches: Sequence[TracedBody]) -> None:
        """Chooses the tables that lag in some branch, and have a member among the real results."""
        for branch in branches:
            found = members.beside(list(self._chosen), members.groupings_among(branch.members))
            for grouping in members.without(found, lambda x: all(i >= self._count for _, i in x)):
                self._chosen[grouping] = members.as_stored(grouping, branch.members)
                self._history_ids[grouping] = set()
                self.positions.update(grouping.positions)

    def pack(self, results: Sequence[Forms]) -> list[Group]:
        """Returns the chosen groups at the end of a branch, which may have to settle some."""
        return [self._pack(results, grouping, x.group) for grouping, x in self._chosen.items()]

    def _pack(self, results: Sequence[Forms], grouping: Grouping, like: Group) -> Group:
        def fits(member: Member) -> bool:
            return member.table.job == grouping.job and have_same_type(member.history, like.history)

        if donor := next(filter(fits, self.given), None):
            spare = donor.history, donor.version.history_id
        else:
            rule = grouping.job.formula.rule
            capacity = histories.capacity_of(rule, like.history)
            spare = histories.blank(rule, capacity, like.history.entries.dtype), object()
        found = group_among(results, grouping, fits, spare)
        self._history_ids[grouping].add(found.history_id)
        return lag.like(found.group, like)

    def unpack(self, groups: Sequence[Group]) -> dict[int, Member]:
        """Returns the members among the results of the `cond`, by position."""
        results = {}
        for (grouping, chosen), group in zip(self._chosen.items(), groups, strict=True):
            history_id, *others = self._history_ids[grouping]
            tracked = TrackedGroup(group, object() if others else history_id, chosen.origins)
            for position, member in tracked.members(grouping, self._scope.branch).items():
                if position < self._count:
                    results[position] = member
                else:
                    old = self.given[position - self._count]
                    self._scope.successors[old.version, old.name] = member
        return results


def checkpoint(scope: Scope, node: Node) -> Results:
    if node.params["differentiated"]:
        return _recompute(scope, node)
    # It has to stay a checkpoint, because a gradient may be taken later.
    (body,), inner = node.bodies, scope.nested()

    def run() -> list[Value]:
        inner.run(body)
        return [inner.member(x) or inner.whole(x, node) for x in body.outputs]

    options = {"prevent_cse": bool(node.params["prevent_cse"]), "policy": node.params["policy"]}
    results = jax.checkpoint(run, **options)()
    scope.record_reads_inside(node, [inner], results)
    return results


def _recompute(scope: Scope, node: Node) -> Results:
    """Inlines the body behind a barrier, as JAX does, or XLA would reuse the forward pass."""

    def needs_barrier(x: Variable) -> bool:
        is_table = x in scope.survey.tables.derived or scope.member(x)
        return bool(x.shape and x.maker) and not (is_table or scope.rows(x) or scope.is_zero(x))

    operands = filter(needs_barrier, node.inputs) if node.params["prevent_cse"] else ()
    before = {x: scope.whole(x, node) for x in operands}
    for x, array in zip(before, lax.optimization_barrier(list(before.values())), strict=True):
        scope.values[x] = typed_like(array, x.aval)
    results = scope.run(node.bodies[0])
    scope.values |= before
    return results
