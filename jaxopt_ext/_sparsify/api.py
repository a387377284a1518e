"""`sparsify`, and the gradient functions that are built on it."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from jaxopt_ext._core.jaxprs import AnyJaxpr, run_eagerly
from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._sparsify.pipeline import RewriteOptions, Rewritten, rewrite
from jaxopt_ext._sparsify.report import reports
from jaxopt_ext._sparsify.tracing import Traced, call_with_state

P = ParamSpec("P")
T = TypeVar("T")

# While `explain` runs, what it wants to be told of each rewrite. It is part of the key of JAX's
# caches, so a function that was already jitted is traced again.
explaining = jax.make_user_context(None)

# While a function that the user has sparsified is traced.
is_sparsifying = ContextVar("is_sparsifying", default=False)

_OUTSIDE_JIT = (
    "jx.sparsify is outside jax.jit here, so the function runs one operation at a time and copies "
    "its tables. Put jax.jit outside jx.sparsify."
)


def sparsify(
    fn: Callable[P, T], *, strict: bool = False, tables: Callable[[str], bool] | None = None
) -> Callable[P, T]:
    """Makes `fn` hold the gradient of each table lookup as rows, so that it costs only those.

    Decorate a whole training step, inside `jax.jit`, and donate the parameters and the state.
    Operations that keep zero rows zero act on the rows, the optimizers of this package receive
    the rows, and anything else gets the dense array. The rows that are not looked up are not
    touched, but `fn` reads and writes them as the dense optimizer would have them.

    A `RowSparse` argument looks to `fn` like its dense array. A result that is computed from one,
    and stays sparse, is a `RowSparse`.

    Args:
        fn: A function that JAX can trace. Leaves that are not arrays pass through unchanged, and
            mutations of Flax NNX arguments are carried out.
        strict: Whether to raise, instead of warning once, if a table's gradient is made dense.
        tables: From a leaf's name, as `explain` prints it, to whether it is a table. One that it
            accepts is a table even in a step that does not look it up: a zero gradient lists no
            rows, and a dense one is reported. One that it rejects stays dense, in silence.
            If it accepts no table, that is reported.

    Returns:
        A function with the arguments and the results of `fn`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxopt_ext as jx
        >>> @jax.jit(donate_argnums=0)
        ... @jx.sparsify
        ... def step(table, ids):
        ...     return table - 0.5 * jax.grad(lambda table: table[ids].sum())(table)
        >>> step(jnp.ones(3), jnp.array([1])).tolist()
        [1.0, 0.5, 1.0]
    """
    if tables is not None and not callable(tables):
        raise TypeError(
            f"tables must be a function from a leaf's name to a bool, not {tables!r}. "
            "Pass, for instance, lambda name: 'embedding' in name."
        )
    return _sparsified(fn, _Rewriter(fn, strict, accepts=tables, is_decorator=True))


def accepting_rows(fn: Callable[P, T]) -> Callable[P, T]:
    """`sparsify`, for a function of this package that is given a `RowSparse`."""
    return _sparsified(fn, _Rewriter(fn))


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Callable[..., Any]:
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
    return _sparsified(dense, _Rewriter(fun, returns_rows=True))


def grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Callable[..., Any]:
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
    return _sparsified(dense, _Rewriter(fun, returns_rows=True))


def _sparsified(fn: Callable[P, T], rewriter: "_Rewriter") -> Callable[P, T]:
    @functools.wraps(fn, updated=())
    def sparsified(*args: P.args, **kwargs: P.kwargs) -> T:
        token = is_sparsifying.set(is_sparsifying.get() or rewriter.is_decorator)
        try:
            return call_with_state(rewriter.run, fn, args, kwargs)
        finally:
            is_sparsifying.reset(token)

    return sparsified


class _Rewriter:
    """Rewrites each trace of one function, and reports each table once."""

    def __init__(
        self,
        fn: Callable[..., Any],
        strict: bool = False,
        is_decorator: bool = False,
        **options: Any,
    ) -> None:
        code = getattr(inspect.unwrap(fn), "__code__", None)
        line = f"{code.co_filename}:{code.co_firstlineno}" if code else "the end of the function"
        self.options = RewriteOptions(line, **options)
        self.strict, self.is_decorator = strict, is_decorator
        self.warned: set[str] = set()
        self.rewritten_jits: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def run(self, traced: Traced) -> list[Any]:
        eqns = traced.jaxpr.eqns
        jits = [eqn for eqn in eqns if eqn.primitive.name == "jit"]
        all_dense = not self.options.returns_rows and not any(map(is_row_sparse, traced.inputs))
        if len(jits) == len(eqns) == 1 and all_dense and jits[0].params["inline"] is not True:
            return jaxpr_as_fun(self._inside_jit(traced))(*traced.inputs)
        jaxpr, results, *_ = self._rewrite(traced.jaxpr, traced.names, traced.inputs)
        eager = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(traced.inputs))
        donates = any(any(eqn.params["donated_invars"]) for eqn in jits)
        if eager and donates and jaxpr is not traced.jaxpr and "jit" not in self.warned:
            warnings.warn(_OUTSIDE_JIT, stacklevel=2)
            self.warned.add("jit")
        inputs = jax.tree.leaves(traced.inputs)
        return results.unflatten(
            run_eagerly(jaxpr, inputs) if eager else jaxpr_as_fun(jaxpr)(*inputs)
        )

    def _inside_jit(self, traced: Traced) -> Any:
        """For `sparsify(jit(f))`: keeps the `jit`, with its donation, and rewrites it once."""
        outer = traced.jaxpr
        (eqn,) = outer.eqns
        inner = eqn.params["jaxpr"]
        # What is rewritten for `explain` carries tags, and is not kept.
        cache = {} if explaining.value else self.rewritten_jits
        if inner not in cache:
            names = dict(zip(map(id, outer.jaxpr.invars), traced.names, strict=True))
            inner_names = [names.get(id(x), "a constant") for x in eqn.invars]
            rewritten = self._rewrite(inner, inner_names, inner.in_avals).jaxpr
            cache[inner] = None if rewritten is inner else rewritten
        if cache[inner] is None:
            return outer
        eqn = eqn.replace(params=eqn.params | {"jaxpr": cache[inner]})
        return outer.replace(jaxpr=outer.jaxpr.replace(eqns=[eqn]))

    def _rewrite(self, jaxpr: AnyJaxpr, names: Sequence[str], inputs: Sequence[Any]) -> Rewritten:
        listener = explaining.value
        rewritten = rewrite(jaxpr, names, inputs, self.options._replace(tags_tables=bool(listener)))
        if listener:
            listener.hear(rewritten, self.is_decorator)
            return rewritten
        self._report(rewritten)
        return rewritten

    def _report(self, rewritten: Rewritten) -> None:
        new = {
            str(x): report for x, report in rewritten.reports.items() if x.name not in self.warned
        }
        errors = reports.messages(x for x in new.items() if x[1].is_dense)
        notices = reports.messages(x for x in new.items() if not x[1].is_dense)
        if rewritten.all_rejected and "tables" not in self.warned:
            errors.append(reports.nothing_accepted(rewritten.all_rejected))
        if self.strict and errors:
            raise ValueError("\n".join(errors))
        for message in errors + notices:
            warnings.warn(message, stacklevel=2)
        self.warned.update(table.name for table in rewritten.reports)
        if rewritten.all_rejected:
            self.warned.add("tables")
