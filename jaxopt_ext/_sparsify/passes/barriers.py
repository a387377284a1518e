"""Takes tables out of the optimization barriers of the backward pass.

With `jax_remat3`, the backward pass of `jax.checkpoint` starts with a barrier on all that it will
compute from, so that XLA cannot reuse the forward pass. A table would have to be stored, and up to
date, to cross it. So it goes around the barrier. The ids still go through it, which is enough to
make XLA repeat the lookup.
"""

from collections.abc import Collection
from dataclasses import replace

from jax import lax

from jaxopt_ext._core.graph import Graph, Node, Variable


def leave_out_tables(graph: Graph, tables: Collection[Variable]) -> bool:
    """Returns whether it has changed the graph."""
    barriers = [x for x in graph.walk() if x.primitive is lax.optimization_barrier_p]
    chosen = [x for x in barriers if x.site.backward and any(y in tables for y in x.inputs)]
    graph.replace({node: _without(tables, node) for node in chosen})
    return bool(chosen)


def _without(tables: Collection[Variable], barrier: Node) -> list[Node]:
    pairs = list(zip(barrier.inputs, barrier.outputs, strict=True))
    copies = [Node(lax.copy_p, {}, [x], [y], barrier.site) for x, y in pairs if x in tables]
    inputs = [x for x, _ in pairs if x not in tables]
    outputs = [y for x, y in pairs if x not in tables]
    return [*copies, replace(barrier, inputs=inputs, outputs=outputs)] if inputs else copies
