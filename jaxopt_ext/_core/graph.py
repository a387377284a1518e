"""A traced program as a graph, in which each variable knows the operation that made it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxopt_ext._core.jaxprs import bind
from jaxopt_ext._core.markers import mark_p
from jaxopt_ext._core.sites import Site


@dataclass(eq=False)
class Variable:
    aval: Any
    maker: Node | None = field(default=None, repr=False)  # None for an input or a constant.
    constant: Any = None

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

    def made_by(self, *names: str) -> Node | None:
        return self.maker if self.maker and self.maker.name in names else None


@dataclass(eq=False)
class Body:
    """Operations in order. They may also use the variables of the bodies around this one."""

    inputs: list[Variable]
    nodes: list[Node]
    outputs: list[Variable]

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those of the bodies inside it."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def users(self) -> dict[Variable, list[int]]:
        """The positions of the nodes that use each variable; past the last for an output."""
        users = defaultdict(list)
        for position, used in enumerate([*(node.inputs for node in self.nodes), self.outputs]):
            for variable in used:
                users[variable].append(position)
        return users


class Wire(NamedTuple):
    """A value on its way into or out of a body."""

    source: Variable
    target: Variable
    shift: int = 0  # What happens to the number of each axis: a scan takes or adds the first.


@dataclass(eq=False)
class Node:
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
        """What it says, if it is a mark."""
        return self.params["note"] if self.primitive is mark_p else None

    def bind(self, arrays: Sequence[Any], **changes: Any) -> list[Any]:
        return bind(self.primitive, arrays, self.params | changes)
