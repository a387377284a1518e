"""The operations that an array on the host can take. Each returns None if it needs the whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from jaxopt_ext._core import indexing, jaxprs
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._core.markers import Note
from jaxopt_ext._core.sites import Site
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._engine import lag
from jaxopt_ext._host.kernels import HostArray, as_type
from jaxopt_ext._host.storage import block_length
from jaxopt_ext._kernels import cpu, primitive, sums
from jaxopt_ext._kernels.cpu.program import program_for
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._rules.catch_up import Settle
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._sparsify.analysis import aliases
from jaxopt_ext._sparsify.interpret.handlers.hosts import bag_sums_p
from jaxopt_ext._sparsify.primitives.picks import Picks

if TYPE_CHECKING:
    from jaxopt_ext._sparsify.offload.interpreter import Interpreter

Results = Sequence[Any] | None
Operation = Callable[["Interpreter", JaxprEqn, list[Any]], Results]


def find(eqn: JaxprEqn) -> Operation | None:
    name = eqn.primitive.name
    if name == "jit":
        return _FUNCTIONS.get(eqn.params["name"])
    is_alias = len(eqn.invars) == len(eqn.outvars) == 1 and not list(jaxprs_in_params(eqn.params))
    return _OPERATIONS.get(name) or (
        _alias if is_alias and aliases.is_free(_as_node(eqn)) else None
    )


def title(eqn: JaxprEqn) -> str:
    titles = {primitive.step_p: "the optimizer", bag_sums_p: "the lookup"}
    return titles.get(eqn.primitive, eqn.primitive.name)


def additions_of_zeros(jaxpr: AnyJaxpr) -> set[Var]:
    """Finds the sums that equal their other operand, as for a table that Optax keeps frozen."""
    zeros: set[Var] = set()
    additions = set()
    for eqn in jaxprs.opened(jaxpr).eqns:
        has_zeros = any(
            not np.any(x.val) if isinstance(x, Literal) else x in zeros for x in eqn.invars
        )
        if has_zeros and eqn.primitive in (lax.broadcast_in_dim_p, lax.convert_element_type_p):
            zeros.update(eqn.outvars)
        elif has_zeros and eqn.primitive is lax.add_p:
            additions.update(eqn.outvars)
    return additions


def _as_node(eqn: JaxprEqn) -> Node:
    inputs, outputs = ([Variable(x.aval) for x in side] for side in (eqn.invars, eqn.outvars))
    return Node(eqn.primitive, eqn.params, inputs, outputs, Site())


def _alias(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    if eqn.params.get("note") is Note.WAITED_FOR:  # XLA does not store this.
        return [jnp.broadcast_to(host.token, operands[0].shape)]
    return [operands[0].reshape(eqn.outvars[0].aval.shape)]  # type: ignore[attr-defined]


def _barrier(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    others = lax.optimization_barrier([None if isinstance(x, HostArray) else x for x in operands])
    return [x if own is None else own for x, own in zip(operands, others, strict=True)]


def _gather(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    """Fetches the rows that the windows lie in, and runs the gather on those."""
    (table, indices), picks = operands, Picks.of_gather(_as_node(eqn))
    if picks.sizes[0] != 1 or picks.batching or 0 not in picks.columns:
        return None
    starts, valid = picks.starts([indices])
    rows, numbers = host.take(host.current(table), starts[0]), jnp.arange(picks.count)
    starts[0] = numbers if valid is None else jnp.where(valid, numbers, PADDING)
    indices = jnp.stack([starts[axis].astype(jnp.int32) for axis in picks.columns], axis=-1)
    params = eqn.params | {"unique_indices": False, "indices_are_sorted": False}
    return jaxprs.bind(eqn.primitive, [rows, indices.reshape(*picks.batch_shape, -1)], params)


def _slice(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    table, shape = operands[0], eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    first, *others = operands[1:] or eqn.params["start_indices"]
    if shape[0] == table.shape[0] > 1 or eqn.params.get("strides"):
        return None
    rows = host.take(host.current(table), _range_at(first, shape[0], table))
    return [lax.dynamic_slice(rows, [jnp.zeros_like(first), *others], shape)]


def _update_slice(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    table, rows, first, *_ = operands
    if isinstance(rows, HostArray) or rows.shape[1:] != table.shape[1:]:
        return None
    host.put(table, _range_at(first, len(rows), table), rows)
    return [host.written(table)]


def _range_at(first: Any, length: int, table: HostArray) -> Array:
    start = jnp.clip(first, 0, table.shape[0] - length).astype(jnp.int32)
    return start + jnp.arange(length, dtype=jnp.int32)


def _scatter(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    (table, indices, updates), picks = operands, Picks.of_scatter(_as_node(eqn))
    if isinstance(updates, HostArray) or not picks.are_whole_rows:
        return None
    ids = picks.row_ids(indices).reshape(-1)
    rows = picks.as_rows(updates).reshape(ids.size, *table.shape[1:])
    if eqn.primitive is lax.scatter_add_p:
        return [host.expand(sums.add, table, WeightedRows(ids, rows))]
    host.put(table, ids, rows)
    return [host.written(table)]


def _bag_sums(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    bags, clock = eqn.params["tree"].unflatten(operands)
    slots = bags.reading.others.values() if bags.reading else ()
    if not all(isinstance(x, HostArray) and host.current(x) for x in (bags.rows.source, *slots)):
        return None
    return [host.sums(bags, clock, eqn.params["dtype"])]


def _step(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    """Steps on the leaves that are on the host one by one, and on the others together."""
    call = eqn.params["call"]
    scalars, leaves = call.tree.unflatten(operands)
    if call.batched:
        return None
    results = {
        i: _step_on_host(host, call.job, scalars, leaf)
        for i, leaf in enumerate(leaves)
        if any(isinstance(x, HostArray) for x in jax.tree.leaves(leaf))
    }
    if others := {i: leaf for i, leaf in enumerate(leaves) if i not in results}:
        found = primitive.step(call.job, scalars, [*others.values()], like=call)
        results |= zip(others, found, strict=True)
    return jax.tree.leaves([results[i] for i in range(len(leaves))])


def _step_on_host(host: Interpreter, job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    scalars, rule = scalars._replace(longest_gap=None), job.formula.rule
    arrays = jax.tree.leaves((leaf.param, leaf.slots))
    table = next(x for x in jax.tree.leaves(leaf) if isinstance(x, HostArray))
    if type(rule) is Settle and not job.lazy:
        return host.expand(partial(_settled_by_blocks, job), scalars, leaf)
    if leaf.ids is None:
        raise host.refusal(table, "is given a dense gradient for it", "jx.explain says why.")
    if not all(isinstance(x, HostArray) for x in arrays):
        cure = "Make the state with tx.init from the table on the host, outside jit."
        raise host.refusal(table, "has other arrays for it on the device", cure)
    if job.returns_dense_update(scalars, leaf) or job.needs_all_ids(scalars):
        raise host.refusal(table, "needs all of it on the device", "jx.explain says why.")
    if not leaf.ids.size:  # The kernel still has to be shown the history.
        zeros = jnp.zeros((1, *leaf.shape[1:]), leaf.grad.dtype)
        result = _step_on_host(
            host,
            job,
            scalars,
            replace(leaf, grad=WeightedRows(jnp.full(1, PADDING, jnp.int32), zeros)),
        )
        return (
            result if result.ids is None else Result(result.out[:0], result.ids[:0], result.slots)
        )

    job, types = replace(job, implementation="native"), jax.tree.map(as_type, leaf)
    (reason,) = cpu.refusals(job, Target("cpu", partitioned=False), scalars, [types])
    if reason:
        raise host.refusal(table, f"has no native kernel, since {reason}", "Choose other options.")
    for array in arrays:
        host.current(array)
    result = host.step(job, program_for(job, scalars, types), scalars, leaf)
    return jax.tree.map(lambda x: host.written(x) if isinstance(x, HostArray) else x, result)


def _over_blocks(change: Callable[[Array, Any], Any], shape: tuple[int, ...], carry: Any) -> Any:
    """Calls `change(ids, carry)` for each block of the rows of a table."""
    length = block_length(shape)

    def advance(number: Array, carry: Any) -> Any:
        first, offsets = number * length, jnp.arange(length, dtype=jnp.int32)
        return change(jnp.where(offsets < shape[0] - first, first + offsets, PADDING), carry)

    return lax.fori_loop(jnp.int32(0), jnp.int32(-(-shape[0] // length)), advance, carry)


def _settled_by_blocks(job: Job, scalars: Scalars, leaf: Leaf) -> Result:
    """With listed rows, those in files are asked for together, and no dense update is stored."""

    def settle(ids: Array, arrays: tuple[Any, Any]) -> tuple[Any, Any]:
        block = lag.with_zero_gradient(replace(leaf, param=arrays[0], slots=arrays[1]), ids)
        (result,) = primitive.step(replace(job, lazy=True), scalars, [block])
        return result.out if job.formula.applies else None, result.slots

    param, slots = _over_blocks(settle, leaf.shape, (leaf.param, leaf.slots))
    return Result(param if job.formula.applies else leaf.grad, None, slots)


def _with_rows_changed(change: Callable[[Array, Array], Array], table: Array) -> Array:
    def on_block(ids: Array, table: Array) -> Array:
        return indexing.put(table, ids, change(ids, indexing.take(table, ids)))

    return _over_blocks(on_block, table.shape, table)


def _add_unless_zero(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    """This spreads a NaN to the unlisted rows, in the rare step in which clipping has made one."""

    def add_unless_zero(table: Array, listed: Array, fill: Array) -> Array:
        own_fill = fill if fill.shape[1:] == table.shape[1:] else fill.sum()

        def add(ids: Array, rows: Array) -> Array:
            is_listed = indexing.along_rows(jnp.isin(ids, listed, method="sort"), rows)
            return rows + jnp.where(is_listed, 0, own_fill).astype(rows.dtype)

        return lax.cond((fill != 0).any(), partial(_with_rows_changed, add), lambda x: x, table)

    return [host.expand(add_unless_zero, *operands)]


def _restarted(host: Interpreter, eqn: JaxprEqn, operands: list[Any]) -> Results:
    return [host.expand(partial(_with_rows_changed, lambda ids, rows: 0 * rows), operands[0])]


_OPERATIONS: dict[str, Operation] = {
    "optimization_barrier": _barrier,
    "gather": _gather,
    "slice": _slice,
    "dynamic_slice": _slice,
    "dynamic_update_slice": _update_slice,
    "scatter": _scatter,
    "scatter-add": _scatter,
    bag_sums_p.name: _bag_sums,
    primitive.step_p.name: _step,
}
# Jitted functions of ours that pass over a table, and have to do that a block at a time.
_FUNCTIONS: dict[str, Operation] = {
    "add_to_unlisted_unless_zero": _add_unless_zero,
    "restarted_clocks": _restarted,
}
