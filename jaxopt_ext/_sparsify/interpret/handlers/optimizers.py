"""The handler for an optimizer's step.

The traced program has one `optimizer_step` on dense gradients. `step` binds it again, with rows in
place of each gradient that is held as rows. The tables that the plan lets lag get a step of their
own, on what is stored and on the listed rows only.

A backend never sees the fill of a gradient. That matters when clipping by a norm of NaN has made
the fill NaN, since the dense optimizer then makes NaN of the whole table. A lazy optimizer ignores
unlisted rows by definition. For any other, the NaN is added to the arrays in a branch that ordinary
steps skip. That branch would settle a table that lags, so for such a table the NaN goes into the
history, from which each row gets it when it catches up. If an outer rewrite is still to decide
whether the table lags, there is no history yet, and the NaN goes into the step's hyperparameters.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import row_shape
from jaxopt_ext._engine import lag
from jaxopt_ext._engine.lag import Group, Grouping, Stored
from jaxopt_ext._exchange import steps
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.backends import DEFINITION
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules.catch_up import PARAM, SEEN_AT, CatchUp
from jaxopt_ext._rules.formula import Formula, Scalars, dependence
from jaxopt_ext._rules.norms import SQUARES, SquaredNorm
from jaxopt_ext._rules.rule import Slots
from jaxopt_ext._sparsify.analysis import aliases
from jaxopt_ext._sparsify.analysis.lag import Reach, Refusal, StepLeaf
from jaxopt_ext._sparsify.interpret import members
from jaxopt_ext._sparsify.interpret.findings import Obstacle, PassKind
from jaxopt_ext._sparsify.interpret.members import Member, Version
from jaxopt_ext._sparsify.interpret.rows import (
    Flat,
    Order,
    Results,
    Rows,
    add_fill,
    add_to_unlisted,
    in_rows_of,
    is_sparse,
    nan_unless_zero,
)
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import MOVES, POINTWISE, Role, role
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.steps import Step
from jaxopt_ext._sparsify.primitives.values import Zero

_DECIDED = "The rewrite has chosen to step on every row."
_FUSES = "a kernel would store arrays that XLA fuses away"
_NOT_FLAT = "Its rows do not lie along its first axes. Store the table as [rows, width]."


class _Gradient(NamedTuple):
    """A gradient that a backend can take as rows, once `flat` has reshaped its table."""

    rows: Rows
    flat: Flat

    def without_fill(self) -> "_Gradient":
        """Ignores a NaN in the unlisted rows, which the caller then has to account for."""
        return self._replace(rows=replace(self.rows, zero=Zero.EXACT).with_forms_of(self.rows))


def step(scope: Scope, node: Node) -> Results | None:
    given = Step.of(node)
    if node.params["call"].batched:
        for leaf in given.leaves:
            if leaf.ids is None and scope.rows(leaf.grad):
                scope.findings.obstacles[node, leaf.grad] = Obstacle.BATCHED_STEP
        return None
    scalars = _arrays(scope, node, given.scalars)
    rule = given.job.formula.rule
    if isinstance(rule, SquaredNorm) and not rule.lags:
        return jax.tree.leaves(_squares_of_update(scope, given, rule, scalars))
    lagging, undecided, plain, fused = {}, {}, {}, {}
    keys = [StepLeaf(node, number) for number in range(len(given.leaves))]
    for key, result in zip(keys, given.results, strict=True):
        if key in scope.plan.lagging:
            lagging[key] = result.out
        elif _may_lag_later_and_hold_nan(scope, key):
            undecided[key] = result.out
        elif _is_better_fused(scope, given, key):
            fused[key] = result.out
        else:
            plain[key] = result.out
    results = _step_lagging(scope, node, scalars, lagging) if lagging else {}
    if undecided:
        results |= _step_plain(scope, given.job, scalars, undecided, nan_in_scalars=True)
    if plain:
        results |= _step_plain(scope, given.job, scalars, plain)
    if fused:
        in_xla = replace(given.job, implementation=DEFINITION, why_named=_FUSES)
        results |= _step_plain(scope, in_xla, scalars, fused)
    return jax.tree.leaves([results[key] for key in keys], lambda x: isinstance(x, Member))


def _may_lag_later_and_hold_nan(scope: Scope, key: StepLeaf) -> bool:
    """This happens when `jx.chain` clips a `RowSparse`, in a rewrite of its own inside `jx.jit`."""
    if scope.plan.reach != Reach.NOWHERE or not key.node.params["call"].job.catches_up:
        return False
    leaf = scope.plan.leaf(key)
    rows = scope.rows(leaf.grad) if leaf.ids is None else None
    return rows is not None and rows.zero == Zero.EXPECTED


def _is_better_fused(scope: Scope, step: Step, key: StepLeaf) -> bool:
    """Returns whether a kernel would store arrays that XLA fuses away, for a table that is dense.

    A kernel needs its gradient in memory, and a copy of each slot whose old value is used later.
    """
    job, leaf, program = step.job, step.leaves[key.number], scope.survey.program
    if job.implementation or leaf.ids is not None or scope.rows(leaf.grad):
        return False
    if not scope.survey.tables_of(leaf.grad):
        return False
    readers = (use.node for x in leaf.slots.values() for use in program.uses(x) if use.node)
    is_copied = any(program.comes_before(step.node, reader) for reader in readers)
    hyperparameters = jax.tree.map(lambda x: x.aval, step.scalars.rule)
    can_fuse = not dependence(job.formula.rule, hyperparameters).mixes_slots
    return can_fuse and (is_copied or not _is_in_memory(scope, leaf.grad))


def _is_in_memory(scope: Scope, gradient: Variable) -> bool:
    """Returns whether XLA stores this dense gradient even for an optimizer that it could fuse."""
    maker = aliases.storage(gradient).maker
    if maker and role(maker) == Role.SUM and scope.holds_rows(maker.inputs):
        return True  # The rows were added to the other term in place.
    return role(maker) not in POINTWISE | MOVES


def _squares_of_update(scope: Scope, step: Step, rule: SquaredNorm, scalars: Scalars) -> Result:
    """Runs a step from `passes/update_norms.py`, which reads the table and changes nothing."""
    node, (given,), (result,), job = step.node, step.leaves, step.results, step.job
    key, read = StepLeaf(node, 0), {PARAM: given.param, **given.slots}
    del read[SQUARES]
    member = members.as_one_table({name: scope.member(x) for name, x in read.items()})
    # The gradient of a stack lists the rows of its tables, so those each get a sum of squares.
    rows_shape = lag.seen_at_shape(replace(job, formula=Formula(rule.inner, False)), given.shape)
    by_rows = given.slots | {SQUARES: jax.ShapeDtypeStruct(rows_shape, jnp.float32)}
    gradient = _gradient(scope, job, key, by_rows)
    gradient = gradient if isinstance(gradient, _Gradient) else None
    if member and not (member.table.rule == rule.inner and (gradient or given.ids is not None)):
        member = None
    if member:
        job = replace(job, formula=replace(job.formula, rule=replace(rule, lags=True)))
        scalars = scalars._replace(history=member.history.entries)
        slots = member.table.members | {SEEN_AT: member.table.seen_at}
    else:
        slots = _arrays(scope, node, read)
    param = slots.pop(PARAM)
    slots[SQUARES] = lag.no_squares(param, rows_shape if gradient else row_shape(given.shape))

    leaf = _leaf(scope, job, key, gradient and gradient.without_fill(), param, slots)
    squares = primitive.step(job, scalars, [leaf])[0].slots[SQUARES]
    if gradient:
        squares = gradient.flat.restored(squares).sum(range(1, len(given.shape)), keepdims=True)
        squares += nan_unless_zero(gradient.rows.fill).sum().astype(squares.dtype)
    if member:
        total = scope.survey.program.only_user(result.slots[SQUARES])
        squares = scope.marked_pass(squares, member, total, PassKind.TAKES_NORM)
    for variable in read.values():
        scope.record_read(variable, squares)
    unused = jax.tree.map(lambda x: jnp.zeros(x.shape, x.aval.dtype), result)
    return unused._replace(slots=unused.slots | {SQUARES: squares})


def _step_plain(
    scope: Scope,
    job: Job,
    scalars: Scalars,
    outs: dict[StepLeaf, Variable],
    nan_in_scalars: bool = False,
) -> dict[StepLeaf, Result]:
    """Takes a step on leaves that do not lag. `outs` has the main result of each."""
    leaves, gradients, sparse = [], [], []
    read_param = scope.settled if job.formula.applies else scope.whole
    for key in outs:
        node, given = key.node, scope.plan.leaf(key)
        param = given.param and jnp.asarray(read_param(given.param, node))
        slots = {name: jnp.asarray(scope.settled(x, node)) for name, x in given.slots.items()}
        gradient = _gradient(scope, job, key, slots)
        if isinstance(gradient, Obstacle):
            scope.findings.obstacles[node, given.grad], gradient = gradient, None
        elif gradient and nan_in_scalars:
            sparse.append(gradient.rows)
            gradient = gradient.without_fill()
        gradients.append(gradient)
        leaves.append(_leaf(scope, job, key, gradient, param, slots))
        if (job.why_dense or job.catches_up) and leaves[-1].ids is not None:
            scope.findings.dense_steps.append(key)
    if job.catches_up and scope.plan.reach != Reach.NOWHERE:
        job = replace(job, why_dense=_DECIDED)
    if len(sparse) == len(outs):
        scalars = scalars._replace(rule=jax.tree.map(partial(jnp.add, _nan(sparse)), scalars.rule))
    results = steps.step(job, scalars, leaves)
    restored = map(partial(_restored, job), results, gradients, outs.values())
    return dict(zip(outs, restored, strict=True))


def _step_lagging(
    scope: Scope, node: Node, scalars: Scalars, outs: dict[StepLeaf, Variable]
) -> dict[StepLeaf, Result]:
    """Takes a step on the listed rows of lagging tables, and adds it to their history."""
    job, group = lag.on_listed_rows(node.params["call"].job), _group(scope, node, list(outs))
    leaves, gradients = [], []
    for key, table in zip(outs, group.tables, strict=True):
        given, slots = scope.plan.leaf(key), table.members | {SEEN_AT: table.seen_at}
        param = slots.pop(PARAM) if PARAM in slots else _arrays(scope, node, given.param)
        gradient = _gradient(scope, job, key, slots)
        if given.ids is None and not isinstance(gradient, _Gradient):
            scope.findings.refusals[key] = Refusal(_NOT_FLAT, node) if gradient else Refusal()
        gradients.append(gradient if isinstance(gradient, _Gradient) else None)
        leaves.append(_leaf(scope, job, key, gradients[-1], param, slots))
        lag.warn_of_short_gaps(table)

    nan = _nan([x.rows for x in gradients if x]) if all(gradients) else 0.0
    history, results = lag.step(job, scalars, group.history, leaves, nan)
    results = list(map(partial(_restored, job), results, gradients, outs.values()))
    tables = []
    for old, leaf, result in zip(group.tables, leaves, results, strict=True):
        arrays = lag.members_of(old.job, result.out, result.slots)
        noise_key = lag.noise_for_settling(scalars, leaf)
        tables.append(Stored(arrays, result.slots[SEEN_AT], noise_key, old.job))
    group = Group(history, tables)
    if scope.plan.empties_history:
        group = lag.emptied_if_full(group, scalars.longest_gap)

    history_id, found = object(), {}
    for key, table, result in zip(outs, group.tables, results, strict=True):
        version = Version(history_id, key, scope.branch)
        new = {name: Member(table, group.history, name, version) for name in table.members}
        found[key] = Result(new.pop(PARAM, result.out), result.ids, new)
    return found


def _group(scope: Scope, node: Node, keys: list[StepLeaf]) -> Group:
    """Returns the tables and slots of those leaves as one group, however they are held."""
    job = lag.job_for_lag(node.params["call"].job)
    variables, tables = list[Variable](), []
    for leaf in map(scope.plan.leaf, keys):
        own = lag.members_of(job, leaf.param, leaf.slots)
        tables.append(tuple((name, len(variables) + i) for i, name in enumerate(own)))
        variables += own.values()

    def settled(position: int) -> Array:
        return jnp.asarray(scope.settled(variables[position], node))

    given = [scope.member(x) for x in variables]
    group = members.assemble(Grouping(job, tuple(tables)), given, settled).group
    scope.overwritten.update(member.version for member in given if member)
    return group


def _nan(gradients: list[Rows]) -> Array | float:
    """Returns NaN if every unlisted row of all `gradients` is NaN, and otherwise 0."""
    if any(x.zero == Zero.EXACT for x in gradients):
        return 0.0
    if any(jax.typeof(x.fill).mat.varying for x in gradients):  # Devices share one history.
        return 0.0
    is_nan = reduce(jnp.logical_and, [(x.fill != 0).all() for x in gradients])
    return jnp.where(is_nan, jnp.nan, 0.0)


def _arrays(scope: Scope, node: Node, variables: object) -> Any:
    """Returns a tree of `variables` with an array for each."""
    return jax.tree.map(lambda x: scope.array(x, node), variables)


def _gradient(scope: Scope, job: Job, key: StepLeaf, slots: Slots) -> _Gradient | Obstacle | None:
    """Returns a leaf's gradient in rows that suit the rule. None if it is not held as rows."""
    leaf = replace(scope.plan.leaf(key), slots=slots)
    rows = scope.rows(leaf.grad) if leaf.ids is None else None
    if not is_sparse(rows):
        return None
    # A step that is not lazy gives a dense update, and needs a parameter or a slot of that shape.
    if not (job.lazy or job.tables(leaf)):
        return Obstacle.NOT_FLAT
    rule, shape = job.formula.rule, rows.layout.shape
    groups = rule.group_axes(len(shape))
    if rule.row_slots and not (job.lazy and 0 in groups):
        return _padded_to(Layout.of(shape, range(job.row_axes(leaf))), rows)
    if job.lazy and (rule.row_slots or rows.layout.longest_axis in groups):
        return Obstacle.GROUPS_ACROSS_ROWS
    flat = Flat.of(rows)
    if flat is None:
        return Obstacle.NOT_FLAT
    merged_axes = len(shape) - len(flat.shape)
    keeps_groups = rule.group_axes(len(flat.shape)) == tuple(a - merged_axes for a in groups)
    if flat.stored_shape is None or (keeps_groups and 0 not in groups):
        return _Gradient(rows, flat)
    return _padded_to(Layout.of(shape, [0]), rows)


def _padded_to(layout: Layout, rows: Rows) -> _Gradient | Obstacle:
    coarse = in_rows_of(layout, rows)
    return _Gradient(coarse, Flat(layout)) if coarse else Obstacle.NOT_FLAT


def _leaf(
    scope: Scope,
    job: Job,
    key: StepLeaf,
    gradient: _Gradient | None,
    param: Array | None,
    slots: Slots,
) -> Leaf:
    """Returns what a backend is given for one leaf."""
    given, applies = scope.plan.leaf(key), job.formula.applies
    salt = _arrays(scope, key.node, given.salt)
    overwritten = [*given.slots.values(), *([given.param] if applies else [])]
    if not job.formula.rule.has_update:
        overwritten = []

    def for_write(ids: Array) -> Array:
        for array in overwritten:
            ids = scope.for_write(array, ids, key.node)
        return ids

    if not (job.lazy or job.formula.rule.rests(scope.plan.scalars(key).rule)):
        scope.findings.written_whole.update(overwritten)
    if gradient is None:
        grad = _arrays(scope, key.node, given.grad)
        if given.ids is not None:  # The program itself has passed a `RowSparse`.
            grad = replace(grad, ids=for_write(grad.ids))
        return replace(given, grad=grad, param=param, slots=slots, salt=salt)

    scope.findings.received.add((key.node, given.grad))
    rows, flat = gradient
    if not job.lazy and rows.zero != Zero.EXACT:
        nans = replace(rows, ids=for_write(rows.cheapest_ids), fill=nan_unless_zero(rows.fill))
        param = add_fill(param, nans) if param is not None and applies else param
        slots = {name: add_fill(x, nans) for name, x in slots.items()}
    param, slots = jax.tree.map(flat.flattened, (param, slots))
    if rows.in_transit and steps.can_step(job, scope.plan.scalars(key)):
        grad = rows.in_transit
    else:
        grad = rows.for_backend(flat.layout, returns_rows=not applies)
    if grad.weights is None:
        grad = replace(grad, ids=for_write(grad.ids))
    else:
        # The weights can carry that order too. The ids then stay those that norm clipping has
        # sorted, and XLA merges the two sorts.
        grad = replace(grad, weights=for_write(grad.weights))
    return Leaf(grad, param, slots, salt, flat.shape, flat.stored_shape)


def _restored(job: Job, result: Result, gradient: _Gradient | None, variable: Variable) -> Result:
    """Converts a backend's result to the values that the traced program expects."""
    out, ids, slots = result
    if gradient is None:
        if ids is None or not isinstance(job.formula.rule, CatchUp):
            return result
        # The traced step was on every row, so its update has no ids.
        layout = Layout.of(variable.shape, [0])
        return Result(Rows.of(variable.aval, layout, ids, out, Order.MERGED), None, slots)
    rows, flat = gradient
    update_gets_nan = not (job.lazy or job.formula.applies) and rows.zero != Zero.EXACT
    fill = nan_unless_zero(rows.fill).astype(variable.aval.dtype)
    if ids is not None:
        out = Rows.of(variable.aval, flat.layout, ids, out, Order.MERGED)
        if update_gets_nan:
            fill = fill if flat.layout == rows.layout else out.fill + fill.sum()
            out = replace(out, fill=fill, zero=Zero.EXPECTED)
    elif update_gets_nan:
        out = add_to_unlisted(flat.restored(out), rows.layout, rows.ids, fill)
    else:
        out = flat.restored(out)
    return Result(out, None, jax.tree.map(flat.restored, slots))
