"""Following an axis through a program, from array to array."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.axes import Coupling

T = TypeVar("T", bound=Hashable)


class Axis(NamedTuple):
    variable: Variable
    number: int

    @property
    def length(self) -> int:
        return self.variable.shape[self.number]


class Edge(NamedTuple):
    """`node` makes one axis of the other, or passes it into or out of its body."""

    source: Axis
    target: Axis
    node: Node
    kind: Coupling


def axes_of(variable: Variable) -> list[Axis]:
    return [Axis(variable, number) for number in range(len(variable.shape))]


def reach(starts: Iterable[T], successors: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`starts` and all that follows from them, each once, and the nearest first."""
    seen = dict.fromkeys(starts)
    waiting = deque(seen)
    while waiting:
        current = waiting.popleft()
        yield current
        for successor in successors(current):
            if successor not in seen:
                seen[successor] = None
                waiting.append(successor)


class Flow:
    """The edges of a program. Those of an operation are worked out when they are first needed."""

    def __init__(self, program: Body) -> None:
        self.program = program
        self.nodes = list(program.walk())
        self.users: dict[Variable, list[Node]] = defaultdict(list)
        self._owners: dict[Variable, Node] = {}
        self._connected: set[Node] = set()
        self._into: dict[Axis, list[Edge]] = defaultdict(list)
        self._out_of: dict[Axis, list[Edge]] = defaultdict(list)
        for node in self.nodes:
            self._owners |= {wire.target: node for wire in node.entries}
            wired = [wire.source for wire in (*node.entries, *node.exits)]
            for variable in wired if node.bodies else node.inputs:
                self.users[variable].append(node)

    def origin(self, variable: Variable) -> Node | None:
        """Its maker, or the loop whose body takes it. None for an argument or a constant."""
        return variable.maker or self._owners.get(variable)

    def is_differentiated(self, variable: Variable) -> bool:
        node = self.origin(variable)
        return node is not None and node.site.differentiated

    def is_backward(self, variable: Variable) -> bool:
        node = self.origin(variable)
        return node is not None and node.site.backward

    def into(self, axis: Axis) -> list[Edge]:
        node = self.origin(axis.variable)
        if node:
            self._connect(node)
        return self._into[axis]

    def out_of(self, axis: Axis) -> list[Edge]:
        for node in self.users[axis.variable]:
            self._connect(node)
        return self._out_of[axis]

    def upstream(self, axes: Iterable[Axis], follows: Callable[[Edge], bool]) -> Iterator[Edge]:
        """The edges that lead to `axes`, as far back as `follows` allows."""

        def before(axis: Axis) -> Iterable[Edge]:
            return filter(follows, self.into(axis))

        last = (edge for axis in axes for edge in before(axis))
        return reach(last, lambda edge: before(edge.source))

    def _connect(self, node: Node) -> None:
        if node not in self._connected:
            self._connected.add(node)
            for edge in _wired(node) if node.bodies else _mapped(node):
                self._into[edge.target].append(edge)
                self._out_of[edge.source].append(edge)


def _mapped(node: Node) -> Iterator[Edge]:
    for axis_map in known(node).axis_maps(node):
        for i, old in axis_map.inputs.items():
            for o, new in axis_map.outputs.items():
                yield Edge(
                    Axis(node.inputs[i], old), Axis(node.outputs[o], new), node, axis_map.kind
                )


def _wired(node: Node) -> Iterator[Edge]:
    # A scan that maps the rows of a table has no wire for their axis.
    stacks = [wire.source for wire in node.entries if wire.shift]
    for result in (wire.target for wire in node.exits if wire.shift):
        alike = (stack for stack in stacks if stack.shape == result.shape)
        yield from (Edge(Axis(x, 0), Axis(result, 0), node, Coupling.ALONG) for x in alike)
    for wire in (*node.entries, *node.exits):
        for axis in axes_of(wire.source):
            if 0 <= axis.number + wire.shift < len(wire.target.shape):
                yield Edge(axis, Axis(wire.target, axis.number + wire.shift), node, Coupling.FREE)
