"""A traced program as a graph that knows the maker and the uses of each variable.

A `Node` is an equation of a jaxpr, and a `Body` is a list of them. Loops, branches and custom
derivatives hold further bodies. An operand that such a body takes unchanged, like a constant of a
scan, is the same `Variable` inside and outside. Any other value crosses on a `Wire`:

    total, ys = scan(f, start, xs)
    entries:  start -> carry,  f's new carry -> carry,  xs -> x (shift -1)
    exits:    carry -> total,  y -> ys (shift 1)

The outermost body is a `Graph`. It indexes the uses of all variables, so every edit goes through
it. Programs can be thousands of operations deep: search them with `reachable` or `fold`, which do
not recurse.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    MutableMapping,
    Sequence,
)
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxopt_ext._core.jaxprs import bind
from jaxopt_ext._core.markers import mark_p
from jaxopt_ext._core.sites import Site

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


@dataclass(eq=False)
class Variable:
    aval: Any  # A `ShapedArray`, except for tokens and references.
    maker: Node | None = field(default=None, repr=False)  # None for an input or a constant.
    constant: Any = None  # The value of a literal, or of what the function closes over.

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, jnp.floating)

    @property
    def is_inexact(self) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, jnp.inexact)

    def made_by(self, *primitives: Primitive) -> Node | None:
        """Returns its maker, if that binds one of the primitives."""
        return self.maker if self.maker and self.maker.primitive in primitives else None


class Wire(NamedTuple):
    """A value on its way into or out of a body."""

    source: Variable
    target: Variable
    shift: int = 0  # Added to the number of each axis: a scan removes or adds the first axis.


@dataclass(eq=False)
class Node:
    """An operation. Its `inputs` include every outer variable that its bodies use."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Variable]
    outputs: list[Variable]
    site: Site
    has_effects: bool = False
    bodies: list[Body] = field(default_factory=list)
    entries: list[Wire] = field(default_factory=list)
    exits: list[Wire] = field(default_factory=list)

    def __post_init__(self) -> None:
        for variable in self.outputs:
            variable.maker = self

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def note(self) -> Hashable:
        """The note of a `mark`, and None for any other operation."""
        return self.params["note"] if self.primitive is mark_p else None

    @property
    def wires(self) -> list[Wire]:
        return self.entries + self.exits

    def bind(self, arrays: Sequence[ArrayLike], **changes: object) -> list[Any]:
        """Runs the operation on `arrays`, with those changes to its parameters."""
        return bind(self.primitive, arrays, self.params | changes)


@dataclass(eq=False)
class Body:
    """Operations in order. They may also use the variables of the bodies around this one."""

    inputs: list[Variable]
    nodes: list[Node]
    outputs: list[Variable]

    def walk(self) -> Iterator[Node]:
        """Yields its nodes, each followed by the nodes of that node's bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


class Use(NamedTuple):
    """A variable is an operand of `node`, in `body`. With no node, it is a result of `body`."""

    body: Body
    node: Node | None


class _Index:
    def __init__(self, program: Body) -> None:
        self.uses: dict[Variable, list[Use]] = defaultdict(list)
        self.users: dict[Variable, list[Node]] = defaultdict(list)
        self.entered: dict[Variable, Node] = {}  # For an input of a body, the node with that body.
        self.bodies: dict[Node, Body] = {}
        self.positions: dict[Node, int] = {}
        self._add(program)

    @cached_property
    def live(self) -> set[Node]:
        def is_needed(use: Use) -> bool:
            return use.node is None or use.node.has_effects

        return upstream(x for x, uses in self.uses.items() if any(map(is_needed, uses)))

    def _add(self, body: Body) -> None:
        for position, node in enumerate(body.nodes):
            self.bodies[node], self.positions[node] = body, position
            for variable in node.inputs:
                self.uses[variable].append(Use(body, node))
            for variable in [wire.source for wire in node.wires] if node.bodies else node.inputs:
                self.users[variable].append(node)
            for wire in node.entries:
                self.entered[wire.target] = node
            for inner in node.bodies:
                self._add(inner)
        for variable in body.outputs:
            self.uses[variable].append(Use(body, None))


class Graph(Body):
    """A whole program. Its index is built when it is needed, and dropped by each edit."""

    _built: _Index | None = None

    @property
    def _index(self) -> _Index:
        if self._built is None:
            self._built = _Index(self)
        return self._built

    def uses(self, variable: Variable) -> list[Use]:
        """Returns every place, at any depth, where it is an operand or a result."""
        return self._index.uses.get(variable, [])

    def users(self, variable: Variable) -> list[Node]:
        """Returns the nodes that compute with it, or put it on a wire.

        A loop or a branch that only hands it to its body is left out.
        """
        return self._index.users.get(variable, [])

    def only_user(self, variable: Variable) -> Node | None:
        uses = self.uses(variable)
        return uses[0].node if len(uses) == 1 else None

    def origin(self, variable: Variable) -> Node | None:
        """Returns its maker, or the node whose body takes it. Arguments and constants have none."""
        return variable.maker or self._index.entered.get(variable)

    @property
    def live(self) -> set[Node]:
        """The nodes that are not dead code, if the bodies that they stand in are not."""
        return self._index.live

    def is_differentiated(self, variable: Variable) -> bool:
        node = self.origin(variable)
        return node is not None and node.site.differentiated

    def is_backward(self, variable: Variable) -> bool:
        node = self.origin(variable)
        return node is not None and node.site.backward

    def body_of(self, node: Node) -> Body:
        return self._index.bodies[node]

    def comes_before(self, first: Node, second: Node) -> bool:
        """Returns whether `second` stands later in the body of `first`."""
        index = self._index
        in_same_body = index.bodies.get(second) is index.bodies[first]
        return in_same_body and index.positions[first] < index.positions[second]

    def replace(self, replacements: dict[Node, list[Node]]) -> None:
        """Puts some nodes, or none, in the place of each key.

        A node that is then needed earlier than it stands moves to just before its first use.
        """
        for body in {self.body_of(node) for node in replacements}:
            nodes = [new for old in body.nodes for new in replacements.get(old, [old])]
            body.nodes = _makers_first(nodes)
            self._built = None

    def postpone(self, nodes: Collection[Node]) -> None:
        """Moves `nodes`, and what depends on them, to the ends of their bodies."""
        chosen = set(nodes)
        for body in {self.body_of(node) for node in chosen}:
            sooner, later, results = list[Node](), list[Node](), set[Variable]()
            effects_wait = False  # Effects keep their order, so after one, the rest move too.
            for node in body.nodes:
                has_to_wait = node in chosen or not results.isdisjoint(node.inputs)
                if has_to_wait or (effects_wait and node.has_effects):
                    later.append(node)
                    results.update(node.outputs)
                    effects_wait |= node.has_effects
                else:
                    sooner.append(node)
            body.nodes, self._built = sooner + later, None


def _makers_first(nodes: list[Node]) -> list[Node]:
    own, placed = set(nodes), dict[Node, None]()

    def makers(node: Node) -> list[Node]:
        return [x.maker for x in node.inputs if x.maker in own]

    for node in nodes:
        fold(node, makers, lambda *_: None, placed)
    return list(placed)


def upstream(variables: Iterable[Variable]) -> set[Node]:
    """Returns the nodes that the variables are computed by, directly or not."""
    makers = (x.maker for x in variables if x.maker)
    return set(reachable(makers, lambda node: (x.maker for x in node.inputs if x.maker)))


def reachable(starts: Iterable[K], successors: Callable[[K], Iterable[K]]) -> Iterator[K]:
    """Yields `starts` and all that follows from them, each once and the nearest first."""
    seen = dict.fromkeys(starts)
    waiting = deque(seen)
    while waiting:
        current = waiting.popleft()
        yield current
        for successor in successors(current):
            if successor not in seen:
                seen[successor] = None
                waiting.append(successor)


def fold(
    root: K,
    children: Callable[[K], Iterable[K]],
    combine: Callable[[K, list[V]], V],
    results: MutableMapping[K, V] | None = None,
) -> V:
    """Returns `combine(root, the results of its children)`, computing each result once.

    What is in `results` is taken as it is, and new results are added to it, children first.
    """
    results = {} if results is None else results
    below: dict[K, list[K]] = {}
    stack = [root]
    while stack:
        key = stack.pop()
        if key in results:
            continue
        if key in below:
            results[key] = combine(key, [results[child] for child in below[key]])
        else:
            below[key] = list(children(key))
            stack += [key, *reversed(below[key])]
    return results[root]
