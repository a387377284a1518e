"""Rules for loops. A whole step inside one is rewritten, and a scan can add up gradients."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.jax_internals import scan_sizes
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._sparsify.interpret.handlers import forms
from jaxopt_ext._sparsify.interpret.handlers.collectors import Collector, collector_for
from jaxopt_ext._sparsify.interpret.handlers.groups import Carried
from jaxopt_ext._sparsify.interpret.rows import Value, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope


def scan(scope: Scope, node: Node) -> list[Value]:
    (body,), (num_consts, num_carry) = node.bodies, scan_sizes(node.params)
    starts, stacks = node.inputs[num_consts:][:num_carry], node.inputs[num_consts + num_carry :]
    carried, sliced = body.inputs[num_consts:][:num_carry], body.inputs[num_consts + num_carry :]
    # Such a carry starts each iteration at zero, so that the body gives only its own term.
    sums = [
        i
        for i, x in enumerate(starts)
        if x.shape and (_is_sparse(scope, x) or scope.is_zero(x)) and _only_added_to(node, i)
    ]

    inner, lagging = scope.nested(), Carried(scope, node, starts)
    sums = [i for i in sums if i not in lagging.positions]
    plain = {i: x.aval for i, x in enumerate(carried) if i not in {*sums, *lagging.positions}}

    def enter(carry: dict[int, Array], groups: Any, slices: list[Array]) -> None:
        for i in [*plain, *sums]:
            inner[carried[i]] = _zeros(carried[i]) if i in sums else carry[i]
        lagging.enter(inner, carried, groups)
        inner.zeros.update(carried[i] for i in sums)
        inner.values |= zip(sliced, slices, strict=True)

    traced = forms.trace(inner, node, body, enter, plain, lagging.first, [x.aval for x in sliced])
    collectors: dict[int, Collector] = {
        i: collector_for(node, i, traced.sparse[i], is_sum=i in sums)
        for i in [*sums, *range(num_carry, len(node.outputs))]
    }

    def step(state: Any, slices: list[Array]) -> Any:
        carry, groups, totals = state
        results = traced.call(carry, groups, slices)
        collected = {i: x.collect(totals[i], results[i]) for i, x in collectors.items()}
        totals, stacked = ({i: x[k] for i, x in collected.items()} for k in (0, 1))
        carry = {i: results[i].dense for i in carry}
        return (carry, lagging.repeat(groups, results), totals), stacked

    first = {i: scope.settled(starts[i], node) for i in plain}
    state = first, lagging.first, {i: x.start() for i, x in collectors.items()}
    options = {name: node.params[name] for name in ("reverse", "unroll")}
    options["length"] = None if stacks else node.params["length"]  # It may be symbolic.
    (last, groups, totals), stacked = lax.scan(
        step, state, [scope.whole(x, node) for x in stacks], **options
    )
    last |= lagging.arrive(scope, groups)
    results = [
        last[i] if i in last else collectors[i].finish(totals[i], stacked[i])
        for i in range(len(node.outputs))
    ]
    scope.note_reads_inside(node, [inner], results)
    for i in sums:
        if scope.holds_rows([starts[i]]):
            scope[node.outputs[i]] = results[i]
            (results[i],) = scope.expand(node, lax.add, starts[i], node.outputs[i])
    return results


def _is_sparse(scope: Scope, variable: Variable) -> bool:
    return scope.holds_rows([variable]) and is_sparse(scope[variable])


def _zeros(variable: Variable) -> Array:
    return typed_like(jnp.zeros(variable.shape, variable.aval.dtype), variable.aval)


def _only_added_to(node: Node, index: int) -> bool:
    """Whether a scan's body does nothing with a carry but add to it."""
    (body,) = node.bodies
    variable, users = body.inputs[scan_sizes(node.params)[0] + index], body.users()
    while len(users[variable]) == 1:
        if users[variable] == [len(body.nodes)]:
            return body.outputs[index] is variable
        user = body.nodes[users[variable][0]]
        if user.name == "scan":
            num_consts, num_carry = scan_sizes(user.params)
            inner = user.inputs.index(variable) - num_consts
            if not (0 <= inner < num_carry and _only_added_to(user, inner)):
                return False
            variable = user.outputs[inner]
        elif user.name in ("add", "add_any") and user.outputs[0].shape == variable.shape:
            variable = user.outputs[0]
        else:
            return False
    return False


def while_loop(scope: Scope, node: Node) -> list[Value]:
    """A gradient in its carry is dense."""
    test, body = node.bodies
    carried = body.inputs[node.params["body_nconsts"] :]
    starts = node.inputs[len(node.inputs) - len(carried) :]
    lagging = Carried(scope, node, starts)
    plain = {i: x.aval for i, x in enumerate(carried) if i not in lagging.positions}

    def traced(body: Body) -> Any:
        inner = scope.nested()

        def enter(carry: dict[int, Array], groups: Any) -> None:
            for i, array in carry.items():
                inner[carried[i]] = array
            lagging.enter(inner, carried, groups)

        return forms.trace(inner, node, body, enter, plain, lagging.first).call

    run_test, run_body = traced(test), traced(body)

    def advance(carry: dict[int, Array], groups: Any) -> Any:
        results = run_body(carry, groups)
        return {i: results[i].dense for i in carry}, lagging.repeat(groups, results)

    # JAX leaves the dead code of this loop in place, and with it marks that mean nothing.
    goes_on = jaxprs.pruned(lambda *state: run_test(*state)[0].dense, plain, lagging.first)
    advanced = jaxprs.pruned(advance, plain, lagging.first)
    first = {i: scope.settled(starts[i], node) for i in plain}
    last, groups = lax.while_loop(
        lambda state: goes_on(*state), lambda state: advanced(*state), (first, lagging.first)
    )
    last |= lagging.arrive(scope, groups)
    return [last[i] for i in range(len(carried))]
