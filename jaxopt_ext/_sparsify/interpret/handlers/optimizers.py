"""The handler for the step of this package's optimizers."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping, Stored
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules.catch_up import SEEN_AT, CatchUp
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.position import PARAM
from jaxopt_ext._sparsify.analysis.lag import Reach, Refusal, StepLeaf
from jaxopt_ext._sparsify.interpret import fills, members
from jaxopt_ext._sparsify.interpret.findings import Obstacle
from jaxopt_ext._sparsify.interpret.flat import Flat, in_rows_of
from jaxopt_ext._sparsify.interpret.members import Member, Version
from jaxopt_ext._sparsify.interpret.rows import Order, Rows, Value, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.steps import Step
from jaxopt_ext._sparsify.primitives.values import Zero

_DECIDED = "The rewrite has chosen to step on every row."
_NOT_FLAT = "Its rows do not lie along its first axes. Store the table as [rows, width]."


class _Gradient(NamedTuple):
    """One that the engine can take as rows."""

    rows: Rows
    flat: Flat


class _Work(NamedTuple):
    """The step on one leaf."""

    leaf: Leaf  # For the engine.
    gradient: _Gradient | None

    def restored(self, job: Job, result: Result, out: Variable) -> Result:
        if self.gradient:
            return _restored(job, result, self.gradient, out)
        if result.ids is None or not isinstance(job.formula.rule, CatchUp):
            return result
        # The program expects an array, since its step was on every row.
        rows = Rows.of(out.aval, Layout.of(out.shape, [0]), result.ids, result.out, Order.MERGED)
        return Result(rows, None, result.slots)


def step(scope: Scope, node: Node) -> list[Value] | None:
    call, given = node.params["call"], Step.of(node)
    if call.batched:
        for leaf in given.leaves:
            if leaf.ids is None and scope.holds_rows([leaf.grad]):
                scope.findings.obstacles[node, leaf.grad] = Obstacle.BATCHED_STEP
        return None
    scalars = _arrays(scope, node, given.scalars)
    keys = [StepLeaf(node, number) for number in range(len(given.leaves))]
    lagging = [key for key in keys if key in scope.plan.lagging]
    undecided = [key for key in keys if _may_lag_later_and_hold_nan(scope, key)]
    others = [key for key in keys if key not in {*lagging, *undecided}]
    results: dict[StepLeaf, Result] = {}
    for chosen, run in (
        (lagging, _on_lagging_tables),
        (undecided, partial(_on_plain_arrays, nan_in_scalars=True)),
        (others, _on_plain_arrays),
    ):
        if chosen:
            outs = [given.results[key.number].out for key in chosen]
            results |= zip(chosen, run(scope, node, scalars, chosen, outs), strict=True)
    is_value = lambda x: isinstance(x, Member | Rows)
    return jax.tree.leaves([results[key] for key in keys], is_value)


def _may_lag_later_and_hold_nan(scope: Scope, key: StepLeaf) -> bool:
    """As when `jx.chain` clips a `RowSparse`, in a rewrite of its own inside that of `jx.jit`."""
    if scope.plan.reach != Reach.NOWHERE or not key.node.params["call"].job.catches_up:
        return False
    leaf = scope.plan.leaf(key)
    if leaf.ids is not None or not scope.holds_rows([leaf.grad]):
        return False
    rows = scope[leaf.grad]
    return is_sparse(rows) and rows.zero != Zero.EXACT


def _on_plain_arrays(
    scope: Scope,
    node: Node,
    scalars: Scalars,
    keys: list[StepLeaf],
    outs: list[Variable],
    nan_in_scalars: bool = False,
) -> list[Result]:
    """Through the scalars, NaN reaches every row with no operation on the whole table."""
    job, work, filled = node.params["call"].job, [], []
    for key in keys:
        given = scope.plan.leaf(key)
        read = scope.settled if job.formula.applies else scope.whole
        param = given.param and jnp.asarray(read(given.param, node))
        slots = {name: jnp.asarray(scope.settled(x, node)) for name, x in given.slots.items()}
        found = _gradient(scope, job, given, slots)
        if isinstance(found, Obstacle):
            scope.findings.obstacles[node, given.grad] = found
        elif found and nan_in_scalars:
            filled.append(found.rows)
            found = found._replace(rows=replace(found.rows, zero=Zero.EXACT))
        work.append(_work(scope, node, job, given, found, param, slots))
        if (job.why_dense or job.catches_up) and work[-1].leaf.ids is not None:
            scope.findings.dense_steps.append(key)
    if job.catches_up and scope.plan.reach != Reach.NOWHERE:
        job = replace(job, why_dense=_DECIDED)
    if len(filled) == len(keys):
        scalars = scalars._replace(rule=jax.tree.map(partial(jnp.add, _nan(filled)), scalars.rule))
    results = primitive.step(job, scalars, [x.leaf for x in work])
    return _all_restored(job, work, results, outs)


def _on_lagging_tables(
    scope: Scope, node: Node, scalars: Scalars, keys: list[StepLeaf], outs: list[Variable]
) -> list[Result]:
    job, (history, tables) = lag.on_listed_rows(node.params["call"].job), _group(scope, node, keys)
    work = []
    for key, table in zip(keys, tables, strict=True):
        given, slots = scope.plan.leaf(key), table.members | {SEEN_AT: table.seen_at}
        param = slots.pop(PARAM) if PARAM in slots else _arrays(scope, node, given.param)
        found = _gradient(scope, job, given, slots)
        if given.ids is None and not isinstance(found, _Gradient):
            scope.findings.refusals[key] = Refusal(_NOT_FLAT, node) if found else Refusal()
        work.append(_work(scope, node, job, given, found, param, slots))
        lag.warn_of_short_gaps(table)

    gradients = [x.gradient.rows for x in work if x.gradient]
    nan = _nan(gradients) if len(gradients) == len(work) else 0.0
    history, results = lag.step(job, scalars, history, [x.leaf for x in work], nan)
    results = _all_restored(job, work, results, outs)
    for i, (x, result) in enumerate(zip(work, results, strict=True)):
        arrays = lag.members_of(tables[i].job, result.out, result.slots)
        noise_key = lag.noise_for_settling(scalars, x.leaf)
        tables[i] = Stored(arrays, result.slots[SEEN_AT], noise_key, tables[i].job)
    group = Group(history, tables)
    if scope.plan.empties_history:
        group = lag.emptied_if_full(group, scalars.longest_gap)

    identity = object()
    for i, (origin, table) in enumerate(zip(keys, group.tables, strict=True)):
        version = Version(identity, origin, scope.branch)
        new = {name: Member(table, group.history, name, version) for name in table.members}
        results[i] = Result(new.pop(PARAM, results[i].out), results[i].ids, new)
    return results


def _all_restored(
    job: Job, work: list[_Work], results: list[Result], outs: list[Variable]
) -> list[Result]:
    return [x.restored(job, y, out) for x, y, out in zip(work, results, outs, strict=True)]


def _group(scope: Scope, node: Node, keys: list[StepLeaf]) -> Group:
    job = lag.job_for_lag(node.params["call"].job)
    variables, tables = list[Variable](), []
    for leaf in map(scope.plan.leaf, keys):
        own = lag.members_of(job, leaf.param, leaf.slots)
        tables.append(tuple((name, len(variables) + i) for i, name in enumerate(own)))
        variables += own.values()

    def settled(position: int) -> Array:
        return jnp.asarray(scope.settled(variables[position], node))

    held = [scope.member(x) for x in variables]
    return members.assemble(Grouping(job, tuple(tables)), held, settled).group


def _nan(gradients: list[Rows]) -> Array | float:
    """NaN if that is the gradient of all the rows that are not listed, as after clipping one."""
    if any(x.zero == Zero.EXACT for x in gradients):
        return 0.0
    if any(jax.typeof(x.fill).mat.varying for x in gradients):  # Devices share one history.
        return 0.0
    is_nan = reduce(jnp.logical_and, [(x.fill != 0).all() for x in gradients])
    return jnp.where(is_nan, jnp.nan, 0.0)


def _arrays(scope: Scope, node: Node, variables: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(scope.whole(x, node)), variables)


def _gradient(scope: Scope, job: Job, given: Any, slots: Any) -> _Gradient | Obstacle | None:
    """None unless the interpreter holds it as rows."""
    if given.ids is not None or not scope.holds_rows([given.grad]):
        return None
    rows, leaf = scope[given.grad], replace(given, slots=slots)
    if not is_sparse(rows):
        return None
    if not (job.lazy or job.tables(leaf)):  # A dense update takes its shape from a table.
        return Obstacle.NOT_FLAT
    return _as_the_rule_needs(job, leaf, rows)


def _work(
    scope: Scope, node: Node, job: Job, given: Any, found: Any, param: Array | None, slots: Any
) -> _Work:
    salt = _arrays(scope, node, given.salt)
    if isinstance(found, _Gradient):
        scope.findings.received.add((node, given.grad))
        return _Work(_with_rows(scope, job, given, found, param, slots, salt), found)
    grad = _arrays(scope, node, given.grad)
    if given.ids is not None:
        grad = replace(grad, ids=_after_reads(scope, job, given, grad.ids))
    return _Work(replace(given, grad=grad, param=param, slots=slots, salt=salt), None)


def _after_reads(scope: Scope, job: Job, given: Any, ids: Array) -> Array:
    """`ids`, made to follow every lookup in the arrays that the step writes."""
    for variable in [*given.slots.values(), *([given.param] if job.formula.applies else [])]:
        ids = scope.after_reads(variable, ids)
    return ids


def _as_the_rule_needs(job: Job, leaf: Leaf, rows: Rows) -> _Gradient | Obstacle:
    rule, shape = job.formula.rule, rows.layout.shape
    groups = rule.group_axes(len(shape))
    if rule.row_slots and not (job.lazy and 0 in groups):
        return _in_rows_of(Layout.of(shape, range(job.row_axes(leaf))), rows)
    if job.lazy and (rule.row_slots or rows.layout.longest_axis in groups):
        return Obstacle.GROUPS_ACROSS_ROWS
    flat = Flat.of(rows)
    if flat is None:
        return Obstacle.NOT_FLAT
    merged_axes = len(shape) - len(flat.shape)
    keeps_groups = rule.group_axes(len(flat.shape)) == tuple(a - merged_axes for a in groups)
    if not flat.changes_shape or (keeps_groups and 0 not in groups):
        return _Gradient(rows, flat)
    return _in_rows_of(Layout.of(shape, [0]), rows)


def _in_rows_of(layout: Layout, rows: Rows) -> _Gradient | Obstacle:
    coarse = in_rows_of(layout, rows)
    return _Gradient(coarse, Flat(layout)) if coarse else Obstacle.NOT_FLAT


def _with_rows(
    scope: Scope, job: Job, given: Any, gradient: _Gradient, param: Any, slots: Any, salt: Any
) -> Leaf:
    (rows, flat), applies = gradient, job.formula.applies
    # A lazy optimizer ignores what unlisted rows hold; any other must see NaN.
    if not job.lazy and rows.zero != Zero.EXACT:
        ids = _after_reads(scope, job, given, rows.ids)
        with_nan_fill = replace(rows, ids=ids, fill=fills.nan_unless_zero(rows.fill))
        param = fills.spread(param, with_nan_fill) if param is not None and applies else param
        slots = {name: fills.spread(x, with_nan_fill) for name, x in slots.items()}
    param, slots = jax.tree.map(flat.flattened, (param, slots))
    grad = rows.for_engine(flat.layout, keeps_size=not applies)
    grad = replace(grad, ids=_after_reads(scope, job, given, grad.ids))
    return Leaf(grad, param, slots, salt, flat.shape, flat.stored_shape)


def _restored(job: Job, result: Result, gradient: _Gradient, variable: Variable) -> Result:
    (out, ids, slots), (rows, flat) = result, gradient
    may_hold_nan = not (job.lazy or job.formula.applies) and rows.zero != Zero.EXACT
    fill = fills.nan_unless_zero(rows.fill).astype(variable.aval.dtype)
    if ids is not None:
        out = Rows.of(variable.aval, flat.layout, ids, out, Order.MERGED)
        if may_hold_nan:
            fill = fill if flat.layout == rows.layout else out.fill + fill.sum()
            out = replace(out, fill=fill, zero=Zero.EXPECTED)
    elif may_hold_nan:
        out = fills.add_to_unlisted(flat.restored(out), rows.layout, rows.ids, fill)
    else:
        out = flat.restored(out)
    return Result(out, None, jax.tree.map(flat.restored, slots))
