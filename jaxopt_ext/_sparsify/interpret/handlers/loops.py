"""Handlers for `scan` and `while_loop`.

A loop may hold a whole training step. Its tables then go through the carry as they are stored, with
their history, and go on lagging from one iteration to the next.

A scan may also add up gradients, over microbatches or in its own backward pass. If its body does
nothing with a carry but add to it, that carry is set to zero at the start of each iteration. The
body then returns only its own term, as rows, and a collector sums the terms.

Or it may run over layers that each have a table, which it takes from a stack. Slicing the stack
would copy the layer's table, so a lookup reads its rows from the stack itself. The slice is then
dead code, unless something needs the whole of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxopt_ext._core import indexing, jaxprs
from jaxopt_ext._core.graph import Body, Graph, Node, Variable
from jaxopt_ext._core.jax_internals import scan_sizes
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping
from jaxopt_ext._exchange import gradients
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.handlers.branches import (
    Forms,
    group_among,
    have_same_type,
    trace_body,
)
from jaxopt_ext._sparsify.interpret.members import Member, TrackedGroup
from jaxopt_ext._sparsify.interpret.rows import (
    Parts,
    Results,
    Rows,
    Value,
    add_fill,
    is_sparse,
    sum_of_stack,
    totals,
)
from jaxopt_ext._sparsify.interpret.scope import Layer, Scope
from jaxopt_ext._sparsify.primitives import Role, Trait, has, role
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero

_State = tuple[dict[int, Array], list[Group]]


class _Carry:
    """The carry of a loop, as plain arrays by position and as groups of lagging tables.

    The groups are those that the body takes a step on, and any others that the loop is given.
    """

    def __init__(
        self, scope: Scope, node: Node, starts: Sequence[Variable], variables: Sequence[Variable]
    ) -> None:
        self._scope, self._node, self._starts, self._variables = scope, node, starts, variables
        held, self._stepped = [scope.member(x) for x in starts], dict(scope.plan.for_loops[node])
        others = members.beside(list(self._stepped), members.groupings_among(held))
        self._groups: dict[Grouping, TrackedGroup] = {}
        for grouping in [*self._stepped, *others]:
            found = members.assemble(grouping, held, lambda i: scope.settled(starts[i], node))
            if grouping in self._stepped:
                found = TrackedGroup(found.group, object(), self._stepped[grouping])
            self._groups[grouping] = found
        lagging = {i for grouping in self._groups for i in grouping.positions}
        self.plain = [i for i in range(len(starts)) if i not in lagging]

    def types(self) -> _State:
        avals = {i: self._variables[i].aval for i in self.plain}
        return avals, [x.group for x in self._groups.values()]

    def first(self) -> _State:
        arrays = {i: self._scope.settled(self._starts[i], self._node) for i in self.plain}
        return arrays, [x.group for x in self._groups.values()]

    def enter(self, inner: Scope, state: _State) -> None:
        """Binds the body's inputs in its scope."""
        arrays, groups = state
        for i, array in arrays.items():
            inner[self._variables[i]] = array
        for (grouping, tracked), group in zip(self._groups.items(), groups, strict=True):
            for i, member in tracked._replace(group=group).members(grouping, inner.branch).items():
                inner[self._variables[i]] = member

    def next(self, state: _State, results: Sequence[Forms]) -> _State:
        """Returns the state for the next iteration, from this one's state and results."""
        arrays, groups = state
        pairs = zip(self._groups, groups, strict=True)
        return {i: results[i].dense for i in arrays}, [self._next(*x, results) for x in pairs]

    def _next(self, grouping: Grouping, before: Group, results: Sequence[Forms]) -> Group:
        history_id = self._groups[grouping].history_id

        def fits(member: Member) -> bool:
            if grouping in self._stepped:
                return have_same_type(member.history, before.history)
            return member.version.history_id is history_id

        found = group_among(results, grouping, fits, spare=(before.history, history_id))
        return lag.like(found.group, before)

    def last(self, state: _State) -> dict[int, Value]:
        arrays, groups = state
        results: dict[int, Value] = {**arrays}
        for (grouping, tracked), group in zip(self._groups.items(), groups, strict=True):
            tracked, branch = tracked._replace(group=group), self._scope.branch
            if grouping in self._stepped:
                # A pass over a table after the loop is not paid in every step. `Scope` counts a
                # pass as rare if the table comes from another branch, so give it a made-up one.
                tracked, branch = tracked._replace(history_id=object()), object()
            results |= tracked.members(grouping, branch)
        return results


def while_loop(scope: Scope, node: Node) -> Results:
    """A gradient in the carry is dense, because the number of its terms is not known."""
    test, body = node.bodies
    carried = body.inputs[node.params["body_nconsts"] :]
    carry = _Carry(scope, node, node.inputs[len(node.inputs) - len(carried) :], carried)

    def trace(body: Body) -> Callable[[_State], list[Forms]]:
        inner = scope.nested()
        return trace_body(inner, node, body, lambda x: carry.enter(inner, x), carry.types()).call

    run_test, run_body = trace(test), trace(body)
    # JAX does not remove dead code from this loop, and the marks in it would be reported.
    goes_on = jaxprs.pruned(lambda state: run_test(state)[0].dense, carry.types())
    advance = jaxprs.pruned(lambda state: carry.next(state, run_body(state)), carry.types())
    results = carry.last(lax.while_loop(goes_on, advance, carry.first()))
    return [results[i] for i in range(len(carried))]


def scan(scope: Scope, node: Node) -> Results:
    (body,), (num_consts, num_carry) = node.bodies, scan_sizes(node.params)
    starts, stacks = node.inputs[num_consts:][:num_carry], node.inputs[num_consts + num_carry :]
    carried, sliced = body.inputs[num_consts:][:num_carry], body.inputs[num_consts + num_carry :]

    def is_sum(i: int) -> bool:
        is_gradient = is_sparse(scope.rows(starts[i])) or scope.is_zero(starts[i])
        is_array = bool(starts[i].shape)
        return is_array and is_gradient and _is_only_added_to(scope.survey.program, node, i)

    inner, carry = scope.nested(), _Carry(scope, node, starts, carried)
    sums, derived = list(filter(is_sum, carry.plain)), scope.survey.tables.derived
    carry.plain = [i for i in carry.plain if i not in sums]

    tables = {
        x: stack for x, stack in zip(sliced, stacks, strict=True) if x in derived and stack.size
    }
    indices = jnp.arange(stacks[0].shape[0], dtype=jnp.int32) if tables else None

    def enter(state: _State, slices: list[Array], index: Array) -> None:
        carry.enter(inner, state)
        inner.layers.update({x: Layer(stack, index) for x, stack in tables.items()})
        for i in sums:
            inner[carried[i]] = _zeros(carried[i].aval)
            inner.zeros.add(carried[i])
        inner.values |= zip(sliced, slices, strict=True)

    index_type = ShapedArray((), jnp.int32) if tables else None
    types = carry.types(), [x.aval for x in sliced], index_type
    traced = trace_body(inner, node, body, enter, *types)
    collectors = {
        i: _collector(node, i, traced.sparse[i], is_sum=i in sums)
        for i in [*sums, *range(num_carry, len(node.outputs))]
    }

    def step(before: tuple[_State, dict[int, Any]], given: tuple[Any, Any]) -> tuple[Any, Any]:
        (state, running), stacked = before, {}
        results, running = traced.call(state, *given), dict(running)
        for i, collector in collectors.items():
            running[i], stacked[i] = collector.collect(running[i], results[i])
        return (carry.next(state, results), running), stacked

    (state, running), stacked = lax.scan(
        step,
        (carry.first(), {i: x.start() for i, x in collectors.items()}),
        ([scope.whole(x, node) for x in stacks], indices),
        length=None if stacks else node.params["length"],  # It may be symbolic.
        reverse=node.params["reverse"],
        unroll=node.params["unroll"],
    )
    last = carry.last(state) | {i: x.finish(running[i], stacked[i]) for i, x in collectors.items()}
    results = [last[i] for i in range(len(node.outputs))]
    scope.record_reads_inside(node, [inner], results)
    for i in sums:
        if scope.rows(starts[i]):
            scope[node.outputs[i]] = results[i]
            (results[i],) = scope.expand(node, lax.add, starts[i], node.outputs[i])
    return results


def _zeros(aval: ShapedArray) -> Array:
    return typed_like(jnp.zeros(aval.shape, aval.dtype), aval)


def _is_only_added_to(program: Graph, node: Node, index: int) -> bool:
    """Returns whether a scan's body does nothing with a carry but add to it."""
    (body,) = node.bodies
    variable = body.inputs[scan_sizes(node.params)[0] + index]
    while user := program.only_user(variable):
        if role(user) == Role.SCAN:
            num_consts, num_carry = scan_sizes(user.params)
            inner = user.inputs.index(variable) - num_consts
            if not (0 <= inner < num_carry and _is_only_added_to(program, user, inner)):
                return False
            variable = user.outputs[inner]
        elif has(user, Trait.ADD) and user.outputs[0].shape == variable.shape:
            variable = user.outputs[0]
        else:
            return False
    return body.outputs[index] is variable and len(program.uses(variable)) == 1


@dataclass
class _Collector:
    """Builds one result of a scan from those of its iterations. This base class stacks arrays."""

    aval: ShapedArray  # The type of the scan's result.

    def start(self) -> object:
        """Returns the first value of a running total, if it keeps one."""
        return None

    def collect(self, total: Any, result: Forms) -> tuple[object, object]:
        """Returns the new total, and what the scan should stack."""
        return None, result.dense

    def finish(self, total: Any, stack: Any) -> Value:
        return stack


class _DenseSum(_Collector):
    def start(self) -> Array:
        return _zeros(self.aval)

    def collect(self, total: Array, result: Forms) -> tuple[Array, None]:
        return total + result.dense, None

    def finish(self, total: Array, stack: None) -> Array:
        return total


@dataclass
class _SumOfFewRows(_Collector):
    """Stacks the ids and rows of all iterations, which then stand for their sum."""

    term: Rows  # Tells how one iteration's result is held. Its arrays must not be used.

    def collect(self, total: None, result: Forms) -> tuple[None, Parts | None]:
        return None, result.rows

    def finish(self, total: None, stack: Parts) -> Rows:
        return sum_of_stack(self.term, self.aval, stack)


class _StackOfRows(_SumOfFewRows):
    """Builds the gradient of stacked tables, of which each iteration looks up one."""

    def finish(self, total: None, stack: Parts) -> Rows:
        layout = self.term.layout.stacked(self.aval.shape[0])
        offsets = jnp.arange(self.aval.shape[0], dtype=jnp.int32)[:, None] * self.term.layout.count
        ids = jnp.where(stack.ids >= 0, stack.ids + offsets, indexing.PADDING).reshape(-1)
        return Rows.of(self.aval, layout, ids, stack.values.reshape(ids.size, *layout.row_shape))


@dataclass
class _SumOfManyRows(_Collector):
    """Carries a total and a flag for each row of the table, when a stack would be larger."""

    term: Rows

    def start(self) -> tuple[Array, ...]:
        rows = Rows.empty(self.aval, self.term.layout)
        return tuple(typed_like(x, self.aval, rows=True) for x in (*totals([rows]), rows.fill))

    def collect(self, total: tuple[Array, ...], result: Forms) -> tuple[tuple[Array, ...], None]:
        assert result.rows
        sums, listed, fill = total
        rows = self.term.with_parts(result.rows, self.aval)
        sums = add_fill(sums, replace(rows, layout=Layout(sums.shape, (0,))))
        sums = indexing.add_in_bounds(sums, rows.ids, rows.values)
        return (sums, indexing.flag(listed, rows.ids), fill + rows.fill), None

    def finish(self, total: tuple[Array, ...], stack: None) -> Rows:
        sums, listed, fill = total
        rows = Rows.from_totals(self.aval, self.term.layout, sums, listed)
        return replace(rows, fill=fill, zero=self.term.zero)


@dataclass
class _SumInTransit(_Collector):
    """Also stacks the terms that each device has, for the gradient of a split table."""

    usual: _SumOfFewRows | _SumOfManyRows

    def start(self) -> object:
        return self.usual.start()

    def collect(self, total: Any, result: Forms) -> tuple[object, object]:
        total, stacked = self.usual.collect(total, result)
        return total, (stacked, result.in_transit)

    def finish(self, total: Any, stack: Any) -> Rows:
        rows = self.usual.finish(total, stack[0])
        return rows.with_weighted(None, self.usual.term.drift, gradients.sum_of_stack(stack[1]))


def _collector(node: Node, position: int, term: Rows | None, is_sum: bool) -> _Collector:
    aval = node.outputs[position].aval
    if term is None or not term.is_float:
        return _DenseSum(aval) if is_sum else _Collector(aval)
    if is_sum:
        is_many = exceeds(node.params["length"] * term.size, term.layout.count)
        usual = _SumOfManyRows(aval, term) if is_many else _SumOfFewRows(aval, term)
        return _SumInTransit(aval, usual) if term.in_transit and term.zero == Zero.EXACT else usual
    has_no_fill = term.zero == Zero.EXACT or node.site.backward
    fits = has_no_fill and term.layout.stacked(aval.shape[0]).has_room_for_ids
    return _StackOfRows(aval, term) if fits else _Collector(aval)
