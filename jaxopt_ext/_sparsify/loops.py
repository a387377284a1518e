"""Rules for loops. Their bodies are traced again, and see outer values by closure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Literal

from jaxopt_ext._compat import scan_sizes
from jaxopt_ext._sparsify.boundary import entering, leaving, note_reads
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import (
    Dense,
    Rows,
    Value,
    is_sparse,
    isolated,
    sum_of_parts,
    whole,
    zeros,
)


def scan(scope: Scope, *args: Value) -> list[Value]:
    """A carry that only has gradients added to it leaves the loop as their stacked rows."""
    params, body = scope.eqn.params, scope.eqn.params["jaxpr"]
    num_consts, num_carry = scan_sizes(params)
    consts, xs = args[:num_consts], args[num_consts + num_carry :]
    starts = list(args[num_consts : num_consts + num_carry])
    avals = [var.aval for var in scope.eqn.outvars]
    sums = {
        i: x
        for i, x in enumerate(starts)
        if x.aval.shape and (is_sparse(x) or x.known == 0) and _only_added_to(params, i)
    }
    for i in sums:
        starts[i] = zeros(avals[i])
    found: list[Any] = []

    def step(carry: list[Array], sliced: list[Array]) -> Any:
        inside = [
            zeros(avals[i]) if i in sums else entering(x, starts[i]) for i, x in enumerate(carry)
        ]
        inside += [
            Dense(x, outer.table, lost=outer.lost) for x, outer in zip(sliced, xs, strict=True)
        ]
        found[:] = scope.nested().run(body, [*map(isolated, consts), *inside])
        new, parts = [], {}
        for i, x in enumerate(found[:num_carry]):
            if i in sums and is_sparse(x):
                parts[i] = (x.ids, x.values, x.fill)
                new.append(carry[i])
            else:
                new.append(carry[i] + whole(x) if i in sums else whole(x))
        return new, (parts, [whole(x) for x in found[num_carry:]])

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, (parts, ys) = lax.scan(
        step, [scope.dense(x) for x in starts], [scope.dense(x) for x in xs], **options
    )
    results: list[Value] = [
        sum_of_parts(avals[i], found[i].table, *parts[i])
        if i in parts
        else leaving(scope, x, [found[i], *starts[i : i + 1]])
        for i, x in enumerate([*carry, *ys])
    ]
    for i, start in sums.items():
        if isinstance(start, Rows):
            adding = jax.make_jaxpr(lax.add)(avals[i], avals[i])
            (results[i],) = replace(scope, in_library=True).run(adding, [start, results[i]])
    note_reads(scope, consts, results)
    return results


def _only_added_to(params: dict[str, Any], index: int) -> bool:
    """Whether a scan's body does nothing with a carry but add to it."""
    jaxpr = params["jaxpr"].jaxpr
    users = defaultdict(list)
    for eqn in jaxpr.eqns:
        for position, var in enumerate(eqn.invars):
            if not isinstance(var, Literal):
                users[var].append((eqn, position))
    var = jaxpr.invars[scan_sizes(params)[0] + index]
    while True:
        returned = [i for i, out in enumerate(jaxpr.outvars) if out is var]
        if returned or len(users[var]) != 1:
            return returned == [index] and not users[var]
        ((eqn, position),) = users[var]
        if eqn.primitive.name == "scan":
            num_consts, num_carry = scan_sizes(eqn.params)
            inner = position - num_consts
            if not (0 <= inner < num_carry and _only_added_to(eqn.params, inner)):
                return False
            var = eqn.outvars[inner]
        elif eqn.primitive.name in ("add", "add_any") and eqn.outvars[0].aval == var.aval:
            var = eqn.outvars[0]
        else:
            return False


def while_loop(scope: Scope, *args: Value) -> list[Value] | None:
    """Its carry is dense, but a whole step inside its body is rewritten."""
    params = scope.eqn.params
    if params["cond_jaxpr"].out_avals[0].shape:  # From `vmap`; only JAX can build such a loop.
        return None
    split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    starts = args[end:]
    found: list[Value] = []

    def run(jaxpr: Any, consts: Sequence[Value], carry: list[Array]) -> list[Array]:
        inside = [entering(x, start) for x, start in zip(carry, starts, strict=True)]
        results = scope.nested().run(jaxpr, [*map(isolated, consts), *inside])
        if jaxpr is params["body_jaxpr"]:
            found[:] = results
        return [scope.dense(x) for x in results]

    carry = lax.while_loop(
        lambda carry: run(params["cond_jaxpr"], args[:split], carry)[0],
        lambda carry: run(params["body_jaxpr"], args[split:end], carry),
        [scope.dense(x) for x in starts],
    )
    return [leaving(scope, x, sources) for x, *sources in zip(carry, found, starts, strict=True)]
