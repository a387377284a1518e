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
    rows = lookups.read(scope.unnoted(), node)
    return _offered(scope, node, rows[0]) if rows and node in scope.survey.pools else rows


def total(scope: Scope, node: Node) -> list[Value] | None:
    if node not in scope.survey.pools or scope.holds_rows(node.inputs):
        return None
    return _offered(scope, node, *node.bind([scope[x] for x in node.inputs]))


def _offered(scope: Scope, node: Node, plain: Any) -> list[Value]:
    """`plain`, with what a kernel needs to compute it instead."""
    found = scope.survey.pools[node]
    if scope.holds_rows(found.chain.operands):
        return [plain]
    bags = found.bags(lambda x: jnp.asarray(scope[x]))
    scope.findings.pooled.add(node)
    return [scope.note_read(found.stored.table, pool(plain, bags, found.width))]
