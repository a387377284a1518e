"""`jx.explain`, which reports what a step costs without running it.

It traces the step while listening to every rewrite inside it, which gives a verdict on each table.
It then reads the rewritten program: `extent.py` finds the arrays that grow with each table, and
`operations.py` lists the operations on those arrays and the backend of each optimizer step.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import jax

from jaxopt_ext._core.jax_internals import trace_state
from jaxopt_ext._core.sharding import concrete_sharding
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._host.filling import handle_of
from jaxopt_ext._kernels.primitive import not_outermost
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.api import sparsify
from jaxopt_ext._sparsify.deferred.jit import Jitted, Stop
from jaxopt_ext._sparsify.explain import operations
from jaxopt_ext._sparsify.explain.extent import Extent
from jaxopt_ext._sparsify.pipeline import Rewritten
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.report import reports
from jaxopt_ext._sparsify.report.copies import WrittenArgument, reports_of_copies
from jaxopt_ext._sparsify.report.reports import Report
from jaxopt_ext._sparsify.rewriter import Rewriter, explaining
from jaxopt_ext._sparsify.tracing import Traced, arrays_in, call_with_state, trace_call


@dataclass(eq=False)
class _Listener:
    """Gathers what every rewrite inside a function has found."""

    verdicts: dict[Table, str] = field(default_factory=dict)
    untrained: list[Table] = field(default_factory=list)
    passed_on: list[Table] = field(default_factory=list)  # Given to `jx.chain` as a `RowSparse`.
    stepped: set[Table] = field(default_factory=set)  # Updated by an optimizer of ours.
    without_kernel: dict[Table, str] = field(default_factory=dict)
    traffic: dict[Table, Sequence[str]] = field(default_factory=dict)
    named_by_user: set[Table] = field(default_factory=set)  # Named after the user's arguments.
    all_rejected: Sequence[str] = ()  # The names offered to `tables`, if it accepted none.
    is_decorated: bool = False  # Whether the function has a `jx.jit` or `jx.sparsify` of its own.
    # The programs that still have to be compiled, to see whether they copy these arguments.
    programs: list[tuple[jax.stages.Traced, Sequence[WrittenArgument]]] = field(
        default_factory=list
    )
    shardings: dict[object, jax.NamedSharding] = field(default_factory=dict)  # By shape and dtype.
    caller: object = None  # The trace in which the function itself is called.

    def is_calling(self) -> bool:
        """Whether the only trace around the current call is that of `explain`."""
        return self.caller == trace_state()

    def sharding_of(self, leaf: PyTree) -> jax.NamedSharding | None:
        """The arguments have become tracers, so the sharding of each is found by its type."""
        return self.shardings.get((getattr(leaf, "shape", None), getattr(leaf, "dtype", None)))

    def described(self, leaf: PyTree) -> PyTree:
        """Describes an operand with its sharding, which XLA needs to update it in place."""
        aval, sharding = jax.typeof(leaf), self.sharding_of(leaf)
        meshes = [x.mesh for x in self.shardings.values()]
        if meshes and aval.sharding.mesh.explicit_axes and not aval.sharding.mesh.auto_axes:
            sharding = jax.NamedSharding(meshes[0], aval.sharding.spec)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding) if sharding else leaf

    def hear(self, rewritten: Rewritten, is_decorator: bool) -> None:
        self.is_decorated |= is_decorator
        self.all_rejected = rewritten.all_rejected or self.all_rejected
        survey = rewritten.survey
        if survey is None:
            return
        self.without_kernel |= rewritten.without_kernel
        self.traffic |= rewritten.traffic
        trained = set(survey.gradients.values())
        for table in survey.tables:
            if table.is_rejected:
                continue
            is_chains_argument = table.is_declared and not is_decorator
            if is_chains_argument and table not in rewritten.reports:
                self.passed_on.append(table)
            elif table in rewritten.settled and table not in rewritten.reports:
                self.verdicts[table] = f"sparse, but {not_outermost('it')}"
            elif table in rewritten.reports or table in trained:
                self.verdicts[table] = str(rewritten.reports.get(table, "sparse"))
            elif table.lookups:
                self.untrained.append(table)
        for optimizer_input in survey.updates.optimizer_inputs:
            if role(optimizer_input.node) == Role.OPTIMIZER:
                self.stepped.update(survey.tables_of(optimizer_input.gradient))
        if is_decorator:
            self.named_by_user.update(survey.tables)


def explain(fn: Callable[..., object]) -> Callable[..., str]:
    """Reports what a step costs under `jx.jit`, without running it.

    For each table, the report says whether its gradient is sparse and which implementation updates
    it, with the reasons, and what each device sends if the table is split by rows. It then lists
    every operation on an array as large as a table, with its line, the tables that are not
    donated, and those of 1 MiB or more that XLA copies.

    Args:
        fn: The step. Pass the jitted one, so that its donation can be seen.

    Returns:
        A function that takes the arguments of `fn`, or their shapes, and returns the report.

    Example:
        >>> import jax, jax.numpy as jnp, jaxopt_ext as jx
        >>> @jx.jit(donate_argnums=0)
        ... def step(table, ids):
        ...     return table - jax.grad(lambda table: table[ids].sum())(table)
        >>> print(jx.explain(step)(jnp.ones((1000, 8)), jnp.array([1])))
        Tables:
          table [1000, 8]: sparse
        Table-sized operations: none
        Donation: complete
    """

    def report(*args: object, **kwargs: object) -> str:
        traced, heard = _trace(fn, args, kwargs)
        if not heard.is_decorated:
            traced, heard = _trace(_decorated(fn), args, kwargs)
        return "\n".join(_lines(traced, heard))

    return report


def _decorated(fn: Callable[..., object]) -> Callable[..., object]:
    if hasattr(fn, "lower"):
        return sparsify(fn)
    return Jitted(fn, Rewriter(fn, is_decorator=True), {}, choose=arrays_in)


def _trace(fn: Callable[..., object], args: PyTree, kwargs: PyTree) -> tuple[Traced, _Listener]:
    listener = _Listener()

    @functools.wraps(fn, updated=())
    def called(*args: object, **kwargs: object) -> object:
        listener.caller = trace_state()
        return fn(*args, **kwargs)

    def stop(pure: Callable[..., object], args: PyTree, kwargs: PyTree) -> NoReturn:
        for leaf in jax.tree.leaves((args, kwargs)):
            sharding = concrete_sharding(leaf)
            if isinstance(sharding, jax.NamedSharding) and not sharding.is_fully_replicated:
                listener.shardings[leaf.shape, leaf.dtype] = sharding
        args, kwargs = jax.tree.map(_as_if_on_device, (args, kwargs))
        raise Stop(trace_call(pure, args, kwargs, rows_look_dense=False))

    try:
        with explaining(listener):
            call_with_state(stop, called, args, kwargs)
    except Stop as stopped:
        (traced,) = stopped.args
    return traced, listener


def _as_if_on_device(leaf: object) -> object:
    handle = handle_of(leaf)
    return handle.type if handle else leaf


def _lines(traced: Traced, heard: _Listener) -> Iterator[str]:
    shapes = {table.variable.shape for table in heard.verdicts}
    by_hand = [table for table in heard.passed_on if table.variable.shape not in shapes]
    verdicts = heard.verdicts | dict.fromkeys(by_hand, "sparse")
    verdicts = verdicts or dict.fromkeys(heard.untrained, "no gradient")
    if not verdicts:
        rejected = heard.all_rejected
        yield reports.nothing_accepted(rejected) if rejected else "No table is looked up."
        return
    extent = Extent(traced, list(verdicts), heard.named_by_user)
    # Nested rewrites may each have seen a table. It is sparse only if all of them say so.
    by_name: dict[str, str] = {}
    for table, verdict in verdicts.items():
        if by_name.get(extent.titles[table], "sparse") == "sparse":
            by_name[extent.titles[table]] = verdict
    yield "Tables:"
    yield from (f"  {title}: {verdict}" for title, verdict in by_name.items())
    stepped = [x for x in verdicts if x in heard.stepped]
    without_kernel = {x: why for x, why in heard.without_kernel.items() if x in verdicts}
    yield from operations.implementations(traced, extent, stepped, without_kernel)
    yield from _traffic(heard)
    yield from operations.table_sized(extent)
    yield from _donation(traced, extent)
    yield from _copies(heard)


def _traffic(heard: _Listener) -> Iterator[str]:
    lines = [f"  {table.name}, {x}" for table, own in heard.traffic.items() for x in own]
    if lines:
        yield "Each device sends:"
        yield from lines


def _copies(heard: _Listener) -> Iterator[str]:
    found: dict[str, Report] = {}
    for program, written in heard.programs:
        arguments, _ = program.args_info
        if donated := [x for x in written if x.is_large and arguments[x.position].donated]:
            lowered = program.lower()
            found |= reports_of_copies(lowered, lowered.compile(), donated)
    if found:
        yield "Donated, but copied:"
        yield from (f"  {title}: {report}" for title, report in found.items())


def _donation(traced: Traced, extent: Extent) -> Iterator[str]:
    jaxpr, program = traced.jaxpr.jaxpr, extent.flow.program
    donated = {
        id(var)
        for eqn in jaxpr.eqns
        for var, flag in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if flag
    }
    results = {(extent.owners[x], x.shape) for x in program.outputs if x in extent.owners}
    missing = [
        name
        for name, var, x in zip(traced.names, jaxpr.invars, program.inputs, strict=True)
        if (extent.owners.get(x), x.shape) in results and id(var) not in donated
    ]
    if not missing:
        yield "Donation: complete"
        return
    yield "Not donated, and so copied on every call (pass donate_argnums to jx.jit):"
    yield from (f"  {name}" for name in missing)
