"""The handler for the step of this package's optimizers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._engine import sweep
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules.catch_up import CatchUp
from jaxopt_ext._sparsify.interpret import fills
from jaxopt_ext._sparsify.interpret.findings import Obstacle
from jaxopt_ext._sparsify.interpret.flat import Flat, in_rows_of
from jaxopt_ext._sparsify.interpret.rows import Order, Rows, Value, is_sparse
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.steps import Step
from jaxopt_ext._sparsify.primitives.values import Zero


class _Gradient(NamedTuple):
    """One that the engine can take as rows."""

    rows: Rows
    flat: Flat


def step(scope: Scope, node: Node) -> list[Value] | None:
    call, given = node.params["call"], Step.of(node)
    gradients = [_gradient(scope, node, leaf) for leaf in given.leaves]
    if call.batched:
        return None

    def whole(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(scope.whole(x, node)), tree)

    leaves = []
    for leaf, gradient in zip(given.leaves, gradients, strict=True):
        if gradient is None:
            leaves.append(whole(leaf))
            continue
        scope.findings.received.add((node, leaf.grad))
        arrays = whole(replace(leaf, grad=None))
        leaves.append(
            _with_rows(call.job, arrays, gradient, partial(scope.after_reads, leaf.param))
        )

    scalars = whole(given.scalars)
    results = primitive.step(call.job, scalars, leaves)
    # A step that was given its rows is already followed by its sweep.
    found = [i for i, gradient in enumerate(gradients) if gradient]
    results = sweep.after_step(call.job, scalars, leaves, results, among=found)
    if call.job.why_dense:
        listed = (x for i, x in enumerate(given.leaves) if i in found or x.ids is not None)
        scope.findings.dense_steps += [(node, leaf) for leaf in listed]
    for i, gradient in enumerate(gradients):
        if gradient:
            results[i] = _restored(call.job, results[i], gradient, given.results[i].out)
    return jax.tree.leaves(results)


def _gradient(scope: Scope, node: Node, leaf: Any) -> _Gradient | None:
    if leaf.ids is not None:
        return None
    rows = scope[leaf.grad]
    if not is_sparse(rows):
        return None
    call = node.params["call"]
    found = Obstacle.BATCHED_STEP if call.batched else _as_the_rule_needs(call.job, leaf, rows)
    if isinstance(found, Obstacle):
        scope.findings.obstacles[node, leaf.grad] = found
        return None
    return found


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
    job: Job, leaf: Leaf, gradient: _Gradient, after_reads: Callable[[Array], Array]
) -> Leaf:
    rows, flat = gradient
    param, slots, applies = leaf.param, leaf.slots, job.formula.applies
    # A lazy optimizer ignores what unlisted rows hold; any other must see NaN.
    if not job.lazy and rows.zero != Zero.EXACT:
        ids = after_reads(rows.ids) if applies else rows.ids
        with_nan_fill = replace(rows, ids=ids, fill=fills.nan_unless_zero(rows.fill))
        param = fills.spread(param, with_nan_fill) if param is not None and applies else param
        slots = {name: fills.spread(x, with_nan_fill) for name, x in slots.items()}
    param, slots = jax.tree.map(flat.flattened, (param, slots))
    grad = rows.for_engine(flat.layout, keeps_size=not applies)
    if applies:
        grad = replace(grad, ids=after_reads(grad.ids))
    return Leaf(grad, param, slots, leaf.salt, flat.shape, flat.stored_shape)


def _restored(job: Job, result: Result, gradient: _Gradient, variable: Variable) -> Result:
    (out, ids, slots), (rows, flat) = result, gradient
    may_hold_nan = not (job.lazy or job.formula.applies) and rows.zero != Zero.EXACT
    fill = fills.nan_unless_zero(rows.fill).astype(variable.aval.dtype)
    if ids is not None:
        is_swept = isinstance(job.formula.rule, CatchUp)
        out = Rows.of(variable.aval, flat.layout, ids, out, Order.ANY if is_swept else Order.MERGED)
        if may_hold_nan:
            fill = fill if flat.layout == rows.layout else out.fill + fill.sum()
            out = replace(out, fill=fill, zero=Zero.EXPECTED)
    elif may_hold_nan:
        out = fills.add_to_unlisted(flat.restored(out), rows.layout, rows.ids, fill)
    else:
        out = flat.restored(out)
    return Result(out, None, jax.tree.map(flat.restored, slots))
