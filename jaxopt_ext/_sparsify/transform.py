"""`sparsify`, and the gradient functions that are built on it."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval

from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._sparsify import interpreter, lookups
from jaxopt_ext._sparsify.findings import RETURNED, Cause, Findings
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.tracing import Traced, call_with_state
from jaxopt_ext._sparsify.values import Dense, Rows, Value, is_sparse, whole

P = ParamSpec("P")
T = TypeVar("T")

# While `explain` runs, an object with a list of `findings`. It is part of the key of JAX's
# caches, so a function that was already jitted is traced again.
explaining = jax.make_user_context(None)


def sparsify(fn: Callable[P, T], *, strict: bool = False) -> Callable[P, T]:
    """Makes `fn` hold the gradient of each table lookup as rows, so that it costs only those.

    Decorate a whole training step, inside `jax.jit`, and donate the parameters and the state.
    Operations that keep zero rows zero act on the rows, the optimizers of this package receive
    the rows, and anything else gets the dense array. Only a `lazy=True` optimizer can tell the
    difference: for it, a row that was looked up is listed.

    A `RowSparse` argument looks to `fn` like its dense array. A result that is computed from one,
    and stays sparse, is a `RowSparse`.

    >>> import jax, jax.numpy as jnp, jaxopt_ext as jx
    >>> @jax.jit(donate_argnums=0)
    ... @jx.sparsify
    ... def step(table, ids):
    ...     return table - 0.5 * jax.grad(lambda table: table[ids].sum())(table)
    >>> step(jnp.ones(3), jnp.array([1])).tolist()
    [1.0, 0.5, 1.0]

    Args:
        fn: A function that JAX can trace. Leaves that are not arrays pass through unchanged, and
            mutations of Flax NNX arguments are carried out.
        strict: Whether to raise, instead of warning once, if a table's gradient is made dense.
    """
    return _sparsified(fn, _Rewriter(fn, strict))


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, but the leaf of a table that is only looked up is a `RowSparse`."""
    dense = jax.value_and_grad(fun, argnums, has_aux, **options)
    return _sparsified(dense, _Rewriter(fun, strict=False, returns_rows=True))


def grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Callable[..., Any]:
    """As `jax.grad`, but the leaf of a table that is only looked up is a `RowSparse`."""
    dense = jax.grad(fun, argnums, has_aux, **options)
    return _sparsified(dense, _Rewriter(fun, strict=False, returns_rows=True))


def _sparsified(fn: Callable[P, T], rewriter: "_Rewriter") -> Callable[P, T]:
    @functools.wraps(fn, updated=())
    def sparsified(*args: P.args, **kwargs: P.kwargs) -> T:
        return call_with_state(rewriter.run, fn, args, kwargs)

    return sparsified


class _Rewriter:
    def __init__(self, fn: Callable[..., Any], strict: bool, returns_rows: bool = False) -> None:
        self.fn, self.strict, self.returns_rows = fn, strict, returns_rows
        self.warned: set[str] = set()
        self.rewritten_jits: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def run(self, traced: Traced) -> list[Any]:
        eqns = traced.jaxpr.eqns
        jits = [eqn for eqn in eqns if eqn.primitive.name == "jit"]
        all_dense = not self.returns_rows and not any(map(is_row_sparse, traced.inputs))
        if len(jits) == len(eqns) == 1 and all_dense and jits[0].params["inline"] is not True:
            return jaxpr_as_fun(self._inside_jit(traced))(*traced.inputs)
        jaxpr, results = self.rewrite(traced.jaxpr, traced.names, traced.inputs)
        eager = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(traced.inputs))
        donates = any(any(eqn.params["donated_invars"]) for eqn in jits)
        if eager and donates and jaxpr is not traced.jaxpr:
            self._warn_once(
                "jit",
                "jx.sparsify is outside jax.jit here, so the function runs one operation at a "
                "time and copies its tables. Put jax.jit outside jx.sparsify.",
            )
        return results.unflatten(jaxpr_as_fun(jaxpr)(*jax.tree.leaves(traced.inputs)))

    def _inside_jit(self, traced: Traced) -> Any:
        """For `sparsify(jit(f))`: keeps the `jit`, with its donation, and rewrites it once."""
        outer = traced.jaxpr
        (eqn,) = outer.eqns
        inner = eqn.params["jaxpr"]
        if inner not in self.rewritten_jits or explaining.value:
            names = dict(zip(outer.jaxpr.invars, traced.names, strict=True))
            inner_names = [
                next((n for v, n in names.items() if v is x), "a constant") for x in eqn.invars
            ]
            rewritten, _ = self.rewrite(inner, inner_names, inner.in_avals)
            self.rewritten_jits[inner] = None if rewritten is inner else rewritten
        if self.rewritten_jits[inner] is None:
            return outer
        eqn = eqn.replace(params=eqn.params | {"jaxpr": self.rewritten_jits[inner]})
        return outer.replace(jaxpr=outer.jaxpr.replace(eqns=[eqn]))

    def rewrite(self, jaxpr: Any, names: Sequence[str], inputs: Sequence[Any]) -> tuple[Any, Any]:
        """The sparse jaxpr, over the leaves of `inputs`, and the structure of its results."""
        unchanged = jaxpr, jax.tree.structure([0] * len(jaxpr.out_avals))
        given = {n: x for n, x in zip(names, inputs, strict=True) if is_row_sparse(x)}
        lengths = lookups.looked_up_lengths(interpreter.all_equations(jaxpr))
        lengths |= {x.num_rows for x in given.values()}
        if not lengths:
            return unchanged
        findings = Findings(
            {n: x.shape for n, x in given.items()}, set(given), rewritten=bool(given)
        )

        def result(x: Value) -> Any:
            if isinstance(x, Rows) and is_sparse(x) and (self.returns_rows or x.table in given):
                return x.to_row_sparse()
            cause = x.cause
            if isinstance(x, Rows):
                cause = cause or Cause(x.table, "returning it", self._definition(), RETURNED)
            if cause:
                findings.dense.setdefault(cause.table, cause)
            return whole(x)

        def sparse(*inputs: Any) -> list[Any]:
            args = [
                Rows.of(x, aval, name) if is_row_sparse(x) else Dense(x, name, stored=True)
                for x, aval, name in zip(inputs, jaxpr.in_avals, names, strict=True)
            ]
            scope = Scope(interpreter.evaluate, frozenset(lengths), findings)
            return [result(x) for x in scope.run(jaxpr, args)]

        rewritten, shapes = jax.make_jaxpr(sparse, return_shape=True)(*inputs)
        self._report(findings)
        if not findings.rewritten:
            return unchanged
        return without_dead_code(rewritten), jax.tree.structure(shapes)

    def _definition(self) -> str:
        code = getattr(self.fn, "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else "the end of the function"

    def _report(self, findings: Findings) -> None:
        if explaining.value:
            explaining.value.findings.append(findings)
            return
        for table, cause in findings.dense.items():
            message = f"The gradient of {table} is {cause}"
            if self.strict:
                raise ValueError(message)
            self._warn_once(table, message)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self.warned:
            warnings.warn(message, stacklevel=2)
            self.warned.add(subject)


def without_dead_code(closed: Any) -> Any:
    used = [True] * len(closed.out_avals)
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)
    return closed.replace(jaxpr=jaxpr)
