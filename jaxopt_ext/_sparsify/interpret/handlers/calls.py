"""The handler for `jax.checkpoint`. A `jit` needs none: it is inlined."""

from typing import Any

import jax
from jax import lax

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._sparsify.interpret.rows import Value
from jaxopt_ext._sparsify.interpret.scope import Scope


def checkpoint(scope: Scope, node: Node) -> list[Value]:
    return _recomputed(scope, node) if node.params["differentiated"] else _kept(scope, node)


def _kept(scope: Scope, node: Node) -> list[Value]:
    """It must stay a checkpoint, for a gradient that is taken later."""
    (body,), inner = node.bodies, scope.nested()

    def run() -> list[Any]:
        inner.run(body)
        return [inner.member(x) or inner.whole(x, node) for x in body.outputs]

    options = {"prevent_cse": bool(node.params["prevent_cse"]), "policy": node.params["policy"]}
    results = jax.checkpoint(run, **options)()
    scope.note_reads_inside(node, [inner], results)
    return results


def _recomputed(scope: Scope, node: Node) -> list[Value]:
    """Inlined behind a barrier, as JAX does it, or XLA would keep the forward pass after all."""
    held = [x for x in node.inputs if node.params["prevent_cse"] and x.shape and x.maker]
    held = [x for x in held if not (x in scope.survey.tables.derived or scope.holds_rows([x]))]
    before = {x: scope[x] for x in held if not (scope.is_zero(x) or scope.member(x))}
    for x, array in zip(before, lax.optimization_barrier(list(before.values())), strict=True):
        scope.values[x] = typed_like(array, x.aval)
    results = scope.run(node.bodies[0])
    scope.values |= before
    return results
