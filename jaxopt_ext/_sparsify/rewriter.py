"""The settings for rewriting one of the user's functions, and the warnings already given for it."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import jax

from jaxopt_ext._core import jax_internals
from jaxopt_ext._kernels.primitive import not_outermost
from jaxopt_ext._sparsify.analysis.lag import Reach
from jaxopt_ext._sparsify.pipeline import RewriteOptions, Rewritten
from jaxopt_ext._sparsify.report import reports
from jaxopt_ext._sparsify.report.copies import WrittenArgument, reports_of_copies
from jaxopt_ext._sparsify.report.reports import Report

# While `explain` runs, the listener that each rewrite reports to. It is part of the key of JAX's
# caches, so a function that was already jitted is traced again.
explaining = jax.make_user_context(None)

# True while a function under `jx.jit` or `jx.sparsify` is being traced.
is_sparsifying = ContextVar("is_sparsifying", default=False)


def is_outermost() -> bool:
    """Whether a call that is made now gives its results to the user, and not to another trace."""
    listener = explaining.value
    return listener.is_calling() if listener else jax_internals.is_outside_any_trace()


class Rewriter:
    """Chooses the options of each rewrite of `fn`, and reports what the rewrite found.

    `is_decorator` is true for `jx.jit` and `jx.sparsify`, and false for `jx.grad` and `jx.chain`.
    With `returns_rows`, a result that is held as rows is returned as a `RowSparse`.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        strict: bool = False,
        tables: Callable[[str], bool] | None = None,
        is_decorator: bool = False,
        returns_rows: bool = False,
    ) -> None:
        if tables is not None and not callable(tables):
            raise TypeError(
                f"tables must be a function from a leaf's name to a bool, not {tables!r}. "
                "Pass, for instance, lambda name: 'embedding' in name."
            )
        code = getattr(inspect.unwrap(fn), "__code__", None)
        line = f"{code.co_filename}:{code.co_firstlineno}" if code else "the end of the function"
        self._options = RewriteOptions(line, returns_rows, tables)
        self._strict, self._is_decorator = strict, is_decorator
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        token = is_sparsifying.set(is_sparsifying.get() or self._is_decorator)
        try:
            yield
        finally:
            is_sparsifying.reset(token)

    def options(self, defers: bool = False) -> RewriteOptions:
        """`defers` tells whether the function can return deferred arrays."""
        if defers:
            reach = Reach.CALLS
        elif self._is_decorator and not is_sparsifying.get():
            reach = Reach.LOOPS
        else:
            reach = Reach.NOWHERE
        return self._options._replace(tags_tables=bool(explaining.value), reach=reach)

    def report(self, rewritten: Rewritten) -> None:
        """Warns about each slow table that it has not yet warned about, or raises if strict."""
        if explaining.value:
            explaining.value.hear(rewritten, self._is_decorator)
            return
        new = [(str(x), own) for x, own in rewritten.reports.items() if x.name not in self._warned]
        is_rejected = rewritten.all_rejected and "tables" not in self._warned
        self._tell(new, [reports.nothing_accepted(rewritten.all_rejected)] if is_rejected else [])
        self._warned.update(table.name for table in rewritten.reports)
        if rewritten.all_rejected:
            self._warned.add("tables")
        for notice in rewritten.notices:
            self.warn_once(notice, notice)
        if rewritten.settled:
            self.warn_once("outermost", not_outermost(reports.some_of(rewritten.settled)))

    def report_copies(
        self,
        lowered: jax.stages.Lowered,
        compiled: jax.stages.Compiled,
        written: Sequence[WrittenArgument],
    ) -> None:
        """Does as `report`, for the arguments that XLA copies."""
        found = reports_of_copies(lowered, compiled, written)
        self._tell([x for x in found.items() if x[0] not in self._warned])
        self._warned.update(found)

    def _tell(self, found: Sequence[tuple[str, Report]], more_errors: Sequence[str] = ()) -> None:
        errors = [*reports.messages(x for x in found if x[1].is_error), *more_errors]
        notices = reports.messages(x for x in found if not x[1].is_error)
        if self._strict and errors:
            raise ValueError("\n".join(errors))
        for message in (*errors, *notices):
            warnings.warn(message, stacklevel=3)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=3)
