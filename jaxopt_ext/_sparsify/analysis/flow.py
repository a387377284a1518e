"""Follows an axis through a program, from array to array.

To know which array is a table, it is not enough that a lookup depends on it. The axis that is
looked up has to come from it. In `(table @ projection)[ids]`, axis 0 of the product comes from
`table`, and so `projection` is no table. A `Flow` is the graph whose vertices are the axes of all
variables. Its edges come from each primitive's `axis_maps`, and from the wires that carry
values into and out of loops and branches (`_core/graph.py`).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxopt_ext._core.graph import Graph, Node, Variable, reachable
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.axes import Coupling


class Axis(NamedTuple):
    variable: Variable
    number: int

    @property
    def length(self) -> int:
        return self.variable.shape[self.number]


class Edge(NamedTuple):
    """`node` makes `target` from `source`, or passes that axis into or out of its body."""

    source: Axis
    target: Axis
    node: Node
    kind: Coupling


def axes_of(variable: Variable) -> list[Axis]:
    return [Axis(variable, number) for number in range(len(variable.shape))]


class Flow:
    """The edges of a program. Those of an operation are worked out when they are first needed."""

    def __init__(self, program: Graph) -> None:
        self.program = program
        self.nodes = list(program.walk())
        self._connected: set[Node] = set()
        self._into: dict[Axis, list[Edge]] = defaultdict(list)
        self._out_of: dict[Axis, list[Edge]] = defaultdict(list)

    def into(self, axis: Axis) -> list[Edge]:
        if node := self.program.origin(axis.variable):
            self._connect(node)
        return self._into[axis]

    def out_of(self, axis: Axis) -> list[Edge]:
        for node in self.program.users(axis.variable):
            self._connect(node)
        return self._out_of[axis]

    def upstream(self, axes: Iterable[Axis], follows: Callable[[Edge], bool]) -> Iterator[Edge]:
        """Yields the edges that lead to `axes`, nearest first, as far back as `follows` allows."""

        def before(axis: Axis) -> Iterable[Edge]:
            return filter(follows, self.into(axis))

        last = (edge for axis in axes for edge in before(axis))
        return reachable(last, lambda edge: before(edge.source))

    def _connect(self, node: Node) -> None:
        if node not in self._connected:
            self._connected.add(node)
            for edge in _edges_of_wires(node) if node.bodies else _edges_of_primitive(node):
                self._into[edge.target].append(edge)
                self._out_of[edge.source].append(edge)


def _edges_of_primitive(node: Node) -> Iterator[Edge]:
    for axis_map in known(node).axis_maps(node):
        for i, old in axis_map.inputs.items():
            for o, new in axis_map.outputs.items():
                source, target = Axis(node.inputs[i], old), Axis(node.outputs[o], new)
                yield Edge(source, target, node, axis_map.kind)


def _edges_of_wires(node: Node) -> Iterator[Edge]:
    # The axis that a scan runs along is absent from its body, so no wire carries it. Link it to
    # the first axis of each result of the same shape, or `lax.map(f, table)[ids]` has no table.
    stacks = [wire.source for wire in node.entries if wire.shift]
    for result in (wire.target for wire in node.exits if wire.shift):
        alike = (stack for stack in stacks if stack.shape == result.shape)
        yield from (Edge(Axis(x, 0), Axis(result, 0), node, Coupling.ALONG) for x in alike)
    for wire in node.wires:
        for axis in axes_of(wire.source):
            if 0 <= axis.number + wire.shift < len(wire.target.shape):
                yield Edge(axis, Axis(wire.target, axis.number + wire.shift), node, Coupling.FREE)
