"""Rewrites a dense program into one that holds gradients as rows, in five stages.

1. The jaxpr becomes a graph, whose operations `primitives/` describes.
2. `analysis/` finds the tables and their gradients, and chooses the tables whose rows will lag.
3. `passes/` edit the graph, so that each step can write its table in place.
4. `interpret/` traces the graph again, with rows in place of each gradient.
5. `report/` checks the new program, and says what stayed dense and why. Once XLA has compiled the
   program, it also looks for copies of tables.

A table *lags* if its unused rows put off their optimizer steps until they are next read, and to
*settle* it is to bring all its rows up to date. Tables that lag by one history of steps are a
*group* (see `_engine/lag.py`). If stage 5 finds that a table is settled in every step, lagging only
costs time. Stages 4 and 5 are then repeated with a dense step for that table.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.graph_builder import to_graph
from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._core.sharding import HiddenShardings
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._engine.lag import Group, Grouping, Places
from jaxopt_ext._kernels import primitive, sums
from jaxopt_ext._kernels.primitive import step_p
from jaxopt_ext._row_sparse import RowSparse, is_row_sparse
from jaxopt_ext._sparsify.analysis import routes
from jaxopt_ext._sparsify.analysis.lag import LagPlan, Reach, Refusal, StepLeaf
from jaxopt_ext._sparsify.analysis.laziness import Verdict
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.analysis.survey.tables import Table, is_large
from jaxopt_ext._sparsify.interpret import interpreter, members
from jaxopt_ext._sparsify.interpret.boundary import Boundary, Deferral
from jaxopt_ext._sparsify.interpret.findings import Findings
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.passes import barriers, fusion, guards, row_rules, update_norms
from jaxopt_ext._sparsify.passes.joins import with_joined_calls
from jaxopt_ext._sparsify.primitives import may_look_up, steps
from jaxopt_ext._sparsify.report import audit, reports, traffic
from jaxopt_ext._sparsify.report.copies import WrittenArgument
from jaxopt_ext._sparsify.report.reports import Report, Reporter, operation_of


class Placement(NamedTuple):
    """Where the arguments lie, as far as their types do not show that."""

    shardings: HiddenShardings = ()
    on_host: tuple[int, ...] = ()  # By their positions.


class RewriteOptions(NamedTuple):
    definition: str  # The file and line of the user's function.
    returns_rows: bool = False  # Return every gradient as a `RowSparse`, as `jx.grad` does.
    accepts: Callable[[str], bool] | None = None  # The user's `tables=`.
    tags_tables: bool = False  # Leave a mark on each table, for `jx.explain`.
    reach: Reach = Reach.NOWHERE
    placement: Placement = Placement()


class Rewritten(NamedTuple):
    # The new program, or the original if nothing changed. It takes the leaves of (inputs, groups).
    jaxpr: AnyJaxpr
    # The tree of its results: (the function's results, the bookkeeping of their groups).
    structure: PyTreeDef
    deferral: Deferral = Deferral()
    survey: Survey | None = None
    reports: Mapping[Table, Report] = MappingProxyType({})
    all_rejected: Sequence[str] = ()  # The names that `accepts` was offered, if it took no table.
    # For each table whose rows are stepped by XLA and not by a kernel, the reason.
    without_kernel: Mapping[Table, str] = MappingProxyType({})
    # The tables that are settled in each call, only because this is not the outermost `jx.jit`.
    settled: Sequence[Table] = ()
    notices: Sequence[str] = ()
    # For each table that is split by rows, what its lookups and its gradient send.
    traffic: Mapping[Table, Sequence[str]] = MappingProxyType({})
    # The arguments that must not be copied. Only the compiled program shows whether they are.
    written: Sequence[WrittenArgument] = ()
    # The original, if a `grad` around this function should differentiate that instead. Such a
    # derivative costs whole tables anyway, and the original's treats ids out of range as JAX does.
    for_derivatives: AnyJaxpr | None = None

    def run(
        self, inputs: Sequence[Array | RowSparse], groups: Sequence[Group] = ()
    ) -> tuple[list[Array], list[Group]]:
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
    """Rewrites a program that is given no deferred arrays."""
    under_way, rewritten = Rewrite(jaxpr, names, inputs, options), None
    while rewritten is None:
        rewritten = under_way.attempt(inputs)
    return rewritten


class Rewrite:
    """A rewrite under way. Creating it runs stages 1 to 3, and each `attempt` runs the rest."""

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
        primitives = {eqn.primitive for eqn in jaxprs.equations(jaxpr)}
        has_work = step_p in primitives or any(map(may_look_up, primitives))
        if not (has_work or is_given_groups or options.accepts or any(map(is_row_sparse, inputs))):
            return

        self._program = program = to_graph(jaxpr)
        self._rows = [v for v, x in zip(program.inputs, inputs, strict=True) if is_row_sparse(x)]
        self._without_rule: dict[Node, Verdict] = {}
        self._names = dict(zip(program.inputs, names, strict=True))
        analyze = partial(Survey, program, self._names, self._rows, options.accepts)
        with usual_promotion():
            survey = self._run_passes(analyze)
        fusion.postpone_sums(program, survey.updates.uses)
        self._plan = LagPlan(survey, options.reach, self._refusals)
        if options.accepts:
            self._unchanged = self._unchanged._replace(all_rejected=survey.names_if_none_accepted())

    def _run_passes(self, analyze: Callable[[], Survey]) -> Survey:
        """Edits the graph, and returns a survey of its final form."""
        program = self._program
        # An update may be multiplied by a number before `jx.averaged` sees it, or after. So such
        # factors are folded into the step both before and after the average is joined to it.
        fusion.fold_scales(program, lambda step: not steps.averages(step))
        fusion.join_averages(program)
        if change := fusion.change_after_average(program):
            self._unchanged = self._unchanged._replace(notices=[reports.after_average(change)])
        fusion.fold_scales(program, steps.averages)
        update_norms.take_before_steps(program, analyze)
        guards.move_sums_into_branches(program)
        if row_rules.has_markers(program):
            self._without_rule = row_rules.make_steps(program, analyze())
        fusion.fuse_updates(program)
        survey = analyze()
        if barriers.leave_out_tables(program, survey.tables.derived):
            survey = analyze()

        def is_table(variable: Variable) -> bool:
            if survey.tables.held_in(variable):
                return True
            return variable.maker is not None and steps.may_lag(variable.maker)

        if not (survey.tables.by_variable and guards.branch_on_choices(program, is_table)):
            return survey
        # If `where(ok, update, 0)` has just become a branch, move the sum with the table inside.
        guards.move_sums_into_branches(program)
        fusion.fuse_updates(program)
        return analyze()

    def takes(self, given: Sequence[Grouping]) -> tuple[Grouping, ...]:
        """Returns the groups that the program wants as arguments, given those that the caller has.

        It wants those that its optimizers train, and any other whose tables it never reads whole.
        """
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
        """Rewrites the program for the groups that it `takes`.

        Returns None if some table should not have lagged. Then call `takes` and try again.
        """
        plan, unchanged, options = self._plan, self._unchanged, self._options
        if plan is None:
            return unchanged
        survey, findings = plan.survey, Findings(without_rule=self._without_rule)
        has_steps = plan.candidates() or plan.refusals
        if not (
            survey.tables.by_variable or survey.empty or groups or has_steps or unchanged.notices
        ):
            return unchanged

        boundary = Boundary(self._program, plan, groupings, self._rows, options.returns_rows)
        split = self._split_arguments()
        found_routes = routes.find(survey, split)
        on_host = {self._program.inputs[i] for i in options.placement.on_host}

        def run(inputs: Sequence[Array | RowSparse], groups: Sequence[Group]) -> object:
            scope = Scope(
                survey,
                findings,
                plan,
                interpreter.evaluate,
                found_routes,
                on_host,
                options.tags_tables,
            )
            return boundary.run(scope, inputs, groups)

        asks_for_xla = any(map(steps.asks_for_xla, self._program.walk()))
        with usual_promotion(), sums.without_kernels(sums.without_kernels.value or asks_for_xla):
            sparse, shapes = jax.make_jaxpr(run, return_shape=True)(inputs, groups)
            sparse = with_joined_calls(jaxprs.without_dead_code(sparse))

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
            table: verdict.reason
            for marker, verdict in findings.without_rule.items()
            for table in survey.tables_of(marker.inputs[0])
        }
        gathered = checked.gathered_gradients()
        sent = {
            table: list(traffic.describe(survey, table, findings.exchanges, gathered))
            for table in survey.tables
            if table.variable in split and any(split[table.variable].spec[:1])
        }
        written = self._written(checked.written_arguments())
        return unchanged._replace(
            jaxpr=primitive.as_audited(sparse) if any(x.is_large for x in written) else sparse,
            written=written,
            structure=jax.tree.structure(shapes),
            deferral=boundary.deferral,
            survey=survey,
            without_kernel=without_kernel,
            traffic=sent,
            for_derivatives=unchanged.jaxpr if self._stands_for_original(survey) else None,
        )

    def _split_arguments(self) -> dict[Variable, jax.NamedSharding]:
        """Returns their shardings, unless a `vmap` or a derivative may still be applied."""
        if self._options.reach != Reach.CALLS:
            return {}
        arguments = self._program.inputs
        typed = {x: x.aval.sharding for x in arguments if x.shape and any(x.aval.sharding.spec)}
        return typed | {arguments[i]: sharding for i, sharding in self._options.placement.shardings}

    def _written(self, writers: Mapping[Variable, Node]) -> list[WrittenArgument]:
        """Describes the arguments among `writers`, if this rewrite's result is what is compiled."""
        if self._plan is None or self._options.reach != Reach.CALLS:
            return []
        in_loops = {node for loop in self._plan.for_loops for node in loop.bodies[-1].walk()}
        return [
            WrittenArgument(
                position,
                f"{name} {list(variable.shape)}",
                operation_of(node),
                node.site.line,
                node in in_loops,
                is_large(variable),
            )
            for position, (variable, name) in enumerate(self._names.items())
            if (node := writers.get(variable))
        ]

    def _stands_for_original(self, survey: Survey) -> bool:
        """Returns whether an outer `grad` may differentiate the original program in its place."""
        options, original = self._options, self._unchanged
        if options.reach != Reach.LOOPS or options.tags_tables or original.jaxpr.effects:
            return False
        # In the original, a lazy optimizer has a dense gradient, and so moves other rows.
        is_lazy = any(x.needs_rows for x in survey.updates.optimizer_inputs)
        return not (is_lazy or self._rows or original.notices)

    def _learn(self, wasted: Mapping[Hashable, Refusal], places: Mapping[Hashable, Places]) -> bool:
        """Records the tables that should not lag, and returns whether there are any."""
        for origin, refusal in wasted.items():
            self._plain.update(position for _, position in places.get(origin, ()))
            if isinstance(origin, StepLeaf):
                self._refusals[origin] = refusal
        return bool(wasted)
