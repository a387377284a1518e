"""Walking a jaxpr: the one evaluator, and the removal of dead code."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import partial_eval

V = TypeVar("V")

# JAX has an open and a closed kind, which it has merged in some versions.
AnyJaxpr = Any


def evaluate(
    jaxpr: AnyJaxpr,
    inputs: Sequence[V],
    apply: Callable[[JaxprEqn, list[V]], Sequence[V]],
    constant: Callable[[Any, Any], V] = lambda value, aval: value,
) -> list[V]:
    """Its results on values of any kind. `apply` gives those of each equation."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), opened(jaxpr)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, consts, strict=True):
        values[var] = constant(value, var.aval)

    def read(var: Any) -> V:
        return constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def bind(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """The results of an operation, from the parameters that its equation has."""
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def run_eagerly(jaxpr: AnyJaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Python takes each branch, since JAX would compile every `cond` that was newly traced."""

    def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "cond" and not isinstance(operands[0], jax.core.Tracer):
            results = run_eagerly(eqn.params["branches"][int(operands[0])], operands[1:])
            return list(map(jnp.array, results))  # A branch may return an operand, or a literal.
        with eqn.ctx.manager:
            return bind(eqn.primitive, operands, eqn.params)

    return evaluate(jaxpr, inputs, apply)


def pruned(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`fn`, traced once for such arguments, with no dead code."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    flat, results = jaxpr_as_fun(without_dead_code(closed)), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(results, flat(*jax.tree.leaves(args)))


def closure_converted(fn: Callable[..., list[Any]], *args: Any) -> tuple[Callable[..., Any], Any]:
    """A function of `(constants, *args)` that holds no tracer, and those constants."""
    closed = jax.make_jaxpr(fn)(*args)
    constants, inputs = list(closed.consts), jax.tree.leaves(args)
    opened_up = jax.make_jaxpr(partial(jax.core.eval_jaxpr, closed.jaxpr))(constants, *inputs)
    flat = jaxpr_as_fun(opened_up)
    return lambda *args: flat(*jax.tree.leaves(args)), constants


def run_with_derivative_of(closed: AnyJaxpr, other: AnyJaxpr, inputs: Sequence[Any]) -> list[Any]:
    """The results of `closed`. Whoever differentiates them gets `other`, which gives the same."""
    count = len(other.consts)

    @jax.custom_jvp
    def run(constants: list[Any], given: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *given[count:])

    def derivative(primals: Any, tangents: Any) -> Any:
        # A tangent of zero stays out: times an infinite slope it would be NaN.
        moving = {i: x for i, x in enumerate(tangents[1]) if not isinstance(x, SymbolicZero)}

        def run_other(changed: dict[int, Any]) -> list[Any]:
            given = [changed.get(i, x) for i, x in enumerate(primals[1])]
            return jax.core.eval_jaxpr(other.jaxpr, given[:count], *given[count:])

        return jax.jvp(run_other, ({i: primals[1][i] for i in moving},), (moving,))

    run.defjvp(derivative, symbolic_zeros=True)
    return run(list(closed.consts), [*other.consts, *_canonical(list(inputs))])


# Inside `jit`, JAX's `custom_jvp` fails on a NumPy array that `vmap` has batched.
_canonical = jax.jit(lambda arrays: arrays, inline=True)


def equations(closed: AnyJaxpr) -> Iterator[JaxprEqn]:
    """All of them, at any depth."""
    for eqn in opened(closed).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def without_dead_code(closed: AnyJaxpr) -> AnyJaxpr:
    used = [True] * len(closed.out_avals)
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)
    return closed.replace(jaxpr=jaxpr)


def opened(closed: AnyJaxpr) -> AnyJaxpr:
    return getattr(closed, "jaxpr", closed)
