"""TRANSITION: goes once row_rules uses `Graph.replace`."""

from collections.abc import Callable, Iterator
from typing import Any

from jaxopt_ext._core.graph import Body, Graph, Node, Variable
from jaxopt_ext._core.graph import upstream as upstream
from jaxopt_ext._core.graph_builder import insert_before


def bodies(program: Body) -> Iterator[Body]:
    yield program
    for node in program.walk():
        yield from node.bodies


def operands(node: Node) -> list[Variable]:
    return node.inputs


def insert(body: Body, before: Node, fn: Callable[..., Any], *arguments: Any) -> Any:
    graph = Graph(body.inputs, body.nodes, body.outputs)
    results = insert_before(graph, before, fn, *arguments)
    body.nodes = graph.nodes
    return results
