"""Rows are settled before they are written, so that the write sets their position."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import row_axes
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._engine import sweep
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._sparsify.analysis.survey.lookups import index_operands
from jaxopt_ext._sparsify.passes.catch_up import editing
from jaxopt_ext._sparsify.passes.catch_up.lag import Lag, seen_from
from jaxopt_ext._sparsify.passes.catch_up.routes import Routes
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.picks import Picks


def state_to_settle(routes: Routes, write: Node, table: Variable, lag: Lag) -> Lag | None:
    """None if the write touches every row, or if the state cannot be changed where it stands."""
    body = routes.body_of[write]
    own = seen_from(routes, body, table, lag)
    if own is None or set(_picks(write).indexed).isdisjoint(_rows_of(table, own).axes):
        return None
    is_here = all(routes.body_of.get(x) is body for x in own.slots.values())
    return own if is_here and write not in editing.upstream(own.slots.values()) else None


def settle_before(routes: Routes, write: Node, table: Variable, lag: Lag, job: Job) -> None:
    body, picks, rows = routes.body_of[write], _picks(write), _rows_of(table, lag)

    def settle(table: Array, lag: Lag, indices: list[Array]) -> Any:
        ids = picks.ids(rows, *picks.starts(replicate([jnp.asarray(x) for x in indices])))
        return sweep.settled_rows(job, table, lag.slots, lag.history, lag.clock, ids)

    later = set(body.nodes) - editing.upstream([*write.inputs, *jax.tree.leaves(lag)])
    settled, slots = editing.insert(body, write, settle, table, lag, index_operands(write))
    write.inputs = [settled, *write.inputs[1:]]
    new = {lag.slots[name]: slots[name] for name in slots}
    for node in later:
        editing.substitute(node, new)
    editing.substitute_in_outputs(body, routes.owner_of.get(body), new)
    editing.put_in_order(body)


def _picks(write: Node) -> Picks:
    describe = known(write).picks
    assert describe
    return describe(write)


def _rows_of(table: Variable, lag: Lag) -> Layout:
    return Layout.of(table.shape, range(row_axes(lag.slots["seen_at"].shape)))
