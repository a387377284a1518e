"""`jx.sparsify`, and `jx.grad` and `jx.value_and_grad`, which are built on it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import jit_p

from jaxopt_ext._core import jax_internals, jaxprs
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._sparsify import tracing
from jaxopt_ext._sparsify.deferred.programs import Programs
from jaxopt_ext._sparsify.pipeline import rewrite
from jaxopt_ext._sparsify.rewriter import Rewriter, explaining
from jaxopt_ext._sparsify.tracing import Skeleton, Traced

P = ParamSpec("P")
T = TypeVar("T")

_TRACES_KEPT = 256  # A limit is needed, since each value of a Python number gets its own trace.

_OUTSIDE_JIT = (
    "jx.sparsify is outside jax.jit here, so the function runs one operation at a time and copies "
    "its tables. Put jx.jit in the place of both."
)


def sparsify(
    fn: Callable[P, T], *, strict: bool = False, tables: Callable[[str], bool] | None = None
) -> Callable[P, T]:
    """Makes `fn` hold the gradient of each table lookup as rows, so that it costs only those.

    This is the rewrite of `jx.jit`, for a function that something else compiles. Put it outside
    `jax.jit`, `nnx.jit` or `eqx.filter_jit`, and the two act as `jx.jit` does. Inside another
    transformation its results have to be plain arrays, so an optimizer that moves unused rows
    then passes over its table, and warns.

    A `RowSparse` argument looks to `fn` like its dense array. A result that is computed from one,
    and stays sparse, is a `RowSparse`.

    Args:
        fn: A function that JAX can trace. Leaves that are not arrays pass through unchanged, and
            mutations of Flax NNX arguments are carried out.
        strict, tables: As for `jx.jit`.

    Returns:
        A function with the arguments and the results of `fn`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxopt_ext as jx
        >>> @jx.sparsify
        ... @jax.jit(donate_argnums=0)
        ... def step(table, ids):
        ...     return table - 0.5 * jax.grad(lambda table: table[ids].sum())(table)
        >>> step(jnp.ones(3), jnp.array([1])).tolist()
        [1.0, 0.5, 1.0]
    """
    return _sparsified(fn, Rewriter(fn, strict, tables, is_decorator=True))


def accepting_rows(fn: Callable[P, T]) -> Callable[P, T]:
    """Lets a function of this package that is written for arrays take a `RowSparse`."""
    return _sparsified(fn, Rewriter(fn))


def value_and_grad(
    fun: Callable[..., object],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    **options: Any,
) -> Callable[..., PyTree]:
    """As `jax.value_and_grad`, but the leaf of a table that is only looked up is a `RowSparse`.

    Args:
        fun: A function that returns a scalar loss.
        argnums, has_aux, **options: As for `jax.value_and_grad`.

    Returns:
        A function with the arguments of `fun`, which returns its value and the gradient.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> loss = lambda table, ids: table[ids].sum()
        >>> value, grad = jx.value_and_grad(loss)(jnp.ones(1000), jnp.array([7, 3]))
        >>> float(value), grad.ids.tolist()
        (2.0, [7, 3])
    """
    dense = jax.value_and_grad(fun, argnums, has_aux, **options)
    return _sparsified(dense, Rewriter(fun, returns_rows=True))


def grad(
    fun: Callable[..., object],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    **options: Any,
) -> Callable[..., PyTree]:
    """As `jax.grad`, but the leaf of a table that is only looked up is a `RowSparse`.

    Args:
        fun: A function that returns a scalar loss.
        argnums, has_aux, **options: As for `jax.grad`.

    Returns:
        A function with the arguments of `fun`, which returns the gradient.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> grad = jx.grad(lambda table, ids: table[ids].sum())(jnp.ones(1000), jnp.array([7, 3]))
        >>> grad.ids.tolist(), grad.values.tolist()
        ([7, 3], [1.0, 1.0])
    """
    dense = jax.grad(fun, argnums, has_aux, **options)
    return _sparsified(dense, Rewriter(fun, returns_rows=True))


def _sparsified(fn: Callable[P, T], rewriter: Rewriter) -> Callable[P, T]:
    runner = _Runner(rewriter, is_compiled=hasattr(fn, "lower"))

    @functools.wraps(fn, updated=())
    def sparsified(*args: P.args, **kwargs: P.kwargs) -> T:
        return tracing.call_with_state(runner.call, fn, args, kwargs)

    return sparsified


class _Runner:
    """Traces a sparsified function when it is called, and runs the rewritten program.

    If the function `is_compiled`, as by `jax.jit`, its trace depends only on the types of its
    arguments, and so is cached. If that trace is a single `jit` call, it runs as under `jx.jit`.
    """

    def __init__(self, rewriter: Rewriter, is_compiled: bool) -> None:
        self._rewriter, self._is_compiled = rewriter, is_compiled
        self._traces: dict[object, Traced] = {}
        self._jits: weakref.WeakKeyDictionary[object, Programs] = weakref.WeakKeyDictionary()

    def call(self, fn: Callable[..., object], args: PyTree, kwargs: PyTree) -> PyTree:
        traced, options = self._trace(fn, args, kwargs), self._rewriter.options()
        eqns = traced.jaxpr.eqns
        jits = [eqn for eqn in eqns if eqn.primitive is jit_p]
        all_dense = not options.returns_rows and not any(map(is_row_sparse, traced.inputs))
        if len(jits) == len(eqns) == 1 and all_dense and jits[0].params["inline"] is not True:
            programs = self._programs(traced, jits[0])
            results = jaxprs.evaluate(traced.jaxpr, traced.inputs, lambda _, given: programs(given))
            return traced.result.filled(results)

        rewritten = rewrite(traced.jaxpr, traced.names, traced.inputs, options)
        self._rewriter.report(rewritten)
        inputs = jax.tree.leaves(traced.inputs)
        if any(isinstance(x, jax.core.Tracer) for x in inputs):
            return traced.result.filled(rewritten.run(inputs)[0])
        donates = any(any(eqn.params["donated_invars"]) for eqn in jits)
        if donates and rewritten.jaxpr is not traced.jaxpr:
            self._rewriter.warn_once("jit", _OUTSIDE_JIT)
        results, _ = rewritten.structure.unflatten(jaxprs.run_eagerly(rewritten.jaxpr, inputs))
        return traced.result.filled(results)

    def _trace(self, fn: Callable[..., object], args: PyTree, kwargs: PyTree) -> Traced:
        if not self._is_compiled or not jax_internals.is_outside_any_trace():
            with self._rewriter.tracing():
                return tracing.trace_call(fn, args, kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        inputs = [leaves[i] for i in tracing.arrays_in(None, leaves)]
        arrays = set(map(id, inputs))
        types = (jax.typeof(x) if id(x) in arrays else (type(x), x) for x in leaves)
        key = structure, jax_internals.trace_settings(), *types
        if key not in self._traces:
            with self._rewriter.tracing():
                traced = tracing.trace_call(fn, args, kwargs)
            if any(map(is_row_sparse, traced.inputs)):
                return traced
            if len(self._traces) == _TRACES_KEPT:
                self._traces.clear()
            self._traces[key] = replace(traced, inputs=[])
        return replace(self._traces[key], inputs=inputs)

    def _programs(self, traced: Traced, eqn: JaxprEqn) -> Programs:
        """Turns `sparsify(jit(f))` into `jx.jit(f)`, with the options of the `jit` in `eqn`."""
        inner = eqn.params["jaxpr"]
        # A program that is made for `explain` has extra markers, so it must not be kept.
        known = {} if explaining.value else self._jits
        if inner not in known:
            names = dict(zip(map(id, traced.jaxpr.jaxpr.invars), traced.names, strict=True))
            inner_names = [names.get(id(x), "a constant") for x in eqn.invars]
            leaves, structure = jax.tree.flatten(list(range(len(eqn.outvars))))
            result, own = Skeleton.of(structure, leaves, leaves), inner.replace()
            known[inner] = Programs(
                lambda inputs: Traced(own, inner_names, list(inputs), result),
                self._rewriter,
                eqn.params["name"],
                eqn.params["donated_invars"],
                **jax_internals.jit_options(eqn.params),
            )
        return known[inner]
