"""Rules for this package's own primitives: the optimizer step, and the marker of `jx.lazy`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_ext import _rows
from jaxopt_ext._engine import primitive
from jaxopt_ext._engine.leaf import Job, Leaf
from jaxopt_ext._engine.rule import Sum
from jaxopt_ext._sparsify.scope import Scope
from jaxopt_ext._sparsify.values import (
    Dense,
    Rows,
    Value,
    Zero,
    add_to_unlisted,
    is_sparse,
    spread_nan,
)


def step(scope: Scope, *args: Value) -> list[Value] | None:
    call = scope.eqn.params["call"]
    scalars, given = call.tree.unflatten(args)
    if call.batched:
        for old in given:
            _note_step(scope, call.job, old, replace(old, grad=old.grad.aval))
        return None
    if call.job.lazy:
        given = [_with_no_rows(scope, leaf) if _is_frozen(scope, leaf) else leaf for leaf in given]
    leaves = [_as_leaf(scope, call.job, leaf) for leaf in given]
    results = primitive.step(call.job, jax.tree.map(scope.dense, scalars), leaves)

    def successor(new: Any, old: Value) -> Dense:
        return Dense(new, old.table, stored=True)

    outputs: list[Any] = []
    for old, leaf, (out, ids, slots) in zip(given, leaves, results, strict=True):
        _note_step(scope, call.job, old, leaf)
        grad, became_rows = old.grad, old.ids is None and leaf.ids is not None
        # A lazy optimizer ignores what unlisted rows hold; any other must see their NaN.
        fill = grad.fill if became_rows and not call.job.lazy else None
        if call.job.formula.applies:
            out = successor(out, old.param)
        elif became_rows and ids is not None:
            zero = Zero.EXACT if fill is None else Zero.OR_NAN
            aval = scope.eqn.outvars[len(outputs)].aval
            out, ids = Rows(aval, ids, out, grad.table, merged=True), None
            if fill is not None:
                out = replace(out, zero=zero, fill=fill.astype(aval.dtype))
        else:
            out = Dense(out if fill is None else add_to_unlisted(out, grad.ids, fill))
        outputs += jax.tree.leaves(
            (out, None if ids is None else Dense(ids), jax.tree.map(successor, slots, old.slots))
        )
    return outputs


def _note_step(scope: Scope, job: Job, given: Any, leaf: Leaf) -> None:
    """For `explain`, which tells the backend of each table."""
    table = (given.grad if given.param is None else given.param).table
    if table and not isinstance(job.formula.rule, Sum):
        scope.findings.steps.setdefault(table, []).append(job.summary(leaf))


def _is_frozen(scope: Scope, leaf: Any) -> bool:
    """Whether it is a table that was looked up behind `stop_gradient`."""
    is_table = leaf.param is not None and scope.findings.shapes.get(leaf.param.table) == leaf.shape
    return is_table and leaf.ids is None and leaf.grad.known == 0


def _with_no_rows(scope: Scope, leaf: Any) -> Any:
    aval, padding = leaf.grad.aval, jnp.full(1, _rows.PADDING, jnp.int32)
    scope.findings.rewritten = True
    return replace(leaf, grad=Rows(aval, padding, scope.rows(leaf.grad, padding), leaf.param.table))


def _as_leaf(scope: Scope, job: Job, leaf: Any) -> Leaf:
    grad = leaf.grad
    across_rows = job.lazy and 0 in job.formula.rule.group_axes(len(leaf.shape))
    if not is_sparse(grad) or leaf.ids is not None or across_rows:
        return jax.tree.map(scope.dense, leaf)
    ids = scope.after_reads(leaf.param, grad.ids) if job.formula.applies else grad.ids
    leaf = jax.tree.map(scope.dense, replace(leaf, grad=None))
    if not job.lazy:
        poison = lambda x: spread_nan(x, grad)
        param = poison(leaf.param) if job.formula.applies else leaf.param
        leaf = replace(leaf, param=param, slots=jax.tree.map(poison, leaf.slots))
    return replace(leaf, grad=grad.values, ids=ids, merged=grad.merged)


def on_listed_rows(scope: Scope, grad: Value, update: Value, *state: Value) -> list[Value]:
    """Computes only the listed rows of the update and the new state, from their recipes."""
    new, old = state[: len(state) // 2], state[len(state) // 2 :]
    if not (isinstance(grad, Rows) and is_sparse(grad)):
        return [Dense(scope.dense(x)) for x in (update, *new)]
    ids, done = grad.merge().ids, {}  # type: ignore[var-annotated]
    for table in old:  # With these at hand, a sum with the old state is never written to it.
        scope.rows(table, ids, done)
    update_rows, *state_rows = (scope.rows(x, ids, done) for x in (update, *new))
    results: list[Value] = [Rows(update.aval, ids, update_rows, grad.table, merged=True)]
    for table, rows in zip(old, state_rows, strict=True):
        written = _rows.put(jnp.asarray(scope.dense(table)), scope.after_reads(table, ids), rows)
        results.append(Dense(written, table.table, stored=True))
    return results
