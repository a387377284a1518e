"""Helpers for jaxprs: evaluating them on values of any kind, and removing their dead code."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxopt_ext._core.jax_internals import as_remat2

V = TypeVar("V")

# A `Jaxpr` or a `ClosedJaxpr`. They are one class in newer versions of JAX, so no type fits all.
AnyJaxpr = Any


def evaluate(
    jaxpr: AnyJaxpr,
    inputs: Sequence[V],
    apply: Callable[[JaxprEqn, list[V]], Sequence[V]],
    constant: Callable[[Any, Any], V] = lambda value, aval: value,
) -> list[V]:
    """Runs a jaxpr, where `apply` computes each equation and `constant` wraps each constant."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), opened(jaxpr)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, consts, strict=True):
        values[var] = constant(value, var.aval)

    def read(var: Var | Literal) -> V:
        return constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def bind(primitive: Primitive, operands: Sequence[object], params: dict[str, Any]) -> list[Any]:
    """Binds a primitive with the parameters that its equation has, and lists the results."""
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def run_eagerly(jaxpr: AnyJaxpr, inputs: Sequence[Array]) -> list[Array]:
    """Runs a jaxpr without compiling it. JAX would compile each `cond`, so Python takes those."""

    def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        if eqn.primitive is lax.cond_p and not isinstance(operands[0], jax.core.Tracer):
            results = run_eagerly(eqn.params["branches"][int(operands[0])], operands[1:])
            return list(map(jnp.array, results))  # A branch may return an operand, or a literal.
        with eqn.ctx.manager:
            return bind(eqn.primitive, operands, eqn.params)

    return evaluate(jaxpr, inputs, apply)


def pruned(fn: Callable[..., object], *args: object) -> Callable[..., Any]:
    """Traces `fn` once on `args`, and returns it without its dead code."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    flat, results = jaxpr_as_fun(without_dead_code(closed)), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(results, flat(*jax.tree.leaves(args)))


def closure_converted(
    fn: Callable[..., list[Array]], *args: object
) -> tuple[Callable[..., list[Array]], list[Array]]:
    """Returns `fn` as a function of `(constants, *args)` with no closure, and those constants."""
    closed = jax.make_jaxpr(fn)(*args)
    constants, inputs = list(closed.consts), jax.tree.leaves(args)
    opened_up = jax.make_jaxpr(partial(jax.core.eval_jaxpr, closed.jaxpr))(constants, *inputs)
    flat = jaxpr_as_fun(opened_up)
    return lambda *args: flat(*jax.tree.leaves(args)), constants


def run_with_derivative_of(
    closed: AnyJaxpr, other: AnyJaxpr, inputs: Sequence[Array]
) -> list[Array]:
    """Runs `closed`, but differentiates as `other`, which has to give the same results."""
    count = len(other.consts)

    @jax.custom_jvp
    def run(constants: list[Array], given: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *given[count:])

    def derivative(
        primals: Sequence[list[Array]], tangents: Sequence[list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        # Leave out the tangents that are zero: times an infinite slope they would give NaN.
        moving = {i: x for i, x in enumerate(tangents[1]) if not isinstance(x, SymbolicZero)}

        def run_other(changed: dict[int, Array]) -> list[Array]:
            given = [changed.get(i, x) for i, x in enumerate(primals[1])]
            return jax.core.eval_jaxpr(other.jaxpr, given[:count], *given[count:])

        return jax.jvp(run_other, ({i: primals[1][i] for i in moving},), (moving,))

    run.defjvp(derivative, symbolic_zeros=True)
    return run(list(closed.consts), [*other.consts, *_canonical(list(inputs))])


# Inside `jit`, JAX's `custom_jvp` fails on a NumPy array that `vmap` has batched.
_canonical = jax.jit(lambda arrays: arrays, inline=True)


def equations(closed: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations of a jaxpr, and once those of each distinct jaxpr inside it."""

    def inside(jaxpr: AnyJaxpr) -> Iterator[AnyJaxpr]:
        return (x for eqn in jaxpr.eqns for x in jaxprs_in_params(as_remat2(eqn).params))

    seen, waiting = {opened(closed)}, [opened(closed)]
    while waiting:
        jaxpr = waiting.pop()
        yield from map(as_remat2, jaxpr.eqns)
        new = [x for x in dict.fromkeys(map(opened, inside(jaxpr))) if x not in seen]
        seen.update(new)
        waiting += new


def without_dead_code(closed: AnyJaxpr) -> AnyJaxpr:
    used = [True] * len(closed.out_avals)
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)
    return closed.replace(jaxpr=jaxpr)


def opened(closed: AnyJaxpr) -> AnyJaxpr:
    return getattr(closed, "jaxpr", closed)
