"""From a dense program to a sparse one, in five stages."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._core.graph import Body, Variable
from jaxopt_ext._core.graph_builder import to_graph
from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._kernels import sums
from jaxopt_ext._row_sparse import RowSparse, is_row_sparse
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.analysis.survey.lookups import READS
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.interpret import interpreter
from jaxopt_ext._sparsify.interpret.findings import Findings, Obstacle
from jaxopt_ext._sparsify.interpret.rows import Rows, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.passes import guards, one_pass, row_rules, skipped_updates
from jaxopt_ext._sparsify.passes.catch_up import scaling
from jaxopt_ext._sparsify.passes.catch_up.positions import Positions
from jaxopt_ext._sparsify.passes.shared_norms import with_shared_norms
from jaxopt_ext._sparsify.primitives import TABLE, Role
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.steps import asks_for_xla
from jaxopt_ext._sparsify.report import audit
from jaxopt_ext._sparsify.report.reports import Report, Reporter

_LOOKUPS = {*READS, *(name for name, x in TABLE.items() if x.role == Role.SPARSE_PRODUCT)}
_WORK = {*_LOOKUPS, "optimizer_step"}


class RewriteOptions(NamedTuple):
    definition: str  # The line of the function.
    returns_rows: bool = False  # For every gradient, not only for what comes from a `RowSparse`.
    accepts: Callable[[str], bool] | None = None
    tags_tables: bool = False


class Rewritten(NamedTuple):
    jaxpr: AnyJaxpr  # Over the leaves of the inputs. The original, if nothing was to be done.
    structure: PyTreeDef  # Of its results, among which there may be a `RowSparse`.
    survey: Survey | None = None
    reports: Mapping[Table, Report] = MappingProxyType({})
    all_rejected: Sequence[str] = ()  # The names that `accepts` was offered, if it took no table.
    without_kernel: Mapping[Table, str] = MappingProxyType({})  # On rows, but in XLA, and why.


def rewrite(
    jaxpr: AnyJaxpr,
    names: Sequence[str],
    inputs: Sequence[Array | RowSparse],
    options: RewriteOptions,
) -> Rewritten:
    unchanged = Rewritten(jaxpr, jax.tree.structure([0] * len(jaxpr.out_avals)))
    has_work = any(eqn.primitive.name in _WORK for eqn in jaxprs.equations(jaxpr))
    if not (has_work or options.accepts or any(map(is_row_sparse, inputs))):
        return unchanged

    # 1. primitives/ describes each node of the graph.
    program, findings = to_graph(jaxpr), Findings()
    given = [v for v, x in zip(program.inputs, inputs, strict=True) if is_row_sparse(x)]
    by_variable = dict(zip(program.inputs, names, strict=True))

    # 2. analysis/ finds the tables and their gradients.
    analyze = partial(Survey, program, by_variable, given, options.accepts)

    with usual_promotion():
        # 3. passes/ edit the graph, and analyze it again after each edit.
        survey = _run_passes(program, analyze, findings)
        if options.accepts:
            unchanged = unchanged._replace(all_rejected=survey.names_if_none_accepted())
        if not (survey.tables.by_variable or survey.empty or findings.has_positions):
            return unchanged

        # 4. interpret/ traces it anew, with gradients as rows.
        sparse, structure = _interpret(program, inputs, given, survey, findings, options)
    sparse = with_shared_norms(jaxprs.without_dead_code(sparse))

    # 5. report/ says what stayed dense, and why.
    reporter = Reporter(survey, findings, options.definition)
    reports = {x.table: reporter.report(x) for x in audit.slowdowns(survey, findings, sparse)}

    if findings.changed_anything or options.tags_tables:
        without_kernel = {
            table: reason
            for marker, reason in findings.without_rule.items()
            for table in survey.tables_of(marker.inputs[0])
        }
        return Rewritten(sparse, structure, survey, reports, unchanged.all_rejected, without_kernel)
    return unchanged._replace(reports=reports)


def _run_passes(program: Body, analyze: Callable[[], Survey], findings: Findings) -> Survey:
    scaling.fold(program)
    skipped_updates.apply_inside(program)
    if row_rules.has_markers(program):
        findings.without_rule = row_rules.make_steps(program, analyze())
    one_pass.fuse(program)
    survey = analyze()

    def is_table(variable: Variable) -> bool:
        return survey.tables.held_in(variable) is not None

    if survey.tables.by_variable and guards.skip_instead(program, is_table):
        survey = analyze()
    positions = Positions(program, survey)
    positions.run()
    findings.has_positions, findings.culprits = positions.is_changed, positions.culprits
    return analyze() if positions.is_changed else survey


def _interpret(
    program: Body,
    inputs: Sequence[Array | RowSparse],
    given: list[Variable],
    survey: Survey,
    findings: Findings,
    options: RewriteOptions,
) -> tuple[AnyJaxpr, PyTreeDef]:
    def run(*inputs: Array | RowSparse) -> list[Array | RowSparse]:
        scope = Scope(survey, findings, interpreter.evaluate, options.tags_tables)
        scope.run(program, zip(program.inputs, map(_as_value, program.inputs, inputs), strict=True))
        return [_as_result(scope, x, given, options.returns_rows) for x in program.outputs]

    with sums.without_kernels(sums.without_kernels.value or any(map(asks_for_xla, program.walk()))):
        sparse, shapes = jax.make_jaxpr(run, return_shape=True)(*inputs)
    return sparse, jax.tree.structure(shapes)


def _as_value(variable: Variable, x: Any) -> Any:
    if is_row_sparse(x):
        return Rows.from_row_sparse(variable.aval, Layout.of(variable.shape, [0]), x)
    return x


def _as_result(scope: Scope, variable: Variable, given: list[Variable], returns_rows: bool) -> Any:
    rows = scope[variable]
    if is_sparse(rows) and rows.is_float:
        sources = [table.variable for table in scope.survey.tables_of(variable)]
        if returns_rows or any(x in given for x in sources):
            first_axis = Layout.of(variable.shape, [0])
            if 0 in rows.layout.axes and (by_first_axis := rows.coarsened(first_axis)):
                return by_first_axis.to_row_sparse()
            scope.findings.obstacles[None, variable] = Obstacle.NOT_FLAT
    return scope.whole(variable, None)
