"""Changes to a graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.graph_builder import in_place_of
from jaxopt_ext._sparsify.analysis.flow import reach


def bodies(program: Body) -> Iterator[Body]:
    yield program
    for node in program.walk():
        yield from node.bodies


def operands(node: Node) -> Iterator[Variable]:
    """All that it uses, also in its bodies."""
    yield from node.inputs
    for body in node.bodies:
        yield from body.outputs
        for inner in body.nodes:
            yield from operands(inner)


def upstream(variables: Iterable[Variable]) -> set[Node]:
    """The nodes that they are computed by."""
    makers = (x.maker for x in variables if x.maker)
    return set(reach(makers, lambda node: (x.maker for x in operands(node) if x.maker)))


def insert(body: Body, before: Node, fn: Callable[..., Any], *arguments: Any) -> Any:
    """The nodes of `fn`, on trees of variables. Returns its results, as variables."""
    inputs = jax.tree.leaves(arguments)
    avals = jax.tree.map(lambda x: x.aval, arguments)
    with before.site.restored(with_names=False):
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*avals)
    added = in_place_of(before, jaxpr, inputs)
    place = body.nodes.index(before)
    body.nodes[place:place] = added.nodes
    return jax.tree.unflatten(jax.tree.structure(shapes), added.outputs)


def put_in_order(body: Body) -> None:
    """Moves each node that is needed earlier than it stands to just before its first use."""
    waiting, ordered = set(body.nodes), list[Node]()

    def place(node: Node) -> None:
        waiting.remove(node)
        for operand in operands(node):
            if operand.maker in waiting:
                place(operand.maker)
        ordered.append(node)

    for node in body.nodes:
        if node in waiting:
            place(node)
    body.nodes = ordered


def postpone(body: Body, node: Node) -> None:
    """Moves `node`, and what depends on it, behind all else. Effects keep their order."""
    place = body.nodes.index(node)
    sooner, later, results = body.nodes[:place], [node], set(node.outputs)
    effects_wait = False
    for other in body.nodes[place + 1 :]:
        if (effects_wait and other.has_effects) or not results.isdisjoint(operands(other)):
            later.append(other)
            results.update(other.outputs)
            effects_wait |= other.has_effects
        else:
            sooner.append(other)
    body.nodes = sooner + later
