"""Rules for calls, branches and loops. Bodies are traced again, and see outer values by closure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, jaxpr_as_fun

from jaxopt_ext._compat import scan_sizes
from jaxopt_ext._mesh import typed_like
from jaxopt_ext._row_aware import ROW_AWARE
from jaxopt_ext._rows import PADDING
from jaxopt_ext._sparsify import collectives
from jaxopt_ext._sparsify.boundary import entering, leaving, note_reads
from jaxopt_ext._sparsify.findings import is_library
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import (
    Dense,
    Rows,
    Value,
    Zero,
    is_sparse,
    isolated,
    sum_of_parts,
    zeros,
)


def call(scope: Scope, *args: Value) -> list[Value]:
    params = scope.eqn.params
    return scope.run(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], args)


def jit(scope: Scope, *args: Value) -> list[Value]:
    params = scope.eqn.params
    if params["name"] in ROW_AWARE:
        return collectives.row_aware(scope, args)
    # A library function was traced once, so the lines inside it are those of its first caller.
    in_library = is_library(params["jaxpr"].jaxpr.debug_info.func_filename or "")
    results = call(replace(scope, in_library=in_library), *args)
    if params["name"] == "clip" and in_library and _clips_around_zero(args):
        clipped: Any = results[0]
        fill = jnp.where(clipped.fill_row() == 0, clipped.fill_row(), jnp.nan)
        return [
            replace(clipped, zero=Zero.OR_NAN, fill=fill, cause=None) if clipped.zero else clipped
        ]
    placed = zip(results, params["out_shardings"], strict=True)
    return [_constrained(x, sharding) for x, sharding in placed]


def _clips_around_zero(args: Sequence[Any]) -> bool:
    """`clip(x, -limit, limit)`, which keeps zeros even if the limit is traced."""
    is_limit = len(args) == 3 and args[2].aval.ndim == 0
    return is_limit and is_sparse(args[0]) and getattr(args[1], "negates", None) is args[2]


def _constrained(x: Value, sharding: Any) -> Value:
    if not isinstance(x, Dense) or not isinstance(sharding, jax.NamedSharding):
        return x
    place = jax.sharding.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    return replace(x, array=place(x.array, sharding))


def checkpoint(scope: Scope, *args: Value) -> list[Value] | None:
    params = scope.eqn.params
    if not params["differentiated"]:  # It must stay a checkpoint, for a gradient taken later.
        return None
    if params["prevent_cse"]:  # As JAX does, or XLA would keep the forward pass after all.
        held = [x for x in args if isinstance(x, Dense) and not (x.table or x.op or x.cause)]
        held = [x for x in held if x.aval.shape]
        arrays = lax.optimization_barrier([x.array for x in held])
        behind = {x: Dense(typed_like(a, x.aval)) for x, a in zip(held, arrays, strict=True)}
        args = tuple(behind.get(x, x) for x in args)  # type: ignore[arg-type]
    return call(scope, *args)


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
        inside += [Dense(x, outer.table) for x, outer in zip(sliced, xs, strict=True)]
        found[:] = scope.nested().run(body, [*map(isolated, consts), *inside])
        whole = lambda x: x.todense() if isinstance(x, Rows) else x.array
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


def while_loop(scope: Scope, *args: Value) -> list[Value]:
    """Its carry is dense, but a whole step inside its body is rewritten."""
    params = scope.eqn.params
    split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    starts = args[end:]
    found: list[Value] = []

    def run(jaxpr: Any, consts: Sequence[Value], carry: list[Array]) -> list[Array]:
        inside = [entering(x, start) for x, start in zip(carry, starts, strict=True)]
        found[:] = scope.nested().run(jaxpr, [*map(isolated, consts), *inside])
        return [scope.dense(x) for x in found]

    carry = lax.while_loop(
        lambda carry: run(params["cond_jaxpr"], args[:split], carry)[0],
        lambda carry: run(params["body_jaxpr"], args[split:end], carry),
        [scope.dense(x) for x in starts],
    )
    return [leaving(scope, x, [start]) for x, start in zip(carry, starts, strict=True)]
