"""The handler for the sum that ends a pooled lookup."""

from typing import Any

import jax.numpy as jnp

from jaxopt_ext._core.graph import Node
from jaxopt_ext._kernels.pooling import pool
from jaxopt_ext._sparsify.interpret.handlers import lookups
from jaxopt_ext._sparsify.interpret.rows import Value
from jaxopt_ext._sparsify.interpret.scope import Scope


def read(scope: Scope, node: Node) -> list[Value] | None:
    """The lookup of a pool. Only the sums count as read, so that its rows are not stored."""
    if node not in scope.survey.pooled_lookups:
        return None
    found = scope.survey.pools.get(node)
    if found and found.needs_lag and not scope.member(found.stored.table):
        return None
    rows = lookups.read(scope.unnoted(), node)
    return _offered(scope, node, rows[0]) if rows and found else rows


def total(scope: Scope, node: Node) -> list[Value] | None:
    if node not in scope.survey.pools or scope.holds_rows(node.inputs):
        return None
    return _offered(scope, node, *node.bind([scope[x] for x in node.inputs]))


def _offered(scope: Scope, node: Node, plain: Any) -> list[Value]:
    """`plain`, with what a kernel needs to compute it instead."""
    found = scope.survey.pools[node]
    if scope.holds_rows(found.chain.operands):
        return [plain]
    variable = found.stored.table
    member = scope.member(variable)
    table = member.stored if member else jnp.asarray(scope[variable])
    reading = member.reading if member else None
    sizes = table.size, table.size // found.rows.length  # A kernel reads a row or a number of each.
    if reading is None or all(x.size in sizes for x in reading.others.values()):
        bags = found.bags(lambda x: jnp.asarray(scope[x]), table, reading)
        scope.findings.pooled.add(node)
        plain = pool(plain, bags, found.width)
    return [scope.note_read(variable, plain)]
