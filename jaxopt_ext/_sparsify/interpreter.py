"""Walks a jaxpr, and hands each equation that may concern a table to its rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxopt_ext._sparsify import (
    arithmetic,
    branches,
    calls,
    collectives,
    constants,
    lookups,
    loops,
    one_pass,
    optimizers,
    reductions,
    sums,
)
from jaxopt_ext._sparsify.row_wise import REDUCTIONS
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import Dense, Rows, Value

# A rule returns None to pass the equation on: to `arithmetic.by_rows`, and then to JAX.
RULES: dict[str, Callable[..., list[Value] | None]] = {
    "gather": lookups.gather,
    "dynamic_slice": lookups.dynamic_slice,
    "scatter-add": lookups.scatter_add,
    "dynamic_update_slice": lookups.dynamic_update_slice,
    "add": sums.add,
    "add_any": sums.add,
    "sub": sums.subtract,
    "convert_element_type": sums.convert,
    **dict.fromkeys(REDUCTIONS, reductions.reduce),
    "optimizer_step": optimizers.step,
    "on_listed_rows": optimizers.on_listed_rows,
    "psum": collectives.psum,
    "psum_invariant": collectives.psum,
    "shard_map": collectives.shard_map,
    "jit": calls.jit,
    "closed_call": calls.call,
    "remat2": calls.checkpoint,
    "cond": branches.cond,
    "scan": loops.scan,
    "while": loops.while_loop,
}


def evaluate(scope: Scope, closed: Any, args: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    consts = [constant(x) for x in getattr(closed, "consts", ())]
    env: dict[Any, Value] = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True)
    )
    read = lambda var: constant(var.val) if isinstance(var, Literal) else env[var]
    scope = replace(scope, producers={var: eqn for eqn in jaxpr.eqns for var in eqn.outvars})
    for eqn in one_pass.fused(jaxpr, env):
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        here = scope.at(eqn)
        traceback = (here.users_eqn or eqn).source_info.traceback
        with source_info_util.user_context(traceback, name_stack=names), eqn.ctx.manager:
            env.update(zip(eqn.outvars, _apply(here, [read(v) for v in eqn.invars]), strict=True))
    return [read(var) for var in jaxpr.outvars]


def _apply(scope: Scope, args: list[Value]) -> list[Value]:
    eqn = scope.eqn
    holds_gradient = any(isinstance(x, Rows) or x.cause for x in args)
    if holds_gradient or any(_has_length(e, scope.lengths) for e in (eqn, *equations_in(eqn))):
        rule = RULES.get(eqn.primitive.name)
        results = (rule and rule(scope, *args)) or arithmetic.by_rows(scope, args)
        if results:
            return results
    return constants.with_known_values(scope.eqn, args, scope.bind(args))


def _has_length(eqn: JaxprEqn, lengths: frozenset[int]) -> bool:
    shapes = (getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars))
    return any(shape and shape[0] in lengths for shape in shapes)


def constant(value: Any) -> Dense:
    if not isinstance(value, int | float | np.generic | np.ndarray) or np.ndim(value):
        return Dense(value, "a table that the function closes over", stored=True)
    return Dense(value, known=constants.as_stored(value, jax.typeof(value).dtype))


def equations_in(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    for jaxpr in jaxprs_in_params(eqn.params):
        yield from all_equations(jaxpr)


def all_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        yield from equations_in(eqn)
