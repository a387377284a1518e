"""From a dense program to a sparse one, in five stages."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._core.graph import Variable
from jaxopt_ext._core.graph_builder import to_graph
from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._engine.lag import Group, Grouping, Places
from jaxopt_ext._kernels import sums
from jaxopt_ext._row_sparse import RowSparse, is_row_sparse
from jaxopt_ext._sparsify.analysis.lag import LagPlan, Reach, Refusal, StepLeaf
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.analysis.survey.lookups import READS
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.interpret import interpreter, members
from jaxopt_ext._sparsify.interpret.boundary import Boundary, Deferral
from jaxopt_ext._sparsify.interpret.findings import Findings
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.passes import (
    averages,
    guards,
    one_pass,
    row_rules,
    scaling,
    skipped_updates,
)
from jaxopt_ext._sparsify.passes.shared_norms import with_shared_norms
from jaxopt_ext._sparsify.primitives import TABLE, Role, steps
from jaxopt_ext._sparsify.report import audit, reports
from jaxopt_ext._sparsify.report.reports import Report, Reporter

_LOOKUPS = {*READS, *(name for name, x in TABLE.items() if x.role == Role.SPARSE_PRODUCT)}
_WORK = {*_LOOKUPS, "optimizer_step"}


class RewriteOptions(NamedTuple):
    definition: str  # The line of the function.
    returns_rows: bool = False  # For every gradient, not only for what comes from a `RowSparse`.
    accepts: Callable[[str], bool] | None = None
    tags_tables: bool = False
    reach: Reach = Reach.NOWHERE


class Rewritten(NamedTuple):
    # Over the leaves of the inputs and the groups. The original, if nothing was to be done.
    jaxpr: AnyJaxpr
    # Of its results, among which there may be a `RowSparse`, and of the rest of their groups.
    structure: PyTreeDef
    deferral: Deferral = Deferral()
    survey: Survey | None = None
    reports: Mapping[Table, Report] = MappingProxyType({})
    all_rejected: Sequence[str] = ()  # The names that `accepts` was offered, if it took no table.
    without_kernel: Mapping[Table, str] = MappingProxyType({})  # On rows, but in XLA, and why.
    settled: Sequence[Table] = ()  # They would lag from call to call, if this were outermost.
    notices: Sequence[str] = ()
    # The original, if it gives the same. A derivative costs whole tables anyway, and only the
    # original's treats an id that is out of range as JAX does.
    for_derivatives: AnyJaxpr | None = None

    def run(
        self, inputs: Sequence[Any], groups: Sequence[Group] = ()
    ) -> tuple[list[Any], list[Group]]:
        leaves = jax.tree.leaves((inputs, groups))
        if self.for_derivatives is None:
            return self.structure.unflatten(jaxpr_as_fun(self.jaxpr)(*leaves))
        results = jaxprs.run_with_derivative_of(self.jaxpr, self.for_derivatives, leaves)
        return self.structure.unflatten(results)


def rewrite(
    jaxpr: AnyJaxpr,
    names: Sequence[str],
    inputs: Sequence[Array | RowSparse],
    options: RewriteOptions,
) -> Rewritten:
    """For a program that is given plain arrays."""
    under_way, rewritten = Rewrite(jaxpr, names, inputs, options), None
    while rewritten is None:
        rewritten = under_way.attempt(inputs)
    return rewritten


class Rewrite:
    """One that is under way. Stages 4 and 5 are repeated if some table should not have lagged."""

    def __init__(
        self,
        jaxpr: AnyJaxpr,
        names: Sequence[str],
        inputs: Sequence[Array | RowSparse],
        options: RewriteOptions,
        is_given_groups: bool = False,
    ) -> None:
        self._options = options
        self._unchanged = Rewritten(jaxpr, jax.tree.structure(([0] * len(jaxpr.out_avals), [])))
        self._plan: LagPlan | None = None
        self._refusals: dict[StepLeaf, Refusal] = {}
        self._plain: set[int] = set()  # The positions of the inputs that are needed whole.
        has_work = any(eqn.primitive.name in _WORK for eqn in jaxprs.equations(jaxpr))
        if not (has_work or is_given_groups or options.accepts or any(map(is_row_sparse, inputs))):
            return

        # 1. primitives/ describes each node of the graph.
        self._program = program = to_graph(jaxpr)
        self._rows = [v for v, x in zip(program.inputs, inputs, strict=True) if is_row_sparse(x)]

        # 2. analysis/ finds the tables and their gradients.
        by_variable = dict(zip(program.inputs, names, strict=True))
        analyze = partial(Survey, program, by_variable, self._rows, options.accepts)

        # 3. passes/ edit the graph, and analyze it again after each edit.
        with usual_promotion():
            survey = self._run_passes(analyze)
        self._plan = LagPlan(survey, options.reach, self._refusals)
        if options.accepts:
            self._unchanged = self._unchanged._replace(all_rejected=survey.names_if_none_accepted())

    def _run_passes(self, analyze: Callable[[], Survey]) -> Survey:
        program, self._without_rule = self._program, {}
        scaling.fold(program, lambda step: not steps.averages(step))
        averages.join(program)
        if change := averages.later_change(program):
            self._unchanged = self._unchanged._replace(notices=[reports.after_average(change)])
        scaling.fold(program, steps.averages)
        skipped_updates.apply_inside(program)
        if row_rules.has_markers(program):
            self._without_rule = row_rules.make_steps(program, analyze())
        one_pass.fuse(program)
        survey = analyze()

        def is_table(variable: Variable) -> bool:
            return survey.tables.held_in(variable) is not None or steps.may_lag(variable.maker)

        if not (survey.tables.by_variable and guards.skip_instead(program, is_table)):
            return survey
        skipped_updates.apply_inside(program)  # A guard may have been around the update alone.
        one_pass.fuse(program)
        return analyze()

    def takes(self, given: Sequence[Grouping]) -> tuple[Grouping, ...]:
        """The groups that it steps on, and those among the `given` that it need not read whole."""
        if self._plan is None:
            return ()
        wanted = [x.grouping for x in self._plan.for_program]

        def is_needed_whole(places: Places) -> bool:
            return any(position in self._plain for _, position in places)

        others = members.without(members.beside(wanted, given), is_needed_whole)
        return tuple(sorted([*wanted, *others], key=lambda grouping: grouping.tables))

    def attempt(
        self,
        inputs: Sequence[Array | RowSparse],
        groupings: Sequence[Grouping] = (),
        groups: Sequence[Group] = (),
    ) -> Rewritten | None:
        """Given what it `takes`. None if a table should not lag: ask that anew, and try again."""
        plan, unchanged, options = self._plan, self._unchanged, self._options
        if plan is None:
            return unchanged
        survey, findings = plan.survey, Findings(without_rule=self._without_rule)
        has_steps = plan.candidates() or plan.refusals
        if not (
            survey.tables.by_variable or survey.empty or groups or has_steps or unchanged.notices
        ):
            return unchanged

        # 4. interpret/ traces it anew, with gradients as rows.
        boundary = Boundary(self._program, plan, groupings, self._rows, options.returns_rows)

        def run(inputs: Sequence[Any], groups: Sequence[Group]) -> Any:
            scope = Scope(survey, findings, plan, interpreter.evaluate, options.tags_tables)
            return boundary.run(scope, inputs, groups)

        asks_for_xla = any(map(steps.asks_for_xla, self._program.walk()))
        with usual_promotion(), sums.without_kernels(sums.without_kernels.value or asks_for_xla):
            sparse, shapes = jax.make_jaxpr(run, return_shape=True)(inputs, groups)
        sparse = with_shared_norms(jaxprs.without_dead_code(sparse))

        # 5. report/ says what stayed dense, and why.
        checked = audit.Audit(plan, findings, sparse)
        if self._learn(checked.wasted_lag(), boundary.places):
            self._plan = LagPlan(survey, options.reach, self._refusals)
            return None
        reporter = Reporter(survey, findings, options.definition)
        found = {x.table: reporter.report(x) for x in checked.slowdowns()}
        unchanged = unchanged._replace(reports=found, settled=checked.settled_tables())
        if not (findings.changed_anything or options.tags_tables or unchanged.notices):
            return unchanged
        without_kernel = {
            table: reason
            for marker, reason in findings.without_rule.items()
            for table in survey.tables_of(marker.inputs[0])
        }
        return unchanged._replace(
            jaxpr=sparse,
            structure=jax.tree.structure(shapes),
            deferral=boundary.deferral,
            survey=survey,
            without_kernel=without_kernel,
            for_derivatives=unchanged.jaxpr if self._stands_for_original(survey) else None,
        )

    def _stands_for_original(self, survey: Survey) -> bool:
        """In a transformation of the user's. A lazy optimizer trains otherwise on rows."""
        options, original = self._options, self._unchanged
        if options.reach != Reach.LOOPS or options.tags_tables or original.jaxpr.effects:
            return False
        is_lazy = any(x.needs_rows for x in survey.updates.optimizer_inputs)
        return not (is_lazy or self._rows or original.notices)

    def _learn(self, wasted: Mapping[Hashable, Refusal], places: Mapping[Hashable, Places]) -> bool:
        for origin, refusal in wasted.items():
            self._plain.update(position for _, position in places.get(origin, ()))
            if isinstance(origin, StepLeaf):
                self._refusals[origin] = refusal
        return bool(wasted)
